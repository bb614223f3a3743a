//! The environment variables that change what Roctane or ROCm does. No other is ever shown, since the report is
//! meant to be posted in public.

use std::ffi::OsString;

use serde_json::json;

use super::{Finding, Status};

const HIDES: &str = "hides the GPUs that it does not list";
const LOCATES: &str = "is searched for ROCm's libraries";

/// Each name, whether it commonly causes trouble, and its effect. A name that ends in `*` is a prefix.
const KNOWN: &[(&str, bool, &str)] = &[
    ("ROCTANE_DEVICE", false, "chooses the device"),
    ("ROCTANE_ALLOCATOR", false, "chooses the allocator"),
    ("ROCTANE_MEMORY_BUDGET", false, "bounds the working memory"),
    ("ROCTANE_MEMORY_LIMIT", false, "bounds all device memory, weights included"),
    ("ROCTANE_PINNED_WEIGHTS", false, "bounds the host memory that `offload` pins"),
    ("ROCTANE_ONE_STREAM", false, "at 1, makes copies take turns with kernels, so that an idle Radeon rests"),
    ("ROCTANE_CONV", false, "chooses the convolution algorithm"),
    ("ROCTANE_MATMUL", false, "chooses what runs matrix products"),
    ("ROCTANE_FP8_ACTIVATIONS", false, "at 1, rounds the rows of products with fp8 weights to fp8 too"),
    ("ROCTANE_GROUP_TIMEOUT", false, "sets how long a GPU of a group waits for the others"),
    ("NCCL_COMM_BLOCKING", true, "keeps a group of GPUs from timing out"),
    ("ROCTANE_FUSION", false, "turns the fusion of Candle's and Burn's ops on or off"),
    ("ROCTANE_TUNING", false, "holds the results of tuning"),
    ("ROCTANE_CACHE_DIR", false, "holds the compiled kernels"),
    ("ROCTANE_LOG", false, "sets how much is logged"),
    ("ROCM_PATH", false, LOCATES),
    ("HIP_PATH", false, LOCATES),
    ("LD_LIBRARY_PATH", false, LOCATES),
    ("VIRTUAL_ENV", false, LOCATES),
    ("CONDA_PREFIX", false, LOCATES),
    ("ROCR_VISIBLE_DEVICES", true, HIDES),
    ("HIP_VISIBLE_DEVICES", true, HIDES),
    ("GPU_DEVICE_ORDINAL", true, HIDES),
    ("CUDA_VISIBLE_DEVICES", true, "hides the GPUs that it does not list, AMD's too unless HIP_VISIBLE_DEVICES is set"),
    (
        "HSA_OVERRIDE_GFX_VERSION*",
        true,
        "makes a GPU pose as another chip, whose code it may run wrongly; Roctane compiles for any chip, so unset it",
    ),
    ("HSA_XNACK", false, "at 1, lets managed memory migrate on Vega and CDNA"),
    ("HSA_ENABLE_SDMA", true, "at 0, makes copies take turns with kernels"),
    ("HIP_LAUNCH_BLOCKING", true, "waits for every kernel, which is slow"),
    ("AMD_SERIALIZE_*", true, "waits around every kernel or copy, which is slow"),
    ("AMD_LOG_LEVEL", false, "makes HIP log its calls"),
    ("GPU_MAX_HW_QUEUES", false, "bounds the hardware queues; below 3, copies may not overlap with kernels"),
    ("MIOPEN_*", false, "steers MIOpen, which only the vendor convolution uses"),
    ("ROCBLAS_*", false, "steers rocBLAS"),
];

pub fn findings(variables: impl Iterator<Item = (OsString, OsString)>) -> Vec<Finding> {
    let mut findings: Vec<_> =
        variables.filter_map(|(name, value)| explain(name.to_str()?, &value.to_string_lossy())).collect();
    findings.sort_by(|a, b| a.name.cmp(&b.name));
    findings
}

fn explain(name: &str, value: &str) -> Option<Finding> {
    let matches = |known: &str| known.strip_suffix('*').map_or(known == name, |prefix| name.starts_with(prefix));
    let &(_, troublesome, effect) = KNOWN.iter().find(|(known, ..)| matches(known))?;
    let status = if troublesome { Status::Note } else { Status::Ok };
    Some(Finding { figures: json!({ "value": value }), ..status.of(name, format_args!("`{value}` {effect}")) })
}
