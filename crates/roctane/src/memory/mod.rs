//! Device memory.
//!
//! A [`Heap`] accounts for what is reserved from the driver, and enforces the budget. An [`Allocator`] decides what
//! to reserve and cuts it into blocks. [`Memory`] joins the two, so that budgets, statistics, errors and safety
//! across streams are written once for all strategies.
//!
//! Weights live apart: each allocation of them is a region of exactly its size, released as soon as it is dropped.

mod allocator;
mod arena;
mod blocks;
mod caching;
mod card;
mod direct;
mod doubts;
mod growth;
mod heap;
mod recent;
mod stats;
mod strategy;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use allocator::Allocator;
pub(crate) use allocator::AllocatorFactory;
pub(crate) use doubts::{Cause, Doubts, Fault, Round, SLOTS, Standing, Verdict};
pub use heap::Heap;
pub(crate) use heap::Region;
use recent::{Mark, RecentlyFreed};
pub use stats::{Available, MemoryLimit, MemoryStats};
pub use strategy::AllocatorKind;

use crate::driver::Gpu;
use crate::size::{GIB, KIB};
use crate::transfer::Transfers;
use crate::{ALIGNMENT, ByteSize, Chip, Decision, Error, MemoryKind, Result};

/// A weight of up to this size, such as a bias, is not worth moving off the card.
pub(crate) const SMALL_WEIGHT: usize = 64 * KIB;
/// With no budget, `spill` keeps a quarter of the card from weights, up to this. A denoiser or a decode needs less.
const MOST_KEPT_FOR_WORK: usize = 2 * GIB;

/// What was asked of a device's memory.
pub(crate) struct MemoryOptions<'a> {
    pub budget: Option<usize>,
    pub limit: Option<usize>,
    pub allocator: Option<AllocatorKind>,
    pub custom_allocator: Option<&'a AllocatorFactory>,
}

pub(crate) struct Memory {
    allocator: Box<dyn Allocator>,
    /// Decides what kind of memory holds the weights.
    strategy: AllocatorKind,
    reason: &'static str,
    heap: Heap,
    recent: RecentlyFreed,
    /// Whether `offload` would be a remedy for a full card.
    could_offload: bool,
    /// The most working memory in use since that was last asked.
    most_in_use: usize,
    spilled_weights: usize,
}

impl Memory {
    pub fn new(gpu: &Arc<Gpu>, transfers: &Arc<Transfers>, chip: &Chip, options: MemoryOptions) -> Result<Self> {
        let mut heap = Heap::new(gpu, transfers, chip.memory_bytes, &options);
        let (strategy, reason) = match options.custom_allocator {
            Some(_) => (AllocatorKind::Direct, "it was given in code"),
            None => strategy::choose(options.allocator, chip)?,
        };
        let allocator: Box<dyn Allocator> = match (options.custom_allocator, strategy) {
            (Some(factory), _) => factory.0(),
            (None, AllocatorKind::Direct) => Box::new(direct::Direct),
            (None, AllocatorKind::Arena) => Box::new(arena::Arena::new(&mut heap)?),
            (None, _) => Box::new(caching::Caching::new(strategy)),
        };
        tracing::debug!(allocator = allocator.name(), reason, "chose the allocator");
        let could_offload = !chip.integrated && strategy != AllocatorKind::Offload;
        let (recent, most_in_use, spilled_weights) = Default::default();
        Ok(Self { allocator, strategy, reason, heap, recent, could_offload, most_in_use, spilled_weights })
    }

    pub fn offloads(&self) -> bool {
        self.strategy == AllocatorKind::Offload
    }

    /// The most of the card that there can ever be.
    pub fn ceiling(&self) -> usize {
        self.heap.ceiling()
    }

    pub fn allocator_name(&self) -> &str {
        self.allocator.name()
    }

    pub fn decisions(&self) -> [Decision; 3] {
        let MemoryStats { budget, limit, .. } = self.heap.stats;
        let size = |bound: Option<usize>| bound.map_or("none".into(), |bytes| ByteSize(bytes).to_string());
        [
            Decision::new("allocator", self.allocator.name(), self.reason),
            Decision::unless_set(budget.is_some(), "memory budget", size(budget), "jobs fit the memory that is free"),
            Decision::unless_set(limit.is_some(), "memory limit", size(limit), "the process may fill the card"),
        ]
    }

    /// An aligned block of at least `len`, and the region that it lies in.
    pub fn allocate(&mut self, len: usize, weights: bool) -> Result<(u64, Region)> {
        let bytes = aligned(len);
        let address = self.attempt(bytes, weights).or_else(|error| self.retry(error, bytes, weights))?;
        self.account(address, bytes, weights)
    }

    /// The same if the card has room as it is. The cache stays, since the caller can move weights instead.
    pub fn allocate_in_room(&mut self, len: usize, weights: bool) -> Result<(u64, Region)> {
        let (bytes, Self { heap, allocator, .. }) = (aligned(len), &mut *self);
        let address = heap.leaving(0, |heap| match weights {
            true => heap.reserve_weights(MemoryKind::Device, bytes),
            false => allocator.allocate(heap, bytes),
        })?;
        self.account(address, bytes, weights)
    }

