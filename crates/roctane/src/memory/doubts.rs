//! Which indexing ops a buffer's values come from, so that a bad index fails the reads of its own results. A
//! collective counts as one, since it too fails after it was queued.
//!
//! The host learns of a bad index only when it waits. Until then, a buffer holds the set of unchecked ops that it
//! depends on, as a bit for each op of the device's current [`Round`]. Once that round is over, the bits turn into
//! faults, and nearly always into none. An op on buffers with no doubts pays one atomic load for each.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::ThreadId;

use crate::Error;
use crate::sync::lock;

/// The most indexing ops of a round.
pub(crate) const SLOTS: usize = 512;

/// The faults of the indexing ops between two checks, from the second on. A device has one round open at a time.
pub(crate) type Round = OnceLock<Vec<Arc<Fault>>>;

/// Why a collective failed, if it has. That is set before any wait for it ends.
pub(crate) type Verdict = OnceLock<String>;

pub(crate) enum Cause {
    Index { index: i128, extent: usize },
    Collective(String),
}

/// An op that went wrong on the device.
pub(crate) struct Fault {
    /// The op's place in its round.
    pub slot: usize,
    pub cause: Cause,
    /// The thread that queued the op.
    pub thread: ThreadId,
    /// Whether that thread has had the error, after which it may read what an indexing op left.
    pub told: AtomicBool,
}

impl Fault {
    pub fn stops(&self, reader: ThreadId) -> bool {
        reader != self.thread || !self.told.load(Ordering::Relaxed) || self.is_lasting()
    }

    fn is_lasting(&self) -> bool {
        matches!(self.cause, Cause::Collective(_))
    }

    pub fn error(&self) -> Error {
        match &self.cause {
            &Cause::Index { index, extent } => Error::IndexOutOfRange { index, extent },
            Cause::Collective(cause) => Error::group(cause),
        }
    }
}

/// The indexing ops that failed, or may have, on the way to some values.
#[derive(Clone, Default)]
pub(crate) struct Doubts {
    unchecked: Option<(Arc<Round>, [u64; SLOTS / 64])>,
    /// At most one for a thread. Those of two threads stop every reader, so no more are kept.
    faults: Vec<Arc<Fault>>,
}

impl Doubts {
    pub fn about(round: &Arc<Round>, slot: usize) -> Self {
        let mut slots = [0; SLOTS / 64];
        slots[slot / 64] = 1 << (slot % 64);
        Self { unchecked: Some((Arc::clone(round), slots)), faults: Vec::new() }
    }

    pub fn is_unchecked(&self) -> bool {
        self.unchecked.is_some()
    }

    pub fn faults(&self) -> &[Arc<Fault>] {
        &self.faults
    }

    fn is_empty(&self) -> bool {
        self.unchecked.is_none() && self.faults.is_empty()
    }

    /// Takes in the outcome of its round, if that is over.
    pub fn settle(&mut self) {
        let Some((round, slots)) = self.unchecked.take_if(|(round, _)| round.get().is_some()) else { return };
        let is_own = |fault: &&Arc<Fault>| slots[fault.slot / 64] >> (fault.slot % 64) & 1 == 1;
        round.get().into_iter().flatten().filter(is_own).for_each(|fault| self.add_fault(fault));
    }

    pub fn merge(&mut self, other: &mut Self) {
        match (&mut self.unchecked, &other.unchecked) {
            (Some((round, slots)), Some((same, more))) if Arc::ptr_eq(round, same) && round.get().is_none() => {
                slots.iter_mut().zip(more).for_each(|(slots, more)| *slots |= more);
            }
            // Of two rounds, one was over before the other began.
            _ => {
                self.settle();
                other.settle();
                self.unchecked = self.unchecked.take().or_else(|| other.unchecked.clone());
            }
        }
        other.faults.iter().for_each(|fault| self.add_fault(fault));
    }

    pub fn add_fault(&mut self, fault: &Arc<Fault>) {
        if fault.is_lasting() {
            self.faults.clear();
        }
        self.faults.retain(|known| known.thread != fault.thread || known.stops(fault.thread));
        if self.faults.len() < 2 && self.faults.iter().all(|known| known.thread != fault.thread) {
            self.faults.push(Arc::clone(fault));
        }
    }
}

const SOUND: u8 = 0;
/// Nothing has been written yet.
const BLANK: u8 = 1;
const DOUBTFUL: u8 = 2;

/// The doubts of one buffer.
#[derive(Default)]
pub(crate) struct Standing {
    state: AtomicU8,
    doubts: Mutex<Doubts>,
}

impl Standing {
    /// For a buffer that nothing else holds yet.
    pub fn set_blank(&self) {
        self.state.store(BLANK, Ordering::Relaxed);
    }

    pub fn is_blank(&self) -> bool {
        self.state.load(Ordering::Relaxed) == BLANK
    }

    pub fn add_to(&self, all: &mut Doubts) {
        if self.state.load(Ordering::Acquire) == DOUBTFUL {
            self.update(|own| all.merge(own));
        }
    }

    /// Notes a write of values with these doubts. The earlier ones remain unless it fills the whole buffer.
    pub fn write(&self, mut doubts: Doubts, is_whole: impl FnOnce() -> bool) {
        let state = self.state.compare_exchange(BLANK, SOUND, Ordering::Acquire, Ordering::Acquire);
        if state == Err(DOUBTFUL) || !doubts.is_empty() {
            self.update(|own| if is_whole() { *own = doubts } else { own.merge(&mut doubts) });
        }
    }

    fn update(&self, change: impl FnOnce(&mut Doubts)) {
        let mut own = lock(&self.doubts);
        change(&mut own);
        self.state.store(if own.is_empty() { SOUND } else { DOUBTFUL }, Ordering::Release);
    }
}
