//! Upscalers through the command.

use std::fs::{self, File};

use roctane_vae::{ClipReader, ClipWriter, Image, WriteOptions};
use rstest::rstest;
use serde_json::json;

use crate::support::{relative_error, unpadded_file};
use crate::{Folder, NO_DEVICE, Run, data};

const MODEL: &str = "--model @srvgg/model.safetensors --dtype f32";

fn clamped(image: &Image) -> Vec<f32> {
    image.values().iter().map(|value| value.clamp(-1.0, 1.0)).collect()
}

#[test]
fn a_picture_is_upscaled_as_spandrel_does_whole_and_in_tiles() {
    let (folder, expected) = (Folder::new(), Image::read(data("srvgg/expected.safetensors")).unwrap());
    let facts = folder.roctane("inspect @srvgg/model.safetensors --size 29x18 --dtype f32 --json").json(0);
    assert_eq!([&facts["kind"], &facts["family"], &facts["scale"]], [&json!("upscaler"), &json!("SRVGG"), &json!(2)]);
    let whole = facts["planned_bytes"].as_u64().unwrap();
    for budget in [whole, whole * 3 / 4] {
        let line =
            format!("upscale {MODEL} --image @srvgg/input.png --out a.safetensors --memory-budget {budget} --json");
        let report = folder.roctane(&line).json(0);
        assert_eq!((report["tiles"] == 1, &report["shape"]), (budget == whole, &json!(expected.shape())));
        assert!(
            relative_error(&clamped(&Image::read(folder.path("a.safetensors")).unwrap()), expected.values()) <= 1e-4
        );
    }
}

#[test]
fn alpha_is_kept_in_a_png_and_dropped_for_a_jpeg() {
    let folder = Folder::new();
    Image::new(vec![0.2; 4 * 6], [1, 4, 2, 3]).unwrap().write(folder.path("in.png")).unwrap();
    let [png, jpeg] = ["a.png", "a.jpg"].map(|name| {
        folder.roctane(&format!("upscale {MODEL} --image in.png --out {name}")).succeeds();
        Image::read_with_alpha(folder.path(name)).unwrap()
    });
    assert_eq!([png.shape(), jpeg.shape()], [[1, 4, 4, 6], [1, 3, 4, 6]]);
    assert!(png.values()[3 * 24..].iter().all(|alpha| (alpha - 0.2).abs() < 1e-6));
}

#[test]
fn alpha_is_kept_if_any_frame_has_it_and_a_percent_sign_in_a_name_stays() {
    let folder = Folder::new();
    fs::create_dir(folder.path("in")).unwrap();
    for (name, channels) in [("in/0.png", 3), ("in/1.png", 4)] {
        Image::new(vec![0.2; channels * 6], [1, channels, 2, 3]).unwrap().write(folder.path(name)).unwrap();
    }
    assert_eq!(folder.roctane("inspect in --json").json(0)["shape"], json!([1, 4, 2, 2, 3]));
    folder.roctane(&format!("upscale {MODEL} --image in --out 100%done.png")).succeeds();
    for (name, alpha) in [("100%done-00000.png", 1.0), ("100%done-00001.png", 0.2)] {
        let frame = Image::read_with_alpha(folder.path(name)).unwrap();
        assert!(frame.shape()[1] == 4 && frame.values()[3 * 24..].iter().all(|found| (found - alpha).abs() < 1e-6));
    }
}

/// An SRVGG of one hidden layer that doubles each side, with each of its tensors under every one of `prefixes`.
fn zeros(folder: &Folder, channels: usize, prefixes: &[&str]) {
    let tensors: [(_, &[usize]); 8] = [
        ("0.weight", &[4, channels, 3, 3]),
        ("0.bias", &[4]),
        ("1.weight", &[4]),
        ("2.weight", &[4, 4, 3, 3]),
        ("2.bias", &[4]),
        ("3.weight", &[4]),
        ("4.weight", &[4 * channels, 4, 3, 3]),
        ("4.bias", &[4 * channels]),
    ];
    let named = |prefix| tensors.map(|(name, shape)| (format!("{prefix}body.{name}"), shape));
    let (all, bytes) = (Vec::from_iter(prefixes.iter().flat_map(named)), [0; 4096]);
    let stored =
        all.iter().map(|(name, shape)| (&name[..], "F32", *shape, &bytes[..4 * shape.iter().product::<usize>()]));
    fs::write(folder.path("model.safetensors"), unpadded_file(&stored.collect::<Vec<_>>())).unwrap();
}

