//! Kernel compilation at run time. A [`Program`] goes through the disk cache to the vendor's compiler once, and is
//! then a lookup in [`Kernels`].

mod builder;
mod cache;
mod generated;
mod kernels;
mod offline;
mod program;

pub(crate) use cache::cache_root;
pub use generated::Generation;
pub(crate) use kernels::Kernels;
pub use offline::{CodeObject, compile_kernels};
pub(crate) use program::Program;
