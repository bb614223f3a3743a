//! The two halves of a VAE.

use std::ops::ControlFlow;

use burn_tensor::{DType, Device, Int, Tensor};
use roctane_burn_backend::Roctane;
use roctane_vae::any::{AnyDecoder, AnyEncoder};

use crate::{Error, Image, LatentRange, Model, Options, Progress, Report, primitive, runtime, through};

/// Roctane's decoder of a [`Model`] on a `rocm` device: fused throughout, and in exact tiles when memory is short.
#[derive(Debug)]
pub struct Decoder(AnyDecoder);

impl Decoder {
    /// Loads the decoder's weights onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self, Error> {
        Ok(Self(AnyDecoder::load(&runtime(device)?, model, options)?))
    }

    /// Decodes NCHW latents to images of their type, nominally from -1 to 1. Neither passes through the host.
    ///
    /// No gradient flows through it, and the images have no autodiff.
    pub fn decode(&self, latents: Tensor<4>, range: LatentRange) -> Result<(Tensor<4>, Report), Error> {
        through(latents, |latents| self.0.decode(latents, range, None))
    }

    /// As [`decode`](Self::decode), and calls `progress` as the GPU advances. A `Break` ends it with an error that
    /// [`is_cancelled`](Error::is_cancelled).
    ///
    /// A video VAE takes five axes too, with frames after the channels.
    pub fn decode_with_progress<const D: usize>(
        &self,
        latents: Tensor<D>,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor<D>, Report), Error> {
        through(latents, |latents| self.0.decode(latents, range, Some(&mut progress)))
    }

    /// Decodes a video VAE's latents, and gives `sink` the frames on the host as they finish: in order, clip after clip,
    /// with time as the image's batch axis. So the device never holds the clip. [`ClipWriter::write`] is such a sink.
    ///
    /// [`ClipWriter::write`]: crate::ClipWriter::write
    pub fn decode_frames(
        &self,
        latents: Tensor<5>,
        range: LatentRange,
        sink: impl FnMut(Image) -> roctane_vae::Result<()>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report, Error> {
        let latents = primitive(latents.without_autodiff())?;
        Ok(self.0.decode_frames(&latents.gpu().observe(|_| latents.get())?, range, sink, progress)?)
    }

    /// Decodes a sampler's latents to `U8` pixels with their channels last, as a window takes them. With a tiny
    /// autoencoder, that is quick enough for every step.
    pub fn preview<const D: usize>(&self, latents: Tensor<D>) -> Result<Tensor<D, Int>, Error> {
        let latents = primitive(latents.without_autodiff())?;
        let bytes = self.0.preview(&latents.gpu().observe(|_| latents.get())?)?;
        Ok(Tensor::from_primitive::<Roctane>(latents.gpu().make(bytes.shape().to_vec(), DType::U8, |_| Ok(bytes))))
    }

    /// The tiles and the working memory for latents of `shape`, in the memory that is available now or else in
    /// `budget`. It decodes nothing. The latents and the images themselves need room beside that.
    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report, Error> {
        Ok(self.0.plan(shape, budget)?)
    }
}

/// Roctane's encoder of a [`Model`] on a `rocm` device. It tiles as a [`Decoder`] does.
#[derive(Debug)]
pub struct Encoder(AnyEncoder);

impl Encoder {
    /// Loads the encoder's weights onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self, Error> {
        Ok(Self(AnyEncoder::load(&runtime(device)?, model, options)?))
    }

    /// Encodes NCHW images from -1 to 1 to the mean of their posterior, in `range` and in their type. A side that is no
    /// multiple of [`Model::spatial_factor`] is cropped to one, about its centre. A video VAE takes five axes too.
    ///
    /// No gradient flows through it, and the latents have no autodiff.
    pub fn encode<const D: usize>(&self, images: Tensor<D>, range: LatentRange) -> Result<(Tensor<D>, Report), Error> {
        through(images, |images| self.0.encode(images, range, None))
    }

    /// As [`encode`](Self::encode), with the `progress` of [`Decoder::decode_with_progress`].
    pub fn encode_with_progress<const D: usize>(
        &self,
        images: Tensor<D>,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor<D>, Report), Error> {
        through(images, |images| self.0.encode(images, range, Some(&mut progress)))
    }

    /// As [`Decoder::plan`], for images of `shape`.
    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report, Error> {
        Ok(self.0.plan(shape, budget)?)
    }
}
