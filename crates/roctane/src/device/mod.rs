//! The device handle.

mod copy;
mod decisions;
mod launch;
mod link;
mod marker;
mod planning;
mod profile;
mod tensors;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

pub use link::LinkSpeed;
pub use marker::Marker;
use planning::Role;
pub use profile::KernelTime;

use crate::context::{self, Buffer, Context};
use crate::driver::Queue;
use crate::sync::lock;
use crate::{Available, Chip, DeviceOptions, Error, MemoryStats, Result, Selector, Tensor, Vendor};

/// A handle to one GPU. It is cheap to clone, and the GPU stays open while a handle or a tensor is left.
///
/// ```
/// use roctane::{Device, DeviceOptions};
///
/// let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
/// let tensor = device.tensor_from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(tensor.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), roctane::Error>(())
/// ```
///
/// # Threads
/// Any thread may use a device and its tensors. Work runs in the order in which it was queued, whichever thread queued
/// it. Every call, `Drop` included, makes its GPU the thread's current one and puts the caller's back.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    pub(crate) scope: Scope,
}

/// What one handle does differently from the others of its device.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// Allocations count as weights.
    pub weights: bool,
    /// Set on the handle that a plan lends to its job.
    pub role: Option<Role>,
    pub conv_policy: Option<crate::ConvPolicy>,
    pub matmul_policy: Option<crate::MatmulPolicy>,
}

impl Device {
    /// Finds and opens a GPU. Each call gives a device of its own, with its own memory, budget and streams.
    pub fn open(options: DeviceOptions) -> Result<Self> {
        let options = options.resolve(|name| std::env::var_os(name))?;
        Ok(Self { context: Arc::new(Context::open(&options)?), scope: Scope::default() })
    }

    /// One vendor's GPUs, in the order of `rocm:N` or `cuda:N`. If there is none, the error says why.
    pub fn list(vendor: Vendor, options: &DeviceOptions) -> Result<Vec<Chip>> {
        context::list(vendor, options)
    }

    /// What the GPU is.
    pub fn chip(&self) -> &Chip {
        &self.context.chip
    }

    /// Whether both handles come from one [`Device::open`], and so share their memory and its budget.
    pub fn is_same_device(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.context, &other.context)
    }

    /// The selector that names this GPU. It is never `auto`.
    pub fn selector(&self) -> &Selector {
        &self.context.selector
    }

    /// Waits for all that has been queued, and reports a fault in any of it. A bad index is reported only to the thread
    /// that gave it: see [`Indices`](crate::Indices).
    pub fn synchronize(&self) -> Result<()> {
        if self.skips_work()? {
            return Ok(());
        }
        self.settling(|| self.context.transfers.flush().and_then(|()| self.context.gpu.wait(Queue::Compute)))?;
        self.check_indices(None)
    }

    /// How many kernel programs this device has compiled. Those found in the disk cache do not count.
    pub fn compilations(&self) -> usize {
        self.context.kernels.compilations()
    }

    /// The name of the allocation strategy in use.
    pub fn allocator_name(&self) -> String {
        lock(&self.context.memory).allocator_name().to_owned()
    }

    /// The memory in use and reserved, now and at its peak.
    pub fn memory(&self) -> MemoryStats {
        let stats = MemoryStats { pinned: self.context.transfers.pinned_bytes(), ..lock(&self.context.memory).stats() };
        self.context.offload.as_ref().map_or(stats, |offload| offload.complete(stats))
    }

    /// The working memory that one more allocation may take, and where that figure comes from.
    ///
    /// Under a budget that the device can meet, an allocation of exactly this size succeeds. Under none, it does
    /// unless another program takes the memory first.
    pub fn available(&self) -> Result<Available> {
        self.context.gpu.check()?;
        self.context.available()
    }

    /// Gives the memory that is only kept for reuse back to the driver. If there is any, it waits for the device.
    pub fn release_cache(&self) {
        lock(&self.context.memory).release_cache();
    }

    /// Starts the peak again from what is reserved now. To leave the cache out of it, release that first.
    pub fn reset_peak(&self) {
        lock(&self.context.memory).reset_peak();
    }

    /// A handle whose tensors count as weights: outside the budget and the peak, and given back to the driver as soon
    /// as they are dropped. Each costs a driver call, so it is for what lives long.
    #[must_use]
    pub fn for_weights(&self) -> Self {
        let mut handle = self.clone();
        handle.scope.weights = true;
        handle
    }

    /// A plain handle to the device that holds `buffer`.
    pub(crate) fn of(buffer: &Buffer) -> Self {
        Self { context: Arc::clone(buffer.context()), scope: Scope::default() }
    }

    /// Uninitialised memory at an aligned address.
    pub(crate) fn alloc(&self, bytes: usize) -> Result<Arc<Buffer>> {
        self.planned_alloc(bytes)
            .unwrap_or_else(|| Buffer::allocate(&self.context, bytes, self.scope.weights).map(Arc::new))
    }

    pub(crate) fn owns(&self, tensor: &Tensor) -> bool {
        Arc::ptr_eq(&self.context, tensor.buffer.context())
    }

    /// Every op calls this for each operand.
    pub(crate) fn check_owns(&self, tensor: &Tensor) -> Result<()> {
        self.check_holds(&tensor.buffer)
    }

    fn check_holds(&self, buffer: &Buffer) -> Result<()> {
        if Arc::ptr_eq(&self.context, buffer.context()) {
            if buffer.is_imaginary() && !self.is_rehearsing() {
                return Err(Error::invalid("plan", "a tensor of a rehearsal has no memory; use the job's own handle"));
            }
            return Ok(());
        }
        let (expected, mut found) = (self.to_string(), Self::of(buffer).to_string());
        if found == expected {
            found += ", opened separately";
        }
        Err(Error::DeviceMismatch { expected, found })
    }

    /// Runs something that waits for the compute stream, after which no kernel uses what was freed before it.
    fn settling(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let mark = lock(&self.context.memory).mark();
        let timed = self.context.offload.as_ref().map(|offload| (offload, offload.waits_begun()));
        wait()?;
        self.context.waits.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        lock(&self.context.memory).settle(mark);
        timed.into_iter().for_each(|(offload, count)| offload.count_waits(count));
        Ok(())
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.selector(), self.chip())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
