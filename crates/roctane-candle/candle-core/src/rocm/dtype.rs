//! Element types, and their values on the host.

use roctane::DType as Native;

use crate::scalar::Scalar;
use crate::{CpuStorage, DType, Error, Result, WithDType};

const PAIRS: [(DType, Native); 10] = [
    (DType::F32, Native::F32),
    (DType::BF16, Native::BF16),
    (DType::F16, Native::F16),
    (DType::F64, Native::F64),
    (DType::U8, Native::U8),
    (DType::U32, Native::U32),
    (DType::I16, Native::I16),
    (DType::I32, Native::I32),
    (DType::I64, Native::I64),
    (DType::F8E4M3, Native::F8E4M3),
];

/// Fails for the types that Candle only stores. Their bytes are held as u8.
pub fn native(dtype: DType) -> Result<Native> {
    let pair = PAIRS.iter().find(|pair| pair.0 == dtype);
    pair.map(|pair| pair.1).ok_or_else(|| Error::UnsupportedDTypeForOp(dtype, "any op").bt())
}

pub(super) fn candle(dtype: Native) -> Option<DType> {
    PAIRS.iter().find(|pair| pair.1 == dtype).map(|pair| pair.0)
}

pub(super) fn scalar(value: Scalar) -> roctane::Scalar {
    match value {
        Scalar::I64(integer) => integer.into(),
        other => other.to_f64().into(),
    }
}

pub(super) fn bytes<T: WithDType>(values: &[T]) -> &[u8] {
    // SAFETY: Candle's element types are plain numbers, with no padding.
    unsafe { std::slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values)) }
}

pub(super) fn host_bytes(storage: &CpuStorage) -> &[u8] {
    use CpuStorage::*;
    match storage {
        U8(raw) | F6E2M3(raw) | F6E3M2(raw) | F4(raw) | F8E8M0(raw) => raw,
        U32(values) => bytes(values),
        I16(values) => bytes(values),
        I32(values) => bytes(values),
        I64(values) => bytes(values),
        BF16(values) => bytes(values),
        F16(values) => bytes(values),
        F32(values) => bytes(values),
        F64(values) => bytes(values),
        F8E4M3(values) => bytes(values),
    }
}

pub(super) fn download(tensor: &roctane::Tensor, dtype: DType) -> Result<CpuStorage> {
    Ok(match dtype {
        DType::U8 => CpuStorage::U8(tensor.to_vec()?),
        DType::U32 => CpuStorage::U32(tensor.to_vec()?),
        DType::I16 => CpuStorage::I16(tensor.to_vec()?),
        DType::I32 => CpuStorage::I32(tensor.to_vec()?),
        DType::I64 => CpuStorage::I64(tensor.to_vec()?),
        DType::BF16 => CpuStorage::BF16(tensor.to_vec()?),
        DType::F16 => CpuStorage::F16(tensor.to_vec()?),
        DType::F32 => CpuStorage::F32(tensor.to_vec()?),
        DType::F64 => CpuStorage::F64(tensor.to_vec()?),
        DType::F8E4M3 => {
            let codes = tensor.reinterpret(Native::U8)?.to_vec()?;
            CpuStorage::F8E4M3(codes.into_iter().map(float8::F8E4M3::from_bits).collect())
        }
        DType::F6E2M3 => CpuStorage::F6E2M3(tensor.to_vec()?),
        DType::F6E3M2 => CpuStorage::F6E3M2(tensor.to_vec()?),
        DType::F4 => CpuStorage::F4(tensor.to_vec()?),
        DType::F8E8M0 => CpuStorage::F8E8M0(tensor.to_vec()?),
    })
}
