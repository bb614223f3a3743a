//! How the threads of a block share out rows. `team.h` is the kernels' side.

use bytemuck::{Pod, Zeroable};

use super::walk::{Axis, Walk};
use crate::ops::launch::THREADS;
use crate::{Chip, Tensor};

/// The loads that each member should have at least, before a team grows.
const LOADS: usize = 4;

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Pod, Zeroable)]
pub(crate) struct Teams {
    size_log2: u32,
    interleaved: u32,
}

impl Teams {
    /// For rows of `loads` loads each, whose elements are closer to each other than to the next row's.
    pub fn consecutive(loads: usize) -> Self {
        Self::with_members(loads.div_ceil(LOADS))
    }

    /// Of that many neighbours at least, or of a whole block.
    pub fn with_members(count: usize) -> Self {
        Self { size_log2: count.min(THREADS as usize).next_power_of_two().ilog2(), interleaved: 0 }
    }

    /// For `rows`, whose operand 1 is the input, of `loads` loads each that lie `stride` elements apart.
    pub fn new<const K: usize>(chip: &Chip, rows: &Walk<K>, loads: usize, stride: isize) -> Self {
        let inner = rows.axes[0];
        let interleaved = inner.size > 1 && inner.strides[1] < stride;
        let mut size: usize = 1 << Self::consecutive(loads).size_log2;
        if interleaved {
            // Neighbouring threads take neighbouring rows, so teams grow only to fill the chip.
            let neighbours = inner.size.min(32).next_power_of_two();
            let filling = (filling_blocks(chip) * THREADS as usize).div_ceil(rows.count().max(1));
            size = size.min(THREADS as usize / neighbours).min(filling.next_power_of_two());
        }
        Self { size_log2: size.ilog2(), interleaved: interleaved.into() }
    }

    pub fn in_a_block(self) -> usize {
        THREADS as usize >> self.size_log2
    }

    pub fn blocks(self, rows: usize) -> usize {
        rows.div_ceil(self.in_a_block())
    }

    /// How many loads of a row one team takes. Rows are divided when there are too few to fill the chip.
    pub fn part_length(self, chip: &Chip, rows: usize, loads: usize) -> usize {
        let round = LOADS << self.size_log2;
        let parts = filling_blocks(chip).div_ceil(self.blocks(rows).max(1));
        loads.div_ceil(parts).next_multiple_of(round).clamp(8 * round, 1024 * round)
    }
}

fn filling_blocks(chip: &Chip) -> usize {
    8 * chip.compute_units().max(1) as usize
}

/// A step for each row of `input` that runs along `axes`, in the input's order in memory.
pub(crate) fn rows<const K: usize>(input: &Tensor, axes: &[usize], operands: [&Tensor; K]) -> Walk<K> {
    let others = input.axis_order().into_iter().rev().filter(|axis| !axes.contains(axis));
    Walk::new(others.map(|axis| Axis { size: input.shape[axis], strides: operands.map(|t| t.strides[axis] as isize) }))
}
