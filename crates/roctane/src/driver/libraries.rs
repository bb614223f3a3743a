//! The vendors' optional libraries: one that convolves, and two that multiply matrices.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::{Arc, Mutex};

use super::{Blas, Driver, Failure, Gemm, GemmAlgorithm, GemmLibrary, Gpu, Handle, Queue, Status, Terms};
use crate::sync::lock;
use crate::{DType, Result};

/// The order in memory of a dense NCHW tensor, or of a filter's `[outputs, inputs, height, width]`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    ChannelsLast,
    Planar,
}

/// A convolution as a library takes it: dense tensors of under 2 GiB each, and the same padding on opposite sides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DenseConv {
    pub dtype: DType,
    pub layout: Layout,
    pub input: [c_int; 4],
    pub weights: [c_int; 4],
    pub output: [c_int; 4],
    pub padding: [c_int; 2],
    pub stride: [c_int; 2],
    pub dilation: [c_int; 2],
    pub groups: c_int,
}

/// One of a library's ways to run a convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Solution {
    pub id: u64,
    pub workspace: usize,
}

/// The solutions that may run, best first, or why there are none.
pub(crate) type Offer = std::result::Result<Vec<Solution>, String>;

/// The memory of one call. The tensors are aligned to 16 bytes, and the workspace to 256.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Operands {
    pub input: u64,
    pub weights: u64,
    pub output: u64,
    pub workspace: u64,
    pub workspace_bytes: usize,
}

impl Operands {
    /// The input, the weights, the output and the workspace.
    pub(super) fn pointers(&self) -> [*mut c_void; 4] {
        [self.input, self.weights, self.output, self.workspace]
            .map(|address| with_exposed_provenance_mut(address as usize))
    }
}

/// A library's handle, which queues its work on one stream.
///
/// # Safety
/// The unsafe methods of this trait and of those that extend it have [`Driver`]'s contract.
pub(crate) trait Library: Send {
    /// Its name and version.
    fn identity(&self) -> String;
    unsafe fn destroy(&self) -> Status;
}

/// MIOpen or cuDNN.
pub(crate) trait ConvLibrary: Library {
    /// It times nothing.
    unsafe fn solutions(&self, conv: &DenseConv) -> Status<Offer>;
    /// Builds a solution's kernels, in a library that does not ship them built.
    unsafe fn compile(&self, _conv: &DenseConv, _solution: u64) -> Status {
        Ok(())
    }
    unsafe fn convolve(&self, conv: &DenseConv, solution: u64, operands: &Operands) -> Status;
}

/// A library, or why this machine has none that can serve.
pub(crate) type Found<L> = std::result::Result<Box<L>, String>;

/// A library's handle on one device. Neither vendor's may be used by two threads at once.
pub(crate) struct Opened<L: Library + ?Sized> {
    gpu: Arc<Gpu>,
    identity: String,
    library: Mutex<Box<L>>,
}

impl<L: Library + ?Sized> Opened<L> {
    fn new(
        gpu: &Arc<Gpu>,
        open: impl FnOnce(&dyn Driver, Handle) -> Status<Found<L>>,
    ) -> Result<std::result::Result<Self, String>> {
        let found = gpu.call_on(Queue::Compute, open)?;
        Ok(found.map(|library| Self { gpu: Arc::clone(gpu), identity: library.identity(), library: library.into() }))
    }

    pub fn identity(&self) -> &str {
        &self.identity
    }

    /// A call that queues work, which a profile shows under the library's name.
    fn queue(&self, what: &str, call: impl FnOnce(&L) -> Status) -> Result<()> {
        let work = || self.gpu.call_on(Queue::Compute, |_, _| call(&lock(&self.library)));
        self.gpu.timed(|| format!("{what} ({})", self.identity), work)
    }
}

impl Opened<dyn ConvLibrary> {
    pub fn conv_library(gpu: &Arc<Gpu>, arch: &str) -> Result<std::result::Result<Self, String>> {
        // SAFETY: the device is bound, and the stream is its own.
        Self::new(gpu, |driver, stream| unsafe { driver.conv_library(arch, stream) })
    }

