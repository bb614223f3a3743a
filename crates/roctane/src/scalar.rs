//! Single numbers, as ops take them.

use half::{bf16, f16};

use crate::{DType, Tensor};

/// A number of any element type, held exactly. Every Rust number converts into one.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// Where an integer is needed it loses its fraction and saturates, and NaN gives 0.
    Float(f64),
    /// Where a narrower integer is stored it wraps.
    Integer(i128),
}

impl Scalar {
    pub(crate) fn float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::Integer(value) => value as f64,
        }
    }

    /// Its bits in the arithmetic that kernels do on `dtype`: f32, f64 or sign-extended 64-bit integers.
    pub(crate) fn bits(self, dtype: DType) -> u64 {
        match (self, dtype.integer_range()) {
            (Self::Integer(value), Some(_)) => value as u64,
            (Self::Float(value), Some(range)) => (value as i128).clamp(*range.start(), *range.end()) as u64,
            _ if dtype == DType::F64 => self.float().to_bits(),
            _ => (self.float() as f32).to_bits().into(),
        }
    }
}

/// An argument of a pointwise op: a tensor, or a number that stands for every element and costs no upload.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// It broadcasts against the other tensors, as in NumPy.
    Tensor(&'a Tensor),
    /// It takes the arithmetic of the tensors beside it.
    Scalar(Scalar),
}

impl<'a> Operand<'a> {
    pub(crate) fn tensor(self) -> Option<&'a Tensor> {
        match self {
            Self::Tensor(tensor) => Some(tensor),
            Self::Scalar(_) => None,
        }
    }
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    fn from(value: T) -> Self {
        Self::Scalar(value.into())
    }
}

macro_rules! scalars {
    ($variant:ident: $($rust:ty),*) => {$(
        impl From<$rust> for Scalar {
            fn from(value: $rust) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalars!(Float: f16, bf16, f32, f64);
scalars!(Integer: bool, u8, i8, u16, i16, u32, i32, u64, i64);
