//! The working memory of `caching`, `managed`, `spill` and `offload`, which differ only in what they do on a full card.
//!
//! Small and large blocks have separate segments, and a large segment is never cut for a much smaller block. So a
//! small tensor that lives long cannot hold on to memory that a later job needs whole.
//!
//! A large block gets a segment of exactly its size, unless its size keeps growing. Such blocks share segments that
//! have room to spare, in which the gaps that they leave merge to hold their successors.
//!
//! Empty segments that seem outgrown are given back. One that then has to be reserved again belongs to a loop, such as
//! a denoiser's, and stays from then on if it is short.

use std::collections::HashMap;
use std::ops::Range;

use super::blocks::Blocks;
use super::growth::Growth;
use super::{ALIGNMENT, Allocator, Heap, MemoryKind};
use crate::size::{KIB, MIB};
use crate::{AllocatorKind, MemoryStats, Result};

const SMALL_BLOCK: usize = 64 * KIB;
const SMALL_SEGMENT: usize = 2 * MIB;
/// So many small blocks get segments of their own size, which keeps a planned job's peak exact.
const FEW: usize = 8;
/// Each release waits for the device, so no step is made to bear many.
const OUTGROWN_AT_ONCE: usize = 2;
const MOST_SPARE: usize = 256 * MIB;
/// A block past this gets no room to spare. It may be one of a plan's several slabs, whose sum must stay exact.
const LONGEST_GROWING: usize = 1024 * MIB;
/// Keeping longer segments for a loop adds about 200 MiB to the peak of a large model, which settles without them.
const LONGEST_KEPT: usize = 16 * MIB;
/// Past this many lengths of segments that were given back, all are forgotten.
const MOST_SHED: usize = 4096;

pub(super) struct Caching {
    strategy: AllocatorKind,
    small: Blocks,
    large: Blocks,
    small_count: usize,
    small_bytes: usize,
    growth: Growth,
    /// The lengths of the segments that were given back as outgrown, and whether each was reserved again.
    shed: HashMap<usize, bool>,
    most_in_use: usize,
}

impl Caching {
    pub fn new(strategy: AllocatorKind) -> Self {
        let (small, large, growth, shed) = Default::default();
        Self { strategy, small, large, small_count: 0, small_bytes: 0, growth, shed, most_in_use: 0 }
    }

    fn pool(&mut self, bytes: usize) -> &mut Blocks {
        if bytes <= SMALL_BLOCK { &mut self.small } else { &mut self.large }
    }

    /// Releases every empty segment.
    fn release(&mut self, heap: &mut Heap) {
        for pool in [&mut self.small, &mut self.large] {
            pool.drain_empty(0..usize::MAX, usize::MAX, |_| true)
                .into_iter()
                .for_each(|(start, _)| heap.release(start));
        }
    }

    /// Releases up to `most` empty segments of these lengths from each pool, for the sake of a block of `bytes`.
    ///
    /// A loop's segments stay, unless that block dwarfs what is in use and so starts another job, or the cache has
    /// become over twice what any job has used.
    fn shed(&mut self, heap: &mut Heap, lengths: Range<usize>, most: usize, bytes: usize) {
        let MemoryStats { in_use, reserved, .. } = heap.stats;
        let spares_loops = in_use >= bytes / 4 && reserved.saturating_sub(in_use) / 2 <= self.most_in_use;
        if self.shed.len() >= MOST_SHED {
            self.shed.clear();
        }
        for pool in [&mut self.small, &mut self.large] {
            let may_go = |len| !(spares_loops && len <= LONGEST_KEPT && self.shed.get(&len) == Some(&true));
            for (start, len) in pool.drain_empty(lengths.clone(), most, may_go) {
                self.shed.entry(len).or_default();
                heap.release(start);
            }
        }
    }

    fn grow(&mut self, heap: &mut Heap, bytes: usize, segment: usize) -> Result<u64> {
        let start = heap.reserve(self.strategy.memory(), segment)?;
        self.shed.entry(segment).and_modify(|is_back| *is_back = true);
        self.pool(bytes).add(start, segment, bytes);
        Ok(start)
    }

