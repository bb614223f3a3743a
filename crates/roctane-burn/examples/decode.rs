//! Decodes the demo latent to `demo.png` with a VAE that is a Burn module, loaded by burn-store.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100` if there is no GPU:
//! `cargo run --release --manifest-path crates/roctane-burn/Cargo.toml --example decode`

#[path = "models/vae.rs"]
mod vae;

use std::fs::File;

use burn::prelude::*;
use burn::tensor::DType;
use roctane_vae::{Latent, LatentRange};

const WEIGHTS: &str = "crates/roctane-cli/demo/mini-kl/diffusion_pytorch_model.safetensors";
const LATENT: &str = "crates/roctane-cli/demo/photo.latent.safetensors";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "demo.png".into());
    let device = Device::rocm(0);
    let sizes = vae::Sizes { widths: [64, 64, 64, 32], layers: 2, groups: 8 };
    let decoder = sizes.init(&device).load(WEIGHTS.as_ref(), DType::F32)?;

    let latent = Latent::read(LATENT, LatentRange::Vae)?;
    let images = decoder.forward(Tensor::from_data(TensorData::new(latent.values().to_vec(), latent.shape()), &device));
    let [_, _, height, width] = images.dims();
    let pixels = (images * 127.5 + 128.0).clamp(0.0, 255.0).permute([0, 2, 3, 1]).try_into_vec_as::<u8>()?;

    let mut png = png::Encoder::new(File::create(&path)?, width as u32, height as u32);
    png.set_color(png::ColorType::Rgb);
    png.write_header()?.write_image_data(&pixels)?;
    println!("wrote {path} on {}", roctane_burn::runtime(&device)?);
    Ok(())
}
