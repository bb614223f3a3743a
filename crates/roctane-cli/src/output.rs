//! Where pixels go: the flags, what may not be written over, and the thread that writes frames.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::{fs, panic, thread};

use roctane::WeightFile;
use roctane_vae::{ClipWriter, Error, FrameRate, Image, WriteOptions};

use crate::Result;

pub const FORMATS: &[&str] = &["png", "jpg", "jpeg", "webp", "y4m", "safetensors"];

/// The flags of a command that writes pixels.
#[derive(clap::Args)]
pub struct Pixels {
    /// A .png, .jpg or .webp (numbered, for a batch or a clip), a .y4m, - to pipe Y4M, a .safetensors file for the
    /// unclamped f32 values, or a folder
    #[arg(long)]
    pub out: PathBuf,

    /// What to write into a folder [default: png]
    #[arg(long, value_parser = FORMATS.to_vec(), ignore_case = true)]
    pub format: Option<String>,

    /// A JPEG's quality, from 1 to 100
    #[arg(long, default_value = "95", value_parser = clap::value_parser!(u8).range(1..=100))]
    quality: u8,

    /// A Y4M's frames a second, such as 16 or 30000/1001 [default: the input's or the model's, or 24]
    #[arg(long, value_name = "RATE")]
    fps: Option<FrameRate>,
}

impl Pixels {
    /// `rate` counts unless the flag gives one.
    pub fn options(&self, rate: Option<FrameRate>) -> WriteOptions {
        self.fps.or(rate).into_iter().fold(WriteOptions::new().quality(self.quality), WriteOptions::frame_rate)
    }
}

/// Whether it stands for standard input or output.
pub fn is_pipe(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn check_json(out: &Path, as_json: bool) -> Result {
    if as_json && is_pipe(out) {
        return Err("--json and --out - both need standard output; leave one out".into());
    }
    Ok(())
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|own| extensions.iter().any(|extension| own.eq_ignore_ascii_case(extension)))
}

pub fn has_format(path: &Path, format: &str) -> bool {
    has_extension(path, &[format]) || (is_pipe(path) && format.eq_ignore_ascii_case("y4m"))
}

/// The files that a run has read or written, each with what it is. Inputs and outputs share extensions, so one slip
/// could cost a model or a latent.
#[derive(Default)]
pub struct Protected(HashMap<PathBuf, String>);

impl Protected {
    pub fn add_inputs<'a>(&mut self, inputs: impl IntoIterator<Item = &'a Path>) {
        inputs.into_iter().for_each(|input| self.add(input, format!("the input {}", input.display())));
    }

    pub fn add_results(&mut self, input: &Path, results: &[PathBuf]) {
        for result in results {
            self.add(result, format!("{}, which has just been made from {}", result.display(), input.display()));
        }
    }

    fn add(&mut self, path: &Path, what: String) {
        self.0.extend(fs::canonicalize(path).map(|path| (path, what)));
    }

    pub fn check(&self, out: &Path) -> Result {
        let Ok(target) = fs::canonicalize(out) else { return Ok(()) };
        if let Some(what) = self.0.get(&target) {
            return Err(format!("--out would overwrite {what}; give another name").into());
        }
        // A model that was named by its folder is no input by name. What is written with this ending has one tensor.
        if has_extension(out, &["safetensors"]) && WeightFile::open(out).is_ok_and(|old| old.names().count() > 1) {
            return Err(format!("--out would overwrite the weights in {}; give another name", out.display()).into());
        }
        Ok(())
    }
}

/// Pixels of a known shape, and a place that they can be written to.
pub struct Output {
    path: PathBuf,
    /// Four axes for stills, and five for clips.
    pub shape: Vec<usize>,
    options: WriteOptions,
}

impl Output {
    pub fn new(path: &Path, shape: &[usize], options: WriteOptions, protected: &Protected) -> Result<Self> {
        let output = Self { path: path.to_owned(), shape: shape.to_vec(), options };
        if !is_pipe(path) {
            ClipWriter::check_writable(path, &output.written_shape())?
                .iter()
                .try_for_each(|file| protected.check(file))?;
        } else if io::stdout().is_terminal() {
            return Err("--out - would write video to the terminal; pipe it on, as in `| ffmpeg -i - out.mp4`".into());
        } else {
            output.writer()?;
        }
        Ok(output)
    }

    /// In a Y4M, a batch of stills is one clip, as AnimateDiff means it.
    fn written_shape(&self) -> Vec<usize> {
        match self.shape[..] {
            [batch, channels, height, width] if has_format(&self.path, "y4m") => {
                vec![1, channels, batch, height, width]
            }
            _ => self.shape.clone(),
        }
    }

    fn writer(&self) -> roctane_vae::Result<ClipWriter> {
        if is_pipe(&self.path) {
            ClipWriter::to_y4m("standard output", io::stdout(), &self.written_shape(), &self.options)
        } else {
            ClipWriter::create(&self.path, &self.written_shape(), &self.options)
        }
    }

    /// Writes the frames that `work` gives to its sink, on another thread so that the GPU need not wait for them.
    /// Returns the files too.
    pub fn fill<T>(
        &self,
        work: impl FnOnce(&mut dyn FnMut(Image) -> roctane_vae::Result<()>) -> roctane_vae::Result<T>,
    ) -> Result<(T, Vec<PathBuf>)> {
        let (mut writer, (sender, receiver)) = (self.writer()?, mpsc::sync_channel(1));
        let result = thread::scope(|scope| -> Result<T> {
            let write = || receiver.into_iter().try_for_each(|frames| writer.write(&frames));
            let writing = thread::Builder::new().spawn_scoped(scope, write)?;
            let result = work(&mut move |frames| sender.send(frames).map_err(|_| Error::Cancelled));
            // A failure to write is what cancelled the work.
            writing.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?;
            Ok(result?)
        })?;
        Ok((result, writer.finish()?))
    }
}
