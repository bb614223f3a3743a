//! How `vendor` and `im2col` cut a convolution into pieces of bounded workspace. Nothing here touches a device.
//!
//! All pieces have one size, so that a library meets one problem. Those at an edge overhang it, and are cropped.

use std::ffi::c_int;

use super::problem::{Problem, Shape};
use crate::Chip;
use crate::driver::{DenseConv, Epilogue, Gemm, Layout, Matrix, Offer, Solution};
use crate::ops::launch::{FLOP_PER_UNIT, PIECE_BYTES};
use crate::size::{GIB, KIB, MIB};

/// MIOpen's solvers index a tensor in 32 bits, and do not check it.
const MOST_TENSOR_BYTES: usize = 2 * GIB - 1;
/// The scratch that a piece aims to keep within: a quarter of the memory left, between these bounds.
const SCRATCH: [usize; 2] = [64 * KIB, 256 * MIB];
/// When memory is short, pieces are halved this many more times at most. Smaller ones would take too many launches.
const MOST_HALVINGS: usize = 7;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Engine {
    Vendor(DenseConv, Solution),
    /// The library's product, and the bytes of workspace that it is lent.
    Blas(Gemm, usize),
    OwnGemm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Route {
    pub engine: Engine,
    /// Images, rows and columns of positions.
    pub piece: [usize; 3],
    /// NCHW of the copy that the engine reads, unless it reads the input itself.
    pub staged: Option<[usize; 4]>,
    /// The engine writes the output itself.
    pub direct: bool,
}

impl Route {
    pub fn layout(&self) -> Layout {
        if let Engine::Vendor(conv, _) = self.engine { conv.layout } else { Layout::ChannelsLast }
    }

    pub fn workspace(&self) -> usize {
        match self.engine {
            Engine::Vendor(_, solution) => solution.workspace,
            Engine::Blas(_, bytes) => bytes,
            Engine::OwnGemm => 0,
        }
    }

    /// The memory that shrinks with the piece.
    fn scratch(&self, shape: &Shape) -> usize {
        let sums = (!self.direct).then(|| shape.sums(self.piece));
        self.staged
            .into_iter()
            .chain(sums)
            .fold(self.workspace(), |sum, tensor| sum.saturating_add(shape.bytes(tensor)))
    }

    /// All the memory that it takes. Our own product holds the filter twice while it packs it.
    pub fn bytes(&self, shape: &Shape) -> usize {
        let copies = if self.engine == Engine::OwnGemm { 2 } else { 1 };
        self.scratch(shape).saturating_add(copies * shape.bytes(shape.plain_filter()))
    }
}

/// The route through the vendor's library, by the first of its solutions that is `allowed` and fits.
pub(super) fn vendor(
    problem: &Problem,
    chip: &Chip,
    memory_left: usize,
    offer: impl Fn(&DenseConv) -> Offer,
    allowed: impl Fn(u64) -> bool,
) -> Result<Route, String> {
    let shape = &problem.shape;
    let routes = |piece, layout| {
        let symmetric = shape.padding.iter().all(|[before, after]| before == after);
        let in_place = layout == Layout::ChannelsLast && symmetric && problem.reads_in_place(piece);
        let staged = (!in_place).then(|| shape.padded_input(piece));
        let pair = |values: [usize; 2]| values.map(|value| value as c_int);
        let conv = DenseConv {
            dtype: shape.dtype,
            layout,
            input: extents(shape, staged.unwrap_or(shape.input))?,
            weights: extents(shape, shape.plain_filter())?,
            output: extents(shape, shape.sums(piece))?,
            padding: pair(shape.padding.map(|[before, _]| if in_place { before } else { 0 })),
            stride: pair(shape.window.stride),
            dilation: pair(shape.window.dilation),
            groups: shape.window.groups as c_int,
        };
        let direct = layout == Layout::ChannelsLast && problem.writes_in_place(piece);
        let route = |solution| Route { engine: Engine::Vendor(conv, solution), piece, staged, direct };
        let routes: Vec<_> = offer(&conv).map_err(Some)?.into_iter().filter(|s| allowed(s.id)).map(route).collect();
        if routes.is_empty() {
            Err(Some("the library no longer offers the solution that was tuned".into()))
        } else {
            Ok(routes)
        }
    };
    // On a Radeon, all but the newest MIOpen has only its naive solver for channels-last tensors.
    fit(shape, chip, memory_left, |piece| {
        routes(piece, Layout::ChannelsLast).or_else(|_| routes(piece, Layout::Planar))
    })
}

/// The route through an explicit matrix, multiplied by the vendor's library if there is one.
pub(super) fn im2col(problem: &Problem, chip: &Chip, memory_left: usize, has_library: bool) -> Result<Route, String> {
    let shape = &problem.shape;
    fit(shape, chip, memory_left, |piece| {
        let [outputs, ..] = extents(shape, shape.plain_filter())?;
        let [images, _, height, width] = extents(shape, shape.sums(piece))?;
        let [_, all_depths, ..] = extents(shape, shape.columns(piece))?;
        let groups = shape.window.groups as c_int;
        let (rows, columns, depth) = (images * height * width, outputs / groups, all_depths / groups);
        // cuBLAS asks for 32 MiB for a large product, and fails with less than 16 KiB.
        let workspace = (shape.bytes(shape.columns(piece)) / 8).next_multiple_of(16 * KIB).clamp(16 * KIB, 32 * MIB);
        // Each group is a matrix of a batch. In the input and the output, their rows interleave.
        let [left, output] = [depth, columns].map(|length| Matrix::in_rows(groups * length, length.into()));
        let right = Matrix { transposed: true, pitch: depth, batch_stride: (columns * depth).into() };
        let (dtype, epilogue) = (shape.dtype, Epilogue::default());
        let blas = Engine::Blas(
            Gemm { dtype, factors: dtype, batches: groups, rows, depth, columns, left, right, output, epilogue },
            workspace,
        );
        let is_matrix = (shape.window.kernel, shape.window.stride, shape.padding) == ([1; 2], [1; 2], [[0; 2]; 2]);
        Ok(vec![Route {
            engine: if has_library { blas } else { Engine::OwnGemm },
            piece,
            staged: (!(is_matrix && problem.reads_in_place(piece))).then(|| shape.columns(piece)),
            direct: problem.writes_in_place(piece),
        }])
    })
}

/// Why a size of piece has no route. `None` says that it is too large to ask about.
type Refusal = Option<String>;

fn extents(shape: &Shape, tensor: [usize; 4]) -> Result<[c_int; 4], Refusal> {
    if shape.bytes(tensor) > MOST_TENSOR_BYTES { Err(None) } else { Ok(tensor.map(|extent| extent as c_int)) }
}

/// The first route of the largest piece that keeps within its share of the memory, or else the one that needs least.
fn fit(
    shape: &Shape,
    chip: &Chip,
    memory_left: usize,
    routes: impl Fn([usize; 3]) -> Result<Vec<Route>, Refusal>,
) -> Result<Route, String> {
    let halve = |&piece: &[usize; 3]| {
        let (axis, mut half) = (piece.iter().position(|&extent| extent > 1)?, piece);
        half[axis] = piece[axis].div_ceil(2);
        Some(half)
    };
    let most_flop = FLOP_PER_UNIT as f64 * f64::from(chip.compute_units());
    let aim = (memory_left.saturating_sub(2 * shape.bytes(shape.plain_filter())) / 4).clamp(SCRATCH[0], SCRATCH[1]);
    let (mut least, mut refusal, mut halvings) = (None::<Route>, None, 0);
    for piece in std::iter::successors(Some(shape.extent()), halve).filter(|&piece| shape.flop(piece) <= most_flop) {
        match routes(piece) {
            Err(None) => continue,
            Err(why) => refusal = why,
            Ok(routes) => {
                if let Some(route) = routes.iter().find(|route| route.scratch(shape) <= aim) {
                    return Ok(*route);
                }
                // More pieces are worth their launches only if they save a fair part.
                let saves =
                    |route: &Route| least.is_none_or(|least| route.scratch(shape) <= least.scratch(shape) / 4 * 3);
                least = routes.into_iter().min_by_key(|route| route.scratch(shape)).filter(saves).or(least);
            }
        }
        halvings += usize::from(least.is_none_or(|least| least.scratch(shape) <= SCRATCH[1]));
        if halvings > MOST_HALVINGS {
            break;
        }
    }
    least.ok_or_else(|| refusal.unwrap_or_else(|| "even one pixel of it needs a tensor of 2 GiB or more".into()))
}

impl Problem {
    fn reads_in_place(&self, piece: [usize; 3]) -> bool {
        self.dense_input && self.shape.norm.is_none() && piece == self.shape.extent()
    }

    /// Pieces are cut along the outermost axis first, so those that divide the output evenly are dense parts of it.
    fn writes_in_place(&self, piece: [usize; 3]) -> bool {
        let (shape, extent) = (&self.shape, self.shape.extent());
        let even = (0..3).all(|axis| extent[axis].is_multiple_of(piece[axis]));
        let aligned = piece == extent || shape.bytes(shape.sums(piece)).is_multiple_of(PIECE_BYTES);
        self.dense_output && !shape.window.upsample && even && aligned
    }
}
