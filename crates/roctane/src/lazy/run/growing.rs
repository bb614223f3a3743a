//! A join that adds a little to an earlier one, as a cache of keys does at each token.
//!
//! From the second such step on, its memory has room to spare, and the next step writes only what is new. The earlier
//! value keeps its elements, since it never reaches into that room. The room goes to the first join that asks, so two
//! branches from one cache cannot meet there.

use std::sync::{Arc, Weak};

use crate::context::Buffer;
use crate::lazy::Graph;
use crate::lazy::node::{Contents, Node};
use crate::lazy::op::Op;
use crate::lazy::value::View;
use crate::size::KIB;
use crate::{Result, Tensor};

/// A step adds one entry, or at most this fraction of what is there. The spare room is twice that.
const LONGEST_STEP: usize = 8;
/// Further room, so that a short cache too moves seldom.
const SPARE_BYTES: usize = 256 * KIB;

/// How far a join's memory reaches along its axis.
pub(in crate::lazy) struct Reach {
    axis: usize,
    capacity: usize,
    /// It says nothing of any other memory that the node is later given.
    buffer: Weak<Buffer>,
}

/// The entries that get memory when a growing join of `len`, each of `entry_bytes`, must move.
fn capacity(len: usize, entry_bytes: usize) -> usize {
    len + 2 * len / LONGEST_STEP + SPARE_BYTES / entry_bytes
}

/// Takes all the memory of a stored join along `axis`, if the view is one and nothing has taken it yet.
fn claim(earlier: &View, axis: usize) -> Option<Tensor> {
    let mut state = earlier.node.state();
    let Contents::Stored(mut memory) = state.contents.clone() else { return None };
    let is_its = |reach: &mut Reach| reach.axis == axis && reach.buffer.as_ptr() == Arc::as_ptr(&memory.buffer);
    memory.shape[axis] = state.derived.reach.take_if(is_its)?.capacity;
    Some(memory)
}

impl Graph {
    /// Memory for a join that has no place in another. Its first part may lie there already.
    pub(super) fn allocate_join(&self, join: &Node) -> Result<Tensor> {
        let (op, form) = (join.op(), &join.form);
        let Some(&Op::Join(axis, ref parts)) = op.as_deref().filter(|_| !form.is_empty() && !join.is_weight) else {
            return self.allocate(join);
        };
        let (first, len) = (&parts[0], form.shape[axis]);
        // Gaps in the innermost axis would break the alignment of its lines.
        let grows = first.is_node()
            && form.strides[axis] > 1
            && len - first.shape()[axis] <= (first.shape()[axis] / LONGEST_STEP).max(1);
        let memory = match grows.then(|| claim(first, axis)).flatten() {
            Some(memory) if memory.shape[axis] >= len => memory,
            Some(_) => {
                let mut shape = form.shape.clone();
                shape[axis] = capacity(len, form.len() / len * form.dtype.size());
                match self.working.empty_in_order(&shape, form.dtype, &form.axis_order()) {
                    Err(error) if error.is_out_of_memory() => self.allocate(join)?,
                    outcome => outcome?,
                }
            }
            None => self.allocate(join)?,
        };
        let reach = Reach { axis, capacity: memory.shape[axis], buffer: Arc::downgrade(&memory.buffer) };
        join.state().derived.reach = Some(reach);
        memory.narrow(axis, 0, len)
    }
}
