//! Attention: the op of `attention.hip`.

use bytemuck::{Pod, Zeroable};

use super::launch::{extents, grid, int, launches};
use super::pack::{Side, chunk};
use super::tiles::TILE_COLUMNS;
use crate::{Device, Error, Result, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct AttentionArgs {
    queries: u64,
    keys: u64,
    values: u64,
    output: u64,
    query_count: i32,
    key_count: i32,
    width: i32,
    steps: i32,
    scale: f32,
    column_blocks: i32,
    query_blocks: i32,
    first_block: u32,
}

impl Device {
    /// `softmax(scale * queries * keys^T) * values`, each `[batch, tokens, width]` with any strides. Heads go in the
    /// batch.
    ///
    /// Memory grows with the tokens, not their square. Each operand is repacked and then dropped, so one that the caller
    /// no longer holds is free before the next is packed.
    pub fn attention(&self, queries: Tensor, keys: Tensor, values: Tensor, scale: f32) -> Result<Tensor> {
        const OP: &str = "attention";
        let dtype = self.float_operands(OP, &queries, &[&keys, &values])?;
        let [batch, query_count, depth] = extents(OP, &queries, "batch, tokens, width")?;
        let [_, key_count, width] = extents(OP, &values, "batch, tokens, width")?;
        if keys.shape != [batch, key_count, depth] || values.shape[0] != batch || key_count == 0 || depth == 0 {
            let (q, k, v) = (&queries.shape, &keys.shape, &values.shape);
            return Err(Error::invalid(OP, format!("queries {q:?}, keys {k:?} and values {v:?} do not go together")));
        }
        if !scale.is_finite() {
            return Err(Error::invalid(OP, format!("the scale is {scale}")));
        }
        if queries.is_empty() || values.is_empty() {
            return self.empty(&[batch, query_count, width], dtype);
        }

        let target = self.target(dtype)?;
        let (program, tiles) = target.attention(width);
        let chunk_steps = target.unit.chunk_steps();
        let chunks = depth.div_ceil(chunk(dtype)).next_multiple_of(tiles.ahead.div_ceil(chunk_steps));
        let padded_depth = chunks * chunk(dtype);
        let padded_keys = key_count.next_multiple_of(tiles.waves_across * TILE_COLUMNS);
        let (query_blocks, column_blocks) =
            (query_count.div_ceil(tiles.block_rows()), width.div_ceil(tiles.block_columns()));

        let pack =
            |side, operand: Tensor, axes: [usize; 3], size| self.pack(target, side, &operand.permute(&axes)?, size);
        let queries = pack(Side::Left, queries, [0, 1, 2], [query_blocks * tiles.block_rows(), padded_depth])?;
        let keys = pack(Side::Right, keys, [0, 1, 2], [padded_keys, padded_depth])?;
        let values = pack(Side::Right, values, [0, 2, 1], [column_blocks * tiles.block_columns(), padded_keys])?;
        let output = self.empty(&[batch, query_count, width], dtype)?;

        let mut args = AttentionArgs {
            queries: queries.address(),
            keys: keys.address(),
            values: values.address(),
            output: output.address(),
            query_count: int(OP, query_count)?,
            key_count: int(OP, key_count)?,
            width: int(OP, width)?,
            steps: int(OP, chunks * chunk_steps)?,
            scale,
            column_blocks: int(OP, column_blocks)?,
            query_blocks: int(OP, query_blocks)?,
            first_block: 0,
        };
        let blocks = int(OP, batch * query_blocks * column_blocks)? as u64;
        let block_flop = 2 * (tiles.block_rows() * padded_keys * (padded_depth + tiles.block_columns())) as u64;
        self.rehearse(|notes| notes.flop += blocks as f64 * block_flop as f64);
        for range in launches(blocks, block_flop, self.chip().compute_units()) {
            args.first_block = range.start as u32;
            self.launch(&program, "attention", grid(&range), tiles.threads(self.chip()), &args)?;
        }
        Ok(output)
    }
}
