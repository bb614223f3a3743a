//! `roctane inspect`.

use roctane_vae::{LatentRange, VideoLatent};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Folder, NO_DEVICE, Run};

#[track_caller]
fn assert_facts(folder: &Folder, file: &str, expected: Value) {
    let found = folder.roctane(&format!("inspect {file} --json --device {NO_DEVICE}")).json(0);
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found[key], value, "{key} in {found}");
    }
}

#[rstest]
#[case("@sd", json!({"kind": "VAE", "latent_channels": 4, "decoder": true, "encoder": false, "sampler_latents": true}))]
#[case("@ldm.safetensors", json!({"family": "AutoencoderKL", "spatial_factor": 4, "sampler_latents": false}))]
#[case("@ldm.safetensors --scaled --scaling sd15", json!({"sampler_latents": true}))]
#[case("@sd-encoder", json!({"decoder": false, "encoder": true}))]
#[case("@comfy.latent", json!({"kind": "latent", "shape": [2, 4, 7, 13], "range": "comfyui", "text": []}))]
#[case("@flux.latent.safetensors", json!({"family": "SD3, FLUX.1 or Z-Image", "range": "unstated"}))]
#[case("@flux.expected.safetensors", json!({"kind": "pixels"}))]
fn a_file_is_described_with_no_device(#[case] file: &str, #[case] expected: Value) {
    assert_facts(&Folder::new(), file, expected);
}

#[rstest]
#[case(16, 21, json!({"width": 24, "height": 16, "frames": 81}))]
#[case(24, 37, json!({"width": 48, "height": 32, "frames": 124}))]
#[case(128, 16, json!({"width": 96, "height": 64, "frames": 121}))]
#[case(5, 2, json!(null))]
fn a_video_latent_says_what_it_decodes_to(#[case] channels: usize, #[case] frames: usize, #[case] picture: Value) {
    let (folder, values) = (Folder::new(), [-1.0, 3.0].repeat(channels * frames * 3));
    VideoLatent::new(values, [1, channels, frames, 2, 3], LatentRange::Vae)
        .unwrap()
        .write(folder.path("z.npy"))
        .unwrap();
    assert_facts(&folder, "z.npy", json!({"picture": picture, "mean": 1.0, "deviation": 2.0}));
}

#[test]
fn the_least_budget_is_the_one_that_a_decode_needs() {
    let folder = Folder::new();
    let facts = folder.roctane("inspect @comfy.latent --model @sd --dtype f32 --json").json(0);
    let by_size = folder.roctane("inspect @sd --size 52x28 --batch 2 --dtype f32 --json").json(0);
    let decode = "decode --model @sd --latent @comfy.latent --dtype f32 --out a.png --json";
    let report = folder.roctane(decode).json(0);
    assert_eq!(facts["decoded_shape"], report["shape"]);
    for key in ["planned_bytes", "tiles", "flop"] {
        assert_eq!([&facts[key], &by_size[key]], [&report[key]; 2], "{key}");
    }
    let least = facts["least_budget_bytes"].as_u64().unwrap();
    folder.roctane(&format!("{decode} --memory-budget {}", least - 1)).fails_with(&[&format!("{least} bytes")]);
}

#[rstest]
#[case("@comfy.latent --model @flux", &["4 channels", "takes 16"])]
#[case("@sd --model @sd", &["--model is for a latent"])]
#[case("@comfy.latent --size 64", &["--size is for a model"])]
#[case("@sd --size 63", &["multiples of 4"])]
#[case("nowhere.latent", &["cannot read nowhere.latent"])]
fn what_a_decode_would_refuse_is_refused(#[case] flags: &str, #[case] words: &[&str]) {
    Folder::new().roctane(&format!("inspect {flags} --json --device {NO_DEVICE}")).fails_with(words);
}
