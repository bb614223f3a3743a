//! The account of all that a device has reserved from the driver.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::card::Card;
use super::{ALIGNMENT, MemoryOptions};
use crate::driver::Gpu;
use crate::size::MIB;
use crate::transfer::Transfers;
use crate::{Available, Error, MemoryKind, MemoryLimit, MemoryStats, Result};

/// What an [`Allocator`](super::Allocator) reserves its regions from. It refuses what would pass the budget or the
/// memory limit.
pub struct Heap {
    gpu: Arc<Gpu>,
    transfers: Arc<Transfers>,
    capacity: usize,
    card: Arc<Card>,
    /// While it is set, a region must leave this much of the card's room, whatever the driver would grant.
    spare: Option<usize>,
    regions: BTreeMap<u64, Region>,
    pub(super) stats: MemoryStats,
}

/// One allocation of the driver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Region {
    pub start: u64,
    pub len: usize,
    pub kind: MemoryKind,
    pub weights: bool,
}

impl Heap {
    pub(super) fn new(gpu: &Arc<Gpu>, transfers: &Arc<Transfers>, capacity: usize, options: &MemoryOptions) -> Self {
        let stats = MemoryStats { budget: options.budget, limit: options.limit, ..MemoryStats::default() };
        let (card, gpu, transfers) = (Card::of(gpu), Arc::clone(gpu), Arc::clone(transfers));
        Self { gpu, transfers, capacity, card, spare: None, regions: BTreeMap::new(), stats }
    }

    /// The bytes that the budget still allows, if there is a budget.
    pub fn remaining(&self) -> Option<usize> {
        self.stats.budget.map(|budget| budget - self.stats.reserved)
    }

    /// Reserves a region of exactly `bytes` from the driver, and returns its aligned address.
    ///
    /// The refusals of the budget, the limit and the driver are all [`Error::OutOfMemory`].
    pub fn reserve(&mut self, kind: MemoryKind, bytes: usize) -> Result<u64> {
        match self.remaining() {
            Some(left) if bytes > left => Err(Available { bytes: left, limit: MemoryLimit::Budget }.refuse(bytes)),
            _ => self.obtain(kind, bytes, false),
        }
    }

    /// Reserves a region that the budget and the peak do not count.
    pub(super) fn reserve_weights(&mut self, kind: MemoryKind, bytes: usize) -> Result<u64> {
        self.obtain(kind, bytes, true)
    }

    fn obtain(&mut self, kind: MemoryKind, len: usize, weights: bool) -> Result<u64> {
        if len == 0 {
            return Err(Error::invalid("reserve", "a region cannot be empty"));
        }
        let start =
            if kind == MemoryKind::Host { self.gpu.allocate(kind, len)? } else { self.take_of_card(kind, len)? };
        let Some(start) = start else { return Err(self.card_room(0)?.refuse(len)) };
        self.regions.insert(start, Region { start, len, kind, weights });
        let stats = &mut self.stats;
        *(if weights { &mut stats.weights } else { &mut stats.reserved }) += len;
        stats.spilled += if kind == MemoryKind::Host { len } else { 0 };
        stats.peak = stats.peak.max(stats.reserved);
        stats.peak_spilled = stats.peak_spilled.max(stats.spilled);
        stats.peak_on_card = stats.peak_on_card.max(stats.on_card());
        Ok(start)
    }

    fn take_of_card(&self, kind: MemoryKind, len: usize) -> Result<Option<u64>> {
        if let Some(spare) = self.spare
            && len.saturating_add(spare) > self.card_room(0)?.bytes
        {
            return Ok(None);
        }
        if !self.card.claim(len, self.stats.limit.unwrap_or(usize::MAX)) {
            return Ok(None);
        }
        let start = self.gpu.allocate(kind, len);
        if !matches!(start, Ok(Some(_))) {
            self.card.give_back(len);
        }
        start
    }

    /// Runs `reserve`, whose regions must leave `spare` bytes of the card's room. A driver may grant more than it has.
    pub(super) fn leaving<T>(&mut self, spare: usize, reserve: impl FnOnce(&mut Self) -> T) -> T {
        self.spare = Some(spare);
        let outcome = reserve(self);
        self.spare = None;
        outcome
    }

    /// Whether the caller has another way to make room than to give up the cache.
    pub(super) fn is_tentative(&self) -> bool {
        self.spare.is_some()
    }

    /// The most of the card that there can ever be.
    pub(super) fn ceiling(&self) -> usize {
        self.capacity.min(self.stats.limit.unwrap_or(usize::MAX))
    }

    /// Gives back the region that starts at `address`, once the device has finished all its work. Any other address
    /// is ignored.
    pub fn release(&mut self, address: u64) {
        let Some(Region { start, len, kind, weights }) = self.regions.remove(&address) else { return };
        self.transfers.forget(start);
        // SAFETY: the driver gave this region, no buffer in it is live, and the uploads held back for it are dropped.
        unsafe { self.gpu.free(kind, start) };
        let stats = &mut self.stats;
        *(if weights { &mut stats.weights } else { &mut stats.reserved }) -= len;
        if kind == MemoryKind::Host { stats.spilled -= len } else { self.card.give_back(len) }
    }

    /// The region that holds the whole of a block.
    pub(super) fn region_of(&self, address: u64, len: usize) -> Option<Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        (address.checked_add(len as u64)? <= region.start + region.len as u64).then_some(*region)
    }

    /// What could be reserved once `cached` bytes of working memory and `weights` were released. The budget wins over
    /// the driver, but not over the limit.
    pub(super) fn room(&self, cached: usize, weights: usize) -> Result<Available> {
        let Some(remaining) = self.remaining() else { return self.card_room(cached + weights) };
        let room = Available { bytes: remaining.saturating_add(cached), limit: MemoryLimit::Budget };
        Ok(self.within_limit(room, cached + weights))
    }

    /// What the card would have for this device once `freed` bytes were released, whatever the budget.
    pub(super) fn card_room(&self, freed: usize) -> Result<Available> {
        let room = room_on_device(self.gpu.free_memory()?, self.capacity, self.stats.on_card(), freed);
        Ok(self.within_limit(room, freed))
    }

    fn within_limit(&self, room: Available, freed: usize) -> Available {
        match self.stats.limit.map(|limit| limit.saturating_add(freed).saturating_sub(self.card.held())) {
            Some(left) if left < room.bytes => {
                Available { bytes: left / ALIGNMENT * ALIGNMENT, limit: MemoryLimit::Process }
            }
            _ => room,
        }
    }
}

/// The margin is for the driver's own rounding, for the kernels still to be loaded, and for the desktop.
fn room_on_device(reported: Option<usize>, capacity: usize, held: usize, cached: usize) -> Available {
    let unheld = capacity.saturating_add(cached).saturating_sub(held);
    let (room, limit) = match reported {
        // The driver's figure leaves out managed pages that have not migrated yet.
        Some(free) => (free.saturating_add(cached).min(unheld), MemoryLimit::Driver),
        None => (unheld, MemoryLimit::Capacity),
    };
    let margin = (capacity / 32).min(256 * MIB);
    Available { bytes: room.saturating_sub(margin) / ALIGNMENT * ALIGNMENT, limit }
}

impl Drop for Heap {
    fn drop(&mut self) {
        while let Some(&address) = self.regions.keys().next() {
            self.release(address);
        }
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Heap").field("regions", &self.regions.len()).field("stats", &self.stats).finish_non_exhaustive()
    }
}
