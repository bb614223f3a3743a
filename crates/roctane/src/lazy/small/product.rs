//! Products with small weights.

use std::sync::Arc;

use super::{Blocks, Small, small_of};
use crate::dims::Dims;
use crate::lazy::op::{Arg, Op, Product};
use crate::lazy::value::View;
use crate::lazy::{Graph, Pointwise, Value};
use crate::ops::FLOATS;
use crate::tensor::view_byte_len;
use crate::{DType, Device, Ending, Error, Result, Tensor};

/// What makes a [`Product`] one with the transpose of a small matrix.
pub(in crate::lazy) struct SmallProduct {
    pub weight: Small,
    /// Its rows came in f32, and its result goes back to that.
    pub is_narrowed: bool,
}

impl Graph {
    /// `[.., depth]` times the transpose of `[lines, depth]` blocks, in the rows' type.
    ///
    /// Many rows of f32 are rounded to bf16, as is their result, where the matrix units take that.
    pub fn quantized_matmul(&self, rows: &Value, blocks: Blocks) -> Result<Value> {
        const OP: &str = "quantized_matmul";
        if let [depth] = *rows.shape() {
            let product = self.quantized_matmul(&self.reshape(rows, &[1, depth])?, blocks)?;
            return self.reshape(&product, &[product.len()]);
        }
        let (rows, weight) = (self.input(rows)?, self.blocks(blocks)?);
        let (outer, lines) = match (rows.shape().split_last(), blocks.shape) {
            (Some((depth, outer)), [lines, length]) if depth == length => (outer, *lines),
            (_, shape) => {
                let problem =
                    format!("an input of {:?} does not multiply a quantized matrix of {shape:?}", rows.shape());
                return Err(Error::invalid(OP, problem));
            }
        };
        let shape: Dims = outer.iter().copied().chain([lines]).collect();
        if !FLOATS.contains(&rows.dtype()) {
            return Err(Error::invalid(OP, format!("it takes f32, f16 or bf16, not {}", rows.dtype())));
        }
        if !self.gains_by_narrowing(rows.dtype(), outer.iter().product())? {
            return self.add_product(rows, SmallProduct { weight, is_narrowed: false }, &shape);
        }
        let product = self.add_product(self.narrowed(&rows)?, SmallProduct { weight, is_narrowed: true }, &shape)?;
        self.step(Pointwise::Cast(DType::F32), vec![Arg::View(product.0.clone())])
    }

    /// The checked product of `left` and `right`, if that is the transpose of some lines of an fp8 matrix.
    pub(in crate::lazy) fn small_matmul(&self, left: &View, right: &View, shape: &[usize]) -> Option<Result<Value>> {
        let small = small_of(&right.node).filter(|small| small.lasts(&right.node.form))?;
        let (form, depth) = (&right.form, right.node.form.shape[1]);
        let (batch, &[taken, count]) = form.shape.split_last_chunk()?;
        let steps = batch.iter().map(|_| 0).chain([1, depth]);
        let mut axes = form.shape.iter().zip(form.strides.iter()).zip(steps);
        let is_turned = axes.all(|((&extent, &stride), step)| extent == 1 || stride == step);
        let keeps_rows = left.shape()[..left.shape().len() - 1] == shape[..shape.len() - 1];
        if !is_turned || !keeps_rows || taken != depth || !form.offset.is_multiple_of(depth) || form.is_empty() {
            return None;
        }
        let weight = small.lines(form.offset / depth, count);
        Some(
            weight
                .and_then(|weight| self.add_product(left.clone(), SmallProduct { weight, is_narrowed: false }, shape)),
        )
    }

    fn add_product(&self, left: View, small: SmallProduct, shape: &[usize]) -> Result<Value> {
        view_byte_len(shape, left.dtype())?;
        let (form, right) = (self.form(shape, left.dtype()), small.weight.codes.clone());
        let product = Product { left, right, policy: self.working.matmul_policy(), small: Some(Arc::new(small)) };
        self.add(Op::Product(product), form)
    }

    /// Queues `[.., depth]` times the transpose of a small matrix.
    pub(in crate::lazy) fn multiply(
        &self,
        device: &Device,
        rows: &Tensor,
        weight: &Small,
        ending: Ending,
    ) -> Result<Tensor> {
        let parts = self.parts(weight)?;
        let Some([down, up]) = &parts.side else {
            return device.quantized_matmul_ending(rows, parts.base(), ending);
        };
        device.quantized_matmul_ending(rows, parts.base().low_rank(down, up), ending)
    }
}
