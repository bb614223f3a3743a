//! `roctane encode`.

use std::path::PathBuf;
use std::time::Instant;

use roctane::{Device, DeviceOptions};
use roctane_vae::{ClipReader, Encoder, Image, Latent, LatentRange, Model, Padding, VideoEncoder};

use crate::Result;
use crate::args::{self, Compute};
use crate::batch::{Batch, Job, Kinds};
use crate::output::{has_extension, is_pipe};
use crate::summary::Summary;
use crate::terminal::{self, Bar};

const KINDS: Kinds = Kinds {
    inputs: &["png", "jpg", "jpeg", "webp", "y4m", "safetensors"],
    outputs: &["safetensors", "latent", "npy"],
    takes_frames: true,
};

const FLUX2_CHANNELS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// A safetensors, GGUF or PyTorch file, a diffusers or pipeline folder, or a Hugging Face repository name
    #[arg(long)]
    model: PathBuf,

    /// PNG, JPEG or WebP pictures, .safetensors files of one tensor from -1 to 1, or folders of them. For a video VAE,
    /// a clip too: a .y4m, - for Y4M on a pipe, or numbered pictures as a folder or as a pattern such as f%05d.png
    #[arg(long, required = true, num_args = 1..)]
    image: Vec<PathBuf>,

    /// A .safetensors file, a ComfyUI .latent, a .npy, or a folder
    #[arg(long)]
    out: PathBuf,

    /// What to write into a folder [default: safetensors]
    #[arg(long, value_parser = KINDS.outputs.to_vec(), ignore_case = true)]
    format: Option<String>,

    /// What convolutions read past the border: zeros, reflect (if the VAE was trained so) or circular (for textures)
    #[arg(long, default_value = "zeros")]
    padding: Padding,

    /// Print what ran as one JSON object for each input
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    compute: Compute,
}

pub fn run(args: Args, options: DeviceOptions) -> Result {
    let batch = Batch::new(&args.model, &args.image, &args.out, args.format.as_deref(), &KINDS)?;
    if let Some(job) = batch.job_before(&args.model) {
        Latent::check_writable(&job.out)?;
        ClipReader::open(&job.input, None)?;
    }
    let model = args::open_model(&args.model)?;
    let load_options = || args.compute.load_options().padding(args.padding);
    if model.is_video() {
        return batch.run(
            args.json,
            |job, protected| {
                Latent::check_writable(&job.out)?;
                let clip = args::open_clip(&job.input, Some(model.image_channels()), protected)?;
                protected.check(&job.out)?;
                model.encoded_clip_shape(clip.shape())?;
                Ok(clip)
            },
            || args.compute.load(options.clone(), |device| VideoEncoder::load(device, &model, load_options())),
            |(device, encoder), clip, job| clips(device, encoder, &model, clip, job),
        );
    }
    batch.run(
        args.json,
        |job, protected| {
            protected.check(&job.out)?;
            Latent::check_writable(&job.out)?;
            if job.input.is_dir() || is_pipe(&job.input) || has_extension(&job.input, &["y4m"]) {
                return Err(
                    "a clip needs a video VAE; for several pictures, give a folder for --out, such as out/".into()
                );
            }
            let image = Image::read_for(&job.input, &model)?;
            if is_for_comfy(job) { model.comfy_shape(&image) } else { model.encoded_shape(&image) }?;
            Ok(image)
        },
        || args.compute.load(options.clone(), |device| Encoder::load(device, &model, load_options())),
        |(device, encoder), image, job| stills(device, encoder, &model, &image, job),
    )
}

fn is_for_comfy(job: &Job) -> bool {
    has_extension(&job.out, &["latent"])
}

/// Each is a height and a width.
fn tell_crop(given: [usize; 2], kept: [usize; 2]) {
    if kept != given {
        terminal::say(format_args!("cropped {}x{} to its middle {}x{}", given[1], given[0], kept[1], kept[0]));
    }
}

fn clips(device: &Device, encoder: &VideoEncoder, model: &Model, mut clip: ClipReader, job: &Job) -> Result<Summary> {
    let (start, given) = (Instant::now(), clip.shape());
    let (latent, report) =
        encoder.encode(given, |index, frames| clip.read(index, frames), Bar::steps("encoding").follow())?;
    let (elapsed, shape) = (start.elapsed(), latent.shape());
    if is_for_comfy(job) { model.to_comfy(latent)? } else { latent }.write(&job.out)?;
    tell_crop([given[3], given[4]], [shape[3], shape[4]].map(|side| side * model.spatial_factor()));
    Ok(Summary { device: device.clone(), report, elapsed, shape: shape.into(), outputs: vec![job.out.clone()] })
}

fn stills(device: &Device, encoder: &Encoder, model: &Model, image: &Image, job: &Job) -> Result<Summary> {
    let (start, for_comfy) = (Instant::now(), is_for_comfy(job));
    let encode = if for_comfy { Encoder::encode_for_comfy } else { Encoder::encode_with_progress };
    let (latent, report) = encode(encoder, image, Bar::steps("encoding").follow())?;
    let (elapsed, shape) = (start.elapsed(), latent.shape());
    latent.write(&job.out)?;

    let patch_side = (shape[1] / model.latent_channels()).isqrt();
    let ([_, _, height, width], factor) = (image.shape(), model.spatial_factor() * patch_side);
    tell_crop([height, width], [shape[2] * factor, shape[3] * factor]);
    if latent.range() == LatentRange::Sampler {
        terminal::say(match shape[1] {
            FLUX2_CHANNELS => "this latent is for TAEF2 alone; a .latent file would suit the full VAE and ComfyUI too",
            _ => "a tiny encoder's latent is in the sampler's range, so a full VAE needs --scaled for it",
        });
    } else if for_comfy && shape[1] == FLUX2_CHANNELS {
        terminal::say(
            "ComfyUI takes only FLUX.2's packed latents, and packing needs the VAE's batch norm, which was not found",
        );
    }
    Ok(Summary { device: device.clone(), report, elapsed, shape: shape.into(), outputs: vec![job.out.clone()] })
}
