//! The record of a device's movable weights: lending them, and taking them off the card.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::host::{HostCopy, Pinning};
use super::laps::Laps;
use super::residency::ring_size;
use super::ring::Ring;
use super::waits::Waits;
use crate::context::{Buffer, Context};
use crate::driver::Queue;
use crate::memory::{Doubts, Region};
use crate::sync::lock;
use crate::weights::Origin;
use crate::{MemoryStats, Result};

/// The most weights of one op: codes, their scale and a LoRA's factors.
const WEIGHTS_OF_AN_OP: u64 = 4;

/// Counts up in the order of loading.
pub(super) type Id = u64;

/// A weight. It is always resident, on the host or in its file, and may be all three.
#[derive(Default)]
pub(super) struct Entry {
    pub len: usize,
    pub resident: Option<Arc<Buffer>>,
    pub copy: Option<HostCopy>,
    pub origin: Option<Origin>,
    pub doubts: Doubts,
    /// How many rows or pixels each value met in its last op, if that is known.
    pub rows: usize,
    /// The moments of its loading, its last use and its last copy to the ring, as [`Laps`] counts them.
    pub loaded: u64,
    pub used: Option<u64>,
    pub missed: Option<u64>,
    pub was_in_last_lap: bool,
}

impl Entry {
    pub fn new(len: usize) -> Self {
        Self { len, ..Self::default() }
    }

    /// Whether it is on the card, and not lent.
    pub fn can_leave(&self) -> bool {
        self.resident.as_ref().is_some_and(|buffer| Arc::strong_count(buffer) == 1)
    }

    /// New memory takes on the bad indices that the values came from.
    pub fn mark(&self, buffer: &Buffer) {
        buffer.standing.write(self.doubts.clone(), || true);
    }
}

