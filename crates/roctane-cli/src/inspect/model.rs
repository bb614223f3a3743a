//! What a model is, from its headers alone.

use std::path::Path;

use roctane_vae::{Image, Latent, LatentRange, Model};

use super::Facts;
use crate::decode::Range;
use crate::network::Source;
use crate::{Result, args};

/// Returns the network that a plan would be for.
pub fn describe(path: &Path, range: &Range, facts: &mut Facts) -> Result<Source> {
    let model = range.apply(args::open_model(path)?)?;
    facts.plain("kind", "VAE")?;
    facts.plain("family", if model.is_tiny() { "tiny autoencoder" } else { "AutoencoderKL" })?;
    facts.plain("latent_channels", model.latent_channels())?;
    facts.plain("spatial_factor", model.spatial_factor())?;
    let decoder = try_decode(&model, LatentRange::Vae);
    verdict(facts, "decoder", &decoder, "yes")?;
    verdict(facts, "encoder", &try_encode(&model), "yes")?;
    if decoder.is_err() {
        return Ok(Source::Encoder(model));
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
    Ok(model.decoded_shape(&Latent::new(vec![0.0; 4 * channels], [1, channels, 2, 2], range)?).map(drop)?)
}

fn try_encode(model: &Model) -> Result {
    let side = model.spatial_factor();
    Ok(model.encoded_shape(&Image::new(vec![0.0; 3 * side * side], [1, 3, side, side])?).map(drop)?)
}
