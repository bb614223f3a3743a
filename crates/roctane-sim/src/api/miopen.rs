//! MIOpen's immediate mode. As in the real one, channels-last tensors get only the naive solver on a Radeon.

use std::ffi::{c_char, c_int, c_void};

use roctane_hip_sys::hipStream_t;
use roctane_miopen_sys::*;

use super::{library_call, on_machine, put};
use crate::state::{Array, Element, Job, Object, Outcome, State, Window, dot, misuse};

const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

fn call(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> miopenStatus_t {
    library_call(name, miopenStatusUnknownError, body)
}

fn sizes<const N: usize>(what: &str, values: [c_int; N], least: c_int) -> Outcome<[usize; N]> {
    match values.iter().all(|&value| value >= least) {
        true => Ok(values.map(|value| value as usize)),
        false => misuse(miopenStatusBadParm, format!("the {what} {values:?} has an entry below {least}")),
    }
}

pub unsafe extern "C" fn miopenGetVersion(major: *mut usize, minor: *mut usize, patch: *mut usize) -> miopenStatus_t {
    call("miopenGetVersion", |state| {
        [major, minor, patch]
            .into_iter()
            .zip(state.libraries.miopen_version)
            .try_for_each(|(out, n)| put(out, || Ok(n)))
    })
}

pub unsafe extern "C" fn miopenGetErrorString(status: miopenStatus_t) -> *const c_char {
    on_machine(|_| ());
    if status == miopenStatusBadParm { c"miopenStatusBadParm" } else { c"miopenStatusUnknownError" }.as_ptr()
}

pub unsafe extern "C" fn miopenCreateWithStream(handle: *mut miopenHandle_t, stream: hipStream_t) -> miopenStatus_t {
    call("miopenCreateWithStream", |state| {
        put(handle, || {
            Ok(state.create_object(Object::Miopen { device: state.working()?, stream: state.stream(stream)? }))
        })
    })
}

pub unsafe extern "C" fn miopenDestroy(handle: miopenHandle_t) -> miopenStatus_t {
    call("miopenDestroy", |state| {
        state.set_object(handle, |object| matches!(object, Object::Miopen { .. }), None, miopenStatusBadParm)
    })
}

fn set_tensor(state: &mut State, tensor: miopenTensorDescriptor_t, to: Option<Object>) -> Outcome {
    state.set_object(tensor, |object| matches!(object, Object::Tensor(_)), to, miopenStatusBadParm)
}

fn set_window(state: &mut State, conv: miopenConvolutionDescriptor_t, to: Option<Object>) -> Outcome {
    state.set_object(conv, |object| matches!(object, Object::Convolution(_)), to, miopenStatusBadParm)
}

pub unsafe extern "C" fn miopenCreateTensorDescriptor(tensor: *mut miopenTensorDescriptor_t) -> miopenStatus_t {
    call("miopenCreateTensorDescriptor", |state| put(tensor, || Ok(state.create_object(Object::Tensor(None)))))
}

pub unsafe extern "C" fn miopenSetTensorDescriptor(
    tensor: miopenTensorDescriptor_t,
    dtype: miopenDataType_t,
    rank: c_int,
    shape: *const c_int,
    strides: *const c_int,
) -> miopenStatus_t {
    call("miopenSetTensorDescriptor", |state| {
        let element = match (dtype, rank, shape.is_null() || strides.is_null()) {
            (miopenFloat, 4, false) => Element::F32,
            (miopenHalf, 4, false) => Element::F16,
            (miopenBFloat16, 4, false) => Element::BF16,
            _ => return misuse(miopenStatusBadParm, "a tensor needs four extents and strides, and a float type"),
        };
        let (shape, strides) = (sizes("shape", *shape.cast(), 1)?, sizes("strides", *strides.cast(), 1)?);
        let array = Array { element, shape, strides };
        if array.bytes() >= 1 << 31 {
            return misuse(miopenStatusBadParm, "the tensor has 2 GiB or more, which solvers index wrongly");
        }
        set_tensor(state, tensor, Some(Object::Tensor(Some(array))))
    })
}

pub unsafe extern "C" fn miopenDestroyTensorDescriptor(tensor: miopenTensorDescriptor_t) -> miopenStatus_t {
    call("miopenDestroyTensorDescriptor", |state| set_tensor(state, tensor, None))
}

pub unsafe extern "C" fn miopenCreateConvolutionDescriptor(conv: *mut miopenConvolutionDescriptor_t) -> miopenStatus_t {
    call("miopenCreateConvolutionDescriptor", |state| put(conv, || Ok(state.create_object(Object::Convolution(None)))))
}

pub unsafe extern "C" fn miopenInitConvolutionDescriptor(
    conv: miopenConvolutionDescriptor_t,
    mode: miopenConvolutionMode_t,
    pad_y: c_int,
    pad_x: c_int,
    stride_y: c_int,
    stride_x: c_int,
    dilation_y: c_int,
    dilation_x: c_int,
) -> miopenStatus_t {
    call("miopenInitConvolutionDescriptor", |state| {
        if mode != miopenConvolution {
            return misuse(miopenStatusBadParm, "only plain convolution is simulated");
        }
        let (padding, stride) = (sizes("padding", [pad_y, pad_x], 0)?, sizes("stride", [stride_y, stride_x], 1)?);
        let window = Window { padding, stride, dilation: sizes("dilation", [dilation_y, dilation_x], 1)?, groups: 1 };
        set_window(state, conv, Some(Object::Convolution(Some(window))))
    })
}

pub unsafe extern "C" fn miopenSetConvolutionGroupCount(
    conv: miopenConvolutionDescriptor_t,
    groups: c_int,
) -> miopenStatus_t {
    call("miopenSetConvolutionGroupCount", |state| {
        let Some(Object::Convolution(Some(window))) = state.object(conv) else {
            return misuse(
                miopenStatusBadParm,
                "the descriptor must be initialised first, since that resets its groups",
            );
        };
        let [groups] = sizes("group count", [groups], 1)?;
        set_window(state, conv, Some(Object::Convolution(Some(Window { groups, ..window }))))
    })
}

pub unsafe extern "C" fn miopenDestroyConvolutionDescriptor(conv: miopenConvolutionDescriptor_t) -> miopenStatus_t {
    call("miopenDestroyConvolutionDescriptor", |state| set_window(state, conv, None))
}

/// The five objects of every immediate call, checked against each other.
#[derive(Clone, Copy)]
struct Problem {
    device: usize,
    stream: usize,
    weights: Array,
    input: Array,
    window: Window,
    output: Array,
}

impl Problem {
    fn new(
        state: &State,
        handle: miopenHandle_t,
        conv: miopenConvolutionDescriptor_t,
        tensors: [miopenTensorDescriptor_t; 3],
    ) -> Outcome<Self> {
        let tensors =
            tensors.map(|tensor| if let Some(Object::Tensor(array)) = state.object(tensor) { array } else { None });
        let (
            Some(Object::Miopen { device, stream }),
            Some(Object::Convolution(Some(window))),
            [Some(weights), Some(input), Some(output)],
        ) = (state.object(handle), state.object(conv), tensors)
        else {
            return misuse(miopenStatusBadParm, "the handle or a descriptor is dead, unset or of another kind");
        };
        let ([outputs, channels, ..], [images, all_channels, ..]) = (weights.shape, input.shape);
        let extent = |axis: usize| {
            let reach = window.dilation[axis] * (weights.shape[2 + axis] - 1) + 1;
            let room = (input.shape[2 + axis] + 2 * window.padding[axis]).checked_sub(reach);
            room.map_or(0, |room| room / window.stride[axis] + 1)
        };
        let fits = channels * window.groups == all_channels && outputs.is_multiple_of(window.groups);
        if !fits || output.shape != [images, outputs, extent(0), extent(1)] {
            let (w, x, y) = (weights.shape, input.shape, output.shape);
            let why = format!("weights of {w:?} and an input of {x:?} do not make {y:?}; the weights come first");
            return misuse(miopenStatusBadParm, why);
        }
        if weights.element != input.element || input.element != output.element {
            return misuse(miopenStatusBadParm, "the tensors' types differ");
        }
        Ok(Self { device, stream, weights, input, window, output })
    }

    fn is_dense_in(&self, order: [usize; 4]) -> bool {
        [self.weights, self.input, self.output].iter().map(|array| array.permuted(order)).all(|array| {
            (0..4).all(|axis| array.shape[axis] == 1 || array.strides[axis] == array.shape[axis + 1..].iter().product())
        })
    }

    /// Each with its kernel's name, best first.
    fn solutions(&self, state: &State) -> Vec<(&'static str, miopenConvSolution_t)> {
        let (Window { stride, dilation, .. }, [_, _, taps_y, taps_x]) = (self.window, self.weights.shape);
        let any = !state.libraries.naive_only;
        let planar = any && self.is_dense_in([0, 1, 2, 3]);
        let instinct = any && state.devices[self.device].spec.arch.major() == Some(9);
        let winograd = planar && (stride, dilation) == ([1, 1], [1, 1]) && self.input.element != Element::BF16;
        let columns = [self.input.shape[1] * taps_y * taps_x, self.output.shape[2], self.output.shape[3], 1];
        let strides = [columns[1] * columns[2], columns[2], 1, 1];
        let im2col = Array { shape: columns, strides, ..self.input }.bytes();
        [
            (instinct && self.is_dense_in(CHANNELS_LAST), "miopen_igemm", 107, miopenConvolutionAlgoImplicitGEMM, 0),
            (winograd, "miopen_winograd", 84, miopenConvolutionAlgoWinograd, 0),
            (planar, "miopen_gemm", 91, miopenConvolutionAlgoGEMM, im2col),
            (true, "naive_conv", Miopen::NAIVE_SOLUTION, miopenConvolutionAlgoDirect, 0),
        ]
        .into_iter()
        .filter(|&(applies, ..)| applies)
        .map(|(_, kernel, solution_id, algorithm, workspace_size)| {
            (kernel, miopenConvSolution_t { time: 1.0, workspace_size, solution_id, algorithm })
        })
        .collect()
    }

    fn solution(&self, state: &State, id: u64) -> Outcome<(&'static str, miopenConvSolution_t)> {
        let found = self.solutions(state).into_iter().find(|(_, solution)| solution.solution_id == id);
        found.map_or_else(|| misuse(miopenStatusBadParm, format!("solution {id} was not offered for this problem")), Ok)
    }

    unsafe fn convolve(&self, weights: usize, input: usize, output: usize) {
        let ([outputs, channels, taps_y, taps_x], [_, _, height, width]) = (self.weights.shape, self.input.shape);
        let (Window { padding, stride, dilation, groups }, [_, _, out_height, out_width]) =
            (self.window, self.output.shape);
        let weights = self.weights.permuted(CHANNELS_LAST).read(weights);
        let input = self.input.permuted(CHANNELS_LAST).read(input);
        self.output.permuted(CHANNELS_LAST).write(output, |index| {
            let (channel, pixel) = (index % outputs, index / outputs);
            let (image, y, x) = (pixel / out_width / out_height, pixel / out_width % out_height, pixel % out_width);
            let group = channel / (outputs / groups);
            let product = |tap: usize| {
                let y = (y * stride[0] + tap / taps_x * dilation[0]).checked_sub(padding[0]).filter(|&y| y < height)?;
                let x = (x * stride[1] + tap % taps_x * dilation[1]).checked_sub(padding[1]).filter(|&x| x < width)?;
                let from = (((image * height + y) * width + x) * groups + group) * channels;
                Some(dot(
                    &input[from..][..channels],
                    &weights[(channel * taps_y * taps_x + tap) * channels..][..channels],
                ))
            };
            (0..taps_y * taps_x).filter_map(product).sum()
        });
    }
}

pub unsafe extern "C" fn miopenConvolutionForwardGetSolutionCount(
    handle: miopenHandle_t,
    weights: miopenTensorDescriptor_t,
    input: miopenTensorDescriptor_t,
    conv: miopenConvolutionDescriptor_t,
    output: miopenTensorDescriptor_t,
    count: *mut usize,
) -> miopenStatus_t {
    call("miopenConvolutionForwardGetSolutionCount", |state| {
        put(count, || Ok(Problem::new(state, handle, conv, [weights, input, output])?.solutions(state).len()))
    })
}

pub unsafe extern "C" fn miopenConvolutionForwardGetSolution(
    handle: miopenHandle_t,
    weights: miopenTensorDescriptor_t,
    input: miopenTensorDescriptor_t,
    conv: miopenConvolutionDescriptor_t,
    output: miopenTensorDescriptor_t,
    most: usize,
    count: *mut usize,
    solutions: *mut miopenConvSolution_t,
) -> miopenStatus_t {
    call("miopenConvolutionForwardGetSolution", |state| {
        let offered = Problem::new(state, handle, conv, [weights, input, output])?.solutions(state);
        for (index, &(_, solution)) in offered.iter().enumerate().take(most) {
            put(solutions.wrapping_add(index), || Ok(solution))?;
        }
        put(count, || Ok(offered.len().min(most)))
    })
}

pub unsafe extern "C" fn miopenConvolutionForwardCompileSolution(
    handle: miopenHandle_t,
    weights: miopenTensorDescriptor_t,
    input: miopenTensorDescriptor_t,
    conv: miopenConvolutionDescriptor_t,
    output: miopenTensorDescriptor_t,
    id: u64,
) -> miopenStatus_t {
    call("miopenConvolutionForwardCompileSolution", |state| {
        Problem::new(state, handle, conv, [weights, input, output])?.solution(state, id).map(drop)
    })
}

pub unsafe extern "C" fn miopenConvolutionForwardImmediate(
    handle: miopenHandle_t,
    weights: miopenTensorDescriptor_t,
    w: *const c_void,
    input: miopenTensorDescriptor_t,
    x: *const c_void,
    conv: miopenConvolutionDescriptor_t,
    output: miopenTensorDescriptor_t,
    y: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    id: u64,
) -> miopenStatus_t {
    call("miopenConvolutionForwardImmediate", |state| {
        let problem = Problem::new(state, handle, conv, [weights, input, output])?;
        let (kernel, solution) = problem.solution(state, id)?;
        if workspace_bytes < solution.workspace_size {
            let why =
                format!("solution {id} needs {} bytes of workspace, not {workspace_bytes}", solution.workspace_size);
            return misuse(miopenStatusBadParm, why);
        }
        if solution.algorithm == miopenConvolutionAlgoGEMM {
            state.require_tensile(problem.device, miopenStatusUnknownError)?;
        }
        let (w, x, y, workspace) = (w.addr(), x.addr(), y.addr(), workspace.addr());
        let operands = &[
            ("output", y..y + problem.output.bytes()),
            ("weights", w..w + problem.weights.bytes()),
            ("input", x..x + problem.input.bytes()),
            ("workspace", workspace..workspace + workspace_bytes),
        ];
        let job = Job { kernel, device: problem.device, stream: problem.stream, operands };
        state.submit_job(job, miopenStatusBadParm, move || problem.convolve(w, x, y))
    })
}
