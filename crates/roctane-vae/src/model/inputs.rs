//! Checks a latent or an image against a model, and brings it to the form that the network takes.

use std::borrow::Cow;
use std::path::Path;
use std::slice;

use super::Model;
use super::patches::{self, FLUX2_CHANNELS, PATCH};
use super::range::SamplerRange;
use crate::graph::Network;
use crate::{Error, Image, Latent, LatentRange, Result, Scaling, formats};

/// The channels of Stable Diffusion, and then of the two FLUX families.
const FAMILIES: [usize; 3] = [4, 16, FLUX2_CHANNELS];

impl Model {
    /// As [`Latent::read`], but a latent whose image would be too large is refused by its header, and not read.
    pub fn read_latent(&self, path: impl AsRef<Path>, range: LatentRange) -> Result<Latent> {
        let stated = formats::stated_shape(path.as_ref()).and_then(|shape| formats::nchw("latent", &shape).ok());
        let plain = stated.map(|shape| if self.is_packed(shape) { patches::unpacked_shape(shape) } else { shape });
        if let Some(shape) = plain.filter(|shape| shape[1] == self.latent_channels()) {
            self.decoded_shape_of(shape)?;
        }
        Latent::read(path, range)
    }

    /// The shape of the image that `latent` decodes to, or why this model cannot decode it.
    pub fn decoded_shape(&self, latent: &Latent) -> Result<[usize; 4]> {
        Ok(self.check_latent(latent)?.0)
    }

    /// The shape of the latent that `image` encodes to, or why this model cannot encode it.
    pub fn encoded_shape(&self, image: &Image) -> Result<[usize; 4]> {
        self.encoded_shape_of(image.shape())
    }

    pub(crate) fn decoded_shape_of(&self, shape @ [batch, channels, height, width]: [usize; 4]) -> Result<[usize; 4]> {
        let Network { in_channels, out_channels, factor, .. } = self.decoder()?.network;
        if channels != in_channels {
            return Err(self.mismatch(shape));
        }
        let shape = [batch, out_channels, height.saturating_mul(factor), width.saturating_mul(factor)];
        formats::value_count(&shape).map_err(|problem| Error::Input(format!("the image is too large: {problem}")))?;
        Ok(shape)
    }

    pub(crate) fn encoded_shape_of(&self, [batch, channels, height, width]: [usize; 4]) -> Result<[usize; 4]> {
        let Network { in_channels, out_channels, factor, .. } = self.encoder()?.network;
        let path = self.path.display();
        if channels != in_channels {
            Err(Error::Input(format!(
                "the image has {channels} channels, but {path} takes {in_channels} \
                 (its shape is read as batch, channels, height, width)"
            )))
        } else if height.min(width) < factor {
            Err(Error::Input(format!("the image is {width}x{height}, but {path} needs at least {factor}x{factor}")))
        } else {
            Ok([batch, out_channels, height / factor, width / factor])
        }
    }

