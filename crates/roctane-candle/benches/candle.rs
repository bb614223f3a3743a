//! Times unmodified Candle code on the device that `ROCTANE_DEVICE` names.
//!
//! `cargo bench --manifest-path crates/roctane-candle/Cargo.toml --bench candle -- [PART...]`

#[path = "../tests/support/seeded.rs"]
mod seeded;

use std::collections::HashMap;
use std::time::Instant;

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::stable_diffusion::attention::AttentionBlock;
use candle_transformers::models::stable_diffusion::vae::{AutoEncoderKL, AutoEncoderKLConfig};
use clap::{Parser, ValueEnum};
use roctane::ByteSize;
use seeded::{seeded, seeded_weights};

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Stable Diffusion's VAE with seeded weights, in bf16.
    Vae,
    /// An op on 16 elements.
    Tiny,
    /// One layer of a language model, plain and quantized.
    Linear,
    /// `VarBuilder` over a warm safetensors file of 2 GiB.
    Load,
}

#[derive(Parser)]
struct Args {
    /// What to time; by default, everything.
    parts: Vec<Part>,
    /// The side of the decoded image, in pixels.
    #[arg(long, default_value_t = 1024)]
    size: usize,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The seconds that one call takes, when `calls` are queued and then waited for.
fn once<T>(device: &Device, calls: u32, work: &impl Fn() -> Result<T>) -> Result<f64> {
    device.synchronize()?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| work().map(drop))?;
    device.synchronize()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}

/// The median of nine such times, after one to warm up.
fn warm<T>(device: &Device, calls: u32, work: impl Fn() -> Result<T>) -> Result<f64> {
    let mut times = (0..10).map(|_| once(device, calls, &work)).collect::<Result<Vec<_>>>()?.split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(times[4])
}

fn vae(device: &Device, size: usize) -> Result<()> {
    let (runtime, weights) = (device.as_rocm_device()?.runtime(), seeded_weights(DType::BF16, device));
    let blocks = vec![128, 256, 512, 512];
    let config = AutoEncoderKLConfig { block_out_channels: blocks, layers_per_block: 2, ..Default::default() };
    let vae = AutoEncoderKL::new(weights.clone(), 3, 3, config)?;
    let input = |channels| seeded(1, (1, channels, size / 8, size / 8), device)?.to_dtype(DType::BF16);
    let latent = input(4)?;

    runtime.release_cache();
    runtime.reset_peak();
    let first = once(device, 1, &|| vae.decode(&latent))?;
    let seconds = warm(device, 1, || vae.decode(&latent))?;
    let memory = runtime.memory();
    let (peak, held) = (ByteSize(memory.peak), ByteSize(memory.weights));
    println!(
        "vae, {size} px, bf16: {:.1} ms warm, {first:.2} s first, {peak} at the peak, {held} of weights",
        seconds * 1e3
    );
    let deviation = vae.decode(&latent)?.to_dtype(DType::F32)?.flatten_all()?.var(0)?.sqrt()?.to_scalar::<f32>()?;
    println!("  the image's standard deviation: {deviation:.3}");

    let (attention, images) = (AttentionBlock::new(weights, 512, Default::default())?, input(512)?);
    println!(
        "  its attention block alone, which is f32: {:.1} ms",
        warm(device, 1, || attention.forward(&images))? * 1e3
    );
    Ok(())
}

fn tiny(device: &Device) -> Result<()> {
    let x = seeded(1, 16, device)?;
    println!("tiny add: {:.2} us queued", warm(device, 2000, || &x + &x)? * 1e6);
    println!("tiny add and read: {:.2} us", warm(device, 200, || (&x + &x)?.to_vec1::<f32>())? * 1e6);
    Ok(())
}

fn linear(device: &Device) -> Result<()> {
    const DEPTH: usize = 4096;
    // More than the last cache of any GPU holds, even at four bits.
    const LINES: usize = 65_536;
    let some_lines = seeded(1, (16, DEPTH), &Device::Cpu)?;
    let report = |name: &str, bytes: usize, dtype, layer: &dyn Module| {
        let mut line = format!("linear, {LINES} x {DEPTH} {name}:");
        for rows in [1, 4, 32, 33, 512] {
            let x = seeded(2, (rows, DEPTH), device)?.to_dtype(dtype)?;
            let seconds = warm(device, 4, || layer.forward(&x))?;
            line += &match rows {
                1 => format!(" 1 row {:.0} us ({:.0} GB/s)", seconds * 1e6, bytes as f64 / seconds / 1e9),
                _ => format!(", {rows} rows {:.0} us", seconds * 1e6),
            };
        }
        println!("{line}");
        Result::Ok(())
    };
    let weight = Tensor::randn(0f32, 0.02, (LINES, DEPTH), device)?.to_dtype(DType::BF16)?;
    report("BF16", 2 * LINES * DEPTH, DType::BF16, &candle_nn::Linear::new(weight, None))?;
    for dtype in [GgmlDType::Q8_0, GgmlDType::Q6K, GgmlDType::Q4K, GgmlDType::Q4_0] {
        let bytes = QTensor::quantize(&some_lines, dtype)?.data()?.repeat(LINES / 16);
        let blocks = QTensor::new(QStorage::from_data(bytes.as_slice().into(), device, dtype)?, (LINES, DEPTH))?;
        report(&format!("{dtype:?}"), bytes.len(), DType::F32, &QMatMul::from_qtensor(blocks)?)?;
    }
    Ok(())
}

fn load(device: &Device) -> Result<()> {
    let (file, tensor) = (tempfile::NamedTempFile::new()?, seeded(1, (2048, 4096), &Device::Cpu)?);
    let tensors: HashMap<_, _> = (0..64).map(|index| (format!("layer{index}"), tensor.clone())).collect();
    candle_core::safetensors::save(&tensors, file.path())?;
    let seconds = warm(device, 1, || {
        // SAFETY: the file is this program's own, and stays as it is.
        let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[file.path()], DType::F32, device) }?;
        tensors.keys().map(|name| weights.get(tensor.shape(), name)).collect::<Result<Vec<_>>>()
    })?;
    println!("load and free, 64 tensors of 32 MiB: {:.1} GB/s", (64u64 << 25) as f64 / seconds / 1e9);
    Ok(())
}

fn main() -> Result<()> {
    let (args, device) = (Args::parse(), Device::new_rocm(0)?);
    println!("{}", device.as_rocm_device()?.runtime());
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        match part {
            Part::Vae => vae(&device, args.size),
            Part::Tiny => tiny(&device),
            Part::Linear => linear(&device),
            Part::Load => load(&device),
        }?;
    }
    Ok(())
}
