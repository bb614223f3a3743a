//! Device, pinned and managed memory. All of it is host memory; what differs is who may touch it.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, VecDeque};
use std::ptr::NonNull;

use roctane_hip_sys::*;

use super::{Handle, Outcome, State, fail, misuse, new_handle};
use crate::Usage;

/// All ones: a NaN in every float type.
pub(crate) const POISON: u8 = 0xff;
/// Poisoned bytes on each side of an allocation. A stray read gets NaNs, and a stray write is noticed.
const MARGIN: usize = 256;
const REMEMBERED_FREES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Device(usize),
    Pinned,
    Managed,
}

/// An allocation. Its `id` tells it from a later one at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub start: usize,
    pub bytes: usize,
    pub kind: Kind,
    id: Handle,
}

struct Allocation {
    region: Region,
    block: NonNull<u8>,
    layout: Layout,
    fine_grained: bool,
}

// SAFETY: it owns its block.
unsafe impl Send for Allocation {}

impl Allocation {
    fn new(kind: Kind, bytes: usize) -> Option<Self> {
        let alignment = if matches!(kind, Kind::Device(_)) { MARGIN } else { 4096 };
        let layout = Layout::from_size_align(bytes.checked_add(alignment + MARGIN)?, alignment).ok()?;
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { alloc::alloc(layout) })?;
        // SAFETY: the block has that size.
        unsafe { block.write_bytes(POISON, layout.size()) };
        let start = block.as_ptr().expose_provenance() + alignment;
        let fine_grained = !matches!(kind, Kind::Device(_));
        Some(Self { region: Region { start, bytes, kind, id: new_handle() }, block, layout, fine_grained })
    }

    /// Repairs the margins, and says whether they needed it.
    fn repair_margins(&mut self) -> bool {
        let mut damaged = false;
        for offset in [self.layout.align() - MARGIN, self.layout.size() - MARGIN] {
            // SAFETY: the margin lies in the block, and no kernel runs while the machine is locked for this.
            let margin = unsafe { self.block.add(offset).cast::<[u8; MARGIN]>().as_mut() };
            if *margin != [POISON; MARGIN] {
                (*margin, damaged) = ([POISON; MARGIN], true);
            }
        }
        damaged
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the block came from `alloc` with this layout.
        unsafe { alloc::dealloc(self.block.as_ptr(), self.layout) };
    }
}

#[derive(Default)]
pub(crate) struct Memory {
    live: BTreeMap<usize, Allocation>,
    freed: VecDeque<usize>,
}

impl Memory {
    /// The allocation that holds `address`, or ends at it.
    pub fn region_at(&self, address: usize) -> Option<Region> {
        let region = self.live.range(..=address).next_back()?.1.region;
        (address - region.start <= region.bytes).then_some(region)
    }

    pub fn is_live(&self, region: &Region) -> bool {
        self.region_at(region.start) == Some(*region)
    }

    pub fn is_fine_grained(&self, region: &Region) -> bool {
        self.live.get(&region.start).is_some_and(|held| held.fine_grained)
    }

    /// Sets the coherence of the allocation that is exactly this range. Advice on a part of one changes nothing.
    pub fn set_fine_grained(&mut self, start: usize, bytes: usize, fine_grained: bool) {
        if let Some(held) = self.live.get_mut(&start).filter(|held| held.region.bytes == bytes) {
            held.fine_grained = fine_grained;
        }
    }

    /// Whether an allocation began at `address` lately, and none is there now.
    pub fn was_freed(&self, address: usize) -> bool {
        self.freed.contains(&address) && self.region_at(address).is_none()
    }

    /// An allocation whose margins have been written to since the last look.
    pub fn find_overrun(&mut self) -> Option<Region> {
        let damaged = self.live.values_mut().filter_map(|held| held.repair_margins().then_some(held.region));
        damaged.reduce(|first, _| first)
    }
}

