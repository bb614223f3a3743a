//! Several inputs in one run, and the forms that pixels are written in.

use std::fs::{self, File};
use std::io::BufReader;

use roctane_vae::{ClipReader, Image, Latent, LatentRange};
use rstest::rstest;
use safetensors::SafeTensors;
use serde_json::Value;

use crate::support::{ffmpeg, relative_error};
use crate::{Folder, NO_DEVICE, Run, data};

const DECODE: &str = "decode --model @sd --dtype f32";

/// Each has the batch that is given with its name, and values of its own.
fn with_latents(latents: &[(&str, usize)]) -> Folder {
    let folder = Folder::new();
    fs::create_dir(folder.path("in")).unwrap();
    for (seed, &(name, batch)) in latents.iter().enumerate() {
        let values = (0..batch * 16).map(|at| ((at + 50 * seed) as f32).sin()).collect();
        Latent::new(values, [batch, 4, 2, 2], LatentRange::Vae).unwrap().write(folder.path("in").join(name)).unwrap();
    }
    folder
}

#[test]
fn a_folder_is_decoded_on_one_device_and_each_bad_file_is_named() {
    let folder = with_latents(&[("a.latent", 1), ("c.v2.NPY", 2), (".hidden.npy", 1)]);
    fs::write(folder.path("in/b.npy"), "broken").unwrap();
    fs::write(folder.path("in/notes.txt"), "").unwrap();
    fs::copy(data("flux.latent.safetensors"), folder.path("in/b2.safetensors")).unwrap();
    let streams =
        folder.roctane(&format!("{DECODE} --latent in --out out --json")).env("ROCTANE_LOG", "debug").exits_with(1);
    let errors: Vec<_> = streams.err.lines().filter(|line| line.starts_with("error: ")).collect();
    assert!(errors[0].contains("b.npy: this is no latent") && errors[1].contains("b2.safetensors: the latent has 16"));
    assert_eq!(errors[2..], ["error: 2 of 4 inputs failed, and 2 were written"]);
    let reports: Vec<Value> = streams.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(reports.iter().map(|report| &report["input"]).collect::<Vec<_>>(), ["in/a.latent", "in/c.v2.NPY"]);
    assert_eq!(folder.names_in("out"), ["a.png", "c.v2-0.png", "c.v2-1.png"]);

    let alone =
        folder.roctane(&format!("{DECODE} --latent in/c.v2.NPY --out c.png")).env("ROCTANE_LOG", "debug").succeeds();
    assert_eq!(fs::read(folder.path("c-1.png")).unwrap(), fs::read(folder.path("out/c.v2-1.png")).unwrap());
    // The device logs first, as it opens.
    assert_eq!(streams.err.matches(alone.err.lines().next().unwrap()).count(), 1, "{}", streams.err);
}

#[test]
fn no_result_of_a_run_replaces_another_or_an_input() {
    let folder = with_latents(&[("a-0.npy", 1), ("a.npy", 2), ("b.safetensors", 1), ("b.npy", 1)]);
    let said = folder.roctane(&format!("{DECODE} --latent in/a-0.npy in/a.npy --out out/")).exits_with(1).err;
    assert!(said.contains("error: in/a.npy: --out would overwrite out/a-0.png") && said.contains("1 of 2"), "{said}");
    assert_eq!(folder.names_in("out"), ["a-0.png"]);
    let line =
        format!("{DECODE} --latent in/b.npy in/b.safetensors --out in --format safetensors --device {NO_DEVICE}");
    assert_eq!(folder.roctane(&line).exits_with(1).err.matches("overwrite the input in/b.safetensors").count(), 2);
}

#[rstest]
#[case("--latent in/a.npy in/b.npy --out a.png", &["need a folder"])]
#[case("--latent in --out a.png", &["need a folder"])]
#[case("--latent . --out out", &["holds no file", ".latent"])]
#[case("--latent in --out no/such/", &["cannot create the folder"])]
#[case("--latent in --out out", &["rocm"])]
#[case("--latent in/a.npy --out a.png --format jpg", &["--format is for a folder"])]
#[case("--latent in/a.npy --out - --json", &["standard output"])]
#[case("--latent in/a.npy --out a.png --memory-budget 16", &["16 bytes", "16G"])]
fn what_would_fail_for_every_input_is_said_once_and_leaves_nothing(#[case] flags: &str, #[case] words: &[&str]) {
    let folder = with_latents(&[("a.npy", 1), ("b.npy", 1)]);
    folder.roctane(&format!("{DECODE} {flags} --device {NO_DEVICE}")).fails_with(words);
    assert_eq!(folder.names(), ["in"]);
}

