//! Products with small weights that are expanded part by part, for the policy to multiply.

use super::layer::OP;
use super::route::Problem;
use super::weights::Lines;
use crate::ops::launch::{MAX_DEPTH, PIECE_BYTES};
use crate::ops::matrix::unit::MatrixPath;
use crate::{Device, Ending, MatmulPolicy, Result, Tensor};

/// Lines that are deepened still start on a line of the cache.
const PITCH_BYTES: usize = 128;

impl Device {
    /// All but the weights are as [`Device::stacked_product`] gives them.
    pub(super) fn expanded_product(
        &self,
        problem: &Problem,
        rows: &Tensor,
        lines: &Lines,
        output: &Tensor,
        ending: Ending,
    ) -> Result<()> {
        let can_widen = problem.unit.path() != MatrixPath::Fma && lines.is_whole() && lines.depth <= MAX_DEPTH;
        let is_optional = can_widen && problem.policy != MatmulPolicy::Vendor && !self.is_rehearsing();
        match self.empty(&[problem.part_lines(), lines.depth], rows.dtype) {
            Err(error) if error.is_out_of_memory() && is_optional => {
                tracing::debug!("the expanded weights have no room, so they are widened on their way");
                self.widened_product(rows, lines, output, ending)
            }
            workspace => self.multiply_parts(rows, lines, None, &workspace?, output, ending),
        }
    }

    /// The same with a term of low rank as more depth: the rows gain their product with `down`, `[depth, rank]`, and the
    /// lines gain `up`. That copies the rows, to spare passes over a wider output.
    ///
    /// It does nothing, and returns false, if that is no gain or has no room.
    pub(super) fn deepened_product(
        &self,
        problem: &Problem,
        rows: &Tensor,
        lines: &Lines,
        [down, up]: [&Tensor; 2],
        output: &Tensor,
        ending: Ending,
    ) -> Result<bool> {
        let (depth, rank, size) = (lines.depth, up.shape[1], rows.dtype.size());
        let deeper = depth + rank;
        // A plan's job must do what its rehearsal did, whatever room there is, and `offload` makes room at the weights' cost.
        let may_try = self.scope.role.is_none() && self.context.offload.is_none();
        if problem.lines < 2 * deeper || !(deeper * size).is_multiple_of(PIECE_BYTES) || !may_try {
            return Ok(false);
        }
        // One block holds both. As two, they add 0.4 GiB to what the cache reserves for FLUX.
        let (count, pitch) = (problem.rows, deeper.next_multiple_of(PITCH_BYTES / size));
        let room = match self.empty(&[count + problem.part_lines(), pitch], rows.dtype) {
            Err(error) if error.is_out_of_memory() => return Ok(false),
            room => room?.narrow(1, 0, deeper)?,
        };
        let longer = room.narrow(0, 0, count)?.reshape(&[rows.shape[0], rows.shape[1], deeper])?;
        let workspace = room.narrow(0, count, problem.part_lines())?;
        self.copy(rows, &longer.narrow(2, 0, depth)?)?;
        self.matmul_ending(rows, down, Ending::new().output(&longer.narrow(2, depth, rank)?))?;
        self.multiply_parts(&longer, lines, Some(up), &workspace, output, ending).map(|()| true)
    }

    /// The workspace takes as many lines at a time as it has, each followed by its line of `tails`.
    fn multiply_parts(
        &self,
        rows: &Tensor,
        lines: &Lines,
        tails: Option<&Tensor>,
        workspace: &Tensor,
        output: &Tensor,
        ending: Ending,
    ) -> Result<()> {
        let step = workspace.shape[0];
        (0..lines.count()).step_by(step).try_for_each(|start| {
            let count = step.min(lines.count() - start);
            let plain = workspace.narrow(0, 0, count)?;
            self.expand(OP, &lines.part(start, count)?, &plain.narrow(1, 0, lines.depth)?)?;
            if let Some(tails) = tails {
                self.copy(&tails.narrow(0, start, count)?, &plain.narrow(1, lines.depth, tails.shape[1])?)?;
            }
            let part = |tensor: &Tensor| tensor.narrow(2, start, count);
            let [bias, gate, residual] = ending.terms().map(|term| term.map(part).transpose());
            let (terms, output) = ([bias?, gate?, residual?], part(output)?);
            let [bias, gate, residual] = terms.each_ref().map(Option::as_ref);
            let ending = Ending { bias, gate, residual, output: Some(&output), ..ending };
            self.matmul_ending(rows, &plain.permute(&[1, 0])?, ending).map(drop)
        })
    }
}
