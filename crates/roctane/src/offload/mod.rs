//! The weights of the `offload` strategy: which are on the card, and how the others get there for a use.
//!
//! A [`Weight`] has no address. It is lent as an ordinary tensor for each op, and cannot move while that tensor lives.
//! One that is not resident is copied into a `ring` on a transfer stream. The host queues work far ahead of the GPU, so
//! that copy runs beside earlier kernels, and nothing has to guess which weight comes next.
//!
//! - `shelf` is the record of all weights. It takes them off the card when anything else needs the room.
//! - `host` holds them meanwhile: in pinned memory up to a cap, and then in their files or in ordinary memory.
//! - `laps` sees a model repeat, and then moves weights as `residency`, a pure choice, says.
//!
//! One lock guards all of it. It is taken before the device's memory, and nothing under it calls the device's handle.

mod host;
mod laps;
mod residency;
mod ring;
mod shelf;
mod waits;
mod weight;

use std::sync::Mutex;

use host::Pinning;
use shelf::Shelf;
pub use weight::Weight;

use crate::context::Context;
use crate::memory::Region;
use crate::sync::lock;
use crate::{ByteSize, Decision, MemoryStats, Result};

pub(crate) struct Offload {
    shelf: Mutex<Shelf>,
    pub decision: Decision,
}

impl Offload {
    /// `ceiling` is the most of the card that there can ever be.
    pub fn new(ceiling: usize, most_pinned: Option<usize>) -> Self {
        let (cap, reason) = most_pinned.map_or_else(host::default_cap, |cap| (cap, "it was asked for"));
        let decision = Decision::new("pinned weights", format!("up to {}", ByteSize(cap)), reason);
        Self { shelf: Mutex::new(Shelf::new(ceiling, Pinning::up_to(cap, most_pinned.is_none()))), decision }
    }

    /// A block of memory, for which weights leave the card if they must.
    pub fn allocate(&self, context: &Context, len: usize, weights: bool) -> Result<(u64, Region)> {
        let block = lock(&context.memory).allocate_in_room(len, weights);
        match block {
            Err(error) if error.is_out_of_memory() => lock(&self.shelf).allocate(context, len, weights),
            block => block,
        }
    }

    /// The bytes that weights could give up, and still be streamed.
    pub fn reclaimable(&self) -> usize {
        lock(&self.shelf).reclaimable()
    }

    /// Adds what the heap does not know.
    pub fn complete(&self, stats: MemoryStats) -> MemoryStats {
        let shelf = lock(&self.shelf);
        MemoryStats {
            resident: stats.resident.saturating_sub(shelf.ring_len()),
            offloaded: shelf.bytes(|entry| entry.resident.is_none()),
            pinned_weights: shelf.pinned(),
            streamed: shelf.streamed,
            waited: shelf.waits.total(),
            ..stats
        }
    }

    /// Taken before a wait for the compute stream, and given to [`count_waits`](Self::count_waits) after it.
    pub fn waits_begun(&self) -> u64 {
        lock(&self.shelf).waits.begun()
    }

    pub fn count_waits(&self, begun: u64) {
        lock(&self.shelf).waits.count(begun);
    }
}
