//! A layer's product with its small weights.

use super::format::BlockFormat;
use super::route::{FEW_ROWS, Problem, Route};
use super::weights::{Lines, Quantized};
use crate::dims::Dims;
use crate::memory::Doubts;
use crate::ops::launch::{extents, int};
use crate::ops::matrix::unit::MatrixUnit;
use crate::{DType, Device, Ending, Error, Result, Tensor};

pub(super) const OP: &str = "quantized_matmul";

impl Device {
    /// `[rows, depth]` times the transpose of `[lines, bytes of a line]` blocks, as [`Device::quantized_matmul_ending`].
    pub fn quantized_matmul(&self, input: &Tensor, blocks: &Tensor, format: BlockFormat) -> Result<Tensor> {
        extents::<2>(OP, input, "rows, depth")?;
        self.quantized_matmul_ending(input, Quantized::blocks(blocks, format), Ending::new())
    }

    /// `[.., depth]` times the transpose of small weights, with an ending, in the input's type.
    ///
    /// Up to 32 rows of f32 are multiplied in f32. More are multiplied in bf16 where the chip has a matrix unit, and the
    /// product is rounded to that before its ending. A weight of fp8 is scaled and rounded as [`Device::widen`] does.
    ///
    /// ```
    /// # use roctane::{DType, Device, DeviceOptions, Ending, Quantized};
    /// # let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
    /// let (x, codes) = (device.ones(&[1, 32], DType::F32)?, device.ones(&[2, 32], DType::F8E4M3)?);
    /// let scale = device.tensor_from_slice(&[0.5f32, 2.0], &[2])?;
    /// let product = device.quantized_matmul_ending(&x, Quantized::fp8(&codes).scale(&scale), Ending::new())?;
    /// assert_eq!(product.to_vec::<f32>()?, [16.0, 64.0]);
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn quantized_matmul_ending(&self, input: &Tensor, weights: Quantized, ending: Ending) -> Result<Tensor> {
        let shape = self.check_quantized_matmul(input, &weights, &ending)?;
        if input.is_empty() || weights.codes.is_empty() {
            return self.end_in_steps(self.zeros(&shape, input.dtype)?, ending);
        }
        let doubts = Doubts::of(ending.terms().into_iter().flatten().chain(weights.tensors()).chain([input]));
        let depth = input.shape[input.shape.len() - 1];
        let narrow = self.quantized_rows_type(input.dtype, input.len() / depth)?;
        let result = if narrow == input.dtype {
            let lines = self.lines_of(&weights, depth)?;
            let multiply =
                |rows: &_, output: &_, ending: Ending| self.layer(rows, &lines, weights.low_rank, output, ending);
            self.stacked_product(input, &shape, true, ending, multiply)
        } else {
            let product = self.quantized_matmul_ending(&self.cast(input, narrow)?, weights, Ending::new())?;
            let wide = self.cast(&product, input.dtype)?;
            let ending = Ending { output: ending.output.or(Some(&wide)), ..ending };
            self.stacked_product(&wide, &shape, true, ending, |stored, output, ending| {
                self.end_product(stored, ending, output)
            })
        };
        result.inspect(|result| self.pass_on(doubts, result))
    }

    /// The shape of the product, if the input, the weights and the ending go together.
    pub(crate) fn check_quantized_matmul(&self, input: &Tensor, weights: &Quantized, ending: &Ending) -> Result<Dims> {
        self.float_operands(OP, input, &[])?;
        let [lines, depth] = self.check_weights(OP, weights)?;
        let outer = check_depth(OP, input, depth)?;
        let shape: Dims = outer.iter().copied().chain([lines]).collect();
        self.check_ending(OP, input, &shape, ending, weights.tensors())?;
        Ok(shape)
    }

    /// The type that so many rows of `dtype` are rounded to before they are multiplied.
    pub(crate) fn quantized_rows_type(&self, dtype: DType, rows: usize) -> Result<DType> {
        // Unlike f16, bf16 cannot overflow, and it is as precise as the 8 bits that other runtimes round rows to.
        let narrows = dtype == DType::F32 && rows > FEW_ROWS && self.matrix_unit(DType::BF16)? != MatrixUnit::Fma;
        Ok(if narrows { DType::BF16 } else { dtype })
    }

