//! Tensors and weights that are the same on every device.

#[allow(dead_code)]
#[path = "../../../../tests/suite/support/values.rs"]
pub mod values;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

/// f32 values spread evenly from -1 to 1.
pub fn seeded(seed: u64, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    Tensor::from_vec(values::Seeded::new(seed).values(shape.elem_count()), shape, device)
}

/// Any weight that is asked for, drawn from its name and scaled to keep activations near 1.
pub fn seeded_weights(dtype: DType, device: &Device) -> VarBuilder<'static> {
    VarBuilder::from_backend(Box::new(Weights), dtype, device.clone())
}

struct Weights;

impl SimpleBackend for Weights {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let (scale, shift) = match shape.dims() {
            [_] if name.ends_with("weight") => (0.2, 1.0),
            [] | [_] => (0.1, 0.0),
            [_, inputs @ ..] => ((3.0 / inputs.iter().product::<usize>() as f64).sqrt(), 0.0),
        };
        let seed = name.bytes().fold(0, |hash: u64, byte| hash.wrapping_mul(131) ^ u64::from(byte));
        seeded(seed, shape, device)?.affine(scale, shift)?.to_dtype(dtype)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        candle_core::bail!("the shape of `{name}` is unknown")
    }

    fn contains_tensor(&self, _: &str) -> bool {
        true
    }
}
