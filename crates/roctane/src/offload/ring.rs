//! The fixed stretch of the card that streamed weights pass through.
//!
//! A slot is guarded by two events. Kernels wait until it is filled, which every upload sees to. The next copy into it
//! waits until it is released, which is recorded on the compute stream once its tensor has been dropped.

use std::ops::Range;
use std::sync::Arc;

use super::shelf::Id;
use crate::context::Buffer;
use crate::driver::{Event, Queue};
use crate::{ALIGNMENT, Result};

pub(super) struct Ring {
    memory: Arc<Buffer>,
    slots: Vec<Slot>,
    /// Where the last slot ends.
    next: usize,
    spare_events: Vec<Event>,
}

struct Slot {
    range: Range<usize>,
    buffer: Arc<Buffer>,
    /// What it holds, once its copy has been queued.
    weight: Option<Id>,
    /// `None` while it is lent.
    released: Option<Event>,
}

impl Ring {
    pub fn new(memory: Buffer) -> Self {
        Self { memory: memory.into(), slots: Vec::new(), next: 0, spare_events: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Releases the slots whose tensors have been dropped, and whose kernels have therefore all been queued.
    pub fn note_returns(&mut self) -> Result<()> {
        for slot in &mut self.slots {
            if slot.released.is_none() && Arc::get_mut(&mut slot.buffer).is_some() {
                let mut event = self.spare_events.pop().map_or_else(|| Event::new(&self.memory.context().gpu), Ok)?;
                event.record(Queue::Compute)?;
                slot.released = Some(event);
            }
        }
        Ok(())
    }

    /// Lends a weight again if nothing has overwritten it.
    pub fn find(&mut self, id: Id) -> Option<Arc<Buffer>> {
        let slot = self.slots.iter_mut().find(|slot| slot.weight == Some(id))?;
        self.spare_events.extend(slot.released.take());
        Some(Arc::clone(&slot.buffer))
    }

    /// The next `len` bytes that are not lent, if there are so many. The transfer streams wait until they are released.
    pub fn claim(&mut self, len: usize) -> Result<Option<Arc<Buffer>>> {
        let Some(range) = self.gap(self.next, len).or_else(|| self.gap(0, len)) else { return Ok(None) };
        let buffer = Buffer::slice(&self.memory, range.start, len)?;
        for event in self.slots.iter().filter(|slot| slot.meets(&range)).filter_map(|slot| slot.released.as_ref()) {
            Queue::TRANSFERS.iter().try_for_each(|&queue| event.hold_back(queue))?;
        }
        let overwritten = self.slots.extract_if(.., |slot| slot.meets(&range));
        self.spare_events.extend(overwritten.filter_map(|slot| slot.released));
        self.next = range.end;
        self.slots.push(Slot { range, buffer: Arc::clone(&buffer), weight: None, released: None });
        Ok(Some(buffer))
    }

    /// Notes what was copied into the slot that was claimed last, if that is `buffer`.
    pub fn label(&mut self, buffer: &Arc<Buffer>, id: Id) {
        if let Some(slot) = self.slots.last_mut().filter(|slot| Arc::ptr_eq(&slot.buffer, buffer)) {
            slot.weight = Some(id);
        }
    }

    fn gap(&self, mut start: usize, len: usize) -> Option<Range<usize>> {
        loop {
            let range = Some(start..start + len.next_multiple_of(ALIGNMENT)).filter(|range| range.end <= self.len())?;
            match self.slots.iter().find(|slot| slot.released.is_none() && slot.meets(&range)) {
                Some(lent) => start = lent.range.end,
                None => return Some(range),
            }
        }
    }
}

impl Slot {
    fn meets(&self, range: &Range<usize>) -> bool {
        self.range.start < range.end && range.start < self.range.end
    }
}
