//! A decoder and an encoder of any family, on tensors of any number of axes: what the framework adapters share.

use std::ops::ControlFlow;

use roctane::{Binary, DType, Device, Tensor};

use crate::{
    Decoder, Encoder, Error, Image, LatentRange, Model, Options, Progress, Report, Result, VideoDecoder, VideoEncoder,
    VideoLatent, formats,
};

/// `None` spares the waits that keep a callback in step with the GPU.
pub type Watcher<'a> = Option<&'a mut dyn FnMut(Progress) -> ControlFlow<()>>;

#[derive(Debug)]
enum Kind<S, V> {
    Stills(S),
    Clips(V),
}

#[derive(Debug)]
pub struct AnyDecoder {
    device: Device,
    decoder: Kind<Decoder, VideoDecoder>,
}

impl AnyDecoder {
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let decoder = if model.is_video() {
            Kind::Clips(VideoDecoder::load(device, model, options)?)
        } else {
            Kind::Stills(Decoder::load(device, model, options)?)
        };
        Ok(Self { device: device.clone(), decoder })
    }

    pub fn decode(&self, latent: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        match (&self.decoder, progress) {
            (Kind::Stills(decoder), Some(progress)) => decoder.decode_tensor_with_progress(latent, range, progress),
            (Kind::Stills(decoder), None) => decoder.decode_tensor(latent, range),
            (Kind::Clips(decoder), progress) => {
                as_clips(&self.device, latent, |latent| decoder.decode_tensor(latent, range, or_go_on(progress)))
            }
        }
    }

    /// Gives `sink` the frames on the host as they finish, so the device never holds the clip.
    pub fn decode_frames(
        &self,
        latent: &Tensor,
        range: LatentRange,
        sink: impl FnMut(Image) -> Result<()>,
        progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        let Kind::Clips(decoder) = &self.decoder else {
            return Err(Error::Input("an image VAE has no frames to give; decode its latents whole".into()));
        };
        let values = self.device.to_vec(&self.device.cast(latent, DType::F32)?)?;
        decoder.decode(&VideoLatent::new(values, five_axes(latent.shape())?, range)?, sink, progress)
    }

    /// The bytes of a sampler's latent's pixels, rounded and clamped as in a PNG, with their channels last.
    pub fn preview(&self, latent: &Tensor) -> Result<Tensor> {
        let (device, (pixels, _)) = (&self.device, self.decode(latent, LatentRange::Sampler, None)?);
        let order: Vec<_> = [0].into_iter().chain(2..pixels.shape().len()).chain([1]).collect();
        // In bf16 the half that rounds would be lost.
        let levels = device.affine(&device.cast(&pixels, DType::F32)?, 127.5, 128.0)?.permute(&order)?;
        let bytes = device.empty(levels.shape(), DType::U8)?;
        device.copy(&levels, &bytes)?;
        Ok(bytes)
    }

    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        match &self.decoder {
            Kind::Stills(decoder) => decoder.plan(four_axes(shape)?, budget),
            Kind::Clips(decoder) => decoder.plan(five_axes(shape)?, budget),
        }
    }
}

#[derive(Debug)]
pub struct AnyEncoder {
    device: Device,
    model: Model,
    encoder: Kind<Encoder, VideoEncoder>,
}

impl AnyEncoder {
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        let encoder = if model.is_video() {
            Kind::Clips(VideoEncoder::load(device, model, options)?)
        } else {
            Kind::Stills(Encoder::load(device, model, options)?)
        };
        Ok(Self { device: device.clone(), model: model.clone(), encoder })
    }

    /// Gives the latent that the model's decoder takes with `range`.
    pub fn encode(&self, pixels: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        let conversion = self.conversion(range)?;
        let (latent, report) = match (&self.encoder, progress) {
            (Kind::Stills(encoder), Some(progress)) => encoder.encode_tensor_with_progress(pixels, progress),
            (Kind::Stills(encoder), None) => encoder.encode_tensor(pixels),
            (Kind::Clips(encoder), progress) => {
                as_clips(&self.device, pixels, |pixels| encoder.encode_tensor(pixels, or_go_on(progress)))
            }
        }?;
        let Some((factors, terms)) = conversion else { return Ok((latent, report)) };
        let (device, shape) = (&self.device, [&[factors.len()], &[1; 3][..latent.shape().len() - 2]].concat());
        let wide = device.cast(&latent, DType::F32)?;
        let wide = device.binary(Binary::Mul, &wide, &device.tensor_from_slice(&factors, &shape)?)?;
        let wide = device.binary(Binary::Add, &wide, &device.tensor_from_slice(&terms, &shape)?)?;
        Ok((device.cast(&wide, latent.dtype())?, report))
    }

    /// Each channel's factor and term, from the encoder's own range to `range`.
    fn conversion(&self, range: LatentRange) -> Result<Option<(Vec<f32>, Vec<f32>)>> {
        let own = if self.model.uses_sampler_range() { LatentRange::Sampler } else { LatentRange::Vae };
        if range == own {
            return Ok(None);
        }
        let (from, to) = (self.model.scalings(own)?, self.model.scalings(range)?);
        let step = |channel: usize| {
            let [(factor, term), (back, shift)] =
                [&from, &to].map(|all| all.iter().cycle().nth(channel).map_or((1.0, 0.0), |scaling| scaling.inverse()));
            (factor / back, (term - shift) / back)
        };
        Ok(Some((0..self.model.latent_channels()).map(step).unzip()))
    }

    pub fn plan(&self, shape: &[usize], budget: Option<usize>) -> Result<Report> {
        match &self.encoder {
            Kind::Stills(encoder) => encoder.plan(four_axes(shape)?, budget),
            Kind::Clips(encoder) => encoder.plan(five_axes(shape)?, budget),
        }
    }
}

fn or_go_on(mut progress: Watcher<'_>) -> impl FnMut(Progress) -> ControlFlow<()> {
    move |step| progress.as_mut().map_or(ControlFlow::Continue(()), |progress| progress(step))
}

/// Stills of four axes go through a video network as clips of one frame, and come back with four.
fn as_clips(
    device: &Device,
    input: &Tensor,
    network: impl FnOnce(&Tensor) -> Result<(Tensor, Report)>,
) -> Result<(Tensor, Report)> {
    let &[batch, channels, height, width] = input.shape() else { return network(input) };
    let (output, report) = network(&device.reshaped(input, &[batch, channels, 1, height, width])?)?;
    Ok((output.reshape(&formats::nchw("result", output.shape()).map_err(Error::Input)?)?, report))
}

fn five_axes(shape: &[usize]) -> Result<[usize; 5]> {
    formats::ncthw("tensor", shape).map_err(Error::Input)
}

fn four_axes(shape: &[usize]) -> Result<[usize; 4]> {
    let problem = |_| Error::Input(format!("the shape is {shape:?}, but needs batch, channels, height and width"));
    shape.try_into().map_err(problem)
}
