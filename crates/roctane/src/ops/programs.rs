//! Every variant of every kernel that the ops can ask for.

use roctane_kernels::Source;

use super::general::functions::Activation;
use super::launch::{Class, FLOATS, dtype_code};
use super::matrix::dense::Variant;
use super::matrix::panels::{DenseTiles, HeadTiles};
use super::matrix::quantized::format::Format;
use super::matrix::quantized::fp8::Fp8Unit;
use super::matrix::quantized::widened::WidenedTiles;
use super::matrix::tiles::{TILE_COLUMNS, Tiles};
use super::matrix::unit::{MatrixPath, MatrixUnit};
use crate::compile::Program;
use crate::{Chip, DType};

/// A chip, with the element type and the matrix unit that a kernel is to use on it.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub chip: &'a Chip,
    pub dtype: DType,
    pub unit: MatrixUnit,
}

/// What `conv.hip` does besides a plain 3x3 convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConvKind {
    Plain,
    AfterNormAndSilu,
    AfterUpsample,
}

/// How `conv.hip` stores its channels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Runs,
    Elements,
    /// At most [`FEW_COLUMNS`] elements, for which half of a tile's multiplies are enough.
    FewElements,
}

const FEW_COLUMNS: usize = 4;

impl ConvKind {
    /// Ragged output is built only for the narrow layers that end a network. The rest would rarely run.
    pub fn ragged(self, out_channels: usize) -> Option<Writes> {
        match self {
            Self::Plain if out_channels <= FEW_COLUMNS => Some(Writes::FewElements),
            _ => (self != Self::AfterUpsample && out_channels <= TILE_COLUMNS).then_some(Writes::Elements),
        }
    }
}

fn typed(source: &'static Source, chip: &Chip, dtype: DType) -> Program {
    // A program is described at every launch, and most gain more defines.
    let mut defines = Vec::with_capacity(16);
    defines.extend([("WAVE", chip.wave_size().into()), ("DTYPE", dtype_code(dtype).into())]);
    Program::new(source, defines)
}

/// A source whose kernels are told their types as they run.
pub(crate) fn untyped(source: &'static Source, chip: &Chip) -> Program {
    general(source, chip, Class::Single)
}

/// A source whose kernels compute in one class, and are told their types within it as they run.
pub(crate) fn general(source: &'static Source, chip: &Chip, class: Class) -> Program {
    let mut program = typed(source, chip, DType::F32);
    program.defines.push(("CLASS", class as i64));
    program
}

/// A general program whose bits follow from its source alone, so that another program can match them.
fn repeatable(source: &'static Source, chip: &Chip, class: Class, dtype: DType) -> Program {
    let mut program = Program { contracts: false, ..typed(source, chip, dtype) };
    program.defines.push(("CLASS", class as i64));
    program
}

/// It lacks its expression. `rows` is the type of its norm's input.
pub(crate) fn fused_program(chip: &Chip, rows: DType) -> Program {
    repeatable(&roctane_kernels::FUSED, chip, Class::Single, rows)
}

/// For an input of f64 or of one of [`FLOATS`].
pub(crate) fn rows(chip: &Chip, input: DType) -> Program {
    repeatable(&roctane_kernels::ROWS, chip, Class::of(input), if input == DType::F64 { DType::F32 } else { input })
}

pub(crate) fn transformer(chip: &Chip, dtype: DType) -> Program {
    repeatable(&roctane_kernels::TRANSFORMER, chip, Class::Single, dtype)
}

/// Only the f32 class keeps the functions of the maths `library` apart.
pub(crate) fn elementwise(chip: &Chip, class: Class, library: bool) -> Program {
    let mut program = repeatable(&roctane_kernels::ELEMENTWISE, chip, class, DType::F32);
    program.defines.push(("FUNCTIONS", (library || class != Class::Single).into()));
    program
}

/// Casts within f32's class, which is all the pointwise work that a decode needs.
pub(crate) fn conversion(chip: &Chip) -> Program {
    let mut program = general(&roctane_kernels::ELEMENTWISE, chip, Class::Single);
    program.defines.push(("FUNCTIONS", -1));
    program
}

fn general_programs(chip: &Chip) -> Vec<Program> {
    use roctane_kernels::{CAST, COPY, GENERATE, INDEX, MATMUL, REDUCE, RESAMPLE, SORT, SUM};
    let mut all = vec![conversion(chip), elementwise(chip, Class::Single, false)];
    all.extend([&CAST, &COPY, &SORT, &SUM].map(|source| untyped(source, chip)));
    all.extend(Format::small().chain(FLOATS.map(Format::Plain)).map(|format| blocks(chip, format)));
    all.extend([Class::Single, Class::Double].map(|class| general(&roctane_kernels::ROTARY, chip, class)));
    all.extend(FLOATS.into_iter().chain([DType::F64]).map(|dtype| rows(chip, dtype)));
    all.extend(FLOATS.map(|dtype| transformer(chip, dtype)));
    for class in Class::ALL {
        all.push(elementwise(chip, class, true));
        all.extend([&GENERATE, &INDEX, &REDUCE, &RESAMPLE].map(|source| general(source, chip, class)));
        all.extend((class != Class::Single).then(|| general(&MATMUL, chip, class)));
        all.extend((class != Class::Integer).then(|| general(&roctane_kernels::SAMPLE, chip, class)));
    }
    all
}

