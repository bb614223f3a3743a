//! A program that knows only CUDA, for `scripts/candle-outside`. It says where it ran, and fails if the CPU disagrees.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::Linear;

fn model(device: &Device) -> Result<Tensor> {
    let wave = |len: u32| Tensor::arange(0, len, device)?.to_dtype(DType::F32)?.sin();
    let layer = Linear::new(wave(32 * 32)?.reshape((32, 32))?, Some(wave(32)?));
    let x = layer.forward(&(wave(40 * 32)? * 0.05)?.reshape((40, 32))?)?;
    #[cfg(feature = "flash-attn")]
    if device.is_cuda() {
        let head = x.reshape((1, 40, 1, 32))?.to_dtype(DType::F16)?;
        println!("with flash attention");
        return candle_flash_attn::flash_attn(&head, &head, &head, 1.0, false)?.reshape((40, 32))?.to_dtype(DType::F32);
    }
    candle_nn::ops::softmax_last_dim(&x.matmul(&x.t()?)?)?.matmul(&x)
}

fn main() -> Result<()> {
    let device = if cfg!(feature = "cuda") { Device::new_cuda(0)? } else { Device::cuda_if_available(0)? };
    let (result, expected) = (model(&device)?.to_device(&Device::Cpu)?, model(&Device::Cpu)?);
    let error = (result - expected)?.abs()?.max_all()?.to_scalar::<f32>()?;
    if error.is_nan() || error > if cfg!(feature = "flash-attn") { 1e-2 } else { 1e-4 } {
        candle_core::bail!("the CPU's result differs by {error}");
    }
    println!("{:?} {} {}", device.location(), device.is_cuda(), candle_core::utils::cuda_is_available());
    Ok(())
}
