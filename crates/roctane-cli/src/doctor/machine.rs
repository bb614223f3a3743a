//! The libraries, the devices, and what was chosen among them.

use std::fs;
use std::path::Path;

use roctane::{ByteSize, Chip, Device, Vendor};
use roctane_hip_sys::{Hip, Hiprtc, Library, LoadError, hipSuccess};
use roctane_miopen_sys::{Miopen, Rccl, Rocblas, TensileFiles};
use serde_json::json;

use super::{Finding, Status};

const REQUIRED: &str = "not found; install ROCm 6 or later, or set ROCM_PATH";
const FOR_GROUPS: &str = "not found beside HIP; only groups of several GPUs use it";
const OPTIONAL: &str = "not found beside HIP; only the vendor and im2col convolutions use it";

/// `chips` are the AMD GPUs.
pub fn libraries(hip: &Result<Hip, LoadError>, chips: &[Chip]) -> Vec<Finding> {
    let hiprtc = hip.as_ref().map_or_else(|_| Hiprtc::load(None), Hiprtc::beside);
    let places = Library::places(None);
    let mut findings = vec![
        Finding { figures: json!({ "places": places }), ..Status::Ok.of("looked in", places.join(", ")) },
        library("HIP", REQUIRED, hip.as_ref().map(|hip| (hip.path(), version(hip)))),
        library("hiprtc", REQUIRED, hiprtc.as_ref().map(|hiprtc| (hiprtc.path(), None))),
    ];
    if let Ok(hip) = hip {
        let (miopen, rocblas) = (Miopen::beside(hip), Rocblas::beside(hip));
        findings.push(library("MIOpen", OPTIONAL, miopen.as_ref().map(|miopen| (miopen.path(), None))));
        findings.push(library(
            "rocBLAS",
            OPTIONAL,
            rocblas.as_ref().map(|found| (found.path(), Some(found.version()))),
        ));
        let is_bare = |chip: &&Chip| {
            let target = format!("{}:xnack{}", chip.arch(), if chip.has_xnack() { '+' } else { '-' });
            rocblas.as_ref().is_ok_and(|found| !TensileFiles::find(found, &target).cover(chip.arch()))
        };
        let note =
            |arch| Status::Note.of("rocBLAS kernels", format_args!("none for {arch}, so it is not called there"));
        findings.extend(chips.iter().filter(is_bare).map(Chip::arch).map(note));
        let rccl = Rccl::beside(hip);
        findings.push(library("RCCL", FOR_GROUPS, rccl.as_ref().map(|rccl| (rccl.path(), Some(rccl.version())))));
    }
    findings
}

/// Whose memory each of `count` AMD GPUs can reach directly, if there are several.
pub fn peer_access(hip: &Hip, count: usize) -> Vec<Finding> {
    let reaches = |from: usize, to: usize| {
        let mut can = 0;
        // SAFETY: `can` is a valid place for the answer, and HIP checks the indices.
        from != to && unsafe { hip.hipDeviceCanAccessPeer(&mut can, from as i32, to as i32) } == hipSuccess && can != 0
    };
    let finding = |from: usize| {
        let peers: Vec<_> = (0..count).filter(|&to| reaches(from, to)).map(|to| format!("rocm:{to}")).collect();
        let name = format!("peers of rocm:{from}");
        let finding = match peers.is_empty() {
            true => Status::Note.of(name, "none, so its copies and collectives pass through the host's memory"),
            false => Status::Ok.of(name, peers.join(", ")),
        };
        Finding { figures: json!({ "peers": peers }), ..finding }
    };
    (0..count).filter(|_| count > 1).map(finding).collect()
}

fn library(name: &str, if_absent: &str, found: Result<(Option<&Path>, Option<String>), &LoadError>) -> Finding {
    match found {
        Ok((path, version)) => {
            let path = path.map(|path| path.display().to_string()).unwrap_or_default();
            let detail = version.iter().fold(path.clone(), |path, version| format!("{path}, version {version}"));
            Finding { figures: json!({ "path": path, "version": version }), ..Status::Ok.of(name, detail) }
        }
        Err(LoadError::NotFound { .. }) => Status::Note.of(name, if_absent),
        Err(error) => Status::Note.of(name, error),
    }
}

/// HIP's own version is the last resort, since it has not followed ROCm's in every release.
pub fn rocm_release(hip: &Hip) -> Option<String> {
    let recorded = || fs::read_to_string(hip.path()?.parent()?.parent()?.join(".info/version")).ok();
    recorded().map(|text| text.trim().to_owned()).or_else(|| version(hip))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_several_gpus_names_its_peers_or_says_that_it_has_none() {
        let details = |count, linked| {
            let add = |machine: roctane_sim::MachineBuilder, _| machine.device("gfx1100".parse().unwrap());
            let machine = (0..count).fold(roctane_sim::Machine::builder(), add).peer_access(linked).build();
            peer_access(&machine.hip(), count).into_iter().map(|finding| finding.detail).collect::<Vec<_>>()
        };
        assert_eq!(details(3, true), ["rocm:1, rocm:2", "rocm:0, rocm:2", "rocm:0, rocm:1"]);
        assert!(details(2, false)[1].starts_with("none") && details(1, true).is_empty());
    }
}
