//! An embeddable tensor runtime for AMD GPUs.
//!
//! A [`Device`] is opened with [`DeviceOptions`], and every op is one of its methods. Ops queue their work and return a
//! [`Tensor`] at once; reading a tensor waits.
//!
//! ```
//! use roctane::{Binary, Device, DeviceOptions};
//!
//! // `DeviceOptions::new()` alone takes the best GPU. The simulator needs none.
//! let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
//! let x = device.tensor_from_slice(&[1.0f32, 2.0, 3.0], &[3])?;
//! assert_eq!(device.binary(Binary::Mul, &x, &x)?.to_vec::<f32>()?, [1.0, 4.0, 9.0]);
//! # Ok::<(), roctane::Error>(())
//! ```
//!
//! # Where to look
//! | For | See |
//! |---|---|
//! | Choosing a GPU, a budget or an allocator | [`DeviceOptions`], [`Selector`], [`AllocatorKind`] |
//! | Loading a safetensors file | [`WeightFile`], [`Device::load_weights`] |
//! | Views, which cost nothing | [`Tensor::narrow`], [`Tensor::permute`], [`Tensor::reshape`] |
//! | General ops | [`Device::binary`], [`Device::reduce`], [`Device::matmul`], [`Device::index_select`] |
//! | Convolution with its neighbours fused in | [`Device::filter`], [`Device::conv2d`], [`Conv`] |
//! | Attention | [`Device::attention`], [`Device::attention_heads`] |
//! | Several GPUs | [`Rank`] |
//! | A kernel of your own | [`Device::launch_kernel`] |
//!
//! # Design
//! - HIP and hiprtc are loaded at run time, so a build needs no ROCm and one binary serves HIP 6 and 7.
//! - Kernels are compiled on first use and cached on disk. They never depend on a size, so a new size compiles nothing.
//! - The driver is only given pinned memory of the runtime's own, because copies from a file mapping can crawl.
//! - The allocator, the budget, the [`ConvPolicy`] and the [`MatmulPolicy`] belong to a device and not to the process, so
//!   that one model's needs do not slow another.
//! - [`Device::plan`] measures a job before it runs, so memory runs out at the start or not at all.
//! - Ops take any strides. Images are NCHW in shape and convolutions leave them channels last in memory, so a network
//!   settles into the fast layout with no call to convert it.
//! - Long work is divided among launches, because a desktop's driver resets a GPU that is busy for two seconds.
//! - Nothing falls back to the CPU. The simulator runs the same kernels there, but only when it is asked for by name.
//!
//! # Cargo features
//! - `cuda`: the same kernels on NVIDIA GPUs.

mod chip;
mod compile;
mod context;
mod decision;
mod device;
mod dims;
mod driver;
mod dtype;
mod error;
mod exit;
mod files;
mod group;
#[doc(hidden)]
pub mod lazy;
mod memory;
mod offload;
mod ops;
mod plan;
mod scalar;
mod size;
mod sync;
mod tensor;
mod transfer;
mod weights;

pub use chip::{Chip, Vendor};
pub use compile::{CodeObject, compile_kernels};
pub use context::{DeviceOptions, Selector};
pub use decision::Decision;
#[doc(hidden)]
pub use device::KernelTime;
pub use device::{Device, LinkSpeed, Marker};
pub use driver::{MemoryKind, Reduction};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use group::{GroupId, Pending, Rank};
pub use half::{bf16, f16};
pub use memory::{Allocator, AllocatorKind, Available, Heap, MemoryLimit, MemoryStats};
#[doc(hidden)]
pub use offload::Weight;
pub use ops::{
    Activation, Conv, ConvAlgorithm, ConvPolicy, ConvUse, Filter, FilterOptions, MatrixPath, Moments, Norm, Tuned,
};
pub use ops::{Binary, Fold, Indices, Interpolation, Order, Pool, Resize, Slide, Unary, Update};
pub use ops::{BlockFormat, KernelArgs, KernelSource, Pairing, Quantized, Scores};
#[doc(hidden)]
pub use ops::{Border, Frames, PixelNorm};
pub use ops::{DeformGradients, Deformation};
pub use ops::{Ending, KeyValues};
pub use ops::{MatmulPolicy, MatmulUse, TunedMatmul};
pub use plan::Plan;
pub use scalar::{Operand, Scalar};
pub use size::{ALIGNMENT, ByteSize};
pub use tensor::Tensor;
pub use weights::{LoadOptions, LoadProgress, LoraTarget, Loras, WeightFile, WeightInfo};
