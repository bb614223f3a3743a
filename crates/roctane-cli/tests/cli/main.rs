//! The `roctane` command, run as a user runs it.

mod batches;
mod bench;
mod cases;
mod clips;
mod convolutions;
mod family;
mod hub;
mod inspect;
#[cfg(target_os = "linux")]
mod limits;
mod machine;
mod promises;
mod refusals;
mod streams;
#[path = "../../../../tests/suite/support/mod.rs"]
mod support;
mod upscaling;

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;
use support::data;
use tempfile::TempDir;

/// A device that no machine has: a command that gets as far as opening it fails with another message.
const NO_DEVICE: &str = "rocm:99";

/// An empty working folder for the command.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn names(&self) -> Vec<String> {
        self.names_in(".")
    }

    fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The command with the arguments in `line`, where `@name` is a file of the test data. It runs on the simulator and
    /// offline, with every real GPU hidden. Of the caller's variables, it has only those that find the C++ compiler.
    fn roctane(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_roctane"));
        command
            .args(line.split_whitespace().map(|word| word.strip_prefix('@').map_or_else(|| word.into(), data)))
            .current_dir(&self.0)
            .stdin(Stdio::null())
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "CXX"))
            .envs([("HIP_VISIBLE_DEVICES", "-1"), ("CUDA_VISIBLE_DEVICES", "-1")])
            .env("ROCTANE_DEVICE", "sim:gfx1100")
            .env("ROCTANE_CACHE_DIR", support::root().join("target/test-kernels"))
            .env("HF_HOME", self.path("hub home"))
            .env("HF_HUB_OFFLINE", "1");
        command
    }
}

struct Streams {
    out: String,
    err: String,
}

trait Run {
    fn exits_with(&mut self, status: i32) -> Streams;

    #[track_caller]
    fn succeeds(&mut self) -> Streams {
        self.exits_with(0)
    }

    #[track_caller]
    fn json(&mut self, status: i32) -> Value {
        serde_json::from_str(&self.exits_with(status).out).unwrap()
    }

    /// Exit status 1, no result, and one line that has every one of `words`.
    #[track_caller]
    fn fails_with(&mut self, words: &[&str]) {
        let Streams { out, err } = self.exits_with(1);
        assert!(out.is_empty() && err.starts_with("error: ") && err.lines().count() == 1, "{out}{err}");
        assert!(words.iter().all(|word| err.contains(word)), "{words:?} in {err}");
    }
}

impl Run for Command {
    #[track_caller]
    fn exits_with(&mut self, status: i32) -> Streams {
        let output = self.output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{out}{err}");
        Streams { out, err }
    }
}
