//! Matrix products and attention.
//!
//! `unit` finds the chip's matrix instruction. Products (`dense`) and attention over narrow heads (`narrow`, `token`)
//! read their operands where they lie, in blocks whose shapes are in `panels`. Convolutions (`product`, `grid`) and wide
//! attention take operands that `pack` has put in the order of the lanes, in blocks whose shapes are in `tiles`.

pub(super) mod attention;
pub(super) mod dense;
pub(super) mod ending;
mod grid;
pub(super) mod heads;
pub(super) mod matmul;
pub(super) mod matvec;
mod narrow;
pub(super) mod pack;
pub(super) mod panels;
mod parts;
pub(super) mod pixel_norm;
pub(super) mod policy;
pub(super) mod product;
pub(super) mod quantized;
pub(super) mod steps;
pub(super) mod tiles;
mod token;
pub(super) mod unit;
