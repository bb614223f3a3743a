//! The runtime's one error type.

use std::path::PathBuf;

use crate::{ByteSize, ConvAlgorithm, DType, MemoryLimit};

/// The result of a call to the runtime.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message is complete in itself: it gives the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option or a `ROCTANE_*` variable has a value that cannot be used.
    #[error("`{value}` is not a valid {what}; {expected}")]
    #[non_exhaustive]
    InvalidOption {
        /// The kind of value, and the variable that it came from, if any.
        what: String,
        /// The value as it was given.
        value: String,
        /// What would be valid.
        expected: String,
    },

    /// No GPU of the kind asked for can be used: there is no vendor library, no device, or the devices are hidden.
    #[error("{cause}; {remedy}")]
    #[non_exhaustive]
    NoGpu {
        /// What was looked for and what was found.
        cause: String,
        /// What to do about it.
        remedy: String,
    },

    /// There are GPUs, but none with the index asked for.
    #[error("there is no device {requested}; choose one of: {}", .found.join(", "))]
    #[non_exhaustive]
    NoSuchDevice {
        /// The selector that was given.
        requested: String,
        /// The devices that exist.
        found: Vec<String>,
    },

    /// The kernel compiler is missing, or cannot compile for the chip.
    #[error("{cause}; {remedy}")]
    #[non_exhaustive]
    NoCompiler {
        /// What was looked for and what was found.
        cause: String,
        /// What to do about it.
        remedy: String,
    },

    /// The kernel compiler refused a program.
    #[error("compiling {program} for {arch} failed: {log}")]
    #[non_exhaustive]
    Compile {
        /// The source's name and its defines.
        program: String,
        /// The architecture compiled for.
        arch: String,
        /// The compiler's own words.
        log: String,
    },

    /// The budget, the memory limit or the driver refused memory. The device stays usable.
    #[error("out of device memory: {} needed{}, but at most {} {}{} (out of memory)", ByteSize(*.needed).exact(), .op.map(|op| format!(" for `{op}`")).unwrap_or_default(), ByteSize(*.available).exact(), .limit.refusal(), offload_hint(*.weights))]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for.
        needed: usize,
        /// The most that could have been had.
        available: usize,
        /// Where `available` comes from.
        limit: MemoryLimit,
        /// The op that needed them, if a framework recorded it and it ran later.
        op: Option<&'static str>,
        /// What weights hold of the device, if the `offload` allocator could have made the room. Otherwise 0.
        weights: usize,
    },

    /// The driver would not pin the little host memory that every transfer goes through.
    #[error("the driver would not pin {} of host memory; free some memory or raise `ulimit -l` (out of memory)", ByteSize(*.needed))]
    #[non_exhaustive]
    OutOfPinnedMemory {
        /// The least that transfers need.
        needed: usize,
    },

    /// The allocation strategy does not suit the device, or a custom allocator broke its contract.
    #[error("the `{allocator}` allocator {problem}")]
    #[non_exhaustive]
    Allocator {
        /// The strategy's name.
        allocator: String,
        /// The cause and the remedy.
        problem: String,
    },

    /// A kernel or a copy faulted, or the driver refused a launch that later work already counted on. Every later call on
    /// the device gives this error.
    #[error("{device} is lost after a fault ({cause}); restart the program to use it again")]
    #[non_exhaustive]
    DeviceLost {
        /// The device.
        device: String,
        /// The first failure that was seen.
        cause: String,
    },

    /// A driver call failed in a way that leaves the device usable.
    #[error("{call} failed on {device}: {message} (code {code}); if it persists, check the GPU driver's installation")]
    #[non_exhaustive]
    Driver {
        /// The device.
        device: String,
        /// The vendor's name for the call.
        call: &'static str,
        /// The vendor's error code.
        code: i32,
        /// The vendor's description of the code.
        message: String,
    },

    /// A convolution algorithm was asked for, and cannot run.
    #[error(
        "the `{algorithm}` convolution algorithm cannot run {convolution}: {cause}; use `auto` or `builtin` instead"
    )]
    #[non_exhaustive]
    ConvUnavailable {
        /// The algorithm.
        algorithm: ConvAlgorithm,
        /// The convolution's type and shape, or `here` if the algorithm can run none.
        convolution: String,
        /// What is missing.
        cause: String,
    },

    /// The vendor's library was asked for a matrix product, and cannot run it.
    #[error("no vendor's library can run the {product}: {cause}; use `auto` or `builtin` for products instead")]
    #[non_exhaustive]
    MatmulUnavailable {
        /// The product's type and shape.
        product: String,
        /// What is missing.
        cause: String,
    },

    /// An op was given a tensor of another device.
    #[error("an op on {expected} was given a tensor on {found}; move it with `Tensor::to_device` first")]
    #[non_exhaustive]
    DeviceMismatch {
        /// The device that runs the op.
        expected: String,
        /// The device that holds the tensor.
        found: String,
    },

    /// A tensor has another element type than the call needs.
    #[error("expected a tensor of {expected}, but it holds {found}; cast it first")]
    #[non_exhaustive]
    DTypeMismatch {
        /// The type that the call needs.
        expected: DType,
        /// The tensor's type.
        found: DType,
    },

    /// An argument has a shape, a range or a value that the call cannot take.
    #[error("{op}: {problem}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The call.
        op: &'static str,
        /// What is wrong, with the numbers.
        problem: String,
    },

    /// An op that this thread queued, or that the tensor being read depends on, met an index outside its axis. It
    /// touched no memory, and the device stays usable.
    #[error(
        "an earlier op was given the index {index} for an axis of {extent} entries, and passed it over; check the indices"
    )]
    #[non_exhaustive]
    IndexOutOfRange {
        /// One of the indices that were out of range.
        index: i128,
        /// The extent of the axis.
        extent: usize,
    },

    /// A group of GPUs could not be made, or a collective failed. The devices stay usable.
    #[error("a group of GPUs failed: {cause}")]
    #[non_exhaustive]
    Group {
        /// What went wrong, and what to do about it.
        cause: String,
    },

    /// A file could not be read.
    #[error("cannot read {}: {error}", .path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The system's error.
        error: std::io::Error,
    },

    /// A file of weights, of rules or of tuning cannot be used.
    #[error("{} {}", .path.display(), .problem.replace(char::is_control, "?"))]
    #[non_exhaustive]
    InvalidFile {
        /// The file.
        path: PathBuf,
        /// The rest of a sentence that starts with the file's name.
        problem: String,
    },

    /// A file has no tensor of the name asked for.
    #[error("{} has no tensor named `{name}`", .path.display())]
    #[non_exhaustive]
    MissingTensor {
        /// The file.
        path: PathBuf,
        /// The name asked for.
        name: String,
    },
}

