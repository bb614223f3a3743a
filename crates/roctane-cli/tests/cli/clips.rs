//! Video VAEs through the command.

use std::fs::{self, File};
use std::path::PathBuf;

use roctane::WeightFile;
use roctane_vae::{ClipReader, LatentRange, VideoLatent};
use rstest::rstest;
use serde_json::{Value, json};

use crate::support::{ffmpeg, relative_error};
use crate::{Folder, NO_DEVICE, Run, data};

const MODEL: &str = "--model @video/small --dtype f32";
const LATENT: &str = "--latent @video/small.latent.safetensors";

fn small(name: &str) -> PathBuf {
    data(&format!("video/small.{name}.safetensors"))
}

fn frames(path: PathBuf) -> ([usize; 5], Vec<f32>) {
    let mut reader = ClipReader::open(path, None).unwrap();
    (reader.shape(), reader.read(0, 0..reader.shape()[2]).unwrap().values().to_vec())
}

fn latent(path: PathBuf) -> ([usize; 5], Vec<f32>) {
    VideoLatent::read(path, LatentRange::Vae).map(|latent| (latent.shape(), latent.values().to_vec())).unwrap()
}

#[track_caller]
fn assert_close(found: ([usize; 5], Vec<f32>), expected: ([usize; 5], Vec<f32>), tolerance: f64) {
    assert_eq!(found.0, expected.0);
    let error = relative_error(&found.1, &expected.1);
    assert!(error <= tolerance, "{error}");
}

#[test]
fn a_clip_is_decoded_from_either_range() {
    let (folder, (shape, values)) = (Folder::new(), latent(small("latent")));
    let config: Value = serde_json::from_slice(&fs::read(data("video/small/config.json")).unwrap()).unwrap();
    let of = |key: &str, at: usize| config[key][at / 4].as_f64().unwrap() as f32;
    let scaled = values.iter().enumerate().map(|(at, value)| (value - of("latents_mean", at)) / of("latents_std", at));
    VideoLatent::new(scaled.collect(), shape, LatentRange::Sampler).unwrap().write(folder.path("z.npy")).unwrap();
    VideoLatent::new(values, shape, LatentRange::Vae).unwrap().write(folder.path("z.latent")).unwrap();
    for input in ["z.latent", "z.npy --scaled"] {
        let report = folder.roctane(&format!("decode {MODEL} --latent {input} --out a.safetensors --json")).json(0);
        assert_eq!(report["shape"], json!([1, 3, 5, 8, 16]));
        assert_close(frames(folder.path("a.safetensors")), frames(small("image")), 1e-4);
    }
}

/// The tolerances are for 8 bits a colour.
#[test]
fn a_clip_goes_out_and_comes_back_as_pictures_and_through_ffmpeg() {
    let folder = Folder::new();
    let encode = |image: &str| folder.roctane(&format!("encode {MODEL} --image {image} --out z.latent"));
    encode("@video/small.image.safetensors").succeeds();
    assert_close(latent(folder.path("z.latent")), latent(small("encoded")), 1e-4);
    assert_eq!(WeightFile::open(folder.path("z.latent")).unwrap().info("latent_tensor").unwrap().shape().len(), 5);

    let said = folder.roctane(&format!("decode {MODEL} {LATENT} --out frames/")).succeeds().err;
    assert!(said.contains("small.latent-00004.png (16x8, 5 frames)"), "{said}");
    assert_close(frames(folder.path("frames")), frames(small("image")), 0.03);
    encode("frames").succeeds();
    assert_close(latent(folder.path("z.latent")), latent(small("encoded")), 0.03);

    let piped = folder.roctane(&format!("decode {MODEL} {LATENT} --out -")).output().unwrap().stdout;
    assert!(piped.starts_with(b"YUV4MPEG2 W16 H8 F16:1 "));
    let Some(_) = ffmpeg(folder.0.path(), "-i - -c:v ffv1 a.mkv", &piped) else { return };
    let back = ffmpeg(folder.0.path(), "-i a.mkv -vf pad=20:8:2:0 -f yuv4mpegpipe -", &[]).unwrap();
    fs::write(folder.path("back"), back).unwrap();
    let said = encode("-").stdin(File::open(folder.path("back")).unwrap()).succeeds().err;
    assert!(said.contains("cropped 20x8 to its middle 16x8"), "{said}");
    assert_close(latent(folder.path("z.latent")), latent(small("encoded")), 0.05);
}

