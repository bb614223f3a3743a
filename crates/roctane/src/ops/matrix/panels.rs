//! The tile shapes of the kernels that take operands where they lie, through `panel.h`. They follow from the chip, the
//! type and a head's width, or are one of two or three, so sizes add few programs.
//!
//! NVIDIA's rows were measured, and fit the 99 KiB of LDS that all its chips with direct copies have. AMD's are
//! reasoned: the most sums that a wave holds without spilling, with LDS left for another block where that can be.

use super::tiles::{TILE_COLUMNS, TILE_ROWS};
use super::unit::MatrixUnit::{self, Fma, FmaDot2, Mfma, Mma, WmmaRdna3, WmmaRdna4};
use crate::ops::launch::PIECE_BYTES;
use crate::ops::programs::Target;
use crate::{DType, Tensor};

/// The longest step, in bytes, between the lines of an operand that is not scattered. A panel then spans under 2 GiB.
const LONGEST_STEP: usize = 1 << 22;

/// Which axis of an operand is consecutive in memory, in aligned pieces. In the order of its codes in `panel.h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Lie {
    /// The depth.
    Along,
    /// A left operand's rows, or a right one's columns.
    Across,
    Scattered,
}

impl Lie {
    pub fn of(operand: &Tensor, lines: usize, depth: usize) -> Self {
        let size = operand.dtype.size();
        let runs = |axis, other: usize| {
            operand.has_aligned_runs(axis, PIECE_BYTES / size) && operand.strides[other] <= LONGEST_STEP / size
        };
        if runs(depth, lines) {
            Self::Along
        } else if runs(lines, depth) {
            Self::Across
        } else {
            Self::Scattered
        }
    }
}

/// How much of a product one block of `dense.hip` makes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Block {
    Large,
    Medium,
    /// For few rows. Its waves share the depth.
    Small,
}

/// The defines of `dense.hip`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DenseTiles {
    /// A wave's matrix tiles, down and across.
    pub tiles: [usize; 2],
    /// A block's waves: down, across and along the depth.
    pub waves: [usize; 3],
    pub stage_depth: usize,
    pub stages: usize,
    /// Whether a step's operands are read during the step before.
    pub ahead: bool,
    /// The blocks that a compute unit's registers must hold.
    pub resident: usize,
}

impl DenseTiles {
    pub fn of(target: Target, block: Block) -> Self {
        let fmas = matches!(target.unit, Fma | FmaDot2);
        let (tiles, waves, stage_bytes, stages) = match (block, copies_directly(target), fmas) {
            (Block::Large, true, false) => ([4, 2], [2, 2, 1], 128, 3),
            (Block::Large, true, true) => ([4, 1], [2, 2, 1], 128, 2),
            (Block::Large, false, false) => ([4, 2], [2, 2, 1], 64, 2),
            (Block::Large, false, true) => ([4, 1], [2, 2, 1], 64, 2),
            (Block::Medium, true, false) => ([4, 2], [1, 1, 4], 256, 3),
            (Block::Medium, true, true) => ([4, 1], [1, 2, 2], 128, 3),
            (Block::Medium, false, _) => ([2, 1], [2, 2, 1], 128, 2),
            (Block::Small, true, _) => ([if fmas { 1 } else { 2 }, 1], [1, 1, 4], 512, 3),
            (Block::Small, false, _) => ([if fmas { 1 } else { 2 }, 1], [1, 1, 4], 256, 2),
        };
        Self {
            tiles,
            waves,
            stage_depth: stage_bytes / target.dtype.size(),
            // Two blocks share CDNA's 64 KiB.
            stages: if target.unit == Mfma { 1 } else { stages },
            ahead: target.unit == Mma,
            resident: if fmas && copies_directly(target) { 3 } else { 2 },
        }
    }

    /// A block's rows and columns.
    pub fn extents(self) -> [usize; 2] {
        [self.waves[0] * self.tiles[0] * TILE_ROWS, self.waves[1] * self.tiles[1] * TILE_COLUMNS]
    }
}

/// The defines of `heads.hip`.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HeadTiles {
    pub width: usize,
    /// A wave's tiles of queries.
    pub rows: usize,
    pub waves: usize,
    pub key_tiles: usize,
}

impl HeadTiles {
    pub const WIDTHS: [usize; 4] = [64, 96, 128, 160];

    /// `width` is one of [`WIDTHS`](Self::WIDTHS). A bias takes registers from the scores.
    pub fn of(target: Target, width: usize, biased: bool) -> Self {
        let crowded = width > if biased { 64 } else { 128 };
        let key_tiles = if crowded { 1 } else { 2 };
        let (rows, waves, key_tiles) = match target.unit {
            Mma => (2, 4, key_tiles),
            Mfma if width <= 128 => (2, 4, key_tiles),
            Mfma | WmmaRdna3 | WmmaRdna4 => (1, 8, key_tiles),
            Fma if copies_directly(target) && width <= 128 => (if width == 64 { 2 } else { 1 }, 4, 2),
            Fma | FmaDot2 if width == 64 => (2, 4, 1),
            Fma | FmaDot2 => (1, 8, 1),
        };
        Self { width, rows, waves, key_tiles }
    }

    /// Tiles of half the queries, if the registers hold three such blocks where they hold two of the usual ones.
    pub fn fine(target: Target, width: usize, biased: bool) -> Option<Self> {
        (target.unit == Mma && width == 64 && !biased).then_some(Self { width, rows: 1, waves: 4, key_tiles: 4 })
    }

    pub fn block_queries(self) -> usize {
        self.waves * self.rows * TILE_ROWS
    }

    pub fn round_keys(self) -> usize {
        self.key_tiles * TILE_COLUMNS
    }
}

/// `COPIES_DIRECTLY` in `panel.h`.
fn copies_directly(target: Target) -> bool {
    MatrixUnit::of(target.chip, DType::BF16) == Mma
}
