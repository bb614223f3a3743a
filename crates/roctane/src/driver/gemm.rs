//! A matrix product as the vendors' libraries take it.

use std::ffi::c_int;

use super::{Library, Operands, Status};
use crate::size::{KIB, MIB};
use crate::{DType, Vendor};

/// Each vendor has two libraries of products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Blas {
    /// hipBLASLt or cuBLASLt, which have an epilogue.
    Lt,
    /// rocBLAS or cuBLAS.
    Classic,
}

impl Blas {
    pub const ALL: [Self; 2] = [Self::Lt, Self::Classic];

    /// The first word of the library's identity.
    pub fn name(self, vendor: Vendor) -> &'static str {
        match (vendor, self) {
            (Vendor::Amd, Self::Lt) => "hipBLASLt",
            (Vendor::Amd, Self::Classic) => "rocBLAS",
            (Vendor::Nvidia, Self::Lt) => "cuBLASLt",
            (Vendor::Nvidia, Self::Classic) => "cuBLAS",
        }
    }
}

/// Where the elements of a batch of matrices lie, in elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    /// Each column is consecutive, and not each row.
    pub transposed: bool,
    /// From one such line to the next.
    pub pitch: c_int,
    pub batch_stride: i64,
}

impl Matrix {
    pub fn in_rows(pitch: c_int, batch_stride: i64) -> Self {
        Self { transposed: false, pitch, batch_stride }
    }
}

/// The steps that a library does before it stores: `activation(product + bias + residual)`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Epilogue {
    /// One consecutive row.
    pub bias: bool,
    /// It lies as the output does, and may be the output.
    pub residual: bool,
    pub activation: Option<LibraryActivation>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum LibraryActivation {
    Relu,
    GeluTanh,
}

/// `[batches, rows, depth]` times `[batches, depth, columns]`. The output is not transposed.
///
/// The libraries are column-major, so each is asked for the transpose: `right` is its first factor, and `left` its second.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    /// That of the output and the epilogue's terms.
    pub dtype: DType,
    /// The same, or the standard E4M3, whose product is scaled.
    pub factors: DType,
    pub batches: c_int,
    pub rows: c_int,
    pub depth: c_int,
    pub columns: c_int,
    pub left: Matrix,
    pub right: Matrix,
    pub output: Matrix,
    pub epilogue: Epilogue,
}

impl Gemm {
    /// The most that a library is lent: as much as the right operand takes. cuBLAS asks for 32 MiB for a large product,
    /// and fails with less than 16 KiB.
    pub fn most_workspace(&self) -> usize {
        let right = self.depth as usize * self.columns as usize * self.dtype.size();
        right.next_multiple_of(16 * KIB).min(32 * MIB)
    }
}

/// A library's kernel for one product.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct GemmAlgorithm {
    /// Opaque. A classic library chooses at each call, and ignores it.
    pub words: [u64; 8],
    pub workspace: usize,
}

/// The addresses of what an epilogue reads, aligned to 16 bytes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Terms {
    pub bias: u64,
    pub residual: u64,
    /// The f32 scale of the left factor, and 16 bytes on that of the right.
    pub scale: u64,
}

/// One of [`Blas`]. In its operands, the input is the left matrix and the weights are the right one.
pub(crate) trait GemmLibrary: Library {
    /// The library's first choice, if it has any. It times nothing.
    unsafe fn algorithm(&self, gemm: &Gemm) -> Status<Option<GemmAlgorithm>> {
        let any = GemmAlgorithm { workspace: gemm.most_workspace(), ..GemmAlgorithm::default() };
        Ok((gemm.epilogue == Epilogue::default() && gemm.factors == gemm.dtype).then_some(any))
    }

    unsafe fn multiply(&self, gemm: &Gemm, algorithm: &GemmAlgorithm, operands: &Operands, terms: Terms) -> Status;
}