pub(crate) fn norm(chip: &Chip, dtype: DType) -> Program {
    typed(&roctane_kernels::NORM, chip, dtype)
}

pub(crate) fn pixels(chip: &Chip, dtype: DType) -> Program {
    typed(&roctane_kernels::PIXELS, chip, dtype)
}

pub(crate) fn ending(chip: &Chip, dtype: DType) -> Program {
    typed(&roctane_kernels::ENDING, chip, dtype)
}

pub(crate) fn token(chip: &Chip, dtype: DType) -> Program {
    typed(&roctane_kernels::TOKEN, chip, dtype)
}

pub(crate) fn staging(chip: &Chip, dtype: DType) -> Program {
    typed(&roctane_kernels::STAGING, chip, dtype)
}

pub(crate) fn blocks(chip: &Chip, format: Format) -> Program {
    let mut program =
        typed(&roctane_kernels::BLOCKS, chip, if let Format::Plain(dtype) = format { dtype } else { DType::F32 });
    program.defines.extend(format.defines());
    program
}

impl Target<'_> {
    pub fn pack(self) -> Program {
        self.program(&roctane_kernels::PACK, &[])
    }

    pub fn unpack(self) -> Program {
        self.program(&roctane_kernels::UNPACK, &[])
    }

    /// `lean` says that a lean kernel would do. It gets one after a GroupNorm, and in the two shapes whose blocks are short
    /// enough for the difference to matter: a VAE's upsample, and the layers of a dense block.
    pub fn conv(self, out_channels: usize, kind: ConvKind, writes: Writes, lean: bool) -> (Program, Tiles) {
        let tiles = Tiles::conv(self.chip, self.unit, self.dtype, out_channels, self.has_threes(kind));
        let (aligned, resident) = (writes == Writes::Runs, tiles.resident(self.chip, self.unit, true));
        let (kernel, norm, lean) = match kind {
            ConvKind::Plain => (3, -1, lean && aligned && tiles.waves_across == 1 && self.unit != MatrixUnit::Fma),
            ConvKind::AfterNormAndSilu => (3, Activation::Silu.code().into(), true),
            ConvKind::AfterUpsample => (2, -1, lean && tiles.waves_across == 4 && self.unit != MatrixUnit::Fma),
        };
        // A GroupNorm does not fit the registers of a fourth block.
        let resident = if kind == ConvKind::AfterNormAndSilu { resident.min(3) } else { resident };
        let live = if writes == Writes::FewElements { FEW_COLUMNS } else { TILE_COLUMNS };
        let defines = [
            ("ALIGNED", aligned.into()),
            ("KERNEL", kernel),
            ("NORM", norm),
            ("LEAN", lean.into()),
            ("LIVE", live as i64),
            ("RESIDENT", resident as i64),
        ];
        (self.tiled(&roctane_kernels::CONV, tiles, &defines), tiles)
    }

    /// The column at which a second launch should start. Five tiles of columns fit no one block, but three and two do.
    pub fn conv_cut(self, out_channels: usize, kind: ConvKind) -> Option<usize> {
        (self.has_threes(kind) && out_channels.div_ceil(TILE_COLUMNS) == 5).then_some(3 * TILE_COLUMNS)
    }

    /// Blocks of 96 channels are built for the networks that have such widths, and where speed is expected.
    fn has_threes(self, kind: ConvKind) -> bool {
        kind != ConvKind::AfterNormAndSilu && self.unit != MatrixUnit::Fma
    }

    pub fn gemm(self, columns: usize, aligned: bool) -> (Program, Tiles) {
        let tiles = Tiles::gemm(self.chip, self.unit, columns, aligned);
        let defines = [("ALIGNED", aligned.into()), ("RESIDENT", tiles.resident(self.chip, self.unit, false) as i64)];
        (self.tiled(&roctane_kernels::GEMM, tiles, &defines), tiles)
    }

    /// Masked heads are rarely wider than 128, and those that are take several blocks of that shape.
    pub fn attention(self, width: usize, masked: bool) -> (Program, Tiles) {
        let tiles = Tiles::attention(self.unit, self.dtype, if masked { width.min(128) } else { width });
        (self.tiled(&roctane_kernels::ATTENTION, tiles, &[("MASKED", masked.into())]), tiles)
    }

    pub fn dense(self, variant: Variant) -> (Program, DenseTiles) {
        let tiles = DenseTiles::of(self, variant.block);
        let defines = [
            ("LEFT_LIE", variant.lies[0] as usize),
            ("RIGHT_LIE", variant.lies[1] as usize),
            ("ROWS", tiles.tiles[0]),
            ("COLUMNS", tiles.tiles[1]),
            ("WAVES_DOWN", tiles.waves[0]),
            ("WAVES_ACROSS", tiles.waves[1]),
            ("WAVES_DEEP", tiles.waves[2]),
            ("STAGE_DEPTH", tiles.stage_depth),
            ("STAGES", tiles.stages),
            ("AHEAD", tiles.ahead.into()),
            ("RESIDENT", tiles.resident),
        ];
        (self.program(&roctane_kernels::DENSE, &defines.map(|(name, value)| (name, value as i64))), tiles)
    }

    /// With a plain format, both operands are fp8.
    pub fn widened(self, format: Format, tiles: WidenedTiles) -> Program {
        let defines = [
            ("ROW_TILES", tiles.tiles[0]),
            ("LINE_TILES", tiles.tiles[1]),
            ("WAVES_ACROSS", tiles.waves[0]),
            ("WAVES_DEEP", tiles.waves[1]),
            ("STAGES", tiles.stages),
            ("RESIDENT", tiles.resident),
            ("ROWS_IN_FP8", matches!(format, Format::Plain(_)).into()),
        ];
        let mut program = self.program(&roctane_kernels::WIDENED, &format.defines());
        program.defines.extend(defines.map(|(name, value)| (name, value as i64)));
        program
    }

    pub fn fp8(self) -> Program {
        self.program(&roctane_kernels::FP8, &[])
    }

    fn small_weights(self) -> Vec<Program> {
        if self.unit.path() == MatrixPath::Fma {
            return Vec::new();
        }
        let large = WidenedTiles::large(self.unit);
        let both = |format| [large, WidenedTiles::THIN].map(|tiles| self.widened(format, tiles));
        let fp8_rows = Fp8Unit::of(self.chip).map(|_| [self.fp8(), self.widened(Format::Plain(self.dtype), large)]);
        Format::small().map(both).chain(fp8_rows).flatten().collect()
    }

    pub fn heads(self, tiles: HeadTiles, biased: bool) -> Program {
        let defines = [
            ("HEAD_WIDTH", tiles.width),
            ("BIASED", biased.into()),
            ("ROWS", tiles.rows),
            ("WAVES", tiles.waves),
            ("KEY_TILES", tiles.key_tiles),
        ];
        self.program(&roctane_kernels::HEADS, &defines.map(|(name, value)| (name, value as i64)))
    }

    fn tiled(self, source: &'static Source, tiles: Tiles, defines: &[(&'static str, i64)]) -> Program {
        let Tiles { rows, columns, waves_down, waves_across, ahead } = tiles;
        let shape = [
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("WAVES_DOWN", waves_down),
            ("WAVES_ACROSS", waves_across),
            ("AHEAD", ahead),
        ];
        let mut program = self.program(source, defines);
        program.defines.extend(shape.map(|(name, value)| (name, value as i64)));
        program
    }

    fn program(self, source: &'static Source, defines: &[(&'static str, i64)]) -> Program {
        let mut program = typed(source, self.chip, self.dtype);
        program.defines.push(("MATRIX", self.unit as i64));
        program.defines.extend(defines);
        program
    }
}

