//! What LTX-2's weights cannot show: along which axes each level resamples, and what its convolutions read past an edge.
//! diffusers' names go with a `config.json`, and the original ones with the file's own metadata.

use serde_json::Value;

use crate::Padding;
use crate::model::config::Config;
use crate::model::{Side, foreign};

const MAX_STAGES: usize = 17;
const MAX_RESNETS: usize = 32;
const MAX_PATCH: usize = 8;

/// Each module's name follows the half's.
pub(super) enum Stage {
    Resnets {
        module: String,
        count: usize,
    },
    /// The factors are of time and of space.
    Resample {
        module: String,
        factors: [usize; 2],
        has_shortcut: bool,
    },
}

pub(super) struct Structure {
    /// In the order in which they run.
    pub stages: Vec<Stage>,
    pub patch: usize,
    pub is_causal: bool,
    pub border: Padding,
    pub latent_channels: usize,
}

impl Structure {
    /// Keys that are left out have diffusers' defaults.
    pub fn of_config(config: &Config, side: Side) -> Result<Self, String> {
        if config.get::<String>("_class_name")?.as_deref() == Some("AutoencoderKLLTXVideo") {
            return Err(foreign::unsupported(foreign::LTX_VIDEO));
        } else if !config.is_of_a_vae() {
            return Err("LTX-2's weights do not show its structure; name the folder that has its config.json".into());
        }
        config.expect("patch_size_t", 1_usize)?;
        let decodes = side == Side::Decoder;
        let (own, kinds, blocks, samplers) = match side {
            Side::Decoder => ("decoder_", "upsample_type", "up_blocks", "upsamplers"),
            Side::Encoder => ("", "downsample_type", "down_blocks", "downsamplers"),
        };
        let usual: (&[usize], &[&str]) = match side {
            Side::Decoder => (&[5; 4], &["spatiotemporal"; 3]),
            Side::Encoder => (&[4, 6, 6, 2, 2], &["spatial", "temporal", "spatiotemporal", "spatiotemporal"]),
        };
        let mut counts: Vec<usize> = config.get(&format!("{own}layers_per_block"))?.unwrap_or(usual.0.into());
        let kinds =
            config.get(kinds)?.unwrap_or_else(|| usual.1.iter().map(|&kind| kind.to_owned()).collect::<Vec<_>>());
        // A decoder's lists run from the picture to the latent, apart from its kinds.
        let flag = |key: &str, level: usize| match config.get::<bool>(key) {
            Ok(all) => Ok(all.unwrap_or(true)),
            Err(_) => config.get::<Vec<bool>>(key).and_then(|flags| {
                let mut flags = flags.into_iter().flatten();
                let flag = if decodes { flags.nth_back(level) } else { flags.nth(level) };
                flag.ok_or(format!("config.json has too few values in {key}"))
            }),
        };
        let middle = counts.pop().map(|count| Stage::Resnets { module: "mid_block.resnets".into(), count });
        let mut stages = Vec::new();
        for level in 0..counts.len() {
            let count = counts[if decodes { counts.len() - 1 - level } else { level }];
            stages.push(Stage::Resnets { module: format!("{blocks}.{level}.resnets"), count });
            if flag(&format!("{own}spatio_temporal_scaling"), level)? {
                let factors = match kinds.get(level).map(String::as_str) {
                    Some("spatiotemporal") => [2, 2],
                    Some("temporal") => [2, 1],
                    Some("spatial") => [1, 2],
                    other => return Err(format!("config.json resamples the {side}'s level {level} by {other:?}")),
                };
                let (module, has_shortcut) =
                    (format!("{blocks}.{level}.{samplers}.0"), !decodes || flag("upsample_residual", level)?);
                stages.insert(stages.len() - usize::from(decodes), Stage::Resample { module, factors, has_shortcut });
            }
        }
        let place = if decodes { 0 } else { stages.len() };
        stages.splice(place..place, middle);
        Self::with(stages, config.get(&format!("{side}_causal"))?.unwrap_or(true), config, side)
    }

