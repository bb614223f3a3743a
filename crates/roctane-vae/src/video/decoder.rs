//! From latents to clips.

use std::fmt;
use std::ops::{ControlFlow, Range};

use roctane::{DType, Device, Tensor};

use super::Engines;
use crate::formats::host;
use crate::network::tensor_shape;
use crate::{Error, Image, LatentRange, Model, Options, Progress, Report, Result, Scaling, VideoLatent};

/// A video VAE's decoder on a device. It plans, retries and shares a device as a [`Decoder`](crate::Decoder) does.
///
/// Time is streamed, so its memory does not grow with the length of a clip. A clip of one frame runs as a still, on
/// smaller weights that are loaded when the first comes.
pub struct VideoDecoder {
    model: Model,
    engines: Engines,
}

impl VideoDecoder {
    /// Loads the decoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self { engines: Engines::load(device, model.decoder()?, options)?, model: model.clone() })
    }

    /// As [`Decoder::dtype`](crate::Decoder::dtype).
    pub fn dtype(&self) -> DType {
        self.engines.dtype()
    }

    /// Decodes a batch of clips, and hands their frames to `sink` as they finish: each once, in order, clip after clip.
    /// The batch axis of each [`Image`] is time. The GPU waits while the sink runs.
    ///
    /// An error from the sink ends the run with that error, and a `Break` from `progress` with [`Error::Cancelled`].
    pub fn decode(
        &self,
        latent: &VideoLatent,
        mut sink: impl FnMut(Image) -> Result<()>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Report> {
        let (shapes, scalings) =
            ([latent.shape(), self.model.decoded_clip_shape(latent)?], self.model.clip_scalings(latent)?);
        let source = &mut |clip, frames| frames_of(latent, scalings, clip, frames);
        self.engines.run_on_frames(source, &mut sink, shapes, &mut progress)
    }

    /// Decodes a tensor of (batch, channels, frames, height, width), of any float type and strides, with no copy through
    /// the host. The result is row-major, has the latent's type, and counts against the device's budget.
    pub fn decode_tensor(
        &self,
        latent: &Tensor,
        range: LatentRange,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        let shape = tensor_shape("latent", latent)?;
        let shapes = [shape, self.model.decoded_clip_shape_of(shape)?];
        self.engines.run_on_device(("latent", latent), self.model.scalings(range)?, shapes, &mut progress)
    }

    /// As [`Decoder::plan`](crate::Decoder::plan), for [`decode`](Self::decode) of a latent of `shape`.
    pub fn plan(&self, shape: [usize; 5], budget: Option<usize>) -> Result<Report> {
        self.engines.plan([shape, self.model.decoded_clip_shape_of(shape)?], budget)
    }
}

/// Some frames of one of a latent's clips as a batch, with the scalings undone.
fn frames_of(latent: &VideoLatent, scalings: &[Scaling], clip: usize, frames: Range<usize>) -> Result<Image> {
    let [_, channels, length, height, width] = latent.shape();
    let (shape, pixels) = ([frames.len(), channels, height, width], height * width);
    let mut values = host::reserve(shape.iter().product()).map_err(Error::Input)?;
    for (frame, channel) in frames.flat_map(|frame| (0..channels).map(move |channel| (frame, channel))) {
        let plane = &latent.values()[((clip * channels + channel) * length + frame) * pixels..][..pixels];
        match scalings.get(channel).or(scalings.first()) {
            Some(scaling) => values.extend(plane.iter().map(|&value| scaling.undo(value))),
            None => values.extend_from_slice(plane),
        }
    }
    Image::new(values, shape)
}

impl fmt::Debug for VideoDecoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("VideoDecoder").field("model", &self.model).finish_non_exhaustive()
    }
}
