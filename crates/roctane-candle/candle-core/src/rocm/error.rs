//! The runtime's errors as Candle's.

use crate::Error;

/// What [`Error::Rocm`] holds.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RocmError {
    /// The runtime refused or failed.
    #[error(transparent)]
    Runtime(roctane::Error),
    /// Something above the runtime did, such as a custom op or a VAE.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl From<String> for RocmError {
    fn from(message: String) -> Self {
        Self::Other(message.into())
    }
}

impl From<roctane::Error> for Error {
    fn from(error: roctane::Error) -> Self {
        Self::Rocm(RocmError::Runtime(error)).bt()
    }
}

impl Error {
    /// The runtime's error that caused this one, under any context, path or backtrace.
    pub fn rocm_cause(&self) -> Option<&roctane::Error> {
        match self {
            Self::Rocm(RocmError::Runtime(error)) => Some(error),
            Self::WithBacktrace { inner, .. } | Self::WithPath { inner, .. } | Self::Context { inner, .. } => {
                inner.rocm_cause()
            }
            _ => None,
        }
    }
}
