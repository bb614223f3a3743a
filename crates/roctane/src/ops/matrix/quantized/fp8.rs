//! Products whose rows are rounded to fp8 too: which chips have them, the op of `fp8.hip`, and the check of the unit.

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};

use super::format::{Format, RUN};
use super::weights::Lines;
use crate::ops::launch::{THREADS, int};
use crate::ops::matrix::dense::Dense;
use crate::ops::matrix::unit::MatrixUnit;
use crate::{Chip, DType, Decision, Device, DeviceOptions, Ending, Result, Tensor, bf16};

const OP: &str = "quantized_matmul";

/// The floats that `round_rows` has for its scales, before the peaks.
const SCALES: usize = 8;

/// What multiplies fp8 faster than 16 bits on a chip.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fp8Unit {
    /// The instruction of `fp8.h`, and so a library too.
    Builtin,
    /// Only instructions that the vendor's library has. That of `fp8.h` is emulated in f16.
    Library,
}

impl Fp8Unit {
    pub fn of(chip: &Chip) -> Option<Self> {
        let capability = chip.arch().strip_prefix("sm_").and_then(|digits| digits.parse::<u32>().ok());
        match (MatrixUnit::of(chip, DType::BF16), chip.arch(), capability) {
            (MatrixUnit::WmmaRdna4, ..) | (MatrixUnit::Mfma, "gfx940" | "gfx941" | "gfx942" | "gfx950", _) => {
                Some(Self::Builtin)
            }
            (.., Some(89 | 120..)) => Some(Self::Builtin),
            (.., Some(90..)) => Some(Self::Library),
            _ => None,
        }
    }
}

/// Whether a device rounds rows to fp8.
#[derive(Default)]
pub(crate) struct Fp8Rows {
    wanted: bool,
    unit_works: OnceLock<bool>,
}

impl Fp8Rows {
    pub fn new(options: &DeviceOptions) -> Self {
        Self { wanted: options.fp8_activations.unwrap_or(false), ..Self::default() }
    }

