//! The steps between a transformer's products: the ops of `transformer.hip`, which serve `roctane-vae`.

use bytemuck::{Pod, Zeroable};

use super::team::Teams;
use crate::ops::launch::{THREADS, extents, int};
use crate::ops::programs;
use crate::{DType, Device, Error, Result, Tensor};

/// `WIDE` in `bundle.h`.
const WIDE: usize = 8;

/// The FLOP that take as long as these kernels take over one element.
const ELEMENT_FLOP: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct StreamArgs {
    addresses: [u64; 4],
    teams: Teams,
    first_row: u32,
    rows: i32,
    width: i32,
    epsilon: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct TurnArgs {
    heads: [[u64; 3]; 2],
    tables: [u64; 2],
    teams: Teams,
    first_row: u32,
    extents: [i32; 5],
    epsilon: f32,
    unused: u32,
}

impl Device {
    /// Adds `branch * scale` to `stream`, and overwrites `branch` with the RMS norm of that sum times `weight`.
    ///
    /// Both are row-major `[tokens, width]`, with a width that is a multiple of 8. All but the branch are f32.
    #[doc(hidden)]
    pub fn add_and_norm(&self, stream: &Tensor, branch: &Tensor, vectors: [&Tensor; 2], epsilon: f32) -> Result<()> {
        const OP: &str = "add_and_norm";
        let [scale, weight] = vectors;
        let dtype = self.float_operands(OP, branch, &[])?;
        let [rows, width] = extents(OP, branch, "tokens, width")?;
        let all = [stream, branch, scale, weight];
        let is_dense =
            |tensor: &&Tensor| tensor.is_contiguous() && tensor.has_aligned_runs(tensor.shape.len() - 1, WIDE);
        let agree = stream.shape == branch.shape && vectors.iter().all(|vector| vector.shape == [width]);
        if self.operands(stream, &vectors)? != DType::F32 || !agree || !all.iter().all(is_dense) {
            return Err(Error::invalid(OP, format!("{all:?} are not dense rows of whole runs, with an f32 stream")));
        }
        stream.check_writable(OP, &[branch, scale, weight], &[])?;
        branch.check_writable(OP, &vectors, &[])?;

        let teams = Teams::with_members(width / WIDE);
        let (addresses, rows_and_width) = (all.map(Tensor::address), [int(OP, rows)?, int(OP, width)?]);
        self.launch_teams("add_and_norm", dtype, teams, [rows, width], |first_row| {
            let [rows, width] = rows_and_width;
            StreamArgs { addresses, teams, first_row, rows, width, epsilon }
        })?;
        [stream, branch].into_iter().for_each(|output| self.inherit(output, all));
        Ok(())
    }

    /// Overwrites each head of queries and of keys with its RMS norm, whose first elements are turned as
    /// [`Pairing::Halves`](crate::Pairing) turns them.
    ///
    /// Both are `[tokens, heads, width]`, with consecutive heads of up to 256. The cosines and the sines are row-major
    /// f32 `[positions, pairs]`, which repeat along the tokens.
    #[doc(hidden)]
    pub fn norm_and_turn(&self, operands: [&Tensor; 2], tables: [&Tensor; 2], epsilon: f32) -> Result<()> {
        const OP: &str = "norm_and_turn";
        let ([queries, keys], [cosines, sines]) = (operands, tables);
        let dtype = self.float_operands(OP, queries, &[keys])?;
        let [tokens, heads, width] = extents(OP, queries, "tokens, heads, width")?;
        let [positions, pairs] = extents(OP, cosines, "positions, pairs")?;
        let agree = keys.shape == queries.shape && sines.shape == cosines.shape && positions > 0 && 2 * pairs <= width;
        if self.operands(cosines, &[sines])? != DType::F32
            || !(agree && width <= THREADS as usize)
            || !(operands.iter().all(|operand| operand.strides[2] == 1)
                && tables.into_iter().all(Tensor::is_contiguous))
        {
            return Err(Error::invalid(OP, format!("{operands:?} cannot be turned by {tables:?}")));
        }
        operands.iter().try_for_each(|operand| operand.check_writable(OP, &tables, &[]))?;

        let wide = operands.iter().all(|operand| operand.has_aligned_runs(2, WIDE))
            && tables.iter().all(|table| table.has_aligned_runs(1, WIDE));
        let (kernel, run) = if wide { ("norm_and_turn_wide", WIDE) } else { ("norm_and_turn", 1) };
        let teams = Teams::with_members(width / run);
        let extents = [int(OP, tokens * heads)?, int(OP, heads)?, int(OP, positions)?, width as i32, pairs as i32];
        self.launch_teams(kernel, dtype, teams, [tokens * heads, 2 * width], |first_row| TurnArgs {
            heads: operands.map(|operand| [operand.address(), operand.strides[0] as u64, operand.strides[1] as u64]),
            tables: tables.map(Tensor::address),
            teams,
            first_row,
            extents,
            epsilon,
            unused: 0,
        })?;
        operands.into_iter().for_each(|output| self.inherit(output, [output, cosines, sines]));
        Ok(())
    }

    /// Gives each of `rows` of `length` a team. `args` is given each launch's first row.
    fn launch_teams<A: Pod>(
        &self,
        kernel: &'static str,
        dtype: DType,
        teams: Teams,
        [rows, length]: [usize; 2],
        args: impl Fn(u32) -> A,
    ) -> Result<()> {
        let (program, together) = (programs::transformer(self.chip(), dtype), teams.in_a_block());
        let (blocks, flop) = (teams.blocks(rows) as u64, (together * length * ELEMENT_FLOP) as u64);
        self.launch_blocks(&program, kernel, blocks, flop, THREADS, |block| args(block as u32 * together as u32))
    }
}
