//! What Roctane adds to Burn's `rocm` device: options in code, a fused GroupNorm and SiLU, and its VAEs and upscalers.
//!
//! The device itself needs no crate but the patched `cubecl` and `burn-cubecl`.

mod upscaler;
mod vae;

use burn_dispatch::DispatchDevice;
use burn_tensor::activation::silu;
use burn_tensor::{DType, Device, Tensor};
pub use roctane;
use roctane::DeviceOptions;
pub use roctane_burn_backend::Failure;
use roctane_burn_backend::{Gpu, Primitive, Roctane};
pub use roctane_vae::{
    ClipWriter, Image, LatentRange, Model, Options, Padding, Precision, Progress, Report, Scaling, UpscalerModel,
    WriteOptions,
};

pub use self::upscaler::Upscaler;
pub use self::vae::{Decoder, Encoder};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Options came too late.
    #[error("rocm device {0} is open already; give it its options before its first tensor")]
    AlreadyOpen(usize),
    /// A device or a tensor belongs to another backend, or the tensor is quantized.
    #[error("expected a `rocm` device or a float tensor on one, but got {0}; move it there, or dequantize it")]
    NotRocm(String),
    /// The runtime failed.
    #[error(transparent)]
    Runtime(#[from] roctane::Error),
    /// An earlier op on the device failed.
    #[error(transparent)]
    Earlier(#[from] Failure),
    /// A VAE could not be loaded or run.
    #[error(transparent)]
    Vae(#[from] roctane_vae::Error),
}

impl Error {
    /// Whether a progress callback asked for this failure.
    pub fn is_cancelled(&self) -> bool {
        matches!(self, Self::Vae(roctane_vae::Error::Cancelled))
    }
}

/// Opens `Device::rocm(index)` with an allocator, a budget and a convolution policy chosen in code.
///
/// It must come before the device's first use, which would open it as the `ROCTANE_*` variables say.
pub fn open(index: usize, options: DeviceOptions) -> Result<Device, Error> {
    if Gpu::at(index).open(options)? { Ok(Device::rocm(index)) } else { Err(Error::AlreadyOpen(index)) }
}

/// The runtime's device behind a `rocm` one, for its chip, its memory figures and its ops.
pub fn runtime(device: &Device) -> Result<roctane::Device, Error> {
    match device.clone().without_autodiff().as_dispatch() {
        DispatchDevice::Cube(device) => Ok(Gpu::of(device).runtime()?.clone()),
        #[allow(unreachable_patterns, reason = "the other backends depend on the program's features")]
        other => Err(Error::NotRocm(format!("{other:?}"))),
    }
}

fn primitive<const D: usize>(tensor: Tensor<D>) -> Result<Primitive, Error> {
    let what = || format!("{:?} on {:?}", tensor.dtype(), tensor.device());
    tensor.clone().try_into_primitive::<Roctane>().map_err(|_| Error::NotRocm(what()))
}

/// Runs one of Roctane's networks, whose result has the type and the axes of its input.
fn through<const D: usize>(
    input: Tensor<D>,
    network: impl FnOnce(&roctane::Tensor) -> roctane_vae::Result<(roctane::Tensor, Report)>,
) -> Result<(Tensor<D>, Report), Error> {
    let dtype = input.dtype();
    let input = primitive(input.without_autodiff())?;
    let gpu = input.gpu();
    let (output, report) = network(&gpu.observe(|_| input.get())?)?;
    Ok((Tensor::from_primitive::<Roctane>(gpu.make(output.shape().to_vec(), dtype, |_| Ok(output))), report))
}

/// GroupNorm of NCHW images, and SiLU. `weight` and `bias` have an entry for each channel.
///
/// On a `rocm` device it reads the images once for their moments, and the convolution that follows applies the rest as
/// it loads them. With autodiff, in f64 or on another backend, it is Burn's own ops.
pub fn group_norm_silu(
    images: Tensor<4>,
    groups: usize,
    weight: Tensor<1>,
    bias: Tensor<1>,
    epsilon: f64,
) -> Tensor<4> {
    let plain =
        |tensor: &Tensor<1>| tensor.clone().try_into_primitive::<Roctane>().ok().filter(|_| !tensor.is_autodiff());
    let input = images.clone().try_into_primitive::<Roctane>().ok().filter(|_| !images.is_autodiff());
    if let (Some(input), Some(weight), Some(bias)) = (input, plain(&weight), plain(&bias))
        && let Some(output) = input.group_norm_silu(groups, &weight, &bias, epsilon)
    {
        return Tensor::from_primitive::<Roctane>(output);
    }
    let (shape @ [batch, channels, height, width], dtype) = (images.dims(), images.dtype());
    let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
    let grouped = images.reshape([batch, groups, channels / groups.max(1) * height * width]).cast(wide);
    let centred = grouped.clone() - grouped.mean_dim(2);
    let normal = centred.clone() / (centred.square().mean_dim(2) + epsilon).sqrt();
    let per_channel = |vector: Tensor<1>| vector.cast(dtype).reshape([1, channels, 1, 1]);
    silu(normal.cast(dtype).reshape(shape) * per_channel(weight) + per_channel(bias))
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/burn.md")]
struct Guide;
