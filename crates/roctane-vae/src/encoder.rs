//! From images to latents.

use std::ops::ControlFlow;

use roctane::{DType, Device};

use crate::model::Weights;
use crate::{Error, Image, Latent, Model, Options, Precision, Progress, Report, Result};

/// A VAE's encoder on a device.
pub struct Encoder {
    model: Model,
    weights: Weights,
}

impl Encoder {
    /// Loads the encoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let dtype = match options.precision {
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            Precision::Auto | Precision::F32 => DType::F32,
        };
        let mut progress = options.progress.unwrap_or_else(|| Box::new(|_| {}));
        Ok(Self { weights: model.encoder()?.load(device, |_| dtype, &mut progress)?, model: model.clone() })
    }

    /// Encodes a batch to the mean of its posterior, in [`LatentRange::Vae`](crate::LatentRange::Vae).
    ///
    /// A side that is no multiple of [`Model::spatial_factor`] is cropped to one, about its centre.
    pub fn encode(&self, image: &Image) -> Result<(Latent, Report)> {
        self.encode_with_progress(image, |_| ControlFlow::Continue(()))
    }

    /// As [`encode`](Self::encode), and calls `progress` between steps. A `Break` ends it with [`Error::Cancelled`].
    pub fn encode_with_progress(
        &self,
        image: &Image,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Latent, Report)> {
        let _ = (self.model.encoder_input(image)?, &self.weights, progress);
        Err(Error::Input("this build cannot run an encoder's layers".into()))
    }
}
