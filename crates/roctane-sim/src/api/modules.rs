//! Loading code objects and launching their kernels.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::ops::Range;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use roctane_hip_sys::*;

use super::{call, put};
use crate::compiler::CodeObject;
use crate::execute::{Arguments, Kernel, Launch, Module, check_geometry};
use crate::state::{Handle, Loaded, Outcome, Region, State, Work, fail, misuse, new_handle};

pub unsafe extern "C" fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void) -> hipError_t {
    call("hipModuleLoadData", |state| {
        let device = state.working()?;
        // A damaged cache is bad luck and not a misuse.
        let Some(object) = CodeObject::read(image.cast()) else { return fail(hipErrorInvalidImage) };
        if !object.arch.runs_on(&state.devices[device].spec.arch) {
            return fail(hipErrorNoBinaryForGpu);
        }
        put(module, || {
            let module = Module::load(object).or_else(|why| misuse(hipErrorSharedObjectInitFailed, why))?;
            let handle = new_handle();
            state.modules.insert(handle, Loaded { device, module: Arc::new(module) });
            Ok(without_provenance_mut(handle))
        })
    })
}

pub unsafe extern "C" fn hipModuleUnload(module: hipModule_t) -> hipError_t {
    call("hipModuleUnload", |state| {
        let in_use = state.has_queued_launch_of(loaded(state, module.addr())?);
        state.modules.remove(&module.addr());
        state.functions.retain(|_, (owner, _)| *owner != module.addr());
        state.working()?;
        if in_use { misuse(hipErrorInvalidValue, "a launch of one of its kernels is still queued") } else { Ok(()) }
    })
}

pub unsafe extern "C" fn hipModuleGetFunction(
    function: *mut hipFunction_t,
    module: hipModule_t,
    name: *const c_char,
) -> hipError_t {
    call("hipModuleGetFunction", |state| {
        if name.is_null() {
            return misuse(hipErrorInvalidValue, "the name is null");
        }
        let Some(kernel) = loaded(state, module.addr())?.kernel(&CStr::from_ptr(name).to_string_lossy()) else {
            return fail(hipErrorNotFound);
        };
        put(function, || {
            let handle = new_handle();
            state.functions.insert(handle, (module.addr(), Arc::new(kernel)));
            Ok(without_provenance_mut(handle))
        })
    })
}

pub unsafe extern "C" fn hipModuleLaunchKernel(
    function: hipFunction_t,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_lds_bytes: c_uint,
    stream: hipStream_t,
    parameters: *mut *mut c_void,
    extra: *mut *mut c_void,
) -> hipError_t {
    call("hipModuleLaunchKernel", |state| {
        let Some((module, kernel)) = state.functions.get(&function.addr()).cloned() else {
            return misuse(hipErrorInvalidHandle, "the kernel's module was unloaded, or never loaded");
        };
        loaded(state, module)?;
        let (device, name) = (state.working()?, kernel.name.clone());
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        // HIP has no code of its own for a block that passes only the kernel's bounds.
        let fits_chip = check_geometry(grid, block, u32::MAX).is_ok();
        let refusal = if fits_chip { hipErrorLaunchFailure } else { hipErrorInvalidConfiguration };
        check_geometry(grid, block, kernel.max_threads)
            .or_else(|why| misuse(refusal, format!("kernel {name}: {why}")))?;
        if dynamic_lds_bytes != 0 {
            return misuse(hipErrorNotSupported, format!("kernel {name}: dynamic LDS is not simulated"));
        }
        let arguments = gather(&kernel, parameters, extra)
            .or_else(|why| misuse(hipErrorInvalidValue, format!("kernel {name}: {why}")))?;
        let uses = pointed_to(state, &name, &arguments, device)?;
        let uncached = uses.iter().any(|region| state.memory.is_fine_grained(region));
        let spec = &state.devices[device].spec;
        let (wave_size, foreign_matrix_layout) = (spec.wave_size, spec.foreign_matrix_layout);
        let launch = Launch { kernel, arguments, grid, block, wave_size, foreign_matrix_layout };
        state.submit(stream, Work::Launch { uses, launch })?;
        let counts = state.counts.kernels.entry(name).or_default();
        counts.launches += 1;
        counts.uncached_launches += u64::from(uncached);
        Ok(())
    })
}

fn loaded(state: &State, module: Handle) -> Outcome<&Arc<Module>> {
    match state.modules.get(&module) {
        Some(loaded) => state.require_current("module", loaded.device).map(|()| &loaded.module),
        None => misuse(hipErrorInvalidHandle, "the module was unloaded, or never loaded"),
    }
}

/// Copies the arguments, which the caller may change as soon as the launch is queued.
unsafe fn gather(kernel: &Kernel, parameters: *mut *mut c_void, extra: *mut *mut c_void) -> Result<Arguments, String> {
    let size = kernel.parameters.last().map_or(0, |last| last.end);
    let mut arguments = Arguments::zeroed(size);
    let mut fill = |range: Range<usize>, from: *mut c_void| {
        if from.is_null() {
            return Err("a pointer to its arguments is null");
        }
        from.cast::<u8>().copy_to(arguments.bytes_mut()[range.clone()].as_mut_ptr(), range.len());
        Ok(())
    };
    match (parameters.is_null(), extra.is_null()) {
        (true, true) if size == 0 => {}
        (false, true) => {
            for (index, range) in kernel.parameters.iter().enumerate() {
                fill(range.clone(), *parameters.add(index))?;
            }
        }
        (true, false) => {
            // HIP reads these five slots by position.
            let well_formed = *extra == HIP_LAUNCH_PARAM_BUFFER_POINTER
                && *extra.add(2) == HIP_LAUNCH_PARAM_BUFFER_SIZE
                && !(*extra.add(3)).is_null()
                && *extra.add(4) == HIP_LAUNCH_PARAM_END;
            if !well_formed {
                return Err("`extra` must be: BUFFER_POINTER, the buffer, BUFFER_SIZE, its size's address, END".into());
            }
            let given = *(*extra.add(3)).cast::<usize>();
            if given != size {
                return Err(format!("its parameters take {size} bytes, but {given} were passed"));
            }
            fill(0..size, *extra.add(1))?;
        }
        _ => return Err("its arguments go in exactly one of `kernelParams` and `extra`".into()),
    }
    Ok(arguments)
}

/// The allocations that the arguments point into. Types are unknown here, but no size or scalar looks like an address.
fn pointed_to(state: &State, kernel: &str, arguments: &Arguments, device: usize) -> Outcome<Vec<Region>> {
    let mut regions = Vec::new();
    for word in arguments.words() {
        if state.memory.was_freed(word) {
            return misuse(hipErrorInvalidValue, format!("an argument of kernel {kernel} points to freed memory"));
        }
        if state.memory.region_at(word).is_some() {
            regions.push(state.device_range(&format!("argument of kernel {kernel}"), word, 0, device)?);
        }
    }
    Ok(regions)
}
