//! A diffusers `config.json`. The weights give the structure; the config must agree, and adds what they cannot show.

use std::fmt::Debug;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::video::Statistics;
use crate::formats::json;

/// Subclasses that change nothing in the two networks count too.
const CLASSES: [&str; 3] = ["AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderTiny"];

/// Unknown keys are ignored, and a `null` states nothing. A lone weight file has the empty config.
#[derive(Default)]
pub(super) struct Config {
    keys: json::Object,
    /// The class of the pipeline whose folder holds the VAE, or why that cannot be read.
    pub pipeline: Option<Result<String, String>>,
}

impl Config {
    fn new(keys: json::Object) -> Self {
        Self { keys, pipeline: None }
    }

    pub fn read(path: &Path) -> crate::Result<Self> {
        json::read(path).map(Self::new)
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        json::parse(text.as_bytes()).map(Self::new).map_err(|problem| format!("in its config, {problem}"))
    }

    pub fn is_of_a_vae(&self) -> bool {
        self.states("latent_channels")
    }

    /// Whether only the pipeline can say how its latents are scaled.
    #[cfg(feature = "hub")]
    pub fn needs_pipeline(&self) -> bool {
        self.states("latents_std")
    }

    pub fn states(&self, key: &str) -> bool {
        self.keys.get(key).is_some_and(|value| !value.is_null())
    }

    /// Whether diffusers wrote this config and would give `key` its default.
    pub fn omits(&self, key: &str) -> bool {
        self.states("_class_name") && !self.keys.contains_key(key)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(value) = self.keys.get(key) else { return Ok(None) };
        serde_json::from_value(whole_numbers(value)).map_err(|error| format!("config.json has a bad {key}: {error}"))
    }

    /// The means and the deviations of a video VAE's latents. One that is stated alone has an empty partner.
    pub fn statistics(&self) -> Result<Statistics, String> {
        let [means, deviations] = ["latents_mean", "latents_std"].map(|key| self.get::<Option<Vec<f32>>>(key));
        Ok(match (means?.flatten(), deviations?.flatten()) {
            (None, None) => None,
            (means, deviations) => Some((means.unwrap_or_default(), deviations.unwrap_or_default())),
        })
    }

    /// Fails if the config gives `key` another value than the weights show.
    pub fn expect<T: DeserializeOwned + PartialEq + Debug>(&self, key: &str, found: T) -> Result<(), String> {
        match self.get::<T>(key)? {
            Some(stated) if stated != found => Err(format!(
                "config.json says that {key} is {stated:?}, but in the weights it is {found:?}; \
                 the weights are incomplete, or the config is another model's"
            )),
            _ => Ok(()),
        }
    }

    /// Fails if `key` is, or lists, anything but one of `supported`.
    pub fn require(&self, key: &str, supported: &[&str]) -> Result<(), String> {
        let stated: Vec<String> = match self.keys.get(key) {
            Some(Value::String(name)) => vec![name.clone()],
            _ => self.get(key)?.unwrap_or_default(),
        };
        match stated.iter().find(|name| !supported.iter().any(|known| known.eq_ignore_ascii_case(name))) {
            Some(name) => Err(format!("config.json has the {key} {name:?}, but only {} is supported", supported[0])),
            None => Ok(()),
        }
    }

    /// Fails if the config is that of something other than a VAE that we know.
    pub fn check_class(&self) -> Result<(), String> {
        match self.get::<String>("_class_name")? {
            Some(class) if !CLASSES.contains(&class.as_str()) => Err(format!(
                "config.json describes the class {class:?}, but only AutoencoderKL and AutoencoderTiny are supported"
            )),
            _ => Ok(()),
        }
    }
}

/// Turns `32.0` into `32`, since some tools write every number as a float.
fn whole_numbers(value: &Value) -> Value {
    match (value, value.as_f64()) {
        (Value::Array(items), _) => items.iter().map(whole_numbers).collect(),
        (_, Some(number)) if f64::from(number as u32) == number => (number as u32).into(),
        _ => value.clone(),
    }
}
