//! hipBLASLt's matrix product, with its epilogue.

use std::ffi::{c_int, c_void};

use roctane_hip_sys::hipStream_t;
use roctane_miopen_sys::*;

use super::{library_call, put};
use crate::state::{Array, Element, Job, LtProduct, Object, Outcome, State, dot, misuse};

const INVALID: hipblasStatus_t = HIPBLAS_STATUS_INVALID_VALUE;
/// What the real handle takes from `hipMalloc`.
const HANDLE_BYTES: usize = 25 << 20;
/// The one algorithm needs this much workspace for a sum of over `LONG_SUM` terms, as one that splits sums does.
const WORKSPACE: usize = 8 << 10;
const LONG_SUM: usize = 64;
const ALGORITHM: [u8; 16] = *b"a simulated one.";

fn call(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> hipblasStatus_t {
    library_call(name, HIPBLAS_STATUS_INTERNAL_ERROR, body)
}

fn unknown<T>(what: &str) -> Outcome<T> {
    misuse(INVALID, format!("the {what} was destroyed, or never created"))
}

fn device_of(state: &State, handle: hipblasLtHandle_t) -> Outcome<usize> {
    let Some(Object::HipblasLt { device }) = state.object(handle) else { return unknown("handle") };
    Ok(device)
}

/// `[batch, 1, columns, rows]`, as it is stored.
fn array_of(state: &State, layout: hipblasLtMatrixLayout_t) -> Outcome<Array> {
    let Some(Object::LtLayout(array)) = state.object(layout) else { return unknown("layout") };
    Ok(array)
}

fn product_of(state: &State, product: hipblasLtMatmulDesc_t) -> Outcome<LtProduct> {
    let Some(Object::LtProduct(product)) = state.object(product) else { return unknown("descriptor") };
    Ok(product)
}

fn limit_of(state: &State, limits: hipblasLtMatmulPreference_t) -> Outcome<usize> {
    let Some(Object::LtLimit(bytes)) = state.object(limits) else { return unknown("preference") };
    Ok(bytes)
}

/// Replaces or destroys an object whose kind has been checked.
fn replace<T>(state: &mut State, pointer: *mut T, to: Option<Object>) -> Outcome {
    state.set_object(pointer, |_| true, to, INVALID)
}

unsafe fn read<T: Copy>(value: *const c_void, bytes: usize) -> Outcome<T> {
    match value.cast::<T>().as_ref() {
        Some(value) if bytes == size_of::<T>() => Ok(*value),
        _ => misuse(INVALID, format!("the attribute takes {} bytes, not {bytes}", size_of::<T>())),
    }
}

fn element(dtype: hipDataType) -> Outcome<Element> {
    match dtype {
        HIP_R_32F => Ok(Element::F32),
        HIP_R_16F => Ok(Element::F16),
        HIP_R_16BF => Ok(Element::BF16),
        HIP_R_8F_E4M3 => Ok(Element::E4M3),
        _ => misuse(INVALID, format!("the type {dtype} is not simulated")),
    }
}

pub unsafe extern "C" fn hipblasLtCreate(handle: *mut hipblasLtHandle_t) -> hipblasStatus_t {
    call("hipblasLtCreate", |state| {
        let has_room = |&device: &usize| {
            state.devices[device].spec.memory.saturating_sub(state.counts.memory_by_device[device].live) >= HANDLE_BYTES
        };
        let Some(device) = state.working().ok().filter(has_room) else {
            return misuse(INVALID, "hipMalloc would fail, and hipBLASLt would end the process");
        };
        put(handle, || Ok(state.create_object(Object::HipblasLt { device })))
    })
}

pub unsafe extern "C" fn hipblasLtDestroy(handle: hipblasLtHandle_t) -> hipblasStatus_t {
    call("hipblasLtDestroy", |state| match state.devices[device_of(state, handle)?].fault {
        Some(_) => misuse(INVALID, "hipFree would fail, and hipBLASLt would end the process"),
        None => replace(state, handle, None),
    })
}

pub unsafe extern "C" fn hipblasLtGetVersion(handle: hipblasLtHandle_t, version: *mut c_int) -> hipblasStatus_t {
    call("hipblasLtGetVersion", |state| put(version, || device_of(state, handle).map(|_| 100_100)))
}

pub unsafe extern "C" fn hipblasLtMatrixLayoutCreate(
    layout: *mut hipblasLtMatrixLayout_t,
    dtype: hipDataType,
    rows: u64,
    columns: u64,
    pitch: i64,
) -> hipblasStatus_t {
    call("hipblasLtMatrixLayoutCreate", |state| {
        if rows.min(columns) == 0 || pitch < rows as i64 {
            return misuse(INVALID, format!("{rows} by {columns} cannot have the leading dimension {pitch}"));
        }
        let (shape, strides) = ([1, 1, columns as usize, rows as usize], [0, 0, pitch as usize, 1]);
        put(layout, || Ok(state.create_object(Object::LtLayout(Array { element: element(dtype)?, shape, strides }))))
    })
}

pub unsafe extern "C" fn hipblasLtMatrixLayoutDestroy(layout: hipblasLtMatrixLayout_t) -> hipblasStatus_t {
    call("hipblasLtMatrixLayoutDestroy", |state| array_of(state, layout).and_then(|_| replace(state, layout, None)))
}

pub unsafe extern "C" fn hipblasLtMatrixLayoutSetAttribute(
    layout: hipblasLtMatrixLayout_t,
    attribute: hipblasLtMatrixLayoutAttribute_t,
    value: *const c_void,
    bytes: usize,
) -> hipblasStatus_t {
    call("hipblasLtMatrixLayoutSetAttribute", |state| {
        let mut array = array_of(state, layout)?;
        match attribute {
            HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT => array.shape[0] = read::<i32>(value, bytes)? as usize,
            HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET => array.strides[0] = read::<i64>(value, bytes)? as usize,
            _ => return misuse(INVALID, format!("the attribute {attribute} is not simulated")),
        }
        replace(state, layout, Some(Object::LtLayout(array)))
    })
}

pub unsafe extern "C" fn hipblasLtMatmulDescCreate(
    product: *mut hipblasLtMatmulDesc_t,
    sum_type: hipblasComputeType_t,
    scale_type: hipDataType,
) -> hipblasStatus_t {
    call("hipblasLtMatmulDescCreate", |state| match (sum_type, scale_type) {
        (HIPBLAS_COMPUTE_32F, HIP_R_32F) => {
            put(product, || Ok(state.create_object(Object::LtProduct(LtProduct::default()))))
        }
        _ => misuse(INVALID, "only exact sums in f32 are simulated"),
    })
}

pub unsafe extern "C" fn hipblasLtMatmulDescDestroy(product: hipblasLtMatmulDesc_t) -> hipblasStatus_t {
    call("hipblasLtMatmulDescDestroy", |state| product_of(state, product).and_then(|_| replace(state, product, None)))
}

pub unsafe extern "C" fn hipblasLtMatmulDescSetAttribute(
    descriptor: hipblasLtMatmulDesc_t,
    attribute: hipblasLtMatmulDescAttributes_t,
    value: *const c_void,
    bytes: usize,
) -> hipblasStatus_t {
    call("hipblasLtMatmulDescSetAttribute", |state| {
        let mut product = product_of(state, descriptor)?;
        let is_transposed = || match read(value, bytes)? {
            operation @ (HIPBLAS_OP_N | HIPBLAS_OP_T) => Ok(operation == HIPBLAS_OP_T),
            other => misuse(INVALID, format!("{other} is no operation")),
        };
        match attribute {
            HIPBLASLT_MATMUL_DESC_TRANSA => product.transposed[0] = is_transposed()?,
            HIPBLASLT_MATMUL_DESC_TRANSB => product.transposed[1] = is_transposed()?,
            HIPBLASLT_MATMUL_DESC_EPILOGUE => match read(value, bytes)? {
                HIPBLASLT_EPILOGUE_DEFAULT => product.epilogue = 0,
                steps @ (2 | 4 | 6 | 32 | 36) => product.epilogue = steps,
                other => return misuse(INVALID, format!("the epilogue {other} is not simulated")),
            },
            HIPBLASLT_MATMUL_DESC_BIAS_POINTER => product.bias = read(value, bytes)?,
            HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER => product.scales[0] = read(value, bytes)?,
            HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER => product.scales[1] = read(value, bytes)?,
            HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE => product.bias_element = Some(element(read(value, bytes)?)?),
            _ => return misuse(INVALID, format!("the attribute {attribute} is not simulated")),
        }
        replace(state, descriptor, Some(Object::LtProduct(product)))
    })
}

pub unsafe extern "C" fn hipblasLtMatmulPreferenceCreate(limits: *mut hipblasLtMatmulPreference_t) -> hipblasStatus_t {
    call("hipblasLtMatmulPreferenceCreate", |state| put(limits, || Ok(state.create_object(Object::LtLimit(0)))))
}

pub unsafe extern "C" fn hipblasLtMatmulPreferenceDestroy(limits: hipblasLtMatmulPreference_t) -> hipblasStatus_t {
    call("hipblasLtMatmulPreferenceDestroy", |state| limit_of(state, limits).and_then(|_| replace(state, limits, None)))
}

pub unsafe extern "C" fn hipblasLtMatmulPreferenceSetAttribute(
    limits: hipblasLtMatmulPreference_t,
    attribute: hipblasLtMatmulPreferenceAttributes_t,
    value: *const c_void,
    bytes: usize,
) -> hipblasStatus_t {
    call("hipblasLtMatmulPreferenceSetAttribute", |state| match (limit_of(state, limits)?, attribute) {
        (_, HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) => {
            replace(state, limits, Some(Object::LtLimit(read(value, bytes)?)))
        }
        _ => misuse(INVALID, format!("the attribute {attribute} is not simulated")),
    })
}

/// A product whose descriptors agree. The factors are `[batch, 1, rows or columns of the result, depth]`.
struct Problem {
    device: usize,
    product: LtProduct,
    factors: [Array; 2],
    result: Array,
    workspace: usize,
}

impl Problem {
    fn new(
        state: &State,
        handle: hipblasLtHandle_t,
        product: hipblasLtMatmulDesc_t,
        layouts: [hipblasLtMatrixLayout_t; 4],
    ) -> Outcome<Self> {
        let (device, product) = (device_of(state, handle)?, product_of(state, product)?);
        if !state.devices[device].spec.has_hipblaslt_file() {
            return misuse(INVALID, "hipBLASLt has no Tensile file for the chip");
        }
        let [a, b, c, d] = layouts.map(|layout| array_of(state, layout));
        let depth_last = |array: Array, is_so: bool| if is_so { array } else { array.permuted([0, 1, 3, 2]) };
        let (a, b, result) = (depth_last(a?, product.transposed[0]), depth_last(b?, !product.transposed[1]), d?);
        let ([batch, _, n, m], k) = (result.shape, a.shape[3]);
        let is_scaled = product.scales != [0; 2];
        if is_scaled && (product.scales.contains(&0) || product.transposed != [true, false]) {
            return misuse(INVALID, "only fp8 with both scales, and with the first factor transposed, is simulated");
        }
        let factors = if is_scaled { Element::E4M3 } else { result.element };
        let same_type = [a.element, b.element] == [factors; 2]
            && product.bias_element.is_none_or(|bias| bias == result.element)
            && result.element != Element::E4M3;
        if c? != result || !same_type || (a.shape, b.shape) != ([batch, 1, m, k], [batch, 1, n, k]) {
            return misuse(INVALID, "the layouts do not make a product of one type");
        }
        if product.epilogue & HIPBLASLT_EPILOGUE_BIAS != 0 && product.bias == 0 {
            return misuse(INVALID, "the epilogue has a bias, and its pointer is null");
        }
        Ok(Self { device, product, factors: [a, b], result, workspace: if k > LONG_SUM { WORKSPACE } else { 0 } })
    }
}

#[rustfmt::skip]
pub unsafe extern "C" fn hipblasLtMatmulAlgoGetHeuristic(
    handle: hipblasLtHandle_t, product: hipblasLtMatmulDesc_t,
    a: hipblasLtMatrixLayout_t, b: hipblasLtMatrixLayout_t, c: hipblasLtMatrixLayout_t, d: hipblasLtMatrixLayout_t,
    limits: hipblasLtMatmulPreference_t, most: c_int, results: *mut hipblasLtMatmulHeuristicResult_t, count: *mut c_int,
) -> hipblasStatus_t {
    call("hipblasLtMatmulAlgoGetHeuristic", |state| {
        let (problem, limit) = (Problem::new(state, handle, product, [a, b, c, d])?, limit_of(state, limits)?);
        let has_kernel = problem.product.epilogue == 0 || state.libraries.epilogues;
        let offers = most > 0 && has_kernel && problem.workspace <= limit;
        if offers {
            let algo = hipblasLtMatmulAlgo_t { data: ALGORITHM, max_workspace_bytes: limit };
            put(results, || Ok(hipblasLtMatmulHeuristicResult_t { algo, workspaceSize: problem.workspace, ..Default::default() }))?;
        }
        put(count, || Ok(offers.into()))
    })
}

#[rustfmt::skip]
pub unsafe extern "C" fn hipblasLtMatmul(
    handle: hipblasLtHandle_t, product: hipblasLtMatmulDesc_t, alpha: *const c_void,
    a: *const c_void, a_layout: hipblasLtMatrixLayout_t, b: *const c_void, b_layout: hipblasLtMatrixLayout_t,
    beta: *const c_void,
    c: *const c_void, c_layout: hipblasLtMatrixLayout_t, d: *mut c_void, d_layout: hipblasLtMatrixLayout_t,
    algorithm: *const hipblasLtMatmulAlgo_t, scratch: *mut c_void, scratch_bytes: usize, stream: hipStream_t,
) -> hipblasStatus_t {
    call("hipblasLtMatmul", |state| {
        let Problem { device, product, factors: [left, right], result, workspace } =
            Problem::new(state, handle, product, [a_layout, b_layout, c_layout, d_layout])?;
        if algorithm.as_ref().is_none_or(|algorithm| algorithm.data != ALGORITHM) || scratch_bytes < workspace {
            return misuse(INVALID, "the algorithm was not offered, or lacks its workspace");
        }
        let (alpha, beta, has) = (read::<f32>(alpha, 4)?, read::<f32>(beta, 4)?, move |step| product.epilogue & step != 0);
        let ([_, _, n, m], k, [a, b, c, d]) = (result.shape, left.shape[3], [a, b, c, d].map(<*const c_void>::addr));
        let line = Array { shape: [1, 1, 1, m], ..result };
        let if_read = |is_read: bool, start: usize, array: Array| start..start + usize::from(is_read) * array.bytes();
        let one = Array { element: Element::F32, shape: [1; 4], strides: [1; 4] };
        let operands = &[
            ("result", d..d + result.bytes()),
            ("first matrix", a..a + left.bytes()),
            ("second matrix", b..b + right.bytes()),
            ("addend", if_read(beta != 0.0 && c != d, c, result)),
            ("bias", if_read(has(HIPBLASLT_EPILOGUE_BIAS), product.bias, line)),
            ("first scale", if_read(product.scales[0] != 0, product.scales[0], one)),
            ("second scale", if_read(product.scales[1] != 0, product.scales[1], one)),
            ("workspace", scratch.addr()..scratch.addr() + scratch_bytes),
        ];
        let job = Job { kernel: "hipblaslt_matmul", device, stream: state.stream(stream)?, operands };
        let precision = state.libraries.precision();
        state.submit_job(job, INVALID, move || {
            let (left, right) = (precision(left.read(a)), right.read(b));
            let addend = (beta != 0.0).then(|| result.read(c));
            let bias = has(HIPBLASLT_EPILOGUE_BIAS).then(|| line.read(product.bias));
            let alpha = product.scales.iter().filter(|&&at| at != 0).fold(alpha, |alpha, &at| alpha * one.read(at)[0]);
            result.write(d, |index| {
                let x = alpha * dot(&left[(index / m / n * m + index % m) * k..][..k], &right[index / m * k..][..k])
                    + addend.as_ref().map_or(0.0, |addend| beta * addend[index])
                    + bias.as_ref().map_or(0.0, |bias| bias[index % m]);
                match (has(HIPBLASLT_EPILOGUE_RELU), has(HIPBLASLT_EPILOGUE_GELU)) {
                    (true, _) => x.max(0.0),
                    (_, true) => 0.5 * x * (1.0 + (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh()),
                    _ => x,
                }
            });
        })
    })
}
