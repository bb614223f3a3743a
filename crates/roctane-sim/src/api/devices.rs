//! Finding, choosing and describing devices.

use std::ffi::{c_char, c_int, c_uint};

use roctane_hip_sys::*;

use super::{call, put, require_flags, waiting_call};
use crate::DeviceSpec;
use crate::execute::{MAX_GRID, MAX_THREADS};
use crate::state::{fail, misuse};

/// HIP 7.0, whose rules the simulator follows.
const VERSION: c_int = 70_000_000;

pub unsafe extern "C" fn hipInit(flags: c_uint) -> hipError_t {
    call("hipInit", |state| state.current().and(require_flags(flags, 0)))
}

pub unsafe extern "C" fn hipDriverGetVersion(version: *mut c_int) -> hipError_t {
    call("hipDriverGetVersion", |_| put(version, || Ok(VERSION)))
}

pub unsafe extern "C" fn hipRuntimeGetVersion(version: *mut c_int) -> hipError_t {
    call("hipRuntimeGetVersion", |_| put(version, || Ok(VERSION)))
}

pub unsafe extern "C" fn hipGetDeviceCount(count: *mut c_int) -> hipError_t {
    call("hipGetDeviceCount", |state| put(count, || Ok(state.devices.len() as c_int)).and(state.current().map(drop)))
}

pub unsafe extern "C" fn hipGetDevice(device: *mut c_int) -> hipError_t {
    call("hipGetDevice", |state| put(device, || Ok(state.current()? as c_int)))
}

pub unsafe extern "C" fn hipSetDevice(device: c_int) -> hipError_t {
    call("hipSetDevice", |state| state.ordinal(device).map(|device| state.thread().device = device))
}

pub unsafe extern "C" fn hipGetDevicePropertiesR0600(out: *mut hipDeviceProp_tR0600, device: c_int) -> hipError_t {
    call("hipGetDevicePropertiesR0600", |state| {
        put(out, || Ok(properties(&state.devices[state.ordinal(device)?].spec, device)))
    })
}

pub unsafe extern "C" fn hipDeviceGetAttribute(
    value: *mut c_int,
    attribute: hipDeviceAttribute_t,
    device: c_int,
) -> hipError_t {
    call("hipDeviceGetAttribute", |state| {
        let properties = properties(&state.devices[state.ordinal(device)?].spec, device);
        put(value, || match attribute {
            hipDeviceAttributeConcurrentManagedAccess => Ok(properties.concurrentManagedAccess),
            hipDeviceAttributeIntegrated => Ok(properties.integrated),
            hipDeviceAttributeManagedMemory => Ok(properties.managedMemory),
            hipDeviceAttributeMaxThreadsPerBlock => Ok(properties.maxThreadsPerBlock),
            hipDeviceAttributeMultiprocessorCount => Ok(properties.multiProcessorCount),
            hipDeviceAttributePageableMemoryAccess => Ok(properties.pageableMemoryAccess),
            hipDeviceAttributeMaxSharedMemoryPerBlock => Ok(properties.sharedMemPerBlock as c_int),
            hipDeviceAttributeWarpSize => Ok(properties.warpSize),
            hipDeviceAttributeIsLargeBar => Ok(properties.isLargeBar),
            _ => misuse(hipErrorInvalidValue, format!("attribute {attribute} is not simulated")),
        })
    })
}

pub unsafe extern "C" fn hipDeviceSynchronize() -> hipError_t {
    waiting_call("hipDeviceSynchronize", |state| {
        state.finish_device(Some(state.current()?))?;
        state.working().map(drop)
    })
}

pub unsafe extern "C" fn hipDeviceCanAccessPeer(can_access: *mut c_int, device: c_int, peer: c_int) -> hipError_t {
    call("hipDeviceCanAccessPeer", |state| {
        put(can_access, || Ok((state.ordinal(device)? != state.ordinal(peer)? && state.peer_access).into()))
    })
}

pub unsafe extern "C" fn hipDeviceEnablePeerAccess(peer: c_int, flags: c_uint) -> hipError_t {
    call("hipDeviceEnablePeerAccess", |state| {
        require_flags(flags, 0)?;
        let (device, peer) = (state.working()?, state.ordinal(peer)?);
        if device == peer || !state.peer_access {
            return misuse(hipErrorInvalidDevice, format!("device {device} can't have peer access to device {peer}"));
        }
        let enabled = &mut state.devices[device].enabled_peers;
        if enabled.contains(&peer) {
            return fail(hipErrorPeerAccessAlreadyEnabled);
        }
        enabled.push(peer);
        Ok(())
    })
}

fn properties(spec: &DeviceSpec, ordinal: c_int) -> hipDeviceProp_tR0600 {
    let mut properties = hipDeviceProp_tR0600::default();
    properties.name = c_text(&format!("Simulated {}", spec.arch.processor));
    properties.gcnArchName = c_text(&spec.arch.to_string());
    properties.major = spec.arch.major().unwrap_or(0) as c_int;
    properties.pciBusID = ordinal + 1;
    properties.totalGlobalMem = spec.reported_memory();
    properties.sharedMemPerBlock = spec.arch.lds_bytes();
    properties.sharedMemPerMultiprocessor = spec.arch.lds_bytes();
    properties.maxSharedMemoryPerMultiProcessor = spec.arch.lds_bytes();
    properties.regsPerBlock = 65_536;
    properties.warpSize = spec.wave_size as c_int;
    properties.maxThreadsPerBlock = MAX_THREADS as c_int;
    properties.maxThreadsPerMultiProcessor = 2048;
    properties.maxThreadsDim = [MAX_THREADS as c_int; 3];
    properties.maxGridSize = MAX_GRID.map(|blocks| blocks as c_int);
    // Fixed, so that work is split alike on every host.
    properties.multiProcessorCount = 8;
    properties.integrated = spec.integrated.into();
    properties.canMapHostMemory = 1;
    properties.unifiedAddressing = 1;
    // Real chips say this even when pages can't migrate.
    properties.managedMemory = 1;
    properties.concurrentManagedAccess = 1;
    properties.pageableMemoryAccess = (spec.arch.xnack() == Some(true)).into();
    properties
}

fn c_text(text: &str) -> [c_char; 256] {
    let mut field = [0; 256];
    field[..255].iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte as c_char);
    field
}
