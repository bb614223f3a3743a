//! Products of f32, f16 and bf16 matrices: the op of `dense.hip`.

use bytemuck::{Pod, Zeroable};

use super::ending::{Ending, EndingArgs};
use super::matvec;
use super::panels::{Block, DenseTiles, Lie};
use super::quantized::format::Format;
use super::quantized::weights::Lines;
use super::unit::MatrixPath;
use crate::ops::launch::int;
use crate::ops::programs::Target;
use crate::{Device, Result, Tensor};

const OP: &str = "matmul";

/// One checked product. Nothing is empty.
pub(crate) struct Dense<'a> {
    /// `[batch, rows, depth]`, with any strides.
    pub left: &'a Tensor,
    /// `[batch, depth, columns]`, with any strides.
    pub right: &'a Tensor,
    /// `[batch, rows, columns]`, with consecutive columns.
    pub output: &'a Tensor,
    /// Its tensors have the output's shape and consecutive columns, and may repeat rows. It has no output of its own.
    pub ending: Ending<'a>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Factor {
    start: u64,
    /// Of a batch, a line and the depth.
    strides: [i64; 3],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DenseArgs {
    ending: EndingArgs,
    factors: [Factor; 2],
    depth: i32,
    blocks: [u32; 2],
    first_block: u32,
}

/// One program of `dense.hip`, for a chip and a type.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Variant {
    pub block: Block,
    pub lies: [Lie; 2],
}

impl Variant {
    /// Layers get every size of block. Gradients and ragged operands get fewer, to keep the programs few.
    pub const ALL: [Self; 11] = {
        use Block::{Large, Medium, Small};
        use Lie::{Across, Along, Scattered};
        [
            Self { block: Large, lies: [Along, Along] },
            Self { block: Medium, lies: [Along, Along] },
            Self { block: Small, lies: [Along, Along] },
            Self { block: Large, lies: [Along, Across] },
            Self { block: Medium, lies: [Along, Across] },
            Self { block: Small, lies: [Along, Across] },
            Self { block: Medium, lies: [Across, Along] },
            Self { block: Large, lies: [Across, Across] },
            Self { block: Small, lies: [Across, Across] },
            Self { block: Large, lies: [Scattered, Scattered] },
            Self { block: Small, lies: [Scattered, Scattered] },
        ]
    };

    /// The largest block that is over half full and leaves few compute units idle, or else the smallest.
    fn choose(target: Target, lies: [Lie; 2], [batch, rows, columns]: [usize; 3]) -> Self {
        let lies = if lies.contains(&Lie::Scattered) { [Lie::Scattered; 2] } else { lies };
        let fills = |variant: &Self| {
            let [high, wide] = DenseTiles::of(target, variant.block).extents();
            let blocks = batch * rows.div_ceil(high) * columns.div_ceil(wide);
            2 * rows > high && 2 * columns > wide && 4 * blocks >= 3 * target.chip.compute_units() as usize
        };
        let mut able = Self::ALL.into_iter().filter(|variant| variant.lies == lies);
        able.clone().find(fills).or_else(|| able.next_back()).expect("each pair of lies has a variant")
    }
}

impl Device {
    /// Queues the product on the built-in kernels.
    pub(crate) fn builtin_product(&self, product: &Dense) -> Result<()> {
        let &Dense { left, right, output, ending } = product;
        if ending.scale.is_some() {
            return self.builtin_fp8_product(product);
        }
        let target = self.target(left.dtype)?;
        // With no matrix unit, a tile's empty rows cost more than reading the matrix.
        if target.unit.path() == MatrixPath::Fma && matvec::suits(left, right) {
            let (codes, format) = (right.permute(&[0, 2, 1])?, Format::Plain(left.dtype));
            return self.matvec(
                left,
                &Lines { codes, format, depth: left.shape[2], scale: None },
                None,
                output,
                ending,
            );
        }

        let (extents @ [batch, rows, columns], depth) = ([0, 1, 2].map(|axis| output.shape[axis]), left.shape[2]);
        let (program, tiles) =
            target.dense(Variant::choose(target, [Lie::of(left, 1, 2), Lie::of(right, 2, 1)], extents));
        let [high, wide] = tiles.extents();
        let blocks = [rows.div_ceil(high), columns.div_ceil(wide)];
        let count = int(OP, batch * blocks[0] * blocks[1])? as u64;
        let factor = |operand: &Tensor, axes: [usize; 3]| Factor {
            start: operand.address(),
            strides: axes.map(|axis| operand.strides[axis] as i64),
        };
        let args = DenseArgs {
            ending: ending.args(output, None)?,
            factors: [factor(left, [0, 1, 2]), factor(right, [0, 2, 1])],
            depth: int(OP, depth)?,
            blocks: blocks.map(|count| count as u32),
            first_block: 0,
        };
        let flop = 2 * (high * wide * depth.next_multiple_of(tiles.stage_depth)) as u64;
        self.rehearse(|notes| notes.flop += count as f64 * flop as f64);
        // A small block waits on its loads, each of which takes about as long as 128 operations.
        let work = flop * 64 * (high + wide) as u64 / (high * wide) as u64;
        let threads = tiles.waves.iter().product::<usize>() as u32 * self.chip().wave_size();
        self.launch_blocks(&program, "dense", count, work, threads, |block| DenseArgs {
            first_block: block as u32,
            ..args
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::matrix::unit::MatrixUnit;
    use crate::{Chip, DType};

    #[test]
    fn blocks_shrink_until_they_fill_the_chip() {
        let chip = &Chip { compute_units: 48, ..Chip::from_arch("gfx1100").unwrap() };
        let target = Target { chip, dtype: DType::BF16, unit: MatrixUnit::WmmaRdna3 };
        let block = |extents| Variant::choose(target, [Lie::Along; 2], extents).block;
        assert_eq!(block([1, 512, 4096]), Block::Large);
        assert_eq!(block([1, 128, 4096]), Block::Medium);
        assert_eq!(block([64, 64, 4096]), Block::Medium);
        assert_eq!(block([1, 64, 1024]), Block::Small);
        assert_eq!(block([1, 1, 1 << 20]), Block::Small);
    }
}
