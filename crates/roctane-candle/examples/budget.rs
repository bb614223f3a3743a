//! Decodes the demo latent within 12 MiB, which is too little for the whole image, so it goes in exact tiles.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100` if there is no GPU:
//! `cargo run --release --manifest-path crates/roctane-candle/Cargo.toml --example budget`

use candle_core::rocm::roctane::{ByteSize, DeviceOptions};
use candle_core::{Device, RocmDevice, safetensors};
use roctane_candle::{Decoder, LatentRange, Model, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::from(RocmDevice::open(DeviceOptions::new().memory_budget(12 << 20))?);
    let decoder = Decoder::load(&device, &Model::open("crates/roctane-cli/demo/mini-kl")?, Options::new())?;
    let tensors = safetensors::load("crates/roctane-cli/demo/photo.latent.safetensors", &device)?;

    let (image, report) = decoder.decode(&tensors["latent"], LatentRange::Vae)?;
    let colour = image.squeeze(0)?.mean((1, 2))?.to_vec1::<f32>()?;
    println!("{:?} in {} tiles, {} at the peak", image.shape(), report.tiles, ByteSize(report.peak_bytes));
    println!("its mean colour is {colour:.3?}");
    Ok(())
}
