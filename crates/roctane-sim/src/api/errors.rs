//! Reading and describing errors. These calls are never counted and never made to fail.

use std::ffi::{CStr, c_char};

use roctane_hip_sys::*;

use super::{lock_as_caller, on_machine};

macro_rules! describe {
    ($($code:ident => $text:literal,)*) => {
        /// The name, with its terminator, and the description.
        fn describe(error: hipError_t) -> (&'static str, &'static CStr) {
            match error {
                $($code => (concat!(stringify!($code), "\0"), $text),)*
                _ => ("hipErrorUnknown\0", c"unknown error"),
            }
        }
    };
}

describe! {
    hipSuccess => c"no error",
    hipErrorInvalidValue => c"invalid argument",
    hipErrorOutOfMemory => c"out of memory",
    hipErrorInvalidConfiguration => c"invalid configuration argument",
    hipErrorInvalidMemcpyDirection => c"invalid copy direction for memcpy",
    hipErrorNoDevice => c"no ROCm-capable device is detected",
    hipErrorInvalidDevice => c"invalid device ordinal",
    hipErrorInvalidImage => c"device kernel image is invalid",
    hipErrorNoBinaryForGpu => c"no kernel image is available for execution on the device",
    hipErrorSharedObjectInitFailed => c"shared object initialization failed",
    hipErrorInvalidHandle => c"invalid resource handle",
    hipErrorNotFound => c"named symbol not found",
    hipErrorNotReady => c"device not ready",
    hipErrorIllegalAddress => c"an illegal memory access was encountered",
    hipErrorPeerAccessAlreadyEnabled => c"peer access is already enabled",
    hipErrorLaunchFailure => c"unspecified launch failure",
    hipErrorNotSupported => c"operation not supported",
}

pub unsafe extern "C" fn hipGetLastError() -> hipError_t {
    on_machine(|machine| std::mem::take(&mut lock_as_caller(machine).thread().last_error)).unwrap_or(hipErrorUnknown)
}

pub unsafe extern "C" fn hipPeekAtLastError() -> hipError_t {
    on_machine(|machine| lock_as_caller(machine).thread().last_error).unwrap_or(hipErrorUnknown)
}

pub unsafe extern "C" fn hipGetErrorName(error: hipError_t) -> *const c_char {
    on_machine(|_| ());
    describe(error).0.as_ptr().cast()
}

/// After a misuse this describes the misuse, so that it reaches the message of whoever reports the error.
pub unsafe extern "C" fn hipGetErrorString(error: hipError_t) -> *const c_char {
    let explanation = on_machine(|machine| lock_as_caller(machine).explanation(error).map(|text| text.as_ptr()));
    explanation.flatten().unwrap_or(describe(error).1.as_ptr())
}