/// An order in which any number of the first weights are spread evenly over the order of loading: multiples of the
/// golden ratio, modulo 1. It serves until a model has shown how it uses them.
pub(super) fn rank(id: Id) -> u64 {
    id.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

#[derive(Default)]
pub(super) struct Shelf {
    pub entries: BTreeMap<Id, Entry>,
    next_id: Id,
    pub ceiling: usize,
    pub ring: Option<Ring>,
    /// Until this moment no ring is opened, since an op had no room beside the last one and is about to be tried again.
    ringless_until: u64,
    pub pinning: Pinning,
    pub laps: Laps,
    pub streamed: u64,
    pub waits: Waits,
}

impl Shelf {
    pub fn new(ceiling: usize, pinning: Pinning) -> Self {
        Self { ceiling, pinning, ..Self::default() }
    }

    pub fn entry(&mut self, id: Id) -> &mut Entry {
        self.entries.get_mut(&id).expect("an entry lasts as long as its ticket")
    }

    /// The sum of the weights that are `wanted`.
    pub fn bytes(&self, wanted: impl Fn(&Entry) -> bool) -> usize {
        self.entries.values().filter(|entry| wanted(entry)).map(|entry| entry.len).sum()
    }

    pub fn insert(&mut self, entry: Entry) -> Id {
        self.next_id += 1;
        self.entries.insert(self.next_id, Entry { loaded: self.laps.now(), ..entry });
        self.pinning.forgive();
        self.next_id
    }

    pub fn remove(&mut self, id: Id) {
        self.entries.remove(&id);
        self.close_needless_ring();
    }

    /// The ring keeps its device open, so it must not outlast the weights.
    pub fn close_needless_ring(&mut self) {
        self.ring.take_if(|_| self.entries.values().all(|entry| entry.resident.is_some()));
    }

    pub fn ring_len(&self) -> usize {
        self.ring.as_ref().map_or(0, Ring::len)
    }

    /// The size of the ring that streaming would open, or 0 if there is one.
    pub fn missing_ring(&self) -> usize {
        match self.ring {
            Some(_) => 0,
            None => ring_size(self.entries.values().map(|entry| entry.len), self.ceiling),
        }
    }

    pub fn reclaimable(&self) -> usize {
        self.bytes(Entry::can_leave).saturating_sub(self.missing_ring())
    }

    /// The memory of a weight, ready for the kernels that are queued from now on.
    pub fn lend(&mut self, context: &Arc<Context>, id: Id) -> Result<Arc<Buffer>> {
        context.gpu.check()?;
        if let Some(ring) = &mut self.ring {
            ring.note_returns()?;
        }
        let buffer = match self.entry(id).resident.clone().or_else(|| self.ring.as_mut()?.find(id)) {
            Some(buffer) => buffer,
            None => {
                let start = self.waits.start(&context.gpu)?;
                let buffer = self.fetch(context, id)?;
                self.waits.stop(start).map(|()| buffer)?
            }
        };
        self.entry(id).used = Some(self.laps.note_use(id));
        Ok(buffer)
    }

    fn fetch(&mut self, context: &Arc<Context>, id: Id) -> Result<Arc<Buffer>> {
        self.rearrange(context, id);
        if let Some(buffer) = &self.entry(id).resident {
            return Ok(Arc::clone(buffer));
        }
        let len = self.entry(id).len;
        self.open_ring(context, self.missing_ring())?;
        let buffer = match self.ring.as_mut().map(|ring| ring.claim(len)).transpose()?.flatten() {
            Some(buffer) => buffer,
            // It is longer than the ring, or that is all lent. Kernels may still be using working memory.
            None => {
                let buffer = Buffer::owning(context, self.allocate(context, len, false)?, len);
                context.transfers.flush()?;
                Queue::TRANSFERS.iter().try_for_each(|&queue| context.gpu.order(Queue::Compute, queue))?;
                buffer.into()
            }
        };
        // SAFETY: the transfer streams wait for the last kernel that used this memory.
        unsafe { self.upload(context, &[(id, Arc::clone(&buffer))]) }?;
        self.ring.iter_mut().for_each(|ring| ring.label(&buffer, id));
        self.streamed += len as u64;
        self.entry(id).missed = Some(self.laps.now());
        Ok(buffer)
    }

    /// Opens a ring of `len`, unless there is one or the card has no room even without its weights.
    pub fn open_ring(&mut self, context: &Arc<Context>, len: usize) -> Result<()> {
        if self.ring.is_none() && len > 0 && self.laps.now() >= self.ringless_until {
            match self.allocate(context, len, true) {
                Err(error) if error.is_out_of_memory() => {}
                block => self.ring = Some(Ring::new(Buffer::owning(context, block?, len))),
            }
        }
        Ok(())
    }

    /// A block of memory. Weights give way before the cache does, which a loop would only have to reserve again.
    pub fn allocate(&mut self, context: &Context, len: usize, weights: bool) -> Result<(u64, Region)> {
        let memory = || lock(&context.memory);
        if weights && memory().card_room()? < len {
            memory().release_cache();
        }
        // What cannot fit anyway leaves the weights where they are.
        let free = memory().card_room()?;
        let MemoryStats { reserved, in_use, .. } = memory().stats();
        let most = free + (reserved - in_use) + self.bytes(Entry::can_leave) + self.ring_len();
        loop {
            let block = memory().allocate_in_room(len, weights);
            match block {
                Err(error) if error.is_card_full() && len <= most && self.demote_one(context, |_| true)? => {}
                Err(error) if error.is_out_of_memory() => break,
                block => return block,
            }
        }
        let block = memory().allocate(len, weights);
        match block {
            Err(error) if error.is_card_full() && len <= most && self.ring.take().is_some() => {
                let block = memory().allocate(len, weights);
                block.inspect_err(|_| self.ringless_until = self.laps.now() + WEIGHTS_OF_AN_OP)
            }
            block => block,
        }
    }

    /// Takes one of the weights that are `allowed` off the card. It is false if none can leave.
    ///
    /// An idle one goes first, and then one that is pinned already, since pinning takes far longer than any copy.
    pub fn demote_one(&mut self, context: &Context, allowed: impl Fn(&Entry) -> bool) -> Result<bool> {
        let is_idle = |entry: &Entry| self.laps.has_passed_over(entry.used.unwrap_or(entry.loaded));
        let candidates = self.entries.iter().filter(|(_, entry)| entry.can_leave() && allowed(entry));
        match candidates.max_by_key(|&(&id, entry)| (is_idle(entry), entry.is_pinned(), rank(id))) {
            Some((&id, _)) => self.demote(context, id).map(|()| true),
            None => Ok(false),
        }
    }

    /// Makes weights resident, for as long as the card has room.
    pub fn promote(&mut self, context: &Arc<Context>, ids: impl IntoIterator<Item = Id>) -> Result<()> {
        let mut targets = Vec::new();
        for id in ids {
            let len = self.entry(id).len;
            let block = lock(&context.memory).allocate_in_room(len, true);
            match block {
                Err(error) if error.is_out_of_memory() => break,
                block => targets.push((id, Arc::new(Buffer::owning(context, block?, len)))),
            }
        }
        // SAFETY: the memory is fresh from the driver.
        unsafe { self.upload(context, &targets) }?;
        for (id, buffer) in targets {
            let entry = self.entry(id);
            entry.resident = Some(buffer);
            entry.copy.take_if(|copy| !copy.is_pinned());
        }
        self.close_needless_ring();
        Ok(())
    }
}
