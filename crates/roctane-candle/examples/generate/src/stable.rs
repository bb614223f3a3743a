//! SD 1.5 and SDXL: their prompts, and Euler's method with classifier-free guidance.

use anyhow::{Result, ensure};
use candle_core::{D, Tensor};
use roctane::LoraTarget;
use serde::Deserialize;

use crate::clip::Clip;
use crate::unet::{self, UNet};
use crate::{Index, Loader, Pipeline, Request, Step};

/// `scheduler_config.json`. Whichever sampler it names, it tells how the model was trained.
#[derive(Deserialize)]
struct Schedule {
    num_train_timesteps: u16,
    beta_start: f64,
    beta_end: f64,
    beta_schedule: Betas,
    #[serde(default)]
    timestep_spacing: Spacing,
    #[serde(default)]
    steps_offset: f64,
    #[serde(default)]
    prediction_type: Prediction,
    #[serde(default)]
    rescale_betas_zero_snr: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Betas {
    ScaledLinear,
}

#[derive(Deserialize, Default, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Spacing {
    #[default]
    Linspace,
    Leading,
    Trailing,
}

#[derive(Deserialize, Default)]
enum Prediction {
    #[default]
    #[serde(rename = "epsilon")]
    Noise,
    #[serde(rename = "v_prediction")]
    Velocity,
}

impl Schedule {
    /// Each step's time and the deviation of its noise, from the noisiest on.
    fn steps(&self, count: usize) -> Vec<(f64, f64)> {
        let (trained, steps, Betas::ScaledLinear) =
            (f64::from(self.num_train_timesteps), count as f64, &self.beta_schedule);
        let (first, last) = (self.beta_start.sqrt(), self.beta_end.sqrt());
        let sigmas = Vec::from_iter((0..self.num_train_timesteps).scan(1.0, |signal, time| {
            *signal *= 1.0 - (first + (last - first) * f64::from(time) / (trained - 1.0)).powi(2);
            Some((1.0 / *signal - 1.0).sqrt())
        }));
        let times = (0..count).rev().map(|step| match self.timestep_spacing {
            // One step alone starts from pure noise too.
            Spacing::Linspace if count == 1 => trained - 1.0,
            Spacing::Linspace => step as f64 * (trained - 1.0) / (steps - 1.0),
            Spacing::Leading => step as f64 * (trained / steps).floor() + self.steps_offset,
            Spacing::Trailing => ((step + 1) as f64 * trained / steps).round_ties_even() - 1.0,
        });
        let at = |index: f64| sigmas[(index as usize).min(sigmas.len() - 1)];
        times.map(|time| (time, at(time) + time.fract() * (at(time + 1.0) - at(time)))).collect()
    }
}

pub struct Stable {
    clip: Clip,
    /// SDXL's.
    second: Option<Clip>,
    unet: UNet,
    schedule: Schedule,
    /// Whether no negative prompt is zeros, and not an empty text.
    none_is_zeros: bool,
}

impl Stable {
    pub fn load(loader: &Loader, index: &Index) -> Result<Self> {
        let (config, is_xl) = (unet::Config::read(&loader.source)?, index.class.contains("XL"));
        let schedule: Schedule = loader.source.json("scheduler/scheduler_config.json")?;
        ensure!(
            !schedule.rescale_betas_zero_snr,
            "the scheduler has `rescale_betas_zero_snr`, which this example lacks"
        );
        ensure!(schedule.num_train_timesteps > 1, "the scheduler has no times to step through");
        Ok(Self {
            clip: Clip::load(loader, false)?,
            second: is_xl.then(|| Clip::load(loader, true)).transpose()?,
            unet: loader.load("unet", LoraTarget::Denoiser, |files| UNet::new(&config, loader.weights(files)?))?,
            schedule,
            none_is_zeros: is_xl && index.force_zeros_for_empty_prompt.unwrap_or(true),
        })
    }

    /// A row for each token, and the pooled row.
    fn encode(&self, prompt: &str) -> Result<[Tensor; 2]> {
        let first = self.clip.encode(prompt)?;
        Ok(match self.second.as_ref().map(|clip| clip.encode(prompt)).transpose()? {
            None => [first.last, first.pooled],
            Some(second) => [Tensor::cat(&[first.last_but_one, second.last_but_one], D::Minus1)?, second.pooled],
        })
    }
}

impl Pipeline for Stable {
    fn sample(&mut self, request: &Request, noise: &Tensor, step: &Step) -> Result<Tensor> {
        let guidance = request.guidance.unwrap_or(if self.second.is_some() { 5.0 } else { 7.5 });
        let [mut text, mut pooled] = self.encode(request.prompt)?;
        if guidance > 1.0 {
            let negative = match request.negative {
                None if self.none_is_zeros => [text.zeros_like()?, pooled.zeros_like()?],
                negative => self.encode(negative.unwrap_or_default())?,
            };
            (text, pooled) = (Tensor::cat(&[&text, &negative[0]], 0)?, Tensor::cat(&[&pooled, &negative[1]], 0)?);
        } else {
            ensure!(request.negative.is_none(), "a negative prompt needs a guidance over 1");
        }

        let steps = self.schedule.steps(request.steps.unwrap_or(30));
        let highest = steps[0].1;
        let mut x =
            (noise * if self.schedule.timestep_spacing == Spacing::Leading { highest.hypot(1.0) } else { highest })?;
        for (index, &(time, sigma)) in steps.iter().enumerate() {
            let spread = sigma.hypot(1.0);
            let input = (&x / spread)?.to_dtype(text.dtype())?.repeat(text.dim(0)?)?;
            let mut output = self.unet.forward(&input, time, &text, &pooled, request.size)?;
            if let [wanted, unwanted] = &output.chunk(2, 0)?[..] {
                output = (((wanted - unwanted)? * guidance)? + unwanted)?;
            }
            let slope = match self.schedule.prediction_type {
                Prediction::Noise => output,
                Prediction::Velocity => ((output / spread)? + (&x * (sigma / spread.powi(2)))?)?,
            };
            x = (x + (slope * (steps.get(index + 1).map_or(0.0, |next| next.1) - sigma))?)?;
            step(index + 1, steps.len())?;
        }
        Ok(x)
    }
}
