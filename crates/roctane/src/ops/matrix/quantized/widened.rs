//! Products on the matrix unit that widen small weights as they go: the op of `widened.hip`.

use bytemuck::{Pod, Zeroable};

use super::format::{Format, RUN};
use super::weights::{Lines, Scales};
use crate::ops::launch::int;
use crate::ops::matrix::ending::{Ending, EndingArgs};
use crate::ops::matrix::panels::Lie;
use crate::ops::matrix::tiles::{TILE_COLUMNS, TILE_ROWS};
use crate::ops::matrix::unit::MatrixUnit;
use crate::ops::programs::Target;
use crate::{Device, Result, Tensor};

const OP: &str = "quantized_matmul";

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct WidenedArgs {
    ending: EndingArgs,
    input: u64,
    row_stride: i64,
    weights: u64,
    scales: [Scales; 2],
    line_bytes: u32,
    rows: i32,
    runs: u32,
    blocks: [u32; 2],
    first_block: u32,
}

/// The defines of `widened.hip`. NVIDIA's were measured. AMD's are reasoned from their machine code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct WidenedTiles {
    /// A wave's tiles of rows and of lines.
    pub tiles: [usize; 2],
    /// A block's waves: across the lines, and along the depth.
    pub waves: [usize; 2],
    pub stages: usize,
    /// The blocks that a compute unit's registers must hold.
    pub resident: usize,
}

impl WidenedTiles {
    pub const THIN: Self = Self { tiles: [1, 2], waves: [1, 8], stages: 0, resident: 1 };

    pub fn large(unit: MatrixUnit) -> Self {
        let (tiles, across, stages) = match unit {
            MatrixUnit::Mma => ([4, 2], 4, 3),
            MatrixUnit::Mfma => ([4, 2], 4, 1),
            // RDNA cannot widen while it multiplies, so each weight serves more rows.
            _ => ([8, 1], 8, 1),
        };
        Self { tiles, waves: [across, 1], stages, resident: 2 }
    }

    /// Whichever ends sooner. On the H100, a large block takes 3/8 of a thin one's time for each result.
    fn choose(target: Target, extents: [usize; 2]) -> Self {
        let units = target.chip.compute_units().max(1) as usize;
        let area = |[high, wide]: [usize; 2]| high * wide;
        let results = |tiles: Self| area(tiles.blocks(extents)).div_ceil(units) * area(tiles.extents());
        let large = Self::large(target.unit);
        if 3 * results(large) < 8 * results(Self::THIN) { large } else { Self::THIN }
    }

    /// A block's rows and lines.
    fn extents(self) -> [usize; 2] {
        [self.tiles[0] * TILE_COLUMNS, self.waves[0] * self.tiles[1] * TILE_ROWS]
    }

    fn blocks(self, extents: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| extents[axis].div_ceil(self.extents()[axis]))
    }
}

impl Device {
    /// `[batch, rows, depth]` times the transpose of whole lines, with an output and an ending as [`Ending::args`] takes
    /// them. The rows have the output's type, or are E4M3 as the weights are.
    pub(crate) fn widened_product(&self, input: &Tensor, lines: &Lines, output: &Tensor, ending: Ending) -> Result<()> {
        let extents = [input.shape[0] * input.shape[1], lines.count()];
        let input = self.reshaped(input, &[extents[0], lines.depth])?;
        let input = if Lie::of(&input, 0, 1) == Lie::Along { input } else { self.fresh_copy(&input)? };
        let target = self.target(output.dtype)?;
        // Two codes of fp8 rows travel as one element of the output's type.
        let (format, tiles, per_element) = match input.dtype == output.dtype {
            true => (lines.format, WidenedTiles::choose(target, extents), 1),
            false => (Format::Plain(output.dtype), WidenedTiles::large(target.unit), 2),
        };
        let blocks = tiles.blocks(extents);
        let count = int(OP, blocks[0] * blocks[1])? as u64;
        let args = WidenedArgs {
            ending: ending.args(output, None)?,
            input: input.address(),
            row_stride: if extents[0] == 1 { 0 } else { (input.strides[0] / per_element) as i64 },
            weights: lines.codes.address(),
            scales: [lines.scale.as_ref(), ending.scale].map(Scales::of),
            line_bytes: lines.codes.shape[1] as u32,
            rows: int(OP, extents[0])?,
            runs: (lines.depth / per_element / RUN) as u32,
            blocks: blocks.map(|count| count as u32),
            first_block: 0,
        };
        let [high, wide] = tiles.extents();
        let flop = (2 * high * wide * lines.depth) as u64;
        self.rehearse(|notes| notes.flop += count as f64 * flop as f64);
        // A thin block waits on its loads, each of which takes about as long as 128 operations.
        let work = flop * 64 * (high + wide) as u64 / (high * wide) as u64;
        let threads = (tiles.waves[0] * tiles.waves[1]) as u32 * self.chip().wave_size();
        let from = |block| WidenedArgs { first_block: block as u32, ..args };
        self.launch_blocks(&target.widened(format, tiles), "widened", count, work, threads, from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Chip, DType};

    #[test]
    fn thin_blocks_serve_few_rows_and_products_that_large_ones_would_not_spread() {
        let chip = &Chip { compute_units: 132, ..Chip::from_arch("sm_90").unwrap() };
        let target = Target { chip, dtype: DType::BF16, unit: MatrixUnit::Mma };
        let is_thin = |extents| WidenedTiles::choose(target, extents) == WidenedTiles::THIN;
        assert!([[32, 128_256], [128, 4096], [512, 1024]].into_iter().all(is_thin));
        assert!(![[128, 14_336], [512, 4096], [4608, 3072]].into_iter().any(is_thin));
    }
}
