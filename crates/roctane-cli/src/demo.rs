//! `roctane demo`: a picture with nothing installed.

use std::env;
use std::path::PathBuf;

use roctane::{Device, DeviceOptions, Selector, WeightFile};
use roctane_vae::{Decoder, Latent, LatentRange, Model, Options, Precision, WriteOptions};

use crate::output::{self, Output, Protected};
use crate::{Result, decode, terminal};

const WEIGHTS: &[u8] = include_bytes!("../demo/mini-kl/diffusion_pytorch_model.safetensors");
const CONFIG: &str = include_str!("../demo/mini-kl/config.json");
const LATENT: &[u8] = include_bytes!("../demo/photo.latent.safetensors");

const SIMULATOR: &str = "sim:gfx1100";

#[derive(clap::Args)]
pub struct Args {
    /// A .png, .jpg, .webp or .safetensors file
    #[arg(long, default_value = "demo.png")]
    out: PathBuf,

    /// Print what ran as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, selector: Option<Selector>) -> Result {
    let model = Model::from_weights(WeightFile::from_memory("the demo model", WEIGHTS)?, Some(CONFIG))?;
    let latent = Latent::from_safetensors(&WeightFile::from_memory("the demo latent", LATENT)?, LatentRange::Vae)?;
    output::check_json(&args.out, args.json)?;
    let output = Output::new(&args.out, &model.decoded_shape(&latent)?, WriteOptions::new(), &Protected::default())?;

    let device = open(selector)?;
    // The simulator is several times faster at f32 than at the matrix units' types.
    let decoder = Decoder::load(&device, &model, Options::new().precision(Precision::F32))?;
    decode::stills(&device, &decoder, &latent, output)?.show(None, args.json)
}

/// A device that the user named is never replaced.
fn open(selector: Option<Selector>) -> Result<Device> {
    let named = selector.clone().or_else(|| env::var("ROCTANE_DEVICE").ok()?.parse().ok());
    match Device::open(selector.into_iter().fold(DeviceOptions::new(), DeviceOptions::device)) {
        Err(roctane::Error::NoGpu { .. }) if named.unwrap_or_default() == Selector::Auto => {
            terminal::say(format_args!(
                "no GPU can be used, so the demo runs on the CPU, as {SIMULATOR}; `roctane doctor` says why"
            ));
            Ok(Device::open(DeviceOptions::new().device(SIMULATOR.parse()?))?)
        }
        device => Ok(device?),
    }
}
