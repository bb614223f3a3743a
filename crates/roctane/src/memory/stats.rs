//! What a device says of its memory.

use std::fmt;
use std::time::Duration;

use crate::Error;

/// A device's memory at one moment, in bytes. Working memory is everything but weights.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The working memory that live tensors hold.
    pub in_use: usize,
    /// The working memory reserved from the driver: what is in use, and what is kept for reuse.
    pub reserved: usize,
    /// The most that `reserved` has been since the device opened, or since the peak was reset.
    pub peak: usize,
    /// The bound on `reserved`, if there is one.
    pub budget: Option<usize>,
    /// The memory that holds weights, which neither the peak nor the budget counts.
    pub weights: usize,
    /// The host memory pinned for transfers. It never shrinks, so it is also its own peak.
    pub pinned: usize,
    /// The part of `reserved` and `weights` that lies in host memory, because the device was full.
    pub spilled: usize,
    /// The most that `spilled` has been since the device opened, or since the peak was reset.
    pub peak_spilled: usize,
    /// The bound on all that the process reserves of this GPU, if there is one.
    pub limit: Option<usize>,
    /// The most that working memory and weights together have taken of the GPU, since the same moment as `peak`.
    pub peak_on_card: usize,
    /// The part of `weights` that stays on the GPU: neither spilled, nor the ring that streamed weights pass through.
    pub resident: usize,
    /// The weights that `offload` holds on the host or leaves in their files.
    pub offloaded: usize,
    /// The host memory pinned for weights by `offload`.
    pub pinned_weights: usize,
    /// All that `offload` has copied to the GPU for one use, since the device opened.
    pub streamed: u64,
    /// How long the GPU has waited for `offload`'s copies, as of the last read or `synchronize`.
    pub waited: Duration,
}

impl MemoryStats {
    pub(crate) fn on_card(&self) -> usize {
        self.reserved + self.weights - self.spilled
    }
}

/// How much working memory one more allocation may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Available {
    /// A multiple of 256. Memory that is only kept for reuse counts as available, as do weights that `offload` can move.
    pub bytes: usize,
    /// Where the number comes from.
    pub limit: MemoryLimit,
}

impl Available {
    pub(crate) fn refuse(self, needed: usize) -> Error {
        Error::OutOfMemory { needed, available: self.bytes, limit: self.limit, op: None, weights: 0 }
    }
}

/// The source of a figure for available memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryLimit {
    /// The user's budget, which wins over whatever the driver says.
    Budget,
    /// The free memory that the driver reports, less a margin.
    Driver,
    /// The chip's whole memory less what this device holds and a margin, because the driver would not report.
    Capacity,
    /// What the memory limit leaves of the process's share of the GPU.
    Process,
}

impl MemoryLimit {
    /// The end of an out-of-memory message, after the available size.
    pub(crate) fn refusal(self) -> &'static str {
        match self {
            Self::Budget => "left in the memory budget; raise the budget or use a smaller size",
            Self::Driver => "available on the device; close other GPU programs or use a smaller size",
            Self::Capacity => "available (the driver reports no figure); set a memory budget that it can meet",
            Self::Process => "left within the memory limit; raise ROCTANE_MEMORY_LIMIT or use a smaller size",
        }
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Budget => "budget",
            Self::Driver => "driver",
            Self::Capacity => "capacity",
            Self::Process => "limit",
        })
    }
}
