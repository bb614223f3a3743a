//! What can go wrong, each with its cause and remedy.

use std::io;
use std::path::{Path, PathBuf};

use roctane::{ALIGNMENT, ByteSize, DType, MemoryLimit};

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// A failure. Its message is one line, and already includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The runtime failed: no device, too little memory, a weight file that is no safetensors file.
    #[error(transparent)]
    Runtime(#[from] roctane::Error),

    /// The system refused to read or write a file.
    #[error("cannot {action} {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// `read` or `write`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },

    /// A file does not hold what it should, or holds something that is not supported.
    #[error("{}: {}", path.display(), problem.replace(char::is_control, "?"))]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong, and what to do.
        problem: String,
    },

    /// A latent belongs to another model family than the VAE.
    #[error(
        "the latent has {latent} channels{}, but {} takes {model}{}; use the VAE of the latent's model family \
         (its shape is read as batch, channels, height, width)",
        family(*latent), path.display(), family(*model)
    )]
    #[non_exhaustive]
    Channels {
        /// The latent's channels.
        latent: usize,
        /// The channels that the decoder takes.
        model: usize,
        /// The model.
        path: PathBuf,
    },

    /// A latent is in the sampler's range, and the model's files do not say how to undo that.
    #[error(
        "the latent is in the sampler's range, but {} has no config.json that gives its scale{}; \
         name it with --scaling or Model::with_scaling",
        path.display(), lookalikes(*channels)
    )]
    #[non_exhaustive]
    UnknownScaling {
        /// The model.
        path: PathBuf,
        /// The channels that the decoder takes.
        channels: usize,
    },

    /// Values or options from the caller cannot be used.
    #[error("{0}")]
    Input(String),

    /// A name is no local path, and could not be fetched from the Hugging Face Hub either.
    #[error("there is no file or folder {name}, and as a Hugging Face repository {problem}")]
    #[non_exhaustive]
    Hub {
        /// The name as it was given.
        name: String,
        /// Why the repository could not be used.
        problem: String,
    },

    /// The result is not finite, although the input is.
    #[error("{}", overflow(*dtype, retry.as_deref()))]
    #[non_exhaustive]
    Overflow {
        /// The type that was computed in.
        dtype: DType,
        /// The lack of memory that stopped a retry in f32, if one did.
        retry: Option<Box<Error>>,
    },

    /// Not even the smallest tiles fit in the memory that there is.
    #[error("{}", no_room(*least, *available, *limit))]
    #[non_exhaustive]
    NoRoom {
        /// The least budget that would do, in bytes.
        least: usize,
        /// The budget, or what the device could give.
        available: usize,
        /// Where `available` comes from.
        limit: MemoryLimit,
    },

    /// The device cannot hold the weights, whatever the image's size.
    #[error("{}", no_room_for_weights(*bytes, *dtype, *can_stream))]
    #[non_exhaustive]
    NoRoomForWeights {
        /// The size of the weights.
        bytes: usize,
        /// The type that they were loaded as.
        dtype: DType,
        /// Whether the `offload` allocator would stream them.
        can_stream: bool,
    },

    /// The caller's progress callback asked to stop.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    /// Whether more free memory on the device would have helped.
    pub(crate) fn is_lack_of_room(&self) -> bool {
        match self {
            Self::Runtime(error) => error.is_out_of_memory(),
            Self::Overflow { retry, .. } => retry.is_some(),
            other => matches!(other, Self::NoRoom { .. } | Self::NoRoomForWeights { .. }),
        }
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.to_owned(), problem: problem.into() }
    }

    pub(crate) fn reading(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: "read", path: path.to_owned(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action: "write", path: path.to_owned(), cause }
    }
}

fn overflow(dtype: DType, retry: Option<&Error>) -> String {
    match (dtype, retry) {
        (_, Some(retry)) => format!("the VAE overflowed {dtype}, and could not try again in f32: {retry}"),
        (DType::F16, _) => "the VAE overflowed f16, whose largest value is 65504; use --dtype auto, bf16 or f32".into(),
        _ => format!(
            "the result is not finite, even in {dtype}; the model's weights are damaged, or the input is far out of range"
        ),
    }
}

fn no_room_for_weights(bytes: usize, dtype: DType, can_stream: bool) -> String {
    let (more, offload) = match can_stream {
        true => ("", ", or stream them with --allocator offload"),
        false => (", and twice that is needed while they load", ""),
    };
    format!(
        "out of device memory: the weights take {} in {dtype}{more}; close other GPU programs or raise any memory limit{offload}{} (out of memory)",
        ByteSize(bytes),
        if dtype == DType::F32 { ", or use --dtype bf16" } else { "" }
    )
}

fn no_room(least: usize, available: usize, limit: MemoryLimit) -> String {
    // No one means so few bytes: `16` stood for 16 GB, and `8192` for as many MB.
    let hint =
        if limit == MemoryLimit::Budget && available < 1 << 16 { " (a size with no unit is in bytes)" } else { "" };
    // What is available has been rounded down.
    let available = if available == 0 { format!("under {}", ByteSize(ALIGNMENT)) } else { ByteSize(available).exact() };
    let least = ByteSize(least).exact();
    let (source, remedy) = match limit {
        MemoryLimit::Budget => ("the memory budget is", "raise the budget to that"),
        MemoryLimit::Process => ("the memory limit leaves", "raise the limit"),
        _ => ("the device has only", "close other GPU programs"),
    };
    format!(
        "even the smallest tiles need {least}, but {source} {available}{hint}; {remedy}, or use a smaller image \
         (out of memory)"
    )
}

fn family(channels: usize) -> &'static str {
    match channels {
        4 => " (SD 1.5, SD 2 or SDXL)",
        16 => " (SD3 or FLUX.1)",
        32 => " (FLUX.2)",
        128 => " (FLUX.2, packed in 2x2 patches)",
        _ => "",
    }
}

fn lookalikes(channels: usize) -> &'static str {
    match channels {
        4 => " (sd15 and sdxl differ in nothing else)",
        16 => " (sd3 and flux1 differ in nothing else)",
        _ => "",
    }
}

/// Joins the first few of `items` for a message, and counts the rest.
pub(crate) fn list(items: &[impl AsRef<str>], separator: &str) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> = items.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(separator),
        more => format!("{}{separator}and {more} more", shown.join(separator)),
    }
}
