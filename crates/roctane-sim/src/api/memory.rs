//! Allocating and freeing.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::with_exposed_provenance_mut;

use roctane_hip_sys::*;

use super::{call, put, require_flags, waiting_call};
use crate::MemoryReport;
use crate::state::{Kind, Outcome, State, fail, misuse};

pub unsafe extern "C" fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> hipError_t {
    call("hipMemGetInfo", |state| {
        let device = state.working()?;
        let spec = &state.devices[device].spec;
        if spec.memory_report == MemoryReport::Fails {
            return fail(hipErrorInvalidValue);
        }
        put(free, || Ok(spec.reported_memory().saturating_sub(state.counts.memory_by_device[device].live)))?;
        put(total, || Ok(spec.reported_memory()))
    })
}

pub unsafe extern "C" fn hipMalloc(pointer: *mut *mut c_void, bytes: usize) -> hipError_t {
    call("hipMalloc", |state| allocate(state, pointer, Kind::Device(state.current()?), bytes))
}

pub unsafe extern "C" fn hipMallocManaged(pointer: *mut *mut c_void, bytes: usize, flags: c_uint) -> hipError_t {
    call("hipMallocManaged", |state| {
        if bytes == 0 || !matches!(flags, hipMemAttachGlobal | hipMemAttachHost) {
            return misuse(hipErrorInvalidValue, "it takes a size above 0, and hipMemAttachGlobal or hipMemAttachHost");
        }
        allocate(state, pointer, Kind::Managed, bytes)
    })
}

pub unsafe extern "C" fn hipHostMalloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint) -> hipError_t {
    call("hipHostMalloc", |state| {
        let coherence = hipHostMallocCoherent | hipHostMallocNonCoherent;
        let others = hipHostMallocPortable | hipHostMallocMapped | hipHostMallocWriteCombined | hipHostMallocNumaUser;
        require_flags(flags, coherence | others)?;
        if flags & coherence == coherence {
            return misuse(hipErrorInvalidValue, "memory can't be both coherent and non-coherent");
        }
        allocate(state, pointer, Kind::Pinned, bytes)?;
        state.memory.set_fine_grained((*pointer).addr(), bytes, flags & hipHostMallocNonCoherent == 0);
        Ok(())
    })
}

pub unsafe extern "C" fn hipFree(pointer: *mut c_void) -> hipError_t {
    waiting_call("hipFree", |state| state.free(pointer.addr(), false))
}

pub unsafe extern "C" fn hipHostFree(pointer: *mut c_void) -> hipError_t {
    waiting_call("hipHostFree", |state| state.free(pointer.addr(), true))
}

pub unsafe extern "C" fn hipHostGetDevicePointer(
    on_device: *mut *mut c_void,
    on_host: *mut c_void,
    flags: c_uint,
) -> hipError_t {
    call("hipHostGetDevicePointer", |state| {
        require_flags(flags, 0)?;
        require_kind(state, on_host, 1, Kind::Pinned)?;
        put(on_device, || Ok(on_host))
    })
}

pub unsafe extern "C" fn hipMemAdvise(
    pointer: *const c_void,
    bytes: usize,
    advice: hipMemoryAdvise,
    device: c_int,
) -> hipError_t {
    call("hipMemAdvise", |state| {
        if !matches!(advice, 1..=6 | 100 | 101) {
            return misuse(hipErrorInvalidValue, format!("{advice} is no advice"));
        }
        check_hint(state, pointer, bytes, device)?;
        if advice >= hipMemAdviseSetCoarseGrain {
            state.memory.set_fine_grained(pointer.addr(), bytes, advice != hipMemAdviseSetCoarseGrain);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn hipMemPrefetchAsync(
    pointer: *const c_void,
    bytes: usize,
    device: c_int,
    stream: hipStream_t,
) -> hipError_t {
    call("hipMemPrefetchAsync", |state| state.stream(stream).and(check_hint(state, pointer, bytes, device)))
}

unsafe fn allocate(state: &mut State, out: *mut *mut c_void, kind: Kind, bytes: usize) -> Outcome {
    state.working()?;
    put(out, || state.allocate(kind, bytes).map(with_exposed_provenance_mut))
}

/// Hints move nothing here, since all memory is the host's.
fn check_hint(state: &State, pointer: *const c_void, bytes: usize, device: c_int) -> Outcome {
    state.working()?;
    if device != hipCpuDeviceId {
        state.ordinal(device)?;
    }
    require_kind(state, pointer, bytes, Kind::Managed)
}

fn require_kind(state: &State, pointer: *const c_void, bytes: usize, wanted: Kind) -> Outcome {
    match state.range("range", pointer.addr(), bytes)?.kind {
        _ if bytes == 0 => misuse(hipErrorInvalidValue, "the range is empty"),
        kind if kind == wanted => Ok(()),
        kind => misuse(hipErrorInvalidValue, format!("it takes {wanted:?} memory, and was given {kind:?} memory")),
    }
}
