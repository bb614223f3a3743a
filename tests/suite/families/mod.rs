//! LTX-2, MiniMax H3 and TAEHV on the seeded cases of `tests/data/families.json`, and the families that are refused.

mod foreign;
mod h3;
mod ltx;
mod taehv;

use std::ops::ControlFlow;

use roctane::{Device, WeightFile};
use roctane_vae::{LatentRange, Model, Options, Precision, Report, VideoDecoder, VideoLatent};
use serde_json::{Value, json};

use crate::support::{self, Seeded, f32_bytes, unpadded_file, unpadded_file_from};
use crate::vae::{assert_within, budgeted, least_budget};

#[derive(Clone)]
struct Stored {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl Stored {
    fn text(name: &str, text: &Value) -> Self {
        let bytes = text.to_string().into_bytes();
        Self { name: name.to_owned(), dtype: "U8", shape: vec![bytes.len()], bytes }
    }

    fn zeros(name: &str, shape: &[usize]) -> Self {
        Self {
            name: name.to_owned(),
            dtype: "F32",
            shape: shape.to_vec(),
            bytes: vec![0; 4 * shape.iter().product::<usize>()],
        }
    }
}

/// A model's files, which a test may change, its input, and samples of what the reference made of that.
#[derive(Clone)]
struct Case {
    tensors: Vec<Stored>,
    /// The keys `config`, `metadata`, `input`, `output` and `stride`.
    facts: Value,
    input: Vec<f32>,
    expected: Vec<f32>,
}

fn shape(value: &Value) -> [usize; 5] {
    serde_json::from_value(value.clone()).unwrap()
}

impl Case {
    fn named(name: &str) -> Self {
        let facts = serde_json::from_slice::<Value>(&std::fs::read(support::data("families.json")).unwrap()).unwrap()
            [name]
            .take();
        let draw = |seed: usize, shape: &[usize], centre: f64, spread: f64| {
            let values = Seeded::new(seed as u64).values(shape.iter().product());
            values.into_iter().map(move |value| centre + spread * f64::from(value))
        };
        let mut tensors = Vec::new();
        let recipes: Vec<(String, Vec<usize>, f64, f64)> = serde_json::from_value(facts["tensors"].clone()).unwrap();
        for (name, shape, centre, spread) in recipes {
            let values = draw(tensors.len(), &shape, centre, spread);
            let (dtype, bytes) = match spread {
                127.0 => ("I8", values.map(|value| value as i8 as u8).collect()),
                _ => ("F32", values.flat_map(|value| (value as f32).to_le_bytes()).collect()),
            };
            tensors.push(Stored { name, dtype, shape, bytes });
        }
        let input = draw(tensors.len(), &shape(&facts["input"]), 0.0, 2.0).map(|value| value as f32).collect();
        tensors.extend(facts["texts"].as_object().into_iter().flatten().map(|(name, text)| Stored::text(name, text)));
        let expected = WeightFile::open(support::data("families.safetensors")).unwrap().read(name).unwrap();
        let expected = expected.chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())).collect();
        Self { tensors, facts, input, expected }
    }

    fn open(&self) -> roctane_vae::Result<Model> {
        let tensors: Vec<_> =
            self.tensors.iter().map(|it| (&it.name[..], it.dtype, &it.shape[..], &it.bytes[..])).collect();
        let header =
            self.facts["metadata"].as_object().map_or(json!({}), |metadata| json!({ "__metadata__": metadata }));
        let config = self.facts["config"].as_object().map(|config| json!(config).to_string());
        Model::from_weights(
            WeightFile::from_memory("model", unpadded_file_from(header, &tensors)).unwrap(),
            config.as_deref(),
        )
    }

    #[track_caller]
    fn assert_refused(&self, words: &str) {
        assert_says(self.open().map(drop), words);
    }

    fn shape(&self) -> [usize; 5] {
        shape(&self.facts["input"])
    }

    /// The input of a decoder.
    fn latent(&self) -> VideoLatent {
        VideoLatent::new(self.input.clone(), self.shape(), LatentRange::Sampler).unwrap()
    }

    /// The values as ComfyUI saves them.
    fn comfy_latent(&self, values: &[f32]) -> VideoLatent {
        let tensors = [
            ("latent_tensor", "F32", &self.shape()[..], &f32_bytes(values)[..]),
            ("latent_format_version_0", "F32", &[0], &[]),
        ];
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("ComfyUI.latent");
        std::fs::write(&path, unpadded_file(&tensors)).unwrap();
        VideoLatent::read(path, LatentRange::Vae).unwrap()
    }

    /// Takes a whole result, whose axes are batch, channels, frames, height and width.
    #[track_caller]
    fn check_values(&self, values: &[f32], report: &Report) {
        assert_eq!(values.len(), shape(&self.facts["output"]).iter().product::<usize>());
        let samples: Vec<_> = values.iter().step_by(self.facts["stride"].as_u64().unwrap() as usize).copied().collect();
        assert_within(&samples, &self.expected, report.dtype);
    }

    /// Decodes to the host, and checks the frames.
    #[track_caller]
    fn check(&self, decoder: &VideoDecoder, latent: &VideoLatent) -> Report {
        let [clips, colours, frames, height, width] = shape(&self.facts["output"]);
        let mut planes: Vec<Vec<f32>> = Vec::new();
        let sink = |image: roctane_vae::Image| {
            assert_eq!(image.shape()[1..], [colours, height, width]);
            planes.extend(image.values().chunks(height * width).map(<[f32]>::to_vec));
            Ok(())
        };
        let report = decoder.decode(latent, sink, |_| ControlFlow::Continue(())).unwrap();
        assert_eq!(planes.len(), clips * frames * colours);
        let plane =
            |at: usize| &planes[(at / (colours * frames) * frames + at % frames) * colours + at / frames % colours];
        self.check_values(&(0..planes.len()).flat_map(plane).copied().collect::<Vec<_>>(), &report);
        report
    }

    /// Checks a decode in the least budget that a refusal asks for, which must be less than it takes with none.
    #[track_caller]
    fn check_in_least_budget(&self, model: &Model) -> Report {
        let roomy = decoder(&support::device(), model, Precision::F32);
        let least = least_budget(roomy.plan(self.shape(), Some(1)));
        assert!(least < roomy.plan(self.shape(), None).unwrap().planned_bytes);
        let report = self.check(&decoder(&budgeted(least), model, Precision::F32), &self.latent());
        assert!(report.peak_bytes <= least, "{} of {least}", report.peak_bytes);
        report
    }
}

fn decoder(device: &Device, model: &Model, precision: Precision) -> VideoDecoder {
    VideoDecoder::load(device, model, Options::new().precision(precision)).unwrap()
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(outcome: roctane_vae::Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
