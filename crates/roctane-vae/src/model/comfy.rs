//! An encoder's latent as ComfyUI takes it.

use super::Model;
use super::patches::{self, FLUX2_CHANNELS};
use super::range::SamplerRange;
use crate::{Error, Image, Latent, Result, Scaling};

/// How one image becomes a ComfyUI latent.
pub(crate) struct ComfyForm {
    /// Of the encoder's own latent, cropped to whole patches if it is to be packed.
    pub encoded: [usize; 4],
    /// FLUX.2's batch norm. It is empty for TAEF2, whose latents are normalised already.
    packing: Option<Vec<Scaling>>,
}

impl ComfyForm {
    pub fn convert(&self, latent: Latent) -> Result<Latent> {
        let mut latent = match &self.packing {
            Some(scalings) => patches::pack(&latent, scalings)?,
            None => latent,
        };
        latent.from_comfy = true;
        Ok(latent)
    }
}

impl Model {
    /// The shape of the latent that [`Encoder::encode_for_comfy`](crate::Encoder::encode_for_comfy) makes of `image`, or
    /// why it cannot make one.
    pub fn comfy_shape(&self, image: &Image) -> Result<[usize; 4]> {
        let ComfyForm { encoded, packing } = self.comfy_form(image)?;
        Ok(if packing.is_some() { patches::packed_shape(encoded) } else { encoded })
    }

    pub(crate) fn comfy_form(&self, image: &Image) -> Result<ComfyForm> {
        let encoded @ [batch, channels, height, width] = self.encoded_shape(image)?;
        let scalings = match (&self.range, channels) {
            (SamplerRange::Packed(norm), _) => norm.scalings(self.encoder()?, channels)?,
            (SamplerRange::Native(_), FLUX2_CHANNELS) => Vec::new(),
            (SamplerRange::Native(_), _) => {
                let problem = "ComfyUI would misread a tiny encoder's latent, which is in the sampler's range; \
                               write .safetensors or .npy, or encode with the full VAE";
                return Err(Error::file(&self.path, problem));
            }
            _ => return Ok(ComfyForm { encoded, packing: None }),
        };
        if height.min(width) < 2 {
            let ([_, _, height, width], least) = (image.shape(), 2 * self.spatial_factor());
            return Err(Error::Input(format!(
                "the image is {width}x{height}, but FLUX.2's packed latents need at least {least}x{least}"
            )));
        }
        Ok(ComfyForm { encoded: [batch, channels, height / 2 * 2, width / 2 * 2], packing: Some(scalings) })
    }
}
