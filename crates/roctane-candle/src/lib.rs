//! Roctane's VAE decoder as a Candle module: fused throughout, and in exact tiles when memory is short.
//!
//! The `rocm` device itself needs no crate but the patched `candle-core` and `candle-nn`.

use candle_core::{Device, Error, Module, Result, RocmDevice, RocmError, Tensor};
pub use roctane_vae::{LatentRange, Model, Options, Precision, Report};

/// The decoder of a [`Model`] on a `rocm` device. As a [`Module`], it takes latents in the VAE's own range.
pub struct Decoder {
    device: RocmDevice,
    decoder: roctane_vae::Decoder,
}

impl Decoder {
    /// Loads the decoder's weights onto `device`, which must be a `rocm` one.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let device = device.as_rocm_device()?.clone();
        let decoder = roctane_vae::Decoder::load(device.runtime(), model, options).map_err(translate)?;
        Ok(Self { device, decoder })
    }

    /// Decodes NCHW latents to images of their type, nominally from -1 to 1. Neither passes through the host.
    ///
    /// No gradient flows through it.
    pub fn decode(&self, latents: &Tensor, range: LatentRange) -> Result<(Tensor, Report)> {
        let (images, report) = self.decoder.decode_tensor(&self.device.view(latents)?, range).map_err(translate)?;
        Ok((self.device.tensor(images)?, report))
    }
}

impl Module for Decoder {
    fn forward(&self, latents: &Tensor) -> Result<Tensor> {
        Ok(self.decode(latents, LatentRange::Vae)?.0)
    }
}

fn translate(error: roctane_vae::Error) -> Error {
    match error {
        roctane_vae::Error::Runtime(error) => error.into(),
        other => Error::Rocm(RocmError::Other(other.into())),
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Guide;
