//! The C entry points, one file for each part of the interface.
//!
//! Each function's safety contract is that of its C namesake: a pointer to a result, a string or an array is null or
//! valid. That covers every unsafe operation in their bodies. Handles and device addresses are checked, not trusted.

#![allow(non_snake_case, non_upper_case_globals, unsafe_op_in_unsafe_fn)]

mod copies;
mod devices;
mod errors;
mod hipblaslt;
mod memory;
mod miopen;
mod modules;
mod programs;
mod rccl;
mod rocblas;
mod streams;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use roctane_hip_sys::*;
use roctane_miopen_sys::{hipblaslt_signatures, miopen_signatures, rccl_signatures, rocblas_signatures};

use crate::state::{Failure, Handle, Outcome, State, WOULD_BLOCK, fail, lock, misuse, new_handle};

macro_rules! symbols {
    ($($signatures:ident, $module:ident: $($name:ident)*;)*) => {
        pub(crate) fn symbol(name: &str) -> Option<NonNull<c_void>> {
            NonNull::new(match name {
                $($(stringify!($name) => $module::$name as $signatures::$name as *mut c_void,)*)*
                _ => ptr::null_mut(),
            })
        }
    };
}

symbols! {
    hip_signatures, errors: hipGetLastError hipPeekAtLastError hipGetErrorName hipGetErrorString;
    hip_signatures, devices: hipInit hipDriverGetVersion hipRuntimeGetVersion hipGetDeviceCount hipGetDevice
        hipSetDevice hipGetDevicePropertiesR0600 hipDeviceGetAttribute hipDeviceSynchronize hipDeviceCanAccessPeer
        hipDeviceEnablePeerAccess;
    hip_signatures, memory: hipMemGetInfo hipMalloc hipMallocManaged hipFree hipMemAdvise hipMemPrefetchAsync
        hipHostMalloc hipHostFree hipHostGetDevicePointer;
    hip_signatures, copies: hipMemcpyAsync hipMemcpyPeerAsync hipMemsetAsync;
    hip_signatures, streams: hipStreamCreateWithFlags hipStreamDestroy hipStreamQuery hipStreamSynchronize
        hipStreamWaitEvent hipEventCreateWithFlags hipEventDestroy hipEventRecord hipEventQuery hipEventSynchronize
        hipEventElapsedTime;
    hip_signatures, modules: hipModuleLoadData hipModuleUnload hipModuleGetFunction hipModuleLaunchKernel;
    hiprtc_signatures, programs: hiprtcVersion hiprtcGetErrorString hiprtcCreateProgram hiprtcDestroyProgram
        hiprtcCompileProgram hiprtcGetProgramLogSize hiprtcGetProgramLog hiprtcGetCodeSize hiprtcGetCode;
    miopen_signatures, miopen: miopenGetVersion miopenGetErrorString miopenCreateWithStream miopenDestroy
        miopenCreateTensorDescriptor miopenSetTensorDescriptor miopenDestroyTensorDescriptor
        miopenCreateConvolutionDescriptor miopenInitConvolutionDescriptor miopenSetConvolutionGroupCount
        miopenDestroyConvolutionDescriptor miopenConvolutionForwardGetSolutionCount miopenConvolutionForwardGetSolution
        miopenConvolutionForwardCompileSolution miopenConvolutionForwardImmediate;
    rocblas_signatures, rocblas: rocblas_get_version_string rocblas_status_to_string rocblas_create_handle
        rocblas_destroy_handle rocblas_set_stream rocblas_set_workspace rocblas_gemm_strided_batched_ex;
    hipblaslt_signatures, hipblaslt: hipblasLtCreate hipblasLtDestroy hipblasLtGetVersion hipblasLtMatmul
        hipblasLtMatrixLayoutCreate hipblasLtMatrixLayoutDestroy hipblasLtMatrixLayoutSetAttribute
        hipblasLtMatmulDescCreate hipblasLtMatmulDescDestroy hipblasLtMatmulDescSetAttribute
        hipblasLtMatmulPreferenceCreate hipblasLtMatmulPreferenceDestroy hipblasLtMatmulPreferenceSetAttribute
        hipblasLtMatmulAlgoGetHeuristic;
    rccl_signatures, rccl: ncclGetVersion ncclGetErrorString ncclGetLastError ncclGetUniqueId ncclCommInitRankConfig
        ncclCommGetAsyncError ncclCommFinalize ncclCommDestroy ncclCommAbort ncclGroupStart ncclGroupEnd ncclAllReduce
        ncclReduceScatter ncclAllGather ncclBroadcast ncclSend ncclRecv;
}

