//! What a device is opened with.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::memory::{AllocatorFactory, MemoryOptions};
use crate::transfer::TransferOptions;
use crate::{Allocator, AllocatorKind, ConvPolicy, MatmulPolicy, Selector};

/// How to open a [`Device`](crate::Device). What is not set here comes from a variable, or else from a default.
///
/// ```
/// use roctane::{AllocatorKind, DeviceOptions};
///
/// let options = DeviceOptions::new().device("rocm:1".parse()?).allocator(AllocatorKind::Arena).memory_budget(2 << 30);
/// # Ok::<(), roctane::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) selector: Option<Selector>,
    pub(super) ordinal: Option<usize>,
    pub(super) group_timeout: Option<Duration>,
    pub(crate) allocator: Option<AllocatorKind>,
    pub(crate) custom_allocator: Option<AllocatorFactory>,
    pub(crate) memory_budget: Option<usize>,
    pub(super) memory_limit: Option<usize>,
    pub(super) pinned_weights: Option<usize>,
    pub(crate) pinned_budget: Option<usize>,
    pub(crate) transfer_chunk: Option<usize>,
    pub(crate) transfer_threads: Option<usize>,
    pub(crate) one_stream: Option<bool>,
    pub(crate) conv_policy: Option<ConvPolicy>,
    pub(crate) matmul_policy: Option<MatmulPolicy>,
    pub(crate) fp8_activations: Option<bool>,
    pub(crate) fusion: Option<bool>,
    pub(crate) tuning_file: Option<PathBuf>,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) rocm_path: Option<PathBuf>,
    pub(crate) machine: Option<roctane_sim::Machine>,
}

impl DeviceOptions {
    pub(super) fn for_memory(&self) -> MemoryOptions<'_> {
        MemoryOptions {
            budget: self.memory_budget,
            limit: self.memory_limit,
            allocator: self.allocator,
            custom_allocator: self.custom_allocator.as_ref(),
        }
    }

    pub(super) fn for_transfers(&self) -> TransferOptions {
        TransferOptions {
            chunk: self.transfer_chunk,
            pinned_budget: self.pinned_budget,
            threads: self.transfer_threads,
        }
    }

    /// Options with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device to open. Otherwise `ROCTANE_DEVICE`, or `auto`.
    pub fn device(self, selector: Selector) -> Self {
        Self { selector: Some(selector), ..self }
    }

    /// Opens what a framework calls `rocm` device `ordinal`, unless a [`device`](Self::device) is set.
    ///
    /// That is `rocm:ordinal`. If `ROCTANE_DEVICE` is set, it names device 0, and the others count on from it.
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal: Some(ordinal), ..self }
    }

    /// The allocation strategy. Otherwise `ROCTANE_ALLOCATOR`, or the one that suits the chip.
    pub fn allocator(self, kind: AllocatorKind) -> Self {
        Self { allocator: Some(kind), custom_allocator: None, ..self }
    }

    /// An allocation strategy of your own. `make` is called once for each device that is opened.
    pub fn custom_allocator<A: Allocator + 'static>(self, make: impl Fn() -> A + Send + Sync + 'static) -> Self {
        Self { allocator: None, custom_allocator: Some(AllocatorFactory(Arc::new(move || Box::new(make())))), ..self }
    }

    /// The most bytes to reserve from the driver, weights aside. Otherwise `ROCTANE_MEMORY_BUDGET`, or no bound.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// The most bytes that the process may reserve of the GPU, weights included. Otherwise `ROCTANE_MEMORY_LIMIT`, or
    /// no bound. What the driver takes for itself is not counted.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The most host memory that [`AllocatorKind::Offload`] pins for weights. Otherwise `ROCTANE_PINNED_WEIGHTS`, or
    /// half of the RAM that is free when the device opens.
    pub fn pinned_weights(self, bytes: usize) -> Self {
        Self { pinned_weights: Some(bytes), ..self }
    }

    /// The most host memory to pin for transfers: 128 MiB unless set, and at least 128 KiB.
    pub fn pinned_budget(self, bytes: usize) -> Self {
        Self { pinned_budget: Some(bytes), ..self }
    }

    /// The bytes that a large transfer moves at a time: 1 MiB unless set, and from 64 KiB to 256 MiB.
    pub fn transfer_chunk(self, bytes: usize) -> Self {
        Self { transfer_chunk: Some(bytes), ..self }
    }

    /// The most threads that one large transfer or load uses: one for each core, up to 16, unless set.
    pub fn transfer_threads(self, threads: usize) -> Self {
        Self { transfer_threads: Some(threads), ..self }
    }

    /// Queues kernels and copies on one stream, so that they no longer overlap. Otherwise `ROCTANE_ONE_STREAM`, 1 or 0.
    ///
    /// With some firmware, a Radeon that has used several hardware queues stays busy, at high power, while it idles.
    pub fn one_stream(self, one_stream: bool) -> Self {
        Self { one_stream: Some(one_stream), ..self }
    }

    /// Which algorithm runs each convolution. Otherwise `ROCTANE_CONV`, or `auto`.
    pub fn conv_policy(self, policy: impl Into<ConvPolicy>) -> Self {
        Self { conv_policy: Some(policy.into()), ..self }
    }

    /// What runs each matrix product. Otherwise `ROCTANE_MATMUL`, or `auto`.
    pub fn matmul_policy(self, policy: MatmulPolicy) -> Self {
        Self { matmul_policy: Some(policy), ..self }
    }

    /// Whether products with E4M3 weights round their rows to fp8 too, on chips that multiply that faster. Otherwise
    /// `ROCTANE_FP8_ACTIVATIONS`, or they do not. Each such product is then off by about 2.7%.
    pub fn fp8_activations(self, rounds: bool) -> Self {
        Self { fp8_activations: Some(rounds), ..self }
    }

    /// Whether the ops of Candle and Burn wait and fuse, or each runs at once. Otherwise `ROCTANE_FUSION`, or they fuse.
    pub fn fusion(self, fuses: bool) -> Self {
        Self { fusion: Some(fuses), ..self }
    }

    /// The file that [`Device::tune`](crate::Device::tune) writes and `auto` reads. Otherwise `ROCTANE_TUNING`, or
    /// `tuning.json` in the folder for compiled kernels.
    pub fn tuning_file(self, file: impl Into<PathBuf>) -> Self {
        Self { tuning_file: Some(file.into()), ..self }
    }

    /// The folder for compiled kernels. Otherwise `ROCTANE_CACHE_DIR`, or `roctane` in the user's cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// The ROCm installation to use, and no other. Otherwise `ROCM_PATH` and the usual places are searched.
    pub fn rocm_path(self, prefix: impl Into<PathBuf>) -> Self {
        Self { rocm_path: Some(prefix.into()), ..self }
    }

    /// How long a [`Rank`](crate::Rank) on this device waits for the others before their group fails. Otherwise
    /// `ROCTANE_GROUP_TIMEOUT`, in whole seconds, or two minutes.
    pub fn group_timeout(self, timeout: Duration) -> Self {
        Self { group_timeout: Some(timeout), ..self }
    }

    /// Puts a simulated machine in the place of this one, so that `auto` and `rocm:N` choose among its devices.
    #[doc(hidden)]
    pub fn machine(self, machine: &roctane_sim::Machine) -> Self {
        Self { machine: Some(machine.clone()), selector: self.selector.or(Some(Selector::Auto)), ..self }
    }
}
