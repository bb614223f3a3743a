//! [Burn](https://burn.dev)'s stores of weights. This is the published crate, as `build.rs` changes it.

// Cargo silences a registry crate's lints, but not those of the same source here.
#![allow(warnings, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/burn-store/src/lib.rs"));
