//! The arguments that several commands share.

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use roctane::{ALIGNMENT, AllocatorKind, ByteSize, ConvPolicy, DType, Device, DeviceOptions};
use roctane_vae::{ClipReader, Model, Options, Precision};

use crate::Result;
use crate::output::{Protected, is_pipe};
use crate::terminal::Bar;

/// How a VAE runs on the device.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Compute {
    /// auto, builtin, vendor, im2col, or a .toml file of rules [default: ROCTANE_CONV, or auto]
    #[arg(long, value_name = "POLICY", value_parser = policy)]
    conv: Option<Result<ConvPolicy, String>>,

    #[command(flatten)]
    resources: Resources,
}

/// An unknown name is a mistake of usage. A file that cannot be used is bad input, so its error is kept for later.
fn policy(text: &str) -> roctane::Result<Result<ConvPolicy, String>> {
    match text.parse() {
        Err(error @ roctane::Error::InvalidOption { .. }) => Err(error),
        policy => Ok(policy.map_err(|error| error.to_string())),
    }
}

impl Compute {
    pub fn open(&self, options: DeviceOptions) -> Result<Device> {
        self.resources.open(self.conv.clone().transpose()?.into_iter().fold(options, DeviceOptions::conv_policy))
    }

    /// Opens the device, and loads a network onto it.
    pub fn load<T>(
        &self,
        options: DeviceOptions,
        load: impl FnOnce(&Device) -> roctane_vae::Result<T>,
    ) -> Result<(Device, T)> {
        let device = self.open(options)?;
        let network = load(&device)?;
        Ok((device, network))
    }

    pub fn load_options(&self) -> Options<'static> {
        self.resources.load_options()
    }
}

/// The type and the memory that a VAE runs in.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Resources {
    /// The type to compute in: auto, f32, f16 or bf16
    #[arg(long, default_value = "auto")]
    dtype: Precision,

    /// The most device memory to use beyond the weights, such as 512MiB or 2G
    #[arg(long, value_name = "SIZE")]
    memory_budget: Option<ByteSize>,

    /// The most device memory to use in all, weights included
    #[arg(long, value_name = "SIZE")]
    memory_limit: Option<ByteSize>,

    /// caching, direct, arena, managed, spill or offload
    #[arg(long, value_name = "NAME")]
    allocator: Option<AllocatorKind>,
}

impl Resources {
    pub fn open(&self, mut options: DeviceOptions) -> Result<Device> {
        if let Some(ByteSize(bytes)) = self.memory_budget {
            if (1..ALIGNMENT).contains(&bytes) {
                let problem = format!("the memory budget is {bytes} bytes, in which nothing fits");
                return Err(format!("{problem}; raise the budget, or give it a unit, as in {bytes}G").into());
            }
            options = options.memory_budget(bytes);
        }
        if let Some(ByteSize(bytes)) = self.memory_limit {
            options = options.memory_limit(bytes);
        }
        if let Some(kind) = self.allocator {
            options = options.allocator(kind);
        }
        Ok(Device::open(options)?)
    }

    /// The type that was asked for, or else the one that the device multiplies fastest.
    pub fn dtype(&self, device: &Device) -> Result<DType> {
        Ok(match self.dtype {
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            _ => device.fastest_dtype()?,
        })
    }

    /// Options that show a bar for as long as they live.
    pub fn load_options(&self) -> Options<'static> {
        let bar = Bar::bytes("loading");
        Options::new().precision(self.dtype).progress(move |progress| bar.show(progress))
    }
}

/// An image's, in pixels.
#[derive(Clone, Copy)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let side =
            |side: &str| side.trim().parse().map(NonZeroUsize::get).or(Err("give a size such as 1024 or 1280x720"));
        let (width, height) = text.split_once(['x', 'X']).unwrap_or((text, text));
        Ok(Self { width: side(width)?, height: side(height)? })
    }
}

/// From files, which then may not be written over, or from standard input.
pub fn open_clip(path: &Path, channels: Option<usize>, protected: &mut Protected) -> Result<ClipReader> {
    if !is_pipe(path) {
        let clip = ClipReader::open(path, channels)?;
        protected.add_inputs(clip.paths().iter().map(PathBuf::as_path));
        Ok(clip)
    } else if io::stdin().is_terminal() {
        Err("--image - reads Y4M from a pipe, as in `ffmpeg -i in.mp4 -f yuv4mpegpipe - | roctane ...`".into())
    } else {
        Ok(ClipReader::from_y4m("standard input", io::stdin().lock(), channels)?)
    }
}

pub fn open_model(source: &Path) -> Result<Model> {
    let bar = Bar::bytes("downloading");
    Ok(Model::open_with_progress(source, |progress| bar.show(progress))?)
}
