//! The ops. Each is a method of [`Device`](crate::Device) that checks its arguments, allocates its result and queues
//! kernels; none waits for the GPU unless it returns a host value.
//!
//! Images are logically NCHW. Ops take any strides, and convolutions leave their results channels last, so a network
//! settles into the fast layout after its first layer.

mod attention;
mod conv;
mod copy;
mod custom;
mod elementwise;
mod functions;
mod generate;
mod heads;
mod index;
mod index_faults;
mod launch;
mod matmul;
mod matrix;
mod matvec;
mod norm;
mod pack;
mod product;
mod programs;
mod quantized;
mod reduce;
mod rotary;
mod rows;
mod sort;
mod sum;
mod team;
mod tiles;
mod views;
mod walk;
mod windows;

pub use attention::KeyValues;
pub use conv::{Conv, ConvAlgorithm, ConvPolicy, ConvUse, Filter, FilterOptions, Tuned};
pub(crate) use conv::{ConvSettings, Convolutions, PlannedConv};
pub use custom::{KernelArgs, KernelSource};
pub use functions::{Activation, Binary, Unary};
pub use heads::Scores;
pub use index::{Indices, Update};
pub(crate) use index_faults::IndexFaults;
pub(crate) use matrix::MatrixChecks;
pub use matrix::MatrixPath;
pub use norm::{Moments, Norm};
pub(crate) use programs::programs;
pub use quantized::BlockFormat;
pub use reduce::Fold;
pub use rotary::Pairing;
pub use sort::Order;
pub use windows::{DeformGradients, Deformation, Interpolation, Pool, Resize, Slide};
