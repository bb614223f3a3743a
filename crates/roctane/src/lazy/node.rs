//! Nodes: results that wait to be computed, or have been.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use smallvec::SmallVec;

use super::filters::Derived;
use super::form::row_major;
use super::kept::KeptFilter;
use super::load::Unread;
use super::op::Op;
use super::small::Small;
use crate::sync::lock;
use crate::{Scalar, Tensor, Weight};

pub(super) struct Node {
    /// Greater than those of its inputs.
    pub id: u64,
    /// Its shape and type, and the strides that its result is expected to have.
    pub form: Arc<Tensor>,
    /// The same in row-major order, which is the form of a view of all of it.
    pub whole: Arc<Tensor>,
    /// Its memory, and all that is derived from it, counts as weights.
    pub is_weight: bool,
    /// It would not fit, and waits only because a pattern may yet do without it.
    pub is_oversized: bool,
    /// A product with blocks feeds it, so attention may round it as that product did.
    pub follows_blocks: AtomicBool,
    /// How many [`Value`](super::Value)s there are of it.
    pub holders: AtomicUsize,
    /// It waits, and is expected to run. One that was fused away or has failed runs only if something reads it.
    is_due: AtomicBool,
    is_waiting: AtomicBool,
    /// It has been computed inside a kernel that did not store it.
    was_fused: AtomicBool,
    /// Held while its result is being queued, so that two threads never write one slice of a join.
    pub running: Mutex<()>,
    state: Mutex<State>,
}

#[derive(Clone)]
pub(super) enum Contents {
    Waiting(Arc<Op>),
    /// It has the node's shape, and any strides.
    Stored(Tensor),
    /// A weight that is held only in the form that convolutions read.
    Packed(Arc<KeptFilter>),
    /// A weight that may be off the card.
    Kept(Weight),
    /// A weight that is still in its file.
    Unread(Arc<Unread>),
    /// A weight that is held only as blocks or fp8.
    Small(Arc<Small>),
}

pub(super) struct State {
    pub contents: Contents,
    /// The nodes that read it, by id. Those that no longer do are swept out when the list is full.
    readers: SmallVec<[(u64, Weak<Node>); 2]>,
    /// Its tensor was given to code that may write through it.
    pub is_lent: bool,
    /// It was readied for a write, and the writer has yet to get its tensor.
    pub awaits_write: bool,
    /// The number that every element is.
    pub constant: Option<Scalar>,
    /// The memory of a join whose parts have begun to arrive.
    pub room: Option<Box<Tensor>>,
    pub derived: Derived,
}

impl State {
    /// Whether code outside the graph could write to it now.
    pub fn is_exposed(&mut self) -> bool {
        self.is_lent &= matches!(&self.contents, Contents::Stored(tensor) if tensor.is_shared());
        self.is_lent
    }
}

impl Node {
    pub fn new(form: impl Into<Arc<Tensor>>, contents: Contents, is_weight: bool, is_oversized: bool) -> Arc<Self> {
        static IDS: AtomicU64 = AtomicU64::new(1);
        let (form, is_waiting) = (form.into(), matches!(contents, Contents::Waiting(_)));
        let whole =
            if form.is_contiguous() { Arc::clone(&form) } else { row_major(&form, &form.shape, form.dtype).into() };
        Arc::new(Self {
            id: IDS.fetch_add(1, Relaxed),
            form,
            whole,
            is_weight,
            is_oversized,
            follows_blocks: false.into(),
            holders: 0.into(),
            is_due: is_waiting.into(),
            is_waiting: is_waiting.into(),
            was_fused: false.into(),
            running: Mutex::default(),
            state: Mutex::new(State {
                contents,
                readers: SmallVec::new(),
                is_lent: false,
                awaits_write: false,
                constant: None,
                room: None,
                derived: Derived::default(),
            }),
        })
    }

    /// It is never held across a launch, or together with another node's.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// It may be late to say no, and is never early.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Acquire)
    }

    /// Its op, while it waits.
    pub fn op(&self) -> Option<Arc<Op>> {
        if !self.is_waiting() {
            return None;
        }
        match &self.state().contents {
            Contents::Waiting(op) => Some(Arc::clone(op)),
            _ => None,
        }
    }

    pub fn is_held(&self) -> bool {
        self.holders.load(Relaxed) > 0
    }

    pub fn is_due(&self) -> bool {
        self.is_due.load(Relaxed)
    }

    /// Stops expecting it to run.
    pub fn shelve(&self) {
        self.is_due.store(false, Relaxed);
    }

    pub fn was_fused(&self) -> bool {
        self.was_fused.load(Relaxed)
    }

    pub fn note_fused(&self) {
        self.was_fused.store(true, Relaxed);
        self.shelve();
    }

    /// Notes a new reader, and says whether that must run at once because outside code could write to this node.
    pub fn add_reader(&self, reader: &Arc<Self>) -> bool {
        let mut state = self.state();
        if state.readers.len() == state.readers.capacity() {
            state.readers.retain(|(_, reader)| reader.strong_count() > 0);
            // A list that stays nearly full would be swept at every op.
            let live = state.readers.len();
            state.readers.reserve(live);
        }
        state.readers.push((reader.id, Arc::downgrade(reader)));
        self.is_due.store(matches!(state.contents, Contents::Waiting(_)), Relaxed);
        state.is_exposed()
    }

    /// The live nodes that have read it or wait to, of those whose ids pass `wanted`.
    pub fn readers(&self, wanted: impl Fn(u64) -> bool) -> SmallVec<[Arc<Self>; 4]> {
        self.state().readers.iter().filter(|(id, _)| wanted(*id)).filter_map(|(_, reader)| reader.upgrade()).collect()
    }

    pub fn has_due_reader(&self) -> bool {
        self.readers(|_| true).iter().any(|reader| reader.is_due())
    }

    /// Gives it its result, and lets go of its inputs.
    pub fn store(&self, tensor: Tensor) {
        debug_assert_eq!((&tensor.shape, tensor.dtype), (&self.form.shape, self.form.dtype));
        self.settle(Contents::Stored(tensor));
    }

    pub fn settle(&self, contents: Contents) {
        let mut state = self.state();
        let _inputs = (std::mem::replace(&mut state.contents, contents), state.room.take());
        self.is_waiting.store(false, Release);
        self.shelve();
        drop(state);
    }

    /// Moves the nodes that it waits for to `orphans`.
    fn release_inputs(&mut self, orphans: &mut Vec<Arc<Self>>) {
        let state = self.state.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner);
        if let Contents::Waiting(op) = &mut state.contents
            && let Some(op) = Arc::get_mut(op)
        {
            op.for_each_input(|input| orphans.extend(input.node.is_waiting().then(|| Arc::clone(&input.node))));
            *op = Op::Empty;
        }
    }
}

/// A chain that never ran can be longer than the stack is deep.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.release_inputs(&mut orphans);
        while let Some(orphan) = orphans.pop() {
            if let Some(mut orphan) = Arc::into_inner(orphan) {
                orphan.release_inputs(&mut orphans);
            }
        }
    }
}
