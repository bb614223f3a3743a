//! Any network that the command can run, for what needs only its shapes: `bench`, `tune` and `inspect`.

use std::num::NonZeroUsize;
use std::ops::{ControlFlow, Range};
use std::path::Path;

use roctane::{DType, Device, Tensor};
use roctane_vae::{
    Decoder, Encoder, Image, Latent, LatentRange, Model, Options, Progress, Report, Scaling, Upscaler, UpscalerModel,
    VideoDecoder, VideoEncoder, VideoLatent,
};

use crate::Result;
use crate::args::{self, Size};

/// As for a picture that is read. A larger batch is refused before its input is made.
const MAX_PIXELS: usize = 1 << 28;

/// As for a clip that is read.
const MAX_FRAMES: usize = 100_000;

/// What a run takes in, apart from its size.
#[derive(clap::Args, Clone, Copy)]
pub struct Extent {
    /// Images or clips in each run
    #[arg(long, default_value = "1")]
    pub batch: NonZeroUsize,

    /// Frames of pixels in each clip, for a video VAE
    #[arg(long, default_value = "1")]
    pub frames: NonZeroUsize,
}

/// A network on the host.
pub enum Source {
    Decoder(Model),
    Encoder(Model),
    Upscaler(UpscalerModel),
}

/// The same on a device.
pub enum Network {
    Decoder(Decoder),
    Encoder(Encoder),
    VideoDecoder(VideoDecoder),
    VideoEncoder(VideoEncoder),
    Upscaler(Upscaler),
}

/// An input in host memory.
pub enum Input {
    Latent(Latent),
    Image(Image),
    VideoLatent(VideoLatent),
    /// Its shape, and its values frame by frame.
    Clip([usize; 5], Vec<f32>),
}

impl Source {
    /// A VAE's decoder, or else an upscaler.
    pub fn open(path: &Path) -> Result<Self> {
        let upscaler = |no_vae| UpscalerModel::open(path).map(Self::Upscaler).or(Err(no_vae));
        args::open_model(path).map(Self::Decoder).or_else(upscaler)
    }

    /// The shape of its input, where a VAE's pictures, or those that an upscaler is given, have `size`.
    pub fn input_shape(&self, Size { width, height }: Size, extent: Extent) -> Result<Vec<usize>> {
        let (batch, frames) = (extent.batch.get(), extent.frames.get());
        if batch.saturating_mul(width).saturating_mul(height) > MAX_PIXELS {
            return Err(format!("{batch} images of {width}x{height} are past the limit of {MAX_PIXELS} pixels").into());
        }
        let model = match self {
            Self::Decoder(model) | Self::Encoder(model) if frames == 1 || model.is_video() => model,
            Self::Upscaler(model) if frames == 1 => {
                let shape = [batch, model.image_channels(), height, width];
                return Ok(model.upscaled_shape(shape).map(|_| shape.into())?);
            }
            _ => return Err(format!("--frames {frames} needs a video VAE; for several images, give --batch").into()),
        };
        let factor = model.spatial_factor();
        if !width.is_multiple_of(factor) || !height.is_multiple_of(factor) {
            let problem =
                format!("this model's images have sides that are multiples of {factor}, not {width}x{height}");
            return Err(problem.into());
        }
        if frames > 1 && batch.saturating_mul(frames) > MAX_FRAMES {
            return Err(format!("{batch} times {frames} frames are past the limit of {MAX_FRAMES}").into());
        }
        let mut shape = match self {
            Self::Decoder(_) => vec![batch, model.latent_channels(), height / factor, width / factor],
            _ => vec![batch, model.image_channels(), height, width],
        };
        if model.is_video() {
            let latent_frames = model.latent_frames(frames)?;
            shape.insert(2, if matches!(self, Self::Decoder(_)) { latent_frames } else { frames });
        }
        Ok(shape)
    }

