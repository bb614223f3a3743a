//! Bad input is refused in one line, before a device is opened, and leaves nothing behind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use rstest::rstest;

use crate::{Folder, NO_DEVICE, Run, data, support};

const DECODE: &str = "decode --model @sd --latent @comfy.latent --dtype f32 --out out.png";

#[rstest]
#[case("decode --model nowhere --latent @comfy.latent --out out.png", &["cannot read nowhere"])]
#[case("decode --model @sd --latent nowhere.npy --out out.png", &["cannot read nowhere.npy"])]
#[case("decode --model @sd --latent @flux.latent.safetensors --out out.png", &["16 channels", "takes 4", "FLUX.1"])]
#[case("decode --model @sd --latent @comfy.latent --scaled --out out.png", &["without --scaled"])]
#[case("decode --model @sd --latent @comfy.latent --scaling sdxl --out out.png", &["add --scaled"])]
#[case("decode --model @tiny --latent @comfy.latent --out out.png", &["full VAE's", "--scaling"])]
#[case("decode --model https://example.invalid/vae --latent @comfy.latent --out out.png", &["URL", "owner/name"])]
#[case("decode --model @sd-encoder --latent @comfy.latent --out out.png", &["no decoder"])]
#[case("decode --model @sd --latent @comfy.latent --out out.bmp", &["out.bmp", ".png, .jpg"])]
#[case("decode --model @sd --latent @comfy.latent --out missing/out.png", &["the folder missing does not exist"])]
#[case("encode --model @sd --image @encode-sd.image.safetensors --out z.npy", &["no encoder"])]
#[case("encode --model @tiny --image @cases.json --out z.npy", &["cases.json", "not a PNG"])]
#[case("encode --model @tiny --image @encode-sd.image.safetensors --out z.png", &["z.png", ".latent"])]
#[case("decode --model @sd --latent @comfy.latent --out out.png --conv no.toml", &["cannot read no.toml"])]
#[case("encode --model @tiny --image @encode-tiny.image.safetensors --out z.latent", &["ComfyUI", "full VAE"])]
#[case("demo --out demo.png/", &["names a folder"])]
#[case("demo --out missing/demo.png", &["does not exist"])]
#[case("kernels --arch radeon --out objects", &["radeon"])]
fn bad_input_is_refused_before_the_device(#[case] line: &str, #[case] words: &[&str]) {
    let folder = Folder::new();
    folder.roctane(line).args(["--device", NO_DEVICE]).fails_with(words);
    assert_eq!(folder.names(), [""; 0]);
}

#[rstest]
#[case("")]
#[case("decode --model m --latent l")]
#[case("decode --model m --latent l --out o.png --dtype f8")]
#[case("decode --model m --latent l --out o.png --memory-budget lots")]
#[case("decode --model m --latent l --out o.png --scaled --scaling sd9")]
#[case("decode --model m --latent l --out o.png --conv miopen")]
#[case("decode --model m --latent l --out o.png --padding mirror")]
#[case("demo --device gpu")]
#[case("bench decode --size 0")]
#[case("bench decode --runs 0")]
fn bad_usage_exits_with_two(#[case] line: &str) {
    let streams = Folder::new().roctane(line).exits_with(2);
    assert!(streams.out.is_empty() && !streams.err.is_empty());
}

#[test]
fn a_lone_file_takes_its_scale_from_a_flag() {
    let folder = Folder::new();
    let line =
        "decode --model @ldm.safetensors --latent @one-pixel.latent.safetensors --scaled --dtype f32 --out a.png";
    assert!(folder.roctane(line).exits_with(1).err.contains("--scaling"));
    folder.roctane(line).args(["--scaling", "SD15"]).succeeds();
    folder.roctane(&line.replace("ldm.safetensors", "sd").replace("a.png", "b.png")).succeeds();
    assert_eq!(fs::read(folder.path("a.png")).unwrap(), fs::read(folder.path("b.png")).unwrap());
}

/// The edit is to the header, and keeps its length.
#[rstest]
#[case("decoder.conv_out.bias", "decoder.conv_out.bia5", "decoder.conv_out.bias is missing")]
#[case("[3,32,3,3]", "[3,32,9,1]", "decoder.conv_out.weight has the shape [3, 32, 9, 1] instead of [3, 32, 3, 3]")]
fn a_missing_or_misshapen_tensor_is_named(#[case] old: &str, #[case] new: &str, #[case] cause: &str) {
    let folder = Folder::new();
    let mut bytes = fs::read(data("ldm.safetensors")).unwrap();
    let at = bytes.windows(old.len()).position(|window| window == old.as_bytes()).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new.as_bytes());
    fs::write(folder.path("vae.safetensors"), bytes).unwrap();
    let mut command = folder.roctane(&DECODE.replace("@sd", "vae.safetensors"));
    command.args(["--device", NO_DEVICE]).fails_with(&["vae.safetensors", cause]);
    assert_eq!(folder.names(), ["vae.safetensors"]);
}

