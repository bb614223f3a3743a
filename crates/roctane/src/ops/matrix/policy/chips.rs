//! Where a vendor's library is known to be fast. `docs/products.md` gives the measurements and their sources.

use crate::driver::Blas::{self, Classic, Lt};
use crate::{Chip, DType};

/// The start of an architecture's name, and its fast library for f32, f16 and bf16.
const FAST: [(&str, [Option<Blas>; 3]); 9] = [
    ("sm_", [Some(Lt); 3]),
    ("gfx90a", [Some(Classic), Some(Lt), Some(Lt)]),
    ("gfx942", [None, Some(Lt), Some(Lt)]),
    ("gfx950", [None, Some(Lt), Some(Lt)]),
    ("gfx103", [Some(Classic), Some(Classic), None]),
    ("gfx1100", [Some(Classic); 3]),
    ("gfx1101", [None, Some(Classic), Some(Classic)]),
    ("gfx1151", [None, Some(Lt), Some(Lt)]),
    ("gfx120", [None, Some(Lt), Some(Lt)]),
];

/// Where hipBLASLt or cuBLASLt multiplies the standard E4M3, if the chip has it. gfx942's has other codes.
const STANDARD_FP8: [&str; 3] = ["sm_", "gfx950", "gfx120"];

/// A float's place in a list of f32, f16, bf16 and fp8.
pub(super) fn place(dtype: DType) -> usize {
    [DType::F32, DType::F16, DType::BF16].iter().position(|&known| known == dtype).unwrap_or(3)
}

pub(super) fn fast_library(chip: &Chip, dtype: DType) -> Option<Blas> {
    if dtype == DType::F8E4M3 {
        return STANDARD_FP8.iter().any(|start| chip.arch().starts_with(start)).then_some(Lt);
    }
    FAST.iter().find(|(start, _)| chip.arch().starts_with(start))?.1[place(dtype)]
}

/// Both libraries, the better first. On Radeons hipBLASLt's f32 can be ten times slower than rocBLAS's.
pub(super) fn by_preference(chip: &Chip, dtype: DType) -> [Blas; 2] {
    match fast_library(chip, dtype).unwrap_or(if dtype == DType::F32 { Classic } else { Lt }) {
        Lt => [Lt, Classic],
        Classic => [Classic, Lt],
    }
}
