//! The narrow interface to a vendor's driver, and its two implementations.
//!
//! - **A [`Driver`] validates nothing and owns nothing.** It turns one call into one vendor call. Binding the
//!   device to the thread and the memory of a fault are `Card`'s, and ownership is [`Gpu`]'s, once for all vendors.
//! - **Every copy is queued, and its host side is pinned.** There is no way to hand the driver other host memory.
//! - **The simulator is no third driver.** It stands in for the HIP library, so `amd` is the code under test.
//!
//! The folders `amd` and `nvidia` hold the same files: `instance` finds devices, `device` implements [`Driver`],
//! `compiler` implements [`Compiler`], and `conv`, `gemm` and `lt` wrap the vendor's optional libraries.

pub(crate) mod amd;
mod card;
mod gemm;
mod gpu;
mod handles;
mod libraries;
mod lt;
#[cfg(feature = "cuda")]
pub(crate) mod nvidia;
mod rccl;
mod relay;
mod rtc;
mod stopwatch;

use std::ffi::CStr;
use std::ptr::NonNull;

pub(crate) use gemm::{Blas, Epilogue, Gemm, GemmAlgorithm, GemmLibrary, LibraryActivation, Matrix, Terms};
pub(crate) use gpu::{Gpu, Pinned, Queue};
pub(crate) use handles::{Event, Module};
pub(crate) use libraries::{ConvLibrary, DenseConv, Layout, Offer, Opened, Operands, Solution};
use libraries::{Found, Library};
pub use rccl::Reduction;
pub(crate) use rccl::{Call, Collectives, Communicator, UniqueId, Verb, summed_as};
pub(crate) use rtc::Unit;

use crate::{Chip, Error, Result};

/// Where a region lives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The GPU's own memory.
    Device,
    /// Pages that migrate to the GPU as it touches them, on a chip with xnack. AMD GPUs only.
    Managed,
    /// Pinned host memory that the GPU reaches over the bus. It counts as spilled.
    Host,
}

/// A vendor's handle to a stream, an event, a module, a kernel or a context.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Handle(usize);

impl Handle {
    fn new<T>(pointer: *mut T) -> Self {
        Self(pointer.expose_provenance())
    }

    fn get<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A failed vendor call.
#[derive(Debug, Clone)]
pub(crate) struct Failure {
    pub call: &'static str,
    /// HIP took its numbers from CUDA, so the methods below serve both.
    pub code: i32,
    pub message: String,
}

impl Failure {
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const NOT_FOUND: i32 = 500;

    /// A call that claims success but gives no memory.
    fn null(call: &'static str) -> Self {
        Self { call, code: Self::OUT_OF_MEMORY, message: "it returned a null pointer".into() }
    }

    pub fn on(self, device: &str) -> Error {
        Error::Driver { device: device.to_owned(), call: self.call, code: self.code, message: self.message }
    }

    /// Whether queued work went wrong: an ECC error, a bad address, a timeout, an assertion or another trap.
    fn is_fault(&self) -> bool {
        // HIP also gives 719 when it refuses a launch for its size. A real fault shows again at the next wait.
        matches!(self.code, 214 | 700 | 702 | 710 | 714..=719)
            && (self.call, self.code) != ("hipModuleLaunchKernel", 719)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} says: {}, code {}", self.call, self.message, self.code)
    }
}

pub(crate) type Status<T = ()> = std::result::Result<T, Failure>;

/// Names a device to another, for a copy between them.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Peer {
    /// Equal for devices that one loaded driver serves.
    system: String,
    index: i32,
}

impl Peer {
    pub fn shares_driver_with(&self, other: &Self) -> bool {
        self.system == other.system
    }
}

/// One kernel launch. `args` are the bytes of the kernel's one parameter.
pub(crate) struct Launch<'a> {
    pub kernel: Handle,
    pub grid: [u32; 3],
    pub threads: u32,
    pub args: &'a [u8],
}

