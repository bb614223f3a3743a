//! The way that a product with small weights takes. Nothing here touches a device.

use super::format::Format;
use super::fp8::Fp8Unit;
use crate::ops::launch::MAX_DEPTH;
use crate::ops::matrix::unit::{MatrixPath, MatrixUnit};
use crate::size::MIB;
use crate::{DType, MatmulPolicy};

/// Up to this many rows are few: f32 ones stay f32, and no library or fp8 unit is asked.
pub(super) const FEW_ROWS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// In f32, with no matrix unit.
    Matvec,
    /// The weights are widened on their way to the matrix unit.
    Widened,
    /// Parts of the weights are expanded, and the policy multiplies by those.
    Expanded,
    /// The rows are rounded to fp8, and the weights go to the matrix unit as they are.
    Fp8,
}

/// All that a route depends on.
#[derive(Debug, Clone, Copy)]
pub(super) struct Problem {
    pub policy: MatmulPolicy,
    /// That of the rows' type.
    pub unit: MatrixUnit,
    /// Only if rows may be rounded to fp8.
    pub fp8: Option<Fp8Unit>,
    pub dtype: DType,
    pub format: Format,
    pub line_scales: bool,
    pub rows: usize,
    pub depth: usize,
    pub lines: usize,
}

impl Problem {
    /// The route and its reason. `has_library` says whether the policy would give the product to a library if its
    /// factors had a type. It is asked only when it must be, since an answer can mean loading one.
    pub fn route(&self, has_library: impl Fn(DType) -> bool) -> (Route, &'static str) {
        let has_unit = self.unit.path() != MatrixPath::Fma;
        if !self.depth.is_multiple_of(32) {
            return (Route::Expanded, "the depth is no multiple of 32");
        }
        // RDNA3's matrix unit has each weight widened twice, which costs as much as six more rows.
        let matvec_rows = if self.unit == MatrixUnit::WmmaRdna3 { 8 } else { 2 };
        if self.rows <= if has_unit { matvec_rows } else { FEW_ROWS } {
            return (Route::Matvec, "few rows are multiplied with the weights as they are stored");
        }
        if !has_unit || self.depth > MAX_DEPTH {
            return (Route::Expanded, "no matrix unit takes this type, or so long a sum");
        }
        if self.rows > FEW_ROWS {
            if let Some(unit) = self.fp8.filter(|_| self.format == Format::E4M3) {
                let builtin = unit == Fp8Unit::Builtin && self.policy != MatmulPolicy::Vendor;
                if builtin || (!self.line_scales && self.lines.is_multiple_of(16) && has_library(DType::F8E4M3)) {
                    return (Route::Fp8, "fp8 activations were asked for");
                }
            }
            // The H100's was measured. On AMD's chips, expanding costs as much as about 170 rows, and a library is taken
            // to save a third of the rest.
            let least_rows = if self.unit == MatrixUnit::Mma { 129 } else { 512 };
            if self.policy == MatmulPolicy::Vendor || (self.rows >= least_rows && has_library(self.dtype)) {
                return (Route::Expanded, "the library saves more than expanding the weights costs");
            }
        }
        (Route::Widened, "the weights are widened on their way to the matrix unit")
    }

    /// The lines of each part that is expanded. Parts are even, since a short last one would leave most of the chip idle.
    /// A matrix unit needs larger ones to stay busy, and has a way with no workspace if those do not fit.
    pub fn part_lines(&self) -> usize {
        let most = if self.unit.path() == MatrixPath::Fma { 32 * MIB } else { 128 * MIB };
        let parts = (self.lines * self.depth * self.dtype.size()).div_ceil(most);
        self.lines.div_ceil(parts).next_multiple_of(32).min(self.lines)
    }
}

#[cfg(test)]
mod tests {
    use super::Route::*;
    use super::*;

    const LAYER: Problem = Problem {
        policy: MatmulPolicy::Auto,
        unit: MatrixUnit::WmmaRdna4,
        fp8: None,
        dtype: DType::BF16,
        format: Format::E4M3,
        line_scales: false,
        rows: 4608,
        depth: 4096,
        lines: 4096,
    };

    #[test]
    fn only_many_rows_with_a_library_expand_the_weights() {
        let route = |rows, library| Problem { rows, ..LAYER }.route(|_| library).0;
        assert_eq!([2, 3, 511, 512].map(|rows| route(rows, true)), [Matvec, Widened, Widened, Expanded]);
        assert_eq!(route(4608, false), Widened);
        assert_eq!(Problem { rows: 32, ..LAYER }.route(|_| panic!("a library was loaded")).0, Widened);
    }

    #[test]
    fn what_the_matrix_kernel_cannot_take_is_expanded() {
        let fma = Problem { unit: MatrixUnit::Fma, ..LAYER };
        assert_eq!(Problem { rows: 32, ..fma }.route(|_| false).0, Matvec);
        for problem in [fma, Problem { depth: 48, rows: 1, ..LAYER }, Problem { depth: 1 << 20, ..LAYER }] {
            assert_eq!(problem.route(|_| false).0, Expanded, "{problem:?}");
        }
    }

    #[test]
    fn rows_are_rounded_to_fp8_only_where_something_multiplies_that_faster() {
        let [builtin, library] = [Fp8Unit::Builtin, Fp8Unit::Library].map(|unit| Problem { fp8: Some(unit), ..LAYER });
        assert_eq!(Problem { line_scales: true, ..builtin }.route(|_| false).0, Fp8);
        assert_eq!(library.route(|_| true).0, Fp8);
        assert_eq!(library.route(|_| false).0, Widened);
        assert_eq!(Problem { line_scales: true, ..library }.route(|_| true).0, Expanded);
        assert_eq!(Problem { policy: MatmulPolicy::Vendor, ..builtin }.route(|_| false).0, Expanded);
        assert_eq!(Problem { format: Format::E5M2, ..builtin }.route(|_| false).0, Widened);
        assert_eq!(Problem { rows: 32, ..builtin }.route(|_| false).0, Widened);
    }

    #[test]
    fn a_matrix_is_expanded_in_even_parts_of_bounded_size() {
        let part = |unit, lines| Problem { unit, lines, ..LAYER }.part_lines();
        assert_eq!([4096, 11_008].map(|lines| part(MatrixUnit::Fma, lines)), [4096, 3680]);
        assert_eq!([7, 14_336, 128_256].map(|lines| part(MatrixUnit::Mfma, lines)), [7, 14_336, 16_032]);
    }
}
