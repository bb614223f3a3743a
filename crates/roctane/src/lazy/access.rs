//! Between values and tensors: eager ops, reads, writes, and memory that outside code holds.

use std::sync::Arc;

use super::filters::Derived;
use super::form::{self, compose};
use super::node::{Contents, Node};
use super::value::View;
use super::{Graph, Value, WeightScope};
use crate::ops::CHANNELS_LAST;
use crate::{DType, Device, Error, Result, Tensor, bf16, f16};

impl Graph {
    /// A tensor as a value. While anything else shares its memory, and so might write it, ops on it run at once.
    pub fn hold(&self, tensor: Tensor) -> Result<Value> {
        self.stored(tensor).inspect(|value| self.keep(&value.0.node))
    }

    fn stored(&self, tensor: Tensor) -> Result<Value> {
        self.working.check_owns(&tensor)?;
        let (is_lent, is_weight) = (tensor.is_shared(), tensor.buffer.region().is_some_and(|region| region.weights));
        let form = Tensor { dtype: tensor.dtype, ..self.nothing.view(tensor.shape.clone(), tensor.strides.clone()) };
        let node = Node::new(form, Contents::Stored(tensor), is_weight, false);
        node.state().is_lent = is_lent;
        Ok(Value::new(View::whole(&node)))
    }

    /// Runs an op that the graph has no node for. It is called again if memory ran out while other ops waited.
    pub fn eager(&self, op: impl Fn(&Device) -> Result<Tensor>) -> Result<Value> {
        self.hold(self.with_room(|| op(self.device()))?)
    }

