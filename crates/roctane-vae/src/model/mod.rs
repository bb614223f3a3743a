//! A VAE's files, recognised and checked without a device.

mod catalog;
mod comfy;
mod config;
mod families;
mod foreign;
mod h3;
mod half;
#[cfg(feature = "hub")]
mod hub;
mod inputs;
pub(crate) mod int8;
mod kl;
mod locate;
mod ltx;
mod patches;
mod range;
mod rrdb;
mod srvgg;
mod store;
mod taehv;
mod tiny;
mod upscaler;
mod video;
mod wan;

use std::fmt;
use std::path::{Path, PathBuf};

use roctane::WeightFile;

use self::config::Config;
pub(crate) use self::half::{Half, Weights};
use self::range::SamplerRange;
use self::store::Store;
pub use self::upscaler::UpscalerModel;
use self::video::Traits;
use crate::error::list;
use crate::{Error, Progress, Result, Scaling};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Side {
    Decoder,
    Encoder,
}

impl fmt::Display for Side {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Decoder { "decoder" } else { "encoder" })
    }
}

/// A VAE whose headers and config have been read and checked: an AutoencoderKL (Stable Diffusion 1 to 3, SDXL, FLUX),
/// a tiny autoencoder, or a [video VAE](Self::is_video). It holds no weights and needs no device. Clones share the open files.
#[derive(Clone)]
pub struct Model {
    path: PathBuf,
    /// Or why there is none, so that a fault in one half does not keep the other from working.
    decoder: std::result::Result<Half, String>,
    encoder: std::result::Result<Half, String>,
    range: SamplerRange,
    /// Of a family whose latents have an axis of frames.
    video: Option<Traits>,
}

impl Model {
    /// Opens a safetensors, GGUF or `torch.save` file (a lone VAE or a whole checkpoint), a diffusers folder, or a
    /// pipeline folder. Nothing in a pickle is ever run.
    ///
    /// With the `hub` feature, an `owner/name` that is no local path is fetched from the Hugging Face Hub.
    pub fn open(source: impl AsRef<Path>) -> Result<Self> {
        Self::open_with_progress(source, |_| {})
    }

