//! The gradients of tensor ops and activations. Those of layers are with the layers.

use burn::prelude::*;
use burn::tensor::activation::*;
use burn::tensor::{DType, IndexingUpdateOp};

use crate::support::agree;

/// Differentiates each expression by the named operands.
macro_rules! gradients {
    ($case:ident, $operands:tt: $($result:expr),+ $(,)?) => {
        $(gradients!(@one $case, $operands, $result);)+
    };
    (@one $case:ident, [$($operand:ident),+], $result:expr) => {
        $case.differentiate(stringify!($result), [$($operand.clone()),+], |[$($operand),+]| $result)
    };
}

const TYPES: [DType; 3] = [DType::F32, DType::F64, DType::F16];

#[test]
fn gradients_of_pointwise_ops_agree() {
    agree(&TYPES, |c| {
        let (x, p) = (c.floats([2, 3, 4]), c.floats([2, 1, 4]).abs() + 0.5);
        gradients!(c, [x, p]: x + p, x - p, x * p, x / p, p.powf(x), x.atan2(p), x.hypot(p), x.remainder(p));
        gradients!(c, [x]: x.exp(), x.abs(), x.neg(), x.sin(), x.cos(), x.tanh(), x.erf(), x.atan(), x.square());
        gradients!(c, [x]: x.clamp(-1, 1), x.powi_scalar(3), relu(x), leaky_relu(x, 0.25), gelu(x), sigmoid(x), silu(x));
        gradients!(c, [x]: log_sigmoid(x), softmax(x, 1), log_softmax(x, 2));
        gradients!(c, [p]: p.log(), p.log1p(), p.sqrt(), p.recip(), p.powf_scalar(1.5));
    });
}

#[test]
fn gradients_of_reductions_and_products_agree() {
    agree(&TYPES, |c| {
        let (x, y) = (c.floats([2, 3, 4]), c.floats([1, 4, 5]));
        gradients!(c, [x]: x.sum(), x.mean(), x.sum_dim(1), x.mean_dim(2), x.max_dim(1), x.min_dim(2), x.max());
        gradients!(c, [x]: x.prod_dim(1), x.cumsum(2), x.cumprod(1), x.cummax(2), x.cummin(0), x.var(2));
        gradients!(c, [x, y]: x.matmul(y));
    });
}

#[test]
fn gradients_of_moves_agree() {
    agree(&TYPES, |c| {
        let (x, y, mask) = (c.floats([3, 4, 2]), c.floats([3, 2, 2]), c.truths([3, 4, 2]).autodiff());
        let [each, pairs] = [c.indices([3, 2, 2], 4), c.indices([1, 5, 2], 3)].map(Tensor::autodiff);
        let (line, add) = (c.indices([2], 4).autodiff(), IndexingUpdateOp::Add);
        gradients!(c, [x]: x.permute([2, 0, 1]).reshape([6, 4]), x.flip([1]), x.slice(s![1.., ..;-2]), x.repeat_dim(1, 2));
        gradients!(c, [x]: x.expand([2, 3, 4, 2]), x.unfold::<4, _>(1, 2, 1), x.mask_fill(mask.clone(), 2));
        gradients!(c, [x]: x.gather(1, each.clone()), x.select(1, line.clone()), x.gather_nd::<3, 3>(pairs.clone()));
        gradients!(c, [x, y]: x.slice_assign(s![.., 1..3], y), Tensor::cat(vec![y, x], 1));
        gradients!(c, [x, y]: x.scatter(1, each, y, add), x.select_assign(1, line, y, add));
    });
}
