//! `roctane decode`.

use std::path::PathBuf;
use std::time::Instant;

use roctane::{Device, DeviceOptions};
use roctane_vae::{Decoder, FrameRate, Latent, LatentRange, Model, Padding, Scaling, VideoDecoder, VideoLatent};

use crate::Result;
use crate::args::{self, Compute};
use crate::batch::{Batch, Job, Kinds};
use crate::output::{self, Output, Pixels, Protected};
use crate::summary::Summary;
use crate::terminal::Bar;

const KINDS: Kinds =
    Kinds { inputs: &["latent", "safetensors", "npy", "pt", "pth"], outputs: output::FORMATS, takes_frames: false };

/// Past this size, a latent is read only once its model has admitted its shape.
const LARGE_LATENT: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors, GGUF or PyTorch file, a diffusers or pipeline folder, or a Hugging Face repository name
    #[arg(long)]
    model: PathBuf,

    /// Safetensors or PyTorch files of one tensor, ComfyUI .latent files, .npy files, or folders of them
    #[arg(long, required = true, num_args = 1..)]
    latent: Vec<PathBuf>,

    #[command(flatten)]
    pixels: Pixels,

    #[command(flatten)]
    range: Range,

    /// What convolutions read past the border: zeros, reflect (if the VAE was trained so) or circular (for textures)
    #[arg(long, default_value = "zeros")]
    padding: Padding,

    /// Keep a ComfyUI latent's prompt and workflow out of the PNG
    #[arg(long)]
    no_workflow: bool,

    /// Print what ran as one JSON object for each input
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: Compute,
}

/// Which range a latent is in.
#[derive(clap::Args)]
pub struct Range {
    /// The values are the sampler's: undo the model's scale and shift
    #[arg(long)]
    scaled: bool,

    /// The scale and shift, where the model does not give them: sd15, sdxl, sd3, flux1 or SCALE[:SHIFT]
    #[arg(long)]
    scaling: Option<Scaling>,

    /// Whose latents a TAEHV decodes: wan2.1, hunyuan-video, wan2.2, ltx2, lighttae-wan2.1 or lighttae-wan2.2
    #[arg(long, conflicts_with = "scaling")]
    family: Option<String>,
}

impl Range {
    pub fn of_latents(&self) -> LatentRange {
        if self.scaled { LatentRange::Sampler } else { LatentRange::Vae }
    }

    pub fn apply(&self, model: Model) -> Result<Model> {
        if let Some(family) = &self.family {
            return Ok(model.with_family(family)?);
        }
        match self.scaling {
            Some(_) if !self.scaled && !model.is_tiny() => {
                Err("this model applies --scaling only to a sampler's latent; add --scaled, or leave it out".into())
            }
            scaling => Ok(scaling.into_iter().fold(model, Model::with_scaling)),
        }
    }
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let (range, Pixels { out, format, .. }) = (args.range.of_latents(), &args.pixels);
    let batch = Batch::new(&args.model, &args.latent, out, format.as_deref(), &KINDS)?;
    let is_small = |job: &&Job| !job.input.metadata().is_ok_and(|file| file.len() > LARGE_LATENT);
    if let Some(job) = batch.job_before(&args.model).filter(is_small) {
        VideoLatent::read(&job.input, range)?;
    }
    let model = args.range.apply(args::open_model(&args.model)?)?;
    let output = |job: &Job, shape: &[usize], text: &[(String, String)], protected: &Protected| {
        let options = args.pixels.options(usual_rate(&model)).text(if args.no_workflow { &[] } else { text });
        Output::new(&job.out, shape, options, protected)
    };
    let load_options = || args.compute.load_options().padding(args.padding);
    if model.is_video() {
        return batch.run(
            args.json,
            |job, protected| {
                let latent = VideoLatent::read(&job.input, range)?;
                let shape = model.decoded_clip_shape(&latent)?;
                if !latent.has_frame_axis() && model.temporal_factor() > 1 {
                    tracing::warn!(
                        "{} has no axis of frames, so it is decoded as stills; if it is an image model's, such as \
                         FLUX's, the picture will be wrong",
                        job.input.display()
                    );
                }
                Ok((output(job, &shape, latent.text(), protected)?, latent))
            },
            || args.compute.load(options.clone(), |device| VideoDecoder::load(device, &model, load_options())),
            |(device, decoder), (output, latent), _| clips(device, decoder, &latent, output),
        );
    }
    batch.run(
        args.json,
        |job, protected| {
            let latent = model.read_latent(&job.input, range)?;
            Ok((output(job, &model.decoded_shape(&latent)?, latent.text(), protected)?, latent))
        },
        || args.compute.load(options.clone(), |device| Decoder::load(device, &model, load_options())),
        |(device, decoder), (output, latent), _| stills(device, decoder, &latent, output),
    )
}

/// A latent does not say its rate. The models on Wan 2.1's VAE make 16 frames a second, and the others 24.
fn usual_rate(model: &Model) -> Option<FrameRate> {
    FrameRate::new(16, 1).ok().filter(|_| model.family().contains("Wan 2.1"))
}

fn clips(device: &Device, decoder: &VideoDecoder, latent: &VideoLatent, output: Output) -> Result<Summary> {
    let start = Instant::now();
    let (report, outputs) = output.fill(|sink| decoder.decode(latent, sink, Bar::steps("decoding").follow()))?;
    Ok(Summary { device: device.clone(), report, elapsed: start.elapsed(), shape: output.shape, outputs })
}

pub fn stills(device: &Device, decoder: &Decoder, latent: &Latent, output: Output) -> Result<Summary> {
    let start = Instant::now();
    let (image, report) = decoder.decode_with_progress(latent, Bar::steps("decoding").follow())?;
    let elapsed = start.elapsed();
    let ((), outputs) = output.fill(|sink| sink(image))?;
    Ok(Summary { device: device.clone(), report, elapsed, shape: output.shape, outputs })
}
