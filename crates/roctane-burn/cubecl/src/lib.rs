//! The few names that Burn takes from `cubecl`, with no CubeCL compiler or runtime behind them.

#[cfg(any(
    feature = "cpu",
    feature = "cuda",
    feature = "metal",
    feature = "vulkan",
    feature = "webgpu",
    feature = "wgpu"
))]
compile_error!(
    "Roctane takes the place of CubeCL in this build, so Burn's `cpu`, `cuda`, `metal`, `vulkan`, `webgpu` and `wgpu` \
     features can't be on. Turn them off (`flex` is a CPU backend that can stay), or remove `cubecl` and \
     `burn-cubecl` from [patch.crates-io]."
);

use cubecl_common::device::DeviceId;
pub use cubecl_ir::{self as ir, features};
pub use cubecl_runtime::{config, throughput, tune};

// The backend defines these. It depends on this crate through `burn-backend`, so the linker closes the circle.
unsafe extern "Rust" {
    safe fn roctane_burn_device_count() -> usize;
    safe fn roctane_burn_device_identity(index: usize) -> ir::DeviceIdentity;
}

/// The runtime that `Device::rocm` names.
pub mod hip {
    pub use cubecl_runtime::device::AmdDevice;
}

/// A device of the one runtime that there is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Device {
    /// Roctane's device of this index.
    Hip(hip::AmdDevice),
}

/// The runtimes that Burn tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum RuntimeId {
    Cuda,
    Hip,
    Metal,
    Wgpu,
    Cpu,
}

impl Default for Device {
    fn default() -> Self {
        Self::Hip(hip::AmdDevice::default())
    }
}

impl cubecl_common::device::Device for Device {
    fn from_id(id: DeviceId) -> Self {
        Self::Hip(hip::AmdDevice::from_id(id))
    }

    fn to_id(&self) -> DeviceId {
        let Self::Hip(device) = self;
        // CubeCL keeps the runtime in bits 5 to 7 of the type.
        DeviceId::new((RuntimeId::Hip as u16) << 5, device.to_id().index_id)
    }
}

impl Device {
    /// Always HIP.
    pub fn runtime(&self) -> RuntimeId {
        RuntimeId::Hip
    }

    /// Every device that Roctane finds.
    pub fn enumerate_all() -> Vec<Self> {
        (0..roctane_burn_device_count()).map(|index| Self::Hip(hip::AmdDevice::new(index))).collect()
    }

    /// What the device is.
    pub fn client(&self) -> Client {
        let Self::Hip(device) = self;
        Client { identity: roctane_burn_device_identity(device.index) }
    }
}

/// Stands for CubeCL's client and for its properties.
pub struct Client {
    /// The device's name and architecture.
    pub identity: ir::DeviceIdentity,
}

impl Client {
    /// The client itself.
    pub fn properties(&self) -> &Self {
        self
    }

    /// Burn asks this of wgpu devices alone.
    pub fn type_usage(&self, _: ir::ElemType) -> features::EnumSet<features::TypeUsage> {
        features::EnumSet::all()
    }
}

/// CubeCL's standard library.
pub mod std {
    /// Its throughput probes, which are CubeCL kernels.
    pub mod throughput {
        use crate::throughput::{ThroughputError, ThroughputKey, ThroughputValue};

        /// Always [`ThroughputError::Unsupported`].
        pub fn measure_peak_throughput(
            _: &crate::Client,
            _: ThroughputKey,
        ) -> Result<ThroughputValue, ThroughputError> {
            Err(ThroughputError::Unsupported)
        }
    }
}