/// All the programs that run on a chip whose matrix unit passes its check.
pub(crate) fn programs(chip: &Chip) -> Vec<Program> {
    let mut all = general_programs(chip);
    for dtype in FLOATS {
        let target = Target { chip, dtype, unit: MatrixUnit::of(chip, dtype) };
        let mut variants = vec![norm(chip, dtype), staging(chip, dtype), target.pack(), target.unpack()];
        variants.extend([ending(chip, dtype), pixels(chip, dtype)]);
        variants.extend(target.small_weights());
        variants.extend(Variant::ALL.map(|variant| target.dense(variant).0));
        variants.push(token(chip, dtype));
        for width in HeadTiles::WIDTHS {
            for biased in [true, false] {
                let all =
                    HeadTiles::fine(target, width, biased).into_iter().chain([HeadTiles::of(target, width, biased)]);
                variants.extend(all.map(|tiles| target.heads(tiles, biased)));
            }
        }
        for width in Tiles::WIDTHS {
            variants.extend([true, false].map(|aligned| target.gemm(width, aligned).0));
            variants.extend([true, false].map(|masked| target.attention(width, masked).0));
        }
        for kind in [ConvKind::Plain, ConvKind::AfterNormAndSilu, ConvKind::AfterUpsample] {
            for width in [FEW_COLUMNS, 32, 64, 96, 128] {
                variants.extend([true, false].map(|lean| target.conv(width, kind, Writes::Runs, lean).0));
                variants.extend(kind.ragged(width).map(|writes| target.conv(width, kind, writes, false).0));
            }
        }
        for program in variants {
            if !all.contains(&program) {
                all.push(program);
            }
        }
    }
    all
}
