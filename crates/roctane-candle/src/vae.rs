//! The two halves of a VAE.

use std::ops::ControlFlow;

use candle_core::{Device, Module, Result, RocmDevice, Tensor};
use roctane_vae::any::{AnyDecoder, AnyEncoder, Watcher};

use crate::{Image, LatentRange, Model, Options, Progress, Report, translate};

/// The decoder of a [`Model`] on a `rocm` device. As a [`Module`], it takes latents in the VAE's own range.
#[derive(Debug)]
pub struct Decoder {
    device: RocmDevice,
    decoder: AnyDecoder,
}

impl Decoder {
    /// Loads the decoder's weights onto `device`, which must be a `rocm` one.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let device = device.as_rocm_device()?.clone();
        let decoder = AnyDecoder::load(device.runtime(), model, options).map_err(translate)?;
        Ok(Self { device, decoder })
    }

    /// Decodes NCHW latents to images of their type, nominally from -1 to 1. Neither passes through the host.
    /// A video VAE takes five axes too, with frames after the channels, and then gives five.
    ///
    /// No gradient flows through it.
    pub fn decode(&self, latents: &Tensor, range: LatentRange) -> Result<(Tensor, Report)> {
        self.run(latents, range, None)
    }

    /// As [`decode`](Self::decode), and calls `progress` as the GPU advances. A `Break` ends it with an error that
    /// [`is_cancelled`](crate::is_cancelled).
    pub fn decode_with_progress(
        &self,
        latents: &Tensor,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        self.run(latents, range, Some(&mut progress))
    }

    /// Decodes a video VAE's latents, and gives `sink` the frames on the host as they finish: in order, clip after clip,
    /// with time as the image's batch axis. So the device never holds the clip. [`ClipWriter::write`] is such a sink.
    ///
    /// [`ClipWriter::write`]: crate::ClipWriter::write
    pub fn decode_frames(
        &self,
        latents: &Tensor,
        range: LatentRange,
        sink: impl FnMut(Image) -> roctane_vae::Result<()>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        self.decoder.decode_frames(&self.device.view(latents)?, range, sink, progress).map_err(translate)
    }

    /// Decodes a sampler's latents to `U8` pixels with their channels last, as a window takes them. With a tiny
    /// autoencoder, that is quick enough for every step.
    pub fn preview(&self, latents: &Tensor) -> Result<Tensor> {
        self.device.tensor(self.decoder.preview(&self.device.view(latents)?).map_err(translate)?)
    }

    /// The tiles and the working memory for latents of `shape`, in the memory that is available now or else in
    /// `budget`. It decodes nothing. The latents and the images themselves need room beside that.
    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        self.decoder.plan(shape, budget).map_err(translate)
    }

    fn run(&self, latents: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        let (images, report) = self.decoder.decode(&self.device.view(latents)?, range, progress).map_err(translate)?;
        Ok((self.device.tensor(images)?, report))
    }
}

impl Module for Decoder {
    fn forward(&self, latents: &Tensor) -> Result<Tensor> {
        Ok(self.decode(latents, LatentRange::Vae)?.0)
    }
}

/// The encoder of a [`Model`] on a `rocm` device. As a [`Module`], it gives latents in the VAE's own range.
#[derive(Debug)]
pub struct Encoder {
    device: RocmDevice,
    encoder: AnyEncoder,
}

impl Encoder {
    /// Loads the encoder's weights onto `device`, which must be a `rocm` one.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let device = device.as_rocm_device()?.clone();
        let encoder = AnyEncoder::load(device.runtime(), model, options).map_err(translate)?;
        Ok(Self { device, encoder })
    }

    /// Encodes NCHW images from -1 to 1 to the mean of their posterior, in `range` and in their type. A side that is no
    /// multiple of [`Model::spatial_factor`] is cropped to one, about its centre. A video VAE takes five axes too.
    ///
    /// No gradient flows through it.
    pub fn encode(&self, images: &Tensor, range: LatentRange) -> Result<(Tensor, Report)> {
        self.run(images, range, None)
    }

    /// As [`encode`](Self::encode), with the `progress` of [`Decoder::decode_with_progress`].
    pub fn encode_with_progress(
        &self,
        images: &Tensor,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        self.run(images, range, Some(&mut progress))
    }

    /// As [`Decoder::plan`], for images of `shape`.
    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        self.encoder.plan(shape, budget).map_err(translate)
    }

    fn run(&self, images: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        let (latents, report) = self.encoder.encode(&self.device.view(images)?, range, progress).map_err(translate)?;
        Ok((self.device.tensor(latents)?, report))
    }
}

impl Module for Encoder {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        Ok(self.encode(images, LatentRange::Vae)?.0)
    }
}
