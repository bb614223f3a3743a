//! candle-nn's ops in the runtime's terms.

pub(crate) use candle::rocm::fused::{applies, softmax};
use candle::rocm::roctane::{Binary, Pairing, Scores, Tensor as View, Unary};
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
            device.storage(crate::rocm::$function(device, [$($storage.view($layout)?),*] $(, &self.$field)*)?)
        }
    };
}

/// The start of a convolution layer's `forward`.
macro_rules! fused_conv {
    ($axes:literal, $layer:ident, $x:ident) => {
        if crate::rocm::applies_with($x, &$layer.weight, &$layer.bias) {
            let geometry = [$layer.config.padding, $layer.config.stride, $layer.config.dilation, $layer.config.groups];
            return candle::rocm::fused::conv::<$axes>($x, &$layer.weight, $layer.bias.as_ref(), geometry);
        }
    };
}

pub(crate) fn applies_with(x: &Tensor, weight: &Tensor, bias: &Option<Tensor>) -> bool {
    applies(&[x, weight, bias.as_ref().unwrap_or(weight)])
}

pub(crate) fn log_softmax(x: &Tensor, axis: usize) -> Result<Tensor> {
    let device = x.device().as_rocm_device()?;
    device.tensor(device.runtime().log_softmax(&device.view(x)?, axis)?)
}

pub(crate) fn norm_layer(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    centres: bool,
    eps: f64,
) -> Result<Tensor> {
    let device = x.device().as_rocm_device()?;
    let (runtime, x, weight) = (device.runtime(), device.view(x)?, device.view(weight)?);
    device.tensor(match (centres, bias.map(|bias| device.view(bias)).transpose()?) {
        (true, bias) => runtime.layer_norm(&x, Some(&weight), bias.as_ref(), eps)?,
        (false, None) => runtime.rms_norm(&x, Some(&weight), eps)?,
        (false, Some(bias)) => runtime.binary(Binary::Add, &runtime.rms_norm(&x, Some(&weight), eps)?, &bias)?,
    })
}

pub(crate) fn sigmoid(device: &RocmDevice, [x]: [View; 1]) -> Result<View> {
    Ok(device.runtime().unary(Unary::Sigmoid, &x)?)
}

pub(crate) fn softmax_last_dim(device: &RocmDevice, [x]: [View; 1]) -> Result<View> {
    Ok(device.runtime().softmax(&x, x.shape().len().saturating_sub(1))?)
}

pub(crate) fn rms_norm(device: &RocmDevice, [x, weight]: [View; 2], eps: &f32) -> Result<View> {
    Ok(device.runtime().rms_norm(&x, Some(&weight), f64::from(*eps))?)
}

pub(crate) fn layer_norm(device: &RocmDevice, [x, weight, bias]: [View; 3], eps: &f32) -> Result<View> {
    Ok(device.runtime().layer_norm(&x, Some(&weight), Some(&bias), f64::from(*eps))?)
}

pub(crate) fn sdpa(
    device: &RocmDevice,
    [queries, keys, values]: [View; 3],
    scale: &f32,
    cap: &f32,
    mask: &Option<Tensor>,
    causal: &bool,
) -> Result<View> {
    let mask = mask.as_ref().map(|mask| device.view(mask)).transpose()?;
    let scores = mask.iter().fold(Scores::scaled(*scale), Scores::biased);
    let scores = if *causal { scores.causal() } else { scores };
    // Candle's way to ask for no cap.
    let scores = if *cap == 1.0 { scores } else { scores.capped(*cap) };
    Ok(device.runtime().attention_heads(&queries, &keys, &values, scores)?)
}

pub(crate) fn rope(device: &RocmDevice, operands: [View; 3]) -> Result<View> {
    rotate(device, operands, 2, Pairing::Halves)
}

pub(crate) fn rope_i(device: &RocmDevice, operands: [View; 3]) -> Result<View> {
    rotate(device, operands, 2, Pairing::Neighbours)
}

pub(crate) fn rope_thd(device: &RocmDevice, operands: [View; 3]) -> Result<View> {
    rotate(device, operands, 1, Pairing::Halves)
}

/// The tables are `[optional batch, positions, pairs]`, and may have more positions than `x` has tokens.
fn rotate(device: &RocmDevice, [x, cos, sin]: [View; 3], token_axis: usize, pairing: Pairing) -> Result<View> {
    let spread = |table: View| {
        let positions = table.shape().len() - 2;
        let mut shape = [table.shape()[..positions].iter().product(), 1, 1, table.shape()[positions + 1]];
        shape[token_axis] = x.shape()[token_axis];
        table.narrow(positions, 0, shape[token_axis])?.reshape(&shape)
    };
    Ok(device.runtime().rotate(&x, &spread(cos)?, &spread(sin)?, pairing)?)
}
