//! The handle to a weight that may be off the card.

use std::fmt;
use std::sync::{Arc, MutexGuard};

use super::shelf::{Entry, Id, Shelf};
use crate::context::{Buffer, Context};
use crate::memory::{Doubts, SMALL_WEIGHT};
use crate::sync::lock;
use crate::weights::Origin;
use crate::{DType, Device, Result, Tensor};

/// Where a rehearsal takes every weight to lie: clear of real memory, and of its own buffers.
const NOWHERE: u64 = 1 << 59;

/// Values that never change, and that `offload` may move off the card. [`Device::lend`] gives them to an op.
///
/// Under any other strategy it is just a tensor. Cloning shares the values.
#[derive(Clone)]
pub struct Weight {
    /// With a ticket, it has no memory, and says only how the elements lie in what is lent.
    pub(crate) layout: Tensor,
    ticket: Option<Arc<Ticket>>,
}

/// Keeps an entry on the shelf.
struct Ticket {
    context: Arc<Context>,
    id: Id,
}

fn shelf(context: &Context) -> MutexGuard<'_, Shelf> {
    lock(&context.offload.as_ref().expect("only `offload` has weights that move").shelf)
}

impl Drop for Ticket {
    fn drop(&mut self) {
        shelf(&self.context).remove(self.id);
    }
}

impl Weight {
    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// The same values as `layout`, a view of its own, arranges them.
    pub(crate) fn viewed(&self, layout: Tensor) -> Self {
        Self { layout, ticket: self.ticket.clone() }
    }

    /// Says how many rows or pixels each of its values meets, which tells how long its op takes.
    pub(crate) fn note_rows(&self, rows: usize) {
        if let Some(ticket) = &self.ticket {
            shelf(&ticket.context).entry(ticket.id).rows = rows;
        }
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({:?}, {})", self.shape(), self.dtype())
    }
}

impl Device {
    /// Hands over a tensor from [`for_weights`](Self::for_weights). One that shares its memory stays on the card.
    #[doc(hidden)]
    pub fn keep(&self, tensor: Tensor) -> Weight {
        self.take_over(&tensor).unwrap_or(Weight { layout: tensor, ticket: None })
    }

    /// A weight as a tensor, for the ops that are queued while it lives. Nothing may write through it.
    ///
    /// A plan does not count its memory.
    #[doc(hidden)]
    pub fn lend(&self, weight: &Weight) -> Result<Tensor> {
        match &weight.ticket {
            Some(ticket) if !self.skips_work()? => {
                let buffer = shelf(&ticket.context).lend(&ticket.context, ticket.id)?;
                Ok(Tensor { buffer, ..weight.layout.clone() })
            }
            _ => Ok(weight.layout.clone()),
        }
    }

    /// Whether a weight of this size would ever leave the card.
    pub(crate) fn could_move(&self, bytes: usize) -> bool {
        self.context.offload.is_some() && bytes > SMALL_WEIGHT
    }

    /// Whether a tensor could be taken over, once nothing else shares it.
    pub(crate) fn could_take_over(&self, tensor: &Tensor) -> bool {
        self.could_move(tensor.buffer.len()) && tensor.buffer.is_own_weight() && self.owns(tensor)
    }

    /// As [`keep`](Self::keep), if it can move. The caller then drops `tensor`.
    pub(crate) fn take_over(&self, tensor: &Tensor) -> Option<Weight> {
        (self.could_take_over(tensor) && !tensor.is_shared()).then(|| {
            let (resident, doubts) = (Some(Arc::clone(&tensor.buffer)), Doubts::of([tensor]));
            let entry = Entry { resident, doubts, ..Entry::new(tensor.buffer.len()) };
            self.shelve(entry, |buffer| Tensor { buffer, ..tensor.clone() })
        })
    }

    /// The memory of a weight that is on the card, and that nothing else has or has borrowed. The caller then drops it.
    pub(crate) fn take_back(&self, weight: &Weight) -> Option<Tensor> {
        let ticket = weight.ticket.as_ref().filter(|ticket| Arc::strong_count(ticket) == 1)?;
        let mut shelf = shelf(&ticket.context);
        let entry = shelf.entry(ticket.id);
        Some(Tensor { buffer: entry.can_leave().then(|| entry.resident.clone())??, ..weight.layout.clone() })
    }

    /// A weight that is not read until there is room for it or it is used, if it may stay in its file.
    pub(crate) fn leave_in_file(&self, origin: &Origin) -> Option<Weight> {
        (self.could_move(origin.len()) && origin.lasts()).then(|| {
            let entry = Entry { origin: Some(origin.clone()), ..Entry::new(origin.len()) };
            self.shelve(entry, |buffer| Tensor::from_buffer(buffer, &origin.shape, origin.dtype))
        })
    }

    /// Reads as many of the weights that were left in their files as the card has room for.
    pub(crate) fn bring_in_new_weights(&self) {
        if self.context.offload.is_some() {
            shelf(&self.context).fill(&self.context, None);
        }
    }

    fn shelve(&self, entry: Entry, layout: impl FnOnce(Arc<Buffer>) -> Tensor) -> Weight {
        let layout = layout(Buffer::imaginary(&self.context, NOWHERE, entry.len).into());
        let id = shelf(&self.context).insert(entry);
        Weight { layout, ticket: Some(Ticket { context: Arc::clone(&self.context), id }.into()) }
    }
}
