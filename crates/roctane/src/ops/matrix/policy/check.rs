//! A library's first products, whose results are known. They show kernels of another chip, and f32 rounded to TF32.

use super::problem::Problem;
use super::route;
use crate::driver::{Blas, GemmLibrary, Opened};
use crate::ops::matrix::dense::Dense;
use crate::{DType, Device, Ending, Error, Result, Unary, bf16, f16};

const ROWS: usize = 64;
const DEPTH: usize = 80;
const COLUMNS: usize = 48;
/// A fault is wrong by at least 1. RDNA3 is wrong by about a millionth where signs differ.
const TOLERANCE: f32 = 0.25;

/// A matrix's value at a row and a column.
type Values<'a> = &'a dyn Fn(usize, usize) -> f32;

fn bytes(dtype: DType, [rows, columns]: [usize; 2], value: Values) -> Vec<u8> {
    let values = (0..rows * columns).map(|index| value(index / columns, index % columns));
    match dtype {
        DType::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        // Small integers, whose codes are those of f16 with a bias that is 8 less.
        DType::F8E4M3 => {
            let code = |bits: u16| (bits >> 8 & 0x80 | (bits & 0x7fff) >> 7) as u8;
            values.map(|value| code(f16::from_f32(value / 256.0).to_bits())).collect()
        }
        DType::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    }
}

fn widen(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        DType::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

impl Device {
    /// Multiplies in both layouts of weights, with all that an epilogue can do exactly. Every value is an integer
    /// that its type holds. The inner error says what the library did wrong.
    pub(super) fn check_library(
        &self,
        library: Blas,
        opened: &Opened<dyn GemmLibrary>,
        factors: DType,
    ) -> Result<Result<(), String>> {
        let is_fp8 = factors == DType::F8E4M3;
        let (dtype, most, scale) = if is_fp8 { (DType::BF16, 15, 2.0) } else { (factors, 30, 1.0) };
        // In f32, both factors have values that need more bits than TF32 keeps.
        let long = |is_long: bool| if is_long && dtype == DType::F32 { 4096.0 } else { 0.0 };
        let left = |row: usize, k: usize| {
            ((row * 37 + k * k * 5 + row * k) % (2 * most + 1)) as f32 - most as f32 + long(k == 0)
        };
        let right = |k: usize, column: usize| match (k + DEPTH - column * 5 % DEPTH) % DEPTH {
            0 => 1.0 + long(k == 5),
            11 => -2.0,
            _ => 0.0,
        };
        let (bias, residual) = (|_, column| (column % 7) as f32, |row, column| ((row + 3 * column) % 11) as f32);
        let upload = |dtype, shape: [usize; 2], value: Values| {
            self.tensor_from_bytes(&bytes(dtype, shape, value), &[1, shape[0], shape[1]], dtype)
        };
        let (input, addend) = (upload(factors, [ROWS, DEPTH], &left)?, upload(dtype, [ROWS, COLUMNS], &residual)?);
        let row = upload(dtype, [1, COLUMNS], &bias)?.broadcast_to(&addend.shape)?;
        let by_columns = upload(factors, [COLUMNS, DEPTH], &|column, k| right(k, column))?.permute(&[0, 2, 1])?;
        // The libraries take fp8 weights in one layout only.
        let second = if is_fp8 { by_columns.clone() } else { upload(factors, [DEPTH, COLUMNS], &right)? };
        let scales =
            is_fp8.then(|| upload(DType::F32, [1, 5], &|_, at| if at == 0 { scale } else { 1.0 })).transpose()?;
        let biased = Ending { scale: scales.as_ref(), ..Ending::new().bias(&row) };
        let cases = [(by_columns, biased.activation(Unary::Relu)), (second, biased.residual(&addend))];

        for (weights, ending) in &cases {
            let output = upload(dtype, [ROWS, COLUMNS], &|_, _| f32::NAN)?;
            let product = Dense { left: &input, right: weights, output: &output, ending: *ending };
            let offer = |gemm: &_| opened.algorithm(gemm).map_err(|error| error.to_string());
            let calls = route::calls(library, &Problem::of(&product), self.chip(), offer);
            let unchecked = |why| Error::invalid("matmul", format!("{} failed its check: {why}", opened.identity()));
            let call = calls.map_err(unchecked)?[0];
            self.call_library_for(&product, &call)?;
            let steps = call.gemm.epilogue;
            let expected = |row: usize, column: usize| {
                let term = |is_added: bool, value: Values| if is_added { value(row, column) } else { 0.0 };
                let sum: f32 = (0..DEPTH).map(|k| left(row, k) * right(k, column)).sum();
                let sum = scale * sum + term(steps.bias, &bias) + term(steps.residual, &residual);
                if steps.activation.is_some() { sum.max(0.0) } else { sum }
            };
            let mut found = vec![0; output.len() * dtype.size()];
            self.download(&output.buffer, 0, &mut found)?;
            let is_right =
                |(index, value)| (widen(dtype, value) - expected(index / COLUMNS, index % COLUMNS)).abs() <= TOLERANCE;
            if !found.chunks(dtype.size()).enumerate().all(is_right) {
                return Ok(Err(format!("{} gives a wrong result on a known product", opened.identity())));
            }
        }
        Ok(Ok(()))
    }
}
