//! Puts Roctane in the place that Burn's closed list of backends keeps for CubeCL.

#[cfg(feature = "fft")]
compile_error!(
    "Burn's `signal` feature runs CubeCL kernels on the `rocm` device, and Roctane takes the place of CubeCL in this \
     build. Turn `signal` off, or remove `cubecl` and `burn-cubecl` from [patch.crates-io]."
);

pub use cubecl::{self, Device as CubeDevice};
pub use roctane_burn_backend::{Roctane as Cube, Roctane as CubeBackend};
