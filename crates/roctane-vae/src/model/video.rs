//! Checks a clip or its latent against a model.

use super::Model;
use super::range::{self, SamplerRange};
use crate::formats::{self, MAX_FRAMES, host};
use crate::graph::transformer::frames_of;
use crate::{Error, LatentRange, Result, Scaling, VideoLatent};

/// The mean and the deviation of each channel, from which the sampler's range is normalised, if they are known.
pub(super) type Statistics = Option<(Vec<f32>, Vec<f32>)>;

/// What a video family's network does not show.
#[derive(Clone, Debug)]
pub(super) struct Traits {
    pub family: &'static str,
    /// Whether ComfyUI's latents are in the sampler's range.
    pub comfy_is_scaled: bool,
    pub statistics: Statistics,
}

impl Traits {
    pub fn range(&self, channels: usize) -> std::result::Result<SamplerRange, String> {
        let Some((means, deviations)) = self.statistics.clone() else { return Ok(SamplerRange::Unknown) };
        if means.len() != channels || deviations.len() != channels {
            return Err(format!("latents_mean and latents_std need {channels} values each"));
        }
        let scalings = range::each_channel(1.0, means, deviations);
        scalings.map(SamplerRange::Normalised).map_err(|problem| format!("in latents_std, {problem}"))
    }
}

impl Model {
    /// Whether its latents have an axis of frames, and so are for [`VideoDecoder`](crate::VideoDecoder). Qwen-Image's
    /// have one frame.
    pub fn is_video(&self) -> bool {
        self.video.is_some()
    }

    /// The name of its architecture, for people to read.
    pub fn family(&self) -> &str {
        let still = if self.is_tiny() { "tiny autoencoder" } else { "AutoencoderKL" };
        self.video.as_ref().map_or(still, |traits| traits.family)
    }

    /// The frames that each latent frame after the first stands for: 1 for a VAE of stills. In MiniMax H3, every fifth
    /// stands for one.
    pub fn temporal_factor(&self) -> usize {
        self.either_half().map_or(1, |(_, half)| half.network.time_factor)
    }

    /// The channels of its pictures: 3, or 4 with alpha.
    pub fn image_channels(&self) -> usize {
        let encoded = self.encoder.as_ref().map_or(0, |half| half.network.in_channels);
        self.decoder.as_ref().map_or(encoded, |half| half.network.out_channels)
    }

    /// The latent frames of a clip of so many frames, or why this model cannot have such a clip.
    pub fn latent_frames(&self, frames: usize) -> Result<usize> {
        let (factor, path) = (self.temporal_factor(), self.path.display());
        let refuse = |rule: String| Err(Error::Input(format!("the clip has {frames} frames, but {rule}")));
        if frames != 1 && self.either_half().is_some_and(|(_, half)| half.network.is_still()) {
            refuse(format!("{path} takes only stills; give them as a batch"))
        } else if !(1..=MAX_FRAMES).contains(&frames) {
            refuse(format!("the limits are 1 and {MAX_FRAMES}"))
        } else if self.has_transformer() {
            let latents = (1..=frames).find(|&latents| frames_of(latents) >= frames).unwrap_or(1);
            let (fewer, more) = (frames_of(latents - 1), frames_of(latents));
            if more == frames {
                Ok(latents)
            } else {
                refuse(format!("the nearest that {path} makes are {fewer} or {more}"))
            }
        } else if let excess @ 1.. = (frames - 1) % factor {
            let (fewer, more) = (frames - excess, frames - excess + factor);
            refuse(format!("{path} takes {factor}n + 1; cut it to {fewer}, or extend it to {more}"))
        } else {
            Ok((frames - 1) / factor + 1)
        }
    }

    /// The shape of the clips that `latent` decodes to, or why this model cannot decode it.
    pub fn decoded_clip_shape(&self, latent: &VideoLatent) -> Result<[usize; 5]> {
        let [batch, channels, _, height, width] = latent.shape();
        if !latent.has_frame_axis && batch == self.latent_channels() && self.temporal_factor() > 1 {
            return Err(Error::Input(format!(
                "the latent's shape {:?} may be one clip's channels, frames, height and width, or a batch of stills; \
                 save it with all five axes",
                [batch, channels, height, width]
            )));
        }
        let shape = self.decoded_clip_shape_of(latent.shape())?;
        if latent.from_comfy && !latent.has_frame_axis && self.temporal_factor() > 1 {
            return Err(Error::Input(format!(
                "the latent has four axes, but ComfyUI saves five for {} ({}); it is an image model's with as many \
                 channels, such as FLUX's, so use that model's VAE",
                self.path.display(),
                self.family()
            )));
        }
        self.clip_scalings(latent).map(|_| shape)
    }

