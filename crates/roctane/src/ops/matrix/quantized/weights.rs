//! A layer's weights in a small form, as a caller describes them, and their checks.

use bytemuck::{Pod, Zeroable};

use super::format::{BlockFormat, Format, RUN};
use crate::ops::launch::{FLOATS, PIECE_BYTES, extents};
use crate::{DType, Device, Error, Result, Tensor};

/// A layer's `[lines, depth]` weights in GGUF's blocks or in fp8, for [`Device::quantized_matmul_ending`].
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Quantized<'a> {
    pub(super) codes: &'a Tensor,
    pub(super) format: Option<BlockFormat>,
    pub(super) scale: Option<&'a Tensor>,
    pub(super) low_rank: Option<[&'a Tensor; 2]>,
}

impl<'a> Quantized<'a> {
    /// A u8 tensor of `[lines, bytes of a line]`, as the file has it.
    pub fn blocks(blocks: &'a Tensor, format: BlockFormat) -> Self {
        Self { format: Some(format), ..Self::fp8(blocks) }
    }

    /// A tensor of `[lines, depth]` in E4M3 or E5M2.
    pub fn fp8(values: &'a Tensor) -> Self {
        Self { codes: values, format: None, scale: None, low_rank: None }
    }

    /// Multiplies fp8 values by an f32 tensor of one element, or of one for each line.
    pub fn scale(self, scale: &'a Tensor) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Adds the product of `up`, `[lines, rank]`, and `down`, `[rank, depth]`, as a LoRA does.
    ///
    /// The rows are multiplied by the two in turn. That is fastest if they have the type that the rows are multiplied in,
    /// and the rank is a multiple of 8.
    pub fn low_rank(self, down: &'a Tensor, up: &'a Tensor) -> Self {
        Self { low_rank: Some([down, up]), ..self }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &'a Tensor> {
        [self.codes].into_iter().chain(self.scale).chain(self.low_rank.into_iter().flatten())
    }
}

/// Checked weights, as the kernels read them.
#[derive(Clone)]
pub(crate) struct Lines {
    /// `[.., lines, depth or its bytes]`, with aligned lines. Those of small weights are dense too.
    pub codes: Tensor,
    pub format: Format,
    pub depth: usize,
    /// `[1]` or `[lines]`, dense.
    pub scale: Option<Tensor>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Scales {
    start: u64,
    stride: i64,
}

impl Scales {
    pub fn of(scale: Option<&Tensor>) -> Self {
        scale.map_or(Self::zeroed(), |scale| Self { start: scale.address(), stride: (scale.len() > 1).into() })
    }
}

impl Lines {
    pub fn count(&self) -> usize {
        self.codes.shape[self.codes.shape.len() - 2]
    }

    /// Whether the depth is whole pairs of runs. Only that of fp8 may not be.
    pub fn is_whole(&self) -> bool {
        self.depth.is_multiple_of(2 * RUN)
    }

    pub fn has_line_scales(&self) -> bool {
        self.scale.as_ref().is_some_and(|scale| scale.len() > 1)
    }

    /// Some lines of a matrix.
    pub fn part(&self, start: usize, count: usize) -> Result<Self> {
        let part = |scale: &Tensor| if scale.len() > 1 { scale.narrow(0, start, count) } else { Ok(scale.clone()) };
        let scale = self.scale.as_ref().map(part).transpose()?;
        Ok(Self { codes: self.codes.narrow(0, start, count)?, scale, ..*self })
    }
}

impl Device {
    /// Checked weights, copied if they do not lie as the kernels need.
    pub(super) fn lines_of(&self, weights: &Quantized, depth: usize) -> Result<Lines> {
        let Quantized { codes, format, scale, .. } = *weights;
        let format =
            format.map_or(if codes.dtype == DType::F8E4M3 { Format::E4M3 } else { Format::E5M2 }, Format::Blocks);
        let alignment = PIECE_BYTES.min(1 << format.block()[1].trailing_zeros());
        let usable = codes.is_contiguous() && codes.address().is_multiple_of(alignment as u64);
        let codes = if usable { codes.clone() } else { self.fresh_copy(codes)? };
        let scale = scale.map(|scale| self.contiguous(scale)?.reshape(&[scale.len()])).transpose()?;
        Ok(Lines { codes, format, depth, scale })
    }

    /// The lines and the depth of the weights, if their parts go together.
    pub(super) fn check_weights(&self, op: &'static str, weights: &Quantized) -> Result<[usize; 2]> {
        let refuse = |problem: String| Err(Error::invalid(op, problem));
        weights.tensors().try_for_each(|tensor| self.check_owns(tensor))?;
        let [lines, length] = extents(op, weights.codes, "lines, depth or its bytes")?;
        let depth = match (weights.format, weights.codes.dtype) {
            (Some(format), _) => format.depth(op, weights.codes)?,
            (None, DType::F8E4M3 | DType::F8E5M2) => length,
            (None, other) => return refuse(format!("fp8 weights are E4M3 or E5M2, not {other}")),
        };
        if let Some(scale) = weights.scale {
            if weights.format.is_some() {
                return refuse("blocks hold their own scales, and take no other".into());
            }
            if scale.dtype != DType::F32 || ![1, lines].contains(&scale.len()) {
                return refuse(format!("the scale of {lines} lines is 1 or {lines} values of f32, not {scale:?}"));
            }
        }
        if let Some([down, up]) = weights.low_rank {
            let rank = down.shape.first().copied().unwrap_or(0);
            let typed = FLOATS.contains(&down.dtype) && up.dtype == down.dtype;
            if !typed || down.shape != [rank, depth] || up.shape != [lines, rank] {
                let wanted = format!("floats of one type, [rank, {depth}] and [{lines}, rank]");
                return refuse(format!("the factors of low rank are {wanted}, not {down:?} and {up:?}"));
            }
        }
        Ok([lines, depth])
    }
}
