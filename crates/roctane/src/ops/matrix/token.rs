//! Attention of one query a head: the op of `token.hip`.

use bytemuck::{Pod, Zeroable};

use super::heads::Scores;
use super::narrow::Tokens;
use crate::ops::launch::int;
use crate::ops::programs;
use crate::{DType, Device, Result, Tensor};

const OP: &str = "attention";

/// `THREADS` in `token.hip`.
const THREADS: u32 = 512;

/// The widest head of the kernel with the smaller teams.
const NARROW: usize = 128;

/// The floats of a `Blend`.
const BLEND: usize = 3;

/// One block reads this many keys in about the time that a second launch, for merging parts, costs the host.
const FEW_KEYS: usize = 1024;

/// A slow card's block reads this many in a small share of the time that a launch may take.
const MOST_KEYS: usize = 1 << 16;

/// What a byte of keys costs a launch, counted as arithmetic.
const FLOP_PER_BYTE: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TokenArgs {
    operands: [Tokens; 3],
    output: Tokens,
    bias: Tokens,
    bias_key_stride: i64,
    parts: u64,
    heads: u32,
    sharing: u32,
    part_count: u32,
    first_block: u32,
    key_count: i32,
    part_keys: i32,
    depth: i32,
    width: i32,
    scale: f32,
    cap: f32,
    hidden: f32,
    unused: i32,
}

/// Whether this kernel is the faster one for narrow heads. Over a long cache of 16 bits, `heads.hip` gains by reading
/// each key once for all the heads that share it.
pub(super) fn suits(queries: &Tensor, keys: &Tensor) -> bool {
    queries.shape[2] == 1 && (queries.dtype == DType::F32 || keys.shape[2] <= FEW_KEYS)
}

/// The keys that one block takes.
fn part_keys(keys: usize, queries: usize, compute_units: usize) -> usize {
    let parts = if keys <= FEW_KEYS { 1 } else { (compute_units / queries).clamp(1, 4 * keys / FEW_KEYS) };
    keys.div_ceil(parts.max(keys.div_ceil(MOST_KEYS)))
}

impl Device {
    /// As [`Device::attend_narrow`], for operands that [suit](suits) and lie well.
    pub(super) fn attend_token(&self, operands: [&Tensor; 3], scores: Scores, output: &Tensor) -> Result<()> {
        let [queries, _, values] = operands;
        let [heads, depth] = [1, 3].map(|axis| queries.shape[axis]);
        let [key_heads, key_count, width] = [1, 2, 3].map(|axis| values.shape[axis]);
        let count = queries.shape[0] * heads;
        let part_keys = part_keys(key_count, count, self.chip().compute_units() as usize);
        let part_count = key_count.div_ceil(part_keys);
        let blocks = int(OP, count.saturating_mul(part_count))? as u64;
        self.rehearse(|notes| notes.flop += 2.0 * count as f64 * (key_count * (depth + width)) as f64);

        let parts = (part_count > 1).then(|| self.empty(&[count, part_count, width, BLEND], DType::F32)).transpose()?;
        let args = TokenArgs {
            operands: operands.map(Tokens::of),
            output: Tokens::of(output),
            bias: scores.bias.map_or(Tokens::zeroed(), Tokens::of),
            bias_key_stride: scores.bias.map_or(0, |bias| bias.strides[3] as i64),
            parts: parts.as_ref().map_or(0, Tensor::address),
            heads: heads as u32,
            sharing: (heads / key_heads) as u32,
            part_count: part_count as u32,
            first_block: 0,
            key_count: int(OP, key_count)?,
            part_keys: part_keys as i32,
            depth: depth as i32,
            width: width as i32,
            scale: scores.scale,
            cap: scores.cap.unwrap_or(0.0),
            hidden: scores.hidden,
            unused: 0,
        };
        let program = programs::token(self.chip(), output.dtype);
        let kernel = if depth.max(width) <= NARROW { "token" } else { "wide_token" };
        let from = |block| TokenArgs { first_block: block as u32, ..args };
        let cost = FLOP_PER_BYTE * part_keys * (depth + width) * output.dtype.size();
        self.launch_blocks(&program, kernel, blocks, cost as u64, THREADS, from)?;
        if part_count > 1 {
            let cost = FLOP_PER_BYTE * part_count * width * BLEND * size_of::<f32>();
            self.launch_blocks(&program, "merge_token", count as u64, cost as u64, width as u32, from)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_divided_only_if_they_are_many_and_the_chip_has_room_or_a_launch_would_be_long() {
        assert_eq!(part_keys(1024, 32, 132), 1024);
        assert_eq!(part_keys(4096, 32, 132), 1024);
        assert_eq!(part_keys(2048, 1, 132), 256);
        assert_eq!(part_keys(4096, 256, 48), 4096);
        assert_eq!(part_keys(1 << 20, 256, 48), MOST_KEYS);
    }
}
