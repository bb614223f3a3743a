//! [`ConvLibrary`] over cuDNN's legacy interface, with its heuristic in the place of a search.
//!
//! It is bound here and not through cudarc, which panics on a missing entry point and reads statuses as closed enums.

#![allow(non_camel_case_types, non_snake_case, dead_code, reason = "the table has the C names, and a `path`")]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use roctane_hip_sys::{Component, function_table};

use crate::DType;
use crate::driver::libraries::{Owned, absence, checked};
use crate::driver::{ConvLibrary, DenseConv, Found, Handle, Layout, Library, Offer, Operands, Solution, Status};

const CUDNN: Component = Component::new("cuDNN", &["libcudnn.so.9"], &["cudnn64_9.dll"]);

const TENSOR_NCHW: c_int = 0;
const TENSOR_NHWC: c_int = 1;
const DATA_FLOAT: c_int = 0;
const DATA_HALF: c_int = 2;
const DATA_BFLOAT16: c_int = 9;
const CROSS_CORRELATION: c_int = 1;
const TENSOR_OP_MATH: c_int = 1;
/// The default would round f32 operands to TF32.
const FMA_MATH: c_int = 3;
/// Implicit GEMM with precomputed indices, implicit GEMM, and GEMM. The others, FFT and Winograd, lose precision.
const EXACT_ALGORITHMS: [c_int; 3] = [1, 0, 2];

/// A handle, a stream or a descriptor.
type Object = *mut c_void;

/// `cudnnConvolutionFwdAlgoPerf_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Estimate {
    algorithm: c_int,
    status: c_int,
    time: f32,
    memory: usize,
    determinism: c_int,
    math: c_int,
    reserved: [c_int; 3],
}

function_table! {
    /// The C functions of `cudnn.h`.
    pub struct Cudnn, signatures in signatures;

    fn cudnnGetVersion() -> usize;
    fn cudnnGetErrorString(status: c_int) -> *const c_char;
    fn cudnnCreate(handle: *mut Object) -> c_int;
    fn cudnnDestroy(handle: Object) -> c_int;
    fn cudnnSetStream(handle: Object, stream: Object) -> c_int;

    fn cudnnCreateTensorDescriptor(tensor: *mut Object) -> c_int;
    fn cudnnSetTensor4dDescriptor(
        tensor: Object, format: c_int, dtype: c_int, n: c_int, c: c_int, h: c_int, w: c_int,
    ) -> c_int;
    fn cudnnDestroyTensorDescriptor(tensor: Object) -> c_int;

    fn cudnnCreateFilterDescriptor(filter: *mut Object) -> c_int;
    fn cudnnSetFilter4dDescriptor(
        filter: Object, dtype: c_int, format: c_int, k: c_int, c: c_int, h: c_int, w: c_int,
    ) -> c_int;
    fn cudnnDestroyFilterDescriptor(filter: Object) -> c_int;

    fn cudnnCreateConvolutionDescriptor(conv: *mut Object) -> c_int;
    fn cudnnSetConvolution2dDescriptor(
        conv: Object, pad_y: c_int, pad_x: c_int, stride_y: c_int, stride_x: c_int,
        dilation_y: c_int, dilation_x: c_int, mode: c_int, sum_type: c_int,
    ) -> c_int;
    fn cudnnSetConvolutionGroupCount(conv: Object, groups: c_int) -> c_int;
    fn cudnnSetConvolutionMathType(conv: Object, math: c_int) -> c_int;
    fn cudnnDestroyConvolutionDescriptor(conv: Object) -> c_int;

    fn cudnnGetConvolutionForwardAlgorithm_v7(
        handle: Object, input: Object, weights: Object, conv: Object, output: Object,
        most: c_int, count: *mut c_int, estimates: *mut Estimate,
    ) -> c_int;
    fn cudnnGetConvolutionForwardWorkspaceSize(
        handle: Object, input: Object, weights: Object, conv: Object, output: Object,
        algorithm: c_int, bytes: *mut usize,
    ) -> c_int;
    fn cudnnConvolutionForward(
        handle: Object, alpha: *const f32, input: Object, input_data: *const c_void,
        weights: Object, weights_data: *const c_void, conv: Object, algorithm: c_int,
        workspace: *mut c_void, workspace_bytes: usize, beta: *const f32, output: Object, output_data: *mut c_void,
    ) -> c_int;
}

macro_rules! cudnn {
    ($table:expr, $($call:tt)*) => { checked!($table, cudnnGetErrorString, $($call)*) };
}

struct NvidiaConv {
    cudnn: Cudnn,
    handle: Handle,
}

/// # Safety
/// The device is bound, and the stream is its own.
pub(super) unsafe fn open(stream: Handle) -> Status<Found<dyn ConvLibrary>> {
    let cudnn = match roctane_hip_sys::Library::find(&CUDNN, None, Cudnn::new) {
        Ok(cudnn) => cudnn,
        Err(error) => return Ok(Err(absence("cuDNN 9", &error))),
    };
    let mut handle = null_mut();
    // SAFETY: the caller's promise, and `handle` is a valid place for the answer.
    unsafe {
        cudnn!(cudnn, cudnnCreate(&mut handle))?;
        cudnn!(cudnn, cudnnSetStream(handle, stream.get())).inspect_err(|_| _ = cudnn.cudnnDestroy(handle))?;
    }
    Ok(Ok(Box::new(NvidiaConv { cudnn, handle: Handle::new(handle) })))
}

