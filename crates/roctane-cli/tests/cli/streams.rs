//! Standard output and error, when they are not a terminal.

use std::io;

use rstest::rstest;

use crate::{Folder, Run};

const DECODE: &str = "decode --model @sd --latent @one-pixel.latent.safetensors --dtype f32 --out out.png";

#[rstest]
fn completions_know_the_flags(#[values("bash", "zsh", "fish")] shell: &str) {
    assert!(Folder::new().roctane(&format!("completions {shell}")).succeeds().out.contains("memory-budget"));
}

#[test]
fn a_log_gets_one_line_and_no_progress_bar() {
    let streams = Folder::new().roctane(DECODE).succeeds();
    assert!(streams.out.is_empty() && streams.err.starts_with("wrote out.png (4x4)"), "{}", streams.err);
    assert!(streams.err.lines().count() == 1 && !streams.err.contains(['\r', '\x1b']));
}

#[rstest]
#[case("completions bash", 0)]
#[case("--help", 0)]
#[case(DECODE, 0)]
#[case(&format!("{DECODE} --json"), 0)]
#[case("decode --model nowhere --latent nowhere --out out.png", 1)]
fn a_closed_pipe_does_not_change_the_status(#[case] line: &str, #[case] status: i32) {
    let closed = || io::pipe().unwrap().1;
    Folder::new().roctane(line).stdout(closed()).stderr(closed()).exits_with(status);
}
