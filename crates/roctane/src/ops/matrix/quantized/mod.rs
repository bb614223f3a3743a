//! Small weights: GGUF's blocks, which are u8 tensors whose last axis holds a line as the file has it, and fp8.
//!
//! `weights` checks them, and `layer` multiplies by them on the way that `route` picks: `matvec` for a few rows, `widened`
//! on the matrix unit, `expand` before a product of plain weights, or `fp8` with the rows rounded too.

mod expand;
mod expanded;
pub(crate) mod format;
pub(crate) mod fp8;
mod layer;
mod route;
pub(super) mod weights;
pub(crate) mod widened;

pub use format::BlockFormat;
pub use weights::Quantized;
