//! A strict simulator of HIP and hiprtc that runs real kernels on the CPU.
//!
//! - **It implements the C entry points,** so the code under test is the code that drives a real GPU.
//! - **It runs the real kernel source,** built by the host's C++ compiler, with barriers, shuffles and AMD's matrix
//!   builtins in their lane layouts.
//! - **It is as unkind as HIP's contract allows.** Work waits in its queue until something needs it, and then runs in
//!   the least expected legal order. Fresh memory is full of NaNs. What a driver might tolerate by luck is an error.
//! - **AMD's libraries have stand-ins,** which check their arguments, compute plainly, and can be absent or broken.
//! - **A [`Machine`] is a value.** Any number of them live in one process, each with its own [`Counts`] and faults.
//!
//! ```
//! use roctane_hip_sys::hipErrorOutOfMemory;
//! use roctane_sim::Machine;
//!
//! let machine = Machine::new(["gfx1100,memory=16MiB".parse()?]);
//! let mut pointer = std::ptr::null_mut();
//! // SAFETY: `pointer` is writable.
//! assert_eq!(unsafe { machine.hip().hipMalloc(&mut pointer, 32 << 20) }, hipErrorOutOfMemory);
//! assert_eq!(machine.counts().calls_to("hipMalloc"), 1);
//! # Ok::<(), roctane_sim::SpecError>(())
//! ```

mod api;
mod arch;
mod compiler;
mod counts;
mod execute;
mod machine;
mod spec;
mod state;
#[cfg(all(test, target_os = "linux"))]
mod tests;

pub use compiler::compiler_identity;
pub use counts::{Copies, Counts, KernelCounts, Usage};
pub use machine::{Machine, MachineBuilder};
pub use spec::{DeviceSpec, MemoryReport, SpecError};
