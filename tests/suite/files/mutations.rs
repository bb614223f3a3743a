//! Damaged files, fed to every parser: each is read as something consistent or refused in one line that names it,
//! in little more memory than the sound file takes.

use std::fmt::{Debug, Display};
use std::fs;
use std::path::Path;

use image::ImageFormat;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::TestRunner;
use roctane::{ConvPolicy, WeightFile};
use roctane_vae::{Image, Latent, LatentRange, Model};
use rstest::rstest;
use tempfile::tempdir;

use super::allocations::peak_of;
use super::pictures::{encoded, noise};
use super::{Tensors, WEIGHTS, save, small_latent};
use crate::support::{MIB, data, property_config, unpadded_file};

const CASES: u32 = 300;

/// Far less than a damaged length could claim.
const MORE_MEMORY: usize = 16 * MIB;

/// Pieces that mean something to one of the parsers.
const TOKENS: [&[u8]; 14] = [
    b"0",
    b"1",
    b"9",
    b"99999999999",
    b"18446744073709551616",
    b"-",
    b",",
    b"null",
    b"[",
    b"\"",
    b"'",
    b"\\n",
    b"\xff",
    b"",
];

/// `original` with a few pieces of its first `span` bytes overwritten or replaced, and sometimes cut short.
fn mutants(original: Vec<u8>, span: usize) -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![select(&TOKENS[..]).prop_map(<[u8]>::to_vec), any::<u8>().prop_map(|byte| vec![byte])];
    let edits = prop::collection::vec((any::<Index>(), piece, prop::bool::weighted(0.7)), 1..4);
    (edits, prop::option::weighted(0.1, any::<Index>())).prop_map(move |(edits, cut)| {
        let mut bytes = original.clone();
        for (at, piece, overwrite) in edits {
            let at = at.index(span.min(bytes.len()));
            bytes.splice(at..bytes.len().min(at + if overwrite { piece.len() } else { 1 }), piece);
        }
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        bytes
    })
}

fn assert_clean(result: Result<(), impl Display>, folder: &Path) {
    if let Err(error) = result {
        let message = error.to_string();
        assert!(message.contains(folder.to_str().unwrap()) && !message.contains(char::is_control), "{message}");
    }
}

/// Runs `read` on mutants of the file at `path`, which it must first accept as it is.
pub fn feed<E: Debug + Display>(path: &Path, span: usize, cases: u32, read: impl Fn() -> Result<(), E>) {
    let (sound, usual_peak) = peak_of(&read);
    sound.unwrap();
    let test = |bytes: Vec<u8>| {
        fs::write(path, bytes).unwrap();
        let (result, peak) = peak_of(&read);
        assert!(peak <= usual_peak + MORE_MEMORY, "it took {peak} bytes, and the sound file {usual_peak}");
        assert_clean(result, path.parent().unwrap());
        Ok(())
    };
    TestRunner::new(property_config(cases)).run(&mutants(fs::read(path).unwrap(), span), test).unwrap();
}

fn check_model(model: Model) {
    let latent = small_latent(model.latent_channels(), LatentRange::Vae);
    if let Ok(shape) = model.decoded_shape(&latent) {
        assert_eq!(shape[2..], [2, 3].map(|side| side * model.spatial_factor()));
    }
}

#[rstest]
fn a_mutated_latent_is_read_or_refused(#[values("z.npy", "z.latent", "z.safetensors")] name: &str) {
    let folder = tempdir().unwrap();
    let path = folder.path().join(name);
    small_latent(4, LatentRange::Vae).write(&path).unwrap();
    feed(&path, 170, CASES, || {
        let latent = Latent::read(&path, LatentRange::Vae)?;
        assert_eq!(latent.values().len(), latent.shape().iter().product::<usize>());
        assert!(latent.values().len() as u64 <= fs::metadata(&path).unwrap().len());
        roctane_vae::Result::Ok(())
    });
}

