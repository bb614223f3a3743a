//! How a model turns a sampler's latents into its decoder's.

use super::config::Config;
use super::layers::Network;
use crate::Scaling;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum SamplerRange {
    Scaled(Scaling),
    /// A scale and shift for each channel, from `latents_mean` and `latents_std`.
    Normalised(Vec<Scaling>),
    /// A tiny decoder takes the sampler's latents as they are. The scaling brings a full VAE's latents to it.
    Native(Scaling),
    /// Only the caller can tell.
    Unknown,
    /// FLUX.2 normalises 2x2 patches with the statistics of a batch norm.
    Packed,
}

impl SamplerRange {
    pub fn read(config: &Config, decoder: &Network, has_batch_norm: bool) -> Result<Self, String> {
        let scaling = |scale, shift| Scaling::new(scale, shift).map_err(|error| format!("in config.json, {error}"));
        let shift = config.get("shift_factor")?.unwrap_or(0.0);
        let statistics = (config.get::<Vec<f32>>("latents_mean")?, config.get::<Vec<f32>>("latents_std")?);
        match (config.get::<f32>("scaling_factor")?, statistics) {
            _ if has_batch_norm => Ok(Self::Packed),
            (Some(scale), (None, None)) => scaling(scale, shift).map(Self::Scaled),
            (Some(scale), (Some(means), Some(deviations))) if shift == 0.0 => {
                let channels = decoder.in_channels;
                if means.len() != channels || deviations.len() != channels {
                    return Err(format!("config.json needs {channels} values in latents_mean and in latents_std"));
                }
                let each = means.into_iter().zip(deviations).map(|(mean, deviation)| scaling(scale / deviation, mean));
                each.collect::<Result<_, _>>().map(Self::Normalised)
            }
            // The tiny autoencoders were trained on the sampler's latents.
            (None, (None, None)) if decoder.is_tiny() => Ok(Self::Scaled(Scaling::NONE)),
            // Stable Diffusion 1 and 2 were published before configs had this key, and diffusers takes their scale.
            (None, (None, None)) if config.omits("scaling_factor") && decoder.in_channels == 4 => {
                Ok(Self::Scaled(Scaling::SD15))
            }
            _ => Ok(Self::Unknown),
        }
    }
}