    fn account(&mut self, address: u64, bytes: usize, weights: bool) -> Result<(u64, Region)> {
        let region = self.heap.region_of(address, bytes).filter(|region| region.weights == weights);
        let Some(region) = region.filter(|_| address.is_multiple_of(ALIGNMENT as u64)) else {
            return Err(Error::Allocator {
                allocator: self.allocator.name().to_owned(),
                problem: format!("gave {bytes} bytes at {address:#x}, which is misaligned or outside its regions"),
            });
        };
        self.heap.stats.in_use += if weights { 0 } else { bytes };
        self.most_in_use = self.most_in_use.max(self.heap.stats.in_use);
        Ok((address, region))
    }

    fn attempt(&mut self, bytes: usize, weights: bool) -> Result<u64> {
        match weights {
            true if self.strategy == AllocatorKind::Spill && bytes > SMALL_WEIGHT => {
                let (ceiling, MemoryStats { budget, reserved, .. }) = (self.ceiling(), self.heap.stats);
                let kept = budget.map_or((ceiling / 4).min(MOST_KEPT_FOR_WORK), |budget| budget.min(ceiling / 2));
                self.heap.leaving(kept.saturating_sub(reserved), |heap| heap.reserve_weights(MemoryKind::Device, bytes))
            }
            true => self.heap.reserve_weights(self.strategy.memory(), bytes),
            false => self.allocator.allocate(&mut self.heap, bytes),
        }
    }

    fn retry(&mut self, error: Error, bytes: usize, weights: bool) -> Result<u64> {
        if !error.is_out_of_memory() {
            return Err(error);
        }
        self.release_cache();
        let result = match self.attempt(bytes, weights) {
            Err(Error::OutOfMemory { .. }) if weights && self.strategy == AllocatorKind::Spill => {
                self.heap.reserve_weights(MemoryKind::Host, bytes).inspect(|_| self.spilled_weights += bytes)
            }
            other => other,
        };
        result.map_err(|error| match error {
            // The numbers are those of the caller's request, whatever the strategy asked the heap for. A driver can
            // refuse what it reports as free, and its refusal is the better evidence.
            Error::OutOfMemory { available, limit, .. } => {
                let inside = if weights { 0 } else { self.allocator.largest_free() };
                let (available, held) = (available.max(inside).min(bytes - ALIGNMENT), self.stats().resident);
                let would_help = self.could_offload && limit != MemoryLimit::Budget && held >= bytes - available;
                let weights = if would_help && held > SMALL_WEIGHT { held } else { 0 };
                Error::OutOfMemory { needed: bytes, available, limit, op: None, weights }
            }
            other => other,
        })
    }

    pub fn free(&mut self, address: u64, len: usize, region: Region) {
        if region.weights {
            self.spilled_weights -= if region.kind == MemoryKind::Host { region.len } else { 0 };
            return self.heap.release(address);
        }
        let bytes = len.next_multiple_of(ALIGNMENT);
        self.recent.push(address..address + bytes as u64);
        self.heap.stats.in_use -= bytes;
        self.allocator.free(&mut self.heap, address, bytes);
    }

    /// The longest block of working memory that could be had, if `weights` bytes of weights made way for it.
    pub fn available(&self, weights: usize) -> Result<Available> {
        let Available { bytes, limit } = self.heap.room(self.allocator.cached(), weights)?;
        Ok(Available { bytes: bytes.max(self.allocator.largest_free()) / ALIGNMENT * ALIGNMENT, limit })
    }

    /// What could be reserved of the card with nothing released, whatever the budget.
    pub fn card_room(&self) -> Result<usize> {
        self.heap.card_room(0).map(|room| room.bytes)
    }

    /// The most working memory that has been in use since the last call.
    pub fn take_most_in_use(&mut self) -> usize {
        std::mem::replace(&mut self.most_in_use, self.heap.stats.in_use)
    }

    pub fn release_cache(&mut self) {
        self.allocator.release_cache(&mut self.heap);
    }

    pub fn stats(&self) -> MemoryStats {
        MemoryStats { resident: self.heap.stats.weights - self.spilled_weights, ..self.heap.stats }
    }

    pub fn reset_peak(&mut self) {
        let stats = &mut self.heap.stats;
        (stats.peak, stats.peak_spilled, stats.peak_on_card) = (stats.reserved, stats.spilled, stats.on_card());
    }

    pub fn is_settled(&self, address: u64, len: usize) -> bool {
        !self.recent.overlaps(address..address + len as u64)
    }

    /// Taken before a wait for the compute stream, and given to [`settle`](Self::settle) after it.
    pub fn mark(&self) -> Mark {
        self.recent.mark()
    }

    pub fn settle(&mut self, mark: Mark) {
        self.recent.settle(mark);
    }
}

fn aligned(len: usize) -> usize {
    len.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX / ALIGNMENT * ALIGNMENT)
}