#[test]
fn a_mutated_safetensors_header_is_read_or_refused() {
    let folder = tempdir().unwrap();
    let stored = [("a", "U8", &[3][..], &[1; 3][..]), ("b", "F16", &[2, 1], &[2; 4]), ("c", "F4", &[2], &[3])];
    let path = save(folder.path().join("model.safetensors"), unpadded_file(&stored));
    feed(&path, usize::MAX, 5 * CASES, || {
        let file = WeightFile::open(&path)?;
        for (name, info) in file.names().map(|name| (name, file.info(name).unwrap())) {
            let (length, count) = (file.read(name).unwrap().len(), info.shape().iter().product::<usize>());
            assert!(info.dtype().is_none_or(|dtype| length == count * dtype.size()), "{name}: {info:?}");
        }
        Ok::<_, roctane::Error>(())
    });
}

#[test]
fn a_mutated_policy_is_read_or_refused() {
    let folder = tempdir().unwrap();
    let rules = "version = 1\n[[rule]]\narch = \"gfx1031\"\ndtype = \"f16\"\nkernel = 3\npixels = { min = 9, max = 99 }\n\
                 algorithm = \"vendor\"\nfallback = true\n[[rule]]\narch = 'gfx9*'\nalgorithm = 'auto'\n";
    let path = save(folder.path().join("rules.toml"), rules);
    feed(&path, usize::MAX, 5 * CASES, || ConvPolicy::from_file(&path).map(drop));
}

#[rstest]
#[case("sd", "config.json", usize::MAX)]
#[case("tiny", "config.json", usize::MAX)]
#[case("sharded", "diffusion_pytorch_model.safetensors.index.json", usize::MAX)]
#[case("sd", WEIGHTS, 10_000)]
fn a_mutated_model_is_read_or_refused(#[case] model: &str, #[case] file: &str, #[case] span: usize) {
    let folder = tempdir().unwrap();
    for entry in fs::read_dir(data(model)).unwrap().map(Result::unwrap) {
        save(folder.path().join(entry.file_name()), fs::read(entry.path()).unwrap());
    }
    feed(&folder.path().join(file), span, CASES / 2, || Model::open(&folder).map(check_model));
}

/// These files are valid safetensors, so each reaches the code that reads the structure.
#[rstest]
fn a_model_with_renumbered_reshaped_or_missing_tensors_is_read_or_refused(#[values("sd", "tiny")] model: &str) {
    let whole = Tensors::of(model);
    let names: Vec<_> = whole.0.keys().cloned().collect();
    let shape = prop::collection::vec(select(&[0_usize, 1, 3, 16][..]), 0..5);
    let edits = prop::collection::vec((select(names), 0..3, shape, 0..300_usize), 1..4);
    let test = |edits: Vec<(String, i32, Vec<usize>, usize)>| {
        let mut tensors = whole.clone();
        for (name, kind, shape, number) in edits {
            match kind {
                0 => tensors.0.retain(|other, _| !other.starts_with(&name[..=number % name.len()])),
                1 => tensors = tensors.with_zeros(&name, &shape),
                _ => tensors = tensors.with_zeros(&name.replacen(char::is_numeric, &number.to_string(), 1), &shape),
            }
        }
        assert_clean(tensors.model(None).map(check_model), Path::new("edited.safetensors"));
        Ok(())
    };
    TestRunner::new(property_config(CASES)).run(&edits, test).unwrap();
}

#[rstest]
fn a_mutated_picture_is_read_or_refused(#[values(ImageFormat::Png, ImageFormat::Jpeg)] format: ImageFormat) {
    let folder = tempdir().unwrap();
    let path = save(folder.path().join("picture"), encoded(noise(), format));
    feed(&path, usize::MAX, CASES, || Image::read(&path).map(|image| assert_eq!(image.shape()[..2], [1, 3])));
}
