//! What a device says of its memory.

use std::fmt;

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
}

/// How much working memory one more allocation may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Available {
    /// A multiple of 256. Memory that is only kept for reuse counts as available.
    pub bytes: usize,
    /// Where the number comes from.
    pub limit: MemoryLimit,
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
}

impl MemoryLimit {
    /// The end of an out-of-memory message, after the available size.
    pub(crate) fn refusal(self) -> &'static str {
        match self {
            Self::Budget => "left in the memory budget; raise the budget or use a smaller size",
            Self::Driver => "available on the device; close other GPU programs or use a smaller size",
            Self::Capacity => "available (the driver reports no figure); set a memory budget that it can meet",
        }
    }
}

impl fmt::Display for MemoryLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Budget => "budget",
            Self::Driver => "driver",
            Self::Capacity => "capacity",
        })
    }
}
