//! GroupNorm: a layer norm of `[batch, groups, rest]`, and then a weight and a bias for each channel.

use super::algebra::{binary, unary};
use super::{Match, reshaped};
use crate::lazy::op::{GroupNorm, Op, Rows};
use crate::lazy::value::View;
use crate::lazy::{Graph, RowKind, Value};
use crate::ops::FLOATS;
use crate::{Activation, Binary, Result, Unary};

/// The vector, if a view of `[batch, channels, ..]` depends on the channel alone.
pub(super) fn per_channel(view: &View) -> Option<View> {
    let (distinct, &channels) = (view.distinct(), view.shape().get(1)?);
    Some(view.with(distinct.form.reshape(&[channels]).ok().filter(|_| distinct.shape()[1] == channels)?))
}

/// `scaled + bias`, where `scaled = normed * weight`.
pub(super) fn find(graph: &Graph, scaled: &View, bias: &View) -> Match {
    let &[batch, channels, ref middle @ .., width] = scaled.shape() else { return None };
    let [normed, weight] = binary(scaled, Binary::Mul)?;
    let (weight, bias) = (per_channel(&weight)?, per_channel(bias)?);
    let Op::Rows(Rows { norm, rows, affine: [None, None], .. }) = &*normed.node.op()? else { return None };
    let &[images, groups, _] = rows.shape() else { return None };
    let is_plain = norm.kind == RowKind::LayerNorm && norm.dtype == rows.dtype() && FLOATS.contains(&norm.dtype);
    let epsilon = Some(norm.epsilon as f32).filter(|epsilon| epsilon.is_finite() && *epsilon >= 0.0)?;
    if !(is_plain && normed.is_whole() && images == batch && channels.is_multiple_of(groups)) {
        return None;
    }
    let record = |images: View| {
        let images = images.direct();
        if images.is_node() {
            images.node.state().derived.groups = Some(groups);
        }
        add(graph, GroupNorm { images, weight, bias, groups, epsilon, activation: Activation::Identity })
    };
    let images = graph.reshape_view(rows, &[batch, channels, middle.iter().product(), width]);
    reshaped(graph, images.and_then(record), scaled.shape())
}

fn add(graph: &Graph, norm: GroupNorm) -> Result<Value> {
    let form = graph.form_like(norm.images.shape(), norm.images.dtype(), [&norm.images]);
    graph.add(Op::GroupNorm(norm), form)
}

/// The SiLU of a GroupNorm.
pub(super) fn silu(graph: &Graph, x: &View) -> Match {
    let Op::GroupNorm(norm) = &*x.node.op()? else { return None };
    if !(x.is_whole() && norm.activation == Activation::Identity) {
        return None;
    }
    reshaped(graph, add(graph, GroupNorm { activation: Activation::Silu, ..norm.clone() }), x.shape())
}

/// The same, written as `x * sigmoid(x)`.
pub(super) fn times_sigmoid(graph: &Graph, x: &View, sigmoid: &View) -> Match {
    silu(graph, &unary(sigmoid, Unary::Sigmoid).filter(|of| of.same(x))?)
}
