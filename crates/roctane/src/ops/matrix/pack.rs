//! Packing of matrix operands into the order of a wave's lanes: the op of `pack.hip`.

use bytemuck::{Pod, Zeroable};

use super::tiles::{TILE_COLUMNS, TILE_ROWS};
use crate::ops::launch::{THREADS, int};
use crate::ops::programs::Target;
use crate::{DType, Device, Result, Tensor};

/// `CHUNK` in `tile.h`: the depth that packed operands are padded to.
pub(crate) fn chunk(dtype: DType) -> usize {
    64 / dtype.size()
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    Right,
    /// A right operand of four 2x2 phases, made from one 3x3 filter that follows a nearest 2x upsample.
    FoldedUpsample,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PackArgs {
    source: u64,
    packed: u64,
    strides: [i64; 6],
    chunk_count: u64,
    lines: i32,
    depth: i32,
    tiles: i32,
    chunks: i32,
    kernel: [i32; 2],
    fold_upsample: i32,
    time_taps: i32,
}

impl Device {
    /// Packs `[matrix, line, depth]` or `[matrix, line, depth, tap_y, tap_x, tap in time]`, where lines are a left operand's
    /// rows or a right operand's columns. Zeros pad the lines and the depth to whole tiles, and to `at_least`.
    pub(crate) fn pack(&self, target: Target, side: Side, source: &Tensor, at_least: [usize; 2]) -> Result<Tensor> {
        const OP: &str = "pack";
        let extent = |axis: usize| source.shape.get(axis).copied().unwrap_or(1);
        let mut strides = [0, 1, 2, 3, 4, 5].map(|axis| source.strides.get(axis).map_or(0, |&stride| stride as i64));
        let (mut matrices, mut kernel) = (extent(0), [extent(3), extent(4)]);
        if side == Side::FoldedUpsample {
            (matrices, kernel, strides[0]) = (4, [2, 2], 0);
        }
        let (name, tile_lines) =
            if side == Side::Left { ("pack_left", TILE_ROWS) } else { ("pack_right", TILE_COLUMNS) };
        let tiles = extent(1).max(at_least[0]).div_ceil(tile_lines);
        let chunks = extent(2).max(at_least[1]).div_ceil(chunk(source.dtype));
        let chunk_len = tile_lines * chunk(source.dtype);
        let packed =
            self.empty(&[matrices, tiles, extent(5) * chunks, kernel[0], kernel[1], chunk_len], source.dtype)?;
        if !packed.is_empty() {
            let chunk_count = int(OP, packed.len() / chunk_len)? as u32;
            let args = PackArgs {
                source: source.address(),
                packed: packed.address(),
                strides,
                chunk_count: chunk_count.into(),
                lines: int(OP, extent(1))?,
                depth: int(OP, extent(2))?,
                tiles: int(OP, tiles)?,
                chunks: int(OP, chunks)?,
                kernel: [int(OP, kernel[0])?, int(OP, kernel[1])?],
                fold_upsample: (side == Side::FoldedUpsample).into(),
                time_taps: int(OP, extent(5))?,
            };
            self.launch(&target.pack(), name, [chunk_count.min(1 << 16), 1, 1], THREADS, &args)?;
        }
        self.inherit(&packed, [source]);
        Ok(packed)
    }
}