    /// As [`open`](Self::open), and reports the bytes of each file that it downloads.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    pub fn open_with_progress(source: impl AsRef<Path>, progress: impl FnMut(Progress)) -> Result<Self> {
        let source = source.as_ref();
        #[cfg(feature = "hub")]
        let source = &hub::resolve(source, &mut { progress })?;
        let (stores, config) = store::open(source)?;
        Self::recognise(&stores, config)
    }

    /// Takes weights that are already open or in memory, and the text of their `config.json` if they have one.
    pub fn from_weights(weights: WeightFile, config: Option<&str>) -> Result<Self> {
        let config = config.map(Config::parse).transpose().map_err(|problem| Error::file(weights.path(), problem))?;
        Self::recognise(&[Store::single(weights)], config)
    }

    /// Sets how latents in the [sampler's range](crate::LatentRange) are scaled, in place of what the config says. A lone
    /// file cannot tell: Stable Diffusion 1.5 and SDXL differ in nothing else, and nor do SD3 and FLUX.1.
    ///
    /// A model that [uses the sampler's range](Self::uses_sampler_range) needs no scaling for those latents. There it
    /// says that latents in the VAE's range are a full VAE's, to be scaled before they are decoded.
    #[must_use]
    pub fn with_scaling(self, scaling: Scaling) -> Self {
        let range = match self.range {
            SamplerRange::Native(_) => SamplerRange::Native(Some(scaling.reversed())),
            SamplerRange::Converted(_) => SamplerRange::Converted(scaling.reversed()),
            SamplerRange::Preview(_) | SamplerRange::Unnamed(_) => {
                SamplerRange::Preview(Some(vec![scaling.reversed()]))
            }
            _ => SamplerRange::Scaled(scaling),
        };
        Self { range, ..self }
    }

    /// Whether the model's own latents are in the sampler's range, as those of the tiny autoencoders are unless
    /// their file holds a scale.
    pub fn uses_sampler_range(&self) -> bool {
        matches!(self.range, SamplerRange::Native(_) | SamplerRange::Preview(_))
    }

    /// Whether it is a tiny autoencoder, and no AutoencoderKL.
    pub fn is_tiny(&self) -> bool {
        self.either_half().is_some_and(|(_, half)| half.network.is_tiny())
    }

    /// What the encoder's result must have undone, to be in the range of the model's latents.
    pub(crate) fn encoder_scaling(&self) -> Option<Scaling> {
        if let SamplerRange::Converted(scaling) = self.range { Some(scaling.reversed()) } else { None }
    }

    /// The channels of this model's latents.
    pub fn latent_channels(&self) -> usize {
        self.either_half().map_or(0, |(side, half)| match side {
            Side::Decoder => half.network.in_channels,
            Side::Encoder => half.network.out_channels,
        })
    }

    /// The image pixels along one side of a latent pixel: 8 for most models.
    pub fn spatial_factor(&self) -> usize {
        self.either_half().map_or(1, |(_, half)| half.network.factor)
    }

    pub(crate) fn decoder(&self) -> Result<&Half> {
        self.decoder.as_ref().map_err(|problem| Error::file(&self.path, problem))
    }

    pub(crate) fn encoder(&self) -> Result<&Half> {
        self.encoder.as_ref().map_err(|problem| Error::file(&self.path, problem))
    }

    /// Opening succeeds only with at least one half.
    fn either_half(&self) -> Option<(Side, &Half)> {
        let decoder = self.decoder.as_ref().map(|half| (Side::Decoder, half));
        decoder.or(self.encoder.as_ref().map(|half| (Side::Encoder, half))).ok()
    }

    /// `stores` has one entry, or the decoder's and then the encoder's.
    fn recognise(stores: &[Store], config: Option<Config>) -> Result<Self> {
        let (first, last) = (&stores[0], &stores[stores.len() - 1]);
        let refuse = |problem: String| Error::file(&first.path, problem);
        let has_config = config.is_some();
        let config = config.unwrap_or_default();
        let mut video = None;
        let mut half = |store: &Store, side| {
            Some(families::describe(store, side, &config)?.map(|(network, traits)| {
                video = video.take().or(traits);
                Half::new(network, store)
            }))
        };
        let absent = |side| Err(format!("it holds no {side}; name a file or folder that has the VAE's {side} too"));
        let (decoder, encoder) = match (half(first, Side::Decoder), half(last, Side::Encoder)) {
            (Some(Err(problem)), _) | (None, Some(Err(problem))) => return Err(refuse(problem)),
            (None, None) => return Err(refuse(config.check_class().err().unwrap_or_else(|| no_vae(first)))),
            (decoder, encoder) => (decoder.unwrap_or(absent(Side::Decoder)), encoder.unwrap_or(absent(Side::Encoder))),
        };
        if let (Ok(decoder), Ok(encoder)) = (&decoder, &encoder)
            && let [made, taken] = [decoder, encoder].map(|half| half.network.time_factor)
            && made != taken
        {
            return Err(refuse(format!("its decoder resamples time by {made}, but its encoder by {taken}")));
        }
        let mut model = Self { path: first.path.clone(), decoder, encoder, range: SamplerRange::Unknown, video };
        if model.is_video() && model.is_tiny() {
            model.range = taehv::unnamed_range(model.latent_channels());
        } else if let Some(traits) = &model.video {
            model.range = traits.range(model.latent_channels()).map_err(refuse)?;
        } else if let Some((_, half)) = model.either_half() {
            model.range = SamplerRange::read(first, &config, &half.network, model.latent_channels()).map_err(refuse)?;
        }
        if !has_config && model.either_half().is_some_and(|(_, half)| kl::has_unusual_widths(&half.network)) {
            let (path, groups) = (model.path.display(), kl::USUAL_GROUPS);
            tracing::warn!(
                "{path} has no config.json and is no published VAE; taking its norms to have {groups} groups"
            );
        }
        Ok(model)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Model").field("path", &self.path).finish_non_exhaustive()
    }
}

fn no_vae(store: &Store) -> String {
    let catalog = &store.catalog;
    if !upscaler::find(catalog).is_empty() {
        return match UpscalerModel::recognise(store) {
            Err(Error::File { problem, .. }) => format!("this is an upscaler, and one that cannot be run: {problem}"),
            _ => "this is an upscaler, not a VAE; use `roctane upscale` or UpscalerModel".into(),
        };
    }
    let names: Vec<_> = catalog.0.keys().take(3).collect();
    format!(
        "this is no VAE that we know: none of its {} tensors ({}) is a decoder's or an encoder's; \
         a checkpoint with no VAE inside needs the VAE's own file",
        catalog.0.len(),
        list(&names, ", ")
    )
}
