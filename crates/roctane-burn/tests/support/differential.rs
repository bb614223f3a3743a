//! Runs one function on the device and on the CPU backend, from the same seeded inputs, and compares what it records.

use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::kind::Basic;

/// Records each tensor under its own source text.
macro_rules! check {
    ($case:ident: $($tensor:expr),+ $(,)?) => {{$(
        let tensor = $tensor;
        $case.record(stringify!($tensor), tensor.into_data());
    )+}};
}

/// Records the result of each method, called on a clone of the tensor.
macro_rules! each {
    ($case:ident, $tensor:ident: $($method:ident($($argument:expr),*)),+ $(,)?) => {
        check!($case: $($tensor.clone().$method($($argument.clone()),*)),+)
    };
}

pub struct Case {
    pub device: Device,
    /// The type under test. The reference computes 16-bit floats in f32, which holds their inputs exactly.
    pub dtype: DType,
    /// Tells apart the records of a loop.
    pub label: String,
    state: u64,
    records: Vec<(String, TensorData)>,
}

impl Case {
    pub fn record(&mut self, name: &str, data: TensorData) {
        self.records.push((format!("{name} {}", self.label), data));
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.state = self.state.wrapping_mul(0x2545_f491_4f6c_dd1d).wrapping_add(0x9e37_79b9);
        (self.state >> 33) as usize % bound
    }

    fn draws(&mut self, count: usize, range: Range<i64>) -> Vec<i64> {
        (0..count).map(|_| range.start + self.below((range.end - range.start) as usize) as i64).collect()
    }

    /// The data as a tensor that is row-major, or has its axes the other way round in memory, or lies in a larger one.
    pub fn tensor<const D: usize, K: Basic>(&mut self, data: TensorData, dtype: DType) -> Tensor<D, K> {
        let tensor = Tensor::<D, K>::from_data(data, (&self.device, dtype));
        let (axis, reversed) = (self.below(D), std::array::from_fn(|axis| D - 1 - axis));
        match self.below(3) {
            _ if tensor.shape().num_elements() == 0 => tensor,
            0 => tensor,
            1 => {
                Tensor::<D, K>::from_data(tensor.permute(reversed).into_data(), (&self.device, dtype)).permute(reversed)
            }
            _ => Tensor::cat(vec![tensor.clone().narrow(axis, 0, 1), tensor], axis).slice_dim(axis, 1..),
        }
    }

    /// Thirty-seconds from -2 up to 2, which every float type holds.
    pub fn floats<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let values = self.draws(shape.iter().product(), -64..64).into_iter().map(|step| step as f64 / 32.0);
        self.tensor(TensorData::new(values.collect(), shape), self.dtype)
    }

    /// As [`floats`](Self::floats), with NaN, infinities, zeros and halves in a third of the places.
    pub fn specials<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        const SPECIAL: [f64; 8] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.0, 0.5, -1.5, 2.5, 1.0];
        let value = |_| SPECIAL.get(self.below(24)).copied().unwrap_or_else(|| (self.below(127) as f64 - 63.0) / 32.0);
        let values = (0..shape.iter().product()).map(value).collect();
        self.tensor(TensorData::new(values, shape), self.dtype)
    }

    /// Of the type under test, and so without the negative part of `range` if that is unsigned.
    pub fn integers<const D: usize>(&mut self, shape: [usize; D], range: Range<i64>) -> Tensor<D, Int> {
        let start = if self.dtype.is_uint() { range.start.max(0) } else { range.start };
        let values = self.draws(shape.iter().product(), start..range.end);
        self.tensor(TensorData::new(values, shape), self.dtype)
    }

    pub fn indices<const D: usize>(&mut self, shape: [usize; D], bound: usize) -> Tensor<D, Int> {
        let (values, dtype) =
            (self.draws(shape.iter().product(), 0..bound as i64), [DType::I32, DType::I64][self.below(2)]);
        self.tensor(TensorData::new(values, shape), dtype)
    }

    pub fn truths<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D, Bool> {
        self.indices(shape, 2).bool()
    }

    /// Records `op`'s result, and the gradient of each operand for a seeded weighting of that result.
    pub fn differentiate<const D: usize, const R: usize, const N: usize>(
        &mut self,
        name: &str,
        operands: [Tensor<D>; N],
        op: impl FnOnce([Tensor<D>; N]) -> Tensor<R>,
    ) {
        let operands = operands.map(|operand| operand.autodiff().require_grad());
        let result = op(operands.clone());
        self.record(name, result.to_data());
        let gradients = (self.floats(result.dims()).autodiff() * result).sum().backward();
        for (i, operand) in operands.iter().enumerate() {
            self.record(&format!("gradient {i} of {name}"), operand.grad(&gradients).expect(name).into_data());
        }
    }
}

