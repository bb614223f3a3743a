//! The commands that examine a machine, run as a user runs them.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

use serde_json::Value;

/// The command with these arguments and, of the caller's variables, only those that find the C++ compiler. Every real
/// GPU is hidden.
fn roctane(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_roctane"));
    command.args(arguments.split(' ')).env_clear();
    command.envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "CXX"));
    command.env("HIP_VISIBLE_DEVICES", "-1").env("CUDA_VISIBLE_DEVICES", "-1");
    command.env("ROCTANE_CACHE_DIR", Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-kernels"));
    command
}

/// Standard output and standard error.
#[track_caller]
fn run(command: &mut Command, status: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let streams = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{streams:#?}");
    streams
}

#[track_caller]
fn json(command: &mut Command, status: i32) -> Value {
    serde_json::from_str(&run(command, status)[0]).unwrap()
}

#[track_caller]
fn finding<'a>(report: &'a Value, section: &str, name: &str) -> &'a Value {
    let found = report[section].as_array().unwrap().iter().find(|finding| finding["name"] == name);
    found.unwrap_or_else(|| panic!("{section} has no {name}: {report:#}"))
}

#[track_caller]
fn assert_says(finding: &Value, status: &str, words: &str) {
    assert!(finding["status"] == status && finding["detail"].as_str().unwrap().contains(words), "{finding}");
}

/// The command with AMD's real libraries, or `None` after saying that the test is skipped.
#[allow(clippy::explicit_write, reason = "the harness hides what `eprintln!` prints")]
fn with_rocm(arguments: &str) -> Option<Command> {
    let Some(prefix) = env::var_os("ROCTANE_TEST_ROCM") else {
        assert!(env::var_os("CI").is_none(), "CI must provide ROCTANE_TEST_ROCM");
        writeln!(io::stderr(), "skipped `roctane {arguments}`: it needs ROCTANE_TEST_ROCM").unwrap();
        return None;
    };
    let mut command = roctane(arguments);
    command.env("ROCM_PATH", prefix);
    Some(command)
}

#[test]
fn the_doctor_passes_a_sound_device_and_gives_each_default_its_reason() {
    let mut command = roctane("doctor --json --device sim:gfx1100,memory=16MiB");
    command.env("ROCTANE_ALLOCATOR", "spill").env("HSA_OVERRIDE_GFX_VERSION_1", "11.0.0").env("HF_TOKEN", "secret");
    let report = json(&mut command, 0);
    assert!(report["ok"] == true && !report.to_string().contains("secret"));
    assert_says(finding(&report, "variables", "HSA_OVERRIDE_GFX_VERSION_1"), "note", "unset it");
    assert_says(finding(&report, "defaults", "allocator"), "ok", "spill: it was asked for");
    assert_says(finding(&report, "defaults", "convolution"), "ok", "auto");
    assert_says(finding(&report, "defaults", "dtype"), "ok", "bf16");
    assert_says(finding(&report, "defaults", "chip"), "ok", "16 MiB, wave32, xnack off");
    assert!(finding(&report, "transfer", "ordinary memory")["upload"].as_f64() > Some(0.0));
    assert_says(finding(&report, "self_test", "matrix unit, f16"), "ok", "wmma");
    for family in ["elementwise", "group norm", "matrix product", "convolution", "attention"] {
        assert_says(finding(&report, "self_test", &format!("{family}, bf16")), "ok", "values are right");
    }
}

#[test]
fn the_doctor_fails_a_device_whose_kernels_cannot_be_compiled() {
    let [report, error] = run(roctane("doctor --device sim:gfx1100,memory=1MiB").env("CXX", "no-such-compiler"), 1);
    assert!(report.lines().any(|line| line.starts_with("  problem") && line.contains("install g++")), "{report}");
    assert!(error.starts_with("error: ") && error.contains("convolution, f16"), "{error}");
}

#[test]
fn with_the_real_hip_and_no_gpu_the_doctor_names_the_libraries_and_says_that_no_device_was_found() {
    let Some(mut command) = with_rocm("doctor --json") else { return };
    let report = json(&mut command, 1);
    assert!(report["ok"] == false && report["self_test"].is_null());
    assert_says(finding(&report, "libraries", "looked in"), "ok", &env::var("ROCTANE_TEST_ROCM").unwrap());
    assert_says(finding(&report, "libraries", "HIP"), "ok", "libamdhip64");
    assert_says(finding(&report, "libraries", "hiprtc"), "ok", "libhiprtc");
    assert!(["MIOpen", "rocBLAS"].iter().all(|name| finding(&report, "libraries", name)["status"] != "problem"));
    assert_says(finding(&report, "devices", "rocm"), "note", "HIP_VISIBLE_DEVICES=-1");
    assert_says(finding(&report, "defaults", "device"), "problem", "no AMD GPU device was found");
}

#[test]
fn kernels_are_chosen_by_name_and_a_name_that_matches_none_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [_, error] = run(roctane("kernels --arch gfx1100 --out out --only vonc").current_dir(&folder), 1);
    assert!(error.contains("`vonc`") && fs::read_dir(&folder).unwrap().count() == 0, "{error}");
    let Some(mut command) = with_rocm("kernels --arch gfx1100 --out . --only norm-") else { return };
    run(command.current_dir(&folder), 0);
    let names: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    assert!(!names.is_empty() && names.iter().all(|name| name.to_string_lossy().contains("norm-")), "{names:?}");
}

#[test]
fn the_transfer_benchmark_gives_a_row_for_each_setting_and_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let bench = |more| roctane(&format!("bench transfer --json --device sim:gfx1100 --file-size 1 --runs 1 {more}"));
    let figures = json(bench("--folder . --threads 1,2 --chunk 256K --pinned 768K").current_dir(&folder), 0);
    let rows = figures["settings"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| row["threads"].as_u64().unwrap()).collect::<Vec<_>>(), [1, 2]);
    assert!(
        rows.iter().all(|row| row["load"].as_f64() > Some(0.0) && row["pinned_bytes"].as_u64().unwrap() <= 768 << 10)
    );
    assert_eq!(figures["file_bytes"], (18 << 20) + 8192);

    let [_, error] = run(bench("--folder absent").current_dir(&folder), 1);
    assert!(error.contains("absent") && error.contains("--folder"), "{error}");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}
