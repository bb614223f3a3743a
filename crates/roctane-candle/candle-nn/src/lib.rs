//! [Candle](https://github.com/huggingface/candle)'s layers, with fused forms for Roctane's `rocm` device.
//!
//! This is the published crate, as `edits.rs` changes it at build time.

// Cargo silences a registry crate's lints, but not those of the same source here.
#![allow(warnings, clippy::all)]

#[deny(unused, clippy::all)]
#[macro_use]
mod rocm;
#[deny(unused, clippy::all)]
mod rocm_weights;

include!(concat!(env!("OUT_DIR"), "/candle-nn/src/lib.rs"));
