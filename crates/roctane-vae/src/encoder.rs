//! From images to latents.

use std::borrow::Cow;
use std::fmt;
use std::ops::ControlFlow;

use roctane::{DType, Device, Tensor};

use crate::network::{Callback, Engine, tensor_shape};
use crate::{Image, Latent, LatentRange, Model, Options, Progress, Report, Result, Scaling};

/// A VAE's encoder on a device. It plans, tiles and retries as a [`Decoder`](crate::Decoder) does.
pub struct Encoder {
    device: Device,
    model: Model,
    engine: Engine,
}

impl Encoder {
    /// Loads the encoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self {
            engine: Engine::load(device, &model.encoder()?.still()?, options)?,
            model: model.clone(),
            device: device.clone(),
        })
    }

    /// The type that it computes in. Under [`Precision::Auto`](crate::Precision::Auto), an overflow makes it f32 for good.
    pub fn dtype(&self) -> DType {
        self.engine.dtype()
    }

    /// Encodes a batch to the mean of its posterior. That is in [`LatentRange::Vae`], unless the model
    /// [uses the sampler's range](Model::uses_sampler_range).
    ///
    /// A side that is no multiple of [`Model::spatial_factor`] is cropped to one, about its centre.
    pub fn encode(&self, image: &Image) -> Result<(Latent, Report)> {
        self.on_host(image, self.model.encoded_shape(image)?, None)
    }

    /// As [`encode`](Self::encode), and calls `progress` as the GPU advances. A `Break` ends it with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn encode_with_progress(
        &self,
        image: &Image,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Latent, Report)> {
        self.on_host(image, self.model.encoded_shape(image)?, Some(&mut progress))
    }

    /// As [`encode_with_progress`](Self::encode_with_progress), for a latent that is to be written as a ComfyUI file.
    ///
    /// FLUX.2's and TAEF2's are packed in 2x2 patches, so their images are cropped to a multiple of twice the factor.
    /// Other tiny encoders are refused.
    pub fn encode_for_comfy(
        &self,
        image: &Image,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Latent, Report)> {
        let form = self.model.comfy_form(image)?;
        let (latent, report) = self.on_host(image, form.encoded, Some(&mut progress))?;
        Ok((form.convert(latent)?, report))
    }

    /// As [`encode`](Self::encode), for an NCHW tensor from -1 to 1 of any float type and strides, with no copy through
    /// the host. The latent is row-major and has the image's type.
    pub fn encode_tensor(&self, image: &Tensor) -> Result<(Tensor, Report)> {
        self.on_device(image, None)
    }

    /// As [`encode_tensor`](Self::encode_tensor), with the `progress` of
    /// [`encode_with_progress`](Self::encode_with_progress).
    pub fn encode_tensor_with_progress(
        &self,
        image: &Tensor,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        self.on_device(image, Some(&mut progress))
    }

    fn on_device(&self, image: &Tensor, progress: Option<Callback>) -> Result<(Tensor, Report)> {
        let given = tensor_shape("image", image)?;
        let shapes @ [kept, _] = self.shapes(given, self.model.encoded_shape_of(given)?)?;
        let crop = |image: &Tensor, axis: usize| image.narrow(axis, (given[axis] - kept[axis]) / 2, kept[axis]);
        let (latent, report) =
            self.engine.run_on_device(("image", &crop(&crop(image, 2)?, 3)?), &[], shapes, progress)?;
        match self.model.encoder_scaling().map(Scaling::inverse) {
            Some((factor, term)) => Ok((self.device.affine(&latent, factor, term)?, report)),
            None => Ok((latent, report)),
        }
    }

    /// As [`Decoder::plan`](crate::Decoder::plan), for an image of `shape`.
    pub fn plan(&self, shape: [usize; 4], budget: Option<usize>) -> Result<Report> {
        self.engine.predict(self.shapes(shape, self.model.encoded_shape_of(shape)?)?, budget)
    }

    /// The image's shape once it is cropped, and the latent's.
    fn shapes(&self, image: [usize; 4], latent: [usize; 4]) -> Result<[[usize; 4]; 2]> {
        let factor = self.model.encoder()?.network.factor;
        Ok([[image[0], image[1], latent[2] * factor, latent[3] * factor], latent])
    }

    fn on_host(&self, image: &Image, latent: [usize; 4], progress: Option<Callback>) -> Result<(Latent, Report)> {
        let shapes @ [kept, _] = self.shapes(image.shape(), latent)?;
        let image =
            if kept == image.shape() { Cow::Borrowed(image) } else { Cow::Owned(image.centre_crop(kept[2], kept[3])?) };
        let (mut values, report) = self.engine.run_on_host(image.values(), shapes, progress)?;
        if let Some(scaling) = self.model.encoder_scaling() {
            values.iter_mut().for_each(|value| *value = scaling.undo(*value));
        }
        let range = if self.model.uses_sampler_range() { LatentRange::Sampler } else { LatentRange::Vae };
        Ok((Latent::new(values, latent, range)?, report))
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Encoder").field("model", &self.model).finish_non_exhaustive()
    }
}
