//! Latents on the host, and their files.

mod file;
mod video;

use std::fmt;
use std::path::Path;

use roctane::WeightFile;

use self::file::{Stored, Text};
pub use self::video::VideoLatent;
use crate::formats::{self, Array};
use crate::{Error, Result};

/// Which of two ranges a latent's values are in. Nothing in the values tells, and the wrong one ruins the picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LatentRange {
    /// What a full VAE's encoder gives and its decoder takes. ComfyUI's nodes pass these around.
    Vae,
    /// What a diffusion model works on, and what a diffusers pipeline or a tiny encoder returns. A full VAE undoes
    /// its [`Scaling`](crate::Scaling) first.
    Sampler,
}

/// A batch of latents on the host: finite f32 values in NCHW order.
#[derive(Clone)]
pub struct Latent {
    shape: [usize; 4],
    values: Vec<f32>,
    range: LatentRange,
    /// ComfyUI's latents are in a full VAE's range, which a tiny autoencoder does not take, or else are FLUX.2's packed ones.
    pub(crate) from_comfy: bool,
    /// Its file had three axes, as a batch of FLUX's lists of patches has too.
    pub(crate) lacks_batch: bool,
    text: Text,
}

impl PartialEq for Latent {
    fn eq(&self, other: &Self) -> bool {
        (self.shape, self.range, self.from_comfy) == (other.shape, other.range, other.from_comfy)
            && self.values == other.values
    }
}

impl Latent {
    /// A latent of `shape` (batch, channels, height, width). Fails on NaN, on infinity, or if the shape does not fit.
    pub fn new(values: Vec<f32>, shape: [usize; 4], range: LatentRange) -> Result<Self> {
        formats::check_values("latent", shape, &values).map_err(Error::Input)?;
        Ok(Self { shape, values, range, from_comfy: false, lacks_batch: false, text: Text::new() })
    }

    /// Reads a safetensors or `torch.save` file of one tensor, a ComfyUI `.latent` or a NumPy `.npy`. It may lack the
    /// batch axis, or have an axis of one frame after the channels.
    ///
    /// A ComfyUI file states its own range and comes out in [`LatentRange::Vae`], so asking for
    /// [`LatentRange::Sampler`] is an error: the scale would be undone twice.
    pub fn read(path: impl AsRef<Path>, range: LatentRange) -> Result<Self> {
        let path = path.as_ref();
        Self::from_stored(file::read(path, range)?, range).map_err(|problem| Error::file(path, problem))
    }

    /// As [`read`](Self::read), for a safetensors or ComfyUI file that is already open or in memory.
    pub fn from_safetensors(file: &WeightFile, range: LatentRange) -> Result<Self> {
        let stored = file::read_safetensors(file, range)?;
        Self::from_stored(stored, range).map_err(|problem| Error::file(file.path(), problem))
    }

    fn from_stored(stored: Stored, range: LatentRange) -> std::result::Result<Self, String> {
        let Stored { array: Array { shape, values }, from_comfy, text } = stored;
        let lacks_batch = shape.len() == 3;
        if let [_, _, 1, _, _] = shape[..] {
            tracing::warn!(
                "the latent has an axis of one frame, which is dropped; if it is Wan's or Qwen-Image's, it means \
                 nothing to an image VAE, and the picture will be wrong"
            );
        }
        let shape = formats::nchw("latent", &shape)?;
        formats::check_values("latent", shape, &values)?;
        Ok(Self { shape, values, range, from_comfy, lacks_batch, text })
    }

    /// Writes a `.safetensors` file with the tensor `latent`, a ComfyUI `.latent` or a `.npy`, by the extension.
    /// The file appears whole or not at all.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        file::write(path.as_ref(), &self.shape, &self.values, self.range == LatentRange::Vae)
    }

    /// Fails if [`write`](Self::write) could not write to `path`. It changes nothing, so call it before long work.
    pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
        file::check_writable(path.as_ref())
    }

    /// Batch, channels, height and width.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The values, in NCHW order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The range that the values are in.
    pub fn range(&self) -> LatentRange {
        self.range
    }

    /// The `prompt` and the `workflow` that ComfyUI saved with it, as keys and texts.
    pub fn text(&self) -> &[(String, String)] {
        &self.text
    }
}

impl fmt::Debug for Latent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Latent").field("shape", &self.shape).field("range", &self.range).finish_non_exhaustive()
    }
}
