//! rocBLAS's entry points.

use std::ffi::{c_char, c_int, c_uint, c_void};

use roctane_hip_sys::{Component, Hip, Library, LoadError, function_table, hipStream_t};

use crate::types::*;

const ROCBLAS: Component =
    Component::new("rocBLAS", &["librocblas.so.5", "librocblas.so.4", "librocblas.so"], &["rocblas.dll"]);

function_table! {
    /// rocBLAS's batched matrix product. The methods are the C functions of `rocblas.h`.
    pub struct Rocblas, signatures in rocblas_signatures;

    fn rocblas_get_version_string(text: *mut c_char, bytes: usize) -> rocblas_status;
    fn rocblas_status_to_string(status: rocblas_status) -> *const c_char;
    fn rocblas_create_handle(handle: *mut rocblas_handle) -> rocblas_status;
    fn rocblas_destroy_handle(handle: rocblas_handle) -> rocblas_status;
    fn rocblas_set_stream(handle: rocblas_handle, stream: hipStream_t) -> rocblas_status;
    fn rocblas_set_workspace(handle: rocblas_handle, workspace: *mut c_void, bytes: usize) -> rocblas_status;
    fn rocblas_gemm_strided_batched_ex(
        handle: rocblas_handle, a_operation: rocblas_operation, b_operation: rocblas_operation,
        m: c_int, n: c_int, k: c_int, alpha: *const c_void,
        a: *const c_void, a_type: rocblas_datatype, a_pitch: c_int, a_stride: i64,
        b: *const c_void, b_type: rocblas_datatype, b_pitch: c_int, b_stride: i64, beta: *const c_void,
        c: *const c_void, c_type: rocblas_datatype, c_pitch: c_int, c_stride: i64,
        d: *mut c_void, d_type: rocblas_datatype, d_pitch: c_int, d_stride: i64,
        batch: c_int, sum_type: rocblas_datatype, algorithm: rocblas_gemm_algo, solution: c_int, flags: c_uint,
    ) -> rocblas_status;
}

impl Rocblas {
    /// Loads the rocBLAS of the install that `hip` came from. Another would bring a second HIP into the process.
    pub fn beside(hip: &Hip) -> Result<Self, LoadError> {
        Library::beside(&ROCBLAS, hip, Self::new)
    }
}
