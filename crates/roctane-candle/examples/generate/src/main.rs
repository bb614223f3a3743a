//! From a prompt to a picture, with SD 1.5, SDXL or FLUX.1 in diffusers' layout.
//!
//! The denoisers and T5 are candle-transformers' own layers. Roctane's part is the device, the LoRAs and the decoder.

mod clip;
mod flux;
mod source;
mod stable;
mod unet;

use std::io::{IsTerminal, stderr};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, RocmDevice, Tensor};
use clap::Parser;
use roctane::{AllocatorKind, DeviceOptions, LoraTarget, Loras, WeightFile};
use roctane_candle::{Decoder, LatentRange, Model, Options, Precision};
use roctane_vae::Image;
use serde::Deserialize;

use crate::source::Source;

/// FLUX.1 counts its patches' places in bf16, which holds whole numbers up to 256.
const LONGEST_SIDE: i64 = 4096;

/// Makes a picture of each prompt with SD 1.5, SDXL or FLUX.1. ROCTANE_* variables steer the device.
#[derive(Parser)]
struct Args {
    /// What to draw
    #[arg(required = true)]
    prompts: Vec<String>,
    /// A folder in diffusers' layout, or its name on the Hugging Face Hub
    #[arg(short, long)]
    model: String,
    /// Where the picture goes. Several are numbered: picture-1.png, picture-2.png
    #[arg(short, long, default_value = "picture.png")]
    output: PathBuf,
    /// What to steer away from, for SD 1.5 and SDXL
    #[arg(long)]
    negative: Option<String>,
    /// In pixels [default: the model's]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=LONGEST_SIDE))]
    width: Option<u16>,
    /// In pixels [default: the model's]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=LONGEST_SIDE))]
    height: Option<u16>,
    /// [default: 30, or 28 for FLUX.1 dev and 4 for schnell]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..1000))]
    steps: Option<u16>,
    /// [default: 7.5 for SD 1.5, 5 for SDXL, 3.5 for FLUX.1 dev]
    #[arg(long)]
    guidance: Option<f64>,
    /// The first picture's seed. The others count on from it
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A safetensors file whose tensor `noise` is the start, in place of a seed's
    #[arg(long, value_name = "FILE", conflicts_with = "seed")]
    noise: Option<PathBuf>,
    /// A LoRA, with its strength if that is not 1. Give it any number of times
    #[arg(long, value_name = "FILE[:STRENGTH]")]
    lora: Vec<String>,
    /// Stream the weights that do not fit on the card
    #[arg(long)]
    offload: bool,
    /// Another VAE than the model's: a file or a folder
    #[arg(long, value_name = "PATH")]
    vae: Option<PathBuf>,
    /// [default: f16, or bf16 for FLUX.1]
    #[arg(long, value_parser = ["f16", "bf16", "f32"])]
    dtype: Option<String>,
}

/// What one picture is asked to be. `None` takes the family's default.
struct Request<'a> {
    prompt: &'a str,
    negative: Option<&'a str>,
    /// The height and the width, in pixels.
    size: [usize; 2],
    steps: Option<usize>,
    guidance: Option<f64>,
}

/// The text encoders, the denoiser and the sampler of a family.
trait Pipeline {
    /// Takes f32 noise to latents in the sampler's range. It calls `step` with the steps done and their total.
    fn sample(&mut self, request: &Request, noise: &Tensor, step: &Step) -> Result<Tensor>;
}

type Step<'a> = dyn Fn(usize, usize) -> Result<()> + 'a;

/// What every part of a pipeline is loaded with.
struct Loader {
    source: Source,
    loras: Loras,
    device: Device,
    dtype: DType,
}

impl Loader {
    /// Builds the model of a folder from its files, with the LoRAs that are meant for `target`.
    fn load<T>(&self, folder: &str, target: LoraTarget, build: impl FnOnce(&[PathBuf]) -> Result<T>) -> Result<T> {
        let files = self.source.weights(folder)?;
        eprintln!("loading {folder}");
        self.loras.apply(target, || build(&files)).with_context(|| format!("cannot load {folder}"))
    }

    fn weights(&self, files: &[PathBuf]) -> Result<candle_nn::VarBuilder<'static>> {
        // SAFETY: nothing changes the files while they are mapped.
        Ok(unsafe { candle_nn::VarBuilder::from_mmaped_safetensors(files, self.dtype, &self.device) }?)
    }
}

/// `model_index.json`.
#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    class: String,
    force_zeros_for_empty_prompt: Option<bool>,
}

fn open_loras(arguments: &[String]) -> Result<Loras> {
    let mut loras = Loras::new();
    for argument in arguments {
        let with_strength = argument.rsplit_once(':').and_then(|(path, strength)| Some((path, strength.parse().ok()?)));
        let (path, strength) = with_strength.unwrap_or((argument, 1.0));
        loras.add(WeightFile::open(path)?, strength)?;
    }
    Ok(loras)
}

fn outputs(args: &Args) -> Vec<PathBuf> {
    let [stem, extension] =
        [args.output.file_stem(), args.output.extension()].map(|part| part.unwrap_or_default().display());
    match args.prompts.len() {
        1 => vec![args.output.clone()],
        count => (1..=count).map(|number| args.output.with_file_name(format!("{stem}-{number}.{extension}"))).collect(),
    }
}

