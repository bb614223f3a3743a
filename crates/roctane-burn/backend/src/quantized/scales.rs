//! The scales of a quantized tensor. The device holds them in f32, at values that the scheme's own type has.

use burn_backend::quantization::{QuantScheme, ScaleDtype};
use roctane::{Binary, DType, Device, Tensor, Unary};

use crate::failure::{Failure, Result};

/// The extents of a block, for each axis of `shape`. A scheme with no blocks has one that is the whole tensor.
fn block(scheme: &QuantScheme, shape: &[usize]) -> Vec<usize> {
    scheme
        .block_size()
        .map_or(shape.to_vec(), |size| size.to_dim_vec(shape.len()).into_iter().map(usize::from).collect())
}

/// The shape of the scales, which has the rank of `shape`.
pub(super) fn grid(scheme: &QuantScheme, shape: &[usize]) -> Vec<usize> {
    let count = |(extent, side): (&usize, usize)| if scheme.block_size().is_some() { extent / side.max(1) } else { 1 };
    shape.iter().zip(block(scheme, shape)).map(count).collect()
}

/// The shape with each axis split into its blocks and the places in one, and the shape in which scales broadcast to it.
pub(super) fn split(scheme: &QuantScheme, shape: &[usize]) -> Result<[Vec<usize>; 2]> {
    let (block, grid) = (block(scheme, shape), grid(scheme, shape));
    if (0..shape.len()).any(|axis| grid[axis] * block[axis] != shape[axis]) {
        return Err(Failure::new(format!("a tensor of {shape:?} is not a whole number of blocks of {block:?}")));
    }
    let interleaved = |inner: &[usize]| grid.iter().zip(inner).flat_map(|(&count, &side)| [count, side]).collect();
    Ok([interleaved(&block), interleaved(&vec![1; shape.len()])])
}

/// Rounds scales up to values of `dtype`, so that no value is clipped and a saved tensor loads unchanged. One that is
/// not positive and finite becomes the least that there is.
pub(super) fn round_up(device: &Device, scales: &Tensor, dtype: ScaleDtype) -> Result<Tensor> {
    let mut rounded = device.cast(scales, DType::F32)?;
    if dtype != ScaleDtype::F32 {
        let (grid, exact) = (dtype.f32_grid(), rounded);
        let bits = device.binary(Binary::Add, &exact.reinterpret(DType::U32)?, grid.round_up_bias())?;
        rounded = device.binary(Binary::BitAnd, &bits, grid.truncate_mask())?.reinterpret(DType::F32)?;
        if let Some(small) = grid.subnormals {
            let steps = device.unary(Unary::Ceil, &device.binary(Binary::Div, &exact, small.spacing)?)?;
            let is_small = device.binary(Binary::Less, &exact, small.min_normal)?;
            rounded = device.select(&is_small, &device.binary(Binary::Mul, &steps, small.spacing)?, &rounded)?;
        }
        rounded = device.binary(Binary::Min, &rounded, dtype.max_representable())?;
    }
    let usable = device.binary(Binary::Equal, &rounded, &device.clamp(&rounded, f32::from_bits(1), f32::MAX)?)?;
    Ok(device.select(&usable, &rounded, dtype.round_up(f32::MIN_POSITIVE))?)
}
