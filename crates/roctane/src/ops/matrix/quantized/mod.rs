//! Weights in GGUF's block formats. They are u8 tensors whose last axis holds a line's blocks, as the file has them.

mod layer;
mod weights;

use bytemuck::{Pod, Zeroable};
pub use weights::Quantized;

use super::matvec::{MAX_ROWS, RUN, THREADS};
use crate::ops::launch::{FLOATS, PIECE_BYTES, dtype_code, extents, int};
use crate::ops::programs;
use crate::size::MIB;
use crate::{DType, Device, Error, Result, Tensor};

/// The most of a matrix that is expanded at one time. It is packed too, so the workspace is twice this.
const EXPANDED_BYTES: usize = 32 * MIB;

/// A block format of GGUF files. Each has the number that the file gives it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockFormat {
    /// 32 values of 4 bits, with a scale.
    Q4_0 = 2,
    /// 32 values of 4 bits, with a scale and a minimum.
    Q4_1,
    /// 32 values of 5 bits, with a scale.
    Q5_0 = 6,
    /// 32 values of 5 bits, with a scale and a minimum.
    Q5_1,
    /// 32 values of 8 bits, with a scale.
    Q8_0,
    /// 32 values of 8 bits, with a scale and their sum.
    Q8_1,
    /// 256 values of 2 bits, with a scale and a minimum for each 16.
    Q2K,
    /// 256 values of 3 bits, with a scale for each 16.
    Q3K,
    /// 256 values of 4 bits, with a scale and a minimum for each 32.
    Q4K,
    /// 256 values of 5 bits, with a scale and a minimum for each 32.
    Q5K,
    /// 256 values of 6 bits, with a scale for each 16.
    Q6K,
    /// 256 values of 8 bits, with a scale and sums.
    Q8K,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: &[Self] = {
        use BlockFormat::*;
        &[Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K]
    };

    /// The values in a block.
    pub const fn values(self) -> usize {
        if (self as u8) < Self::Q2K as u8 { 32 } else { 256 }
    }

    /// The size of a block.
    pub const fn bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q8_1 => 36,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Q8K => 292,
        }
    }

    /// The values in a line of `blocks`, if those are whole.
    pub(super) fn depth(self, op: &'static str, blocks: &Tensor) -> Result<usize> {
        let size = self.bytes();
        let bytes = blocks.shape.last().filter(|&bytes| blocks.dtype == DType::U8 && bytes % size == 0);
        let problem = || format!("{self:?} needs a u8 tensor whose last axis is a multiple of {size}, not {blocks:?}");
        Ok(bytes.ok_or_else(|| Error::invalid(op, problem()))? / size * self.values())
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpandArgs {
    blocks: u64,
    output: u64,
    runs: u64,
    dtype: i32,
    first_block: u32,
}

impl Device {
    /// The values of `blocks`, a u8 tensor whose last axis is whole blocks, as f32, f16 or bf16.
    pub fn dequantize(&self, blocks: &Tensor, format: BlockFormat, dtype: DType) -> Result<Tensor> {
        const OP: &str = "dequantize";
        if !FLOATS.contains(&dtype) {
            return Err(Error::invalid(OP, format!("it gives f32, f16 or bf16, not {dtype}")));
        }
        let (blocks, depth) = self.whole_blocks(OP, blocks, format)?;
        let output = self.empty(&[&blocks.shape[..blocks.shape.len() - 1], &[depth]].concat(), dtype)?;
        let runs = output.len() / RUN;
        self.inherit(&output, [&blocks]);
        let (blocks, dtype) = (blocks.address(), dtype_code(dtype));
        let args = ExpandArgs { blocks, output: output.address(), runs: runs as u64, dtype, first_block: 0 };
        let program = programs::blocks(self.chip(), DType::F32, Some(format));
        let count = int(OP, runs.div_ceil(THREADS as usize))? as u64;
        let from = |block| ExpandArgs { first_block: block as u32, ..args };
        self.launch_blocks(&program, "expand", count, 64 * RUN as u64 * u64::from(THREADS), THREADS, from)?;
        Ok(output)
    }

    /// `[rows, depth]` times the transpose of `[lines, bytes of a line]` blocks, in the input's type.
    ///
    /// Up to 32 rows are multiplied with the blocks as they are, in f32. For more, the matrix is expanded a bounded part
    /// at a time and goes to the matrix units, which take an f32 input as bf16 where the chip has them.
    pub fn quantized_matmul(&self, input: &Tensor, blocks: &Tensor, format: BlockFormat) -> Result<Tensor> {
        const OP: &str = "quantized_matmul";
        let [rows, depth] = extents(OP, input, "rows, depth")?;
        let [lines, _] = extents(OP, blocks, "lines, bytes")?;
        let blocks = self.factors(OP, input, blocks, format)?;
        if input.is_empty() || blocks.is_empty() {
            return self.zeros(&[rows, lines], input.dtype);
        }
        if rows <= MAX_ROWS {
            let batched = |t: &Tensor| t.broadcast_to(&[1, t.shape[0], t.shape[1]]);
            let product =
                self.matvec(&batched(&self.cast(input, DType::F32)?)?, &batched(&blocks)?, Some(format), None)?;
            return self.cast(&product.reshape(&[rows, lines])?, input.dtype);
        }
        let left = self.cast(input, self.quantized_rows_type(input.dtype, rows)?)?;
        let part = |start, len| {
            let expanded = self.dequantize(&blocks.narrow(0, start, len)?, format, left.dtype)?;
            self.matmul(&left, &expanded.permute(&[1, 0])?)
        };
        let step = part_lines(lines, depth * left.dtype.size());
        if step >= lines {
            return self.cast(&part(0, lines)?, input.dtype);
        }
        let output = self.empty(&[rows, lines], input.dtype)?;
        for start in (0..lines).step_by(step) {
            let len = step.min(lines - start);
            self.copy(&part(start, len)?, &output.narrow(1, start, len)?)?;
        }
        Ok(output)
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
        let [rows, depth] = extents(OP, input, "rows, depth")?;
        let [count, lines, _] = extents(OP, blocks, "matrix, lines, bytes")?;
        let blocks = self.factors(OP, input, blocks, format)?;
        if choices.shape != [rows] {
            return Err(Error::invalid(OP, format!("{rows} rows need as many choices, not {choices:?}")));
        }
        let choices = self.index_select(&self.arange(0, int(OP, count)?, 1, DType::U32)?, 0, choices)?;
        if input.is_empty() || blocks.is_empty() {
            return self.zeros(&[rows, lines], input.dtype);
        }
        let wide = self.cast(input, DType::F32)?.reshape(&[rows, 1, depth])?;
        self.cast(&self.matvec(&wide, &blocks, Some(format), Some(&choices))?.reshape(&[rows, lines])?, input.dtype)
    }

    /// Checks that a matrix of rows multiplies the blocks, and returns those as [`Self::whole_blocks`] does.
    fn factors(&self, op: &'static str, input: &Tensor, blocks: &Tensor, format: BlockFormat) -> Result<Tensor> {
        self.float_operands(op, input, &[])?;
        let (blocks, depth) = self.whole_blocks(op, blocks, format)?;
        if depth != input.shape[1] {
            return Err(Error::invalid(op, format!("a row has {} values, but a line has {depth}", input.shape[1])));
        }
        Ok(blocks)
    }

    /// The blocks, dense and aligned, and the values in a line of them.
    fn whole_blocks(&self, op: &'static str, blocks: &Tensor, format: BlockFormat) -> Result<(Tensor, usize)> {
        self.check_owns(blocks)?;
        let (size, depth) = (format.bytes(), format.depth(op, blocks)?);
        let alignment = PIECE_BYTES.min(1 << size.trailing_zeros());
        let usable = blocks.is_contiguous() && blocks.address().is_multiple_of(alignment as u64);
        Ok((if usable { blocks.clone() } else { self.fresh_copy(blocks)? }, depth))
    }
}

/// The lines of each part of a matrix. Parts are even, since a short last one would leave most of the chip idle.
fn part_lines(lines: usize, line_bytes: usize) -> usize {
    lines.div_ceil((lines * line_bytes).div_ceil(EXPANDED_BYTES)).next_multiple_of(32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_matrix_is_expanded_in_even_parts_of_bounded_size() {
        assert_eq!(part_lines(4096, 8192), 4096);
        assert_eq!(part_lines(11_008, 8192), 3680);
        assert!(part_lines(128_256, 16_384) * 16_384 <= EXPANDED_BYTES);
    }
}
