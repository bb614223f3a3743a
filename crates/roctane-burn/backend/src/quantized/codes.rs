//! Values as the codes of a scheme, and codes as packed bytes. Unpacked, each code is an i8.

use burn_backend::quantization::{QuantMode, QuantScheme, QuantStore, QuantValue};
use roctane::{Binary, DType, Device, Result, Tensor, Unary};

/// NF4, from Dettmers and others, "QLoRA" (2023). Burn has no way to give a scheme another table.
#[rustfmt::skip]
const NORMAL_FLOATS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// It is stretched over the range of the scheme's values, since Burn finds scales from that in every mode.
fn table(scheme: &QuantScheme) -> [f32; 16] {
    let (low, high) = scheme.value.range();
    NORMAL_FLOATS.map(|entry| entry * (high - low) / 2.0)
}

/// The entries of a table that the low four bits of the codes choose.
fn look_up(device: &Device, codes: &Tensor, table: &[f32]) -> Result<Tensor> {
    let places = device.reshaped(&device.binary(Binary::BitAnd, codes, 15)?, &[codes.len()])?;
    device.index_select(&device.tensor_from_slice(table, &[16])?, 0, &places)?.reshape(codes.shape())
}

/// The codes of scaled values in f32.
pub(super) fn encode(device: &Device, values: &Tensor, scheme: &QuantScheme) -> Result<Tensor> {
    if scheme.mode == QuantMode::Lookup {
        // The nearest entry's index is the number of midpoints below the value.
        let codes = device.zeros(values.shape(), DType::U8)?;
        for pair in table(scheme).windows(2) {
            let is_above = device.binary(Binary::Greater, values, pair[0].midpoint(pair[1]))?;
            device.binary_into(Binary::Add, &codes, &is_above, &codes)?;
        }
        return codes.reinterpret(DType::I8);
    }
    let (low, high) = scheme.value.range();
    let values = device.clamp(values, low, high)?;
    match scheme.value {
        QuantValue::E4M3 => device.cast(&values, DType::F8E4M3)?.reinterpret(DType::I8),
        QuantValue::E5M2 => device.cast(&values, DType::F8E5M2)?.reinterpret(DType::I8),
        // The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which lie on three lines. The sign bit is -8.
        QuantValue::E2M1 => {
            let size = device.unary(Unary::Abs, &values)?;
            let line = |slope: f64, start: i32| {
                let steps = device.unary(Unary::RoundEven, &device.binary(Binary::Mul, &size, slope)?)?;
                device.binary(Binary::Add, &steps, start)
            };
            let code = device.binary(Binary::Min, &line(2.0, 0)?, &line(1.0, 2)?)?;
            let code = device.binary(Binary::Min, &code, &line(0.5, 4)?)?;
            let negative = device.binary(Binary::Less, &values, 0)?;
            device.cast(&device.select(&negative, &device.binary(Binary::Sub, &code, 8)?, &code)?, DType::I8)
        }
        _ => device.cast(&device.unary(Unary::Round, &values)?, DType::I8),
    }
}

/// The scaled values of codes, in new memory of f32.
pub(super) fn decode(device: &Device, codes: &Tensor, scheme: &QuantScheme) -> Result<Tensor> {
    match scheme.value {
        _ if scheme.mode == QuantMode::Lookup => look_up(device, codes, &table(scheme)),
        QuantValue::E4M3 => device.cast(&codes.reinterpret(DType::F8E4M3)?, DType::F32),
        QuantValue::E5M2 => device.cast(&codes.reinterpret(DType::F8E5M2)?, DType::F32),
        QuantValue::E2M1 => {
            let sizes = [0.0f32, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
            look_up(device, codes, [sizes, sizes.map(|size| -size)].as_flattened())
        }
        _ => device.cast(codes, DType::F32),
    }
}

/// The scheme that a tensor of `shape` is held in. It stays packed only if whole words run along the last axis, since
/// Burn's host data can be read in no other packing; otherwise each code has a byte.
pub(super) fn settled(scheme: QuantScheme, shape: &[usize]) -> QuantScheme {
    let is_whole = shape.last().is_some_and(|extent| extent.is_multiple_of(scheme.num_quants()));
    if is_whole && scheme.packing_dim() == Some(0) { scheme } else { scheme.with_store(QuantStore::Native) }
}

/// How many codes share a byte.
pub(super) fn per_byte(scheme: &QuantScheme) -> usize {
    if scheme.store == QuantStore::Native { 1 } else { 8 / scheme.size_bits_value() }
}

/// Packs `count` codes into each byte along the last axis, the first in the lowest bits.
pub(super) fn pack(device: &Device, codes: &Tensor, count: usize) -> Result<Tensor> {
    let (Some((&last, outer)), 2..) = (codes.shape().split_last(), count) else { return Ok(codes.clone()) };
    let (bits, shape) = (8 / count as i32, [outer, &[last / count]].concat());
    let split = device.reshaped(codes, &[&shape[..], &[count]].concat())?;
    let low_bits = device.binary(Binary::BitAnd, &split, (1 << bits) - 1)?;
    let placed = device.binary(Binary::ShiftLeft, &low_bits, &device.arange(0, 8, bits, DType::I8)?)?;
    device.reshaped(&device.reduce(roctane::Fold::Sum, &placed, &[shape.len()])?, &shape)
}

/// The reverse of [`pack`].
pub(super) fn unpack(device: &Device, bytes: &Tensor, count: usize) -> Result<Tensor> {
    let (Some((&last, outer)), 2..) = (bytes.shape().split_last(), count) else { return Ok(bytes.clone()) };
    // Each code goes to the top of a byte, and comes back with its sign.
    let (bits, split) = (8 / count as i32, bytes.reshape(&[bytes.shape(), &[1]].concat())?);
    let codes = device.binary(Binary::ShiftLeft, &split, &device.arange(8 - bits, -1, -bits, DType::I8)?)?;
    device.binary_into(Binary::ShiftRight, &codes, 8 - bits, &codes)?;
    device.reshaped(&codes, &[outer, &[last * count]].concat())
}