fn read_noise(path: &PathBuf, shape: [usize; 4]) -> Result<Tensor> {
    let tensors = candle_core::safetensors::load(path, &Device::Cpu);
    match tensors.with_context(|| format!("cannot read {}", path.display()))?.get("noise") {
        Some(noise) if noise.dims() == shape => Ok(noise.to_dtype(DType::F32)?),
        _ => bail!("{} must hold a tensor `noise` of {shape:?} for a picture of this size", path.display()),
    }
}

/// On a terminal, one line counts up. A log gets a line for each step, and only the end of the decode.
fn show(text: &str, is_last: bool, is_logged: bool) {
    match stderr().is_terminal() {
        true if !is_last => eprint!("{text}\r"),
        _ if is_last || is_logged => eprintln!("{text}"),
        _ => {}
    }
}

fn run(args: &Args) -> Result<()> {
    // All that can be refused is checked before the long load.
    let source = Source::open(&args.model)?;
    let index: Index = source.json("model_index.json")?;
    let is_flux = match &*index.class {
        "StableDiffusionPipeline" | "StableDiffusionXLPipeline" => false,
        "FluxPipeline" => true,
        other => bail!("{} is a {other}; this example runs SD 1.5, SDXL and FLUX.1", args.model),
    };
    ensure!(!is_flux || args.negative.is_none(), "FLUX.1 takes no negative prompt");
    ensure!(args.guidance.is_none_or(f64::is_finite), "the guidance must be a finite number");
    let vae = Model::open(args.vae.clone().map_or_else(|| source.vae(), Ok)?)?;
    let (channels, cells, patch) = if is_flux { flux::LATENTS } else { unet::Config::read(&source)?.latents() };
    ensure!(
        vae.latent_channels() == channels,
        "the VAE takes {} channels, but the model makes {channels}",
        vae.latent_channels()
    );
    let (factor, unit) = (vae.spatial_factor(), vae.spatial_factor() * patch);
    let [height, width] = [args.height, args.width].map(|side| side.map_or(cells * factor, usize::from));
    ensure!(height % unit == 0 && width % unit == 0, "the width and the height must be multiples of {unit}");
    let shape = [1, channels, height / factor, width / factor];
    let given_noise = args.noise.as_ref().map(|path| read_noise(path, shape)).transpose()?;
    let outputs = outputs(args);
    outputs.iter().try_for_each(|path| Image::check_writable(path, [1, 3, height, width]))?;

    let options = DeviceOptions::new();
    let options = if args.offload { options.allocator(AllocatorKind::Offload) } else { options };
    let (loras, device) = (open_loras(&args.lora)?, Device::from(RocmDevice::open(options)?));
    let dtype = args.dtype.as_deref().unwrap_or(if is_flux { "bf16" } else { "f16" }).parse()?;
    let (loader, start) = (Loader { source, loras, device: device.clone(), dtype }, Instant::now());
    let mut pipeline: Box<dyn Pipeline> =
        if is_flux { Box::new(flux::Flux::load(&loader)?) } else { Box::new(stable::Stable::load(&loader, &index)?) };
    if let [first, rest @ ..] = &loader.loras.unmatched()[..] {
        bail!(
            "`{first}` and {} more of the LoRAs' layers are not in this model; are they for another family?",
            rest.len()
        );
    }
    let options = if dtype == DType::F32 { Options::new().precision(Precision::F32) } else { Options::new() };
    let decoder = Decoder::load(&device, &vae, options)?;
    device.synchronize()?;
    println!("loaded in {:.3} s on {device:?}", start.elapsed().as_secs_f64());

    for (number, (prompt, output)) in args.prompts.iter().zip(outputs).enumerate() {
        let start = Instant::now();
        device.set_seed(args.seed.wrapping_add(number as u64))?;
        let noise = match &given_noise {
            Some(noise) => noise.to_device(&device)?,
            None => Tensor::randn(0f32, 1.0, &shape, &device)?,
        };
        let (negative, steps) = (args.negative.as_deref(), args.steps.map(usize::from));
        let request = Request { prompt, negative, size: [height, width], steps, guidance: args.guidance };
        let latents = pipeline.sample(&request, &noise, &|done, total| {
            // Ops only wait in a queue, so without this the count would run ahead of the work.
            device.synchronize()?;
            show(&format!("step {done}/{total}"), done == total, true);
            Ok(())
        })?;
        let (image, _) = decoder.decode_with_progress(&latents, LatentRange::Sampler, |progress| {
            show(
                &format!("decode {}%", 100 * progress.done / progress.total.max(1)),
                progress.done == progress.total,
                false,
            );
            ControlFlow::Continue(())
        })?;
        let (values, seconds) = (image.flatten_all()?.to_vec1()?, start.elapsed().as_secs_f64());
        Image::new(values, image.dims4()?.into())?.write(&output)?;
        println!("made in {seconds:.3} s: {}", output.display());
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Some of Candle's errors quote their cause, and have it as their source too.
            let mut causes = Vec::from_iter(error.chain().map(ToString::to_string));
            causes.dedup_by(|cause, effect| effect.contains(cause.as_str()));
            eprintln!("error: {}", causes.join(": "));
            ExitCode::FAILURE
        }
    }
}