    pub fn decision(&self, chip: &Chip) -> Decision {
        let (choice, reason) = match (self.wanted, Fp8Unit::of(chip)) {
            (false, _) => ("off", "they lose precision, and were not asked for"),
            (true, None) => ("off", "they were asked for, but this chip is no faster in fp8"),
            (true, Some(_)) => ("on", "they were asked for"),
        };
        Decision::new("fp8 activations", choice, reason)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RoundArgs {
    input: u64,
    row_stride: i64,
    codes: u64,
    weight_scale: u64,
    scales: u64,
    peaks: u64,
    runs: i32,
    row_runs: i32,
}

impl Device {
    /// The unit for rows that are rounded to fp8, if those were asked for and it works.
    pub(super) fn fp8_unit(&self) -> Result<Option<Fp8Unit>> {
        let rows = &self.context.products.fp8_rows;
        let unit = rows.wanted.then(|| Fp8Unit::of(self.chip())).flatten();
        // A library has a check of its own.
        if unit != Some(Fp8Unit::Builtin) {
            return Ok(unit);
        }
        if rows.unit_works.get().is_none() {
            // As weights, the check's few buffers leave the working memory and any plan untouched.
            let works = self.unplanned().for_weights().multiplies_fp8_correctly()?;
            if rows.unit_works.set(works).is_ok() && !works {
                tracing::warn!("{self}: the matrix unit gives wrong fp8 products, so activations keep 16 bits");
            }
        }
        Ok(unit.filter(|_| rows.unit_works.get() == Some(&true)))
    }

    /// A known product of small integers. It has -0 among its weights, which one chip's fp8 takes for a NaN.
    fn multiplies_fp8_correctly(&self) -> Result<bool> {
        const SIDE: usize = 128;
        const CODES: [(u8, f32); 4] = [(0x38, 1.0), (0xc0, -2.0), (0x80, 0.0), (0x00, 0.0)];
        if self.matrix_unit(DType::BF16)? == MatrixUnit::Fma {
            return Ok(false);
        }
        let left = |row: usize, k: usize| ((row * 37 + k * k * 5 + row * k) % 31) as f32 - 15.0;
        let weight = |line: usize, k: usize| CODES[((k + line * 5) % SIDE / 2).min(2 + k % 2)];
        let places = || (0..SIDE * SIDE).map(|index| (index / SIDE, index % SIDE));
        let rows: Vec<_> = places().flat_map(|(row, k)| bf16::from_f32(left(row, k)).to_le_bytes()).collect();
        let codes: Vec<_> = places().map(|(line, k)| weight(line, k).0).collect();
        let codes = self.tensor_from_bytes(&codes, &[SIDE, SIDE], DType::F8E4M3)?;
        let (rows, scale) = self.round_rows(&self.tensor_from_bytes(&rows, &[1, SIDE, SIDE], DType::BF16)?, None)?;
        let lines = Lines { codes, format: Format::E4M3, depth: SIDE, scale: None };
        let output = self.empty(&rows.shape, DType::BF16)?;
        self.widened_product(&rows, &lines, &output, Ending { scale: Some(&scale), ..Ending::new() })?;
        let mut found = vec![0; SIDE * SIDE * 2];
        self.download(&output.buffer, 0, &mut found)?;
        Ok(places().zip(found.as_chunks().0).all(|((row, line), &bytes)| {
            let expected: f32 = (0..SIDE).map(|k| left(row, k) * weight(line, k).1).sum();
            (bf16::from_le_bytes(bytes).to_f32() - expected).abs() <= 0.25
        }))
    }

    /// `[batch, rows, depth]` in the chip's E4M3, and its scale times that of the weights, as [`Ending`] takes it.
    fn round_rows(&self, input: &Tensor, weight_scale: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (depth, runs) = (input.shape[2], int(OP, input.len() / RUN)?);
        let rows = self.reshaped(input, &[input.len() / depth, depth])?;
        let rows = if rows.has_aligned_runs(1, RUN) { rows } else { self.fresh_copy(&rows)? };
        let blocks = (runs as u32).div_ceil(THREADS).min(8 * self.chip().compute_units().max(1));
        let codes = self.empty(&input.shape, DType::F8E4M3)?;
        let floats = self.empty(&[SCALES + blocks as usize], DType::F32)?;
        let args = RoundArgs {
            input: rows.address(),
            row_stride: rows.strides[0] as i64,
            codes: codes.address(),
            weight_scale: weight_scale.map_or(0, Tensor::address),
            scales: floats.address(),
            peaks: floats.address() + (SCALES * size_of::<f32>()) as u64,
            runs,
            row_runs: (depth / RUN) as i32,
        };
        let program = self.target(input.dtype)?.fp8();
        for kernel in ["find_peaks", "round_rows"] {
            self.launch(&program, kernel, [blocks, 1, 1], THREADS, &args)?;
        }
        Ok((codes, floats.narrow(0, 0, 1)?))
    }

    /// As [`Device::widened_product`], with the rows rounded first.
    pub(super) fn fp8_product(&self, input: &Tensor, lines: &Lines, output: &Tensor, ending: Ending) -> Result<()> {
        let (rows, scale) = self.round_rows(input, lines.scale.as_ref().filter(|_| !lines.has_line_scales()))?;
        let ending = Ending { scale: Some(&scale), ..ending };
        if lines.has_line_scales() {
            return self.widened_product(&rows, lines, output, ending);
        }
        let right = lines.codes.permute(&[1, 0])?.broadcast_to(&[rows.shape[0], lines.depth, lines.count()])?;
        self.dense_product(&Dense { left: &rows, right: &right, output, ending })
    }

    /// What [`Device::fp8_product`] gave to the policy, on the built-in kernel.
    pub(crate) fn builtin_fp8_product(&self, &Dense { left, right, output, ending }: &Dense) -> Result<()> {
        let (depth, count) = (right.shape[1], right.shape[2]);
        let codes = right.narrow(0, 0, 1)?.permute(&[0, 2, 1])?.reshape(&[count, depth])?;
        self.widened_product(left, &Lines { codes, format: Format::E4M3, depth, scale: None }, output, ending)
    }
}