    /// The image's shape, and `latent` as the decoder takes it.
    pub(crate) fn decoder_input<'a>(&self, latent: &'a Latent) -> Result<([usize; 4], Cow<'a, Latent>)> {
        let (shape, scalings) = self.check_latent(latent)?;
        let mut input = Cow::Borrowed(latent);
        if self.is_normalised_in_patches(latent) {
            if patches::seem_unnormalised(latent.values(), &scalings) {
                tracing::warn!(
                    "the latent's values are nearer in size to the VAE's range than to the sampler's; if it comes from \
                     FLUX.2 Klein or from an encoder, leave out --scaled"
                );
            }
            input = Cow::Owned(patches::pack(latent, &[])?);
        }
        let [_, _, height, width] = input.shape();
        if !scalings.is_empty() {
            let planes = input.values().chunks_exact(height * width).zip(scalings.iter().cycle());
            let values = planes.flat_map(|(plane, scaling)| plane.iter().map(|&value| scaling.undo(value)));
            let values = formats::host::collect(latent.values().len(), values).map_err(Error::Input)?;
            input = Cow::Owned(Latent::new(values, input.shape(), LatentRange::Vae)?);
        }
        if self.is_packed(input.shape()) {
            input = Cow::Owned(patches::unpack(&input)?);
        }
        Ok((shape, input))
    }

    /// What to undo so that the decoder takes a latent in `range`: nothing, one scaling, or one for each channel.
    pub(crate) fn scalings(&self, range: LatentRange) -> Result<&[Scaling]> {
        let channels = self.latent_channels();
        let refuse = |problem| Error::file(&self.path, problem);
        let scalings = match &self.range {
            SamplerRange::Unnamed(problem) => return Err(refuse(problem.clone())),
            SamplerRange::Native(_) | SamplerRange::Converted(_) | SamplerRange::Preview(_)
                if range == LatentRange::Sampler =>
            {
                &[][..]
            }
            SamplerRange::Preview(Some(scalings)) => scalings.as_slice(),
            SamplerRange::Preview(None) => {
                return Err(refuse(
                    "this TAEHV takes the sampler's range, and lacks the statistics that would bring a latent to it; \
                     add --scaled if the latent is in that range, or decode it with the full VAE"
                        .into(),
                ));
            }
            SamplerRange::Native(scaling) => scaling.as_slice(),
            SamplerRange::Converted(scaling) => slice::from_ref(scaling),
            _ if range == LatentRange::Vae => &[],
            SamplerRange::Scaled(scaling) => slice::from_ref(scaling),
            SamplerRange::Normalised(scalings) => scalings,
            SamplerRange::Unknown => return Err(Error::UnknownScaling { path: self.path.clone(), channels }),
            SamplerRange::Doubtful(problem) => return Err(refuse(problem.clone())),
            SamplerRange::Packed(_) => {
                return Err(refuse(
                    "this VAE's sampler normalises 2x2 patches, which can be undone only for a Latent with even sides; \
                     any other is most likely in the decoder's range already, so leave out --scaled"
                        .into(),
                ));
            }
        };
        match scalings.first().and_then(|scaling| scaling.channels) {
            Some(_) if self.is_video() => Err(refuse(format!(
                "the scaling that was named is an image model's, but this is {}; leave it out",
                self.family()
            ))),
            Some(family) if family != channels => Err(refuse(format!(
                "its latents have {channels} channels, but the scaling that was named is of a family with {family}; \
                 name this model's family, or give its numbers"
            ))),
            _ => Ok(scalings),
        }
    }

    /// The image's shape, and the scalings to undo.
    fn check_latent(&self, latent: &Latent) -> Result<([usize; 4], Cow<'_, [Scaling]>)> {
        self.check_axes(latent)?;
        if let (SamplerRange::Packed(norm), true) = (&self.range, self.is_normalised_in_patches(latent)) {
            let scalings = norm.scalings(self.decoder()?, self.latent_channels())?;
            return Ok((self.decoded_shape_of(latent.shape())?, scalings.into()));
        }
        if self.is_packed(latent.shape()) && (latent.from_comfy || latent.range() == LatentRange::Sampler) {
            let scalings = match &self.range {
                SamplerRange::Packed(norm) => norm.scalings(self.decoder()?, self.latent_channels())?,
                _ => Vec::new(),
            };
            return Ok((self.decoded_shape_of(patches::unpacked_shape(latent.shape()))?, scalings.into()));
        }
        let shape = self.decoded_shape_of(latent.shape())?;
        if latent.from_comfy && self.range == SamplerRange::Native(None) {
            let remedy = match self.latent_channels() {
                4 => "name its family with --scaling (sd15 or sdxl) or Model::with_scaling",
                16 => "name its family with --scaling (sd3 or flux1) or Model::with_scaling",
                _ => "decode it with the full VAE",
            };
            let cause = "this tiny autoencoder takes the sampler's range, but a ComfyUI latent is in a full VAE's";
            return Err(Error::file(&self.path, format!("{cause}; {remedy}")));
        }
        Ok((shape, self.scalings(latent.range())?.into()))
    }

    /// A FLUX pipeline's (batch, patches, values) has three axes too, and its batch may be as large as the channels.
    fn check_axes(&self, latent: &Latent) -> Result<()> {
        let (shape @ [_, channels, height, width], own) = (latent.shape(), self.latent_channels());
        let may_be_lists = latent.lacks_batch && latent.range() == LatentRange::Sampler && self.is_patch(width);
        if may_be_lists && (channels == own || self.is_packed(shape)) {
            return Err(Error::Input(format!(
                "the latent's shape {:?} is ambiguous: it may be one image's channels, height and width, or \
                 {channels} of the lists of patches that diffusers' FLUX pipelines return; save it with a batch axis, \
                 after unpacking any lists as their `_unpack_latents` does",
                [channels, height, width]
            )));
        }
        Ok(())
    }

    /// Whether a patch of this model's latents, in a FLUX pipeline's list, has `count` values.
    fn is_patch(&self, count: usize) -> bool {
        let own = self.latent_channels();
        count == PATCH * own && FAMILIES[1..].contains(&own)
    }

    /// Whether it has the decoder's channels, but still the normalisation of FLUX.2's sampler, as FIBO 2 returns it.
    fn is_normalised_in_patches(&self, latent: &Latent) -> bool {
        let [_, channels, height, width] = latent.shape();
        matches!((&self.range, latent.range()), (SamplerRange::Packed(_), LatentRange::Sampler))
            && channels == self.latent_channels()
            && (height | width).is_multiple_of(2)
    }

    fn is_packed(&self, [_, channels, ..]: [usize; 4]) -> bool {
        let own = self.latent_channels();
        let packs =
            matches!((&self.range, own), (SamplerRange::Packed(_), _) | (SamplerRange::Native(_), FLUX2_CHANNELS));
        packs && channels == PATCH * own
    }

    /// Why a latent does not have the decoder's channels. FLUX's own latents come in two other forms.
    fn mismatch(&self, shape @ [batch, channels, height, width]: [usize; 4]) -> Error {
        let own = self.latent_channels();
        if self.is_video() {
            self.foreign_latent(channels)
        } else if self.is_packed(shape) {
            Error::Input(format!(
                "the latent has {channels} channels, so it is packed in 2x2 patches as FLUX.2's sampler leaves it; \
                 add --scaled, or in Rust decode it as a Latent in LatentRange::Sampler"
            ))
        } else if (own, channels) == (FLUX2_CHANNELS, PATCH * FLUX2_CHANNELS) {
            let problem =
                "FLUX.2's packed latents need the VAE's batch norm, which this file lacks or --scaling replaced";
            Error::file(&self.path, problem)
        } else if batch == 1 && self.is_patch(width) && !FAMILIES.contains(&channels) {
            Error::Input(format!(
                "the latent has the shape {:?}, but needs {own} channels, a height and a width; if it is the list of \
                 patches that diffusers' FLUX pipelines return, unpack it first, as their `_unpack_latents` does",
                [channels, height, width]
            ))
        } else {
            Error::Channels { latent: channels, model: own, path: self.path.clone() }
        }
    }
}
