//! candle-nn's ops in the runtime's terms.

use candle::rocm::roctane::lazy::{Pointwise, RowKind, Scoring, Value};
use candle::rocm::roctane::{Pairing, Unary};
use candle::{Result, RocmDevice, Tensor};

/// A custom op's `rocm_fwd`: calls a function of this module with the op's operands, and then these fields of it.
macro_rules! rocm_fwd {
    (1, $($rest:tt)*) => { rocm_fwd!([a a_layout] $($rest)*); };
    (2, $($rest:tt)*) => { rocm_fwd!([a a_layout, b b_layout] $($rest)*); };
    (3, $($rest:tt)*) => { rocm_fwd!([a a_layout, b b_layout, c c_layout] $($rest)*); };
    ([$($storage:ident $layout:ident),*] $function:ident $(, $field:ident)*) => {
        fn rocm_fwd(
            &self,
            $($storage: &candle::RocmStorage, $layout: &candle::Layout),*
        ) -> candle::Result<(candle::RocmStorage, candle::Shape)> {
            let device = candle::backend::BackendStorage::device([$($storage),*][0]);
            let result = crate::rocm::$function(device, [$($storage.value($layout)?),*] $(, &self.$field)*)?;
            let shape = candle::Shape::from_dims(result.shape());
            Ok((device.hold(Ok(result))?, shape))
        }
    };
}

pub(crate) fn sigmoid(device: &RocmDevice, [x]: [Value; 1]) -> Result<Value> {
    Ok(device.graph().pointwise(Pointwise::Unary(Unary::Sigmoid), &[(&x).into()])?)
}

pub(crate) fn softmax_last_dim(device: &RocmDevice, [x]: [Value; 1]) -> Result<Value> {
    Ok(device.graph().rows(RowKind::Softmax, 0.0, &x, None, None)?)
}

pub(crate) fn rms_norm(device: &RocmDevice, [x, weight]: [Value; 2], eps: &f32) -> Result<Value> {
    Ok(device.graph().rows(RowKind::RmsNorm, f64::from(*eps), &x, Some(&weight), None)?)
}

pub(crate) fn layer_norm(device: &RocmDevice, [x, weight, bias]: [Value; 3], eps: &f32) -> Result<Value> {
    Ok(device.graph().rows(RowKind::LayerNorm, f64::from(*eps), &x, Some(&weight), Some(&bias))?)
}

pub(crate) fn sdpa(
    device: &RocmDevice,
    operands: [Value; 3],
    scale: &f32,
    cap: &f32,
    mask: &Option<Tensor>,
    causal: &bool,
) -> Result<Value> {
    let bias = mask.as_ref().map(|mask| device.value(mask)).transpose()?;
    // A cap of 1 is Candle's way to ask for none.
    let scoring =
        Scoring { scale: *scale, cap: Some(*cap).filter(|&cap| cap != 1.0), causal: *causal, nan_if_hidden: false };
    Ok(device.graph().attention(operands.each_ref(), None, bias.as_ref(), scoring)?)
}

pub(crate) fn rope(device: &RocmDevice, operands: [Value; 3]) -> Result<Value> {
    rotate(device, operands, 2, Pairing::Halves)
}

pub(crate) fn rope_i(device: &RocmDevice, operands: [Value; 3]) -> Result<Value> {
    rotate(device, operands, 2, Pairing::Neighbours)
}

pub(crate) fn rope_thd(device: &RocmDevice, operands: [Value; 3]) -> Result<Value> {
    rotate(device, operands, 1, Pairing::Halves)
}

/// The tables are `[optional batch, positions, pairs]`, and may have more positions than `x` has tokens.
fn rotate(device: &RocmDevice, [x, cos, sin]: [Value; 3], token_axis: usize, pairing: Pairing) -> Result<Value> {
    let spread = |table: Value| {
        let positions = table.shape().len() - 2;
        let mut shape = [table.shape()[..positions].iter().product(), 1, 1, table.shape()[positions + 1]];
        shape[token_axis] = x.shape()[token_axis];
        device.graph().reshape(&table.narrow(positions, 0, shape[token_axis])?, &shape)
    };
    Ok(device.graph().rotate([&x, &spread(cos)?, &spread(sin)?], pairing)?)
}
