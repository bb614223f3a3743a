//! Times unmodified Candle code on the device that `ROCTANE_DEVICE` names, and prints a line of JSON for each figure.
//!
//! `benches/pipelines.py` runs it beside PyTorch, and makes the tables.

mod esrgan;
mod files;
mod measure;
mod models;
mod offload;
mod ops;
mod weights;

use std::path::PathBuf;

use candle_core::Result;
use clap::{Parser, ValueEnum};
use measure::Bench;
use models::Flux;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Job {
    /// Large matrix products, in bf16 and f32.
    Products,
    /// One layer with 1 to 512 rows, in Candle's and Burn's layout of weights.
    Rows,
    /// One layer of a language model, quantized.
    Quantized,
    /// One layer of FLUX with fp8 weights, and its error.
    Fp8,
    /// Attention, as one call and as models write it.
    Attention,
    /// Pointwise ops, copies and norms.
    Pointwise,
    /// The host's time for an op on 16 elements.
    Tiny,
    /// `VarBuilder` over a warm safetensors file of 2 GiB.
    Load,
    /// A step of FLUX.1 at 1024 px, in bf16.
    Flux,
    /// The same from files of scaled fp8, which take 11 GiB of disk.
    FluxFp8,
    /// The same with Q4_K weights.
    FluxQ4k,
    /// That with a LoRA of rank 32 in diffusers' layers, which has the queries, keys and values apart.
    FluxLora,
    /// That with one in kohya's layers, which are the model's.
    FluxLoraKohya,
    /// A step of SDXL's UNet at 1024 px, for a batch of 2, in f16.
    Sdxl,
    /// The same for Stable Diffusion 1.5 at 512 px.
    Sd15,
    /// T5-XXL's encoder on 512 tokens, in bf16.
    T5,
    /// Llama 3 8B in Q4_K: 512 tokens, and then one more.
    Llama,
    /// ESRGAN x4 from 512 px, in f16.
    Esrgan,
    /// Stable Diffusion's VAE at 1024 px, in bf16.
    Vae,
    /// Writes FLUX.1 and T5-XXL in bf16 to `--files`, for the next three.
    OffloadFiles,
    /// `VarBuilder` beside the runtime's loader, on that FLUX.1.
    OffloadLoad,
    /// A step of it, with the figures of its streaming.
    OffloadFlux,
    /// T5, four steps and a decode, three times over.
    OffloadPipeline,
}

#[derive(Parser)]
#[command(about = "Times unmodified Candle code, and prints JSON lines")]
struct Args {
    job: Job,
    /// Shrink the job to a size that the simulator can run.
    #[arg(long)]
    small: bool,
    /// A folder in which to keep a job's files for its next run.
    #[arg(long)]
    files: Option<PathBuf>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let bench = &Bench::open(args.small)?;
    let folder = args.files.as_deref().unwrap_or(".".as_ref());
    match args.job {
        Job::Products => ops::products(bench),
        Job::Rows => ops::rows(bench),
        Job::Quantized => ops::quantized(bench),
        Job::Fp8 => ops::fp8(bench),
        Job::Attention => ops::attention(bench),
        Job::Pointwise => ops::pointwise(bench),
        Job::Tiny => ops::tiny(bench),
        Job::Load => ops::load(bench),
        Job::Flux => models::flux(bench, Flux::Bf16),
        Job::FluxFp8 => models::flux(bench, Flux::Fp8(args.files.as_deref().unwrap_or(tempfile::tempdir()?.path()))),
        Job::FluxQ4k => models::flux(bench, Flux::Q4k),
        Job::FluxLora => models::flux(bench, Flux::Q4kLora { is_split: true }),
        Job::FluxLoraKohya => models::flux(bench, Flux::Q4kLora { is_split: false }),
        Job::Sdxl => models::unet(bench, true),
        Job::Sd15 => models::unet(bench, false),
        Job::T5 => models::t5(bench),
        Job::Llama => models::llama(bench),
        Job::Esrgan => esrgan::run(bench),
        Job::Vae => models::vae(bench),
        Job::OffloadFiles => offload::files(bench, folder),
        Job::OffloadLoad => offload::load(bench, folder),
        Job::OffloadFlux => offload::flux(bench, folder),
        Job::OffloadPipeline => offload::pipeline(bench, folder),
    }
}
