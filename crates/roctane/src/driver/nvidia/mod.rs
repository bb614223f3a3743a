//! NVIDIA GPUs through the CUDA driver and NVRTC. They prove and tune the kernels that AMD's chips share.
//!
//! cudarc panics when a library is missing, so each is looked for before its first call.

mod compiler;
mod conv;
mod device;
mod gemm;
mod instance;

use std::ffi::CStr;

pub(crate) use compiler::NvidiaCompiler;
use cudarc::driver::sys::{self, CUresult};
pub(crate) use instance::Instance;

use super::{Failure, Status};

fn check(call: &'static str, result: CUresult) -> Status {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: `text` is a valid place for the answer, which is null or a static C string.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(Failure { call, code: result as i32, message: text.to_string_lossy().into_owned() })
}

/// Calls CUDA, and turns its code into a [`Status`] that names the call. It must stand in an `unsafe` block.
macro_rules! cuda {
    ($call:ident($($argument:expr),* $(,)?)) => {
        super::check(stringify!($call), cudarc::driver::sys::$call($($argument),*))
    };
}
use cuda;
