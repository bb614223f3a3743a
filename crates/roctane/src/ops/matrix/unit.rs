//! Which instruction multiplies tiles on a chip, and the check that it really does.

use std::fmt;
use std::sync::OnceLock;

use half::{bf16, f16};

use super::pack::Side;
use super::product::Product;
use crate::ops::programs::Target;
use crate::{Chip, DType, Device, Result, Tensor, Vendor};

/// The instructions that convolution, matrix products and attention run on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatrixPath {
    /// The matrix units of RDNA3 and RDNA4.
    Wmma,
    /// The matrix units of CDNA.
    Mfma,
    /// NVIDIA's tensor cores, through `mma.sync`.
    Mma,
    /// Ordinary multiply-adds: f32 everywhere, and every type on a chip with no known matrix unit.
    Fma,
}

impl fmt::Display for MatrixPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Wmma => "wmma",
            Self::Mfma => "mfma",
            Self::Mma => "mma",
            Self::Fma => "fma",
        })
    }
}

/// One implementation of the tile, in the order of its codes in `tile.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MatrixUnit {
    Fma,
    /// FMA, with an instruction that multiplies two pairs of f16 and adds them to an f32.
    FmaDot2,
    WmmaRdna3,
    WmmaRdna4,
    Mfma,
    Mma,
}

impl MatrixUnit {
    /// Chips are named one by one: a prefix such as `gfx12` also covers parts whose lanes are laid out otherwise.
    pub fn of(chip: &Chip, dtype: DType) -> Self {
        if !matches!(dtype, DType::F16 | DType::BF16) {
            return Self::Fma;
        }
        if chip.vendor() == Vendor::Nvidia {
            let capability = chip.arch().strip_prefix("sm_").and_then(|digits| digits.parse::<u32>().ok());
            return if capability >= Some(80) { Self::Mma } else { Self::Fma };
        }
        match (chip.arch().strip_prefix("gfx").unwrap_or_default(), chip.wave_size()) {
            ("1100" | "1101" | "1102" | "1103" | "1150" | "1151" | "1152" | "1153", 32) => Self::WmmaRdna3,
            ("1200" | "1201", 32) => Self::WmmaRdna4,
            ("908" | "90a" | "940" | "941" | "942" | "950", 64) => Self::Mfma,
            ("906" | "1011" | "1012" | "1030" | "1031" | "1032" | "1033" | "1034" | "1035" | "1036", _)
                if dtype == DType::F16 =>
            {
                Self::FmaDot2
            }
            _ => Self::Fma,
        }
    }

    pub fn path(self) -> MatrixPath {
        match self {
            Self::Fma | Self::FmaDot2 => MatrixPath::Fma,
            Self::WmmaRdna3 | Self::WmmaRdna4 => MatrixPath::Wmma,
            Self::Mfma => MatrixPath::Mfma,
            Self::Mma => MatrixPath::Mma,
        }
    }

    /// `CHUNK_STEPS` in `tile.h`.
    pub fn chunk_steps(self) -> usize {
        match self {
            Self::Fma | Self::FmaDot2 => 8,
            Self::Mfma => 1,
            Self::WmmaRdna3 | Self::WmmaRdna4 | Self::Mma => 2,
        }
    }
}

/// The unit that a device settled on for f16 and for bf16. Packed filters depend on it, so it never changes.
#[derive(Default)]
pub(crate) struct MatrixChecks([OnceLock<MatrixUnit>; 2]);

impl Chip {
    /// The instructions that the architecture has for this type. [`Device::matrix_path`] gives those that work.
    pub fn matrix_path(&self, dtype: DType) -> MatrixPath {
        MatrixUnit::of(self, dtype).path()
    }
}

impl Device {
    /// The instructions that matrix kernels of this type run on.
    ///
    /// The first use of a matrix unit checks it on a product whose result is known. If that fails (as it can when
    /// `HSA_OVERRIDE_GFX_VERSION` names another chip), a warning is logged and the device uses FMA.
    pub fn matrix_path(&self, dtype: DType) -> Result<MatrixPath> {
        Ok(self.matrix_unit(dtype)?.path())
    }

    /// The type that matrix kernels run fastest in. Of two that are equally fast, it is the one with more range.
    ///
    /// That is bf16 on a matrix unit, f16 on a chip that only has packed f16 dot products, and f32 on the rest.
    pub fn fastest_dtype(&self) -> Result<DType> {
        if self.matrix_unit(DType::BF16)? != MatrixUnit::Fma {
            return Ok(DType::BF16);
        }
        Ok(if self.matrix_unit(DType::F16)? == MatrixUnit::Fma { DType::F32 } else { DType::F16 })
    }

