//! MIOpen's and rocBLAS's C types. C enums are integers here, because a newer library may return a value that we lack.

use std::ffi::c_int;

/// An MIOpen status code.
pub type miopenStatus_t = c_int;
/// The type of a tensor's elements.
pub type miopenDataType_t = c_int;
/// Whether a convolution is transposed.
pub type miopenConvolutionMode_t = c_int;
/// The family that a solution belongs to.
pub type miopenConvAlgorithm_t = c_int;
/// A rocBLAS status code.
pub type rocblas_status = c_int;
/// Whether a matrix is transposed.
pub type rocblas_operation = c_int;
/// The type of a matrix's elements.
pub type rocblas_datatype = c_int;
/// How a product's kernel is chosen.
pub type rocblas_gemm_algo = c_int;

roctane_hip_sys::handles! {
    /// MIOpen's state for one stream.
    miopenHandle_t => miopenHandle;
    /// A tensor's type, shape and strides.
    miopenTensorDescriptor_t => miopenTensorDescriptor;
    /// A convolution's padding, stride, dilation and groups.
    miopenConvolutionDescriptor_t => miopenConvolutionDescriptor;
    /// rocBLAS's state for one device.
    rocblas_handle => _rocblas_handle;
}

/// One way in which MIOpen can run a convolution.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct miopenConvSolution_t {
    /// Milliseconds, from a database or else guessed.
    pub time: f32,
    /// The bytes of workspace that it needs.
    pub workspace_size: usize,
    /// The solver's number, which is the same in every release.
    pub solution_id: u64,
    /// Its family.
    pub algorithm: miopenConvAlgorithm_t,
}
