//! How a model turns a sampler's latents into its decoder's.

use super::config::Config;
use super::layers::Network;
use super::patches::BatchNorm;
use crate::Scaling;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum SamplerRange {
    Scaled(Scaling),
    /// A scale and shift for each channel, from `latents_mean` and `latents_std`.
    Normalised(Vec<Scaling>),
    /// A tiny autoencoder's latents are the sampler's. The scaling, if one was named, brings a full VAE's to it.
    Native(Option<Scaling>),
    /// Only the caller can tell.
    Unknown,
    /// FLUX.2 normalises 2x2 patches with the statistics of a batch norm.
    Packed(BatchNorm),
}

impl SamplerRange {
    /// `network` is either half, and its latents have `channels`.
    pub fn read(config: &Config, network: &Network, channels: usize) -> Result<Self, String> {
        let scaling = |scale, shift| Scaling::new(scale, shift).map_err(|error| format!("in config.json, {error}"));
        let shift = config.get("shift_factor")?.unwrap_or(0.0);
        let statistics = (config.get::<Vec<f32>>("latents_mean")?, config.get::<Vec<f32>>("latents_std")?);
        match (config.get::<f32>("scaling_factor")?, statistics) {
            (None | Some(1.0), (None, None)) if network.is_tiny() && shift == 0.0 => Ok(Self::Native(None)),
            (Some(scale), (None, None)) => scaling(scale, shift).map(Self::Scaled),
            (Some(scale), (Some(means), Some(deviations))) if shift == 0.0 => {
                if means.len() != channels || deviations.len() != channels {
                    return Err(format!("config.json needs {channels} values in latents_mean and in latents_std"));
                }
                let each = means.into_iter().zip(deviations).map(|(mean, deviation)| scaling(scale / deviation, mean));
                each.collect::<Result<_, _>>().map(Self::Normalised)
            }
            // Stable Diffusion 1 and 2 were published before configs had this key, and diffusers takes their scale.
            (None, (None, None)) if config.omits("scaling_factor") && channels == 4 => Ok(Self::Scaled(Scaling::SD15)),
            _ => Ok(Self::Unknown),
        }
    }
}
