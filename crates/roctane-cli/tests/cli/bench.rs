//! The commands that time a VAE. The times themselves are not tested.

use crate::{Folder, Run};

#[test]
fn each_size_gets_its_own_figures() {
    let report =
        Folder::new().roctane("bench decode --model @sd --size 32x16,8 --batch 2 --runs 1 --dtype f32 --json").json(0);
    let [large, small] = &report["sizes"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&large["width"], &large["height"], &small["width"], &report["batch"]], [32, 16, 8, 2]);
    assert!(small["peak_bytes"].as_u64().unwrap() <= large["peak_bytes"].as_u64().unwrap());
    for time in [&report["load_seconds"], &small["first_seconds"], &small["host_to_host_seconds"]] {
        assert!(time.as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_seeded_stable_diffusion_decoder_runs() {
    let table = Folder::new().roctane("bench decode --size 8 --runs 1 --dtype f32").succeeds().out;
    assert!(table.lines().last().unwrap().starts_with("8x8 "), "{table}");
}

#[test]
fn a_size_that_the_model_cannot_make_is_refused() {
    Folder::new().roctane("bench decode --model @tiny --size 100").fails_with(&["multiples of 8", "100x100"]);
    Folder::new().roctane("bench decode --model @tiny --size 8000000000").fails_with(&["limit"]);
}

#[test]
fn an_encode_is_timed_like_a_decode() {
    let report = Folder::new().roctane("bench encode --model @tiny --size 16x8 --runs 1 --dtype f32 --json").json(0);
    assert!(report["sizes"][0]["width"] == 16 && report["sizes"][0]["on_device_seconds"].as_f64() > Some(0.0));
}

#[test]
fn a_layer_is_timed_with_each_algorithm() {
    let report = Folder::new().roctane("bench conv --dtype f32 --size 8 --layer 128-128 --runs 1 --json").json(0);
    let rows = report["layers"].as_array().unwrap();
    for algorithm in ["builtin", "vendor", "im2col"] {
        let row = rows.iter().find(|row| row["algorithm"] == algorithm).unwrap();
        assert!(row["layer"].as_str().unwrap().contains("128-128") && row["fused"]["seconds"].as_f64() > Some(0.0));
    }
}

#[test]
fn a_decode_takes_the_winners_that_tune_stored() {
    let folder = Folder::new();
    let run = |line: &str| {
        folder.roctane(&format!("{line} --model @sd --dtype f32 --json")).env("ROCTANE_TUNING", "tuned.json").json(0)
    };
    let tuned = run("tune --size 4");
    let decoded = run("decode --latent @one-pixel.latent.safetensors --out out.png");
    let reasons = &decoded["convolution_reasons"];
    for convolution in tuned["convolutions"].as_array().unwrap() {
        assert!(reasons[convolution["winner"].as_str().unwrap()].to_string().contains("tuning"), "{reasons}");
    }
    assert_eq!(tuned["file"], "tuned.json");
}
