//! Any network that the command can run, for what needs only its shapes: `bench`, `tune` and `inspect`.

use std::num::NonZeroUsize;

use roctane::{DType, Device, Tensor};
use roctane_vae::{Decoder, Encoder, Image, Latent, LatentRange, Model, Options, Report};

use crate::Result;
use crate::args::Size;

/// As for a picture that is read. A larger batch is refused before its input is made.
const MAX_PIXELS: usize = 1 << 28;

/// What a run takes in, apart from its size.
#[derive(clap::Args, Clone, Copy)]
pub struct Extent {
    /// Images or clips in each run
    #[arg(long, default_value = "1")]
    pub batch: NonZeroUsize,
}

/// A network on the host.
pub enum Source {
    Decoder(Model),
    Encoder(Model),
}

/// The same on a device.
pub enum Network {
    Decoder(Decoder),
    Encoder(Encoder),
}

/// An input in host memory.
pub enum Input {
    Latent(Latent),
    Image(Image),
}

impl Source {
    /// The shape of its input, where the pictures that go in or come out have `size`.
    pub fn input_shape(&self, Size { width, height }: Size, extent: Extent) -> Result<Vec<usize>> {
        let (Self::Decoder(model) | Self::Encoder(model)) = self;
        let (batch, factor) = (extent.batch.get(), model.spatial_factor());
        if !width.is_multiple_of(factor) || !height.is_multiple_of(factor) {
            let problem =
                format!("this model's images have sides that are multiples of {factor}, not {width}x{height}");
            return Err(problem.into());
        }
        if batch.saturating_mul(width).saturating_mul(height) > MAX_PIXELS {
            return Err(format!("{batch} images of {width}x{height} are past the limit of {MAX_PIXELS} pixels").into());
        }
        Ok(match self {
            Self::Decoder(_) => vec![batch, model.latent_channels(), height / factor, width / factor],
            Self::Encoder(_) => vec![batch, 3, height, width],
        })
    }

    pub fn load(&self, device: &Device, options: Options) -> roctane_vae::Result<Network> {
        match self {
            Self::Decoder(model) => Decoder::load(device, model, options).map(Network::Decoder),
            Self::Encoder(model) => Encoder::load(device, model, options).map(Network::Encoder),
        }
    }
}

impl Network {
    pub fn dtype(&self) -> DType {
        match self {
            Self::Decoder(decoder) => decoder.dtype(),
            Self::Encoder(encoder) => encoder.dtype(),
        }
    }

    /// The bound of evenly spread inputs: a latent has a variance of one, and pixels lie between -1 and 1.
    pub fn input_bound(&self) -> f32 {
        if matches!(self, Self::Decoder(_)) { 3_f32.sqrt() } else { 1.0 }
    }

    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        Ok(match self {
            Self::Decoder(decoder) => decoder.plan(shape.try_into()?, budget),
            Self::Encoder(encoder) => encoder.plan(shape.try_into()?, budget),
        }?)
    }

    pub fn run_on_device(&self, input: &Tensor) -> roctane_vae::Result<Report> {
        let (_, report) = match self {
            Self::Decoder(decoder) => decoder.decode_tensor(input, LatentRange::Vae),
            Self::Encoder(encoder) => encoder.encode_tensor(input),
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
            Self::Encoder(_) => Input::Image(Image::new(all, shape.try_into()?)?),
        })
    }

    /// From host memory to host memory. The result is dropped.
    pub fn run_on_host(&self, input: &Input) -> roctane_vae::Result<Report> {
        match (self, input) {
            (Self::Decoder(decoder), Input::Latent(latent)) => Ok(decoder.decode(latent)?.1),
            (Self::Encoder(encoder), Input::Image(image)) => Ok(encoder.encode(image)?.1),
            _ => unreachable!("a network makes its own input"),
        }
    }
}
