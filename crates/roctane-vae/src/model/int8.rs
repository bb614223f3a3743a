//! ComfyUI's int8 layers, as comfy-kitchen writes them: codes `[outputs, inputs]` in `weight`, a `weight_scale` for each
//! output or for all, and a description in JSON. With `convrot`, each group of inputs was first multiplied by a Hadamard
//! matrix, which the codes themselves do not show.

use serde_json::Value;

use super::store::Store;

const DEFAULT_GROUP: u64 = 256;
const LARGEST_GROUP: u64 = 1024;
const LONGEST_DESCRIPTION: usize = 1 << 12;

/// The descriptions of a file's quantised layers.
pub(super) struct Descriptions<'a> {
    store: &'a Store,
    /// Some files keep them all in their metadata, and not in a `comfy_quant` beside each weight.
    listed: Value,
}

impl<'a> Descriptions<'a> {
    pub fn of(store: &'a Store) -> Self {
        let text = store.files.first().and_then(|file| file.metadata().get("_quantization_metadata"));
        Self { store, listed: text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default() }
    }

    /// `None` unless the layer is int8, and then the inputs that were rotated together: 1 if none were.
    pub fn group(&self, module: &str, inputs: usize) -> Result<Option<usize>, String> {
        let tensor = |part: &str| self.store.catalog.0.get(&format!("{module}.{part}"));
        let (description, is_int8) =
            (self.read(module)?, tensor("weight").is_some_and(|entry| entry.dtype_name == "I8"));
        match description["format"].as_str() {
            Some("int8_tensorwise") if is_int8 && tensor("weight_scale").is_some() => {}
            Some("int8_tensorwise") => {
                return Err(format!("{module} lacks the int8 weight or the scale that it states"));
            }
            None | Some("float8_e4m3fn" | "float8_e5m2") if !is_int8 => return Ok(None),
            Some(format) => {
                return Err(format!("{module} is quantised as {format:?}; use the int8 (convrot), fp8 or fp16 file"));
            }
            None => {
                return Err(format!(
                    "{module} is int8, but no comfy_quant gives its format, so whether it is rotated (convrot) \
                     cannot be told; use ComfyUI's own int8 file, or the fp16 one"
                ));
            }
        }
        let stated = |key: &str| description.get(key).or(description["params"].get(key));
        let group = match stated("convrot") {
            None | Some(Value::Bool(false)) => return Ok(Some(1)),
            Some(Value::Bool(true)) => stated("convrot_groupsize").map_or(Some(DEFAULT_GROUP), Value::as_u64),
            Some(_) => None,
        };
        let fits = |&group: &u64| {
            (4..=LARGEST_GROUP).contains(&group)
                && group == 4_u64.pow(group.ilog(4))
                && inputs.is_multiple_of(group as usize)
        };
        let unfit =
            || format!("{module} states a convrot that is no power of 4 up to {LARGEST_GROUP} that divides {inputs}");
        Ok(Some(group.filter(fits).ok_or_else(unfit)? as usize))
    }

    fn read(&self, module: &str) -> Result<Value, String> {
        let name = format!("{module}.comfy_quant");
        let Some(entry) = self.store.catalog.0.get(&name) else { return Ok(self.listed["layers"][module].clone()) };
        if entry.shape.iter().product::<usize>() > LONGEST_DESCRIPTION {
            return Err(format!("{name} is past the limit of {LONGEST_DESCRIPTION} bytes"));
        }
        let bytes = self.store.files[entry.file].read(&name).map_err(|error| error.to_string())?;
        serde_json::from_slice(&bytes).map_err(|error| format!("{name} is no JSON: {error}"))
    }
}

/// The rotation of `size` inputs, row-major. It is a Kronecker power of the 4x4 matrix of ones whose antidiagonal is
/// negative, scaled so that it is its own inverse.
pub(crate) fn rotation(size: usize) -> Vec<f32> {
    let sign = |row: usize, column: usize| {
        let negatives = (0..size.ilog(4)).filter(|digit| (row ^ column) >> (2 * digit) & 3 == 3).count();
        if negatives % 2 == 0 { 1.0 } else { -1.0 }
    };
    (0..size * size).map(|at| sign(at / size, at % size) / (size as f32).sqrt()).collect()
}
