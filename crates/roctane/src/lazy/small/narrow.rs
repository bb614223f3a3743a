//! Rounding the f32 activations of a quantized model to bf16, for the matrix units.
//!
//! bf16 has f32's range, so nothing overflows: FLUX's activations pass f16's 65,504.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::lazy::graph::shelve_unread;
use crate::lazy::node::Node;
use crate::lazy::op::{Arg, Op};
use crate::lazy::patterns::narrower;
use crate::lazy::value::View;
use crate::lazy::{Graph, Pointwise, Value, WeightScope};
use crate::{DType, Result};

/// The most copies and joins that a cast is moved ahead of.
const MOST_DEPTH: usize = 4;

/// A node in bf16, so that its readers share one cast.
#[derive(Default)]
pub(in crate::lazy) struct Narrowed {
    /// It waits for the node, which so cannot own it.
    node: Weak<Node>,
    /// A weight's is stored, and kept.
    _kept: Option<Value>,
}

/// Whether an op is a product with blocks, or only takes such a result through steps, norms, copies and joins.
pub(in crate::lazy) fn follows_blocks(op: &Op) -> bool {
    match op {
        Op::Product(product) => product.small.as_ref().is_some_and(|small| small.weight.format.is_some()),
        Op::Conv(_) | Op::Attention(_) => false,
        _ => {
            let mut follows = false;
            op.for_each_input(|input| follows |= input.node.follows_blocks.load(Relaxed));
            follows
        }
    }
}

fn in_bf16(view: &View) -> Option<View> {
    narrower(view).filter(|source| source.dtype() == DType::BF16)
}

impl Graph {
    /// Whether this many rows of `dtype` are faster in bf16. A few wait on memory, and stay as they are.
    pub(in crate::lazy) fn gains_by_narrowing(&self, dtype: DType, rows: usize) -> Result<bool> {
        Ok(dtype == DType::F32 && self.working.quantized_rows_type(dtype, rows)? == DType::BF16)
    }

    /// The queries, keys and values in bf16, if a product with blocks feeds them and that is faster.
    pub(in crate::lazy) fn narrowed_heads(&self, operands: [View; 3]) -> Result<[View; 3]> {
        let is_fed = operands.iter().any(|view| view.node.follows_blocks.load(Relaxed));
        if !is_fed || !self.gains_by_narrowing(operands[0].dtype(), operands[0].shape()[2])? {
            return Ok(operands);
        }
        let [queries, keys, values] = operands.each_ref().map(|view| self.narrowed(view));
        Ok([queries?, keys?, values?])
    }

    /// An f32 view in bf16. The cast moves ahead of copies and joins, so that their f32 forms are never stored.
    pub(in crate::lazy) fn narrowed(&self, view: &View) -> Result<View> {
        let narrowed = self.narrowed_within(view, MOST_DEPTH)?;
        shelve_unread(&view.node);
        Ok(narrowed)
    }

    fn narrowed_within(&self, view: &View, depth: usize) -> Result<View> {
        if let Some(source) = in_bf16(view) {
            return Ok(source.direct());
        }
        let node = &view.node;
        let known = node.state().derived.narrowed.node.upgrade();
        if let Some(known) = known.and_then(|known| view.of(&View::whole(&known))) {
            return Ok(known.direct());
        }
        let takes_all = view.form.len() >= node.form.len() && view.distinct().form.len() >= node.form.len();
        let cast = |view: View| self.step(Pointwise::Cast(DType::BF16), vec![Arg::View(view)]);
        let narrowed = match node.op().filter(|_| depth > 0).as_deref() {
            Some(Op::Copy(source)) if takes_all || in_bf16(source).is_some() => {
                self.copy_of(self.narrowed_within(source, depth - 1)?)?
            }
            Some(Op::Join(axis, parts)) if takes_all => {
                let parts = parts.iter().map(|part| self.narrowed_within(part, depth - 1).map(Value::new));
                self.join(&parts.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>(), *axis)?
            }
            _ if takes_all => {
                let _scope = node.is_weight.then(WeightScope::enter);
                cast(View::whole(node))?
            }
            _ => return Ok(cast(view.clone())?.input()),
        };
        let mut state = node.state();
        if narrowed.0.is_whole() && !state.is_exposed() {
            let is_kept = node.is_weight && !narrowed.0.node.is_waiting();
            state.derived.narrowed =
                Narrowed { node: Arc::downgrade(&narrowed.0.node), _kept: is_kept.then(|| narrowed.clone()) };
        }
        drop(state);
        view.of(&narrowed.0).map_or_else(|| Ok(cast(view.clone())?.input()), |view| Ok(view.direct()))
    }
}
