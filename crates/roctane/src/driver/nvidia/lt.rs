//! Opens cuBLASLt under hipBLASLt's names, so that the calls that AMD's chips get are proven here too.

#![allow(non_camel_case_types, non_snake_case, dead_code, reason = "the table has the C names, and a `path`")]

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use roctane_hip_sys::{Component, Library, Provider, function_table};
use roctane_miopen_sys::{HIPBLAS_STATUS_NOT_SUPPORTED, HipblasLt, hipblaslt_signatures};

use crate::driver::libraries::absence;
use crate::driver::lt::{Dialect, Lt};
use crate::driver::{Found, GemmLibrary, Handle, Status};

const CUBLASLT: Component = Component::new(
    "cuBLASLt",
    &["libcublasLt.so.13", "libcublasLt.so.12"],
    &["cublasLt64_13.dll", "cublasLt64_12.dll"],
);

/// The parts of a split sum are added in f32, and with no atomics.
const REDUCTION_SCHEME: (c_int, u32) = (3, 2);

/// The codes of `cublasLt.h`.
const DIALECT: Dialect = Dialect {
    foreign_letters: "hip".len(),
    algorithm_words: 8,
    compute_f32: 68,
    operations: [0, 1],
    batch_count: 5,
    batch_stride: 6,
    transposes: [3, 4],
    epilogue: 7,
    bias: 8,
    bias_type: 26,
    scales: [17, 18],
    most_workspace: 1,
    // The other four are the alignments of the matrices, which it would take to be 256 bytes.
    limits: &[REDUCTION_SCHEME, (5, 16), (6, 16), (7, 16), (8, 16)],
    not_supported: 15,
};

function_table! {
    /// The one function whose signature is not hipBLASLt's.
    pub struct Version, signatures in signatures;

    fn cublasLtGetVersion() -> usize;
}

struct Renamed(Arc<dyn Provider>);

unsafe extern "C" fn no_version(_: *mut c_void, _: *mut c_int) -> c_int {
    HIPBLAS_STATUS_NOT_SUPPORTED
}

// SAFETY: the functions take the same arguments in both libraries. `Dialect` covers the structs behind two pointers.
unsafe impl Provider for Renamed {
    fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        match name {
            "hipblasLtGetVersion" => {
                NonNull::new(no_version as hipblaslt_signatures::hipblasLtGetVersion as *mut c_void)
            }
            _ => self.0.symbol(&name.replacen("hip", "cu", 1)),
        }
    }
}

/// # Safety
/// The device is bound, and the stream is its own.
pub(super) unsafe fn open(stream: Handle) -> Status<Found<dyn GemmLibrary>> {
    let tables =
        |library: Arc<dyn Provider>| Ok((Version::new(library.clone())?, HipblasLt::new(Arc::new(Renamed(library)))?));
    let (version, table) = match Library::find(&CUBLASLT, None, tables) {
        Ok(tables) => tables,
        Err(error) => return Ok(Err(absence("cuBLASLt", &error))),
    };
    // SAFETY: the caller's promise.
    let (version, mut lt) = unsafe { (version.cublasLtGetVersion(), Lt::create(table, &DIALECT, stream)?) };
    lt.identity = format!("cuBLASLt {}.{}.{}", version / 10_000, version / 100 % 100, version % 100);
    Ok(Ok(Box::new(lt)))
}
