//! Roctane's VAEs and upscalers as Candle modules: fused throughout, and in exact tiles when memory is short. And
//! collectives among several GPUs.
//!
//! The `rocm` device itself needs no crate but the patched `candle-core` and `candle-nn`.

mod group;
mod upscaler;
mod vae;

pub use candle_core::rocm::roctane::{GroupId, Reduction};
use candle_core::{Error, RocmError};
pub use roctane_vae::{
    ClipWriter, Image, LatentRange, Model, Options, Padding, Precision, Progress, Report, Scaling, UpscalerModel,
    WriteOptions,
};

pub use self::group::{Pending, Rank};
pub use self::upscaler::Upscaler;
pub use self::vae::{Decoder, Encoder};

/// Whether a progress callback asked for this failure.
pub fn is_cancelled(error: &Error) -> bool {
    match error {
        Error::Rocm(RocmError::Other(cause)) => matches!(cause.downcast_ref(), Some(roctane_vae::Error::Cancelled)),
        Error::WithBacktrace { inner, .. } | Error::WithPath { inner, .. } | Error::Context { inner, .. } => {
            is_cancelled(inner)
        }
        _ => false,
    }
}

fn translate(error: roctane_vae::Error) -> Error {
    match error {
        roctane_vae::Error::Runtime(error) => error.into(),
        other => Error::Rocm(RocmError::Other(other.into())),
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/candle.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/weights.md")]
struct SmallWeights;
