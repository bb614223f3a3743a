//! ESRGAN and SRVGG.

use std::ops::ControlFlow;

use burn_tensor::{Device, Tensor};

use crate::{Error, Options, Progress, Report, UpscalerModel, runtime, through};

/// An [`UpscalerModel`] on a `rocm` device. It goes in exact tiles when memory is short.
#[derive(Debug)]
pub struct Upscaler(roctane_vae::Upscaler);

impl Upscaler {
    /// Loads the weights onto `device`.
    pub fn load(device: &Device, model: &UpscalerModel, options: Options<'_>) -> Result<Self, Error> {
        Ok(Self(roctane_vae::Upscaler::load(&runtime(device)?, model, options)?))
    }

    /// Enlarges NCHW images from -1 to 1, as a [`Decoder`](crate::Decoder) gives them, with the `progress` of
    /// [`decode_with_progress`](crate::Decoder::decode_with_progress). No gradient flows through it.
    pub fn upscale(
        &self,
        images: Tensor<4>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor<4>, Report), Error> {
        through(images, |images| self.0.upscale_tensor(images, progress))
    }

    /// As [`Decoder::plan`](crate::Decoder::plan), for images of `shape`.
    pub fn plan(&self, shape: [usize; 4], budget: Option<usize>) -> Result<Report, Error> {
        Ok(self.0.plan(shape, budget)?)
    }
}
