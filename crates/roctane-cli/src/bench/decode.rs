//! `roctane bench decode`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use roctane::{ByteSize, DeviceOptions};
use roctane_vae::{Decoder, Latent, LatentRange, Model, Report};
use serde_json::{Value, json};

use super::seeded;
use super::timing::{median, timed};
use crate::args::{self, Compute};
use crate::summary::report_json;
use crate::{Result, terminal};

/// No image may have more values than this, so a larger batch is refused before its latent is made.
const MAX_PIXELS: usize = 1 << 28;

#[derive(clap::Parser)]
pub struct Args {
    /// The VAE [default: Stable Diffusion's, with seeded weights]
    #[arg(long)]
    model: Option<PathBuf>,

    /// Image sizes in pixels, each SIDE or WIDTHxHEIGHT
    #[arg(long, value_delimiter = ',', default_value = "512,1024")]
    size: Vec<Size>,

    /// Images in each decode
    #[arg(long, default_value = "1")]
    batch: NonZeroUsize,

    /// Timed decodes after the first, of which the median is reported
    #[arg(long, default_value = "7")]
    runs: NonZeroUsize,

    #[command(flatten)]
    compute: Compute,
}

#[derive(Clone, Copy)]
struct Size {
    width: usize,
    height: usize,
}

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let side =
            |side: &str| side.trim().parse().map(NonZeroUsize::get).or(Err("give a size such as 1024 or 1280x720"));
        let (width, height) = text.split_once(['x', 'X']).unwrap_or((text, text));
        Ok(Self { width: side(width)?, height: side(height)? })
    }
}

/// Times are in seconds.
struct Row {
    size: Size,
    first: f64,
    host_to_host: f64,
    report: Report,
}

pub fn run(args: Args, options: DeviceOptions, as_json: bool) -> Result {
    let model = args.model.as_deref().map(args::open_model).transpose()?;
    let device = args.compute.open(options)?;
    let model = model.map_or_else(seeded::stable_diffusion, Ok)?;
    let latents = args.size.iter().map(|&size| latent(&model, size, args.batch.get())).collect::<Result<Vec<_>>>()?;
    let (load, decoder) = timed(&device, || Decoder::load(&device, &model, args.compute.load_options()))?;
    if !as_json {
        terminal::print(format_args!("{device}: loaded in {:.1} ms; batch of {}", load * 1e3, args.batch))?;
        terminal::print(line(["size", "dtype", "first", "host to host", "peak", "tiles", "matrix"]))?;
    }

    let mut rows = Vec::new();
    for (&size, latent) in args.size.iter().zip(&latents) {
        // What an earlier size left in the allocator's cache is no part of this one's peak.
        device.release_cache();
        let (first, (_, report)) = timed(&device, || decoder.decode(latent))?;
        let host_to_host = median(&device, args.runs, || decoder.decode(latent))?;
        let row = Row { size, first, host_to_host, report };
        if !as_json {
            terminal::print(row.line())?;
        }
        rows.push(row.json());
    }
    if as_json {
        terminal::print(json!({
            "device": device.selector().to_string(),
            "chip": device.chip().name(),
            "batch": args.batch,
            "runs": args.runs,
            "load_seconds": load,
            "sizes": rows,
        }))?;
    }
    Ok(())
}

fn latent(model: &Model, Size { width, height }: Size, batch: usize) -> Result<Latent> {
    let factor = model.spatial_factor();
    if !width.is_multiple_of(factor) || !height.is_multiple_of(factor) {
        return Err(
            format!("this model's images have sides that are multiples of {factor}, not {width}x{height}").into()
        );
    }
    if batch.saturating_mul(width).saturating_mul(height) > MAX_PIXELS {
        return Err(format!("{batch} images of {width}x{height} are past the limit of {MAX_PIXELS} pixels").into());
    }
    let shape = [batch, model.latent_channels(), height / factor, width / factor];
    // Uniform values within this bound have a variance of one.
    let values = seeded::uniform(0, 3_f32.sqrt()).take(shape.iter().product());
    let latent = Latent::new(values.collect(), shape, LatentRange::Vae)?;
    model.decoded_shape(&latent)?;
    Ok(latent)
}

impl Row {
    fn line(&self) -> String {
        let Report { dtype, tiles, peak_bytes, matrix, .. } = self.report;
        let time = |seconds: f64| format!("{:.1} ms", seconds * 1e3);
        line([
            &format!("{}x{}", self.size.width, self.size.height),
            dtype.name(),
            &time(self.first),
            &time(self.host_to_host),
            &ByteSize(peak_bytes).to_string(),
            &tiles.to_string(),
            matrix,
        ])
    }

    fn json(&self) -> Value {
        let mut object = report_json(&self.report);
        object["width"] = self.size.width.into();
        object["height"] = self.size.height.into();
        object["first_seconds"] = self.first.into();
        object["host_to_host_seconds"] = self.host_to_host.into();
        object
    }
}

fn line([size, dtype, first, host_to_host, peak, tiles, matrix]: [&str; 7]) -> String {
    format!("{size:<11} {dtype:<5} {first:>12} {host_to_host:>13} {peak:>11} {tiles:>6}  {matrix}")
}
