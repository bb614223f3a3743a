//! ESRGAN and SRVGG.

use std::ops::ControlFlow;

use candle_core::{Device, Module, Result, RocmDevice, Tensor};

use crate::{Options, Progress, Report, UpscalerModel, translate};

/// An [`UpscalerModel`] on a `rocm` device. It goes in exact tiles when memory is short.
#[derive(Debug)]
pub struct Upscaler {
    device: RocmDevice,
    upscaler: roctane_vae::Upscaler,
}

impl Upscaler {
    /// Loads the weights onto `device`, which must be a `rocm` one.
    pub fn load(device: &Device, model: &UpscalerModel, options: Options<'_>) -> Result<Self> {
        let device = device.as_rocm_device()?.clone();
        let upscaler = roctane_vae::Upscaler::load(device.runtime(), model, options).map_err(translate)?;
        Ok(Self { device, upscaler })
    }

    /// Enlarges NCHW images from -1 to 1, as a [`Decoder`](crate::Decoder) gives them, with the `progress` of
    /// [`decode_with_progress`](crate::Decoder::decode_with_progress). No gradient flows through it.
    pub fn upscale(
        &self,
        images: &Tensor,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        let (images, report) = self.upscaler.upscale_tensor(&self.device.view(images)?, progress).map_err(translate)?;
        Ok((self.device.tensor(images)?, report))
    }

    /// As [`Decoder::plan`](crate::Decoder::plan), for images of `shape`.
    pub fn plan(&self, shape: [usize; 4], budget: Option<usize>) -> Result<Report> {
        self.upscaler.plan(shape, budget).map_err(translate)
    }
}

impl Module for Upscaler {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        Ok(self.upscale(images, |_| ControlFlow::Continue(()))?.0)
    }
}
