//! From clips to latents.

use std::fmt;
use std::ops::{ControlFlow, Range};

use roctane::{DType, Device, Tensor};

use super::Engines;
use crate::formats::host;
use crate::network::tensor_shape;
use crate::{Error, Image, LatentRange, Model, Options, Progress, Report, Result, VideoLatent};

/// A video VAE's encoder on a device. It streams as a [`VideoDecoder`](crate::VideoDecoder) does.
pub struct VideoEncoder {
    model: Model,
    engines: Engines,
}

impl VideoEncoder {
    /// Loads the encoder's weights, and no others, onto `device`.
    pub fn load(device: &Device, model: &Model, options: Options<'_>) -> Result<Self> {
        Ok(Self { engines: Engines::load(device, model.encoder()?, options)?, model: model.clone() })
    }

    /// As [`Decoder::dtype`](crate::Decoder::dtype).
    pub fn dtype(&self) -> DType {
        self.engines.dtype()
    }

    /// Encodes clips of `shape` (batch, channels, frames, height, width) to the mean of their posterior, in
    /// [`LatentRange::Vae`].
    ///
    /// `source` gives some frames of a clip, as an [`Image`] whose batch axis is time. It is asked in order, but from the
    /// start again if the run is retried. A side that is no multiple of [`Model::spatial_factor`] is cropped to one,
    /// about its centre. For a model with alpha, RGB is opaque.
    pub fn encode(
        &self,
        shape: [usize; 5],
        mut source: impl FnMut(usize, Range<usize>) -> Result<Image>,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(VideoLatent, Report)> {
        let shapes @ [kept, latent @ [_, channels, frames, height, width]] = self.shapes(shape)?;
        let len = latent.iter().product();
        let mut values = host::collect(len, std::iter::repeat_n(0.0, len)).map_err(Error::Input)?;
        let (pixels, mut planes) = (height * width, 0..);
        let sink = &mut |part: Image| {
            for (plane, index) in part.values().chunks_exact(pixels).zip(&mut planes) {
                let (clip, frame, channel) = (index / (channels * frames), index / channels % frames, index % channels);
                values[((clip * channels + channel) * frames + frame) * pixels..][..pixels].copy_from_slice(plane);
            }
            Ok(())
        };
        let source = &mut |clip, frames: Range<usize>| {
            let wanted = [frames.len(), shape[1], shape[3], shape[4]];
            match source(clip, frames)? {
                image if image.shape() == wanted => fitted(image, kept),
                image => Err(Error::Input(format!("the source gave frames of {:?} for {wanted:?}", image.shape()))),
            }
        };
        let report = self.engines.run_on_frames(source, sink, shapes, &mut progress)?;
        Ok((VideoLatent::new(values, latent, LatentRange::Vae)?, report))
    }

    /// As [`encode`](Self::encode), for a tensor from -1 to 1 of any float type and strides, with no copy through the
    /// host. The latent is row-major and has the clips' type.
    pub fn encode_tensor(
        &self,
        clips: &Tensor,
        mut progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<(Tensor, Report)> {
        let given = tensor_shape("clip", clips)?;
        let shapes @ [kept, _] = self.shapes(given)?;
        let crop = |clips: &Tensor, axis: usize| clips.narrow(axis, (given[axis] - kept[axis]) / 2, kept[axis]);
        let mut clips = crop(&crop(clips, 3)?, 4)?;
        if kept[1] > given[1] {
            let opaque = self.engines.device.ones(&kept, clips.dtype())?;
            self.engines.device.copy(&clips, &opaque.narrow(1, 0, given[1])?)?;
            clips = opaque;
        }
        self.engines.run_on_device(("clip", &clips), &[], shapes, &mut progress)
    }

    /// As [`Decoder::plan`](crate::Decoder::plan), for [`encode`](Self::encode) of clips of `shape`.
    pub fn plan(&self, shape: [usize; 5], budget: Option<usize>) -> Result<Report> {
        self.engines.plan(self.shapes(shape)?, budget)
    }

    /// The clips' shape as the network takes it, and the latent's.
    fn shapes(&self, given: [usize; 5]) -> Result<[[usize; 5]; 2]> {
        let (latent, network) = (self.model.encoded_clip_shape(given)?, &self.model.encoder()?.network);
        Ok([[given[0], network.in_channels, given[2], latent[3] * network.factor, latent[4] * network.factor], latent])
    }
}

/// Crops frames, and gives them the alpha that they lack.
fn fitted(image: Image, [_, channels, _, height, width]: [usize; 5]) -> Result<Image> {
    let [frames, given, ..] = image.shape();
    let image = if image.shape()[2..] == [height, width] { image } else { image.centre_crop(height, width)? };
    if given == channels {
        return Ok(image);
    }
    let (shape, alpha) = ([frames, channels, height, width], std::iter::repeat_n(1.0, height * width));
    let values =
        image.values().chunks_exact(given * height * width).flat_map(|rgb| rgb.iter().copied().chain(alpha.clone()));
    Ok(Image::from_finite(host::collect(shape.iter().product(), values).map_err(Error::Input)?, shape))
}

impl fmt::Debug for VideoEncoder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("VideoEncoder").field("model", &self.model).finish_non_exhaustive()
    }
}
