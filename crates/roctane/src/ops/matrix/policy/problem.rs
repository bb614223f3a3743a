//! A product as plain values: all that a choice depends on.

use std::ffi::c_int;
use std::fmt;

use crate::driver::{Epilogue, LibraryActivation, Matrix};
use crate::ops::launch::PIECE_BYTES;
use crate::ops::matrix::dense::Dense;
use crate::{DType, Tensor, Unary};

/// What tuning tells products apart by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub dtype: DType,
    /// The batches, rows and columns of the result.
    pub extents: [usize; 3],
    pub depth: usize,
    /// Whether the left and the right operand lie by columns.
    pub transposed: [bool; 2],
}

impl Shape {
    /// The arithmetic of a part of the result.
    pub fn flop(&self, extents: [usize; 3]) -> f64 {
        extents.iter().fold(2.0 * self.depth as f64, |flop, &extent| flop * extent as f64)
    }
}

/// It is a key of the tuning file, and so must not change.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, extents: [batches, rows, columns], depth, transposed } = *self;
        let [left, right] = transposed.map(|transposed| if transposed { "columns" } else { "rows" });
        write!(f, "{dtype} product {rows}x{depth}x{columns}, batch {batches}, left by {left}, right by {right}")
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Problem {
    pub shape: Shape,
    /// The type of the result. It is that of the factors, unless those are fp8.
    pub result: DType,
    /// The left and the right operand, if a library can read both where they lie.
    pub operands: Option<[Matrix; 2]>,
    /// The output, if a library can write it and the gate is elsewhere.
    pub output: Option<Matrix>,
    /// The first steps of the ending, as far as a library could do them.
    pub epilogue: Epilogue,
    /// The output is the residual, which must be read before it is written.
    pub overwrites_residual: bool,
}

fn is_aligned(tensor: &Tensor) -> bool {
    tensor.address().is_multiple_of(PIECE_BYTES as u64)
}

/// How a library would read `[batch, rows, columns]`, if it can.
pub(super) fn matrix(tensor: &Tensor) -> Option<Matrix> {
    let (shape, strides) = (&tensor.shape, &tensor.strides);
    let lines_along = |along: usize, across: usize| {
        let pitch = if shape[across] == 1 { shape[along] } else { strides[across] };
        let fits = (shape[along] == 1 || strides[along] == 1) && pitch >= shape[along] && is_aligned(tensor);
        let batch_stride = if shape[0] == 1 { 0 } else { strides[0] as i64 };
        Some(Matrix { transposed: along == 1, pitch: c_int::try_from(pitch).ok().filter(|_| fits)?, batch_stride })
    };
    lines_along(2, 1).or_else(|| lines_along(1, 2))
}

impl Problem {
    pub fn of(&Dense { left, right, output, ending }: &Dense) -> Self {
        let is_output = |term: Option<&Tensor>| term.is_some_and(|term| term.address() == output.address());
        let written = matrix(output).filter(|matrix| !matrix.transposed && !is_output(ending.gate));
        let is_one_row = |bias: &Tensor| (0..2).all(|axis| bias.shape[axis] == 1 || bias.strides[axis] == 0);
        let activation = match ending.activation {
            Some(Unary::Relu) => Some(LibraryActivation::Relu),
            // The libraries' tanh is only as exact as a 16-bit type needs.
            Some(Unary::GeluTanh) if left.dtype != DType::F32 => Some(LibraryActivation::GeluTanh),
            _ => None,
        };
        let is_next = ending.activation.is_none() && ending.gate.is_none();
        let residual = is_next && written.is_some() && ending.residual.and_then(matrix) == written;
        let can_start = ending.bias.is_none_or(|bias| is_one_row(bias) && is_aligned(bias));
        let [left_matrix, right_matrix] = [left, right].map(matrix);
        let transposed = [left_matrix, right_matrix].map(|matrix| matrix.is_some_and(|matrix| matrix.transposed));
        let extents = [output.shape[0], output.shape[1], output.shape[2]];
        Self {
            shape: Shape { dtype: left.dtype, extents, depth: left.shape[2], transposed },
            result: output.dtype,
            operands: left_matrix.zip(right_matrix).map(Into::into),
            output: written,
            epilogue: match can_start {
                true => Epilogue { bias: ending.bias.is_some(), residual, activation },
                false => Epilogue::default(),
            },
            overwrites_residual: is_output(ending.residual),
        }
    }

    /// Whether every line of every matrix starts on 16 bytes, as the libraries' fast kernels need.
    pub fn has_aligned_lines(&self) -> bool {
        let piece = (PIECE_BYTES / self.shape.dtype.size()) as i64;
        let is_aligned = |matrix: &Matrix| i64::from(matrix.pitch) % piece == 0 && matrix.batch_stride % piece == 0;
        self.operands.is_some_and(|operands| operands.iter().chain(&self.output).all(is_aligned))
    }
}

#[cfg(test)]
impl Problem {
    /// A layer with no ending, whose weights are `[out, in]`.
    pub fn example(dtype: DType, [rows, depth, columns]: [usize; 3]) -> Self {
        let lines = |pitch: usize| Matrix::in_rows(pitch as c_int, 0);
        Self {
            shape: Shape { dtype, extents: [1, rows, columns], depth, transposed: [false, true] },
            result: dtype,
            operands: Some([lines(depth), Matrix { transposed: true, ..lines(depth) }]),
            output: Some(lines(columns)),
            epilogue: Epilogue::default(),
            overwrites_residual: false,
        }
    }
}
