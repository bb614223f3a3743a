//! Images on the host, and their files.

use std::fmt;
use std::path::{Path, PathBuf};

use roctane::WeightFile;

use crate::formats::{self, host, picture, tensors};
use crate::{ClipWriter, Error, Model, Result, WriteOptions};

/// A batch of images on the host: finite f32 values in NCHW order, nominally from -1 to 1 and not clamped.
///
/// Consecutive frames of a clip are such a batch too.
#[derive(Clone, PartialEq)]
pub struct Image {
    shape: [usize; 4],
    values: Vec<f32>,
}

impl Image {
    /// An image of `shape` (batch, channels, height, width). Fails on NaN, on infinity, or if the shape does not fit.
    pub fn new(values: Vec<f32>, shape: [usize; 4]) -> Result<Self> {
        formats::check_values("image", shape, &values).map_err(Error::Input)?;
        Ok(Self { shape, values })
    }

    /// For values that the device has checked already.
    pub(crate) fn from_finite(values: Vec<f32>, shape: [usize; 4]) -> Self {
        Self { shape, values }
    }

    /// Reads a `.safetensors` file of one tensor or, with the `pictures` feature, a PNG, JPEG or WebP picture.
    ///
    /// A picture is turned upright by its EXIF data and becomes RGB. Its alpha channel is dropped.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_channels(path.as_ref(), Some(3))
    }

    /// As [`read`](Self::read), but a picture becomes RGBA for an encoder of four channels, and a grey one stays grey for
    /// an encoder of one.
    pub fn read_for(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        Self::read_channels(path.as_ref(), Some(model.encoder()?.network.in_channels))
    }

    /// As [`read`](Self::read), but a picture that has alpha becomes RGBA.
    pub fn read_with_alpha(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_channels(path.as_ref(), None)
    }

    fn read_channels(path: &Path, channels: Option<usize>) -> Result<Self> {
        let refuse = |problem| Error::file(path, problem);
        let array = match formats::extension(path).as_str() {
            "safetensors" => {
                let file = WeightFile::open(path)?;
                tensors::read(&file, tensors::only_name(&file, "an image")?)?
            }
            _ => picture::read(path, channels)?,
        };
        let shape = formats::nchw("image", &array.shape).map_err(refuse)?;
        formats::check_values("image", shape, &array.values).map_err(refuse)?;
        Ok(Self { shape, values: array.values })
    }

    /// Writes a `.safetensors` file with the tensor `image` or, with the `pictures` feature, an 8-bit `.png`, `.jpg` or
    /// lossless `.webp`. A batch of pictures is numbered: `out-0.png`, `out-1.png` and so on.
    ///
    /// No file appears until all are complete. Returns their paths.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        self.write_with(path, &WriteOptions::new())
    }

    /// As [`write`](Self::write), with a JPEG's quality or a PNG's text.
    pub fn write_with(&self, path: impl AsRef<Path>, options: &WriteOptions) -> Result<Vec<PathBuf>> {
        let mut writer = ClipWriter::create(path, &self.shape, options)?;
        writer.write(self)?;
        writer.finish()
    }

    /// Fails if [`write`](Self::write) could not write an image of `shape` to `path`. It changes nothing, so call it
    /// before long work.
    pub fn check_writable(path: impl AsRef<Path>, shape: [usize; 4]) -> Result<()> {
        formats::value_count(&shape).map_err(Error::Input)?;
        ClipWriter::check_writable(path, &shape).map(drop)
    }

    /// Batch, channels, height and width.
    pub fn shape(&self) -> [usize; 4] {
        self.shape
    }

    /// The values, in NCHW order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The middle `height` by `width` pixels, which must be no more than there are.
    pub(crate) fn centre_crop(&self, height: usize, width: usize) -> Result<Self> {
        let [batch, channels, old_height, old_width] = self.shape;
        let (top, left) = ((old_height - height) / 2, (old_width - width) / 2);
        let planes = self.values.chunks_exact(old_height * old_width);
        let rows = planes.flat_map(|plane| plane.chunks_exact(old_width).skip(top).take(height));
        let values = rows.flat_map(|row| &row[left..left + width]).copied();
        let values = host::collect(batch * channels * height * width, values).map_err(Error::Input)?;
        Ok(Self { shape: [batch, channels, height, width], values })
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Image").field("shape", &self.shape).finish_non_exhaustive()
    }
}