/// A folder with the two pictures of an earlier [`DECODE`].
fn with_old_output() -> Folder {
    let folder = Folder::new();
    (0..2).for_each(|index| fs::write(folder.path(&format!("out-{index}.png")), "old").unwrap());
    folder
}

#[track_caller]
fn assert_untouched(folder: &Folder) {
    assert_eq!(folder.names(), ["out-0.png", "out-1.png"]);
    assert!(folder.names().iter().all(|name| fs::read(folder.path(name)).unwrap() == b"old"));
}

#[rstest]
#[case::a_small_budget("ROCTANE_MEMORY_BUDGET", "1K", &["1024 bytes", "raise the budget"])]
#[case::a_budget_with_no_unit("ROCTANE_MEMORY_BUDGET", "16", &["under 256 B", "no unit is in bytes"])]
#[case::a_small_device("ROCTANE_DEVICE", "sim:gfx1100,memory=1MiB", &["out of device memory", "out of memory", "the weights take", "needed"])]
#[case::no_compiler("CXX", "no-such-compiler", &["no-such-compiler", "install g++"])]
fn a_failed_run_leaves_the_old_output(#[case] variable: &str, #[case] value: &str, #[case] words: &[&str]) {
    let folder = with_old_output();
    folder.roctane(DECODE).env(variable, value).fails_with(words);
    assert_untouched(&folder);
}

#[test]
fn a_killed_run_leaves_the_old_output() {
    let folder = with_old_output();
    let mut child = folder.roctane(DECODE).env("ROCTANE_LOG", "debug").stderr(Stdio::piped()).spawn().unwrap();
    // The device is the first to log: by then the output has been checked, and the whole decode is still to come.
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(log.next().unwrap().unwrap().contains("gfx1100"));
    child.kill().unwrap();
    assert!(!child.wait().unwrap().success());
    assert_untouched(&folder);
}

#[test]
fn an_input_is_never_overwritten() {
    let folder = Folder::new();
    fs::copy(data("one-pixel.latent.safetensors"), folder.path("z.safetensors")).unwrap();
    folder.roctane("decode --model @sd --latent z.safetensors --out ./z.safetensors").fails_with(&["overwrite"]);
    fs::create_dir(folder.path("vae")).unwrap();
    fs::copy(data("sd/config.json"), folder.path("vae/config.json")).unwrap();
    fs::copy(data("ldm.safetensors"), folder.path("vae/a.safetensors")).unwrap();
    folder.roctane("decode --model vae --latent z.safetensors --out vae/a.safetensors").fails_with(&["the weights"]);
}

#[rstest]
#[case(DECODE)]
#[case("bench decode --model @sd")]
#[case("demo --device rocm:0")]
fn nothing_but_the_plain_demo_falls_back_to_the_simulator(#[case] line: &str) {
    let folder = Folder::new();
    folder.roctane(line).env_remove("ROCTANE_DEVICE").fails_with(&["GPU"]);
    assert_eq!(folder.names(), [""; 0]);
}

#[test]
fn with_hip_and_no_gpu_the_error_says_that_no_device_was_found() {
    let Some(rocm) = support::rocm() else { return };
    let folder = Folder::new();
    let words = ["no AMD GPU device was found", "HIP_VISIBLE_DEVICES"];
    folder.roctane(DECODE).args(["--device", "auto"]).env("ROCM_PATH", rocm).fails_with(&words);
}

#[test]
fn with_no_rocm_the_error_says_where_it_looked_and_what_to_install() {
    let folder = Folder::new();
    if folder.roctane("doctor --device rocm:0").exits_with(1).out.contains("libamdhip64") {
        return support::skip("a machine with no ROCm");
    }
    let words = ["the HIP library was not found", "install ROCm", "/opt/rocm", "ROCM_PATH"];
    folder.roctane(DECODE).args(["--device", "rocm:0"]).fails_with(&words);
    folder.roctane("kernels --arch gfx1100 --out objects").fails_with(&["hiprtc", "ROCM_PATH"]);
    assert_eq!(folder.names(), [""; 0]);
}
