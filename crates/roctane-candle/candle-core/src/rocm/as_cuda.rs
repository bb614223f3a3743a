//! Candle's calls for CUDA, answered for the `rocm` device when `ROCTANE_AS_CUDA` or the `as-cuda` feature asks for it.

use std::sync::LazyLock;

use super::RocmDevice;
use crate::{Device, Result};

const VARIABLE: &str = "ROCTANE_AS_CUDA";

pub(crate) const NO_HANDLES: &str = "expected a cuda device, got rocm, which has no CUDA streams, libraries or kernels \
                                     even where `is_cuda` is true; take the path that the program has for other devices";

/// It is read once, since models ask `is_cuda` in every layer. The error is a value that means nothing.
static ASKED: LazyLock<std::result::Result<bool, String>> = LazyLock::new(|| {
    let value = std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
    match &*value.trim().to_ascii_lowercase() {
        _ if cfg!(feature = "as-cuda") => Ok(true),
        "1" | "on" | "true" => Ok(true),
        "" | "0" | "off" | "false" => Ok(false),
        _ => Err(value),
    }
});

pub(crate) fn is_on() -> bool {
    *ASKED == Ok(true)
}

/// `None` leaves the answer to Candle. Only a missing GPU is a no: after any other fault the program must go on to
/// `new_cuda` and meet the error, and not take the CPU in silence.
pub(crate) fn is_available() -> Option<bool> {
    match *ASKED {
        Ok(false) => None,
        Ok(true) => Some(!RocmDevice::shared(0).is_err_and(|error| error.is_no_gpu())),
        Err(_) => Some(true),
    }
}

/// `None` leaves it to Candle.
pub(crate) fn open(ordinal: usize) -> Result<Option<Device>> {
    match &*ASKED {
        Ok(asked) => asked.then(|| Device::new_rocm(ordinal)).transpose(),
        Err(value) => crate::bail!("{VARIABLE} is `{value}`; set it to 1 or 0"),
    }
}
