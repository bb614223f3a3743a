//! Quantized tensors against Candle's own reading of their blocks.

use candle_core::quantized::GgmlDType::{self, *};
use candle_core::quantized::{QMatMul, QStorage, QTensor};
use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};

use crate::support::{assert_close, device, seeded};

const TYPES: [GgmlDType; 15] = [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K];

/// The same blocks on the device, and as the CPU expands them.
fn blocks(shape: &[usize], dtype: GgmlDType) -> Result<(QTensor, Tensor)> {
    let on_cpu = QTensor::quantize(&seeded(1, shape, &Device::Cpu)?, dtype)?;
    let on_device = QTensor::new(QStorage::from_data(on_cpu.data()?, &device(), dtype)?, shape)?;
    assert_eq!(on_device.data()?, on_cpu.data()?);
    Ok((on_device, on_cpu.dequantize(&Device::Cpu)?))
}

/// For upstream's tests: `product` is `rows` times the values of `matrix`'s blocks.
pub fn assert_exact_q4_0(product: &Tensor, rows: &Tensor, matrix: &Tensor) -> Result<()> {
    let values = QTensor::quantize(&matrix.t()?.to_device(&Device::Cpu)?, Q4_0)?.dequantize(&Device::Cpu)?;
    assert_close(product, &rows.to_device(&Device::Cpu)?.matmul(&values.t()?)?, 1e-6);
    Ok(())
}

#[test]
fn every_type_expands_looks_up_and_multiplies() -> Result<()> {
    for dtype in TYPES {
        let (blocks, values) = blocks(&[5, 512], dtype)?;
        assert_close(&blocks.dequantize(&device())?, &values, 0.0);
        let ids = Tensor::new(&[4u32, 0, 4], &Device::Cpu)?;
        assert_close(&blocks.embedding(&ids)?, &values.embedding(&ids)?, 0.0);

        let product = QMatMul::QTensor(blocks.into());
        for (tokens, dtype, tolerance) in [(1, DType::F32, 1e-5), (3, DType::BF16, 1e-2), (20, DType::F32, 1e-2)] {
            let rows = |device: &Device| seeded(2, (2, tokens, 512), device);
            let expected = rows(&Device::Cpu)?.broadcast_matmul(&values.t()?)?;
            assert_close(&product.forward(&rows(&device())?.to_dtype(dtype)?)?, &expected, tolerance);
        }
    }
    Ok(())
}

#[test]
fn each_token_is_multiplied_by_the_experts_chosen_for_it() -> Result<()> {
    let ((blocks, values), ids) = (blocks(&[3, 6, 256], Q4K)?, [[2u32, 0], [1, 2]]);
    let actual = blocks.indexed_moe_forward(&seeded(2, (2, 1, 256), &device())?, &Tensor::new(&ids, &device())?)?;
    for (token, pick) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let expected =
            seeded(2, (2, 1, 256), &Device::Cpu)?.i(token)?.matmul(&values.i(ids[token][pick] as usize)?.t()?)?;
        assert_close(&actual.i((token, pick))?, &expected.i(0)?, 1e-5);
    }
    Ok(())
}

#[test]
fn rows_of_the_wrong_width_and_a_shape_that_the_blocks_do_not_fill_are_errors() -> Result<()> {
    let (blocks, _) = blocks(&[2, 64], Q4_0)?;
    let too_large = QTensor::new(QStorage::from_data(blocks.data()?, &device(), Q4_0)?, (200, 64))?;
    assert!(too_large.dequantize(&device()).is_err());
    let error = QMatMul::from_qtensor(blocks)?.forward(&seeded(1, (1, 32), &device())?).unwrap_err();
    assert!(error.to_string().contains("does not multiply"), "{error}");
    Ok(())
}
