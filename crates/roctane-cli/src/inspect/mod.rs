//! `roctane inspect`: what a file is, and what a run with it would need.

mod latent;
mod model;
mod needs;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use roctane::{DeviceOptions, WeightFile};
use roctane_vae::{ClipReader, Model, VideoLatent};
use serde_json::{Map, Value};

use crate::args::{self, Compute, Size};
use crate::decode::Range;
use crate::network::{Extent, Source};
use crate::output::has_extension;
use crate::{Result, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A model as `decode` takes it, a latent, a picture or a clip
    file: PathBuf,

    /// For a latent: check it against this VAE, and plan its decode on the device
    #[arg(long, conflicts_with = "size")]
    model: Option<PathBuf>,

    /// For a model: plan a run at this size on the device, as SIDE or WIDTHxHEIGHT
    #[arg(long)]
    size: Option<Size>,

    #[command(flatten)]
    extent: Extent,

    #[command(flatten)]
    range: Range,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: Compute,
}

/// Facts, which people get as each is found, and programs at the end.
struct Facts(Option<Map<String, Value>>);

impl Facts {
    fn add(&mut self, key: &str, value: impl Into<Value>, text: impl Display) -> Result {
        match &mut self.0 {
            Some(object) => Ok(_ = object.insert(key.into(), value.into())),
            None => terminal::print(format_args!("{:<16} {text}", key.trim_end_matches("_bytes").replace('_', " "))),
        }
    }

    fn plain(&mut self, key: &str, value: impl Into<Value> + Display) -> Result {
        let text = value.to_string();
        self.add(key, value, text)
    }

    /// Of four axes or five.
    fn shape(&mut self, key: &str, shape: &[usize]) -> Result {
        let frames = if shape.len() == 5 { "frames, " } else { "" };
        self.add(key, shape, format_args!("{shape:?}: batch, channels, {frames}height, width"))
    }
}

enum Kind {
    Latent,
    Pixels,
    Model,
}

impl Kind {
    /// A file of tensors is told by what it holds, and any other by its name.
    fn of(path: &Path) -> Self {
        if let Ok(file) = WeightFile::open(path) {
            return match file.names().len() {
                1 if file.info("image").is_some() => Self::Pixels,
                count if count <= 1 || file.info("latent_tensor").is_some() => Self::Latent,
                _ => Self::Model,
            };
        }
        match path {
            _ if has_extension(path, &["npy", "latent"]) => Self::Latent,
            _ if has_extension(path, &["png", "jpg", "jpeg", "webp", "y4m"]) => Self::Pixels,
            _ if path.is_dir() && Model::open(path).is_err() && ClipReader::open(path, None).is_ok() => Self::Pixels,
            _ => Self::Model,
        }
    }
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let mut facts = Facts(args.json.then(Map::new));
    let name = args.file.display();
    let planned = match (Kind::of(&args.file), &args.model, args.size) {
        (Kind::Latent, model, None) => {
            latent::describe(&VideoLatent::read(&args.file, args.range.of_latents())?, &mut facts)?;
            match model {
                Some(model) => {
                    let model = args.range.apply(args::open_model(model)?)?;
                    let shape = latent::check(&args.file, args.range.of_latents(), &model, &mut facts)?;
                    Some((Source::Decoder(model), shape))
                }
                None => None,
            }
        }
        (Kind::Model, None, size) => {
            let source = model::describe(&args.file, &args.range, &mut facts)?;
            size.map(|size| source.input_shape(size, args.extent)).transpose()?.map(|shape| (source, shape))
        }
        (Kind::Pixels, None, None) => {
            let clip = ClipReader::open(&args.file, None)?;
            facts.plain("kind", "pixels")?;
            facts.shape("shape", &clip.shape())?;
            if let Some((frames, seconds)) = clip.frame_rate().map(|rate| rate.ratio()) {
                facts.plain("fps", f64::from(frames) / f64::from(seconds))?;
            }
            None
        }
        (_, Some(_), _) => return Err(format!("--model is for a latent, which {name} is not").into()),
        _ => return Err(format!("--size is for a model, which {name} is not").into()),
    };
    if let Some((source, shape)) = planned {
        needs::describe(&source, &shape, &args.compute, options, &mut facts)?;
    }
    facts.0.map_or(Ok(()), |object| terminal::print(Value::Object(object)))
}
