//! An embeddable tensor runtime for AMD GPUs.

mod chip;
mod compile;
mod device;
mod driver;
mod dtype;
mod error;
mod memory;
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
pub use device::{Decision, Device, DeviceOptions, Selector};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use memory::{ALIGNMENT, Allocator, AllocatorKind, Available, Heap, MemoryKind, MemoryLimit, MemoryStats};
pub use ops::KeyValues;
pub use ops::{
    Activation, Conv, ConvAlgorithm, ConvPolicy, ConvUse, Filter, FilterOptions, MatrixPath, Moments, Norm, Tuned,
};
pub use ops::{Binary, Fold, Indices, Interpolation, Order, Pool, Resize, Slide, Unary, Update};
pub use ops::{BlockFormat, KernelArgs, KernelSource, Pairing, Scores};
pub use plan::{Marker, Plan};
pub use scalar::{Operand, Scalar};
pub use size::ByteSize;
pub use tensor::Tensor;
pub use transfer::LinkSpeed;
pub use weights::{LoadOptions, LoadProgress, WeightFile, WeightInfo};
