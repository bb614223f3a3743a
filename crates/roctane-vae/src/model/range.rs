//! How a model turns a sampler's latents into its decoder's, from what its config and its tensors say.

use super::config::Config;
use super::kl;
use super::patches::BatchNorm;
use super::store::Store;
use super::{Side, tiny};
use crate::Scaling;
use crate::graph::Network;

/// What diffusers writes for a `scaling_factor` that nobody set.
const DEFAULT_SCALE: f32 = 0.18215;

/// The scale that goes with a checkpoint's `edm_mean` and `edm_std`, as in Playground 2.5.
const EDM_SCALE: f32 = 0.5;

/// A part of a pipeline's class, and whether such a pipeline applies `scaling_factor` as well as the statistics.
const PIPELINES: [(&str, bool); 3] = [("StableDiffusionXL", true), ("Kolors", true), ("GlmImage", false)];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum SamplerRange {
    Scaled(Scaling),
    /// A scale and shift for each channel.
    Normalised(Vec<Scaling>),
    /// A tiny autoencoder's latents are the sampler's. The scaling, if one was named, brings a full VAE's to it.
    Native(Option<Scaling>),
    /// A tiny autoencoder that holds this scaling, from a full VAE's range to the sampler's, and so stands in for that VAE.
    Converted(Scaling),
    /// TAEHV's latents are the sampler's. The scalings, if they are known, bring a full VAE's to it.
    Preview(Option<Vec<Scaling>>),
    /// A TAEHV whose family has not been named, so that it can take neither range.
    Unnamed(String),
    /// Only the caller can tell.
    Unknown,
    /// The files allow several readings, or are damaged. It matters only for a sampler's latent.
    Doubtful(String),
    /// FLUX.2 normalises 2x2 patches with the statistics of a batch norm.
    Packed(BatchNorm),
}

impl SamplerRange {
    /// `network` is either half, and its latents have `channels`.
    pub fn read(store: &Store, config: &Config, network: &Network, channels: usize) -> Result<Self, String> {
        let prefix = kl::prefixes(&store.catalog, Side::Decoder).first().copied().unwrap_or_default();
        if let Some(norm) = BatchNorm::find(&store.catalog, prefix, config)? {
            return Ok(Self::Packed(norm));
        }
        let stated = Self::stated(config, network, channels)?;
        if network.is_tiny() {
            return Ok(tiny::own_scaling(store)?.map_or(stated, |scaling| Self::Converted(scaling.reversed())));
        }
        Ok(match (stated, edm_statistics(store, channels)) {
            (stated @ Self::Normalised(_), _) | (stated, Ok(None)) => stated,
            (Self::Unknown, Ok(Some(scalings))) => Self::Normalised(scalings),
            (_, Ok(Some(_))) => Self::Doubtful(
                "it holds edm_mean and edm_std, but the config.json beside it scales latents in another way; \
                 move the config away, or give --scaling"
                    .into(),
            ),
            (_, Err(problem)) => Self::Doubtful(problem),
        })
    }

    /// What the config alone says.
    fn stated(config: &Config, network: &Network, channels: usize) -> Result<Self, String> {
        let in_config = |problem| format!("in config.json, {problem}");
        let shift = config.get("shift_factor")?.unwrap_or(0.0);
        let statistics = (config.get::<Vec<f32>>("latents_mean")?, config.get::<Vec<f32>>("latents_std")?);
        match (config.get::<f32>("scaling_factor")?, statistics) {
            (None | Some(1.0), (None, None)) if network.is_tiny() && shift == 0.0 => Ok(Self::Native(None)),
            (Some(scale), (None, None)) => {
                Scaling::new(scale, shift).map(Self::Scaled).map_err(|error| in_config(error.to_string()))
            }
            (scale, (Some(means), Some(deviations))) if shift == 0.0 => {
                if means.len() != channels || deviations.len() != channels {
                    return Err(format!("config.json needs {channels} values in latents_mean and in latents_std"));
                }
                match scale_beside_statistics(scale.unwrap_or(DEFAULT_SCALE), config.pipeline.as_ref()) {
                    Ok(scale) => each_channel(scale, means, deviations).map(Self::Normalised).map_err(in_config),
                    Err(doubt) => Ok(Self::Doubtful(doubt)),
                }
            }
            // Stable Diffusion 1 and 2 were published before configs had this key, and diffusers takes their scale.
            (None, (None, None)) if config.omits("scaling_factor") && channels == 4 => Ok(Self::Scaled(Scaling::SD15)),
            (_, (None, None)) => Ok(Self::Unknown),
            _ => Ok(Self::Doubtful(
                "config.json has only one of latents_mean and latents_std, or has a shift_factor beside them, and no \
                 pipeline decodes so; correct it, or give --scaling"
                    .into(),
            )),
        }
    }
}

/// The scale in `latent * std / scale + mean`. The pipeline decides whether that is the config's or 1.
fn scale_beside_statistics(stated: f32, pipeline: Option<&Result<String, String>>) -> Result<f32, String> {
    let known = PIPELINES.iter().find(|(part, _)| matches!(pipeline, Some(Ok(class)) if class.contains(part)));
    let cause = match (known, pipeline) {
        (Some(&(_, applies)), _) => return Ok(if applies { stated } else { 1.0 }),
        _ if stated == 1.0 => return Ok(stated),
        // Someone set it, and so means it.
        (None, None) if stated != DEFAULT_SCALE => return Ok(stated),
        (None, None) => "no model_index.json names the pipeline; name the pipeline's folder, or".to_owned(),
        (None, Some(Err(problem))) => format!("the pipeline cannot be told ({problem}); mend that file, or"),
        (None, Some(Ok(class))) => format!("the way of {class:?} is not known; copy the VAE's folder out of it, and"),
    };
    Err(format!(
        "config.json has latents_mean and latents_std beside the scaling_factor {stated}, which some pipelines apply \
         too (SDXL's) and others ignore (GLM-Image's), and {cause} set scaling_factor to 1 if it is unused"
    ))
}

pub(super) fn each_channel(scale: f32, means: Vec<f32>, deviations: Vec<f32>) -> Result<Vec<Scaling>, String> {
    let each = means.into_iter().zip(deviations).map(|(mean, deviation)| Scaling::new(scale / deviation, mean));
    each.collect::<Result<_, _>>().map_err(|error| error.to_string())
}

/// The statistics that a single-file checkpoint holds as tensors.
fn edm_statistics(store: &Store, channels: usize) -> Result<Option<Vec<Scaling>>, String> {
    match (store.constant("edm_mean", channels)?, store.constant("edm_std", channels)?) {
        (None, None) => Ok(None),
        (Some(means), Some(deviations)) => {
            each_channel(EDM_SCALE, means, deviations).map(Some).map_err(|problem| format!("in edm_std, {problem}"))
        }
        _ => Err("it holds only one of edm_mean and edm_std; download it again, or give --scaling".into()),
    }
}
