//! The scale tensors of fp8 files, and who is to apply each.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::sync::lock;
use crate::{Error, Result, WeightFile};

/// What follows a layer's name in that of its weight's scale: in ComfyUI's files with a marker, in its newer ones,
/// and in language models'. Despite its name, the last multiplies too.
const SCALES: [&str; 3] = ["scale_weight", "weight_scale", "weight_scale_inv"];
/// The other tensors that only a scaled layer has.
const SIGNS: [&str; 3] = ["scale_input", "input_scale", "comfy_quant"];
/// The tensor that marks a model whose linear layers are all scaled.
const MARKER: &str = "scaled_fp8";
/// The key of the metadata that lists the scaled layers.
const LISTING: &str = "_quantization_metadata";

/// How a loader was asked for a tensor.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Asked {
    /// In fp8.
    Codes,
    /// In a wider type than the fp8 that it is stored in, with this many axes.
    Widened(usize),
    /// In any other way.
    Otherwise,
}

/// What a loader must do to a tensor before it hands it out.
#[derive(Debug, PartialEq)]
pub enum Scaling {
    /// Nothing.
    None,
    /// Multiply it by the tensor of this name.
    By(String),
    /// Give ones: it is a scale that its weight already has.
    Ones,
    /// Nothing, and add nothing to it: the model has its scale, and will multiply by that.
    Later,
}

/// The scales of one checkpoint.
///
/// A model that knows nothing of them gets its weights scaled. One that applies them itself must not get them twice,
/// in whichever order it asks: a weight that follows its scale stays unscaled, and a scale that follows a scaled weight
/// is one.
#[derive(Debug, Default)]
pub struct Scales {
    /// For each layer that has been met, whether its weight was handed out scaled.
    is_applied: Mutex<HashMap<String, bool>>,
}

impl Scales {
    /// Decides for the tensor `name`. `contains` says whether the checkpoint has a tensor.
    pub fn scaling(&self, name: &str, asked: Asked, contains: impl Fn(&str) -> bool) -> Result<Scaling> {
        let (layer, own) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
        let mut known = lock(&self.is_applied);
        let rank = match (own, asked) {
            _ if SCALES.contains(&own) => {
                return Ok(if *known.entry(layer.into()).or_insert(false) { Scaling::Ones } else { Scaling::None });
            }
            ("weight", Asked::Codes) => {
                known.entry(layer.into()).and_modify(|is_applied| *is_applied = false);
                return Ok(Scaling::None);
            }
            ("weight", Asked::Widened(_)) if known.get(layer) == Some(&false) => return Ok(Scaling::Later),
            ("weight", Asked::Widened(rank)) => rank,
            _ => return Ok(Scaling::None),
        };
        let beside = |ends: &[&str]| ends.iter().map(|end| format!("{layer}{end}")).find(|name| contains(name));
        if let Some(scale) = beside(&SCALES) {
            known.insert(layer.into(), true);
            return Ok(Scaling::By(scale));
        }
        let starts = layer.match_indices('.').map(|(dot, _)| &layer[..=dot]).chain([""]);
        let marker = || starts.map(|start| format!("{start}{MARKER}")).find(|name| rank == 2 && contains(name));
        match beside(&SIGNS).or_else(marker) {
            Some(sign) => Err(Error::invalid("load", format!("the checkpoint {}", lacks(name, &format!("`{sign}`"))))),
            None => Ok(Scaling::None),
        }
    }

    /// As [`check_listed`](Self::check_listed), for a safetensors file in memory. Other damage is left to its reader.
    pub fn check_listed_in(bytes: &[u8]) -> Result<()> {
        Self::check_listed(WeightFile::header_of(bytes).as_slice())
    }

    /// Checks that each fp8 weight that a file's metadata lists as scaled has its scale in one of `files`.
    pub fn check_listed(files: &[WeightFile]) -> Result<()> {
        let contains = |name: &str| files.iter().any(|file| file.info(name).is_some());
        for file in files {
            let listing = file.metadata().get(LISTING).and_then(|text| serde_json::from_str(text).ok());
            let listing: serde_json::Value = listing.unwrap_or_default();
            for (layer, _) in listing["layers"].as_object().into_iter().flatten() {
                let name = format!("{layer}.weight");
                let is_fp8 = file.info(&name).is_some_and(|info| info.dtype_name().starts_with("F8_"));
                if is_fp8 && !SCALES.iter().any(|end| contains(&format!("{layer}.{end}"))) {
                    return Err(file.invalid(lacks(&name, "its metadata")));
                }
            }
        }
        Ok(())
    }
}

fn lacks(name: &str, sign: &str) -> String {
    let [old, new, _] = SCALES;
    format!(
        "has no `{old}` or `{new}` for `{name}`, though {sign} says that it is scaled; convert or download it again"
    )
}
