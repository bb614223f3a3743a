//! Times Stable Diffusion's VAE decoder as a module of Burn's own layers, with seeded weights made on the device.
//!
//! `cargo bench --manifest-path crates/roctane-burn/Cargo.toml --bench burn -- [SIDE..]` decodes square images of each
//! side in bf16, on the device that `ROCTANE_DEVICE` names.

#[allow(dead_code, reason = "nothing is loaded")]
#[path = "../examples/models/vae.rs"]
mod vae;

use std::time::Instant;

use burn::prelude::*;
use burn::tensor::{DeviceConfig, Distribution, FloatDType};

const WARM_RUNS: usize = 9;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let given = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let sides = given.map(|side| side.parse()).collect::<Result<Vec<usize>, _>>()?;
    let mut device = Device::rocm(0);
    device.configure(DeviceConfig::default().float_dtype(FloatDType::BF16))?;
    device.seed(0);
    let runtime = roctane_burn::runtime(&device)?;
    let decoder = vae::Sizes { widths: [512, 512, 256, 128], layers: 3, groups: 32 }.init(&device);
    println!("{runtime}, bf16");

    for side in if sides.is_empty() { vec![512, 1024] } else { sides } {
        let latents = Tensor::<4>::random([1, 4, side / 8, side / 8], Distribution::Normal(0.0, 1.0), &device);
        // The milliseconds until all is queued, and until it is done.
        let time = || {
            let start = Instant::now();
            let images = decoder.forward(latents.clone());
            let queued = start.elapsed();
            device.sync()?;
            let times = [queued, start.elapsed()].map(|time| time.as_secs_f64() * 1e3);
            match images.is_finite().all().try_into_scalar()? {
                true => Ok::<_, Box<dyn std::error::Error>>(times),
                false => Err("the image is not finite".into()),
            }
        };
        let [_, first] = time()?;
        runtime.release_cache();
        runtime.reset_peak();
        let mut warm = (0..WARM_RUNS).map(|_| time()).collect::<Result<Vec<_>, _>>()?;
        warm.sort_by(|a, b| a[1].total_cmp(&b[1]));
        let ([queued, median], peak) = (warm[WARM_RUNS / 2], roctane::ByteSize(runtime.memory().peak));
        println!(
            "{side} px: warm {median:.1} ms (queued in {queued:.1}), first {first:.0} ms, peak {peak} beyond weights"
        );
    }
    Ok(())
}
