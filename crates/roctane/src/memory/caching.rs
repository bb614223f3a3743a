//! The `caching`, `managed` and `spill` strategies, which differ only in the memory that they reserve.
//!
//! Small and large blocks have separate segments, and a large segment is never cut for a much smaller block. So a
//! small tensor that lives long cannot hold on to memory that a later job needs whole.

use super::blocks::Blocks;
use super::{ALIGNMENT, Allocator, Heap, MemoryKind};
use crate::size::{KIB, MIB};
use crate::{AllocatorKind, Error, MemoryLimit, Result};

const SMALL_BLOCK: usize = 64 * KIB;
const SMALL_SEGMENT: usize = 2 * MIB;
/// So many small blocks get segments of their own size, which keeps a planned job's peak exact.
const FEW: usize = 8;

pub(super) struct Caching {
    strategy: AllocatorKind,
    small: Blocks,
    large: Blocks,
    small_count: usize,
    small_bytes: usize,
}

impl Caching {
    pub fn new(strategy: AllocatorKind) -> Self {
        Self { strategy, small: Blocks::default(), large: Blocks::default(), small_count: 0, small_bytes: 0 }
    }

    fn pool(&mut self, bytes: usize) -> &mut Blocks {
        if bytes <= SMALL_BLOCK { &mut self.small } else { &mut self.large }
    }

    fn release_shorter(&mut self, heap: &mut Heap, limit: usize) {
        for address in [self.small.drain_empty(limit), self.large.drain_empty(limit)].concat() {
            heap.release(address);
        }
    }

    fn grow(&mut self, heap: &mut Heap, bytes: usize, segment: usize) -> Result<u64> {
        let start = heap.reserve(self.strategy.memory(), segment)?;
        self.pool(bytes).add(start, segment, bytes);
        Ok(start)
    }

    fn find(&mut self, heap: &mut Heap, bytes: usize) -> Result<u64> {
        let longest_empty = longest_empty(bytes, heap.remaining().is_some());
        if let Some(address) = self.pool(bytes).take(bytes, longest_empty) {
            return Ok(address);
        }
        if bytes > SMALL_BLOCK {
            // The jobs have grown, and what served the smaller ones would only add to the peak.
            self.release_shorter(heap, bytes);
        }
        match self.grow(heap, bytes, segment_size(bytes, self.small_count, self.small_bytes, heap.remaining())) {
            Err(error) if error.is_out_of_memory() => self.release_cache(heap),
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
            Error::OutOfMemory { limit, .. }
                if self.strategy == AllocatorKind::Spill && limit != MemoryLimit::Budget =>
            {
                heap.reserve(MemoryKind::Host, bytes)
            }
            error => Err(error),
        }
    }
}

/// The longest empty segment to cut a block from. Under a budget, any rest would be missing from a planned job.
fn longest_empty(bytes: usize, budgeted: bool) -> usize {
    match (bytes <= SMALL_BLOCK, budgeted) {
        (true, _) => SMALL_SEGMENT,
        (false, true) => bytes,
        (false, false) => bytes.saturating_mul(2),
    }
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
        self.release_shorter(heap, usize::MAX);
    }

    fn cached(&self) -> usize {
        self.small.empty_bytes() + self.large.empty_bytes()
    }

    fn largest_free(&self) -> usize {
        self.small.largest().max(self.large.largest())
    }
}
