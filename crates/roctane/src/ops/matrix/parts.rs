//! A convolution whose blocks are too few to fill the chip evenly divides its depth among more of them. Each leaves its
//! sums in f32, and `join_parts` adds them in order and ends the convolution.

use bytemuck::{Pod, Zeroable};

use super::product::Product;
use super::steps::{ClosingArgs, pixel_strides};
use crate::ops::launch::{THREADS, int};
use crate::ops::programs;
use crate::{DType, Device, Result, Tensor};

/// The blocks that keep a compute unit busy.
const RESIDENT: usize = 2;
/// A round is one tap of one chunk of channels. A shorter part would be mostly its start and its stores.
const LEAST_ROUNDS: usize = 12;
/// The rounds that take a block as long as the join's launch takes the chip.
const JOIN_ROUNDS: usize = 24;
/// The rounds that take a block as long as its sums take to be stored and read again.
const PART_ROUNDS: usize = 20;
/// The most parts that a compute unit is given for the sake of an even load.
const MOST_TURNS: usize = 5;
/// `SLOT` in `join_parts`.
const SLOT_PIXELS: usize = 8;

/// Into how many parts to divide each of `blocks`, which walk `taps` taps of `chunks` chunks of channels.
///
/// Their sums never take more than [`MOST_TURNS`] blocks' worth for each compute unit.
pub(super) fn count(blocks: usize, chunks: usize, taps: usize, compute_units: usize) -> usize {
    let rounds = chunks.saturating_mul(taps);
    let most = |each: usize| (each * compute_units / blocks).min(rounds / LEAST_ROUNDS).min(chunks).max(1);
    if blocks <= compute_units {
        let parts = most(RESIDENT);
        return if rounds - rounds / parts >= JOIN_ROUNDS { parts } else { 1 };
    }
    // The chip waits for the units that have one block more than the others. The estimate is rough, so it must gain much.
    let time = |parts: usize| match (blocks * parts).div_ceil(compute_units.max(1)) {
        turns if parts == 1 => turns * rounds / 8 * 7,
        turns => turns * (rounds / parts + PART_ROUNDS) + JOIN_ROUNDS,
    };
    (1..=most(MOST_TURNS)).min_by_key(|&parts| time(parts)).unwrap_or(1)
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct JoinArgs {
    parts: u64,
    bias: u64,
    residual: u64,
    output: u64,
    moments: u64,
    residual_strides: [i64; 3],
    output_strides: [i64; 3],
    closing: ClosingArgs,
    part_count: i32,
    part_size: i32,
    count: i32,
    channels: i32,
    width: i32,
    pixels: i32,
    slots: i32,
    unused: i32,
}

impl Device {
    /// Ends `product` from its dense `parts`, and returns its partial moments if they are wanted.
    pub(super) fn join_parts(&self, product: &Product, parts: &Tensor) -> Result<Option<Tensor>> {
        let &Product { op, output, .. } = product;
        let [images, channels, height, width] = [0, 1, 2, 3].map(|axis| output.shape[axis]);
        let (wave, slots) = (self.chip().wave_size() as usize, (height * width).div_ceil(SLOT_PIXELS));
        let moments = product.wants_moments.then(|| self.empty(&[images, channels / 4, slots, 4], DType::F32));
        let moments = moments.transpose()?;
        let args = JoinArgs {
            parts: parts.address(),
            bias: product.bias.map_or(0, Tensor::address),
            residual: product.residual.map_or(0, Tensor::address),
            output: output.address(),
            moments: moments.as_ref().map_or(0, Tensor::address),
            residual_strides: product.residual.map(pixel_strides).unwrap_or_default(),
            output_strides: pixel_strides(output),
            closing: product.closing.args(),
            part_count: int(op, parts.len() / output.len())?,
            part_size: int(op, output.len())?,
            count: int(op, images * slots * (channels / 4).div_ceil(wave / SLOT_PIXELS) * wave)?,
            channels: int(op, channels)?,
            width: int(op, width)?,
            pixels: int(op, height * width)?,
            slots: int(op, slots)?,
            unused: 0,
        };
        let blocks = (args.count as u32).div_ceil(THREADS);
        self.launch(&programs::pixels(self.chip(), output.dtype), "join_parts", [blocks, 1, 1], THREADS, &args)?;
        Ok(moments)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_few_and_deep_blocks_are_divided() {
        // 1,280 channels at 8 x 8 and 16 x 16, and 640 at 32 x 32, for two images on 132 compute units.
        assert_eq!([(20, 40), (40, 40), (80, 20)].map(|(blocks, chunks)| count(blocks, chunks, 9, 132)), [13, 6, 3]);
        assert_eq!(
            [160, 240, 320, 700].map(|blocks| count(blocks, 40, 9, 132)),
            [4, 1, 1, 1],
            "only 160 load it unevenly"
        );
        assert_eq!(count(160, 10, 9, 132), 1, "short blocks gain less than their sums cost");
        assert_eq!(count(1, 2, 9, 132), 1, "the join would cost more than it saves");
        assert_eq!(count(1, 3, 999, 132), 3, "a frame's chunks are the most, so that no part is empty");
    }
}
