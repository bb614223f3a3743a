//! Reading a clip.

use std::fmt;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use roctane::{DType, WeightFile};

use super::numbering::{self, Pattern};
use crate::formats::{self, floats, host, picture, tensors, y4m};
use crate::{Error, FrameRate, Image, Result};

/// A batch of clips whose frames are read when they are asked for, in any order.
///
/// Its `channels` are those that the pixels should have, as in [`Image::read_for`]. With `None` they are RGB, or RGBA
/// if they have alpha. A safetensors file keeps its own.
pub struct ClipReader {
    path: PathBuf,
    shape: [usize; 5],
    source: Source,
}

enum Source {
    Pictures(Vec<PathBuf>),
    Tensor { file: WeightFile, name: String, dtype: DType },
    Y4m(y4m::Reader),
}

impl ClipReader {
    /// Opens one of these, and checks all of it but the pixels:
    /// - a Y4M file;
    /// - a `.safetensors` file of one tensor from -1 to 1, of five axes or else of stills;
    /// - a folder of numbered pictures, or a pattern for them such as `frames/out-%05d.png`;
    /// - one picture, which is a clip of one frame.
    pub fn open(path: impl AsRef<Path>, channels: Option<usize>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_dir() || (!path.exists() && Pattern::of(path).is_some()) {
            return Self::of_pictures(path, numbering::find_frames(path)?, channels);
        }
        let start = formats::read_start(path, 64)?;
        let extension = formats::extension(path);
        if start.starts_with(y4m::MAGIC) || extension == "y4m" {
            let (file, length) = formats::open(path)?;
            return Self::of_y4m(path, y4m::Reader::open(file, length), channels);
        }
        if ["mp4", "mkv", "mov", "webm", "avi", "gif"].contains(&extension.as_str()) {
            let problem = "compressed video is not read; pipe it in with `ffmpeg -i FILE -f yuv4mpegpipe -`";
            return Err(Error::file(path, problem));
        }
        if extension != "safetensors" {
            return Self::of_pictures(path, vec![path.to_owned()], channels);
        }
        let file = WeightFile::open(path)?;
        let name = tensors::only_name(&file, "a clip")?.to_owned();
        let (shape, dtype) = tensors::describe(&file, &name)?;
        let shape = super::check_shape(shape).map_err(|problem| Error::file(path, problem))?;
        Ok(Self { path: path.to_owned(), shape, source: Source::Tensor { file, name, dtype } })
    }

    /// Reads a Y4M `stream` to its end, into a file in [the temporary folder](std::env::temp_dir) that goes when this
    /// does. So its length is known before any work. `name` stands for it in messages.
    pub fn from_y4m(name: impl AsRef<Path>, stream: impl Read, channels: Option<usize>) -> Result<Self> {
        Self::of_y4m(name.as_ref(), y4m::Reader::spool(stream), channels)
    }

    fn of_y4m(path: &Path, reader: std::result::Result<y4m::Reader, String>, wanted: Option<usize>) -> Result<Self> {
        let reader = reader.map_err(|problem| Error::file(path, problem))?;
        let header = &reader.header;
        let channels = formats::channels_to_read(wanted, header.has_colour(), header.has_alpha);
        let shape = [1, channels, reader.frames(), header.height, header.width];
        Ok(Self { path: path.to_owned(), shape, source: Source::Y4m(reader) })
    }

    fn of_pictures(path: &Path, frames: Vec<PathBuf>, wanted: Option<usize>) -> Result<Self> {
        let mut first = picture::read(&frames[0], wanted)?.shape;
        for frame in &frames[1..] {
            let ([height, width], has_alpha) = picture::size(frame)?;
            // Optimisers save an opaque frame with no alpha.
            first[0] = first[0].max(formats::channels_to_read(wanted, false, has_alpha));
            if [height, width] != first[1..] {
                let (other, size) = (frames[0].display(), format!("{}x{}", first[2], first[1]));
                return Err(Error::file(frame, format!("this frame is {width}x{height}, but {other} is {size}")));
            }
        }
        let shape = [1, first[0], frames.len(), first[1], first[2]];
        Ok(Self { path: path.to_owned(), shape, source: Source::Pictures(frames) })
    }

    /// Batch, channels, frames, height and width.
    pub fn shape(&self) -> [usize; 5] {
        self.shape
    }

    /// The rate that a Y4M states.
    pub fn frame_rate(&self) -> Option<FrameRate> {
        if let Source::Y4m(reader) = &self.source { reader.header.rate } else { None }
    }

    /// The width of a pixel to its height, as a Y4M states it. It is square in anything else.
    pub fn pixel_aspect(&self) -> (u32, u32) {
        if let Source::Y4m(reader) = &self.source { reader.header.aspect } else { (1, 1) }
    }

    /// The files that it reads, or the name of its stream.
    pub fn paths(&self) -> &[PathBuf] {
        if let Source::Pictures(frames) = &self.source { frames } else { std::slice::from_ref(&self.path) }
    }

    /// Reads `frames` of the batch's clip with the number `clip`. They are the image's batch axis.
    pub fn read(&mut self, clip: usize, frames: Range<usize>) -> Result<Image> {
        let [batch, channels, length, height, width] = self.shape;
        if clip >= batch || frames.is_empty() || frames.end > length {
            let problem = format!("{batch} clips of {length} frames have no frames {frames:?} in clip {clip}");
            return Err(Error::Input(problem));
        }
        let refuse = |problem| Error::file(&self.path, problem);
        let shape = [frames.len(), channels, height, width];
        let mut values = formats::value_count(&shape).and_then(host::reserve).map_err(refuse)?;
        for frame in frames {
            match &mut self.source {
                Source::Y4m(reader) => reader.read(frame, channels, &mut values).map_err(refuse)?,
                Source::Pictures(paths) => {
                    let array = picture::read(&paths[frame], Some(channels))?;
                    if array.shape != shape[1..] {
                        let problem = format!("this frame is {:?}, but the first is {:?}", array.shape, &shape[1..]);
                        return Err(Error::file(&paths[frame], problem));
                    }
                    values.extend(array.values);
                }
                Source::Tensor { file, name, dtype } => {
                    let (start, bytes) = (values.len(), height * width * dtype.size());
                    for plane in (clip * channels..).take(channels).map(|channel| channel * length + frame) {
                        let plane = file.read_some(name, plane * bytes, bytes)?;
                        values.extend(floats::to_f32(*dtype, &plane).map_err(refuse)?);
                    }
                    let what = format!("frame {frame} of clip {clip}");
                    formats::check_values(&what, [channels, height, width], &values[start..]).map_err(refuse)?;
                }
            }
        }
        Ok(Image::from_finite(values, shape))
    }
}

impl fmt::Debug for ClipReader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { path, shape, .. } = self;
        formatter.debug_struct("ClipReader").field("path", path).field("shape", shape).finish_non_exhaustive()
    }
}