    pub(crate) fn decoded_clip_shape_of(&self, shape: [usize; 5]) -> Result<[usize; 5]> {
        let [batch, channels, frames, height, width] = self.check_clips(shape)?;
        let [_, channels, height, width] = self.decoded_shape_of([1, channels, height, width])?;
        let even = (frames - 1).saturating_mul(self.temporal_factor()).saturating_add(1);
        let decoded = if self.has_transformer() { frames_of(frames) } else { even };
        self.latent_frames(decoded)?;
        Ok([batch, channels, decoded, height, width])
    }

    /// The shape of the latent that clips of `shape` (batch, channels, frames, height, width) encode to, or why this
    /// model cannot encode them.
    pub fn encoded_clip_shape(&self, shape: [usize; 5]) -> Result<[usize; 5]> {
        let [batch, channels, frames, height, width] = self.check_clips(shape)?;
        let lacks_alpha = (channels, self.encoder()?.network.in_channels) == (3, 4);
        let [_, channels, height, width] =
            self.encoded_shape_of([1, channels + usize::from(lacks_alpha), height, width])?;
        let latent = [batch, channels, self.latent_frames(frames)?, height, width];
        formats::value_count(&latent).map_err(|problem| Error::Input(format!("the latent is too large: {problem}")))?;
        Ok(latent)
    }

    /// The latent in the range that ComfyUI keeps for this family, ready to be written as its file.
    pub fn to_comfy(&self, latent: VideoLatent) -> Result<VideoLatent> {
        let (shape @ [_, channels, frames, height, width], is_scaled) = (latent.shape(), self.comfy_is_scaled());
        if channels != self.latent_channels() {
            return Err(self.foreign_latent(channels));
        }
        let scalings = match (&self.range, self.range_of(&latent) == LatentRange::Sampler) {
            (_, is_sampler) if is_sampler == is_scaled => &[][..],
            (SamplerRange::Normalised(scalings), _) => scalings,
            (SamplerRange::Scaled(scaling), _) => std::slice::from_ref(scaling),
            _ => {
                let problem =
                    "it lacks the statistics that would bring a latent to ComfyUI's range; write .safetensors";
                return Err(Error::file(&self.path, problem));
            }
        };
        let convert = |(index, &value): (usize, &f32)| match scalings
            .get(index / (frames * height * width) % scalings.len().max(1))
        {
            Some(scaling) if is_scaled => scaling.reversed().undo(value),
            scaling => scaling.map_or(value, |scaling| scaling.undo(value)),
        };
        let values = host::collect(latent.values().len(), latent.values().iter().enumerate().map(convert));
        let mut converted = VideoLatent::new(values.map_err(Error::Input)?, shape, LatentRange::Vae)?;
        converted.from_comfy = true;
        converted.has_frame_axis = self.either_half().is_some_and(|(_, half)| !half.network.is_still());
        Ok(converted)
    }

    /// What to undo so that the decoder takes `latent`.
    pub(crate) fn clip_scalings(&self, latent: &VideoLatent) -> Result<&[Scaling]> {
        self.scalings(self.range_of(latent))
    }

    fn range_of(&self, latent: &VideoLatent) -> LatentRange {
        if latent.from_comfy && self.comfy_is_scaled() { LatentRange::Sampler } else { latent.range() }
    }

    fn has_transformer(&self) -> bool {
        self.decoder.as_ref().is_ok_and(|half| half.network.transformer.is_some())
    }

    fn comfy_is_scaled(&self) -> bool {
        self.video.as_ref().is_some_and(|traits| traits.comfy_is_scaled)
    }

    fn check_clips(&self, shape: [usize; 5]) -> Result<[usize; 5]> {
        if !self.is_video() {
            return Err(Error::file(&self.path, "this VAE takes pictures of four axes; use Decoder or Encoder"));
        }
        if shape.contains(&0) {
            return Err(Error::Input(format!("the shape {shape:?} has an empty axis")));
        }
        formats::value_count(&[shape[0]])
            .and(formats::value_count(&[shape[1], shape[3], shape[4]]))
            .map_err(Error::Input)?;
        Ok(shape)
    }

    pub(super) fn foreign_latent(&self, channels: usize) -> Error {
        Error::Input(format!(
            "the latent has {channels} channels, but {} ({}) takes {}; use the VAE of the latent's model family \
             (its channels are read from its second axis)",
            self.path.display(),
            self.family(),
            self.latent_channels()
        ))
    }
}
