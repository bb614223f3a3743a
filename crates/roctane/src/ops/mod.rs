//! The ops. Each is a method of [`Device`](crate::Device) that checks its arguments, allocates its result and queues
//! kernels; none waits for the GPU unless it returns a host value.
//!
//! Images are logically NCHW. Ops take any strides, and convolutions leave their results channels last, so a network
//! settles into the fast layout after its first layer.
//!
//! `matrix` holds the ops that are built on the matrix tile, and `general` those that take every type. `conv` and
//! `windows` build on both. All reach their kernels through `programs` and `launch`.

mod choices;
mod conv;
mod custom;
mod general;
mod launch;
mod matrix;
mod norm;
mod programs;
mod views;
mod windows;

pub(crate) use choices::{Planned, Settings, Winners};
pub use conv::{Conv, ConvAlgorithm, ConvPolicy, ConvUse, Filter, FilterOptions, Frames, Tuned};
pub(crate) use conv::{Convolutions, PlannedConv};
pub use custom::{KernelArgs, KernelSource};
pub(crate) use general::bundle::{Access, Bundle};
pub(crate) use general::elementwise::Formula;
pub(crate) use general::functions::Function;
pub use general::functions::{Activation, Binary, Unary};
pub use general::index::{Indices, Update};
pub(crate) use general::index_faults::IndexFaults;
pub use general::reduce::Fold;
pub use general::rotary::Pairing;
pub(crate) use general::rows::{NormArgs, has_wide_rows, is_long_row, lies_well};
pub use general::rows::{RowKind, RowNorm};
pub use general::sort::Order;
pub(crate) use general::team::Teams;
pub(crate) use general::walk::{Axis, MAX_STEPS, Walk, WalkArgs};
pub(crate) use launch::{Class, FLOATS, THREADS, check_axes, check_float, dtype_code, extents};
pub use matrix::attention::KeyValues;
pub(crate) use matrix::ending::ACTIVATIONS;
pub use matrix::ending::Ending;
pub use matrix::heads::Scores;
pub(crate) use matrix::heads::writes_in_place;
pub use matrix::pixel_norm::PixelNorm;
pub use matrix::policy::{MatmulPolicy, MatmulUse, TunedMatmul};
pub(crate) use matrix::policy::{PlannedProduct, Products};
pub use matrix::quantized::{BlockFormat, Quantized};
pub use matrix::steps::Border;
pub(crate) use matrix::unit::MatrixChecks;
pub use matrix::unit::MatrixPath;
pub use norm::{Moments, Norm};
pub(crate) use programs::{fused_program, programs};
pub(crate) use views::{CHANNELS_LAST, broadcast_shape};
pub use windows::{DeformGradients, Deformation, Interpolation, Pool, Resize, Slide};
