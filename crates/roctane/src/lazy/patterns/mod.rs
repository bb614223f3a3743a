//! Sequences of small ops that become one large op.
//!
//! Each is matched backwards from its last op, as that is recorded, and so never by timing: these are the only
//! rewrites that may round differently. The nodes that a pattern passes over keep their ops, in case they are read.

mod algebra;
mod attention;
mod casts;
mod conv;
mod filled;
mod gelu;
mod group_norm;
mod join;
mod narrowed;
mod repeated;
mod rounded_norm;
mod rows;

pub(super) use algebra::narrower;
pub(super) use attention::unwidened;
pub(super) use casts::inline_constants;
pub(super) use conv::before_convolution;
pub(super) use repeated::without_repeats;

use super::op::{Arg, Op};
use super::{Graph, Pointwise, Value};
use crate::{Binary, Result, Tensor, Unary};

/// What a pattern gives: nothing if it does not match, and else the outcome of recording its op.
type Match = Option<Result<Value>>;

/// The value that takes the place of `op`, whose result has the form `form`.
pub(super) fn rewrite(graph: &Graph, op: &Op, form: &Tensor) -> Result<Option<Value>> {
    let matched = match op {
        Op::Pointwise(op, args) => match (*op, &args[..]) {
            (Pointwise::Cast(to), [Arg::View(x)]) => casts::fold(graph, x, to),
            (Pointwise::Unary(function), [Arg::View(x)]) => match function {
                Unary::Silu => group_norm::silu(graph, x),
                Unary::Relu => conv::relu(graph, x),
                _ => None,
            }
            .or_else(|| narrowed::activation(graph, function, x)),
            (Pointwise::Binary(function), [Arg::View(a), Arg::View(b)]) => match function {
                Binary::Add => group_norm::find(graph, a, b)
                    .or_else(|| conv::add(graph, a, b))
                    .or_else(|| narrowed::bias(graph, a, b))
                    .or_else(|| rows::affine(graph, a, b, 1)),
                Binary::Sub => rows::log_softmax(graph, a, b),
                Binary::Mul => group_norm::times_sigmoid(graph, a, b).or_else(|| rows::affine(graph, a, b, 0)),
                Binary::Div => rows::softmax(graph, a, b)
                    .or_else(|| rows::norm(graph, a, b))
                    .or_else(|| rounded_norm::find(graph, a, b)),
                _ => None,
            },
            (Pointwise::Binary(Binary::Mul), [Arg::View(x), Arg::Scalar(half)]) if half.float() == 0.5 => {
                gelu::find(graph, x)
            }
            _ => None,
        },
        Op::Rows(rows) => casts::unwiden_rows(graph, rows),
        Op::Join(axis, parts) => {
            narrowed::join(graph, *axis, parts).or_else(|| join::extend(graph, *axis, parts, form))
        }
        Op::Product(product) => filled::find(graph, product).or_else(|| attention::find(graph, product, form)),
        _ => None,
    };
    matched.transpose()
}

/// A node's value in the shape of the op that it replaces.
fn reshaped(graph: &Graph, value: Result<Value>, shape: &[usize]) -> Match {
    Some(value.and_then(|value| graph.reshape(&value, shape)))
}
