//! Copies and fills. They are checked when queued, and touch memory only when they run.

use std::ffi::{c_int, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use roctane_hip_sys::*;

use super::call;
use crate::state::{Kind, Outcome, Region, State, Work, fail, misuse};

pub unsafe extern "C" fn hipMemcpyAsync(
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
    kind: hipMemcpyKind,
    stream: hipStream_t,
) -> hipError_t {
    call("hipMemcpyAsync", |state| {
        state.stream(stream)?;
        let device = state.working()?;
        if bytes == 0 {
            return Ok(());
        }
        let source = state.device_range("source", from.addr(), bytes, device)?;
        let target = state.device_range("destination", to.addr(), bytes, device)?;
        let from_device = matches!(source.kind, Kind::Device(_));
        let to_device = matches!(target.kind, Kind::Device(_));
        // Pinned and managed memory may stand on either side, since a device can use them as its own.
        let direction = match kind {
            hipMemcpyHostToHost if !from_device && !to_device => (false, false),
            hipMemcpyHostToDevice if !from_device => (false, true),
            hipMemcpyDeviceToHost if !to_device => (true, false),
            hipMemcpyDeviceToDevice => (true, true),
            hipMemcpyDefault => (source.kind != Kind::Pinned, target.kind != Kind::Pinned),
            _ => {
                let description = format!("kind {kind} is no copy from {:?} to {:?}", source.kind, target.kind);
                return misuse(hipErrorInvalidMemcpyDirection, description);
            }
        };
        state.submit(stream, copy(to.addr(), from.addr(), bytes, [source, target])?)?;
        count(state, direction, from_device && to_device && source.kind != target.kind, bytes);
        Ok(())
    })
}

/// As in HIP, it works with or without peer access.
pub unsafe extern "C" fn hipMemcpyPeerAsync(
    to: *mut c_void,
    to_device: c_int,
    from: *const c_void,
    from_device: c_int,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    call("hipMemcpyPeerAsync", |state| {
        state.stream(stream)?;
        let (from_device, to_device) = (state.ordinal(from_device)?, state.ordinal(to_device)?);
        if let Some(code) = state.devices[from_device].fault.or(state.devices[to_device].fault) {
            return fail(code);
        }
        if bytes == 0 {
            return Ok(());
        }
        let source = state.device_range("source", from.addr(), bytes, from_device)?;
        let target = state.device_range("destination", to.addr(), bytes, to_device)?;
        state.submit(stream, copy(to.addr(), from.addr(), bytes, [source, target])?)?;
        count(state, (true, true), from_device != to_device, bytes);
        Ok(())
    })
}

pub unsafe extern "C" fn hipMemsetAsync(
    to: *mut c_void,
    value: c_int,
    bytes: usize,
    stream: hipStream_t,
) -> hipError_t {
    call("hipMemsetAsync", |state| {
        state.stream(stream)?;
        let (device, to) = (state.working()?, to.addr());
        if bytes == 0 {
            return Ok(());
        }
        let uses = vec![state.device_range("destination", to, bytes, device)?];
        // SAFETY: the range lies in an allocation, and the task runs only if that is still live.
        let run = move || unsafe { with_exposed_provenance_mut::<u8>(to).write_bytes(value as u8, bytes) };
        state.submit(stream, Work::Task { uses, run: Box::new(run) }).map(drop)
    })
}

fn copy(to: usize, from: usize, bytes: usize, uses: [Region; 2]) -> Outcome<Work> {
    if to.abs_diff(from) < bytes {
        return misuse(hipErrorInvalidValue, "the source and the destination overlap");
    }
    // SAFETY: the ranges are disjoint and lie in `uses`, and the task runs only if those are still live.
    let run = move || unsafe {
        with_exposed_provenance_mut::<u8>(to).copy_from_nonoverlapping(with_exposed_provenance(from), bytes);
    };
    Ok(Work::Task { uses: uses.into(), run: Box::new(run) })
}

fn count(state: &mut State, (from_device, to_device): (bool, bool), between_devices: bool, bytes: usize) {
    let copies = match (from_device, to_device) {
        _ if between_devices => &mut state.counts.peer_copies,
        (true, true) => &mut state.counts.device_copies,
        (false, true) => &mut state.counts.uploads,
        (true, false) => &mut state.counts.downloads,
        (false, false) => return,
    };
    copies.count += 1;
    copies.bytes += bytes as u64;
}
