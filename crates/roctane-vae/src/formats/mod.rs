//! File formats, apart from what their contents mean.

pub(crate) mod floats;
pub(crate) mod host;
pub(crate) mod json;
pub(crate) mod npy;
pub(crate) mod output;
#[cfg_attr(not(feature = "pictures"), path = "picture/absent.rs")]
pub(crate) mod picture;
pub(crate) mod tensors;
pub(crate) mod y4m;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use roctane::WeightFile;

use crate::{Error, Result};

/// The most values in a latent or an image: 4 GiB as f32, and more than a picture of 16384 px a side.
pub(crate) const MAX_VALUES: usize = 1 << 30;

/// The most pixels in a picture or a frame that is read: 16384 a side.
pub(crate) const MAX_PIXELS: u64 = 1 << 28;

/// The most frames in a batch of clips: over an hour at 24 a second, and each has a number of five digits.
pub(crate) const MAX_FRAMES: usize = 100_000;

/// Values in row-major order, with their shape.
#[derive(Debug, PartialEq)]
pub(crate) struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// The number of values in `shape`, or why that is too many.
pub(crate) fn value_count(shape: &[usize]) -> std::result::Result<usize, String> {
    shape
        .iter()
        .try_fold(1_usize, |count, &length| count.checked_mul(length).filter(|&count| count <= MAX_VALUES))
        .ok_or_else(|| format!("the shape {shape:?} is past the limit of {MAX_VALUES} values"))
}

/// Checks that `values` fill `shape` and are all finite. `what` names them in the message.
pub(crate) fn check_values<const N: usize>(
    what: &str,
    shape: [usize; N],
    values: &[f32],
) -> std::result::Result<(), String> {
    let count = value_count(&shape)?;
    if count == 0 {
        return Err(format!("the {what} is empty: its shape is {shape:?}"));
    }
    if count != values.len() {
        return Err(format!("the {what} has {} values, but its shape {shape:?} needs {count}", values.len()));
    }
    let Some(at) = values.iter().position(|value| !value.is_finite()) else { return Ok(()) };
    let place: [_; N] = std::array::from_fn(|axis| at / shape[axis + 1..].iter().product::<usize>() % shape[axis]);
    let bad = values.iter().filter(|value| !value.is_finite()).count();
    Err(format!(
        "the {what} holds {} at {place:?} ({bad} of {count} values are not finite); \
         whatever made it failed, often by overflowing f16",
        values[at]
    ))
}

/// Gives `shape` a batch axis if it lacks one.
pub(crate) fn nchw(what: &str, shape: &[usize]) -> std::result::Result<[usize; 4], String> {
    match *shape {
        [channels, height, width] => Ok([1, channels, height, width]),
        [batch, channels, height, width] | [batch, channels, 1, height, width] => Ok([batch, channels, height, width]),
        [_, _, frames, _, _] => {
            Err(format!("the {what} has the shape {shape:?} of a video of {frames} frames, which needs a video VAE"))
        }
        _ => Err(format!("the {what} has the shape {shape:?}, but needs (batch,) channels, height and width")),
    }
}

/// Gives `shape` the axes of a batch of clips. With three or four, it is of stills.
pub(crate) fn ncthw(what: &str, shape: &[usize]) -> std::result::Result<[usize; 5], String> {
    match *shape {
        [channels, height, width] => Ok([1, channels, 1, height, width]),
        [batch, channels, height, width] => Ok([batch, channels, 1, height, width]),
        [batch, channels, frames, height, width] => Ok([batch, channels, frames, height, width]),
        _ => Err(format!("the {what} has the shape {shape:?}, but needs batch, channels, frames, height and width")),
    }
}

/// The channels that pixels are read into: RGB, unless they can be the `wanted` one or four without loss. If none are
/// wanted, alpha is kept.
pub(crate) fn channels_to_read(wanted: Option<usize>, has_colour: bool, has_alpha: bool) -> usize {
    match wanted {
        Some(1) if !has_colour => 1,
        Some(4) => 4,
        None if has_alpha => 4,
        _ => 3,
    }
}

/// The shape of the largest array in a file, from its header. `None` if that cannot be read or is past the limit.
pub(crate) fn stated_shape(path: &Path) -> Option<Vec<usize>> {
    let shape = if read_start(path, 64).ok()?.starts_with(npy::MAGIC) {
        let (file, length) = open(path).ok()?;
        npy::shape(file, length).ok()?
    } else {
        let file = WeightFile::open(path).ok()?;
        file.names().filter_map(|name| file.info(name)).max_by_key(|info| info.byte_len())?.shape().to_vec()
    };
    value_count(&shape).is_ok_and(|count| count > 0).then_some(shape)
}

/// The extension of `path` in lower case, or nothing.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).unwrap_or_default()
}

/// Opens a regular file, and gives its length. Opening a pipe could wait for ever.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(Error::reading(path))?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() { "a folder" } else { "a pipe or device" };
        return Err(Error::file(path, format!("this is {kind}, where a file is needed")));
    }
    Ok((File::open(path).map_err(Error::reading(path))?, metadata.len()))
}

/// Up to `limit` bytes from the start of a file.
pub(crate) fn read_start(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.0.take(limit).read_to_end(&mut bytes).map_err(Error::reading(path))?;
    Ok(bytes)
}

/// Says what a file is, if it is one of the things that a failed download leaves behind.
pub(crate) fn failed_download(start: &[u8]) -> Option<&'static str> {
    let text = start.trim_ascii_start();
    if text.is_empty() {
        Some("the file is empty; download or save it again")
    } else if text.starts_with(b"version https://git-lfs") {
        Some("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    } else if text.starts_with(b"<") {
        Some("this is an HTML page, not the file itself; download it again from the direct link")
    } else {
        None
    }
}
