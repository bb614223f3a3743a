//! A decoder and an encoder of any family, on tensors of any number of axes: what the framework adapters share.

use std::ops::ControlFlow;

use roctane::{Binary, DType, Device, Tensor};

use crate::{Decoder, Encoder, Error, LatentRange, Model, Options, Progress, Report, Result};

/// `None` spares the waits that keep a callback in step with the GPU.
pub type Watcher<'a> = Option<&'a mut dyn FnMut(Progress) -> ControlFlow<()>>;

#[derive(Debug)]
pub struct AnyDecoder {
    device: Device,
    decoder: Decoder,
}

impl AnyDecoder {
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self { device: device.clone(), decoder: Decoder::load(device, model, options)? })
    }

    pub fn decode(&self, latent: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        match progress {
            Some(progress) => self.decoder.decode_tensor_with_progress(latent, range, progress),
            None => self.decoder.decode_tensor(latent, range),
        }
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
        self.decoder.plan(four_axes(shape)?, budget)
    }
}

#[derive(Debug)]
pub struct AnyEncoder {
    device: Device,
    model: Model,
    encoder: Encoder,
}

impl AnyEncoder {
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self { device: device.clone(), model: model.clone(), encoder: Encoder::load(device, model, options)? })
    }

    /// Gives the latent that the model's decoder takes with `range`.
    pub fn encode(&self, pixels: &Tensor, range: LatentRange, progress: Watcher) -> Result<(Tensor, Report)> {
        let conversion = self.conversion(range)?;
        let (latent, report) = match progress {
            Some(progress) => self.encoder.encode_tensor_with_progress(pixels, progress),
            None => self.encoder.encode_tensor(pixels),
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
        self.encoder.plan(four_axes(shape)?, budget)
    }
}

fn four_axes(shape: &[usize]) -> Result<[usize; 4]> {
    let problem = |_| Error::Input(format!("the shape is {shape:?}, but needs batch, channels, height and width"));
    shape.try_into().map_err(problem)
}
