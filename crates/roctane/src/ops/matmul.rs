//! Matrix products.

use super::launch::extents;
use super::matrix::MatrixUnit;
use super::pack::Side;
use super::product::{Product, Window};
use super::programs::Target;
use crate::{Device, Error, Result, Tensor};

const OP: &str = "matmul";

impl Device {
    /// `[m, k]` times `[k, n]`, summed in f32. Either may have a batch axis in front; a batch of one is repeated.
    ///
    /// Any strides work. The right operand is packed at each call, so a layer's weights are better held as a 1x1
    /// [`Filter`](crate::Filter).
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let dtype = self.float_operands(OP, a, &[b])?;
        let batched = |t: &Tensor| match t.shape[..] {
            [rows, columns] => t.broadcast_to(&[1, rows, columns]),
            _ => Ok(t.clone()),
        };
        let product = self.matmul_on(self.matrix_unit(dtype)?, &batched(a)?, &batched(b)?)?;
        if a.shape.len() == 2 && b.shape.len() == 2 { product.reshape(&product.shape[1..]) } else { Ok(product) }
    }

    pub(super) fn matmul_on(&self, unit: MatrixUnit, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let [a_batch, m, k] = extents(OP, a, "optional batch, rows, columns")?;
        let [b_batch, b_rows, n] = extents(OP, b, "optional batch, rows, columns")?;
        let batch = if a_batch == 1 { b_batch } else { a_batch };
        if k != b_rows || ![1, batch].contains(&b_batch) {
            return Err(Error::invalid(OP, format!("{:?} and {:?} do not multiply", a.shape, b.shape)));
        }
        if a.is_empty() || b.is_empty() {
            return self.zeros(&[batch, m, n], a.dtype);
        }
        let target = Target { chip: self.chip(), dtype: a.dtype, unit };
        let packed = self.pack(target, Side::Right, &b.permute(&[0, 2, 1])?, [0, 0])?;
        let output = self.empty(&[batch, m, n], a.dtype)?;
        // A matrix is an image with one row: its rows are the pixels, and its columns the channels.
        let as_image =
            |t: &Tensor| t.view(vec![batch, t.shape[2], 1, m], vec![t.strides[0], t.strides[2], 0, t.strides[1]]);
        self.product(&Product {
            op: OP,
            target,
            window: Window::POINTWISE,
            padding: [0, 0],
            input: &as_image(&a.broadcast_to(&[batch, m, k])?),
            packed: &packed,
            batched: b_batch > 1,
            bias: None,
            norm: None,
            residual: None,
            relu: false,
            output: &as_image(&output),
            wants_moments: false,
        })?;
        Ok(output)
    }
}