    /// From the text of the metadata's `config`.
    pub fn of_metadata(text: Option<&String>, side: Side) -> Result<Self, String> {
        let vae = text
            .and_then(|text| serde_json::from_str::<Value>(text).ok())
            .map(|mut all| all.get_mut("vae").map(Value::take));
        let Some(vae) = vae.flatten() else {
            return Err(
                "LTX-2's weights do not show its structure, and this file has lost the `config` in its metadata \
                        that does; use the file as it was published, or diffusers' folder"
                    .into(),
            );
        };
        let read = || {
            let config = Config::parse(&vae.to_string())?;
            config.require("norm_layer", &["pixel_norm"])?;
            let mut blocks: Vec<(String, Value)> = config.get(&format!("{side}_blocks"))?.unwrap_or_default();
            if side == Side::Decoder {
                blocks.reverse();
            }
            let stages = blocks.iter().enumerate().map(|(index, (kind, keys))| original_stage(index, kind, keys, side));
            let is_causal = side == Side::Encoder || config.get("causal_decoder")?.unwrap_or(false);
            Self::with(stages.collect::<Result<_, _>>()?, is_causal, &config, side)
        };
        read().map_err(|problem| problem.replace("config.json", "its metadata"))
    }

    /// Adds what both forms state alike.
    fn with(stages: Vec<Stage>, is_causal: bool, config: &Config, side: Side) -> Result<Self, String> {
        if config.get("timestep_conditioning")? == Some(true) {
            return Err(foreign::unsupported(foreign::LTX_VIDEO));
        }
        let stated =
            config.get::<String>(&format!("{side}_spatial_padding_mode"))?.or(config.get("spatial_padding_mode")?);
        let border = match (stated.as_deref(), side) {
            (Some("reflect"), _) | (None, Side::Decoder) => Padding::Reflect,
            (Some("zeros") | None, _) => Padding::Zeros,
            (Some(other), _) => {
                return Err(format!("config.json pads by {other:?}, but only zeros and reflect are supported"));
            }
        };
        let patch = config.get("patch_size")?.unwrap_or(4);
        let is_long = |stage: &Stage| matches!(stage, Stage::Resnets { count, .. } if *count > MAX_RESNETS);
        if stages.len() > MAX_STAGES || stages.iter().any(is_long) || !(1..=MAX_PATCH).contains(&patch) {
            return Err(format!(
                "config.json is past the limits of {MAX_STAGES} stages of {MAX_RESNETS} resnets, and patches of 1 to {MAX_PATCH}"
            ));
        } else if side == Side::Encoder && !is_causal {
            return Err("config.json has an encoder that is not causal, which is not supported".into());
        }
        Ok(Self { stages, patch, is_causal, border, latent_channels: config.get("latent_channels")?.unwrap_or(128) })
    }
}

fn original_stage(index: usize, kind: &str, keys: &Value, side: Side) -> Result<Stage, String> {
    let decodes = side == Side::Decoder;
    let module = format!("{}_blocks.{index}", if decodes { "up" } else { "down" });
    let factors = match (kind, decodes) {
        ("res_x", _) => {
            let count =
                keys.get("num_layers").unwrap_or(keys).as_u64().ok_or("config.json has a res_x with no num_layers")?;
            return Ok(Stage::Resnets { module: format!("{module}.res_blocks"), count: count as usize });
        }
        ("compress_all", true) | ("compress_all_res", false) => [2, 2],
        ("compress_time", true) | ("compress_time_res", false) => [2, 1],
        ("compress_space", true) | ("compress_space_res", false) => [1, 2],
        _ => return Err(format!("config.json has the {side} block {kind:?}, which LTX-2 has not")),
    };
    Ok(Stage::Resample { module, factors, has_shortcut: !decodes || (factors == [2, 2] && keys["residual"] == true) })
}
