//! What the suite's modules share.
//!
//! `ROCTANE_TEST_DEVICE` names the device of every test that needs no particular one. It is `sim:gfx1100` unless set,
//! so the same binary tests a real GPU with `ROCTANE_TEST_DEVICE=rocm:0`.

#![allow(dead_code, unused_imports, reason = "the command's tests share this module, and use a part of it")]

mod values;
mod weights;

use std::io::Write;
use std::path::PathBuf;

use roctane::{Device, DeviceOptions, Selector};
use roctane_sim::Machine;
pub use values::{Seeded, property_config, relative_error};
pub use weights::{f32_bytes, unpadded_file, unpadded_file_from};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The root of the repository that the tests run in, which need not be the one that they were built in.
pub fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    let root = here.ancestors().find(|folder| folder.join("tests/suite/main.rs").is_file());
    root.expect("the suite runs inside the repository").to_owned()
}

/// A file or folder of `tests/data`.
pub fn data(name: &str) -> PathBuf {
    root().join("tests/data").join(name)
}

/// The device under test.
pub fn selector() -> Selector {
    let name = std::env::var("ROCTANE_TEST_DEVICE").ok().filter(|name| !name.is_empty());
    name.as_deref().unwrap_or("sim:gfx1100").parse().unwrap()
}

pub fn is_simulated() -> bool {
    matches!(selector(), Selector::Sim { .. })
}

/// Options for the device under test. All tests share one kernel cache, so each program is compiled once.
pub fn options() -> DeviceOptions {
    DeviceOptions::new().device(selector()).cache_dir(root().join("target/test-kernels"))
}

/// Opens the device under test.
pub fn device() -> Device {
    Device::open(options()).unwrap()
}

/// Opens a simulated device, such as `gfx942` or `gfx1100,memory=16MiB`, whatever the device under test.
pub fn sim(spec: &str) -> Device {
    Device::open(options().device(format!("sim:{spec}").parse().unwrap())).unwrap()
}

/// A simulated machine with these devices, for tests that count its calls or make them fail.
pub fn machine(specs: &[&str]) -> Machine {
    Machine::new(specs.iter().map(|spec| spec.parse().unwrap()))
}

/// Options for the device with this index on a simulated machine.
pub fn options_on(machine: &Machine, index: usize) -> DeviceOptions {
    options().machine(machine).device(Selector::Rocm(index))
}

/// Opens the first device of a simulated machine.
pub fn device_on(machine: &Machine) -> Device {
    Device::open(options_on(machine, 0)).unwrap()
}

/// Asserts that HIP was used by its rules and that everything was given back. Every device must have been dropped.
#[track_caller]
pub fn assert_clean(machine: &Machine) {
    let counts = machine.counts();
    assert_eq!(counts.misuses, [""; 0], "HIP was misused");
    assert_eq!(counts.leaks(), [""; 0], "resources leaked");
    assert_eq!(counts.pending_errors, [0; 0], "an error was left for another library to find");
}

/// Says that the running test lacks something and is skipped. In CI that is a failure.
#[track_caller]
#[allow(clippy::explicit_write)]
pub fn skip(lacking: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI must provide {lacking}");
    // Written past the harness, which hides what a passing test prints.
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    writeln!(std::io::stderr(), "skipped {test}: it needs {lacking}").unwrap();
}

/// The folder that `variable` names, or `None` after [`skip`].
#[track_caller]
pub fn folder_or_skip(variable: &str) -> Option<PathBuf> {
    let folder = std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    if folder.is_none() {
        skip(variable);
    }
    folder
}

/// A ROCm install with the real HIP and hiprtc, or `None` after [`skip`].
#[track_caller]
pub fn rocm() -> Option<PathBuf> {
    folder_or_skip("ROCTANE_TEST_ROCM")
}

/// What the real ffmpeg prints, run in `folder` with the arguments in `line` and with `input`. `None` after [`skip`].
#[track_caller]
pub fn ffmpeg(folder: &std::path::Path, line: &str, input: &[u8]) -> Option<Vec<u8>> {
    let stdin = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&stdin, input).unwrap();
    let mut command = std::process::Command::new("ffmpeg");
    command.args(["-v", "error"]).args(line.split_whitespace()).current_dir(folder).stdin(stdin.reopen().unwrap());
    let Ok(output) = command.output() else {
        skip("ffmpeg");
        return None;
    };
    assert!(output.status.success(), "ffmpeg {line}: {}", String::from_utf8_lossy(&output.stderr));
    Some(output.stdout)
}
