//! [Candle](https://github.com/huggingface/candle)'s core, with Roctane's [`rocm`] device.
//!
//! All but that module is the published crate, as `edits.rs` changes it at build time.

// Cargo silences a registry crate's lints, but not those of the same source here.
#![allow(warnings, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/candle-core/src/lib.rs"));

#[deny(unused, missing_docs, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod rocm;

#[cfg(feature = "cuda")]
pub use cuda_backend::builder_arg;
pub use error::bail;
pub use rocm::{RocmDevice, RocmError, RocmStorage};
