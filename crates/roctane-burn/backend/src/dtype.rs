//! Burn's types and numbers as the runtime's.

use burn_backend::{DType, Scalar};
use roctane::DType as Stored;

/// How the device holds a type. Truth values are always bytes, and so are the codes of quantized values.
pub(crate) fn stored(dtype: DType) -> Stored {
    match dtype {
        DType::F64 => Stored::F64,
        DType::F32 | DType::Flex32 => Stored::F32,
        DType::F16 => Stored::F16,
        DType::BF16 => Stored::BF16,
        DType::I64 => Stored::I64,
        DType::I32 => Stored::I32,
        DType::I16 => Stored::I16,
        DType::I8 | DType::QFloat(_) => Stored::I8,
        DType::U64 => Stored::U64,
        DType::U32 => Stored::U32,
        DType::U16 => Stored::U16,
        DType::U8 | DType::Bool(_) => Stored::U8,
    }
}

/// How Burn's host data holds a type.
pub(crate) fn on_host(dtype: DType) -> Stored {
    if dtype.is_bool() && dtype.size() == 4 { Stored::U32 } else { stored(dtype) }
}

/// The type in which a float op of several steps works, so that it rounds once.
pub(crate) fn wide(dtype: DType) -> Stored {
    if dtype == DType::F64 { Stored::F64 } else { Stored::F32 }
}

/// The type in which kernels write indices that are wanted in `dtype`.
pub(crate) fn index(dtype: DType) -> Stored {
    if dtype.size() < 4 { Stored::I64 } else { stored(dtype) }
}

/// Whether the matrix units and the fused norms take the type.
pub(crate) fn is_fast(dtype: DType) -> bool {
    dtype.is_float() && dtype != DType::F64
}

pub(crate) fn number(scalar: Scalar) -> roctane::Scalar {
    match scalar {
        Scalar::Float(value) => value.into(),
        Scalar::Int(value) => value.into(),
        Scalar::UInt(value) => value.into(),
        Scalar::Bool(value) => value.into(),
    }
}
