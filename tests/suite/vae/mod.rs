//! Decoding, encoding and tiling, and what those tests share.

mod decoding;
mod encoding;
mod faults;
mod full_size;
mod memory;
mod padding;
mod precision;
mod tensors;
mod threads;
mod tiling;
mod upscaling;

use std::path::{Path, PathBuf};

use roctane::{DType, Device};
use roctane_vae::{Decoder, Encoder, Error, Image, Latent, LatentRange, Model, Options, Precision};
use serde_json::Value;

use crate::support::{self, Seeded, relative_error};

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-2,
        DType::BF16 => 5e-2,
        _ => 1e-4,
    }
}

#[track_caller]
pub fn assert_within(actual: &[f32], expected: &[f32], dtype: DType) {
    let error = relative_error(actual, expected);
    assert!(error <= tolerance(dtype), "the error is {error:.2e} in {dtype}");
}

pub fn budgeted(bytes: usize) -> Device {
    Device::open(support::options().memory_budget(bytes)).unwrap()
}

pub fn decoder(device: &Device, model: &Model, precision: Precision) -> Decoder {
    Decoder::load(device, model, Options::new().precision(precision)).unwrap()
}

pub fn encoder(device: &Device, model: &Model, precision: Precision) -> Encoder {
    Encoder::load(device, model, Options::new().precision(precision)).unwrap()
}

fn model(name: &str) -> Model {
    Model::open(support::data(name)).unwrap()
}

pub fn seeded_latent(shape: [usize; 4]) -> Latent {
    Latent::new(Seeded::new(7).values(shape.iter().product()), shape, LatentRange::Vae).unwrap()
}

/// The least budget that an error asks for.
#[track_caller]
pub fn least_budget<T: std::fmt::Debug>(refusal: roctane_vae::Result<T>) -> usize {
    match refusal {
        Err(Error::NoRoom { least, .. }) => least,
        other => panic!("expected a lack of room, but got {other:?}"),
    }
}

/// The entry of a list of cases.
fn entry(list: &Path, name: &str) -> Value {
    let cases: Vec<Value> = serde_json::from_slice(&std::fs::read(list).unwrap()).unwrap();
    cases.into_iter().find(|case| case["name"] == name).unwrap()
}

/// A model, a latent and the image that another implementation made of them.
pub struct Case {
    pub model: Model,
    pub latent: Latent,
    pub expected: Image,
}

impl Case {
    pub fn named(name: &str) -> Self {
        let case = entry(&support::data("cases.json"), name);
        let range = if case["flags"][0] == "--scaled" { LatentRange::Sampler } else { LatentRange::Vae };
        Self::read(["model", "latent", "expected"].map(|key| support::data(case[key].as_str().unwrap())), range)
    }

    /// The trained tiny autoencoder, from the folder that `ROCTANE_TAEF2` names.
    fn taef2(folder: &Path) -> Self {
        let files = ["models/taef2/taef2_decoder", "cases/taef2.latent", "cases/taef2.expected"];
        Self::read(files.map(|file| folder.join(format!("{file}.safetensors"))), LatentRange::Vae)
    }

    fn read([model, latent, expected]: [PathBuf; 3], range: LatentRange) -> Self {
        Self {
            model: Model::open(model).unwrap(),
            latent: Latent::read(latent, range).unwrap(),
            expected: Image::read(expected).unwrap(),
        }
    }

    pub fn decoder(&self, device: &Device, precision: Precision) -> Decoder {
        decoder(device, &self.model, precision)
    }

    /// Decodes, and checks the image.
    #[track_caller]
    pub fn check(&self, decoder: &Decoder) -> roctane_vae::Report {
        let (image, report) = decoder.decode(&self.latent).unwrap();
        assert_eq!(image.shape(), self.expected.shape());
        assert_within(image.values(), self.expected.values(), report.dtype);
        report
    }
}

/// A model, an image and the latent that diffusers made of them.
pub struct EncodeCase {
    model: Model,
    image: Image,
    expected: Latent,
}

impl EncodeCase {
    pub fn named(name: &str) -> Self {
        let case = entry(&support::data("encode-cases.json"), name);
        let path = |key: &str| support::data(case[key].as_str().unwrap());
        let range = if name == "tiny" { LatentRange::Sampler } else { LatentRange::Vae };
        Self {
            model: Model::open(path("model")).unwrap(),
            image: Image::read(path("image")).unwrap(),
            expected: Latent::read(path("expected"), range).unwrap(),
        }
    }

    pub fn encoder(&self, device: &Device, precision: Precision) -> Encoder {
        encoder(device, &self.model, precision)
    }

    /// Encodes, and checks the latent.
    #[track_caller]
    pub fn check(&self, encoder: &Encoder) -> roctane_vae::Report {
        let (latent, report) = encoder.encode(&self.image).unwrap();
        assert_eq!((latent.shape(), latent.range()), (self.expected.shape(), self.expected.range()));
        assert_within(latent.values(), self.expected.values(), report.dtype);
        report
    }
}
