//! Views of nodes: the graph's own, and those that adapters hold.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Pointwise;
use super::form::{self, compose};
use super::node::{Contents, Node};
use super::op::{Arg, Op};
use crate::dims::Dims;
use crate::{DType, Result, Tensor};

/// Some of a node's elements.
#[derive(Clone)]
pub(super) struct View {
    pub node: Arc<Node>,
    /// Its offset and strides count in the node's row-major order, however the result comes to lie in memory.
    pub form: Arc<Tensor>,
}

impl View {
    pub fn whole(node: &Arc<Node>) -> Self {
        Self { node: Arc::clone(node), form: Arc::clone(&node.whole) }
    }

    pub fn shape(&self) -> &[usize] {
        &self.form.shape
    }

    pub fn dtype(&self) -> DType {
        self.form.dtype
    }

    /// Another view of its node.
    pub fn with(&self, form: Tensor) -> Self {
        Self { node: Arc::clone(&self.node), form: form.into() }
    }

    /// Whether it is all of its node, in order, in any shape.
    pub fn is_whole(&self) -> bool {
        Arc::ptr_eq(&self.form, &self.node.whole)
            || self.form.len() == self.node.form.len() && self.form.is_contiguous()
    }

    /// Whether it is all of its node, in the node's own shape.
    pub fn is_node(&self) -> bool {
        Arc::ptr_eq(&self.form, &self.node.whole)
            || self.form.shape == self.node.form.shape && self.form.is_contiguous()
    }

    pub fn same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.node, &other.node)
            && (Arc::ptr_eq(&self.form, &other.form) || form::same(&self.form, &other.form))
    }

    /// The elements of `input`, which has the shape of this view's node, at the places that this view takes.
    pub fn of(&self, input: &Self) -> Option<Self> {
        if self.is_node() {
            return Some(input.clone());
        }
        Some(input.with(compose(&input.form, &self.form)?))
    }

    /// The operands of its node, at the places that this view takes.
    pub fn args(&self, args: &[Arg]) -> Option<Vec<Arg>> {
        let part = |arg: &Arg| arg.view().map_or_else(|| Some(arg.clone()), |input| self.of(input).map(Arg::View));
        args.iter().map(part).collect()
    }

    /// The waiting pointwise op that gives it, with operands of this view's shape.
    pub fn pointwise(&self) -> Option<(Pointwise, Vec<Arg>)> {
        let Op::Pointwise(op, args) = &*self.node.op()? else { return None };
        Some((*op, self.args(args)?))
    }

    /// The same elements, from behind as many waiting copies as strides allow.
    pub fn direct(mut self) -> Self {
        while let Some(Op::Copy(source)) = self.node.op().as_deref()
            && let Some(behind) = self.of(source)
        {
            self = behind;
        }
        self
    }

    /// The same with each repeated axis cut to one entry.
    pub fn distinct(&self) -> Self {
        self.with(form::distinct(&self.form))
    }

    /// Whether it is expected to lie in row-major order, as most views do.
    pub fn is_row_major(&self) -> bool {
        Arc::ptr_eq(&self.node.form, &self.node.whole) && self.form.is_contiguous()
    }

    /// The order in which its axes are expected to lie in memory, unless it repeats elements or no strides say.
    pub fn order(&self) -> Option<Dims> {
        let lying = compose(&self.node.form, &self.form).filter(|lying| !lying.is_broadcast())?;
        Some(if lying.is_contiguous() { (0..lying.shape.len()).collect() } else { lying.axis_order() })
    }
}

/// An array that may not have been computed yet. It never changes, and is cheap to clone.
///
/// Its views cost nothing, and fail as those of a [`Tensor`] do. [`Graph`](super::Graph) has those that may need a copy.
pub struct Value(pub(super) View);

impl Value {
    pub(super) fn new(view: View) -> Self {
        view.node.holders.fetch_add(1, Relaxed);
        Self(view)
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.form.len()
    }

    /// Whether an axis has no extent.
    pub fn is_empty(&self) -> bool {
        self.0.form.is_empty()
    }

    /// Whether its memory counts as weights.
    pub fn is_weight(&self) -> bool {
        self.0.node.is_weight
    }

    /// Whether it has been computed, and could be written with no copy.
    pub fn is_exclusive(&self) -> bool {
        Arc::strong_count(&self.0.node) == 1
            && !self.0.form.may_repeat_elements()
            && matches!(&self.0.node.state().contents, Contents::Stored(tensor) if tensor.is_exclusive())
    }

    /// As [`Tensor::narrow`].
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        Ok(Self::new(self.0.with(self.0.form.narrow(axis, start, len)?)))
    }

    /// As [`Tensor::permute`].
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        Ok(Self::new(self.0.with(self.0.form.permute(axes)?)))
    }

    /// As [`Tensor::broadcast_to`].
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        Ok(Self::new(self.0.with(self.0.form.broadcast_to(shape)?)))
    }

    /// What an op that is being recorded should read.
    pub(super) fn input(&self) -> View {
        self.0.clone().direct()
    }
}

impl Clone for Value {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        self.0.node.holders.fetch_sub(1, Relaxed);
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({:?}, {})", self.shape(), self.dtype())
    }
}
