//! candle-nn's ops in the runtime's terms.

use candle::rocm::roctane::lazy::{Pointwise, RowKind, Value};
use candle::rocm::roctane::{Pairing, Scores, Tensor as View, Unary};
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

/// The operands of an op that runs at once.
fn read(device: &RocmDevice, operands: [Value; 3]) -> Result<[View; 3]> {
    let [a, b, c] = operands.map(|operand| device.graph().read(&operand));
    Ok([a?, b?, c?])
}

pub(crate) fn sdpa(
    device: &RocmDevice,
    operands: [Value; 3],
    scale: &f32,
    cap: &f32,
    mask: &Option<Tensor>,
    causal: &bool,
) -> Result<Value> {
    let [queries, keys, values] = read(device, operands)?;
    let mask = mask.as_ref().map(|mask| Result::Ok(device.graph().read(&device.value(mask)?)?)).transpose()?;
    let scores = mask.iter().fold(Scores::scaled(*scale), Scores::biased);
    let scores = if *causal { scores.causal() } else { scores };
    // Candle's way to ask for no cap.
    let scores = if *cap == 1.0 { scores } else { scores.capped(*cap) };
    Ok(device.graph().eager(|runtime| runtime.attention_heads(&queries, &keys, &values, scores))?)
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
