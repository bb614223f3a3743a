//! Each kernel against a plain reference, over ragged sizes.

mod attention;
pub mod conv;
mod elementwise;
mod generate;
mod matmul;
mod matrix;
mod norm;
mod plan;
pub mod reference;
mod views;
