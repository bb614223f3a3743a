//! Products of a few rows with a matrix that is read once, as it is stored: `matvec` of `blocks.hip`.

use bytemuck::{Pod, Zeroable};

use super::ending::{Ending, EndingArgs};
use super::panels::Lie;
use super::quantized::format::RUN;
use super::quantized::weights::{Lines, Scales};
use crate::ops::launch::{dtype_code, int};
use crate::ops::programs;
use crate::{Device, Result, Tensor};

const OP: &str = "matmul";

/// These two are those of `blocks.hip`.
pub(crate) const THREADS: u32 = 128;
const MOST_SUMS: usize = 32;

/// The blocks that a compute unit is given at once.
const RESIDENT: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MatvecArgs {
    ending: EndingArgs,
    input: u64,
    matrices: u64,
    choices: u64,
    scales: Scales,
    input_strides: [i64; 2],
    matrix_bytes: i64,
    line_bytes: i32,
    dtype: i32,
    batches: i32,
    pairs: i32,
    groups: [u32; 2],
    team_bits: u32,
    team_lines: u32,
    first_block: u32,
    unused: u32,
}

/// Whether `[batch, rows, depth]` times `[batch, depth, lines]` of plain floats reads the matrices once in this kernel.
pub(crate) fn suits(rows: &Tensor, matrices: &Tensor) -> bool {
    rows.shape[1] <= 4 && rows.has_aligned_runs(2, 2 * RUN) && Lie::of(matrices, 2, 1) == Lie::Along
}

/// The lines of each team, when `lines` are shared by `teams` that can all run at once. A team loads its rows once for
/// all its lines, and a second wave of blocks would leave the memory idle as the first one ends.
fn team_lines(lines: usize, teams: usize, tile_rows: usize) -> usize {
    lines.div_ceil(teams).next_multiple_of(4 / tile_rows).min(MOST_SUMS / tile_rows)
}

impl Device {
    /// `[batch, rows, depth]` times the transposes of matrices whose depth is whole pairs of runs. Nothing is empty, and
    /// the output and the ending are as [`Ending::args`] takes them.
    ///
    /// If the matrices have a first axis, each batch takes the one that `choices`, dense u32 in range, gives it, or else
    /// its own.
    pub(crate) fn matvec(
        &self,
        input: &Tensor,
        matrices: &Lines,
        choices: Option<&Tensor>,
        output: &Tensor,
        ending: Ending,
    ) -> Result<()> {
        let copy = (!input.has_aligned_runs(2, RUN)).then(|| self.fresh_copy(input)).transpose()?;
        let (input, codes) = (copy.as_ref().unwrap_or(input), &matrices.codes);
        let [batches, rows, lines] = [0, 1, 2].map(|axis| output.shape[axis]);
        let (kernel, tile_rows) = if rows == 1 { ("matvec_one", 1) } else { ("matvec_two", 2) };
        let pairs = int(OP, matrices.depth)? / (2 * RUN) as i32;
        let team = (pairs as u32).next_power_of_two().clamp(4, THREADS);
        let (block_teams, row_groups) = ((THREADS / team) as usize, rows.div_ceil(tile_rows));
        let resident = self.chip().compute_units().max(1) as usize * RESIDENT * block_teams;
        let team_lines = team_lines(batches * row_groups * lines, resident, tile_rows);
        let line_groups = lines.div_ceil(team_lines);
        let teams = int(OP, batches * row_groups * line_groups)? as u64;
        let (line_axis, size) = (codes.shape.len() - 2, codes.dtype.size());
        let args = MatvecArgs {
            ending: ending.args(output, None)?,
            input: input.address(),
            matrices: codes.address(),
            choices: choices.map_or(0, Tensor::address),
            scales: Scales::of(matrices.scale.as_ref()),
            input_strides: [0, 1].map(|axis| input.strides[axis] as i64),
            matrix_bytes: if line_axis == 0 { 0 } else { (codes.strides[0] * size) as i64 },
            line_bytes: int(OP, codes.strides[line_axis] * size)?,
            dtype: dtype_code(input.dtype),
            batches: batches as i32,
            pairs,
            groups: [row_groups as u32, line_groups as u32],
            team_bits: team.ilog2(),
            team_lines: team_lines as u32,
            first_block: 0,
            unused: 0,
        };
        // Reading an element takes a compute unit about as long as 64 operations.
        let block_flop = (block_teams * 64 * team_lines * matrices.depth) as u64;
        let program = programs::blocks(self.chip(), matrices.format);
        let from = |block| MatvecArgs { first_block: block as u32, ..args };
        self.launch_blocks(&program, kernel, teams.div_ceil(block_teams as u64), block_flop, THREADS, from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_spread_over_one_wave_of_teams_as_far_as_their_sums_fit() {
        assert_eq!([1, 4096, 14_336, 128_256].map(|lines| team_lines(lines, 528, 1)), [4, 8, 28, 32]);
        assert_eq!([1, 3000, 128_256].map(|lines| team_lines(lines, 528, 2)), [2, 6, 16]);
    }
}
