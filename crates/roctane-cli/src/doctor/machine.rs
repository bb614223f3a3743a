//! The libraries, the devices, and what was chosen among them.

use roctane::{ByteSize, Chip, Device, Vendor};
use roctane_hip_sys::{Hip, Hiprtc, Library, LoadError, hipSuccess};
use serde_json::json;

use super::{Finding, Status};

pub fn libraries() -> Vec<Finding> {
    let hip = Hip::load(None);
    let hiprtc = hip.as_ref().map_or_else(|_| Hiprtc::load(None), Hiprtc::beside);
    let places = Library::places(None);
    vec![
        Finding { figures: json!({ "places": places }), ..Status::Ok.of("looked in", places.join(", ")) },
        library("HIP", hip.as_ref().map(|hip| (hip.path(), version(hip)))),
        library("hiprtc", hiprtc.as_ref().map(|hiprtc| (hiprtc.path(), None))),
    ]
}

fn library(name: &str, found: Result<(Option<&std::path::Path>, Option<String>), &LoadError>) -> Finding {
    match found {
        Ok((path, version)) => {
            let path = path.map(|path| path.display().to_string()).unwrap_or_default();
            let detail = version.iter().fold(path.clone(), |path, version| format!("{path}, version {version}"));
            Finding { figures: json!({ "path": path, "version": version }), ..Status::Ok.of(name, detail) }
        }
        Err(LoadError::NotFound { .. }) => {
            Status::Note.of(name, "not found; install ROCm 6 or later, or set ROCM_PATH")
        }
        Err(error) => Status::Note.of(name, error),
    }
}

/// Some releases answer only if they have a device.
fn version(hip: &Hip) -> Option<String> {
    let mut number = 0;
    // SAFETY: `number` is a valid place for the answer.
    let answered = unsafe { hip.hipRuntimeGetVersion(&mut number) } == hipSuccess;
    answered.then(|| format!("{}.{}", number / 10_000_000, number / 100_000 % 100))
}

pub fn devices(vendor: Vendor, list: &roctane::Result<Vec<Chip>>) -> Vec<Finding> {
    let prefix = if vendor == Vendor::Amd { "rocm" } else { "cuda" };
    match list {
        Ok(chips) => {
            chips.iter().enumerate().map(|(index, chip)| describe(&format!("{prefix}:{index}"), chip)).collect()
        }
        Err(error) => vec![Status::Note.of(prefix, error)],
    }
}

fn describe(name: &str, chip: &Chip) -> Finding {
    let kind = if chip.is_integrated() { "integrated" } else { "discrete" };
    let xnack = if chip.has_xnack() { "on" } else { "off" };
    let (memory, wave) = (ByteSize(chip.memory_bytes()), chip.wave_size());
    let figures = json!({
        "chip": chip.name(),
        "arch": chip.arch(),
        "memory_bytes": chip.memory_bytes(),
        "integrated": chip.is_integrated(),
        "wave_size": wave,
        "xnack": chip.has_xnack(),
    });
    Finding { figures, ..Status::Ok.of(name, format_args!("{chip}: {kind}, {memory}, wave{wave}, xnack {xnack}")) }
}

pub fn defaults(device: &Device) -> impl Iterator<Item = Finding> {
    let decisions = device.decisions().into_iter().map(|decision| Finding {
        figures: json!({ "choice": decision.choice, "reason": decision.reason }),
        ..Status::Ok.of(decision.subject, format_args!("{}: {}", decision.choice, decision.reason))
    });
    let available = match device.available() {
        Ok(room) => Status::Ok.of("available", format_args!("{}, by the {}", ByteSize(room.bytes), room.limit)),
        Err(error) => Status::Problem.of("available", error),
    };
    // It runs a kernel, so it comes last. The self-test reports why it failed, if it does.
    let dtype = std::iter::once_with(|| device.fastest_dtype().ok()).flatten();
    let dtype = dtype.map(|dtype| Status::Ok.of("dtype", format_args!("{dtype}: the chip multiplies none faster")));
    decisions.chain([describe("chip", device.chip()), available]).chain(dtype)
}
