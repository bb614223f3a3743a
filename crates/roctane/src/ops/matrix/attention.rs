//! Attention: the op of `attention.hip`.

use bytemuck::{Pod, Zeroable};

use super::heads::{Masking, Scores};
use super::narrow;
use super::pack::{Side, chunk};
use super::tiles::TILE_COLUMNS;
use crate::ops::launch::{FLOP_PER_UNIT, MAX_DEPTH, extents, int};
use crate::{DType, Device, Error, Result, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AttentionArgs {
    queries: u64,
    keys: u64,
    values: u64,
    output: u64,
    earlier: u64,
    later: u64,
    rounds: [i32; 2],
    query_count: i32,
    key_count: i32,
    width: i32,
    steps: i32,
    scale: f32,
    column_blocks: i32,
    query_blocks: i32,
    first_block: u32,
    masking: Masking,
}

const OP: &str = "attention";

/// Attention's keys and values in the form that its kernel reads, for any number of blocks of queries.
#[derive(Debug, Clone)]
pub struct KeyValues {
    keys: Tensor,
    values: Tensor,
    /// The keys' batch, tokens and width.
    shape: [usize; 3],
    /// The values'.
    width: usize,
    /// The chunks that the keys' width is padded to.
    chunks: usize,
    padded_keys: usize,
}

/// A launch takes at least one round of keys, over their whole width.
pub(super) fn check_depth(depth: usize) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Error::invalid(OP, format!("keys {depth} wide are over the limit of {MAX_DEPTH}")));
    }
    Ok(())
}

impl Device {
    /// `softmax(scale * queries * keys^T) * values`, each `[batch, tokens, width]` with any strides. Heads go in the
    /// batch.
    ///
    /// Memory grows with the tokens, not their square. Heads up to 160 wide, in multiples of 8, are read where they lie.
    /// Other operands are repacked and then dropped, so one that the caller no longer holds is free before the next is
    /// packed.
    pub fn attention(&self, queries: Tensor, keys: Tensor, values: Tensor, scale: f32) -> Result<Tensor> {
        if let Some([queries, keys, values]) = narrow::as_heads([&queries, &keys, &values]) {
            let result = self.attention_heads(&queries, &keys, &values, Scores::scaled(scale).nan_if_hidden())?;
            return result.reshape(&result.shape[1..]);
        }
        self.attend(queries, &self.key_values(keys, values)?, scale)
    }

    /// The first half of [`attention`](Self::attention), for queries that come in blocks.
    pub fn key_values(&self, keys: Tensor, values: Tensor) -> Result<KeyValues> {
        self.pack_key_values(keys, values, false)
    }

    pub(crate) fn pack_key_values(&self, keys: Tensor, values: Tensor, masked: bool) -> Result<KeyValues> {
        let dtype = self.float_operands(OP, &keys, &[&values])?;
        let shape @ [batch, key_count, depth] = extents(OP, &keys, "batch, tokens, width")?;
        let [_, _, width] = extents(OP, &values, "batch, tokens, width")?;
        if values.shape != [batch, key_count, width] || key_count == 0 || depth == 0 {
            return Err(Error::invalid(OP, format!("keys {shape:?} and values {:?} do not go together", values.shape)));
        }
        check_depth(depth)?;
        let target = self.target(dtype)?;
        let (_, tiles) = target.attention(width, masked);
        let chunks = depth.div_ceil(chunk(dtype)).next_multiple_of(tiles.ahead.div_ceil(target.unit.chunk_steps()));
        let padded_keys = key_count.next_multiple_of(tiles.waves_across * TILE_COLUMNS);
        let pack =
            |operand: Tensor, axes: [usize; 3], size| self.pack(target, Side::Right, &operand.permute(&axes)?, size);
        let keys = pack(keys, [0, 1, 2], [padded_keys, chunks * chunk(dtype)])?;
        let values = pack(values, [0, 2, 1], [width.next_multiple_of(tiles.block_columns()), padded_keys])?;
        Ok(KeyValues { keys, values, shape, width, chunks, padded_keys })
    }

    /// The second half of [`attention`](Self::attention).
    pub fn attend(&self, queries: Tensor, key_values: &KeyValues, scale: f32) -> Result<Tensor> {
        self.attend_masked(queries, key_values, scale, None)
    }

    /// There is `masking` if and only if the keys and values were packed for it.
    pub(crate) fn attend_masked(
        &self,
        queries: Tensor,
        key_values: &KeyValues,
        scale: f32,
        masking: Option<Masking>,
    ) -> Result<Tensor> {
        self.attend_within(queries, key_values, scale, masking, FLOP_PER_UNIT)
    }

