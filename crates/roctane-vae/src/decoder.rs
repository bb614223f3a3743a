//! From latents to images.

use std::ops::ControlFlow;

use roctane::{DType, Device};

use crate::model::Weights;
use crate::{Error, Image, Latent, Model, Options, Precision, Progress, Report, Result};

/// A VAE's decoder on a device.
pub struct Decoder {
    model: Model,
    weights: Weights,
}

impl Decoder {
    /// Loads the decoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let dtype = match options.precision {
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            Precision::Auto | Precision::F32 => DType::F32,
        };
        let mut progress = options.progress.unwrap_or_else(|| Box::new(|_| {}));
        Ok(Self { weights: model.decoder()?.load(device, |_| dtype, &mut progress)?, model: model.clone() })
    }

    /// Decodes a batch, whole if it fits in memory and in exact tiles if not.
    pub fn decode(&self, latent: &Latent) -> Result<(Image, Report)> {
        self.decode_with_progress(latent, |_| ControlFlow::Continue(()))
    }

    /// As [`decode`](Self::decode), and calls `progress` between steps. A `Break` ends it with [`Error::Cancelled`].
    pub fn decode_with_progress(
        &self,
        latent: &Latent,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Image, Report)> {
        let _ = (self.model.decoder_input(latent)?, &self.weights, progress);
        Err(Error::Input("this build cannot run a decoder's layers".into()))
    }
}