    pub fn solutions(&self, conv: &DenseConv) -> Result<Offer> {
        // SAFETY: `call` binds the device.
        self.gpu.call(|_| unsafe { lock(&self.library).solutions(conv) })
    }

    pub fn compile(&self, conv: &DenseConv, solution: u64) -> Result<()> {
        // SAFETY: `call` binds the device, and the library checks the solution.
        self.gpu.call(|_| unsafe { lock(&self.library).compile(conv, solution) })
    }

    /// # Safety
    /// The solution was offered for `conv`, and the operands are live buffers of this device that are large enough.
    pub unsafe fn convolve(&self, conv: &DenseConv, solution: u64, operands: &Operands) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue("convolution", |library| unsafe { library.convolve(conv, solution, operands) })
    }
}

impl Opened<dyn GemmLibrary> {
    pub fn gemm_library(gpu: &Arc<Gpu>, library: Blas, arch: &str) -> Result<std::result::Result<Self, String>> {
        // SAFETY: the device is bound, and the stream is its own.
        Self::new(gpu, |driver, stream| unsafe { driver.gemm_library(library, arch, stream) })
    }

    pub fn algorithm(&self, gemm: &Gemm) -> Result<Option<GemmAlgorithm>> {
        // SAFETY: `call` binds the device.
        self.gpu.call(|_| unsafe { lock(&self.library).algorithm(gemm) })
    }

    /// # Safety
    /// The algorithm was offered for `gemm`, and the operands and terms are live buffers of this device that are large
    /// enough.
    pub unsafe fn multiply(
        &self,
        gemm: &Gemm,
        algorithm: &GemmAlgorithm,
        operands: &Operands,
        terms: Terms,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.queue("product", |library| unsafe { library.multiply(gemm, algorithm, operands, terms) })
    }
}

impl<L: Library + ?Sized> Drop for Opened<L> {
    fn drop(&mut self) {
        self.gpu.drain();
        // SAFETY: all that it queued has run, and it is not used again.
        self.gpu.dispose(|_| unsafe { lock(&self.library).destroy() });
    }
}

/// A library's object that is destroyed when it is dropped.
pub(super) struct Owned<'a, T> {
    pub raw: *mut T,
    destroy: Box<dyn Fn(*mut T) -> c_int + 'a>,
}

impl<'a, T> Owned<'a, T> {
    pub fn new(create: impl FnOnce(*mut *mut T) -> Status, destroy: impl Fn(*mut T) -> c_int + 'a) -> Status<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self { raw, destroy: Box::new(destroy) })
    }
}

impl<T> Drop for Owned<'_, T> {
    fn drop(&mut self) {
        (self.destroy)(self.raw);
    }
}

/// Zero is success in every library, and in the CUDA driver.
///
/// # Safety
/// `describe` returns null or a static C string.
pub(super) unsafe fn check(call: &'static str, code: c_int, describe: impl FnOnce(c_int) -> *const c_char) -> Status {
    if code == 0 {
        return Ok(());
    }
    let text = describe(code);
    // SAFETY: the caller's promise.
    let text = if text.is_null() { c"unknown error" } else { unsafe { CStr::from_ptr(text) } };
    Err(Failure { call, code, message: text.to_string_lossy().into_owned() })
}

/// Calls a library, and turns its code into a [`Status`] that names the call. It must stand in an `unsafe` block.
macro_rules! checked {
    ($table:expr, $describe:ident, $call:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::libraries::check(stringify!($call), $table.$call($($argument),*), |code| $table.$describe(code))
    };
}
pub(super) use checked;

/// Why a library could not be loaded. The loader's own advice is about HIP, without which nothing runs at all.
pub(super) fn absence(name: &str, error: &roctane_hip_sys::LoadError) -> String {
    use roctane_hip_sys::LoadError::{MissingSymbol, NotFound, Unloadable};
    match error {
        NotFound { searched, .. } => format!("{name} was not found (looked in: {})", searched.join(", ")),
        Unloadable { path, reason, .. } => format!("{} could not be loaded: {reason}", path.display()),
        MissingSymbol { library, symbol, .. } => format!("{library} has no `{symbol}`"),
        other => other.to_string(),
    }
}
