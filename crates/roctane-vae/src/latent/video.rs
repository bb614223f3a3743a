//! Latents with an axis of frames.

use std::fmt;
use std::path::Path;

use super::LatentRange;
use super::file::{self, Stored, Text};
use crate::{Error, Result, formats};

/// A batch of a video VAE's latents on the host: finite f32 values by batch, channel, frame, row and column.
/// A still's has one frame.
#[derive(Clone)]
pub struct VideoLatent {
    shape: [usize; 5],
    values: Vec<f32>,
    range: LatentRange,
    /// The values are as ComfyUI's nodes pass them, which for some families is the sampler's range.
    pub(crate) from_comfy: bool,
    /// Without it, the latent is of stills, and its file has four axes.
    pub(crate) has_frame_axis: bool,
    text: Text,
}

impl VideoLatent {
    /// A latent of `shape` (batch, channels, frames, height, width). Fails on NaN, on infinity, or if the shape does
    /// not fit.
    pub fn new(values: Vec<f32>, shape: [usize; 5], range: LatentRange) -> Result<Self> {
        formats::check_values("latent", shape, &values).map_err(Error::Input)?;
        Ok(Self { shape, values, range, from_comfy: false, has_frame_axis: true, text: Text::new() })
    }

    /// Reads the files of [`Latent::read`](crate::Latent::read). One of three or four axes holds stills.
    ///
    /// A ComfyUI file is read with [`LatentRange::Vae`]. The decoder knows which range ComfyUI keeps for its family.
    pub fn read(path: impl AsRef<Path>, range: LatentRange) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |problem| Error::file(path, problem);
        let Stored { array, from_comfy, text } = file::read(path, range)?;
        let shape = formats::ncthw("latent", &array.shape).map_err(refuse)?;
        formats::check_values("latent", shape, &array.values).map_err(refuse)?;
        Ok(Self { shape, values: array.values, range, from_comfy, has_frame_axis: array.shape.len() == 5, text })
    }

    /// As [`Latent::write`](crate::Latent::write), with five axes unless it was read with fewer.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        let [batch, channels, _, height, width] = self.shape;
        let shape: &[usize] = if self.has_frame_axis { &self.shape } else { &[batch, channels, height, width] };
        file::write(path.as_ref(), shape, &self.values, self.from_comfy || self.range == LatentRange::Vae)
    }

    /// Batch, channels, frames, height and width.
    pub fn shape(&self) -> [usize; 5] {
        self.shape
    }

    /// The values, in row-major order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The range that it was made or read with.
    pub fn range(&self) -> LatentRange {
        self.range
    }

    /// As [`Latent::text`](crate::Latent::text).
    pub fn text(&self) -> &[(String, String)] {
        &self.text
    }

    #[doc(hidden)]
    pub fn is_from_comfy(&self) -> bool {
        self.from_comfy
    }

    #[doc(hidden)]
    pub fn has_frame_axis(&self) -> bool {
        self.has_frame_axis
    }
}

impl PartialEq for VideoLatent {
    fn eq(&self, other: &Self) -> bool {
        (self.shape, self.range, self.from_comfy) == (other.shape, other.range, other.from_comfy)
            && self.values == other.values
    }
}

impl fmt::Debug for VideoLatent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, range, .. } = self;
        formatter.debug_struct("VideoLatent").field("shape", shape).field("range", range).finish_non_exhaustive()
    }
}