    /// `block_limit` is the most arithmetic that one block does in one launch.
    fn attend_within(
        &self,
        queries: Tensor,
        key_values: &KeyValues,
        scale: f32,
        masking: Option<Masking>,
        block_limit: u64,
    ) -> Result<Tensor> {
        let &KeyValues { ref keys, ref values, shape, width, chunks, padded_keys } = key_values;
        let dtype = self.float_operands(OP, &queries, &[keys])?;
        let ([batch, query_count, depth], key_count) = (extents(OP, &queries, "batch, tokens, width")?, shape[1]);
        if shape != [batch, key_count, depth] {
            return Err(Error::invalid(
                OP,
                format!("queries {:?} and keys {shape:?} do not go together", queries.shape),
            ));
        }
        if !scale.is_finite() {
            return Err(Error::invalid(OP, format!("the scale is {scale}")));
        }
        if queries.is_empty() || width == 0 {
            return self.empty(&[batch, query_count, width], dtype);
        }

        let target = self.target(dtype)?;
        let (program, tiles) = target.attention(width, masking.is_some());
        let (chunk_steps, padded_depth) = (target.unit.chunk_steps(), chunks * chunk(dtype));
        let (query_blocks, column_blocks) =
            (query_count.div_ceil(tiles.block_rows()), width.div_ceil(tiles.block_columns()));
        let pack = |operand: Tensor| {
            self.pack(target, Side::Left, &operand, [query_blocks * tiles.block_rows(), padded_depth])
        };
        let queries = pack(queries)?;
        let output = self.empty(&[batch, query_count, width], dtype)?;

        let mut args = AttentionArgs {
            queries: queries.address(),
            keys: keys.address(),
            values: values.address(),
            output: output.address(),
            earlier: 0,
            later: 0,
            rounds: [0, 0],
            query_count: int(OP, query_count)?,
            key_count: int(OP, key_count)?,
            width: int(OP, width)?,
            steps: int(OP, chunks * chunk_steps)?,
            scale,
            column_blocks: int(OP, column_blocks)?,
            query_blocks: int(OP, query_blocks)?,
            first_block: 0,
            masking: masking.unwrap_or_else(Zeroable::zeroed),
        };
        let blocks = int(OP, batch * query_blocks * column_blocks)? as u64;
        let round_keys = tiles.waves_across * TILE_COLUMNS;
        let rounds = padded_keys / round_keys;
        let round_flop = 2 * (tiles.block_rows() * round_keys * (padded_depth + tiles.block_columns())) as u64;
        self.rehearse(|notes| notes.flop += blocks as f64 * rounds as f64 * round_flop as f64);

        // One block walks all the keys, so past a point no number of blocks makes a short launch.
        let parts = (rounds as u64 * round_flop).div_ceil(block_limit) as usize;
        let part_rounds = rounds.div_ceil(parts);
        let mut earlier: Option<Tensor> = None;
        for first in (0..rounds).step_by(part_rounds) {
            let end = rounds.min(first + part_rounds);
            let weights = || self.empty(&[blocks as usize, tiles.block_rows(), 2], DType::F32);
            let later = (end < rounds).then(weights).transpose()?;
            [args.earlier, args.later] = [&earlier, &later].map(|weights| weights.as_ref().map_or(0, Tensor::address));
            args.rounds = [int(OP, first)?, int(OP, end)?];
            let from = |block| AttentionArgs { first_block: block as u32, ..args };
            let flop = (end - first) as u64 * round_flop;
            self.launch_blocks(&program, "attention", blocks, flop, tiles.threads(self.chip()), from)?;
            earlier = later;
        }
        self.inherit(&output, [&queries, keys, values]);
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DeviceOptions;

    // The first block of these causal queries sees nothing of the last two rounds of keys.
    const QUERIES: usize = 150;
    const KEYS: usize = 200;
    const WIDTH: usize = 37;

    /// Checks that one launch for each round of keys gives what a single launch does, which it returns.
    fn check_parts(scale: f32, masking: impl Fn(&Tensor) -> Option<Masking>) -> Result<Vec<f32>> {
        let cache = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/test-kernels");
        let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?).cache_dir(cache))?;
        // Query 0 sees no key, query 1 only the first round's, and query 2 only the last two rounds'.
        let hidden = |query, key| [true, key >= 50, key < 130].get(query) == Some(&true);
        let term = |at: usize| if hidden(at / KEYS, at % KEYS) { f32::NEG_INFINITY } else { (at % 7) as f32 };
        let bias = device.tensor_from_slice(&(0..QUERIES * KEYS).map(term).collect::<Vec<_>>(), &[QUERIES, KEYS])?;
        let masking = masking(&bias);
        let operand = |tokens, width, seed| device.normal(&[2, tokens, width], 0.0, 1.0, seed, DType::F32);
        let queries = operand(QUERIES, 9, 1)?;
        let key_values = device.pack_key_values(operand(KEYS, 9, 2)?, operand(KEYS, WIDTH, 3)?, masking.is_some())?;
        let attend = |device: &Device, limit| device.attend_within(queries.clone(), &key_values, scale, masking, limit);
        let launches = |limit| device.plan(|device| attend(device, limit)).map(|plan| plan.launches());
        assert_eq!(launches(1)?, launches(u64::MAX)? + 3);
        let (whole, parts) = (attend(&device, u64::MAX)?.to_vec::<f32>()?, attend(&device, 1)?.to_vec::<f32>()?);
        assert!(
            whole.iter().zip(parts).all(|(whole, part)| (whole - part).abs() < 1e-5 || whole.is_nan() && part.is_nan())
        );
        Ok(whole)
    }

    #[test]
    fn keys_taken_in_parts_give_what_they_give_together() -> Result<()> {
        for scale in [2.0, -2.0, 0.0] {
            assert!(check_parts(scale, |_| None)?.iter().all(|value| value.is_finite()));
        }
        Ok(())
    }

    #[test]
    fn so_do_masked_keys_even_if_a_query_sees_none_of_a_part() -> Result<()> {
        let plain = Masking { key_heads: 1, tokens: QUERIES as i32, ..Zeroable::zeroed() };
        let causal = check_parts(2.0, |_| Some(Masking { causal: 1, cap: 5.0, ..plain }))?;
        assert!(causal.iter().all(|value| value.is_finite()));
        let strides = [0, 0, KEYS as i64, 1];
        let biased = |hidden| check_parts(2.0, |bias| Some(Masking { bias: bias.address(), strides, hidden, ..plain }));
        let (zeros, nans) = (biased(0.0)?, biased(f32::NAN)?);
        assert!(zeros[..WIDTH] == [0.0; WIDTH] && nans[..WIDTH].iter().all(|value| value.is_nan()));
        assert_eq!(zeros[WIDTH..QUERIES * WIDTH], nans[WIDTH..QUERIES * WIDTH]);
        Ok(())
    }
}
