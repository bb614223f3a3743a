//! The forms of a line of weights that `blocks.h` reads.

use crate::{DType, Error, Result, Tensor};

/// The values that share a scale: `RUN_VALUES` in `blocks.h`. Kernels take runs in pairs.
pub(crate) const RUN: usize = 16;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// Elements of f32, f16 or bf16.
    Plain(DType),
    Blocks(BlockFormat),
    E4M3,
    E5M2,
}

impl Format {
    /// All but the plain ones.
    pub fn small() -> impl Iterator<Item = Self> {
        BlockFormat::ALL.iter().copied().map(Self::Blocks).chain([Self::E4M3, Self::E5M2])
    }

    /// The values and the bytes of a block.
    pub fn block(self) -> [usize; 2] {
        match self {
            Self::Plain(dtype) => [RUN, RUN * dtype.size()],
            Self::Blocks(format) => [format.values(), format.bytes()],
            Self::E4M3 | Self::E5M2 => [RUN, RUN],
        }
    }

    pub fn defines(self) -> [(&'static str, i64); 3] {
        let code = match self {
            Self::Plain(_) => 0,
            Self::Blocks(format) => format as i64,
            Self::E4M3 => 64,
            Self::E5M2 => 65,
        };
        let [values, bytes] = self.block();
        [("FORMAT", code), ("BLOCK_VALUES", values as i64), ("BLOCK_BYTES", bytes as i64)]
    }
}
