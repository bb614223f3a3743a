//! Each kernel against a plain reference, over ragged sizes.

mod attention;
pub mod conv;
mod custom;
mod elementwise;
mod frames;
mod generate;
mod heads;
mod matmul;
mod matrix;
mod norm;
mod plan;
mod quantized;
pub mod reference;
mod rotary;
mod transformer;
mod views;