    pub(crate) fn matrix_unit(&self, dtype: DType) -> Result<MatrixUnit> {
        let unit = MatrixUnit::of(self.chip(), dtype);
        if unit.path() == MatrixPath::Fma {
            return Ok(unit);
        }
        let settled = &self.context.matrix_checks.0[usize::from(dtype == DType::BF16)];
        if let Some(unit) = settled.get() {
            return Ok(*unit);
        }
        // As weights, the check's few buffers leave the working memory and any plan untouched.
        let works = self.unplanned().for_weights().multiplies_correctly(unit, dtype)?;
        if !works {
            tracing::warn!(
                "{self}: the {} unit gives wrong {dtype} products; using the slower FMA kernels",
                unit.path()
            );
        }
        Ok(*settled.get_or_init(|| if works { unit } else { MatrixUnit::Fma }))
    }

    /// Multiplies by a matrix that adds two different columns into each, so any lane out of place changes the result.
    /// All values are small integers, which both 16-bit types hold exactly.
    fn multiplies_correctly(&self, unit: MatrixUnit, dtype: DType) -> Result<bool> {
        /// A misplaced lane is wrong by at least 1. RDNA3 is wrong by about a millionth where signs differ.
        const TOLERANCE: f32 = 0.25;
        const ROWS: usize = 32;
        const SIDE: usize = 128;
        let left = |row: usize, k: usize| ((row * 37 + k * k * 5 + row * k) % 61) as f32 - 30.0;
        let picks = |column: usize| [(column * 5 + 3) % SIDE, (column * 5 + 14) % SIDE];
        let right =
            |k: usize, column: usize| picks(column).iter().position(|&pick| pick == k).map_or(0.0, |i| i as f32 + 1.0);
        let product = |row: usize, column: usize| left(row, picks(column)[0]) + 2.0 * left(row, picks(column)[1]);
        let bytes = |rows: usize, value: &dyn Fn(usize, usize) -> f32| -> Vec<u8> {
            let bits = |x| if dtype == DType::F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() };
            (0..rows * SIDE).flat_map(|i| bits(value(i / SIDE, i % SIDE)).to_le_bytes()).collect()
        };

        let a = self.tensor_from_bytes(&bytes(ROWS, &left), &[1, ROWS, SIDE], dtype)?;
        let b = self.tensor_from_bytes(&bytes(SIDE, &right), &[1, SIDE, SIDE], dtype)?;
        let result = self.convolve_on(unit, &a, &b)?;
        let mut found = vec![0; ROWS * SIDE * dtype.size()];
        self.download(&result.buffer, 0, &mut found)?;
        let widen = |bits| if dtype == DType::F16 { f16::from_bits(bits).into() } else { bf16::from_bits(bits).into() };
        let values = found.as_chunks().0.iter().map(|&pair| -> f32 { widen(u16::from_le_bytes(pair)) });
        Ok(values.enumerate().all(|(i, value)| (value - product(i / SIDE, i % SIDE)).abs() <= TOLERANCE))
    }

    /// `[1, m, k]` times `[1, k, n]` as a 1x1 convolution, whose programs a decode needs anyway.
    fn convolve_on(&self, unit: MatrixUnit, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (m, n) = (a.shape[1], b.shape[2]);
        let target = Target { chip: self.chip(), dtype: a.dtype, unit };
        let packed = self.pack(target, Side::Right, &b.permute(&[0, 2, 1])?, [0, 0])?;
        let output = self.empty(&[1, m, n], a.dtype)?;
        // A matrix is an image with one row: its rows are the pixels, and its columns the channels.
        let as_image =
            |t: &Tensor| t.view([1, t.shape[2], 1, m].into(), [t.strides[0], t.strides[2], 0, t.strides[1]].into());
        self.product(&Product::pointwise("matmul", target, [&as_image(a), &packed, &as_image(&output)]))?;
        Ok(output)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_chips_with_a_known_lane_layout_get_a_matrix_unit() {
        let unit = |arch, dtype| MatrixUnit::of(&Chip::from_arch(arch).unwrap(), dtype);
        assert_eq!(unit("gfx1151", DType::BF16), MatrixUnit::WmmaRdna3);
        assert_eq!(unit("gfx1201", DType::F16), MatrixUnit::WmmaRdna4);
        assert_eq!(unit("gfx90a:sramecc+:xnack+", DType::F16), MatrixUnit::Mfma);
        assert_eq!(unit("sm_90", DType::BF16), MatrixUnit::Mma);
        assert_eq!(unit("gfx1031", DType::F16), MatrixUnit::FmaDot2);
        for (arch, dtype) in [("gfx1100", DType::F32), ("gfx1031", DType::BF16)] {
            assert_eq!(unit(arch, dtype), MatrixUnit::Fma, "{arch}");
        }
        for arch in ["gfx1250", "gfx1170", "gfx1010", "gfx900", "gfx9999", "sm_75"] {
            assert_eq!(unit(arch, DType::F16), MatrixUnit::Fma, "{arch}");
        }
    }
}
