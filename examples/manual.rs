//! The manual's pages as modules, so that `cargo test --doc` compiles and runs their Rust code.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