    fn find(&mut self, heap: &mut Heap, bytes: usize) -> Result<u64> {
        let outgrown = self.growth.note(bytes).filter(|_| bytes <= LONGEST_GROWING);
        if let Some(len) = outgrown {
            self.shed(heap, len..len + 1, 1, bytes);
        }
        let longest = longest_empty(bytes, heap.remaining());
        // A growing block that is no longer small may stay where its predecessors were.
        let cached = self.pool(bytes).take(bytes, longest);
        if let Some(address) = cached.or_else(|| outgrown.and_then(|_| self.small.take(bytes, longest))) {
            return Ok(address);
        }
        let mut segment = segment_size(bytes, self.small_count, self.small_bytes, heap.remaining());
        if outgrown.is_some() {
            // Only what it has outgrown goes. The tensors around it will be asked for again.
            self.shed(heap, bytes / 2..bytes, OUTGROWN_AT_ONCE, bytes);
            segment = segment.max(bytes + spare(bytes, heap.stats.in_use, heap.remaining()));
        } else if bytes > SMALL_BLOCK {
            // The jobs have grown, and what served the smaller ones would only add to the peak.
            self.shed(heap, 0..bytes, usize::MAX, bytes);
        }
        match self.grow(heap, bytes, segment) {
            Err(error) if error.is_card_full() && heap.is_tentative() => return Err(error),
            Err(error) if error.is_out_of_memory() => self.release(heap),
            other => return other,
        }
        let error = match self.grow(heap, bytes, bytes) {
            Err(error) if error.is_out_of_memory() => error,
            other => return other,
        };
        if let Some(address) = self.large.take(bytes, usize::MAX).or_else(|| self.small.take(bytes, usize::MAX)) {
            return Ok(address);
        }
        match error {
            error if error.is_card_full() && self.strategy == AllocatorKind::Spill => {
                heap.reserve(MemoryKind::Host, bytes)
            }
            error => Err(error),
        }
    }
}

/// The longest block whose empty segment a block of `bytes` may be cut from. Under a budget, the rest would be
/// missing from a planned job, so it may be only a little of what is left.
fn longest_empty(bytes: usize, remaining: Option<usize>) -> usize {
    if bytes <= SMALL_BLOCK {
        return SMALL_SEGMENT;
    }
    bytes.saturating_add(remaining.map_or(bytes, |remaining| bytes.min(remaining / 16)))
}

/// The room to spare beside a growing block. It follows what is in use, since many tensors often grow together.
fn spare(bytes: usize, in_use: usize, remaining: Option<usize>) -> usize {
    let wanted = (in_use / 2).clamp(bytes / 2, bytes.saturating_mul(32)).min(MOST_SPARE);
    let allowed = remaining.map_or(usize::MAX, |remaining| remaining.saturating_sub(bytes) / 4);
    wanted.min(allowed) / ALIGNMENT * ALIGNMENT
}

/// Small segments grow with the small blocks in use, and shrink to fit the budget.
fn segment_size(bytes: usize, small_count: usize, small_bytes: usize, remaining: Option<usize>) -> usize {
    if bytes > SMALL_BLOCK || small_count < FEW {
        return bytes;
    }
    let limit = remaining.map_or(SMALL_SEGMENT, |remaining| SMALL_SEGMENT.min(remaining / 16));
    (small_bytes.saturating_mul(4).min(limit) / ALIGNMENT * ALIGNMENT).max(bytes)
}

// SAFETY: `Blocks` hands each byte out once, and gives up only segments that are empty.
unsafe impl Allocator for Caching {
    fn name(&self) -> &str {
        self.strategy.name()
    }

    fn allocate(&mut self, heap: &mut Heap, bytes: usize) -> Result<u64> {
        let address = self.find(heap, bytes)?;
        self.most_in_use = self.most_in_use.max(heap.stats.in_use + bytes);
        if bytes <= SMALL_BLOCK {
            self.small_count += 1;
            self.small_bytes += bytes;
        }
        Ok(address)
    }

    fn free(&mut self, heap: &mut Heap, address: u64, bytes: usize) {
        if bytes <= SMALL_BLOCK {
            self.small_count -= 1;
            self.small_bytes -= bytes;
        }
        // A spilled block is in neither pool. It is not kept, so that the next one may land on the device again.
        if !self.small.give(address, bytes) && !self.large.give(address, bytes) {
            heap.release(address);
        }
    }

    fn release_cache(&mut self, heap: &mut Heap) {
        (self.growth, self.most_in_use) = Default::default();
        self.release(heap);
    }

    fn cached(&self) -> usize {
        self.small.empty_bytes() + self.large.empty_bytes()
    }

    fn largest_free(&self) -> usize {
        self.small.largest().max(self.large.largest())
    }
}
