//! What a latent is. Nothing in its file names its model, so its shape must tell.

use std::path::Path;

use roctane_vae::{LatentRange, Model, VideoLatent};
use serde_json::json;

use super::Facts;
use crate::Result;

/// The frames that so many of a latent's decode to, if a model takes that many.
type Frames = fn(usize) -> Option<usize>;

/// By channels: the models, and the pixels along a side of a latent pixel.
const STILLS: [(usize, &str, usize); 5] = [
    (4, "SD 1.5, SD 2 or SDXL", 8),
    (16, "SD3, FLUX.1 or Z-Image", 8),
    (32, "FLUX.2", 8),
    (64, "Qwen-Image 2.1", 16),
    (128, "FLUX.2, packed in 2x2 patches", 16),
];

/// The same for latents of five axes.
const CLIPS: [(usize, &str, usize, Frames); 6] = [
    (16, "Wan 2.1, Wan 2.2 14B, Qwen-Image or HunyuanVideo", 8, |frames| Some(4 * frames - 3)),
    (24, "MiniMax H3", 16, |frames| (frames % 5 == 2).then(|| frames / 5 * 17 + 5)),
    (32, "HunyuanVideo 1.5", 16, |frames| Some(4 * frames - 3)),
    (48, "Wan 2.2 5B", 16, |frames| Some(4 * frames - 3)),
    (64, "Qwen-Image 2.1", 16, |frames| (frames == 1).then_some(1)),
    (128, "LTX", 32, |frames| Some(8 * frames - 7)),
];

pub fn describe(latent: &VideoLatent, facts: &mut Facts) -> Result {
    let [batch, channels, frames, height, width] = latent.shape();
    facts.plain("kind", "latent")?;
    let family = if latent.has_frame_axis() {
        facts.shape("shape", &latent.shape())?;
        CLIPS.iter().find(|row| row.0 == channels).map(|&(_, name, factor, rule)| (name, factor, rule(frames)))
    } else {
        facts.shape("shape", &[batch, channels, height, width])?;
        STILLS.iter().find(|row| row.0 == channels).map(|&(_, name, factor)| (name, factor, Some(1)))
    };
    let count = latent.values().len() as f64;
    let mean = latent.values().iter().map(|&value| f64::from(value)).sum::<f64>() / count;
    let deviation =
        (latent.values().iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / count).sqrt();
    facts.add("mean", mean, format_args!("{mean:.3}"))?;
    facts.add("deviation", deviation, format_args!("{deviation:.3}"))?;
    if latent.is_from_comfy() {
        facts.add("range", "comfyui", "ComfyUI's: decode it without --scaled")?;
        let keys: Vec<_> = latent.text().iter().map(|(key, _)| key.as_str()).collect();
        facts.add("text", json!(keys), if keys.is_empty() { "none".into() } else { keys.join(" and ") })?;
    } else {
        facts.add("range", "unstated", "not stated: add --scaled if a diffusers pipeline or a tiny encoder made it")?;
    }
    let Some((name, factor, frames)) = family else {
        return facts.add(
            "family",
            (),
            format_args!("unknown: no published VAE has {channels} channels and these axes"),
        );
    };
    facts.add("family", name, format_args!("by its shape, {name}"))?;
    let (width, height) = (width * factor, height * factor);
    let length = frames.filter(|&frames| frames > 1).map_or(String::new(), |frames| format!(", {frames} frames"));
    let size = json!({ "width": width, "height": height, "frames": frames });
    facts.add("picture", size, format_args!("{width}x{height}{length} with that family's VAE"))
}

/// Fails as `decode` would if `model` cannot take the latent. Returns the shape that its decoder is given.
pub fn check(path: &Path, range: LatentRange, model: &Model, facts: &mut Facts) -> Result<Vec<usize>> {
    if model.is_video() {
        let latent = VideoLatent::read(path, range)?;
        facts.shape("decoded_shape", &model.decoded_clip_shape(&latent)?)?;
        return Ok(latent.shape().into());
    }
    let shape @ [batch, _, height, width] = model.decoded_shape(&model.read_latent(path, range)?)?;
    facts.shape("decoded_shape", &shape)?;
    Ok(vec![batch, model.latent_channels(), height / model.spatial_factor(), width / model.spatial_factor()])
}