/// The most that an element may be off, as a share of its own size plus the typical one.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-6,
        DType::F16 => 1e-2,
        DType::BF16 => 5e-2,
        _ => 1e-4,
    }
}

fn difference(actual: &TensorData, expected: &TensorData, [own, reference]: [DType; 2]) -> Option<String> {
    // Backends differ in the types of indices and truth values, so only the type under test is held to.
    let same_type = !(own.is_float() && expected.dtype() == reference) || [own, reference].contains(&actual.dtype());
    if actual.shape() != expected.shape() || !same_type || actual.dtype().is_float() != expected.dtype().is_float() {
        return Some(format!(
            "{} {:?}, not {} {:?}",
            actual.shape(),
            actual.dtype(),
            expected.shape(),
            expected.dtype()
        ));
    }
    if !expected.dtype().is_float() {
        let read = |data: &TensorData| match data.dtype() {
            DType::U64 => data.iter::<u64>().map(i128::from).collect::<Vec<_>>(),
            _ => data.iter::<i64>().map(i128::from).collect(),
        };
        let wrong = read(actual).into_iter().zip(read(expected)).enumerate().find(|(_, (a, e))| a != e);
        return wrong.map(|(i, (a, e))| format!("element {i} is {a}, not {e}"));
    }
    let rounded = expected.clone().convert_dtype(actual.dtype());
    let mut sizes: Vec<f64> = rounded.iter::<f64>().map(f64::abs).filter(|size| size.is_finite()).collect();
    sizes.sort_by(f64::total_cmp);
    let (typical, tolerance) =
        (sizes.get(sizes.len() * 3 / 4).map_or(0.0, |size| size.max(0.1)), tolerance(actual.dtype()));
    let near = |a: f64, e: f64| match e.is_finite() {
        true => (a - e).abs() <= tolerance * (e.abs() + typical),
        false => a == e || (a.is_nan() && e.is_nan()),
    };
    let wrong = actual.iter::<f64>().zip(rounded.iter::<f64>()).enumerate().find(|&(_, (a, e))| !near(a, e));
    wrong.map(|(i, (a, e))| format!("element {i} is {a}, not {e}"))
}

/// Checks that `test` records the same on the device as on the CPU, in each of `dtypes`.
pub fn agree(dtypes: &[DType], test: fn(&mut Case)) {
    let mut problems = Vec::new();
    for (seed, &own) in dtypes.iter().enumerate() {
        let reference = if matches!(own, DType::F16 | DType::BF16) { DType::F32 } else { own };
        let [expected, actual] = [(Device::flex(), reference), (super::device(), own)].map(|(device, dtype)| {
            let mut case = Case { device, dtype, label: String::new(), state: 77 + seed as u64, records: Vec::new() };
            test(&mut case);
            case.records
        });
        assert!(!actual.is_empty() && actual.len() == expected.len());
        for ((name, actual), (_, expected)) in actual.iter().zip(&expected) {
            problems.extend(difference(actual, expected, [own, reference]).map(|how| format!("{own:?} {name}: {how}")));
        }
    }
    assert!(problems.is_empty(), "{} results differ:\n{}", problems.len(), problems.join("\n"));
}

#[test]
fn a_wrong_value_shape_or_type_is_a_difference() {
    let differs = |actual: TensorData, expected: TensorData| difference(&actual, &expected, [DType::F32; 2]).is_some();
    assert!(!differs([1.0f32, f32::NAN].into(), [1.00001f32, f32::NAN].into()));
    assert!(differs([1.0f32].into(), [1.001f32].into()) && differs([f32::NAN].into(), [1.0f32].into()));
    assert!(differs([1.0f32].into(), [f32::INFINITY].into()) && differs([[1.0f32]].into(), [1.0f32].into()));
    assert!(differs([1.0f64].into(), [1.0f32].into()) && differs([i64::MAX].into(), [i64::MAX - 1].into()));
}