fn offload_hint(weights: usize) -> String {
    match weights {
        0 => String::new(),
        _ => {
            format!("; weights hold {}, and ROCTANE_ALLOCATOR=offload streams those that do not fit", ByteSize(weights))
        }
    }
}

impl Error {
    /// Whether no GPU could be found, as opposed to one that was found and failed.
    pub fn is_no_gpu(&self) -> bool {
        matches!(self, Self::NoGpu { .. })
    }

    /// Whether a smaller request might succeed.
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. })
    }

    /// Whether memory ran out in a way that fewer weights on the card would mend.
    pub(crate) fn is_card_full(&self) -> bool {
        matches!(self, Self::OutOfMemory { limit, .. } if *limit != MemoryLimit::Budget)
    }

    /// Names the recorded op that memory was refused for.
    pub(crate) fn in_op(mut self, name: &'static str) -> Self {
        if let Self::OutOfMemory { op, .. } = &mut self {
            *op = Some(name);
        }
        self
    }

    pub(crate) fn invalid(op: &'static str, problem: impl Into<String>) -> Self {
        Self::InvalidArgument { op, problem: problem.into() }
    }

    pub(crate) fn group(cause: impl Into<String>) -> Self {
        Self::Group { cause: cause.into() }
    }

    pub(crate) fn option(what: &str, value: &str, expected: impl Into<String>) -> Self {
        Self::InvalidOption { what: what.into(), value: value.into(), expected: expected.into() }
    }
}
