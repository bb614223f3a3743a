//! Upscalers through the command.

use std::fs::{self, File};

use roctane_vae::{ClipReader, ClipWriter, Image, WriteOptions};
use rstest::rstest;
use serde_json::json;

use crate::support::relative_error;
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
fn a_clip_is_upscaled_frame_by_frame_from_a_pipe_and_keeps_its_rate() {
    let folder = Folder::new();
    let frames = Image::new((0..3 * 3 * 12).map(|at| (at as f32).sin() / 2.0).collect(), [3, 3, 3, 4]).unwrap();
    let options = WriteOptions::new().frame_rate("25".parse().unwrap());
    let mut writer = ClipWriter::create(folder.path("in.y4m"), &[1, 3, 3, 3, 4], &options).unwrap();
    writer.write(&frames).and_then(|()| writer.finish()).unwrap();
    let read = |name: &str| ClipReader::open(folder.path(name), None).unwrap().read(0, 0..3).unwrap();
    read("in.y4m").write(folder.path("stills.safetensors")).unwrap();

    let mut piped = folder.roctane(&format!("upscale {MODEL} --image - --out -"));
    let clip = piped.stdin(File::open(folder.path("in.y4m")).unwrap()).output().unwrap().stdout;
    assert!(clip.starts_with(b"YUV4MPEG2 W8 H6 F25:1 "));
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
