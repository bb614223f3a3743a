//! Roctane's GPU kernel sources, embedded so that the runtime can compile them for the chip that it finds.
//!
//! This crate is a part of `roctane` and has no stable interface of its own.

/// A kernel file or a header.
#[derive(Debug)]
pub struct Source {
    /// The file's name, by which it is included.
    pub name: &'static str,
    /// HIP C++ with no system includes.
    pub text: &'static str,
}

// A user's sources may share a name. Comparing addresses first keeps the lookup at each launch cheap.
impl PartialEq for Source {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || (self.name, self.text) == (other.name, other.text)
    }
}

impl Eq for Source {}

impl std::hash::Hash for Source {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

macro_rules! source {
    ($name:literal) => {
        Source { name: $name, text: include_str!(concat!("../", $name)) }
    };
}

/// The headers that kernel files may include.
pub static HEADERS: &[Source] = &[
    source!("chip.h"),
    source!("values.h"),
    source!("tile.h"),
    source!("steps.h"),
    source!("product.h"),
    source!("results.h"),
    source!("fragments.h"),
    source!("panel.h"),
    source!("ending.h"),
    source!("blocks.h"),
    source!("fp8.h"),
    source!("heads.h"),
    source!("numbers.h"),
    source!("walk.h"),
    source!("team.h"),
    source!("functions.h"),
    source!("pointwise.h"),
    source!("bundle.h"),
    source!("rows.h"),
];

/// What these kernels need of hiprtc's built-in header, which is slow to parse.
pub static PRELUDE: Source = source!("prelude.h");

/// Attention with an online softmax.
pub static ATTENTION: Source = source!("attention.hip");
/// Small weights: their products with a few rows, and their expansion.
pub static BLOCKS: Source = source!("blocks.hip");
/// Dense 3x3 convolution, with or without a folded upsample.
pub static CONV: Source = source!("conv.hip");
/// Conversions between classes of types.
pub static CAST: Source = source!("cast.hip");
/// Copies and changes of layout.
pub static COPY: Source = source!("copy.hip");
/// Matrix products, from operands where they lie.
pub static DENSE: Source = source!("dense.hip");
/// The ending of a stored product.
pub static ENDING: Source = source!("ending.hip");
/// Attention over heads up to 160 wide, from operands where they lie.
pub static HEADS: Source = source!("heads.hip");
/// Pointwise arithmetic.
pub static ELEMENTWISE: Source = source!("elementwise.hip");
/// Rounding of rows to fp8.
pub static FP8: Source = source!("fp8.hip");
/// The loops of generated kernels.
pub static FUSED: Source = source!("fused.hip");
/// General convolution.
pub static GEMM: Source = source!("gemm.hip");
/// Constants, ramps and random values.
pub static GENERATE: Source = source!("generate.hip");
/// Gathering and scattering.
pub static INDEX: Source = source!("index.hip");
/// Matrix products of f64 and integers.
pub static MATMUL: Source = source!("matmul.hip");
/// GroupNorm's statistics.
pub static NORM: Source = source!("norm.hip");
/// Packing of matrix operands.
pub static PACK: Source = source!("pack.hip");
/// The end of a convolution whose depth was divided, and the norm of each pixel.
pub static PIXELS: Source = source!("pixels.hip");
/// Reductions and cumulative folds.
pub static REDUCE: Source = source!("reduce.hip");
/// Pooling and interpolation.
pub static RESAMPLE: Source = source!("resample.hip");
/// Softmax, layer norm and RMS norm.
pub static ROWS: Source = source!("rows.hip");
/// Images at positions between their pixels.
pub static SAMPLE: Source = source!("sample.hip");
/// Sorting.
pub static SORT: Source = source!("sort.hip");
/// Pieces of an image into and out of the dense form that a library takes.
pub static STAGING: Source = source!("staging.hip");
/// Rotary position embeddings.
pub static ROTARY: Source = source!("rotary.hip");
/// The sum of a tensor.
pub static SUM: Source = source!("sum.hip");
/// Attention of one query a head.
pub static TOKEN: Source = source!("token.hip");
/// The steps between a transformer's products.
pub static TRANSFORMER: Source = source!("transformer.hip");
/// The plain form of a packed filter.
pub static UNPACK: Source = source!("unpack.hip");
/// Products with small weights, on a matrix unit.
pub static WIDENED: Source = source!("widened.hip");
