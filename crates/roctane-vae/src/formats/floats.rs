//! Stored floating-point types, widened to f32 on the host.

use std::io::{self, Write};

use roctane::{DType, bf16, f16};

use super::host;

pub(crate) fn is_float(dtype: DType) -> bool {
    to_f32(dtype, &[]).is_ok()
}

/// The values of little-endian `bytes`, if `dtype` is a floating-point type. Only f64 is rounded.
pub(crate) fn to_f32(dtype: DType, bytes: &[u8]) -> Result<Vec<f32>, String> {
    fn each<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Result<Vec<f32>, String> {
        host::collect(bytes.len() / N, bytes.as_chunks().0.iter().copied().map(value))
    }
    match dtype {
        DType::F64 => each(bytes, |bits| f64::from_le_bytes(bits) as f32),
        DType::F32 => each(bytes, f32::from_le_bytes),
        DType::F16 => each(bytes, |bits| f16::from_le_bytes(bits).to_f32()),
        DType::BF16 => each(bytes, |bits| bf16::from_le_bytes(bits).to_f32()),
        DType::F8E4M3 => each(bytes, |[code]| e4m3(code)),
        // E5M2 is the upper half of an f16.
        DType::F8E5M2 => each(bytes, |[code]| f16::from_le_bytes([0, code]).to_f32()),
        _ => Err(format!("its values are {dtype}; save them as floats")),
    }
}

/// Writes `values` in little-endian order.
pub(crate) fn write(stream: &mut dyn Write, values: &[f32]) -> io::Result<()> {
    if cfg!(target_endian = "little") {
        return stream.write_all(bytemuck::cast_slice(values));
    }
    let bytes = |chunk: &[f32]| chunk.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
    values.chunks(1 << 16).try_for_each(|chunk| stream.write_all(&bytes(chunk)))
}

fn e4m3(code: u8) -> f32 {
    if code & 0x7f == 0x7f {
        return f32::NAN;
    }
    // The same fields in an f16, whose exponent bias is greater by 8.
    let bits = u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7;
    f16::from_bits(bits).to_f32() * 256.0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_definition(code: u8, mantissa_bits: u32, bias: i32) -> f32 {
        let exponent = i32::from((code & 0x7f) >> mantissa_bits);
        let fraction = f32::from(code % (1 << mantissa_bits)) / f32::from(1_u8 << mantissa_bits);
        let size = match exponent {
            0 => fraction * 2_f32.powi(1 - bias),
            _ => (1.0 + fraction) * 2_f32.powi(exponent - bias),
        };
        if code < 0x80 { size } else { -size }
    }

    #[test]
    fn every_fp8_code_widens_exactly() {
        for code in 0..=u8::MAX {
            let [e4m3, e5m2] = [DType::F8E4M3, DType::F8E5M2].map(|dtype| to_f32(dtype, &[code]).unwrap()[0]);
            match code & 0x7f {
                0x7f => assert!(e4m3.is_nan()),
                _ => assert_eq!(e4m3, by_definition(code, 3, 7), "{code:#x}"),
            }
            match code & 0x7f {
                0x7c => assert!(e5m2.is_infinite()),
                0x7d.. => assert!(e5m2.is_nan()),
                _ => assert_eq!(e5m2, by_definition(code, 2, 15), "{code:#x}"),
            }
        }
    }
}
