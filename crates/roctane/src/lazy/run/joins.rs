//! Copies and joins, which move only what does not already lie where it is wanted.

use std::sync::Arc;

use super::Target;
use crate::lazy::Graph;
use crate::lazy::access::coincide;
use crate::lazy::form::dense_order;
use crate::lazy::group::Place;
use crate::lazy::node::Node;
use crate::lazy::value::View;
use crate::{Result, Tensor};

impl Graph {
    /// New memory for a node, in the order that was expected of it.
    pub(super) fn allocate(&self, node: &Node) -> Result<Tensor> {
        let mut tensor = self.handle(node.is_weight).empty(&node.form.shape, node.form.dtype)?;
        tensor.strides.clone_from(&node.form.strides);
        Ok(tensor)
    }

    /// The memory at a place, in the shape of the node that goes there, if strides can express that.
    pub(super) fn slot(&self, place: &Place) -> Result<Option<Tensor>> {
        let Place { reader, view, outer, .. } = place;
        let memory = match (place.slice, outer) {
            (Some([axis, start]), _) => {
                Some(self.room(reader, outer.as_deref())?.narrow(axis, start, view.shape()[axis])?)
            }
            (None, Some(outer)) => self.slot(outer)?,
            (None, None) => None,
        };
        let unviewed =
            |memory: Tensor| memory.permute(&dense_order(&view.form)?).ok()?.reshape(&view.node.form.shape).ok();
        Ok(memory.and_then(unviewed))
    }

    /// The memory of a join that waits. The first part to arrive decides where it is.
    fn room(&self, join: &Node, place: Option<&Place>) -> Result<Tensor> {
        if let Some(room) = join.state().room.as_deref().cloned() {
            return Ok(room);
        }
        let slot = place.map(|place| self.slot(place)).transpose()?.flatten();
        let room = slot.map_or_else(|| self.allocate_join(join), Ok)?;
        Ok(Tensor::clone(join.state().room.get_or_insert(room.into())))
    }

    fn copy_unless_there(&self, source: &Tensor, destination: &Tensor) -> Result<()> {
        if coincide(source, destination) {
            Ok(())
        } else if Arc::ptr_eq(&source.buffer, &destination.buffer) {
            // A copy accepts slices of one buffer only where it can see that they lie apart.
            self.working.copy(&self.working.fresh_copy(source)?, destination)
        } else {
            self.working.copy(source, destination)
        }
    }
}

impl Target<'_> {
    pub(super) fn copy(&self, view: &View) -> Result<Tensor> {
        let is_exposed = view.node.state().is_exposed();
        let (source, slot) = (self.graph.tensor(view)?, self.slot([])?);
        // A small part is copied, so that the rest can be freed.
        let shares = !is_exposed
            && (view.node.is_weight || !self.root.is_weight)
            && 2 * source.len() * source.dtype.size() > source.buffer.len()
            && dense_order(&source).is_some();
        let output = match slot {
            Some(slot) => slot,
            None if shares => return Ok(source),
            None => self.graph.allocate(self.root)?,
        };
        self.graph.copy_unless_there(&source, &output).map(|()| output)
    }

    pub(super) fn join(&self, axis: usize, parts: &[View]) -> Result<Tensor> {
        let (room, mut start) = (self.graph.room(self.root, self.group.place.as_deref())?, 0);
        for part in parts {
            self.graph.copy_unless_there(&self.graph.tensor(part)?, &room.narrow(axis, start, part.shape()[axis])?)?;
            start += part.shape()[axis];
        }
        Ok(room)
    }
}
