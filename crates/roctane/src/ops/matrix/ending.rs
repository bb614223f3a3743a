//! The pointwise steps that a matrix product applies before it stores its result.

use bytemuck::{Pod, Zeroable};

use crate::ops::general::walk::MAX_STEPS;
use crate::ops::launch::{THREADS, int};
use crate::ops::programs;
use crate::{Device, Error, Result, Tensor, Unary};

const OP: &str = "matmul";

/// `ENDING_RUN` in `ending.h`.
const RUN: usize = 8;

/// What [`Device::matmul_ending`](crate::Device::matmul_ending) does with a product, in the order of these methods.
///
/// The tensors have the product's type, and broadcast to its shape. Each step rounds as a separate op would.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct Ending<'a> {
    pub(crate) bias: Option<&'a Tensor>,
    pub(crate) activation: Option<Unary>,
    pub(crate) gate: Option<&'a Tensor>,
    pub(crate) residual: Option<&'a Tensor>,
    pub(crate) output: Option<&'a Tensor>,
    /// Only for factors in fp8: an f32 that the product is multiplied by first. A 1 lies 16 bytes after it.
    pub(crate) scale: Option<&'a Tensor>,
}

/// In the order of their codes in `ending.h`, which start at 1.
pub(crate) const ACTIVATIONS: [Unary; 4] = [Unary::Relu, Unary::Silu, Unary::Gelu, Unary::GeluTanh];

impl<'a> Ending<'a> {
    /// Nothing: the plain product, in a new row-major tensor.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor, such as a layer's bias.
    pub fn bias(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Applies [`Unary::Relu`], [`Unary::Silu`], [`Unary::Gelu`] or [`Unary::GeluTanh`].
    pub fn activation(self, activation: Unary) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// Multiplies by a tensor.
    pub fn gate(self, gate: &'a Tensor) -> Self {
        Self { gate: Some(gate), ..self }
    }

    /// Adds another tensor.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Writes into a view of the result's shape. It may be the gate or the residual itself, but overlaps nothing else.
    pub fn output(self, output: &'a Tensor) -> Self {
        Self { output: Some(output), ..self }
    }

    /// The bias, the gate and the residual.
    pub(crate) fn terms(&self) -> [Option<&'a Tensor>; 3] {
        [self.bias, self.gate, self.residual]
    }

    /// The activation's code in `ending.h`.
    pub(crate) fn activation_code(&self) -> Result<i32> {
        let Some(activation) = self.activation else { return Ok(0) };
        let refuse = || Error::invalid(OP, format!("its activation is one of {ACTIVATIONS:?}, not {activation:?}"));
        Ok(ACTIVATIONS.iter().position(|&known| known == activation).ok_or_else(refuse)? as i32 + 1)
    }

    /// For an output `[batch, rows, columns]`, whose shape the terms have, as does a `stored` product.
    pub(crate) fn args(&self, output: &Tensor, stored: Option<&Tensor>) -> Result<EndingArgs> {
        let mut all = self.terms().into_iter().chain([Some(output), stored]).flatten();
        Ok(EndingArgs {
            output: Matrices::of(output),
            terms: self.terms().map(|term| term.map_or(Matrices::zeroed(), Matrices::of)),
            extents: [int(OP, output.shape[1])?, int(OP, output.shape[2])?],
            activation: self.activation_code()?,
            aligned: all.all(|tensor| tensor.has_aligned_runs(2, RUN)).into(),
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Matrices {
    start: u64,
    strides: [i64; 2],
}

impl Matrices {
    fn of(tensor: &Tensor) -> Self {
        Self { start: tensor.address(), strides: [0, 1].map(|axis| tensor.strides[axis] as i64) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct EndingArgs {
    output: Matrices,
    terms: [Matrices; 3],
    extents: [i32; 2],
    activation: i32,
    aligned: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct StoredArgs {
    ending: EndingArgs,
    product: Matrices,
    row_runs: u32,
    runs: u32,
}

impl Device {
    /// Applies an ending to a stored product, into `output`, which may be that product. All are as [`Ending::args`]
    /// takes them, and none is empty.
    pub(crate) fn end_product(&self, stored: &Tensor, ending: Ending, output: &Tensor) -> Result<()> {
        let in_place = stored.is_same_view(output);
        if in_place && ending.activation.is_none() && ending.terms().iter().all(Option::is_none) {
            return Ok(());
        }
        let row_runs = output.shape[2].div_ceil(RUN);
        let runs = output.shape[0] * output.shape[1] * row_runs;
        if let Some(axis) = (0..2).find(|&axis| runs > MAX_STEPS / RUN && output.shape[axis] > 1) {
            let (all, half) = (output.shape[axis], output.shape[axis] / 2);
            return [(0, half), (half, all - half)].into_iter().try_for_each(|(start, length)| {
                let part = |tensor: &Tensor| tensor.narrow(axis, start, length);
                let [bias, gate, residual] = ending.terms().map(|term| term.map(part).transpose());
                let terms = [bias?, gate?, residual?];
                let [bias, gate, residual] = terms.each_ref().map(Option::as_ref);
                self.end_product(&part(stored)?, Ending { bias, gate, residual, ..ending }, &part(output)?)
            });
        }
        let args = StoredArgs {
            ending: ending.args(output, Some(stored))?,
            product: Matrices::of(stored),
            row_runs: row_runs as u32,
            runs: runs as u32,
        };
        let grid = [args.runs.div_ceil(THREADS), 1, 1];
        self.launch(&programs::ending(self.chip(), output.dtype), "end_product", grid, THREADS, &args)
    }
}