#[test]
fn a_still_is_one_picture_and_a_latent_with_no_frames_is_doubted() {
    let (folder, (_, values)) = (Folder::new(), latent(small("latent")));
    let first: Vec<_> = values.chunks(4).flat_map(|channel| &channel[..2]).copied().collect();
    let still = roctane_vae::Latent::new(first, [1, 16, 1, 2], LatentRange::Vae).unwrap();
    ["z.npy", "z.latent"].iter().for_each(|name| still.write(folder.path(name)).unwrap());
    let decode = |name: &str| folder.roctane(&format!("decode {MODEL} --latent {name} --out a.png"));
    decode("z.latent").fails_with(&["four axes", "FLUX"]);
    assert!(decode("z.npy").succeeds().err.contains("z.npy has no axis of frames"));
    assert_close(frames(folder.path("a.png")), ([1, 3, 1, 8, 16], frames(small("image")).1[..384].to_vec()), 0.03);
}

#[rstest]
#[case("encode --model @video/small --image four.y4m --out z.npy", &["4 frames", "4n + 1"])]
#[case("encode --model @video/small --image - --out z.npy", &["standard input", "empty"])]
#[case("encode --model @video/small --image f%d.png --out z.npy", &["no such frames"])]
#[case("encode --model @tiny --image four.y4m --out z.npy", &["needs a video VAE"])]
#[case("decode --model @video/small --latent @comfy.latent --out a.y4m", &["4 channels", "takes 16"])]
#[case("decode --model @flux --latent @video/small.latent.safetensors --out a.y4m", &["2 frames", "video VAE"])]
#[case("decode --model @video/small --latent @video/small.latent.safetensors --out a.mp4", &["ffmpeg -i -"])]
#[case("bench decode --model @video/small --size 16 --frames 8", &["8 frames", "4n + 1"])]
#[case("tune --model @sd --size 16 --frames 5", &["needs a video VAE"])]
fn a_clip_that_does_not_suit_is_refused_before_the_device(#[case] line: &str, #[case] words: &[&str]) {
    let folder = Folder::new();
    fs::write(folder.path("four.y4m"), format!("YUV4MPEG2 W8 H8 Cmono\n{}", format!("FRAME\n{:64}", "").repeat(4)))
        .unwrap();
    folder.roctane(line).args(["--device", NO_DEVICE]).fails_with(words);
    assert_eq!(folder.names(), ["four.y4m"]);
}

#[test]
fn inspect_bench_and_a_decode_agree_on_a_clips_work() {
    let folder = Folder::new();
    let facts = folder.roctane("inspect @video/small --dtype f32 --size 16x8 --frames 5 --json").json(0);
    assert_eq!([&facts["temporal_factor"], &facts["spatial_factor"]], [4, 8]);
    assert_eq!([&facts["decoder"], &facts["encoder"], &facts["sampler_latents"]], [true; 3]);
    let (decode, least) = (format!("decode {MODEL} {LATENT} --out a.y4m --json"), &facts["least_budget_bytes"]);
    folder.roctane(&format!("{decode} --memory-budget 8192")).fails_with(&[&format!("{least} bytes"), "no unit"]);
    assert_eq!(folder.names(), [""; 0]);
    assert_eq!(folder.roctane(&decode).json(0)["flop"], facts["flop"]);

    let bench =
        |flags: &str| folder.roctane(&format!("bench {flags} {MODEL} --size 16x8 --frames 5 --runs 1 --json")).json(0);
    let (decoded, encoded) = (bench("decode"), bench("encode --only host"));
    let (decoded, encoded) = (&decoded["sizes"][0], &encoded["sizes"][0]);
    assert_eq!(decoded["flop"], facts["flop"]);
    assert!(decoded["on_device_seconds"].is_f64() && decoded["host_peak_bytes"].is_u64(), "{decoded}");
    assert!(encoded["on_device_seconds"].is_null() && encoded["host_to_host_seconds"].is_f64(), "{encoded}");
}

#[test]
fn a_video_vae_is_tuned() {
    let folder = Folder::new();
    let mut tune = folder.roctane(&format!("tune {MODEL} --size 8 --frames 5 --json"));
    let report = tune.env("ROCTANE_TUNING", "tuning.json").json(0);
    assert!(report["convolutions"].as_array().unwrap().len() > 5, "{report}");
    assert!(fs::read_to_string(folder.path("tuning.json")).unwrap().contains("builtin"));
}

#[cfg(target_os = "linux")]
#[rstest]
fn an_interrupted_clip_leaves_no_file(#[values("a.png", "a.y4m", "a.safetensors")] name: &str) {
    let folder = Folder::new();
    let long = VideoLatent::new(vec![0.5; 16 * 500], [1, 16, 500, 1, 1], LatentRange::Vae).unwrap();
    long.write(folder.path("z.npy")).unwrap();
    let has_frames = |name: &String| name != "z.npy" && folder.path(name).metadata().is_ok_and(|file| file.len() > 0);
    let mut command = folder.roctane(&format!("decode {MODEL} --latent z.npy --out {name}"));
    crate::limits::interrupt(&mut command, libc::SIGINT, || folder.names().iter().any(has_frames));
    assert_eq!(folder.names(), ["z.npy"]);
}
