//! The tile shapes of the kernels that take packed operands. They follow from the matrix unit and the channel count,
//! never from an image's size.
//!
//! NVIDIA's rows were measured. AMD's are reasoned: each is the most sums that a wave can hold without spilling, since
//! a wave reads its filter once for all of its rows. Operands are read ahead wherever the registers allow. Without a
//! matrix unit, AMD's steps are long enough for other waves to hide a load.

use super::unit::MatrixUnit::{self, Fma, FmaDot2, Mfma, Mma, WmmaRdna3, WmmaRdna4};
use crate::{Chip, DType, Vendor};

/// The rows and columns of one matrix tile.
pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const TILE_COLUMNS: usize = 32;

/// A block of `waves_down` by `waves_across` waves, each of which holds `rows` by `columns` matrix tiles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tiles {
    pub rows: usize,
    pub columns: usize,
    pub waves_down: usize,
    pub waves_across: usize,
    /// The steps by which loads run ahead of their use.
    pub ahead: usize,
}

impl Tiles {
    /// One width for each shape that the functions below tell apart.
    pub const WIDTHS: [usize; 5] = [32, 64, 128, 256, 512];

    /// With `threes`, a block may be three waves across.
    pub fn conv(chip: &Chip, unit: MatrixUnit, dtype: DType, out_channels: usize, threes: bool) -> Self {
        // A wave of 64 holds the same sums in half the registers.
        let most_rows = match (unit, chip.wave_size()) {
            (_, 32) if widens(unit, dtype) => 3,
            (_, 64) if widens(unit, dtype) => 6,
            (Fma | FmaDot2, 32) => 6,
            _ => 8,
        };
        // Waves that have no channels of their own take rows. Two patches 12 rows high fill most of NVIDIA's 48 KiB.
        let (waves_down, waves_across) = match out_channels.div_ceil(TILE_COLUMNS) {
            6 | 10 => (2, 2),
            tiles if threes && tiles % 3 == 0 && tiles % 4 != 0 => (2, 3),
            _ => four_waves(out_channels),
        };
        // Four rows let NVIDIA's registers hold twelve waves. Six waves divide evenly among CDNA's four SIMDs only in two
        // blocks, which must then share its 64 KiB.
        let rows = match (unit, waves_across) {
            (Mma, 2) | (Mma | Mfma, 3) => 4,
            _ => (12 / waves_down).min(most_rows),
        };
        let ahead = chip.vendor() == Vendor::Nvidia || !matches!(unit, Fma | FmaDot2);
        Self { rows, columns: 1, waves_down, waves_across, ahead: ahead.into() }
    }

    /// Small tiles keep many blocks in flight, which is what a product bound by memory needs. But at four rows, AMD's
    /// matrix units would need more bytes than their caches give.
    pub fn gemm(chip: &Chip, unit: MatrixUnit, columns: usize, aligned: bool) -> Self {
        let (waves_down, waves_across) = four_waves(columns);
        let rows = match (waves_down, unit) {
            (1, WmmaRdna3 | WmmaRdna4 | Mfma) if aligned => 8,
            (1, _) => 4,
            _ => 2,
        };
        // RDNA needs no second set of registers for that: see `IN_PLACE` in the kernel.
        let ahead = chip.vendor() == Vendor::Nvidia || unit == Mfma;
        Self { rows, columns: 1, waves_down, waves_across, ahead: ahead.into() }
    }

    pub fn attention(unit: MatrixUnit, dtype: DType, width: usize) -> Self {
        let (waves_down, waves_across, columns) = match width {
            0..=64 => (2, 2, 1),
            65..=128 => (1, 4, 1),
            129..=256 => (1, 8, 1),
            _ => (1, 8, 2),
        };
        let (rows, ahead) = match unit {
            Mma | Mfma => (4, 2),
            WmmaRdna4 => (3, 2),
            WmmaRdna3 => (3, 1),
            Fma if widens(unit, dtype) => (2, 1),
            Fma | FmaDot2 => (2, 2),
        };
        Self { rows, columns, waves_down, waves_across, ahead }
    }

    /// The second of a convolution's launch bounds. On NVIDIA it counts the blocks that must share the registers. On AMD it
    /// counts a SIMD's waves: with room for no more than 256 registers, CDNA's compiler keeps the sums where vector
    /// instructions can reach them.
    pub fn resident(self, chip: &Chip, unit: MatrixUnit, has_patch: bool) -> usize {
        match (unit, self.rows, self.waves_down * self.waves_across) {
            (Mma, ..) if !has_patch => 4,
            (Mma, ..=3, _) => 4,
            (Mma, 4, 4) => 3,
            (Mma, 4, _) => 2,
            (Mfma, ..) if chip.arch() != "gfx908" => 2,
            _ => 1,
        }
    }

    pub fn threads(self, chip: &Chip) -> u32 {
        (self.waves_down * self.waves_across) as u32 * chip.wave_size()
    }

    /// The rows of matrix tiles in a block.
    pub fn block_tiles(self) -> usize {
        self.waves_down * self.rows
    }

    pub fn block_rows(self) -> usize {
        self.block_tiles() * TILE_ROWS
    }

    pub fn block_columns(self) -> usize {
        self.waves_across * self.columns * TILE_COLUMNS
    }
}

/// Waves down and across, with no more across than `columns` can keep busy.
fn four_waves(columns: usize) -> (usize, usize) {
    let across = columns.div_ceil(TILE_COLUMNS).next_power_of_two().min(4);
    (4 / across, across)
}

/// Whether 16-bit operands are widened by hand, which takes twice their registers.
fn widens(unit: MatrixUnit, dtype: DType) -> bool {
    unit == Fma && dtype != DType::F32
}
