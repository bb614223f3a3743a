//! Attention over heads up to 160 wide, from operands where they lie: the op of `heads.hip`.

use bytemuck::{Pod, Zeroable};

use super::heads::Scores;
use super::panels::{HeadTiles, Lie};
use super::token;
use crate::ops::launch::{FLOP_PER_UNIT, int};
use crate::{DType, Device, Result, Tensor};

const OP: &str = "attention";

/// `RUN` in `tile.h`.
const RUN: usize = 8;

/// The floats of a `Part` after its sums.
const PART_EXTRA: usize = 4;

/// A part with fewer rounds would spend more on its queries and its sums than on its keys.
const LEAST_ROUNDS: usize = 4;

/// The scales that the kernel can apply to a difference of scores, with no overflow.
const LATE_SCALES: std::ops::Range<f32> = 1e-20..1e20;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Tokens {
    start: u64,
    strides: [i64; 3],
}

impl Tokens {
    pub fn of(tensor: &Tensor) -> Self {
        Self { start: tensor.address(), strides: [0, 1, 2].map(|axis| tensor.strides[axis] as i64) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct HeadsArgs {
    operands: [Tokens; 3],
    output: Tokens,
    bias: Tokens,
    bias_key_stride: i64,
    parts: u64,
    key_heads: i32,
    sharing: i32,
    tokens: i32,
    key_count: i32,
    depth: i32,
    width: i32,
    causal: i32,
    bias_aligned: i32,
    scale: f32,
    cap: f32,
    hidden: f32,
    part_rounds: i32,
    part_count: u32,
    groups: u32,
    first_group: u32,
    first_block: u32,
}

/// Whether the kernel takes queries, keys and values of these shapes.
pub(super) fn suits(operands: [&Tensor; 3]) -> bool {
    let widest = HeadTiles::WIDTHS[HeadTiles::WIDTHS.len() - 1];
    operands.iter().all(|operand| !operand.is_empty() && operand.shape[3] <= widest && operand.shape[3] % RUN == 0)
}

/// Operands of `[heads, tokens, width]` as those of one image, if they go together and suit the kernel.
pub(super) fn as_heads(operands: [&Tensor; 3]) -> Option<[Tensor; 3]> {
    let [Some(queries), Some(keys), Some(values)] = operands.map(|operand| {
        let &[heads, tokens, width] = operand.shape.as_slice() else { return None };
        operand.broadcast_to(&[1, heads, tokens, width]).ok()
    }) else {
        return None;
    };
    let agree =
        keys.shape == [1, queries.shape[1], values.shape[2], queries.shape[3]] && values.shape[1] == keys.shape[1];
    (agree && suits([&queries, &keys, &values])).then_some([queries, keys, values])
}

/// Whether the kernel can read or write a `[batch, heads, tokens, width]` where it lies.
pub(super) fn lies_well(tensor: &Tensor) -> bool {
    Lie::of(tensor, 2, 3) == Lie::Along
}

/// The rounds of keys that one block takes. They are divided so that no launch is long, and so that few groups of
/// queries still occupy the chip.
fn part_rounds(rounds: usize, round_flop: u64, groups: usize, compute_units: usize) -> usize {
    let wanted = if 2 * groups <= compute_units { 2 * compute_units / groups } else { 1 };
    let spread = rounds.div_ceil(wanted).max(LEAST_ROUNDS);
    let parts = rounds.div_ceil(spread.min((FLOP_PER_UNIT / round_flop) as usize));
    rounds.div_ceil(parts)
}

/// Whether [fine](HeadTiles::fine) blocks finish before the usual ones. Either kind runs in turns that fill the chip, and
/// a turn of fine ones does three quarters of the work in four fifths of the time.
fn is_finer_faster(usual: usize, fine: usize, compute_units: usize) -> bool {
    4 * fine.div_ceil(3 * compute_units) < 5 * usual.div_ceil(2 * compute_units)
}

impl Device {
    /// The operands are checked and [suit](suits), the output [lies well](lies_well), and any bias has its full shape.
    pub(super) fn attend_narrow(&self, operands: [&Tensor; 3], scores: Scores, output: &Tensor) -> Result<()> {
        let readable =
            |operand: &Tensor| if lies_well(operand) { Ok(operand.clone()) } else { self.fresh_copy(operand) };
        let [queries, keys, values] = operands.map(readable);
        let (queries, keys, values) = (queries?, keys?, values?);
        if token::suits(&queries, &keys) {
            return self.attend_token([&queries, &keys, &values], scores, output);
        }
        let [batch, heads, tokens, depth] = [0, 1, 2, 3].map(|axis| queries.shape[axis]);
        let [key_heads, key_count, width] = [1, 2, 3].map(|axis| values.shape[axis]);

        let biased = scores.bias.is_some() || scores.cap.is_some() || !LATE_SCALES.contains(&scores.scale);
        let head_width = HeadTiles::WIDTHS.into_iter().find(|&room| room >= depth.max(width)).expect("the head suits");
        let (target, units) = (self.target(output.dtype)?, self.chip().compute_units().max(1) as usize);
        let (usual, listed) =
            (HeadTiles::of(target, head_width, biased), int(OP, heads / key_heads * tokens)? as usize);
        let blocks = |tiles: HeadTiles| batch * key_heads * listed.div_ceil(tiles.block_queries());
        let fine = HeadTiles::fine(target, head_width, biased);
        let tiles = fine.filter(|&fine| is_finer_faster(blocks(usual), blocks(fine), units)).unwrap_or(usual);
        let (program, groups) = (target.heads(tiles, biased), listed.div_ceil(tiles.block_queries()));
        let all_groups = int(OP, batch * key_heads * groups)? as usize;
        let rounds = key_count.div_ceil(tiles.round_keys());
        let round_flop = 4 * (tiles.block_queries() * tiles.round_keys() * head_width) as u64;
        let part_rounds = part_rounds(rounds, round_flop, all_groups, units);
        let part_count = rounds.div_ceil(part_rounds);
        self.rehearse(|notes| notes.flop += all_groups as f64 * rounds as f64 * round_flop as f64);

        // Parts wait for their merging in a workspace that does not grow with the queries.
        let pass_groups = if part_count == 1 { all_groups } else { (4 * units).div_ceil(part_count).min(all_groups) };
        let shape = [pass_groups, part_count, listed.min(tiles.block_queries()), head_width + PART_EXTRA];
        let parts = (part_count > 1).then(|| self.empty(&shape, DType::F32)).transpose()?;
        let args = HeadsArgs {
            operands: [&queries, &keys, &values].map(Tokens::of),
            output: Tokens::of(output),
            bias: scores.bias.map_or(Tokens::zeroed(), Tokens::of),
            bias_key_stride: scores.bias.map_or(0, |bias| bias.strides[3] as i64),
            parts: parts.as_ref().map_or(0, Tensor::address),
            key_heads: int(OP, key_heads)?,
            sharing: int(OP, heads / key_heads)?,
            tokens: int(OP, tokens)?,
            key_count: int(OP, key_count)?,
            depth: depth as i32,
            width: width as i32,
            causal: scores.causal.into(),
            bias_aligned: scores.bias.is_some_and(|bias| bias.has_aligned_runs(3, RUN)).into(),
            scale: scores.scale,
            cap: scores.cap.unwrap_or(0.0),
            hidden: scores.hidden,
            part_rounds: part_rounds as i32,
            part_count: part_count as u32,
            groups: groups as u32,
            first_group: 0,
            first_block: 0,
        };
        let threads = tiles.waves as u32 * self.chip().wave_size();
        for first in (0..all_groups).step_by(pass_groups) {
            let (count, args) = (pass_groups.min(all_groups - first), HeadsArgs { first_group: first as u32, ..args });
            let from = |block| HeadsArgs { first_block: block as u32, ..args };
            let (blocks, flop) = ((count * part_count) as u64, part_rounds as u64 * round_flop);
            self.launch_blocks(&program, "heads", blocks, flop, threads, from)?;
            if part_count > 1 {
                self.launch(&program, "merge_parts", [count as u32, 1, 1], threads, &args)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUND_FLOP: u64 = 4 * 128 * 64 * 128;

    #[test]
    fn fine_blocks_are_taken_where_the_usual_ones_would_leave_a_turn_mostly_empty() {
        assert_eq!([320, 512, 20_000].map(|usual| is_finer_faster(usual, 2 * usual, 132)), [true, false, false]);
    }

    #[test]
    fn keys_are_divided_only_for_few_queries_or_a_launch_that_would_be_long() {
        assert_eq!(part_rounds(72, ROUND_FLOP, 864, 48), 72);
        assert_eq!(part_rounds(72, ROUND_FLOP, 25, 48), 72);
        assert_eq!(part_rounds(2, ROUND_FLOP, 1, 48), 2);
        assert_eq!(part_rounds(120, ROUND_FLOP, 8, 48), 10);
        for (rounds, groups) in [(1 << 14, 1 << 20), (1 << 25, 1), (3815, 500)] {
            assert!(part_rounds(rounds, ROUND_FLOP, groups, 48) as u64 * ROUND_FLOP <= FLOP_PER_UNIT);
        }
    }
}
