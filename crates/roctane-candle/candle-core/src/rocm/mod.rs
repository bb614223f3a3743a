//! The `rocm` device, which translates Candle's ops into those of [`roctane`].
//!
//! Candle sees a storage as a flat row of elements. Behind that is a value of the runtime's lazy graph, which may lie in
//! memory in any order, share that memory with others, or not have been computed yet.

pub(crate) mod as_cuda;
pub(crate) mod conv;
mod device;
mod dtype;
mod error;
mod ops;
pub mod quantized;
mod storage;
mod weights;

pub use device::RocmDevice;
#[doc(hidden)]
pub use dtype::native;
pub use error::RocmError;
pub use roctane;
#[doc(inline)]
pub use roctane::lazy::WeightScope;
pub use storage::RocmStorage;
pub(crate) use storage::join;
pub(crate) use weights::{Files, deserialize, load_e5m2};

use crate::backend::BackendDevice;
use crate::{Device, Result};

/// Whether `rocm` device 0 opens.
pub fn is_available() -> bool {
    RocmDevice::new(0).is_ok()
}

impl Device {
    /// Opens the AMD GPU with this index. `ROCTANE_*` variables steer it, and `ROCTANE_DEVICE` says what device 0 is.
    ///
    /// Every call with one index gives the same device. [`RocmDevice::open`] takes options in code.
    pub fn new_rocm(ordinal: usize) -> Result<Self> {
        Ok(Self::Rocm(RocmDevice::new(ordinal)?))
    }

    /// As [`new_rocm`](Self::new_rocm), or the CPU if there is no GPU. Any other failure is an error.
    pub fn rocm_if_available(ordinal: usize) -> Result<Self> {
        match RocmDevice::shared(ordinal) {
            Err(error) if error.is_no_gpu() => Ok(Self::Cpu),
            device => Ok(Self::Rocm(device?)),
        }
    }

    /// Whether this is a `rocm` device.
    pub fn is_rocm(&self) -> bool {
        matches!(self, Self::Rocm(_))
    }

    /// The `rocm` device that this is, or an error.
    pub fn as_rocm_device(&self) -> Result<&RocmDevice> {
        match self {
            Self::Rocm(device) => Ok(device),
            other => crate::bail!("expected a rocm device, got {:?}", other.location()),
        }
    }
}
