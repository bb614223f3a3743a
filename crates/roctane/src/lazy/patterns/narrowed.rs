//! The bias and the activation of a product with blocks whose f32 rows were rounded to bf16.
//!
//! They are done in bf16 too, as a bf16 model does them, so that they are the product's ending and no f32 result is
//! stored. A gate and a residual stay in f32.

use std::sync::atomic::Ordering::Relaxed;

use super::Match;
use super::algebra::narrower;
use crate::lazy::op::{Arg, Op};
use crate::lazy::value::View;
use crate::lazy::{Graph, Pointwise, Value};
use crate::ops::ACTIVATIONS;
use crate::{Binary, DType, Result, Unary};

fn is_product(view: &View) -> bool {
    let is_narrowed = |op: &Op| matches!(op, Op::Product(p) if p.small.as_ref().is_some_and(|small| small.is_narrowed));
    view.is_whole() && view.node.op().is_some_and(|op| is_narrowed(&op))
}

/// What an f32 view was widened from, if a product with blocks feeds it.
fn source(view: &View) -> Option<View> {
    view.node.follows_blocks.load(Relaxed).then(|| narrower(view))?
}

fn widened(graph: &Graph, value: Result<Value>) -> Result<Value> {
    graph.pointwise(Pointwise::Cast(DType::F32), &[(&value?).into()])
}

pub(super) fn bias(graph: &Graph, x: &View, bias: &View) -> Match {
    let product = source(x).filter(is_product)?;
    let is_vector = bias.form.strides.last() == Some(&1) && Some(&bias.distinct().form.len()) == x.shape().last();
    (is_vector && bias.node.is_weight).then(|| {
        let args = vec![Arg::View(product), Arg::View(graph.narrowed(&bias.distinct())?)];
        widened(graph, graph.step(Pointwise::Binary(Binary::Add), args))
    })
}

/// A join of such results, as FLUX's of its two streams' values, is made in bf16 and then widened. That changes no bits.
pub(super) fn join(graph: &Graph, axis: usize, parts: &[View]) -> Match {
    let in_bf16 = |part| source(part).filter(|part| part.dtype() == DType::BF16).map(Value::new);
    // Repeats of one part are left for attention, which does without them.
    let is_repeated = parts.iter().all(|part| part.same(&parts[0]));
    let parts: Vec<_> = parts.iter().map(in_bf16).collect::<Option<_>>().filter(|_| !is_repeated)?;
    Some(widened(graph, graph.join(&parts.iter().collect::<Vec<_>>(), axis)))
}

pub(super) fn activation(graph: &Graph, function: Unary, x: &View) -> Match {
    let x = source(x).filter(|x| x.is_whole() && ACTIVATIONS.contains(&function))?;
    let is_biased = || super::algebra::binary(&x, Binary::Add).is_some_and(|[product, _]| is_product(&product));
    (is_product(&x) || is_biased())
        .then(|| widened(graph, graph.step(Pointwise::Unary(function), vec![Arg::View(x.clone())])))
}