impl State {
    /// As in HIP, no bytes give a null pointer.
    pub fn allocate(&mut self, kind: Kind, bytes: usize) -> Outcome<usize> {
        if bytes == 0 {
            return Ok(0);
        }
        let room = match kind {
            Kind::Device(device) if !self.devices[device].spec.overcommits => {
                Some(self.devices[device].spec.memory - self.counts.memory_by_device[device].live)
            }
            Kind::Pinned => self.pinned_limit.map(|limit| limit - self.counts.pinned_memory.live),
            // HIP bounds each managed allocation by the first device's memory, but not their sum.
            Kind::Managed => Some(self.devices[0].spec.memory),
            Kind::Device(_) => None,
        };
        let fits = room.is_none_or(|room| bytes <= room);
        let Some(allocation) = fits.then(|| Allocation::new(kind, bytes)).flatten() else {
            return fail(hipErrorOutOfMemory);
        };
        for usage in self.usages(kind) {
            usage.live += bytes;
            usage.peak = usage.peak.max(usage.live);
        }
        let start = allocation.region.start;
        self.memory.live.insert(start, allocation);
        Ok(start)
    }

    /// As in HIP, it first waits for the owning device, or for all of them if the memory has no one owner.
    pub fn free(&mut self, address: usize, pinned: bool) -> Outcome {
        if address == 0 {
            return Ok(());
        }
        let Some(region) = self.memory.region_at(address).filter(|region| region.start == address) else {
            return misuse(hipErrorInvalidValue, format!("{address:#x} is not the start of a live allocation"));
        };
        let owner = match (region.kind, pinned) {
            (Kind::Device(device), false) => self.require_current("memory", device).map(|()| Some(device))?,
            (Kind::Managed, false) | (Kind::Pinned, true) => None,
            _ => return misuse(hipErrorInvalidValue, "pinned memory goes to hipHostFree, and all other to hipFree"),
        };
        self.finish_device(owner)?;
        let overrun = self.memory.live.remove(&address).is_some_and(|mut held| held.repair_margins());
        self.memory.freed.truncate(REMEMBERED_FREES);
        self.memory.freed.push_front(address);
        self.usages(region.kind).into_iter().for_each(|usage| usage.live -= region.bytes);
        if overrun {
            return misuse(hipErrorInvalidValue, format!("the host wrote outside these {} bytes", region.bytes));
        }
        owner.map_or(Ok(()), |_| self.working().map(drop))
    }

    /// The allocation that holds all of a range. `what` names the range in the error.
    pub fn range(&self, what: &str, address: usize, bytes: usize) -> Outcome<Region> {
        let Some(region) = self.memory.region_at(address) else {
            return misuse(
                hipErrorInvalidValue,
                format!("the {what} at {address:#x} is unpinned host memory, or has been freed"),
            );
        };
        let (offset, size) = (address - region.start, region.bytes);
        if bytes > size - offset {
            return misuse(
                hipErrorInvalidValue,
                format!("the {what}, {bytes} bytes at offset {offset}, runs past the end of its allocation of {size}"),
            );
        }
        Ok(region)
    }

    /// As [`range`](Self::range), for memory that `device` must be able to reach.
    pub fn device_range(&self, what: &str, address: usize, bytes: usize, device: usize) -> Outcome<Region> {
        let region = self.range(what, address, bytes)?;
        match region.kind {
            Kind::Device(owner) if owner != device && !self.devices[device].enabled_peers.contains(&owner) => misuse(
                hipErrorInvalidValue,
                format!("the {what} is memory of device {owner}, to which device {device} has no peer access"),
            ),
            _ => Ok(region),
        }
    }

    fn usages(&mut self, kind: Kind) -> Vec<&mut Usage> {
        let counts = &mut self.counts;
        match kind {
            Kind::Device(device) => vec![&mut counts.device_memory, &mut counts.memory_by_device[device]],
            Kind::Pinned => vec![&mut counts.pinned_memory],
            Kind::Managed => vec![&mut counts.managed_memory],
        }
    }
}
