//! Small weights as plain floats: `expand` of `blocks.hip`.

use bytemuck::{Pod, Zeroable};

use super::format::{BlockFormat, Format};
use super::weights::{Lines, Quantized, Scales};
use crate::ops::launch::{FLOATS, dtype_code, int};
use crate::ops::matrix::matvec::THREADS;
use crate::ops::programs;
use crate::{Binary, DType, Device, Error, Result, Tensor};

/// The values that a thread writes at once, and `EXPANDED_PIECES` in `blocks.hip`.
const PIECE: usize = 8;
const THREAD_PIECES: u32 = 2;

/// The values of one launch, unless a line of fp8 is longer.
const MOST_VALUES: usize = 1 << 30;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ExpandArgs {
    blocks: u64,
    output: u64,
    scales: Scales,
    pieces: u32,
    line_pieces: u32,
    dtype: i32,
    gap: u32,
}

impl Device {
    /// The values of `blocks`, a u8 tensor whose last axis is whole blocks, as f32, f16 or bf16.
    pub fn dequantize(&self, blocks: &Tensor, format: BlockFormat, dtype: DType) -> Result<Tensor> {
        const OP: &str = "dequantize";
        self.check_owns(blocks)?;
        let depth = format.depth(OP, blocks)?;
        self.expanded(OP, &self.lines_of(&Quantized::blocks(blocks, format), depth)?, dtype)
    }

    /// The plain `[lines, depth]` values of the weights as f32, f16 or bf16, without their term of low rank.
    pub fn widen(&self, weights: Quantized, dtype: DType) -> Result<Tensor> {
        const OP: &str = "widen";
        let [_, depth] = self.check_weights(OP, &weights)?;
        self.expanded(OP, &self.lines_of(&weights, depth)?, dtype)
    }

    fn expanded(&self, op: &'static str, lines: &Lines, dtype: DType) -> Result<Tensor> {
        if !FLOATS.contains(&dtype) {
            return Err(Error::invalid(op, format!("it gives f32, f16 or bf16, not {dtype}")));
        }
        let shape = &lines.codes.shape;
        let output = self.empty(&[&shape[..shape.len() - 1], &[lines.depth]].concat(), dtype)?;
        self.expand(op, lines, &output)?;
        self.inherit(&output, lines.scale.iter().chain([&lines.codes]));
        Ok(output)
    }

    /// Into an output with aligned lines. It is dense, or else a matrix with gaps between its lines.
    pub(super) fn expand(&self, op: &'static str, lines: &Lines, output: &Tensor) -> Result<()> {
        if output.is_empty() {
            return Ok(());
        }
        if !lines.is_whole() {
            let Some(scale) = &lines.scale else { return self.copy(&lines.codes, output) };
            let values = self.cast(&lines.codes, DType::F32)?;
            self.binary_into(Binary::Mul, &values, &scale.reshape(&[scale.len(), 1])?, &values)?;
            return self.copy(&values, output);
        }
        let gap = if output.is_contiguous() { 0 } else { output.strides[0] - lines.depth };
        // Blocks hold their own scales, so in a dense output each is as good as a line.
        let [values, bytes] = match lines.format {
            Format::Blocks(_) if gap == 0 => lines.format.block(),
            _ => [int(op, lines.depth)? as usize, lines.codes.shape[lines.codes.shape.len() - 1]],
        };
        let (count, step) = (output.len() / values, (MOST_VALUES / values).max(1));
        let all = Lines { codes: lines.codes.reshape(&[count, bytes])?, ..lines.clone() };
        let program = programs::blocks(self.chip(), lines.format);
        (0..count).step_by(step).try_for_each(|start| {
            let part = all.part(start, step.min(count - start))?;
            let args = ExpandArgs {
                blocks: part.codes.address(),
                output: output.address() + (start * (values + gap) * output.dtype.size()) as u64,
                scales: Scales::of(part.scale.as_ref()),
                pieces: (part.count() * values / PIECE) as u32,
                line_pieces: (values / PIECE) as u32,
                dtype: dtype_code(output.dtype),
                gap: (gap / PIECE) as u32,
            };
            self.launch(&program, "expand", [args.pieces.div_ceil(THREADS * THREAD_PIECES), 1, 1], THREADS, &args)
        })
    }
}
