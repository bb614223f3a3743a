//! `roctane upscale`.

use std::path::{Path, PathBuf};
use std::time::Instant;

use roctane::{Device, DeviceOptions};
use roctane_vae::{ClipReader, Report, Upscaler, UpscalerModel};

use crate::Result;
use crate::args::{self, Compute};
use crate::batch::{Batch, Kinds};
use crate::output::{self, Output, Pixels};
use crate::summary::Summary;
use crate::terminal::Bar;

const KINDS: Kinds = Kinds { inputs: output::FORMATS, outputs: output::FORMATS, takes_frames: true };

#[derive(clap::Args)]
pub struct Args {
    /// An ESRGAN or SRVGG model, as a PyTorch or safetensors file
    #[arg(long)]
    model: PathBuf,

    /// Pictures or clips, as for `encode`, or folders of them
    #[arg(long, required = true, num_args = 1..)]
    image: Vec<PathBuf>,

    #[command(flatten)]
    pixels: Pixels,

    /// Print what ran as one JSON object for each input
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: Compute,
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let Pixels { out, format, .. } = &args.pixels;
    let batch = Batch::new(&args.model, &args.image, out, format.as_deref(), &KINDS)?;
    let model = UpscalerModel::open(&args.model)?;
    batch.run(
        args.json,
        |job, protected| {
            let clip = args::open_clip(&job.input, wanted_channels(&model, &job.out), protected)?;
            let [count, channels, frames, height, width] = clip.shape();
            let mut shape = model.upscaled_shape([1, channels, height, width])?.to_vec();
            shape[0] = count;
            if frames > 1 {
                shape.insert(2, frames);
            }
            let options = args.pixels.options(clip.frame_rate()).pixel_aspect(clip.pixel_aspect());
            Ok((Output::new(&job.out, &shape, options, protected)?, clip))
        },
        || args.compute.load(options.clone(), |device| Upscaler::load(device, &model, args.compute.load_options())),
        |(device, upscaler), (output, clip), _| each_frame(device, upscaler, clip, output),
    )
}

/// A model of RGB keeps alpha beside its network, unless that goes to a JPEG.
fn wanted_channels(model: &UpscalerModel, out: &Path) -> Option<usize> {
    Some(model.image_channels()).filter(|&channels| channels != 3 || output::has_extension(out, &["jpg", "jpeg"]))
}

fn each_frame(device: &Device, upscaler: &Upscaler, mut clip: ClipReader, output: Output) -> Result<Summary> {
    let ([count, _, frames, ..], start) = (clip.shape(), Instant::now());
    let (report, outputs) = output.fill(|sink| {
        let bar = Bar::steps("upscaling");
        let mut upscale = |index: usize| {
            let frame = clip.read(index / frames, index % frames..index % frames + 1)?;
            let (frame, report) = upscaler.upscale(&frame, bar.follow_part(index, count * frames))?;
            sink(frame).map(|()| report)
        };
        (1..count * frames).try_fold(upscale(0)?, |before, index| upscale(index).map(|next| joined(before, next)))
    })?;
    Ok(Summary { device: device.clone(), report, elapsed: start.elapsed(), shape: output.shape, outputs })
}

/// Work adds up, and memory is the most that either took.
fn joined(before: Report, mut next: Report) -> Report {
    next.flop += before.flop;
    next.tiles = next.tiles.max(before.tiles);
    next.peak_bytes = next.peak_bytes.max(before.peak_bytes);
    next.planned_bytes = next.planned_bytes.max(before.planned_bytes);
    for (algorithm, used) in before.convolutions {
        let all = next.convolutions.entry(algorithm).or_default();
        all.count += used.count;
        all.reasons.extend(used.reasons);
    }
    next
}
