//! The factor of a layer's LoRA: its alpha over its rank. kohya stores a tensor for it, and PEFT a configuration.

use serde_json::{Map, Value};

use super::keys::PEFT_PREFIX;
use crate::{DType, Result, WeightFile, bf16, f16};

/// Where diffusers puts PEFT's configuration. With several models, each key starts with its model's name.
const METADATA: &str = "lora_adapter_metadata";

/// The ways of starting a LoRA that change the base weights too. Converting one as it is saved clears the setting.
const OTHER_BASES: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

/// PEFT's configuration of a file. It is empty if there is none.
pub(super) struct Config(Map<String, Value>);

impl Config {
    pub fn of(file: &WeightFile) -> Result<Self> {
        let text = match file.metadata().get(METADATA) {
            Some(text) => text.clone(),
            // PEFT saves a folder, with these two names.
            None if file.path().file_stem().is_some_and(|stem| stem == "adapter_model") => {
                std::fs::read_to_string(file.path().with_file_name("adapter_config.json")).map_err(|error| {
                    file.invalid(format!(
                        "has its alpha in the adapter_config.json beside it, which cannot be read: {error}"
                    ))
                })?
            }
            None => return Ok(Self(Map::new())),
        };
        let damaged = |error| file.invalid(format!("has a damaged PEFT configuration: {error}"));
        serde_json::from_str(&text).map(Self).map_err(damaged)
    }

    /// The factor of the layer at `path`. An error is the rest of a sentence about the file.
    pub fn factor(&self, path: &str, rank: usize) -> Result<f64, String> {
        let path = path.strip_prefix(PEFT_PREFIX).unwrap_or(path);
        let (model, layer) = match path.split_once('.') {
            Some((model, layer)) if self.0.contains_key(&format!("{model}.r")) => (format!("{model}."), layer),
            _ => (String::new(), path),
        };
        let get = |key: &str| self.0.get(&format!("{model}{key}"));
        let is_set = |key| get(key) == Some(&Value::Bool(true));
        if is_set("fan_in_fan_out") {
            return Err(format!("is for transposed weights (`fan_in_fan_out`), which `{path}` cannot be applied to"));
        }
        let start = get("init_lora_weights").and_then(Value::as_str).unwrap_or_default().to_lowercase();
        if OTHER_BASES.iter().any(|way| start.starts_with(way)) {
            return Err(format!("is for weights that `{start}` changed, so `{path}` does not fit the original ones"));
        }
        let mut own = None;
        for (pattern, alpha) in get("alpha_pattern").and_then(Value::as_object).into_iter().flatten() {
            if matches(pattern, layer)? && own.replace(alpha).is_some_and(|other| other != alpha) {
                return Err(format!("gives `{path}` two alphas in its `alpha_pattern`"));
            }
        }
        let Some(alpha) = own.or(get("lora_alpha")) else { return Ok(1.0) };
        let alpha = alpha.as_f64().ok_or_else(|| format!("gives `{path}` the alpha {alpha}, which is no number"))?;
        Ok(alpha / if is_set("use_rslora") { (rank as f64).sqrt() } else { rank as f64 })
    }
}

/// Whether a key of `alpha_pattern` names the end of a layer's path, or after `^` all of it.
fn matches(pattern: &str, layer: &str) -> Result<bool, String> {
    let plain = pattern.replace("\\.", ".");
    let name = plain.strip_prefix('^').unwrap_or(&plain);
    if !name.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter)) {
        return Err(format!("has the regular expression `{pattern}` in its `alpha_pattern`; list the layers instead"));
    }
    Ok(layer.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with('.') && name == plain))
}

/// The value of a tensor that is one finite number.
pub(super) fn number(file: &WeightFile, name: &str) -> Result<f64> {
    let info = file.require(name)?;
    let bytes = if info.shape().iter().all(|&extent| extent == 1) { file.read(name)? } else { Vec::new() };
    let number = match info.dtype().filter(|_| !bytes.is_empty()) {
        Some(DType::F16) => bytemuck::pod_read_unaligned::<f16>(&bytes).into(),
        Some(DType::BF16) => bytemuck::pod_read_unaligned::<bf16>(&bytes).into(),
        Some(DType::F32) => bytemuck::pod_read_unaligned::<f32>(&bytes).into(),
        Some(DType::F64) => bytemuck::pod_read_unaligned(&bytes),
        Some(DType::I32) => bytemuck::pod_read_unaligned::<i32>(&bytes).into(),
        Some(DType::I64) => bytemuck::pod_read_unaligned::<i64>(&bytes) as f64,
        _ => f64::NAN,
    };
    let (shape, dtype) = (info.shape(), info.dtype_name());
    let unfit = || file.invalid(format!("has an alpha that is not one finite number: `{name}`, {shape:?} of {dtype}"));
    Some(number).filter(|number| number.is_finite()).ok_or_else(unfit)
}
