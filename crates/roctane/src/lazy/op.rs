//! What a waiting node is to compute. Operands have been checked, and broadcast where the op does that.

use std::sync::Arc;

use smallvec::SmallVec;

use super::kept::KeptFilter;
use super::small::SmallProduct;
use super::value::View;
use super::{Pointwise, RowNorm, Scoring};
use crate::{Activation, DType, Fold, MatmulPolicy, Pairing, Pending, Scalar};

pub(super) enum Op {
    /// Unspecified values.
    Empty,
    Fill(Scalar),
    /// The elements of a view, numbered in its own row-major order. It moves none of them if it can help it.
    Copy(View),
    Pointwise(Pointwise, Vec<Arg>),
    Rows(Rows),
    /// A fold of these axes, or with none their mean.
    Reduce(Option<Fold>, Vec<usize>, View),
    /// Parts, one after another along an axis.
    Join(usize, Vec<View>),
    Product(Product),
    Attention(Attention),
    /// Of a value, its cosines and its sines.
    Rotate([View; 3], Pairing),
    Conv(Box<Convolution>),
    GroupNorm(GroupNorm),
    /// Images, with each pixel repeated down and across.
    Doubled(View),
    /// The result of a collective that has begun.
    Collective(Box<Pending>),
}

/// An operand of a pointwise op.
#[derive(Clone)]
pub(super) enum Arg {
    View(View),
    Scalar(Scalar),
}

impl Arg {
    pub fn view(&self) -> Option<&View> {
        match self {
            Self::View(view) => Some(view),
            Self::Scalar(_) => None,
        }
    }
}

/// The operands' types, as [`Pointwise::result_type`] takes them.
pub(super) fn types(args: &[Arg]) -> SmallVec<[Option<DType>; 3]> {
    args.iter().map(|arg| arg.view().map(View::dtype)).collect()
}

/// A norm of the last axis.
#[derive(Clone)]
pub(super) struct Rows {
    pub norm: RowNorm,
    pub rows: View,
    /// The weight and the bias.
    pub affine: [Option<View>; 2],
    /// A pattern made it, and may still give it its weight and its bias.
    pub is_open: bool,
}

#[derive(Clone)]
pub(super) struct Product {
    pub left: View,
    pub right: View,
    /// The one in force when it was recorded.
    pub policy: MatmulPolicy,
    /// With it, `right` is the codes of a matrix whose transpose is meant.
    pub small: Option<Arc<SmallProduct>>,
}

impl Product {
    pub fn for_each_input<'a>(&'a self, mut visit: impl FnMut(&'a View)) {
        [&self.left, &self.right].into_iter().for_each(&mut visit);
        self.small.iter().for_each(|small| small.weight.for_each_extra(&mut visit));
    }
}

/// Each view is `[batch, heads, .., ..]`.
pub(super) struct Attention {
    pub queries: View,
    pub keys: View,
    pub values: View,
    pub bias: Option<View>,
    pub scoring: Scoring,
}

/// A GroupNorm of NCHW images, and the activation after it.
#[derive(Clone)]
pub(super) struct GroupNorm {
    pub images: View,
    pub weight: View,
    pub bias: View,
    pub groups: usize,
    pub epsilon: f32,
    pub activation: Activation,
}

#[derive(Clone)]
pub(super) struct Convolution {
    /// With a norm, they are the images that it reads.
    pub images: View,
    pub norm: Option<GroupNorm>,
    /// It has no bias of its own.
    pub filter: KeptFilter,
    /// Before and after, down and then across.
    pub padding: [[usize; 2]; 2],
    pub bias: Option<View>,
    pub residual: Option<View>,
    pub relu: bool,
    /// The policy chose `builtin` when it was recorded. Any other convolution runs at once, under that policy.
    pub is_builtin: bool,
}

impl Op {
    /// The name by which errors and the log know it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Fill(_) => "full",
            Self::Copy(_) => "copy",
            Self::Pointwise(op, _) => op.name(),
            Self::Rows(rows) => rows.norm.kind.name(),
            Self::Reduce(Some(_), ..) => "reduce",
            Self::Reduce(None, ..) => "mean",
            Self::Join(..) => "join",
            Self::Product(_) => "matmul",
            Self::Attention(_) => "attention",
            Self::Rotate(..) => "rotate",
            Self::Conv(_) => "conv2d",
            Self::GroupNorm(_) => "group_norm",
            Self::Doubled(_) => "interpolate",
            Self::Collective(_) => "collective",
        }
    }

    /// Calls `visit` with each view that it reads.
    pub fn for_each_input<'a>(&'a self, mut visit: impl FnMut(&'a View)) {
        match self {
            Self::Empty | Self::Fill(_) | Self::Collective(_) => {}
            Self::Copy(view) | Self::Reduce(_, _, view) | Self::Doubled(view) => visit(view),
            Self::Pointwise(_, args) => args.iter().filter_map(Arg::view).for_each(visit),
            Self::Rows(Rows { rows, affine, .. }) => affine.iter().flatten().chain([rows]).for_each(visit),
            Self::Join(_, parts) => parts.iter().for_each(visit),
            Self::Product(product) => product.for_each_input(visit),
            Self::Attention(Attention { queries, keys, values, bias, .. }) => {
                [queries, keys, values].into_iter().chain(bias).for_each(visit);
            }
            Self::Rotate(operands, _) => operands.iter().for_each(visit),
            Self::Conv(conv) => {
                let vectors = conv.norm.iter().flat_map(|norm| [&norm.weight, &norm.bias]);
                vectors.chain([&conv.images]).chain(&conv.bias).chain(&conv.residual).for_each(visit);
            }
            Self::GroupNorm(norm) => [&norm.images, &norm.weight, &norm.bias].into_iter().for_each(visit),
        }
    }
}
