//! Raw bindings to MIOpen, rocBLAS, hipBLASLt and RCCL, loaded at run time, in the manner of [`roctane_hip_sys`].
//!
//! - **Only MIOpen's immediate mode is bound.** Its Find calls time every solver, the naive one included, which takes
//!   minutes for each new image size.
//! - **Immediate calls take the weights before the input.** Find and Forward take them the other way round, and the
//!   types are the same, so nothing catches a swap.
//! - **rocBLAS aborts the process** when it has no kernels for the chip, and so do MIOpen's GEMM solvers, which call
//!   it. [`TensileFiles`] tells beforehand.
//! - **hipBLASLt exits the process** when it cannot allocate or free its handle's memory.
//!
//! `scripts/audit-bindings` checks the declarations against AMD's headers.
//!
//! ```no_run
//! use roctane_hip_sys::Hip;
//! use roctane_miopen_sys::{Miopen, Rocblas, TensileFiles};
//!
//! let hip = Hip::load(None)?;
//! let (miopen, rocblas) = (Miopen::beside(&hip)?, Rocblas::beside(&hip)?);
//! let may_multiply = TensileFiles::find(&rocblas, "gfx1100").cover("gfx1100");
//! # Ok::<(), roctane_hip_sys::LoadError>(())
//! ```

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

mod constants;
mod hipblaslt;
mod miopen;
mod rccl;
mod rocblas;
mod tensile;
mod types;

pub use constants::*;
pub use hipblaslt::*;
pub use miopen::{Miopen, miopen_signatures};
pub use rccl::*;
pub use rocblas::{Rocblas, rocblas_signatures};
pub use tensile::TensileFiles;
pub use types::*;
