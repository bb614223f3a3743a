//! [`ConvLibrary`] over MIOpen's immediate mode.

use std::ffi::c_int;
use std::ptr::null_mut;

use roctane_miopen_sys::*;

use super::Instance;
use crate::DType;
use crate::driver::libraries::{Owned, checked};
use crate::driver::{ConvLibrary, DenseConv, Found, Handle, Layout, Library, Offer, Operands, Solution, Status};

macro_rules! miopen {
    ($table:expr, $($call:tt)*) => { checked!($table, miopenGetErrorString, $($call)*) };
}

struct AmdConv {
    miopen: Miopen,
    handle: Handle,
    /// Why rocBLAS must not be called, as MIOpen's GEMM solvers would.
    no_rocblas: Option<String>,
}

/// # Safety
/// The device is bound, and the stream is its own.
pub(super) unsafe fn open(instance: &Instance, arch: &str, stream: Handle) -> Status<Found<dyn ConvLibrary>> {
    let miopen = match instance.miopen() {
        Ok(miopen) => miopen,
        Err(why) => return Ok(Err(why)),
    };
    let mut handle = null_mut();
    // SAFETY: the caller's promise, and `handle` is a valid place for the answer.
    unsafe { miopen!(miopen, miopenCreateWithStream(&mut handle, stream.get())) }?;
    Ok(Ok(Box::new(AmdConv { miopen, handle: Handle::new(handle), no_rocblas: instance.rocblas(arch).err() })))
}

struct Descriptors<'a> {
    weights: Owned<'a, miopenTensorDescriptor>,
    input: Owned<'a, miopenTensorDescriptor>,
    conv: Owned<'a, miopenConvolutionDescriptor>,
    output: Owned<'a, miopenTensorDescriptor>,
}

impl AmdConv {
    /// The layout is given by strides, which every release reads alike.
    fn tensor(&self, conv: &DenseConv, shape: [c_int; 4]) -> Status<Owned<'_, miopenTensorDescriptor>> {
        let [_, channels, height, width] = shape;
        let strides = match conv.layout {
            Layout::ChannelsLast => [height * width * channels, 1, width * channels, channels],
            Layout::Planar => [channels * height * width, height * width, width, 1],
        };
        let dtype = match conv.dtype {
            DType::F16 => miopenHalf,
            DType::BF16 => miopenBFloat16,
            _ => miopenFloat,
        };
        // SAFETY: the descriptor lives as long as its owner, and both arrays have four entries.
        unsafe {
            let create = |raw| miopen!(self.miopen, miopenCreateTensorDescriptor(raw));
            let tensor = Owned::new(create, |raw| self.miopen.miopenDestroyTensorDescriptor(raw))?;
            miopen!(self.miopen, miopenSetTensorDescriptor(tensor.raw, dtype, 4, shape.as_ptr(), strides.as_ptr()))?;
            Ok(tensor)
        }
    }

    fn describe(&self, dense: &DenseConv) -> Status<Descriptors<'_>> {
        let ([pad_y, pad_x], [step_y, step_x], [gap_y, gap_x]) = (dense.padding, dense.stride, dense.dilation);
        // SAFETY: the descriptor lives as long as its owner.
        let conv = unsafe {
            let create = |raw| miopen!(self.miopen, miopenCreateConvolutionDescriptor(raw));
            let conv = Owned::new(create, |raw| self.miopen.miopenDestroyConvolutionDescriptor(raw))?;
            miopen!(
                self.miopen,
                miopenInitConvolutionDescriptor(
                    conv.raw,
                    miopenConvolution,
                    pad_y,
                    pad_x,
                    step_y,
                    step_x,
                    gap_y,
                    gap_x
                )
            )?;
            miopen!(self.miopen, miopenSetConvolutionGroupCount(conv.raw, dense.groups))?;
            conv
        };
        let [weights, input, output] =
            [dense.weights, dense.input, dense.output].map(|shape| self.tensor(dense, shape));
        Ok(Descriptors { weights: weights?, input: input?, conv, output: output? })
    }
}

/// The solutions that neither crawl nor abort.
fn usable(offered: &[miopenConvSolution_t], no_rocblas: Option<&str>) -> Offer {
    let fast = || offered.iter().filter(|solution| solution.solution_id != Miopen::NAIVE_SOLUTION);
    let safe = fast().filter(|solution| no_rocblas.is_none() || solution.algorithm != miopenConvolutionAlgoGEMM);
    let safe: Vec<_> = safe.map(|safe| Solution { id: safe.solution_id, workspace: safe.workspace_size }).collect();
    match no_rocblas {
        _ if !safe.is_empty() => Ok(safe),
        _ if offered.is_empty() => Err("MIOpen offers no solution".into()),
        Some(why) if fast().next().is_some() => Err(format!("MIOpen's only fast solution calls rocBLAS, and {why}")),
        _ => Err("MIOpen offers only its naive solver, which is hundreds of times too slow".into()),
    }
}

impl Library for AmdConv {
    fn identity(&self) -> String {
        let (mut major, mut minor, mut patch) = (0, 0, 0);
        // SAFETY: all three are valid places for the answers.
        unsafe { self.miopen.miopenGetVersion(&mut major, &mut minor, &mut patch) };
        format!("MIOpen {major}.{minor}.{patch}")
    }

    unsafe fn destroy(&self) -> Status {
        // SAFETY: the trait's contract.
        unsafe { miopen!(self.miopen, miopenDestroy(self.handle.get())) }
    }
}

impl ConvLibrary for AmdConv {
    unsafe fn solutions(&self, dense: &DenseConv) -> Status<Offer> {
        let Descriptors { weights, input, conv, output } = self.describe(dense)?;
        let (handle, w, x, conv, y) = (self.handle.get(), weights.raw, input.raw, conv.raw, output.raw);
        let mut count = 0;
        // SAFETY: the descriptors are live, and `count` is a valid place for the answer.
        unsafe { miopen!(self.miopen, miopenConvolutionForwardGetSolutionCount(handle, w, x, conv, y, &mut count)) }?;
        let mut offered = vec![miopenConvSolution_t::default(); count];
        if count > 0 {
            let (most, list) = (count, offered.as_mut_ptr());
            // SAFETY: as above, and the list has room for `most`.
            unsafe {
                miopen!(self.miopen, miopenConvolutionForwardGetSolution(handle, w, x, conv, y, most, &mut count, list))
            }?;
            offered.truncate(count);
        }
        Ok(usable(&offered, self.no_rocblas.as_deref()))
    }

    unsafe fn compile(&self, dense: &DenseConv, solution: u64) -> Status {
        let Descriptors { weights, input, conv, output } = self.describe(dense)?;
        let (handle, w, x, conv, y) = (self.handle.get(), weights.raw, input.raw, conv.raw, output.raw);
        // SAFETY: the descriptors are live.
        unsafe { miopen!(self.miopen, miopenConvolutionForwardCompileSolution(handle, w, x, conv, y, solution)) }
    }

    unsafe fn convolve(&self, dense: &DenseConv, solution: u64, operands: &Operands) -> Status {
        let Descriptors { weights, input, conv, output } = self.describe(dense)?;
        let [x, w, y, workspace] = operands.pointers();
        // SAFETY: the trait's contract.
        unsafe {
            miopen!(
                self.miopen,
                miopenConvolutionForwardImmediate(
                    self.handle.get(),
                    weights.raw,
                    w,
                    input.raw,
                    x,
                    conv.raw,
                    output.raw,
                    y,
                    workspace,
                    operands.workspace_bytes,
                    solution,
                )
            )
        }
    }
}
