//! From latents to images.

use std::fmt;
use std::ops::ControlFlow;

use roctane::{DType, Device, Tensor};

use crate::network::{Callback, Engine, tensor_shape};
use crate::{Image, Latent, LatentRange, Model, Options, Progress, Report, Result};

/// A VAE's decoder on a device. Threads may share it: a run that lacks memory waits for the device's others.
///
/// It keeps the handle that it was loaded with, and so that handle's convolution policy.
pub struct Decoder {
    model: Model,
    engine: Engine,
}

impl Decoder {
    /// Loads the decoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self { engine: Engine::load(device, &model.decoder()?.still()?, options)?, model: model.clone() })
    }

    /// The type that it computes in. Under [`Precision::Auto`](crate::Precision::Auto), an overflow that f32 mends
    /// makes it f32 for good.
    pub fn dtype(&self) -> DType {
        self.engine.dtype()
    }

    /// Decodes a batch, whole if it fits in memory and in exact tiles if not.
    ///
    /// FLUX.2's latents may be packed in 128 channels, if they are ComfyUI's or in [`LatentRange::Sampler`].
    /// In that range, its 32 channels are taken to be still normalised.
    pub fn decode(&self, latent: &Latent) -> Result<(Image, Report)> {
        self.on_host(latent, None)
    }

    /// As [`decode`](Self::decode), and calls `progress` as the GPU advances. A `Break` ends it with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn decode_with_progress(
        &self,
        latent: &Latent,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Image, Report)> {
        self.on_host(latent, Some(&mut progress))
    }

    /// Decodes an NCHW tensor of any float type and strides, with no copy through the host.
    ///
    /// The image is row-major and has the latent's type. It is finished, and known to be finite, when this returns.
    /// Like any tensor, it counts against the device's budget.
    pub fn decode_tensor(&self, latent: &Tensor, range: LatentRange) -> Result<(Tensor, Report)> {
        self.on_device(latent, range, None)
    }

    /// As [`decode_tensor`](Self::decode_tensor), with the `progress` of
    /// [`decode_with_progress`](Self::decode_with_progress).
    pub fn decode_tensor_with_progress(
        &self,
        latent: &Tensor,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        self.on_device(latent, range, Some(&mut progress))
    }

    fn on_device(&self, latent: &Tensor, range: LatentRange, progress: Option<Callback>) -> Result<(Tensor, Report)> {
        let shape = tensor_shape("latent", latent)?;
        let shapes = [shape, self.model.decoded_shape_of(shape)?];
        self.engine.run_on_device(("latent", latent), self.model.scalings(range)?, shapes, progress)
    }

    /// What [`decode`](Self::decode) would report for a latent of `shape`, or [`Error::NoRoom`](crate::Error::NoRoom).
    /// It allocates nothing and decodes nothing.
    ///
    /// It plans for the memory that is available now or, given a `budget`, for an idle device with that budget.
    pub fn plan(&self, shape: [usize; 4], budget: Option<usize>) -> Result<Report> {
        self.engine.predict([shape, self.model.decoded_shape_of(shape)?], budget)
    }

    fn on_host(&self, latent: &Latent, progress: Option<Callback>) -> Result<(Image, Report)> {
        let (shape, latent) = self.model.decoder_input(latent)?;
        let (values, report) = self.engine.run_on_host(latent.values(), [latent.shape(), shape], progress)?;
        Ok((Image::from_finite(values, shape), report))
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Decoder").field("model", &self.model).finish_non_exhaustive()
    }
}