#[rstest]
#[case(1, 1, &[""])]
#[case(4, 3, &["state_dict.params.", "state_dict.params_ema."])]
fn a_model_of_grey_or_with_alpha_gets_its_own_channels(
    #[case] taken: usize,
    #[case] given: usize,
    #[case] prefixes: &[&str],
) {
    let folder = Folder::new();
    zeros(&folder, taken, prefixes);
    Image::new(vec![0.2; given * 6], [1, given, 2, 3]).unwrap().write(folder.path("in.png")).unwrap();
    let line = "upscale --model model.safetensors --dtype f32 --image in.png --out a.png --json";
    assert_eq!(folder.roctane(line).json(0)["shape"], json!([1, taken, 4, 6]));
}

#[test]
fn a_webp_that_has_lost_its_end_is_refused() {
    let folder = Folder::new();
    Image::new(vec![0.2; 3 * 6], [1, 3, 2, 3]).unwrap().write(folder.path("in.webp")).unwrap();
    let mut bytes = fs::read(folder.path("in.webp")).unwrap();
    bytes[4] += 20;
    fs::write(folder.path("in.webp"), bytes).unwrap();
    folder.roctane(&format!("upscale {MODEL} --image in.webp --out a.png")).fails_with(&["in.webp", "truncated"]);
}

#[test]
fn a_clip_is_upscaled_frame_by_frame_from_a_pipe_and_keeps_its_rate_and_aspect() {
    let folder = Folder::new();
    let frames = Image::new((0..3 * 3 * 12).map(|at| (at as f32).sin() / 2.0).collect(), [3, 3, 3, 4]).unwrap();
    let options = WriteOptions::new().frame_rate("25".parse().unwrap()).pixel_aspect((32, 27));
    let mut writer = ClipWriter::create(folder.path("in.y4m"), &[1, 3, 3, 3, 4], &options).unwrap();
    writer.write(&frames).and_then(|()| writer.finish()).unwrap();
    let read = |name: &str| ClipReader::open(folder.path(name), None).unwrap().read(0, 0..3).unwrap();
    read("in.y4m").write(folder.path("stills.safetensors")).unwrap();

    let mut piped = folder.roctane(&format!("upscale {MODEL} --image - --out -"));
    let clip = piped.stdin(File::open(folder.path("in.y4m")).unwrap()).output().unwrap().stdout;
    assert!(clip.starts_with(b"YUV4MPEG2 W8 H6 F25:1 Ip A32:27 "));
    fs::write(folder.path("out.y4m"), clip).unwrap();
    let report =
        folder.roctane(&format!("upscale {MODEL} --image stills.safetensors --out a.safetensors --json")).json(0);
    let stills = Image::read(folder.path("a.safetensors")).unwrap();
    assert!(relative_error(read("out.y4m").values(), &clamped(&stills)) < 0.03);

    let timed = folder.roctane(&format!("bench upscale {MODEL} --size 4x3 --runs 1 --json")).json(0);
    assert_eq!(report["flop"], 3.0 * timed["sizes"][0]["flop"].as_f64().unwrap());
}

#[test]
fn an_upscaler_is_tuned() {
    let folder = Folder::new();
    let report = folder.roctane(&format!("tune {MODEL} --size 4 --json")).env("ROCTANE_TUNING", "tuning.json").json(0);
    assert!(report["convolutions"].as_array().unwrap().len() >= 3, "{report}");
}

#[rstest]
#[case("upscale --model @video/small --image @srvgg/input.png --out a.png", &["VAE"])]
#[case("decode --model @srvgg/model.safetensors --latent @comfy.latent --out a.png", &["upscale"])]
#[case("upscale --model @srvgg/model.safetensors --image @cases.json --out a.png", &["not a PNG"])]
#[case("bench upscale", &["needs --model"])]
fn what_cannot_be_upscaled_is_refused_before_the_device(#[case] line: &str, #[case] words: &[&str]) {
    let folder = Folder::new();
    folder.roctane(line).args(["--device", NO_DEVICE]).fails_with(words);
    assert_eq!(folder.names(), [""; 0]);
}
