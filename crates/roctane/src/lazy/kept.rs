//! Weights that `offload` may move off the card. Under any other strategy, nothing here does anything.
//!
//! A node gives up its tensor for a [`Weight`] as soon as nothing else shares it, and `Graph::tensor` borrows it back
//! for each kernel. A write, or outside code, gets its memory or a resident copy, which is given up in its turn.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use super::Graph;
use super::form::{compose, dense_order};
use super::group::{Group, Work};
use super::node::{Contents, Node};
use super::op::Op;
use super::value::View;
use crate::sync::lock;
use crate::{Device, Filter, Result, Tensor, Weight};

/// A step's inputs are less than the card divided by this. A longer run of uploads is a model that is being loaded.
const INPUTS: usize = 32;

#[derive(Default)]
pub(super) struct Keeping {
    /// The weights that were shared, or about to be written, when they could otherwise have been given up.
    loose: Mutex<Vec<Weak<Node>>>,
    /// The bytes of the large uploads since a product or a convolution last ran.
    uploaded: AtomicUsize,
}

/// A filter whose packed weight may be off the card. As a [`Filter`], it is good only for checks.
#[derive(Clone)]
pub(super) struct KeptFilter {
    filter: Filter,
    weight: Option<Weight>,
}

impl KeptFilter {
    pub fn new(device: &Device, mut filter: Filter) -> Self {
        let weight = device.take_over(&filter.packed);
        weight.iter().for_each(|weight| filter.packed = weight.layout.clone());
        Self { filter, weight }
    }

    /// The filter for a kernel, with a bias of dense f32 or with none.
    pub fn lend(&self, device: &Device, bias: Option<Tensor>) -> Result<Filter> {
        let mut filter = self.filter.with_bias(bias);
        if let Some(weight) = &self.weight {
            filter.packed = device.lend(weight)?;
        }
        Ok(filter)
    }
}

impl Deref for KeptFilter {
    type Target = Filter;

    fn deref(&self) -> &Filter {
        &self.filter
    }
}

fn weight_of(node: &Node) -> Option<Weight> {
    if let Contents::Kept(weight) = &node.state().contents { Some(weight.clone()) } else { None }
}

impl Graph {
    /// Lets a weight leave the card, now or once it is no longer shared.
    pub(super) fn keep(&self, node: &Arc<Node>) {
        if self.offloads && node.is_weight {
            lock(&self.keeping.loose).push(Arc::downgrade(node));
            self.keep_loose();
        }
    }

    /// Gives up the tensors of the loose weights that nothing shares any more.
    pub(super) fn keep_loose(&self) {
        let stays_loose = |node: Arc<Node>| {
            let mut state = node.state();
            let Contents::Stored(tensor) = &state.contents else { return false };
            if state.awaits_write {
                return true;
            }
            let Some(weight) = self.working.take_over(tensor) else { return self.working.could_take_over(tensor) };
            state.contents = Contents::Kept(weight);
            false
        };
        lock(&self.keeping.loose).retain(|node| node.upgrade().is_some_and(stays_loose));
    }

    /// Gives a weight its own memory again if it can, which spares a write the copy. [`keep`](Self::keep) undoes it.
    pub(super) fn take_back(&self, node: &Node) {
        let mut state = node.state();
        if let Contents::Kept(weight) = &state.contents
            && let Some(tensor) = self.working.take_back(weight)
        {
            state.contents = Contents::Stored(tensor);
        }
    }

    /// Whether an upload should count as a weight though nothing says that it is one, as burn-store's do not.
    pub(super) fn continues_a_load(&self, bytes: usize) -> bool {
        self.working.could_move(bytes) && self.keeping.uploaded.fetch_add(bytes, Relaxed) > self.ceiling / INPUTS
    }

    /// Whether a tensor that was just got from this node is only borrowed, and so must never be written.
    pub(super) fn is_kept(&self, node: &Node) -> bool {
        self.offloads && weight_of(node).is_some()
    }

    /// Tells a group's weights how much work they are for. It is true if the group is done, being a mere copy of one.
    pub(super) fn offer_weights(&self, group: &Group) -> bool {
        let form = &group.root.form;
        let rows = |channels: Option<&usize>| form.len() / channels.map_or(1, |&channels| channels.max(1));
        if matches!(group.name, "matmul" | "conv2d") {
            self.keeping.uploaded.store(0, Relaxed);
        }
        match &group.work {
            Work::Product(ended) => {
                weight_of(&ended.product.right.node).inspect(|weight| weight.note_rows(rows(form.shape.last())));
            }
            Work::Alone(op) => match &**op {
                Op::Conv(conv) => {
                    conv.filter.weight.iter().for_each(|weight| weight.note_rows(rows(form.shape.get(1))))
                }
                Op::Copy(view) => return shared_copy(view).map(|weight| group.root.settle(weight)).is_some(),
                _ => {}
            },
            Work::Expression(..) => {}
        }
        false
    }
}

/// A copy of most of a weight shares it, as one of a tensor would. Borrowed memory must not outlive its kernel.
fn shared_copy(view: &View) -> Option<Contents> {
    let weight = weight_of(&view.node)?;
    let layout = compose(&weight.layout, &view.form).filter(|layout| dense_order(layout).is_some())?;
    (2 * layout.len() * layout.dtype.size() > layout.buffer.len()).then(|| Contents::Kept(weight.viewed(layout)))
}
