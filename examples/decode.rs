//! Decodes the demo latent to `demo.png`. With no GPU, set `ROCTANE_DEVICE=sim:gfx1100`.
//!
//! From the root of the repository: `cargo run --release --example decode`

use roctane::{Device, DeviceOptions};
use roctane_vae::{Decoder, Latent, LatentRange, Model, Options};

fn main() -> roctane_vae::Result<()> {
    let model = Model::open("crates/roctane-cli/demo/mini-kl")?;
    let latent = Latent::read("crates/roctane-cli/demo/photo.latent.safetensors", LatentRange::Vae)?;

    let device = Device::open(DeviceOptions::new())?;
    let decoder = Decoder::load(&device, &model, Options::new())?;
    let (image, report) = decoder.decode(&latent)?;

    image.write("demo.png")?;
    println!("wrote demo.png: {} on {device}, {} bytes at the peak", report.dtype, report.peak_bytes);
    Ok(())
}
