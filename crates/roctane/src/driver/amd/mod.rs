//! AMD GPUs through HIP and hiprtc, real or simulated.

mod compiler;
mod conv;
mod device;
mod free_memory;
mod gemm;
mod instance;
mod lt;

pub(crate) use compiler::AmdCompiler;
pub(crate) use free_memory::{available_ram, number_in};
pub(crate) use instance::Instance;
use roctane_hip_sys::{Hip, hipError_t, hipSuccess};

use super::{Failure, Status};

fn check(hip: &Hip, call: &'static str, code: hipError_t) -> Status {
    if code == hipSuccess {
        return Ok(());
    }
    // From HIP 7 an error stays until it is read, and would resurface in another library's check.
    // SAFETY: it takes no arguments.
    unsafe { hip.hipGetLastError() };
    Err(Failure { call, code, message: hip.error_string(code) })
}

/// Calls HIP, and turns its code into a [`Status`] that names the call. It must stand in an `unsafe` block.
macro_rules! hip {
    ($hip:expr, $call:ident($($argument:expr),* $(,)?)) => {
        super::check(&$hip, stringify!($call), $hip.$call($($argument),*))
    };
}
use hip;
