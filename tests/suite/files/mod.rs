//! Models, latents and pictures as people have them, good and bad.

pub mod allocations;
mod clips;
mod decoding;
mod flux;
mod formats;
mod latents;
mod models;
pub mod mutations;
mod pictures;
mod ranges;
mod y4m;

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};

use roctane::WeightFile;
use roctane_vae::{Image, Latent, LatentRange, Model, Precision};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::support::{data, device, f32_bytes, relative_error};
use crate::vae::decoder;

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

/// A safetensors file to edit, read and written by the format's reference implementation.
#[derive(Clone, Default)]
struct Tensors(BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    fn read(path: &Path) -> Self {
        let bytes = fs::read(path).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        Self(tensors.map(|(name, view)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()))).collect())
    }

    /// The weights of a diffusers folder of the test data.
    fn of(model: &str) -> Self {
        Self::read(&data(model).join(WEIGHTS))
    }

    fn with(mut self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.0.insert(name.into(), (Dtype::F32, shape.to_vec(), f32_bytes(values)));
        self
    }

    fn with_zeros(self, name: &str, shape: &[usize]) -> Self {
        self.with(name, shape, &vec![0.0; shape.iter().product()])
    }

    fn without(mut self, prefix: &str) -> Self {
        let before = self.0.len();
        self.0.retain(|name, _| !name.starts_with(prefix));
        assert!(self.0.len() < before, "no tensor starts with {prefix}");
        self
    }

    fn renamed(self, rename: impl Fn(&str) -> String) -> Self {
        Self(self.0.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect())
    }

    fn bytes(&self) -> Vec<u8> {
        let tensors = self.0.iter();
        let views =
            tensors.map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
        safetensors::serialize(views, None).unwrap()
    }

    fn save(&self, path: PathBuf) -> PathBuf {
        save(path, self.bytes())
    }

    fn model(&self, config: Option<&Value>) -> roctane_vae::Result<Model> {
        let file = WeightFile::from_memory("edited.safetensors", self.bytes())?;
        Model::from_weights(file, config.map(Value::to_string).as_deref())
    }
}

fn save(path: PathBuf, bytes: impl AsRef<[u8]>) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

/// The config of a model of the test data, with some keys changed.
fn config(model: &str, changes: Value) -> Value {
    let mut config: Value = serde_json::from_slice(&fs::read(data(model).join("config.json")).unwrap()).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

/// A latent of 2x3 pixels, whose values all differ.
fn small_latent(channels: usize, range: LatentRange) -> Latent {
    Latent::new((0..channels * 6).map(|index| (index as f32).sin()).collect(), [1, channels, 2, 3], range).unwrap()
}

fn decode(model: &Model, latent: &Latent) -> Image {
    decoder(&device(), model, Precision::F32).decode(latent).unwrap().0
}

#[track_caller]
fn assert_same_picture(found: &Image, expected: &Image) {
    let error = relative_error(found.values(), expected.values());
    assert!(found.shape() == expected.shape() && error <= 1e-5, "the error is {error}");
}

/// Asserts that `result` is an error of one line that has every one of `words`.
#[track_caller]
fn assert_refused<T: Debug>(result: roctane_vae::Result<T>, words: &[&str]) {
    let message = result.expect_err("it should have been refused").to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{words:?} in: {message}");
}
