//! What the command does for TAEHV and MiniMax H3 alone.

use std::fs;

use roctane_vae::{LatentRange, VideoLatent};
use serde_json::Value;

use crate::support::{data, unpadded_file};
use crate::{Folder, Run};

/// A folder with a case's model as `model.safetensors`, all zeros.
fn folder_with(case: &str) -> Folder {
    let folder = Folder::new();
    let cases: Value = serde_json::from_slice(&fs::read(data("families.json")).unwrap()).unwrap();
    let recipes: Vec<(String, Vec<usize>, f64, f64)> = serde_json::from_value(cases[case]["tensors"].clone()).unwrap();
    let zeros = vec![0; 2 << 20];
    let is_weight = |(name, ..): &&(String, _, _, _)| !name.starts_with("latents");
    let tensors = recipes
        .iter()
        .filter(is_weight)
        .map(|(name, shape, ..)| (&name[..], "F32", &shape[..], &zeros[..4 * shape.iter().product::<usize>()]));
    fs::write(folder.path("model.safetensors"), unpadded_file(&tensors.collect::<Vec<_>>())).unwrap();
    folder
}

#[test]
fn a_transformers_products_are_tuned() {
    let folder = folder_with("h3-comfy");
    let mut tune = folder.roctane("tune --model model.safetensors --size 16 --dtype f32 --json");
    let found = tune.env("ROCTANE_TUNING", "winners.json").json(0);
    assert!(found["products"].as_array().unwrap().len() >= 5, "{found}");
}

#[test]
fn a_taehv_needs_its_family_to_decode_and_none_to_be_timed() {
    let folder = folder_with("taew21");
    let latent = VideoLatent::new(vec![0.0; 32], [1, 16, 2, 1, 1], LatentRange::Vae).unwrap();
    latent.write(folder.path("z.latent")).unwrap();

    let decode = |flags: &str| {
        folder.roctane(&format!("decode --model model.safetensors --latent z.latent --out out.y4m --dtype f32 {flags}"))
    };
    decode("").fails_with(&["cannot be told apart", "--family wan2.1, hunyuan-video or lighttae-wan2.1"]);
    decode("--family wan2.2").fails_with(&["16 channels", "not for \"wan2.2\""]);
    decode("--family wan2.1").succeeds();
    assert!(fs::read(folder.path("out.y4m")).unwrap().starts_with(b"YUV4MPEG2 W8 H8 F16:1"));
    folder.roctane("bench decode --model model.safetensors --size 8 --frames 5 --runs 1 --dtype f32").succeeds();
}