    pub fn load(&self, device: &Device, options: Options) -> roctane_vae::Result<Network> {
        match self {
            // Only shapes matter here, so a TAEHV needs no family.
            Self::Decoder(model) if model.is_video() && model.is_tiny() => {
                let unscaled = model.clone().with_scaling(Scaling::new(1.0, 0.0)?);
                VideoDecoder::load(device, &unscaled, options).map(Network::VideoDecoder)
            }
            Self::Decoder(model) if model.is_video() => {
                VideoDecoder::load(device, model, options).map(Network::VideoDecoder)
            }
            Self::Encoder(model) if model.is_video() => {
                VideoEncoder::load(device, model, options).map(Network::VideoEncoder)
            }
            Self::Decoder(model) => Decoder::load(device, model, options).map(Network::Decoder),
            Self::Encoder(model) => Encoder::load(device, model, options).map(Network::Encoder),
            Self::Upscaler(model) => Upscaler::load(device, model, options).map(Network::Upscaler),
        }
    }
}

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

impl Network {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Decoder(decoder) => decoder.dtype(),
            Self::Encoder(encoder) => encoder.dtype(),
            Self::VideoDecoder(decoder) => decoder.dtype(),
            Self::VideoEncoder(encoder) => encoder.dtype(),
            Self::Upscaler(upscaler) => upscaler.dtype(),
        }
    }

    /// The bound of evenly spread inputs: a latent has a variance of one, and pixels lie between -1 and 1.
    pub fn input_bound(&self) -> f32 {
        if matches!(self, Self::Decoder(_) | Self::VideoDecoder(_)) { 3_f32.sqrt() } else { 1.0 }
    }

    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        Ok(match self {
            Self::Decoder(decoder) => decoder.plan(shape.try_into()?, budget),
            Self::Encoder(encoder) => encoder.plan(shape.try_into()?, budget),
            Self::VideoDecoder(decoder) => decoder.plan(shape.try_into()?, budget),
            Self::VideoEncoder(encoder) => encoder.plan(shape.try_into()?, budget),
            Self::Upscaler(upscaler) => upscaler.plan(shape.try_into()?, budget),
        }?)
    }

    pub fn run_on_device(&self, input: &Tensor) -> roctane_vae::Result<Report> {
        let (_, report) = match self {
            Self::Decoder(decoder) => decoder.decode_tensor(input, LatentRange::Vae),
            Self::Encoder(encoder) => encoder.encode_tensor(input),
            Self::VideoDecoder(decoder) => decoder.decode_tensor(input, LatentRange::Vae, go_on),
            Self::VideoEncoder(encoder) => encoder.encode_tensor(input, go_on),
            Self::Upscaler(upscaler) => upscaler.upscale_tensor(input, go_on),
        }?;
        Ok(report)
    }

    /// An input of `shape`, from endless `values`.
    pub fn input(&self, shape: &[usize], values: impl Iterator<Item = f32>) -> Result<Input> {
        let count = shape.iter().product();
        let mut all = crate::bench::host_vector(count)?;
        all.extend(values.take(count));
        Ok(match self {
            Self::Decoder(_) => Input::Latent(Latent::new(all, shape.try_into()?, LatentRange::Vae)?),
            Self::Encoder(_) | Self::Upscaler(_) => Input::Image(Image::new(all, shape.try_into()?)?),
            Self::VideoDecoder(_) => Input::VideoLatent(VideoLatent::new(all, shape.try_into()?, LatentRange::Vae)?),
            Self::VideoEncoder(_) => Input::Clip(shape.try_into()?, all),
        })
    }

    /// From host memory to host memory. The result is dropped.
    pub fn run_on_host(&self, input: &Input) -> roctane_vae::Result<Report> {
        match (self, input) {
            (Self::Decoder(decoder), Input::Latent(latent)) => Ok(decoder.decode(latent)?.1),
            (Self::Encoder(encoder), Input::Image(image)) => Ok(encoder.encode(image)?.1),
            (Self::VideoDecoder(decoder), Input::VideoLatent(latent)) => decoder.decode(latent, |_| Ok(()), go_on),
            (Self::VideoEncoder(encoder), Input::Clip(shape @ [_, channels, length, height, width], values)) => {
                let source = |clip: usize, frames: Range<usize>| {
                    let [start, end] =
                        [frames.start, frames.end].map(|frame| (clip * length + frame) * channels * height * width);
                    Image::new(values[start..end].to_vec(), [frames.len(), *channels, *height, *width])
                };
                Ok(encoder.encode(*shape, source, go_on)?.1)
            }
            (Self::Upscaler(upscaler), Input::Image(image)) => Ok(upscaler.upscale(image, go_on)?.1),
            _ => unreachable!("a network makes its own input"),
        }
    }
}