    /// As [`Device::tensor_from_bytes`]. One float is not uploaded, but becomes an argument of the ops that read it.
    pub fn upload(&self, bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Value> {
        let number = match (dtype, bytes) {
            (DType::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]),
            (DType::F16, &[a, b]) => f16::from_le_bytes([a, b]).to_f32(),
            (DType::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f32(),
            _ => f32::NAN,
        };
        let is_plain = number.is_normal() || number.is_infinite() || number.to_bits() == 0;
        if is_plain && self.matches_patterns() && shape.iter().all(|&extent| extent == 1) {
            return self.full(shape, number, dtype);
        }
        let _scope = self.continues_a_load(bytes.len()).then(WeightScope::enter);
        self.eager(|device| device.tensor_from_bytes(bytes, shape, dtype))
    }

    /// Computes a value, for an eager op to read now. The tensor has any strides.
    ///
    /// Nothing may write through it, unless [`make_exclusive`](Self::make_exclusive) came just before.
    pub fn read(&self, value: &Value) -> Result<Tensor> {
        let view = value.input();
        self.working.check_owns(&view.form)?;
        self.evaluate(&view.node)?;
        self.with_room(|| self.tensor(&view)).inspect(|_| self.note_taken(&view.node))
    }

    /// A weight that was readied for a write may move again once the tensor that it has just given is dropped.
    fn note_taken(&self, node: &Node) {
        if self.offloads {
            node.state().awaits_write = false;
        }
    }

    /// As [`read`](Self::read), for code that may keep the tensor and write through it.
    ///
    /// The ops that wait to read the value run first, and while the tensor lives, later ones run at once.
    pub fn expose(&self, value: &Value) -> Result<Tensor> {
        let node = &value.0.node;
        self.working.check_owns(&node.form)?;
        self.evaluate(node)?;
        node.readers(|_| true)
            .iter()
            .try_for_each(|reader| self.evaluate(reader).and_then(|()| self.detach(reader)))?;
        if !node.state().is_exposed() {
            self.take_back(node);
            let own = self.with_room(|| self.unshared(&value.0))?;
            let mut state = node.state();
            if !state.is_exposed() {
                state.contents = Contents::Stored(own.clone());
                (state.is_lent, state.constant, state.derived) = (true, None, Derived::default());
                drop(state);
                self.note_taken(node);
                self.keep(node);
                return Ok(compose(&own, &value.0.form).expect("it was laid out for this view"));
            }
        }
        self.tensor(&value.0)
    }

    /// The node's tensor in memory that no other node has, lying in a way that code written for eager ops expects.
    fn unshared(&self, view: &View) -> Result<Tensor> {
        let is_alone = matches!(&view.node.state().contents, Contents::Stored(tensor) if !tensor.is_shared());
        let (device, whole) = (self.handle(view.node.is_weight), self.tensor(&View::whole(&view.node))?);
        let is_alone = is_alone && !self.is_kept(&view.node);
        let is_images = |tensor: &Tensor| tensor.permute(&CHANNELS_LAST).is_ok_and(|pixels| pixels.is_contiguous());
        let is_usual = whole.is_contiguous()
            || compose(&whole, &view.form).is_some_and(|part| is_images(&whole) || view.is_whole() && is_images(&part));
        match (is_usual, is_alone) {
            (true, true) => Ok(whole),
            (true, false) => duplicate(device, &whole),
            (false, _) => device.fresh_copy(&whole),
        }
    }

    /// Readies a value for a write: it gets memory that nothing else reads, which is its own if it can be.
    ///
    /// The ops that are due to read it run first. Otherwise a key cache would be copied for every token.
    pub fn make_exclusive(&self, value: &mut Value) -> Result<()> {
        self.working.check_owns(&value.0.form)?;
        self.evaluate(&value.0.node)?;
        for reader in value.0.node.readers(|_| true).into_iter().filter(|reader| reader.is_due()) {
            // One that fails keeps the old value, and its own reader reports the error.
            let _ = self.evaluate(&reader);
        }
        if Arc::strong_count(&value.0.node) == 1 {
            self.take_back(&value.0.node);
        }
        let is_exclusive = value.is_exclusive();
        let tensor = self.with_room(|| {
            let tensor = self.tensor(&value.0)?;
            let is_exclusive = is_exclusive && !self.is_kept(&value.0.node);
            if is_exclusive { Ok(tensor) } else { duplicate(self.handle(value.is_weight()), &tensor) }
        })?;
        *value = self.stored(tensor)?;
        let mut state = value.0.node.state();
        (state.is_lent, state.awaits_write) = (false, true);
        drop(state);
        self.keep(&value.0.node);
        Ok(())
    }

    /// The memory of a view whose node has its result. Every kernel gets its operands here.
    pub(super) fn tensor(&self, view: &View) -> Result<Tensor> {
        let node = &view.node;
        let (is_exposed, contents) = {
            let mut state = node.state();
            (state.is_exposed(), state.contents.clone())
        };
        let whole = match contents {
            Contents::Stored(tensor) => tensor,
            Contents::Kept(weight) => self.working.lend(&weight)?,
            Contents::Unread(unread) => self.read_now(node).map(|()| unread.tensor.clone())?,
            Contents::Packed(filter) => {
                self.working.plain_weight(&filter.lend(&self.working, None)?)?.reshape(&node.form.shape)?
            }
            Contents::Small(small) => self.widen(node, &small)?,
            Contents::Waiting(op) => return Err(Error::invalid(op.name(), "it was read before it had run")),
        };
        if view.is_node() {
            return Ok(whole);
        }
        if let Some(tensor) = compose(&whole, &view.form) {
            return Ok(tensor);
        }
        // No strides express the view, so the node changes to the layout that suits every view.
        let dense = self.handle(node.is_weight).fresh_copy(&whole)?;
        let mut state = node.state();
        if !is_exposed && !state.is_lent && matches!(state.contents, Contents::Stored(_) | Contents::Kept(_)) {
            state.contents = Contents::Stored(dense.clone());
            drop(state);
            self.keep(node);
        }
        Ok(compose(&dense, &view.form).expect("a row-major tensor has every view"))
    }
}

fn duplicate(device: &Device, tensor: &Tensor) -> Result<Tensor> {
    let copy = device.empty_like(tensor, tensor.dtype)?;
    device.copy(tensor, &copy).map(|()| copy)
}

/// Whether two tensors are the same view of the same memory.
pub(super) fn coincide(a: &Tensor, b: &Tensor) -> bool {
    Arc::ptr_eq(&a.buffer, &b.buffer) && form::same(a, b)
}
