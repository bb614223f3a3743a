//! Element types.

use std::fmt;
use std::ops::RangeInclusive;

use half::{bf16, f16};

/// The type of a tensor's elements. The matrix kernels compute in the first three, and the general ops in all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`: its range, with 8 bits of precision.
    BF16,
    /// IEEE double precision.
    F64,
    /// A byte, which also holds truth values, as 0 and 1.
    U8,
    /// The OCP 8-bit float with 4 exponent bits and no infinities.
    F8E4M3,
    /// The OCP 8-bit float with 5 exponent bits.
    F8E5M2,
    /// A signed integer of 8 bits.
    I8,
    /// An unsigned integer of 16 bits.
    U16,
    /// A signed integer of 16 bits.
    I16,
    /// An unsigned integer of 32 bits.
    U32,
    /// A signed integer of 32 bits.
    I32,
    /// An unsigned integer of 64 bits.
    U64,
    /// A signed integer of 64 bits.
    I64,
}

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::U64 | Self::I64 => 8,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F16 | Self::BF16 | Self::U16 | Self::I16 => 2,
            Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
        }
    }

    /// The lower-case name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F64 => "f64",
            Self::U8 => "u8",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
            Self::I8 => "i8",
            Self::U16 => "u16",
            Self::I16 => "i16",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::U64 => "u64",
            Self::I64 => "i64",
        }
    }

    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::F64 | Self::F8E4M3 | Self::F8E5M2)
    }

    pub(crate) fn integer_range(self) -> Option<RangeInclusive<i128>> {
        let values = 1i128 << (8 * self.size());
        let least = if matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64) { -values / 2 } else { 0 };
        (!self.is_float()).then(|| least..=least + values - 1)
    }

    /// The type in which kernels compute with this one.
    pub(crate) fn arithmetic(self) -> Self {
        match self {
            Self::F64 | Self::U64 => self,
            _ if self.is_float() => Self::F32,
            _ => Self::I64,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A Rust type that a tensor can be built from and read into.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The tensor type of the same bits.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64, u8 => U8);
elements!(i8 => I8, u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);
