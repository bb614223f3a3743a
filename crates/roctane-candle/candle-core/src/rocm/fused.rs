//! Layers that Candle builds from several ops, as one. The shims' edits call these, and they are no public interface.

use roctane::Activation;

use super::conv::{self, Geometry};
use super::scores::Scores;
use super::storage::Contents;
use super::{RocmStorage, dtype, layout};
use crate::{Result, Shape, Storage, Tensor};

/// Whether a fused layer can take these tensors. It has no backward pass, and leaves mismatches for Candle to report.
pub fn applies(tensors: &[&Tensor]) -> bool {
    let first = tensors[0];
    let suits = |other: &&Tensor| {
        !other.track_op() && other.dtype() == first.dtype() && other.device().same_device(first.device())
    };
    first.device().is_rocm() && dtype::has_matrix_kernels(first.dtype()) && tensors.iter().all(suits)
}

/// A convolution along `AXES` axes, with its groups and its bias.
pub fn conv<const AXES: usize>(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    geometry: Geometry,
) -> Result<Tensor> {
    check_ranks(x, weight, AXES)?;
    let device = x.device().as_rocm_device()?;
    let (input, taps, bias) =
        (device.read(x)?, device.read(weight)?, bias.map(|b| Result::Ok((device.read(b)?, b.layout()))));
    let bias = bias.transpose()?;
    let bias = bias.as_ref().map(|(storage, layout)| (&**storage, *layout));
    device.tensor(conv::convolve((&input, x.layout()), (&taps, weight.layout()), bias, geometry)?)
}

pub(crate) fn conv_transpose(x: &Tensor, weight: &Tensor, geometry: Geometry, output_padding: usize) -> Result<Tensor> {
    check_ranks(x, weight, 1)?;
    let device = x.device().as_rocm_device()?;
    let (input, taps) = (device.read(x)?, device.read(weight)?);
    device.tensor(conv::transpose((&input, x.layout()), (&taps, weight.layout()), geometry, output_padding)?)
}

fn check_ranks(x: &Tensor, weight: &Tensor, axes: usize) -> Result<()> {
    match [x, weight].into_iter().find(|tensor| tensor.rank() != axes + 2) {
        Some(odd) => Err(crate::Error::UnexpectedNumberOfDims {
            expected: axes + 2,
            got: odd.rank(),
            shape: odd.shape().clone(),
        }
        .bt()),
        None => Ok(()),
    }
}

/// Gathers the statistics of `[batch, channels, ..]`, and leaves their application waiting.
pub fn group_norm(x: &Tensor, weight: &Tensor, bias: &Tensor, groups: usize, epsilon: f64) -> Result<Tensor> {
    let device = x.device().as_rocm_device()?;
    let (runtime, dims) = (device.runtime(), x.dims());
    let shape = [dims[0], dims[1], dims[2..dims.len() - 1].iter().product(), dims[dims.len() - 1]];
    let images = runtime.reshaped(&device.view(x)?, &shape)?;
    let [weight, bias] = [weight, bias].map(|tensor| Result::Ok(runtime.reshaped(&device.view(tensor)?, &[dims[1]])?));
    let norm = runtime.norm(&runtime.moments(&images, groups)?, &weight?, &bias?, epsilon as f32)?;
    Ok(RocmStorage::new(device, x.dtype(), Contents::Normalized(images, norm, Activation::Identity)).into_tensor(dims))
}

/// The softmax of scores that are waiting waits with them.
pub fn softmax(x: &Tensor, axis: usize) -> Result<Tensor> {
    let device = x.device().as_rocm_device()?;
    let storage = device.read(x)?;
    match storage.scores(x.layout()).filter(|_| axis + 1 == x.rank()).and_then(Scores::softmax) {
        Some(scores) => Ok(storage.holding(Contents::Scores(scores)).into_tensor(x.shape())),
        None => device.tensor(device.runtime().softmax(&storage.view(x.layout())?, axis)?),
    }
}

/// Joins images into channels-last ones of `shape`, if any of them lies that way.
pub(crate) fn cat_images(parts: &[impl AsRef<Tensor>], axis: usize, shape: &Shape) -> Result<Option<Storage>> {
    let (crate::Device::Rocm(device), &[n, c, h, w]) = (parts[0].as_ref().device(), shape.dims()) else {
        return Ok(None);
    };
    let parts = parts.iter().map(|part| device.view(part.as_ref())).collect::<Result<Vec<_>>>()?;
    if !parts.iter().any(layout::is_channels_last) {
        return Ok(None);
    }
    let (whole, mut start) = (device.runtime().empty_channels_last(&[n, c, h, w], parts[0].dtype())?, 0);
    for part in &parts {
        device.runtime().copy(part, &whole.narrow(axis, start, part.shape()[axis])?)?;
        start += part.shape()[axis];
    }
    Ok(Some(Storage::Rocm(device.hold(Ok(whole))?)))
}