#[test]
fn several_pictures_are_encoded() {
    let folder = Folder::new();
    let line = "encode --model @tiny --dtype f32 --image @encode-tiny.image.safetensors gone.png --out . --format NPY";
    assert!(folder.roctane(line).exits_with(1).err.contains("error: cannot read gone.png"));
    let [found, expected] = [folder.path("encode-tiny.image.NPY"), data("encode-tiny.expected.safetensors")]
        .map(|path| Latent::read(path, LatentRange::Vae).unwrap());
    assert!(relative_error(found.values(), expected.values()) <= 1e-4);
}

#[test]
fn a_webp_is_lossless_and_a_jpeg_has_its_quality() {
    let folder = with_latents(&[("a.npy", 1)]);
    let [png, webp, best, worst] = ["a.png", "a.webp", "a.jpeg --quality 100", "b.JPG --quality 5"].map(|out| {
        folder.roctane(&format!("{DECODE} --latent in/a.npy --out {out}")).succeeds();
        Image::read(folder.path(out.split(' ').next().unwrap())).unwrap()
    });
    assert_eq!(png, webp);
    let [best, worst] = [best, worst].map(|jpeg| relative_error(jpeg.values(), png.values()));
    assert!(best < 0.03 && worst > 0.1, "{best} and {worst}");
    assert!(fs::read(folder.path("a.webp")).unwrap()[8..].starts_with(b"WEBP"));
}

#[test]
fn comfys_prompt_and_workflow_reach_the_png() {
    let (folder, workflow) = (with_latents(&[("a.latent", 1)]), r#"{"title": "猫"}"#);
    let bytes = fs::read(folder.path("in/a.latent")).unwrap();
    let text = [("prompt", r#"{"3": {}}"#), ("workflow", workflow), ("format", "pt")];
    let text = Some(text.map(|(key, text)| (key.into(), text.into())).into());
    safetensors::serialize_to_file(SafeTensors::deserialize(&bytes).unwrap().tensors(), text, &folder.path("z"))
        .unwrap();
    let [with, without] = ["", "--no-workflow"].map(|flag| {
        folder.roctane(&format!("{DECODE} --latent z --out a.png {flag}")).succeeds();
        let png = png::Decoder::new(BufReader::new(File::open(folder.path("a.png")).unwrap())).read_info().unwrap();
        let plain =
            png.info().uncompressed_latin1_text.iter().map(|chunk| format!("tEXt {} {}", chunk.keyword, chunk.text));
        let wide =
            png.info().utf8_text.iter().map(|chunk| format!("iTXt {} {}", chunk.keyword, chunk.get_text().unwrap()));
        plain.chain(wide).collect::<Vec<_>>()
    });
    assert_eq!(with, [r#"tEXt prompt {"3": {}}"#, &format!("iTXt workflow {workflow}")]);
    assert_eq!(without, [""; 0]);
}

#[test]
fn a_batch_of_stills_is_piped_to_ffmpeg_as_a_clip() {
    let folder = with_latents(&[("a.npy", 3)]);
    folder.roctane(&format!("{DECODE} --latent in/a.npy --out in/a.png")).succeeds();
    let clip = folder.roctane(&format!("{DECODE} --latent in/a.npy --out - --fps 12.5")).output().unwrap().stdout;
    assert!(clip.starts_with(b"YUV4MPEG2 W8 H8 F25:2 "));
    let Some(_) = ffmpeg(folder.0.path(), "-i - f%d.png", &clip) else { return };
    let [found, expected] = ["f%d.png", "in/a-%d.png"].map(|name| {
        let mut reader = ClipReader::open(folder.path(name), None).unwrap();
        reader.read(0, 0..reader.shape()[2]).unwrap()
    });
    assert_eq!(found.shape(), [3, 3, 8, 8]);
    assert!(found.values().iter().zip(expected.values()).all(|(a, b)| (a - b).abs() <= 2.01 / 127.5));
    let mut unread = folder.roctane(&format!("{DECODE} --latent in/a.npy --out -"));
    let closed = std::io::pipe().unwrap().1;
    unread.stdout(closed).fails_with(&["cannot write standard output"]);
}
