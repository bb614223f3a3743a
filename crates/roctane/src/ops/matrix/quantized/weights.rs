//! A layer's weights in a small form, as a caller describes them, and their checks.

use super::BlockFormat;
use crate::ops::launch::{FLOATS, extents};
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
    /// The rows are multiplied by the two in turn, in their type. That is fastest if the rank is a multiple of 8.
    pub fn low_rank(self, down: &'a Tensor, up: &'a Tensor) -> Self {
        Self { low_rank: Some([down, up]), ..self }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = &'a Tensor> {
        [self.codes].into_iter().chain(self.scale).chain(self.low_rank.into_iter().flatten())
    }
}

impl Device {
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