/// Longer than the runtime waits for a peer, unless it is told otherwise.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

// Neither has a destructor, so calls still work while a thread's other locals are being dropped.
thread_local! {
    static SELECTED: Cell<*const Mutex<State>> = const { Cell::new(ptr::null()) };
    static THREAD: Cell<Handle> = const { Cell::new(0) };
}

/// Directs this thread's next call, and only that, to `machine`.
pub(crate) fn select(machine: &Mutex<State>) {
    SELECTED.set(machine);
}

/// Runs `body` on the selected machine. There is no result if none was selected, or if the simulator panicked.
fn on_machine<T>(body: impl FnOnce(&Mutex<State>) -> T) -> Option<T> {
    // SAFETY: the table that selected the machine for this call keeps it alive until the call returns.
    let machine = unsafe { SELECTED.replace(ptr::null()).as_ref() }?;
    catch_unwind(AssertUnwindSafe(|| body(machine))).ok()
}

fn lock_as_caller(machine: &Mutex<State>) -> MutexGuard<'_, State> {
    if THREAD.get() == 0 {
        THREAD.set(new_handle());
    }
    let mut state = lock(machine);
    state.caller = THREAD.get();
    state
}

/// Counts a call, and says whether a test has ordered it to fail.
fn begin(state: &mut State, name: &'static str) -> bool {
    *state.counts.calls.entry(name).or_default() += 1;
    state.faults.strikes(name)
}

/// Turns an outcome into a status code, and puts any misuse on record.
fn conclude(state: &mut State, name: &str, outcome: Outcome) -> c_int {
    let Err(Failure { code, misuse }) = outcome else { return 0 };
    if let Some(description) = misuse {
        state.record_misuse(code, format!("{name}: {description}"));
    }
    code
}

/// The frame of a call: `body` runs unless the call is to fail with `injected`. A release happens regardless.
fn attempt(state: &mut State, name: &'static str, injected: c_int, body: impl FnOnce(&mut State) -> Outcome) -> c_int {
    let outcome = match begin(state, name) {
        false => body(state),
        true if ["Free", "Destroy", "destroy", "Unload", "Abort", "GroupEnd"]
            .iter()
            .any(|verb| name.contains(verb)) =>
        {
            body(state).and(fail(injected))
        }
        true => fail(injected),
    };
    conclude(state, name, outcome)
}

/// A call of HIP.
fn call(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> hipError_t {
    let run = |machine: &Mutex<State>| hip_attempt(&mut lock_as_caller(machine), name, body);
    on_machine(run).unwrap_or(hipErrorUnknown)
}

fn hip_attempt(state: &mut State, name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> hipError_t {
    let injected = if name.contains("Malloc") { hipErrorOutOfMemory } else { hipErrorUnknown };
    let code = attempt(state, name, injected, body);
    if ![hipSuccess, hipErrorNotReady, WOULD_BLOCK].contains(&code) {
        state.thread().last_error = code;
    }
    code
}

/// A call of HIP that waits for work. While a collective holds that up, other threads have the machine.
fn waiting_call(name: &'static str, body: impl Fn(&mut State) -> Outcome) -> hipError_t {
    let run = |machine: &Mutex<State>| {
        let (start, mut code) = (Instant::now(), hip_attempt(&mut lock_as_caller(machine), name, &body));
        while code == WOULD_BLOCK {
            std::thread::sleep(Duration::from_millis(1));
            let mut state = lock_as_caller(machine);
            let outcome = match start.elapsed() < LONGEST_WAIT {
                true => body(&mut state),
                false => misuse(hipErrorUnknown, "it would wait for ever for a collective that nobody aborts"),
            };
            code = conclude(&mut state, name, outcome);
        }
        code
    };
    on_machine(run).unwrap_or(hipErrorUnknown)
}

/// A call of one of the libraries, which fails with `unknown` when it is made to.
fn library_call(name: &'static str, unknown: c_int, body: impl FnOnce(&mut State) -> Outcome) -> c_int {
    on_machine(|machine| attempt(&mut lock_as_caller(machine), name, unknown, body)).unwrap_or(unknown)
}

/// Stores the result of `make`, which runs only if there is somewhere to store it.
unsafe fn put<T>(out: *mut T, make: impl FnOnce() -> Outcome<T>) -> Outcome {
    if out.is_null() {
        return misuse(hipErrorInvalidValue, "the pointer for the result is null");
    }
    make().map(|value| out.write(value))
}

fn require_flags(flags: u32, known: u32) -> Outcome {
    match flags & !known {
        0 => Ok(()),
        unknown => misuse(hipErrorInvalidValue, format!("the flags {unknown:#x} are not valid here")),
    }
}
