//! How a product is cut into a library's calls. Nothing here touches a device.

use std::ffi::c_int;

use super::problem::{Problem, Shape};
use crate::Chip;
use crate::driver::{Blas, Epilogue, Gemm, GemmAlgorithm, Matrix};
use crate::ops::launch::{FLOP_PER_UNIT, PIECE_BYTES};
use crate::size::GIB;

/// AMD's kernels address a matrix in 32 bits.
const MOST_SPAN: usize = 2 * GIB - 1;
/// Pieces start at multiples of this, which keeps their addresses aligned.
const STEP: usize = 16;

/// One call of a library, for a part of the result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    pub library: Blas,
    /// The part's first batch, row and column.
    pub origin: [usize; 3],
    pub gemm: Gemm,
    pub algorithm: GemmAlgorithm,
    /// It writes the output itself, and not a dense matrix that the rest of the ending reads.
    pub direct: bool,
}

impl Call {
    pub fn extents(&self) -> [usize; 3] {
        [self.gemm.batches, self.gemm.rows, self.gemm.columns].map(|extent| extent as usize)
    }

    /// All the memory that it takes.
    pub fn bytes(&self) -> usize {
        let stored = self.extents().iter().product::<usize>() * self.gemm.dtype.size();
        self.algorithm.workspace + if self.direct { 0 } else { stored }
    }
}

/// The calls that cover the product, each with as much of the ending as `offer` has an algorithm for.
pub(super) fn calls(
    library: Blas,
    problem: &Problem,
    chip: &Chip,
    offer: impl Fn(&Gemm) -> Result<Option<GemmAlgorithm>, String>,
) -> Result<Vec<Call>, String> {
    let Problem { shape: Shape { dtype: factors, extents, depth, .. }, result: dtype, epilogue, .. } = *problem;
    let [left, right] = problem.operands.ok_or("it cannot read the operands where they lie")?;
    let piece = piece(problem, [left, right], chip).ok_or("a matrix spans 2 GiB or more, however it is cut")?;
    let call = |origin: [usize; 3]| {
        let [batches, rows, columns] = [0, 1, 2].map(|axis| piece[axis].min(extents[axis] - origin[axis]) as c_int);
        for epilogue in [epilogue, Epilogue { bias: epilogue.bias, ..Epilogue::default() }, Epilogue::default()] {
            let in_place = problem.output.filter(|_| epilogue.residual || !problem.overwrites_residual);
            let output = in_place.unwrap_or(Matrix::in_rows(columns, i64::from(rows) * i64::from(columns)));
            let gemm =
                Gemm { dtype, factors, batches, rows, depth: depth as c_int, columns, left, right, output, epilogue };
            if let Some(algorithm) = offer(&gemm)? {
                return Ok(Call { library, origin, gemm, algorithm, direct: in_place.is_some() });
            }
        }
        Err("it has no working kernel for this product".to_owned())
    };
    let starts = |axis: usize| (0..extents[axis]).step_by(piece[axis]);
    let origins = starts(0).flat_map(|batch| starts(1).flat_map(move |row| starts(2).map(move |at| [batch, row, at])));
    origins.map(call).collect()
}

/// The largest part of the result whose launch is short enough, and whose matrices a library can address.
fn piece(problem: &Problem, [left, right]: [Matrix; 2], chip: &Chip) -> Option<[usize; 3]> {
    let (shape, size) = (&problem.shape, problem.result.size());
    let is_too_wide = |matrix: Matrix, batches: usize, rows: usize, columns: usize| {
        let (lines, length) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
        ((batches - 1) * matrix.batch_stride as usize + (lines - 1) * matrix.pitch as usize + length) * size > MOST_SPAN
    };
    let starts_aligned = |matrix: &Matrix| (matrix.batch_stride as usize * size).is_multiple_of(PIECE_BYTES);
    let steps = [if [left, right].iter().chain(&problem.output).all(starts_aligned) { 1 } else { STEP }, STEP, STEP];
    let mut piece = shape.extents;
    loop {
        let [batches, rows, columns] = piece;
        let wide_output = batches * rows * columns * size > MOST_SPAN
            || problem.output.is_some_and(|output| is_too_wide(output, batches, rows, columns));
        let axes = if is_too_wide(right, batches, shape.depth, columns) {
            [0, 2, 2]
        } else if wide_output || is_too_wide(left, batches, rows, shape.depth) {
            [0, 1, 2]
        } else if shape.flop(piece) > FLOP_PER_UNIT as f64 * f64::from(chip.compute_units()) {
            if rows > columns { [0, 1, 2] } else { [0, 2, 1] }
        } else {
            return Some(piece);
        };
        let axis = axes.into_iter().find(|&axis| piece[axis] > steps[axis])?;
        piece[axis] = piece[axis].div_ceil(2).next_multiple_of(steps[axis]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    fn route(problem: &Problem) -> Result<Vec<Call>, String> {
        calls(Blas::Lt, problem, &Chip::from_arch("gfx1100").unwrap(), |_| Ok(Some(GemmAlgorithm::default())))
    }

    #[test]
    fn calls_cover_the_result_once_and_none_is_long_or_wide() {
        for (extents, least) in [([4608, 3072, 21504], 1), ([30_001, 8192, 9000], 6), ([40, 8192, 262_144], 3)] {
            let problem = Problem::example(DType::BF16, extents);
            let calls = route(&problem).unwrap();
            let covered: usize = calls.iter().map(|call| call.extents().iter().product::<usize>()).sum();
            assert_eq!(covered, extents[0] * extents[2]);
            assert!((least..=2 * least).contains(&calls.len()), "{extents:?}: {}", calls.len());
            for call in calls {
                assert!(problem.shape.flop(call.extents()) <= 48.0 * FLOP_PER_UNIT as f64);
                assert!(call.extents()[2] * extents[1] * 2 < 2 * GIB && call.origin.iter().all(|at| at % STEP == 0));
            }
        }
    }

    #[test]
    fn weights_that_span_2_gib_however_they_are_cut_are_refused() {
        let mut problem = Problem::example(DType::BF16, [40, 8192, 262_144]);
        problem.operands.as_mut().unwrap()[1] = Matrix::in_rows(262_144, 0);
        assert!(route(&problem).unwrap_err().contains("2 GiB"));
    }
}
