//! Writing a clip, or a batch of stills.

use std::fmt;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use super::numbering::{self, PICTURES, Pattern};
use crate::formats::output::{self, Filled, Pending};
use crate::formats::{self, floats, picture, tensors, y4m};
use crate::{Error, Image, Result, WriteOptions};

/// Writes a batch of clips as their frames arrive. No file appears before [`finish`](Self::finish), and dropping the
/// writer leaves none.
///
/// Its `shape` is batch, channels, frames, height and width, or the four axes of a batch of stills.
pub struct ClipWriter {
    shape: [usize; 5],
    options: WriteOptions,
    target: Target,
    paths: Vec<PathBuf>,
    /// The name of the picture that would follow the last frame.
    next_frame: Option<PathBuf>,
    filled: Vec<Filled>,
    /// The frames so far, over the whole batch. `None` once a write has failed.
    written: Option<usize>,
}

enum Target {
    Pictures(picture::Format),
    /// A frame's planes lie a channel apart in it. The header is written with the first frame.
    Tensor {
        header: Vec<u8>,
        file: Option<Pending>,
    },
    Y4m {
        header: String,
        file: Option<Pending>,
    },
    Stream {
        header: String,
        stream: Box<dyn Write + Send>,
    },
}

impl ClipWriter {
    /// Writes by the extension of `path`:
    /// - `.safetensors`: the unclamped f32 tensor `image`;
    /// - `.y4m`: 8-bit 4:4:4 video, with a batch numbered `out-0.y4m`;
    /// - `.png`, `.jpg` or `.webp`: frames from `out-00000.png` on, or by a pattern such as `f%03d.png`. Stills are
    ///   named as by [`Image::write`].
    pub fn create(path: impl AsRef<Path>, shape: &[usize], options: &WriteOptions) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |problem| Error::file(path, problem);
        output::check_name(path)?;
        let (stated, shape) = (shape, super::check_shape(shape).map_err(Error::Input)?);
        let [batch, channels, frames, height, width] = shape;
        let clips = (0..batch).map(|index| numbering::of_batch(path, index, batch));
        let mut next_frame = None;
        let (target, paths) = match formats::extension(path).as_str() {
            "safetensors" => {
                (Target::Tensor { header: tensors::header([("image", stated)]), file: None }, vec![path.to_owned()])
            }
            "y4m" => {
                let header = y4m::Header::line([channels, height, width], options).map_err(refuse)?;
                (Target::Y4m { header, file: None }, clips.collect())
            }
            extension if PICTURES.contains(&extension) => {
                let target =
                    Target::Pictures(picture::Format::new(extension, [channels, height, width]).map_err(refuse)?);
                let are_frames = frames > 1 || (stated.len() == 5 && Pattern::of(path).is_some());
                next_frame = are_frames.then(|| numbering::of_frame(&numbering::of_batch(path, 0, batch), frames));
                let of_clip = |clip: PathBuf| (0..frames).map(move |frame| numbering::of_frame(&clip, frame));
                (target, if are_frames { clips.flat_map(of_clip).collect() } else { clips.collect() })
            }
            "mp4" | "mkv" | "mov" | "webm" | "avi" | "gif" => {
                return Err(refuse(
                    "compressed video is not written; write Y4M to `ffmpeg -i - FILE`, or to a .y4m".into(),
                ));
            }
            _ => return Err(refuse("the name to write must end in .png, .jpg, .webp, .y4m or .safetensors".into())),
        };
        Ok(Self { shape, options: options.clone(), target, paths, next_frame, filled: Vec::new(), written: Some(0) })
    }

    /// Writes one clip to `stream` as Y4M, and flushes each frame. `name` stands for it in messages.
    pub fn to_y4m(
        name: impl AsRef<Path>,
        stream: impl Write + Send + 'static,
        shape: &[usize],
        options: &WriteOptions,
    ) -> Result<Self> {
        let refuse = |problem| Error::file(name.as_ref(), problem);
        let shape @ [batch, channels, _, height, width] = super::check_shape(shape).map_err(Error::Input)?;
        if batch > 1 {
            return Err(refuse(format!("a stream holds one clip, but the batch has {batch}; write them to files")));
        }
        let header = y4m::Header::line([channels, height, width], options).map_err(refuse)?;
        let (target, paths) = (Target::Stream { header, stream: Box::new(stream) }, vec![name.as_ref().to_owned()]);
        Ok(Self {
            shape,
            options: options.clone(),
            target,
            paths,
            next_frame: None,
            filled: Vec::new(),
            written: Some(0),
        })
    }

    /// The files that [`create`](Self::create) would lead to, or why one could not be written. It changes nothing, so
    /// call it before long work.
    pub fn check_writable(path: impl AsRef<Path>, shape: &[usize]) -> Result<Vec<PathBuf>> {
        let paths = Self::create(path, shape, &WriteOptions::new())?.paths;
        paths.iter().try_for_each(|path| Pending::create(path).map(drop))?;
        Ok(paths)
    }

    /// Takes the next frames, which are the batch axis of `frames`. The clips come one after another.
    pub fn write(&mut self, frames: &Image) -> Result<()> {
        let ([batch, channels, length, height, width], given @ [count, ..]) = (self.shape, frames.shape());
        let first = self.written.take().ok_or_else(|| Error::Input("an earlier frame could not be written".into()))?;
        if given[1..] != [channels, height, width] || first + count > batch * length {
            let problem = format!("frames of {given:?} do not follow the first {first} of {:?}", self.shape);
            return Err(Error::Input(problem));
        }
        for (index, planes) in (first..).zip(frames.values().chunks_exact(channels * height * width)) {
            self.write_frame(index, planes)?;
        }
        self.written = Some(first + count);
        Ok(())
    }

    fn write_frame(&mut self, index: usize, planes: &[f32]) -> Result<()> {
        let [batch, channels, length, height, width] = self.shape;
        let (clip, frame) = (index / length, index % length);
        let y4m_frame = |header: &str, stream: &mut dyn Write| -> io::Result<()> {
            stream.write_all(if frame == 0 { header.as_bytes() } else { &[] })?;
            y4m::write_frame(stream, channels, planes)?;
            stream.flush()
        };
        let finished = match &mut self.target {
            Target::Pictures(format) => {
                let picture =
                    |stream: &mut dyn Write| format.write(stream, [channels, height, width], planes, &self.options);
                Some(Pending::create(&self.paths[index])?.fill(picture)?)
            }
            Target::Tensor { header, file } => {
                begin(file, &self.paths[0])?.write(|file| {
                    file.write_all(if index == 0 { header } else { &[] })?;
                    for (channel, plane) in (clip * channels..).zip(planes.chunks_exact(height * width)) {
                        let place = header.len() + (channel * length + frame) * size_of_val(plane);
                        file.seek(SeekFrom::Start(place as u64))?;
                        floats::write(file, plane)?;
                    }
                    Ok(())
                })?;
                file.take_if(|_| index + 1 == batch * length).map(Pending::close).transpose()?
            }
            Target::Y4m { header, file } => {
                begin(file, &self.paths[clip])?.write(|file| y4m_frame(header, file))?;
                file.take_if(|_| frame + 1 == length).map(Pending::close).transpose()?
            }
            Target::Stream { header, stream } => {
                y4m_frame(header, stream).map_err(Error::writing(&self.paths[0]))?;
                None
            }
        };
        self.filled.extend(finished);
        Ok(())
    }

    /// Makes all the files appear, and returns their paths or the stream's name. Fails if a frame is missing.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        let [batch, _, length, ..] = self.shape;
        if self.written != Some(batch * length) {
            return Err(Error::file(&self.paths[0], format!("not all of its {} frames were written", batch * length)));
        }
        output::commit_all(self.filled)?;
        if let Some(next) = self.next_frame.filter(|next| next.exists()) {
            tracing::warn!("{} is left from a longer clip, and would be read as this one's next frame", next.display());
        }
        Ok(self.paths)
    }
}

fn begin<'a>(file: &'a mut Option<Pending>, path: &Path) -> Result<&'a mut Pending> {
    match file {
        Some(file) => Ok(file),
        None => Ok(file.insert(Pending::create(path)?)),
    }
}

impl fmt::Debug for ClipWriter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ClipWriter").field("shape", &self.shape).finish_non_exhaustive()
    }
}
