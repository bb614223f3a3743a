//! Decodes the demo latent to `demo.png` with candle-transformers' own VAE. Only `new_rocm` is Roctane's.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100` if there is no GPU:
//! `cargo run --release --manifest-path crates/roctane-candle/Cargo.toml --example decode`

use candle_core::{DType, Device, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::stable_diffusion::vae::{AutoEncoderKL, AutoEncoderKLConfig};

const WEIGHTS: &str = "crates/roctane-cli/demo/mini-kl/diffusion_pytorch_model.safetensors";
const LATENT: &str = "crates/roctane-cli/demo/photo.latent.safetensors";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let path = std::env::args().nth(1).unwrap_or_else(|| "demo.png".into());
    let device = Device::new_rocm(0)?;

    // SAFETY: nothing changes the file while it is mapped.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[WEIGHTS], DType::F32, &device) }?;
    let config =
        AutoEncoderKLConfig { block_out_channels: vec![32, 64, 64, 64], norm_num_groups: 8, ..Default::default() };
    let vae = AutoEncoderKL::new(weights, 3, 3, config)?;

    let image = vae.decode(&safetensors::load(LATENT, &device)?["latent"])?.squeeze(0)?;
    let (_, height, width) = image.dims3()?;
    let pixels = image.affine(127.5, 128.0)?.clamp(0.0, 255.0)?.to_dtype(DType::U8)?.permute((1, 2, 0))?;
    image::save_buffer(&path, &pixels.flatten_all()?.to_vec1()?, width as u32, height as u32, image::ColorType::Rgb8)?;
    println!("wrote {path} on {device:?}");
    Ok(())
}