    /// Each of `[rows, depth]` times the transpose of the matrix that `choices`, integers of `[rows]`, picks for it
    /// from `[matrix, lines, bytes of a line]` blocks, as in a mixture of experts.
    ///
    /// A choice out of range is reported as those of [`Indices`](crate::Indices) are.
    pub fn quantized_matmul_chosen(
        &self,
        input: &Tensor,
        blocks: &Tensor,
        format: BlockFormat,
        choices: &Tensor,
    ) -> Result<Tensor> {
        const OP: &str = "quantized_matmul_chosen";
        let [rows, _] = extents(OP, input, "rows, depth")?;
        let [count, lines, _] = extents(OP, blocks, "matrix, lines, bytes")?;
        self.float_operands(OP, input, &[])?;
        self.check_owns(blocks)?;
        let depth = format.depth(OP, blocks)?;
        check_depth(OP, input, depth)?;
        if choices.shape != [rows] {
            return Err(Error::invalid(OP, format!("{rows} rows need as many choices, not {choices:?}")));
        }
        let choices = self.index_select(&self.arange(0, int(OP, count)?, 1, DType::U32)?, 0, choices)?;
        if input.is_empty() || blocks.is_empty() {
            return self.zeros(&[rows, lines], input.dtype);
        }
        let matrices = self.lines_of(&Quantized::blocks(blocks, format), depth)?;
        let output = self.empty(&[rows, 1, lines], input.dtype)?;
        self.matvec(&self.reshaped(input, &[rows, 1, depth])?, &matrices, Some(&choices), &output, Ending::new())?;
        self.inherit(&output, [input, blocks, &choices]);
        output.reshape(&[rows, lines])
    }

    /// All but the weights are as [`Device::stacked_product`] gives them.
    fn layer(
        &self,
        rows: &Tensor,
        lines: &Lines,
        low_rank: Option<[&Tensor; 2]>,
        output: &Tensor,
        ending: Ending,
    ) -> Result<()> {
        let count = rows.shape[0] * rows.shape[1];
        let may_round = count > FEW_ROWS && lines.codes.dtype == DType::F8E4M3;
        let problem = Problem {
            policy: self.matmul_policy(),
            unit: self.matrix_unit(rows.dtype)?,
            fp8: if may_round { self.fp8_unit()? } else { None },
            dtype: rows.dtype,
            format: lines.format,
            line_scales: lines.has_line_scales(),
            rows: count,
            depth: lines.depth,
            lines: lines.count(),
        };
        let (route, reason) =
            problem.route(|dtype| self.has_library(problem.policy, dtype, &output.shape, lines.depth));
        tracing::debug!(?problem, ?route, reason, "chose the way of small weights");
        let multiply = |output: &Tensor, ending: Ending| match route {
            Route::Matvec => self.note_builtin(reason).and_then(|()| self.matvec(rows, lines, None, output, ending)),
            Route::Widened => {
                self.note_builtin(reason).and_then(|()| self.widened_product(rows, lines, output, ending))
            }
            Route::Expanded => self.expanded_product(&problem, rows, lines, output, ending),
            Route::Fp8 => self.fp8_product(rows, lines, output, ending),
        };
        let Some(factors) = low_rank else { return multiply(output, ending) };

        let [down, up] = factors.map(|factor| self.cast(factor, rows.dtype));
        let (down, up) = (down?.permute(&[1, 0])?, up?);
        if route == Route::Expanded && self.deepened_product(&problem, rows, lines, [&down, &up], output, ending)? {
            return Ok(());
        }

        // The term of low rank is stored with the bias, in the output unless the ending still has to read that.
        let is_read = ending.gate.iter().chain(&ending.residual).any(|term| term.address() == output.address());
        let start = &if is_read { self.empty(&output.shape, output.dtype)? } else { output.clone() };
        let first = Ending { bias: ending.bias, ..Ending::new() }.output(start);
        self.matmul_ending(&self.matmul(rows, &down)?, &up.permute(&[1, 0])?, first)?;
        if matches!(route, Route::Matvec | Route::Widened) {
            return multiply(output, ending.bias(start));
        }
        // A library adds a residual at no cost, but takes no bias of many rows.
        multiply(start, Ending::new().residual(start))?;
        self.end_product(start, Ending { bias: None, ..ending }, output)
    }
}

/// The axes of the input before its depth.
fn check_depth<'a>(op: &'static str, input: &'a Tensor, depth: usize) -> Result<&'a [usize]> {
    match input.shape.split_last() {
        Some((&length, outer)) if length == depth => Ok(outer),
        Some((length, _)) => Err(Error::invalid(op, format!("a row has {length} values, but a line has {depth}"))),
        None => Err(Error::invalid(op, "the input is a scalar, and has no rows")),
    }
}
