//! A layer's product with its small weights.

use super::super::matvec::MAX_ROWS;
use super::super::unit::MatrixUnit;
use super::Quantized;
use crate::{Binary, DType, Device, Ending, Error, Result, Tensor};

const OP: &str = "quantized_matmul";

impl Device {
    /// The plain `[lines, depth]` values of the weights, without their term of low rank.
    pub fn widen(&self, weights: Quantized, dtype: DType) -> Result<Tensor> {
        self.check_weights("widen", &weights)?;
        match (weights.format, weights.scale) {
            (Some(format), _) => self.dequantize(weights.codes, format, dtype),
            (None, None) => self.cast(weights.codes, dtype),
            (None, Some(scale)) => {
                let scale = self.reshaped(scale, &[scale.len(), 1])?;
                self.cast(&self.binary(Binary::Mul, &self.cast(weights.codes, DType::F32)?, &scale)?, dtype)
            }
        }
    }

    /// `[.., depth]` times the transpose of the weights, with an ending, in the input's type.
    pub fn quantized_matmul_ending(&self, input: &Tensor, weights: Quantized, ending: Ending) -> Result<Tensor> {
        self.check_quantized_matmul(input, &weights, &ending)?;
        let mut plain = self.widen(weights, input.dtype)?;
        if let Some([down, up]) = weights.low_rank {
            plain = self.binary(Binary::Add, &plain, &self.cast(&self.matmul(up, down)?, input.dtype)?)?;
        }
        self.matmul_ending(input, &plain.permute(&[1, 0])?, ending)
    }

    /// The shape of the product, if the input, the weights and the ending go together.
    pub(crate) fn check_quantized_matmul(
        &self,
        input: &Tensor,
        weights: &Quantized,
        ending: &Ending,
    ) -> Result<Vec<usize>> {
        self.float_operands(OP, input, &[])?;
        let [lines, depth] = self.check_weights(OP, weights)?;
        let Some((_, outer)) = input.shape.split_last().filter(|(length, _)| **length == depth) else {
            return Err(Error::invalid(OP, format!("rows of {:?} do not multiply lines of {depth}", input.shape)));
        };
        let shape = [outer, &[lines]].concat();
        for term in ending.terms().into_iter().flatten() {
            self.operands(input, &[term])?;
            term.broadcast_to(&shape)?;
        }
        Ok(shape)
    }

    /// The type that so many rows of `dtype` are rounded to before they are multiplied.
    pub(crate) fn quantized_rows_type(&self, dtype: DType, rows: usize) -> Result<DType> {
        // Unlike f16, bf16 cannot overflow, and it is as precise as the 8 bits that other runtimes round rows to.
        let narrows = dtype == DType::F32 && rows > MAX_ROWS && self.matrix_unit(DType::BF16)? != MatrixUnit::Fma;
        Ok(if narrows { DType::BF16 } else { dtype })
    }
}
