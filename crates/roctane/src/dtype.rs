//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. Ops compute in the first three; the others are stored and cast.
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
    /// A byte.
    U8,
    /// The OCP 8-bit float with 4 exponent bits and no infinities.
    F8E4M3,
    /// The OCP 8-bit float with 5 exponent bits.
    F8E5M2,
}

impl DType {
    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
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
