//! VAE models, their file formats and exact tiling on Roctane.
//!
//! A [`Model`], a [`Latent`] and an [`Image`] live on the host, and are checked in full before a device is needed.
//! A [`Decoder`] or an [`Encoder`] is one half of a model on a device. A [`VideoDecoder`] and a [`VideoEncoder`] stream
//! clips through it. An [`Upscaler`] runs an [`UpscalerModel`] in the same way.
//!
//! ```no_run
//! use roctane::{Device, DeviceOptions};
//! use roctane_vae::{Decoder, Latent, LatentRange, Model, Options};
//!
//! let model = Model::open("sdxl_vae.safetensors")?;
//! let latent = Latent::read("ComfyUI_00001_.latent", LatentRange::Vae)?;
//! let device = Device::open(DeviceOptions::new())?;
//! let (image, _report) = Decoder::load(&device, &model, Options::new())?.decode(&latent)?;
//! image.write("image.safetensors")?;
//! # Ok::<(), roctane_vae::Error>(())
//! ```
//!
//! # Cargo features
//! - `pictures`: images and clips are read and written as PNG, JPEG and WebP.
//! - `hub`: [`Model::open`] takes the name of a Hugging Face repository.

#[doc(hidden)]
pub mod any;
mod clip;
mod decoder;
mod encoder;
mod error;
mod formats;
mod graph;
mod image;
mod latent;
mod model;
mod network;
mod options;
mod report;
mod scaling;
mod tiling;
mod upscaler;
mod video;

pub use self::clip::{ClipReader, ClipWriter, FrameRate, WriteOptions};
pub use self::decoder::Decoder;
pub use self::encoder::Encoder;
pub use self::error::{Error, Result};
pub use self::formats::output::discard_unfinished_files;
pub use self::image::Image;
pub use self::latent::{Latent, LatentRange, VideoLatent};
pub use self::model::{Model, UpscalerModel};
pub use self::options::{Options, Padding, Precision, Progress};
pub use self::report::{AlgorithmUse, Report};
pub use self::scaling::Scaling;
pub use self::upscaler::Upscaler;
pub use self::video::{VideoDecoder, VideoEncoder};