impl NvidiaConv {
    /// The descriptors of the input, the weights, the convolution and the output.
    fn describe(&self, dense: &DenseConv) -> Status<[Owned<'_, c_void>; 4]> {
        let table = &self.cudnn;
        let format = if dense.layout == Layout::ChannelsLast { TENSOR_NHWC } else { TENSOR_NCHW };
        let (dtype, math) = match dense.dtype {
            DType::F16 => (DATA_HALF, TENSOR_OP_MATH),
            DType::BF16 => (DATA_BFLOAT16, TENSOR_OP_MATH),
            _ => (DATA_FLOAT, FMA_MATH),
        };
        // SAFETY: each descriptor lives as long as its owner.
        unsafe {
            let tensor = |[n, c, h, w]: [c_int; 4]| {
                let create = |raw| cudnn!(table, cudnnCreateTensorDescriptor(raw));
                let tensor = Owned::new(create, |raw| table.cudnnDestroyTensorDescriptor(raw))?;
                cudnn!(table, cudnnSetTensor4dDescriptor(tensor.raw, format, dtype, n, c, h, w)).map(|()| tensor)
            };

            let create = |raw| cudnn!(table, cudnnCreateFilterDescriptor(raw));
            let weights = Owned::new(create, |raw| table.cudnnDestroyFilterDescriptor(raw))?;
            let [k, c, h, w] = dense.weights;
            cudnn!(table, cudnnSetFilter4dDescriptor(weights.raw, dtype, format, k, c, h, w))?;

            let create = |raw| cudnn!(table, cudnnCreateConvolutionDescriptor(raw));
            let conv = Owned::new(create, |raw| table.cudnnDestroyConvolutionDescriptor(raw))?;
            let ([py, px], [sy, sx], [dy, dx]) = (dense.padding, dense.stride, dense.dilation);
            cudnn!(
                table,
                cudnnSetConvolution2dDescriptor(conv.raw, py, px, sy, sx, dy, dx, CROSS_CORRELATION, DATA_FLOAT)
            )?;
            cudnn!(table, cudnnSetConvolutionGroupCount(conv.raw, dense.groups))?;
            cudnn!(table, cudnnSetConvolutionMathType(conv.raw, math))?;
            Ok([tensor(dense.input)?, weights, conv, tensor(dense.output)?])
        }
    }
}

impl Library for NvidiaConv {
    fn identity(&self) -> String {
        // SAFETY: it takes no arguments.
        let version = unsafe { self.cudnn.cudnnGetVersion() };
        format!("cuDNN {}.{}.{}", version / 10_000, version / 100 % 100, version % 100)
    }

    unsafe fn destroy(&self) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cudnn!(self.cudnn, cudnnDestroy(self.handle.get())) }
    }
}

impl ConvLibrary for NvidiaConv {
    unsafe fn solutions(&self, dense: &DenseConv) -> Status<Offer> {
        let (handle, descriptors) = (self.handle.get(), self.describe(dense)?);
        let [x, w, conv, y] = descriptors.each_ref().map(|descriptor| descriptor.raw);
        let (mut estimates, mut count) = ([Estimate::default(); 16], 0);
        let (most, list) = (estimates.len() as c_int, estimates.as_mut_ptr());
        // The heuristic only ranks. Whether an algorithm can run is for the workspace query to say.
        // SAFETY: the descriptors are live, and the list has room for `most`.
        if unsafe { self.cudnn.cudnnGetConvolutionForwardAlgorithm_v7(handle, x, w, conv, y, most, &mut count, list) }
            != 0
        {
            count = 0;
        }
        let ranked = || estimates.iter().take(count as usize).filter(|estimate| estimate.status == 0);
        let mut algorithms = EXACT_ALGORITHMS;
        algorithms.sort_by_key(|&algorithm| ranked().position(|e| e.algorithm == algorithm).unwrap_or(usize::MAX));

        let answers = algorithms.map(|algorithm| {
            let mut workspace = 0;
            // SAFETY: the descriptors are live, and `workspace` is a valid place for the answer.
            unsafe {
                cudnn!(
                    self.cudnn,
                    cudnnGetConvolutionForwardWorkspaceSize(handle, x, w, conv, y, algorithm, &mut workspace)
                )
            }
            .map(|()| Solution { id: algorithm as u64, workspace })
        });
        Ok(match &answers {
            [Err(failure), Err(_), Err(_)] => Err(format!("cuDNN offers no solution ({failure})")),
            _ => Ok(answers.into_iter().flatten().collect()),
        })
    }

    unsafe fn convolve(&self, dense: &DenseConv, solution: u64, operands: &Operands) -> Status {
        let (handle, descriptors) = (self.handle.get(), self.describe(dense)?);
        let [input, weights, conv, output] = descriptors.each_ref().map(|descriptor| descriptor.raw);
        let ([x, w, y, workspace], bytes, id) = (operands.pointers(), operands.workspace_bytes, solution as c_int);
        // SAFETY: the trait's contract. The scalars are read before the call returns.
        unsafe {
            cudnn!(
                self.cudnn,
                cudnnConvolutionForward(
                    handle, &1.0, input, x, weights, w, conv, id, workspace, bytes, &0.0, output, y
                )
            )
        }
    }
}
