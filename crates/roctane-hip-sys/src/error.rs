//! Why a library could not be loaded.

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::NonNull;

use crate::Provider;

/// Why a library could not be loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// No candidate exists.
    #[error(
        "the {library} library was not found; install ROCm 6 or later, or set ROCM_PATH to its folder (looked in: {})",
        searched.join(", ")
    )]
    #[non_exhaustive]
    NotFound {
        /// The library's name.
        library: &'static str,
        /// Every place that was tried, in order.
        searched: Vec<String>,
    },

    /// The file exists, but the system's loader refused it.
    #[error("{} could not be loaded: {reason}; repair that install, or set ROCM_PATH to another", path.display())]
    #[non_exhaustive]
    Unloadable {
        /// The library's file.
        path: PathBuf,
        /// The loader's message.
        reason: String,
    },

    /// The library lacks an entry point.
    #[error("{library} has no `{symbol}`; ROCm 6 or later is needed, so upgrade it or set ROCM_PATH to a newer one")]
    #[non_exhaustive]
    MissingSymbol {
        /// The library's file, or a description of it.
        library: String,
        /// The entry point.
        symbol: &'static str,
    },
}

impl LoadError {
    /// The address of `symbol`, for [`function_table!`](crate::function_table).
    #[doc(hidden)]
    pub fn require(provider: &dyn Provider, symbol: &'static str) -> Result<NonNull<c_void>, Self> {
        provider.symbol(symbol).ok_or_else(|| Self::MissingSymbol {
            library: provider.path().map_or_else(|| "the library".into(), |path| path.display().to_string()),
            symbol,
        })
    }
}