/// One device of one vendor.
///
/// # Safety
/// Every unsafe method needs the device to be bound to the calling thread, handles that this driver made and that
/// are still alive, and ranges that lie in one allocation and stay allocated until the queued work has run.
pub(crate) trait Driver: Send + Sync {
    /// Makes the device the thread's current one. It returns what to restore, if that was another.
    fn bind(&self) -> Status<Option<Handle>>;
    unsafe fn restore(&self, previous: Handle) -> Status;
    fn peer(&self) -> Peer;
    fn compiler(&self) -> Result<Box<dyn Compiler>>;

    unsafe fn free_memory(&self) -> Status<usize>;
    unsafe fn allocate(&self, kind: MemoryKind, bytes: usize) -> Status<u64>;
    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Status;
    unsafe fn allocate_pinned(&self, bytes: usize) -> Status<NonNull<u8>>;
    unsafe fn free_pinned(&self, pinned: NonNull<u8>) -> Status;

    unsafe fn copy_to_device(&self, to: u64, pinned: *const u8, bytes: usize, stream: Handle) -> Status;
    unsafe fn copy_to_host(&self, pinned: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status;
    /// Queues nothing and returns false if the device has no direct path to `peer`.
    unsafe fn copy_from_peer(&self, to: u64, peer: &Peer, from: u64, bytes: usize, stream: Handle) -> Status<bool>;

    unsafe fn create_stream(&self) -> Status<Handle>;
    unsafe fn destroy_stream(&self, stream: Handle) -> Status;
    unsafe fn wait_for_stream(&self, stream: Handle) -> Status;

    unsafe fn create_event(&self) -> Status<Handle>;
    unsafe fn create_timing_event(&self) -> Status<Handle>;
    /// Both are timing events that have passed.
    unsafe fn milliseconds_between(&self, start: Handle, stop: Handle) -> Status<f32>;
    unsafe fn destroy_event(&self, event: Handle) -> Status;
    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Status;
    unsafe fn wait_for_event(&self, event: Handle) -> Status;
    unsafe fn has_passed(&self, event: Handle) -> Status<bool>;
    /// Holds back what is queued on `stream` from now on, until the event's present record has passed.
    unsafe fn queue_wait(&self, stream: Handle, event: Handle) -> Status;

    /// `code` must come from this driver's compiler, and outlive the module.
    unsafe fn load_module(&self, code: &[u8]) -> Status<Handle>;
    unsafe fn unload_module(&self, module: Handle) -> Status;
    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Status<Handle>;
    unsafe fn launch(&self, launch: &Launch<'_>, stream: Handle) -> Status;

    /// Loads a library, and gives it the stream for all of its work.
    unsafe fn conv_library(&self, arch: &str, stream: Handle) -> Status<Found<dyn ConvLibrary>>;
    unsafe fn gemm_library(&self, library: Blas, arch: &str, stream: Handle) -> Status<Found<dyn GemmLibrary>>;
    /// RCCL or NCCL, or why there is none.
    fn collectives(&self) -> Result<Collectives, String>;
}

/// A vendor's run-time compiler. It needs no device.
pub(crate) trait Compiler: Send + Sync {
    /// Changes whenever the same input could compile to other code.
    fn identity(&self) -> &str;
    /// The options for a chip, defines aside.
    fn options(&self, chip: &Chip) -> Vec<String>;
    /// The option that keeps each product apart from the sum that reads it.
    fn no_contraction(&self) -> &'static str;
    fn compile(&self, unit: &Unit<'_>) -> Result<Vec<u8>>;
}

/// Why a vendor offers no device.
#[derive(Debug, Clone)]
pub(crate) enum Absence {
    /// Its library cannot be loaded. The text has the cause and the remedy.
    Library(String),
    /// The library works and finds no device, or cannot start. The text is what it said.
    Devices(String),
}
