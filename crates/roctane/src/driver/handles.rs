//! Events and modules, which keep their device alive and give themselves back.

use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use super::{Gpu, Handle, Queue};
use crate::{Error, Result};

/// A point in a stream that the host can wait for.
pub(crate) struct Event {
    gpu: Arc<Gpu>,
    pub(super) handle: Handle,
}

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: `call` binds the device.
        Ok(Self { handle: gpu.call(|driver| unsafe { driver.create_event() })?, gpu: Arc::clone(gpu) })
    }

    /// One that notes when it passes.
    pub fn timed(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: `call` binds the device.
        Ok(Self { handle: gpu.call(|driver| unsafe { driver.create_timing_event() })?, gpu: Arc::clone(gpu) })
    }

    /// Both are [`timed`](Self::timed), and have passed.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        // SAFETY: both events are this device's.
        let milliseconds = self.gpu.call(|driver| unsafe { driver.milliseconds_between(start.handle, self.handle) })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }

    /// Makes what is put on `queue` from now on wait for its present record. The host does not wait.
    pub fn hold_back(&self, queue: Queue) -> Result<()> {
        // SAFETY: the event and the stream are this device's.
        self.gpu.call_on(queue, |driver, stream| unsafe { driver.queue_wait(stream, self.handle) })
    }

    pub fn record(&mut self, queue: Queue) -> Result<()> {
        // SAFETY: the event and the stream are this device's.
        self.gpu.call_on(queue, |driver, stream| unsafe { driver.record_event(self.handle, stream) })
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is this device's.
        self.gpu.call(|driver| unsafe { driver.has_passed(self.handle) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is this device's.
        self.gpu.call(|driver| unsafe { driver.wait_for_event(self.handle) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        self.gpu.dispose(|driver| unsafe { driver.destroy_event(self.handle) });
    }
}

/// A loaded code object.
pub(crate) struct Module {
    gpu: Arc<Gpu>,
    handle: Handle,
    /// HIP keeps a pointer to the image that it was given, and promises no copy.
    _code: Vec<u8>,
}

impl Module {
    /// # Safety
    /// `code` is the whole output of this device's compiler. Drivers trust the offsets in it.
    pub unsafe fn load(gpu: &Arc<Gpu>, code: Vec<u8>) -> Result<Self> {
        // SAFETY: the caller's promise, and the module keeps the code.
        let handle = gpu.call(|driver| unsafe { driver.load_module(&code) })?;
        Ok(Self { gpu: Arc::clone(gpu), handle, _code: code })
    }

    /// A handle that lives as long as the module.
    pub fn kernel(&self, name: &str) -> Result<Handle> {
        let name = CString::new(name).map_err(|_| Error::invalid("launch", "a kernel's name cannot hold a NUL"))?;
        // SAFETY: the module is this device's.
        self.gpu.call(|driver| unsafe { driver.kernel(self.handle, &name) })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        self.gpu.drain();
        // SAFETY: the module is ours, and every launch from it has run.
        self.gpu.dispose(|driver| unsafe { driver.unload_module(self.handle) });
    }
}
