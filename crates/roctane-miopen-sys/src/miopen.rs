//! MIOpen's entry points.

use std::ffi::{c_char, c_int, c_void};

use roctane_hip_sys::{Component, Hip, Library, LoadError, function_table, hipStream_t};

use crate::types::*;

const MIOPEN: Component = Component::new("MIOpen", &["libMIOpen.so.1", "libMIOpen.so"], &["MIOpen*.dll"]);

function_table! {
    /// MIOpen's forward convolution in immediate mode. The methods are the C functions of `miopen.h`.
    pub struct Miopen, signatures in miopen_signatures;

    fn miopenGetVersion(major: *mut usize, minor: *mut usize, patch: *mut usize) -> miopenStatus_t;
    fn miopenGetErrorString(status: miopenStatus_t) -> *const c_char;
    fn miopenCreateWithStream(handle: *mut miopenHandle_t, stream: hipStream_t) -> miopenStatus_t;
    fn miopenDestroy(handle: miopenHandle_t) -> miopenStatus_t;

    fn miopenCreateTensorDescriptor(tensor: *mut miopenTensorDescriptor_t) -> miopenStatus_t;
    fn miopenSetTensorDescriptor(
        tensor: miopenTensorDescriptor_t, dtype: miopenDataType_t, rank: c_int,
        shape: *const c_int, strides: *const c_int,
    ) -> miopenStatus_t;
    fn miopenDestroyTensorDescriptor(tensor: miopenTensorDescriptor_t) -> miopenStatus_t;

    fn miopenCreateConvolutionDescriptor(conv: *mut miopenConvolutionDescriptor_t) -> miopenStatus_t;
    fn miopenInitConvolutionDescriptor(
        conv: miopenConvolutionDescriptor_t, mode: miopenConvolutionMode_t, pad_y: c_int, pad_x: c_int,
        stride_y: c_int, stride_x: c_int, dilation_y: c_int, dilation_x: c_int,
    ) -> miopenStatus_t;
    fn miopenSetConvolutionGroupCount(conv: miopenConvolutionDescriptor_t, groups: c_int) -> miopenStatus_t;
    fn miopenDestroyConvolutionDescriptor(conv: miopenConvolutionDescriptor_t) -> miopenStatus_t;

    fn miopenConvolutionForwardGetSolutionCount(
        handle: miopenHandle_t, weights: miopenTensorDescriptor_t, input: miopenTensorDescriptor_t,
        conv: miopenConvolutionDescriptor_t, output: miopenTensorDescriptor_t, count: *mut usize,
    ) -> miopenStatus_t;
    fn miopenConvolutionForwardGetSolution(
        handle: miopenHandle_t, weights: miopenTensorDescriptor_t, input: miopenTensorDescriptor_t,
        conv: miopenConvolutionDescriptor_t, output: miopenTensorDescriptor_t,
        most: usize, count: *mut usize, solutions: *mut miopenConvSolution_t,
    ) -> miopenStatus_t;
    fn miopenConvolutionForwardCompileSolution(
        handle: miopenHandle_t, weights: miopenTensorDescriptor_t, input: miopenTensorDescriptor_t,
        conv: miopenConvolutionDescriptor_t, output: miopenTensorDescriptor_t, solution: u64,
    ) -> miopenStatus_t;
    fn miopenConvolutionForwardImmediate(
        handle: miopenHandle_t, weights: miopenTensorDescriptor_t, weights_data: *const c_void,
        input: miopenTensorDescriptor_t, input_data: *const c_void, conv: miopenConvolutionDescriptor_t,
        output: miopenTensorDescriptor_t, output_data: *mut c_void,
        workspace: *mut c_void, workspace_bytes: usize, solution: u64,
    ) -> miopenStatus_t;
}

impl Miopen {
    /// The `solution_id` of `ConvDirectNaiveConvFwd`: a reference kernel that sums in f64, hundreds of times slower
    /// than the others. It is in no header.
    pub const NAIVE_SOLUTION: u64 = 85;

    /// Loads the MIOpen of the install that `hip` came from. Another would bring a second HIP into the process.
    pub fn beside(hip: &Hip) -> Result<Self, LoadError> {
        Library::beside(&MIOPEN, hip, Self::new)
    }
}
