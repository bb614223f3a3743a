//! What a model is, from its headers alone.

use std::path::Path;

use roctane_vae::{Image, Latent, LatentRange, Model, VideoLatent};

use super::Facts;
use crate::Result;
use crate::decode::Range;
use crate::network::Source;

/// Returns the network that a plan would be for.
pub fn describe(path: &Path, range: &Range, facts: &mut Facts) -> Result<Source> {
    let model = match Source::open(path)? {
        Source::Decoder(model) | Source::Encoder(model) => range.apply(model)?,
        Source::Upscaler(model) => {
            facts.plain("kind", "upscaler")?;
            facts.plain("family", model.family())?;
            facts.plain("scale", model.scale())?;
            facts.plain("parameters", model.parameters())?;
            return Ok(Source::Upscaler(model));
        }
    };
    facts.plain("kind", "VAE")?;
    facts.plain("family", model.family())?;
    facts.plain("latent_channels", model.latent_channels())?;
    facts.plain("spatial_factor", model.spatial_factor())?;
    if model.is_video() {
        facts.plain("temporal_factor", model.temporal_factor())?;
    }
    facts.plain("image_channels", model.image_channels())?;
    let decoder = try_decode(&model, if model.uses_sampler_range() { LatentRange::Sampler } else { LatentRange::Vae });
    verdict(facts, "decoder", &decoder, "yes")?;
    let encoder = try_encode(&model);
    verdict(facts, "encoder", &encoder, "yes")?;
    if decoder.is_err() {
        return Ok(if encoder.is_ok() { Source::Encoder(model) } else { Source::Decoder(model) });
    }
    let usual = if model.uses_sampler_range() { "decoded as they are" } else { "decoded with --scaled" };
    verdict(facts, "sampler_latents", &try_decode(&model, LatentRange::Sampler), usual)?;
    Ok(Source::Decoder(model))
}

/// True, or why not.
fn verdict(facts: &mut Facts, key: &str, outcome: &Result, text: &str) -> Result {
    match outcome {
        Ok(()) => facts.add(key, true, text),
        Err(error) => {
            facts.add(key, false, format_args!("no: {error}"))?;
            facts.0.iter_mut().for_each(|object| _ = object.insert(format!("{key}_problem"), error.to_string().into()));
            Ok(())
        }
    }
}

/// Makes the checks of a decode, on a small latent.
fn try_decode(model: &Model, range: LatentRange) -> Result {
    let channels = model.latent_channels();
    if model.is_video() {
        // Not every family takes a still, but each takes a clip of under a second.
        let frames = (1..24).find_map(|frames| model.latent_frames(frames).ok()).unwrap_or(1);
        let latent = VideoLatent::new(vec![0.0; 4 * channels * frames], [1, channels, frames, 2, 2], range)?;
        return Ok(model.decoded_clip_shape(&latent).map(drop)?);
    }
    Ok(model.decoded_shape(&Latent::new(vec![0.0; 4 * channels], [1, channels, 2, 2], range)?).map(drop)?)
}

fn try_encode(model: &Model) -> Result {
    let (channels, side) = (model.image_channels(), model.spatial_factor());
    if model.is_video() {
        return Ok(model.encoded_clip_shape([1, channels, 1, side, side]).map(drop)?);
    }
    Ok(model.encoded_shape(&Image::new(vec![0.0; channels * side * side], [1, channels, side, side])?).map(drop)?)
}
