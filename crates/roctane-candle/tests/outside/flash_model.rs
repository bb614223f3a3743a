//! A layer of candle-transformers with `use_flash_attn`, against the CPU without it, for `scripts/candle-published`.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::stable_diffusion::attention::CrossAttention;

fn attend(device: &Device, use_flash_attn: bool) -> Result<Tensor> {
    let wave = |rows: u32, rate: f64| {
        (Tensor::arange(0, rows * 64, device)?.to_dtype(DType::F32)? * rate)?.sin()?.reshape(((), 64))
    };
    let mut weights =
        std::collections::HashMap::from([("to_out.0.bias".to_owned(), Tensor::zeros(64, DType::F32, device)?)]);
    for (name, rate) in [("to_q", 0.31), ("to_k", 0.32), ("to_v", 0.33), ("to_out.0", 0.34)] {
        weights.insert(format!("{name}.weight"), (wave(64, rate)? * 0.05)?);
    }
    let layer = CrossAttention::new(
        VarBuilder::from_tensors(weights, DType::F32, device),
        64,
        None,
        2,
        32,
        None,
        use_flash_attn,
    )?;
    layer.forward(&wave(80, 0.3)?.reshape((2, 40, 64))?, None)?.to_device(&Device::Cpu)
}

fn main() -> Result<()> {
    let (actual, expected) = (attend(&Device::new_cuda(0)?, true)?, attend(&Device::Cpu, false)?);
    let error = ((actual - &expected)?.norm()? / expected.norm()?)?.to_scalar::<f32>()?;
    assert!(error < 1e-2, "{error}");
    println!("use_flash_attn differs from the CPU's plain attention by {error:.0e}");
    Ok(())
}
