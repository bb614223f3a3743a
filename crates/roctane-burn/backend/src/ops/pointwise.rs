//! Functions of one, two or three elements.

use burn_backend::{DType, Scalar, Shape};
use roctane::{Binary, Device, Operand, Tensor, Unary};

use crate::Primitive;
use crate::dtype::{number, stored, wide};
use crate::failure::Result;

/// The shape that operands broadcast to. If they do not, the op will say so.
pub(super) fn broadcast(shapes: &[&[usize]]) -> Shape {
    let mut all = vec![1; shapes.iter().map(|shape| shape.len()).max().unwrap_or(0)];
    for shape in shapes {
        all.iter_mut().rev().zip(shape.iter().rev()).filter(|(own, _)| **own == 1).for_each(|(own, new)| *own = *new);
    }
    all.into()
}

/// `a` and `b` combined, in the memory of `a` if it is the caller's alone and has the result's shape.
fn combine(device: &Device, function: Binary, a: Tensor, b: Operand, shape: &[usize]) -> Result<Tensor> {
    if a.is_exclusive() && a.shape() == shape {
        device.binary_into(function, &a, b, &a)?;
        return Ok(a);
    }
    Ok(device.binary(function, &a, b)?)
}

impl Primitive {
    pub(crate) fn unary(self, function: Unary) -> Self {
        self.defer_unary(function).unwrap_or_else(|| {
            self.map(|device, tensor| match tensor.is_exclusive() {
                true => Ok(device.unary_into(function, &tensor, &tensor).map(|()| tensor)?),
                false => Ok(device.unary(function, &tensor)?),
            })
        })
    }

    pub(crate) fn binary(self, function: Binary, other: Self) -> Self {
        self.defer_binary(function, &other).unwrap_or_else(|| {
            let shape = broadcast(&[&self.shape, &other.shape]);
            self.reshaping(&shape, |device, a| combine(device, function, a, (&other.get()?).into(), &shape))
        })
    }

    pub(crate) fn scalar(self, function: Binary, value: Scalar) -> Self {
        let shape = self.shape.clone();
        self.map(|device, tensor| combine(device, function, tensor, number(value).into(), &shape))
    }

    pub(super) fn test(self, function: Unary, dtype: impl Into<DType>) -> Self {
        let shape = self.shape.clone();
        self.derive(shape, dtype, |device, tensor| Ok(device.unary(function, &tensor)?))
    }

    pub(super) fn compare(self, function: Binary, other: Self, dtype: impl Into<DType>) -> Self {
        let shape = broadcast(&[&self.shape, &other.shape]);
        self.derive(shape, dtype, |device, tensor| Ok(device.binary(function, &tensor, &other.get()?)?))
    }

    pub(super) fn compare_scalar(self, function: Binary, value: Scalar, dtype: impl Into<DType>) -> Self {
        let shape = self.shape.clone();
        self.derive(shape, dtype, |device, tensor| Ok(device.binary(function, &tensor, number(value))?))
    }

    pub(super) fn clamp(self, low: Scalar, high: Scalar) -> Self {
        self.map(|device, tensor| Ok(device.clamp(&tensor, number(low), number(high))?))
    }

    pub(super) fn mask_where(self, mask: Self, value: Self) -> Self {
        let shape = broadcast(&[&self.shape, &mask.shape, &value.shape]);
        self.reshaping(shape, |device, tensor| Ok(device.select(&mask.get()?, &value.get()?, &tensor)?))
    }

    pub(super) fn mask_fill(self, mask: Self, value: Scalar) -> Self {
        let shape = broadcast(&[&self.shape, &mask.shape]);
        self.reshaping(shape, |device, tensor| Ok(device.select(&mask.get()?, number(value), &tensor)?))
    }

    /// The powers that have a cheaper and exact form take it.
    pub(super) fn power(self, exponent: Scalar) -> Self {
        match exponent.elem::<f64>() {
            1.0 => self,
            -1.0 if self.dtype.is_float() => self.unary(Unary::Recip),
            2.0 => self.unary(Unary::Square),
            _ => self.scalar(Binary::Pow, exponent),
        }
    }

    /// The result of an op of several steps on floats, which is given them widened, and is rounded once.
    pub(super) fn widened(self, op: impl FnOnce(&Device, Tensor) -> Result<Tensor>) -> Self {
        let dtype = wide(self.dtype);
        self.map(|device, tensor| op(device, device.cast(&tensor, dtype)?))
    }

    pub(super) fn matmul(self, other: Self) -> Self {
        let ([a, b], rank) = ([&self.shape, &other.shape], self.shape.len());
        let mut shape = broadcast(&[a, b]);
        if rank >= 2 && b.len() == rank {
            (shape[rank - 2], shape[rank - 1]) = (a[rank - 2], b[rank - 1]);
        }
        self.reshaping(shape, |device, tensor| Ok(device.matmul(&tensor, &other.get()?)?))
    }

    pub(super) fn cross(self, other: Self, axis: usize) -> Self {
        let (shape, dtype) = (broadcast(&[&self.shape, &other.shape]), self.dtype);
        self.reshaping(&shape, |device, a| {
            let (a, b) = (device.cast(&a, wide(dtype))?, device.cast(&other.get()?, wide(dtype))?);
            let output = device.empty(&shape, stored(dtype))?;
            let product =
                |i: usize, j: usize| device.binary(Binary::Mul, &a.narrow(axis, i % 3, 1)?, &b.narrow(axis, j % 3, 1)?);
            for i in 0..3 {
                let component = device.binary(Binary::Sub, &product(i + 1, i + 2)?, &product(i + 2, i + 1)?)?;
                device.copy(&component, &output.narrow(axis, i, 1)?)?;
            }
            Ok(output)
        })
    }
}
