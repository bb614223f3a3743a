//! `roctane bench decode`, `encode` and `upscale`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use roctane::{ByteSize, Device, DeviceOptions};
use roctane_vae::{Report, UpscalerModel};
use serde_json::{Value, json};

use super::seeded::{self, Direction};
use super::timing::{median, timed};
use crate::args::{self, Compute, Size};
use crate::network::{Extent, Network, Source};
use crate::summary::report_json;
use crate::{Result, terminal};

#[derive(clap::Parser)]
pub struct Args {
    /// The model [default: Stable Diffusion's VAE, with seeded weights]
    #[arg(long)]
    model: Option<PathBuf>,

    /// Image sizes in pixels, each SIDE or WIDTHxHEIGHT
    #[arg(long, value_delimiter = ',', default_value = "512,1024")]
    size: Vec<Size>,

    #[command(flatten)]
    extent: Extent,

    /// Timed runs after the first, of which the median is reported
    #[arg(long, default_value = "7")]
    runs: NonZeroUsize,

    /// Time only the runs between tensors on the device, or only those from host to host
    #[arg(long, value_name = "WAY")]
    only: Option<Way>,

    #[command(flatten)]
    compute: Compute,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Way {
    Device,
    Host,
}

#[derive(Clone, Copy)]
pub enum Job {
    Decode,
    Encode,
    Upscale,
}

/// The runs of one way. Times are in seconds.
struct Timing {
    first: f64,
    median: f64,
    report: Report,
}

/// It has at least one of the two. A run on the device has its input and its result in its peak.
struct Row {
    size: Size,
    on_device: Option<Timing>,
    host_to_host: Option<Timing>,
}

pub fn run(job: Job, args: Args, options: DeviceOptions, as_json: bool) -> Result {
    let source = match (job, args.model.as_deref()) {
        (Job::Decode, Some(path)) => Source::Decoder(args::open_model(path)?),
        (Job::Encode, Some(path)) => Source::Encoder(args::open_model(path)?),
        (Job::Upscale, Some(path)) => Source::Upscaler(UpscalerModel::open(path)?),
        (Job::Decode, None) => Source::Decoder(seeded::stable_diffusion(Direction::Decode)?),
        (Job::Encode, None) => Source::Encoder(seeded::stable_diffusion(Direction::Encode)?),
        (Job::Upscale, None) => return Err("bench upscale needs --model".into()),
    };
    let shapes = args.size.iter().map(|&size| source.input_shape(size, args.extent)).collect::<Result<Vec<_>>>()?;
    let device = args.compute.open(options)?;
    let (load, network) = timed(&device, || source.load(&device, args.compute.load_options()))?;
    if !as_json {
        terminal::print(format_args!("{device}: loaded in {:.1} ms; batch of {}", load * 1e3, args.extent.batch))?;
        let titles = ["size", "dtype", "first", "on device", "host to host", "peak", "tiles", "TFLOP", "matrix"];
        terminal::print(line(titles))?;
    }

    let mut rows = Vec::new();
    for (&size, shape) in args.size.iter().zip(shapes) {
        let row = measure(&device, &network, size, &shape, &args)?;
        if !as_json {
            terminal::print(row.line())?;
        }
        rows.push(row.json());
    }
    if as_json {
        terminal::print(json!({
            "device": device.selector().to_string(),
            "chip": device.chip().name(),
            "batch": args.extent.batch,
            "frames": args.extent.frames,
            "runs": args.runs,
            "load_seconds": load,
            "sizes": rows,
        }))?;
    }
    Ok(())
}

fn measure(device: &Device, network: &Network, size: Size, shape: &[usize], args: &Args) -> Result<Row> {
    let time = |run: &dyn Fn() -> roctane_vae::Result<Report>| -> Result<Timing> {
        // What earlier runs left in the allocator's cache is no part of this one's peak.
        device.release_cache();
        let (first, report) = timed(device, run)?;
        Ok(Timing { first, median: median(device, args.runs, run)?, report })
    };
    let (bound, mut row) = (network.input_bound(), Row { size, on_device: None, host_to_host: None });
    // Made first, so that a host which cannot hold it fails at once.
    let on_host =
        (args.only != Some(Way::Device)).then(|| network.input(shape, seeded::uniform(0, bound))).transpose()?;
    if args.only != Some(Way::Host) {
        let input = device.uniform(shape, (-bound).into(), bound.into(), 0, network.dtype())?;
        row.on_device = Some(time(&|| network.run_on_device(&input))?);
    }
    row.host_to_host = on_host.map(|input| time(&|| network.run_on_host(&input))).transpose()?;
    device.release_cache();
    Ok(row)
}

impl Row {
    fn earlier(&self) -> &Timing {
        self.on_device.as_ref().or(self.host_to_host.as_ref()).expect("--only leaves one way")
    }

    fn line(&self) -> String {
        let Report { dtype, tiles, peak_bytes, matrix, flop, .. } = self.earlier().report;
        let time = |seconds: f64| format!("{:.1} ms", seconds * 1e3);
        let median = |timing: &Option<Timing>| timing.as_ref().map_or("-".into(), |timing| time(timing.median));
        line([
            &format!("{}x{}", self.size.width, self.size.height),
            dtype.name(),
            &time(self.earlier().first),
            &median(&self.on_device),
            &median(&self.host_to_host),
            &ByteSize(peak_bytes).to_string(),
            &tiles.to_string(),
            &format!("{:.2}", flop / 1e12),
            &matrix.to_string(),
        ])
    }

    fn json(&self) -> Value {
        let mut object = report_json(&self.earlier().report);
        object["width"] = self.size.width.into();
        object["height"] = self.size.height.into();
        object["first_seconds"] = self.earlier().first.into();
        if let Some(timing) = &self.on_device {
            object["on_device_seconds"] = timing.median.into();
        }
        if let Some(timing) = &self.host_to_host {
            object["host_to_host_seconds"] = timing.median.into();
            object["host_peak_bytes"] = timing.report.peak_bytes.into();
            object["host_tiles"] = timing.report.tiles.into();
        }
        object
    }
}

fn line([size, dtype, first, on_device, host, peak, tiles, flop, matrix]: [&str; 9]) -> String {
    format!("{size:<11} {dtype:<5} {first:>12} {on_device:>11} {host:>13} {peak:>11} {tiles:>6} {flop:>8}  {matrix}")
}
