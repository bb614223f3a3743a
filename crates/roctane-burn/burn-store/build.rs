//! Puts upstream's source, edited, in `OUT_DIR`. To a backend, its uploads would look like those of a batch.

use roctane_candle_graft::Change::ReplaceAll;
use roctane_candle_graft::{BURN_STORE, Edit};

const ROOT: &[&str] = &["src/lib.rs"];

const EDITS: &[Edit] = &[
    Edit { name: "`include!` takes no inner doc comments", files: ROOT, change: ReplaceAll("//!", "//") },
    Edit {
        name: "`include!` takes no inner attributes",
        files: ROOT,
        change: ReplaceAll(r#"#![cfg_attr(not(feature = "std"), no_std)]"#, ""),
    },
    Edit {
        name: "a loaded tensor is persistent, as one from `Param::from_data` is",
        files: &["src/applier.rs"],
        change: ReplaceAll(
            "Tensor::from_data(data, (target_device, dtype))",
            "target_device.memory_persistent_allocations(data, |data| Tensor::from_data(data, (target_device, dtype)))",
        ),
    },
];

fn main() -> std::process::ExitCode {
    roctane_candle_graft::graft(&[(&BURN_STORE, EDITS)])
}
