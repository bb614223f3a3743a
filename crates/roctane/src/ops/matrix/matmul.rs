//! Matrix products.

use bytemuck::{Pod, Zeroable};

use super::matvec;
use super::pack::Side;
use super::product::{Product, Window};
use super::unit::MatrixUnit;
use crate::ops::general::walk::{Axis, Walk, WalkArgs};
use crate::ops::launch::{Class, Data, FLOATS, MAX_DEPTH, THREADS, int};
use crate::ops::programs::{self, Target};
use crate::ops::views::broadcast_shape;
use crate::{Binary, DType, Device, Error, Result, Tensor};

const OP: &str = "matmul";

/// `SIDE` in `matmul.hip`.
const SIDE: usize = 32;

/// The multiplications of 64 bits in one launch. The slowest supported chip takes about 0.2 s over them.
const MAX_PRODUCTS: usize = 1 << 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MatmulArgs {
    walk: WalkArgs<5>,
    output: Data,
    factors: [Data; 2],
    extents: [u64; 3],
    strides: [u64; 4],
}

impl Device {
    /// `[.., m, k]` times `[.., k, n]`, whose batch axes broadcast together. The result is row-major.
    ///
    /// f64 is summed in f64 and the other floats in f32; integers wrap. Any strides work. Up to 32 rows read a layer's
    /// transposed weights where they lie. Otherwise the right operand is packed at each call, which a 1x1
    /// [`Filter`](crate::Filter) avoids.
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let dtype = self.operands(a, &[b])?;
        let unfit = || Error::invalid(OP, format!("{:?} and {:?} do not multiply", a.shape, b.shape));
        let (a_batch, &[m, k]) = a.shape.split_last_chunk().ok_or_else(unfit)?;
        let (b_batch, &[_, n]) = b.shape.split_last_chunk().filter(|(_, [rows, _])| *rows == k).ok_or_else(unfit)?;
        let batch = broadcast_shape(OP, [a_batch, b_batch]).map_err(|_| unfit())?;
        let batched = |rows, columns| [&batch[..], &[rows, columns]].concat();
        if a.is_empty() || b.is_empty() {
            return self.zeros(&batched(m, n), dtype);
        }
        if k > MAX_DEPTH {
            return self.matmul_in_parts(a, b, &batched(m, n));
        }
        let (a, b) = (a.broadcast_to(&batched(m, k))?, b.broadcast_to(&batched(k, n))?);
        if Class::of(dtype) != Class::Single {
            return self.plain_matmul(&a, &b, &batched(m, n));
        }
        if !FLOATS.contains(&dtype) {
            return self.cast(&self.matmul(&self.cast(&a, DType::F32)?, &self.cast(&b, DType::F32)?)?, dtype);
        }

        let count = batch.iter().product();
        let stacked = |t: &Tensor| {
            let (shape, strides) = (&t.shape[batch.len()..], &t.strides[batch.len()..]);
            if (0..batch.len()).all(|axis| t.stride_in(t.shape.len(), axis) == 0) {
                return Ok(t.view([&[1], shape].concat(), [&[0], strides].concat()));
            }
            self.reshaped(t, &[&[count], shape].concat())
        };
        let (mut a, b) = (stacked(&a)?.broadcast_to(&[count, m, k])?, stacked(&b)?);
        // Matrices that share their right operand fill tiles better as one tall matrix.
        if b.shape[0] == 1
            && let Ok(tall) = a.reshape(&[1, count * m, k])
        {
            a = tall;
        }
        if matvec::suits(&a, &b) {
            let lines = b.permute(&[0, 2, 1])?.broadcast_to(&[a.shape[0], n, k])?;
            return self.matvec(&a, &lines, None, None)?.reshape(&batched(m, n));
        }
        self.matmul_on(self.matrix_unit(dtype)?, &a, &b)?.reshape(&batched(m, n))
    }

    /// Adds up the products of parts of the depth, in the type of the arithmetic, so that the result is rounded once.
    fn matmul_in_parts(&self, a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let (depth, wide) = (a.shape[a.shape.len() - 1], a.dtype.arithmetic());
        int(OP, depth)?;
        let total = self.zeros(shape, wide)?;
        for start in (0..depth).step_by(MAX_DEPTH) {
            let part = |factor: &Tensor, from_end| {
                self.cast(&factor.narrow(factor.shape.len() - from_end, start, MAX_DEPTH.min(depth - start))?, wide)
            };
            self.binary_into(Binary::Add, &total, &self.matmul(&part(a, 1)?, &part(b, 2)?)?, &total)?;
        }
        self.cast(&total, a.dtype)
    }

    /// Both operands have all the batch axes.
    fn plain_matmul(&self, a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let output = self.empty(shape, a.dtype)?;
        let (down, across) = (shape.len() - 2, shape.len() - 1);
        let tiled = |axis: usize| {
            let [to, left, right] = [&output, a, b].map(|tensor| tensor.strides[axis] as isize);
            let (side, strides) = match shape.len() - axis {
                1 => (SIDE, [to, 0, right, 0, 1]),
                2 => (SIDE, [to, left, 0, 1, 0]),
                _ => (1, [to, left, right, 0, 0]),
            };
            Axis { size: shape[axis].div_ceil(side), strides: strides.map(|stride| stride * side as isize) }
        };
        let program = programs::general(&roctane_kernels::MATMUL, self.chip(), Class::of(a.dtype));
        let limit = MAX_PRODUCTS / (SIDE * SIDE) / a.shape[across];
        Walk::new((0..shape.len()).rev().map(tiled)).pieces(limit, &mut |walk| {
            let args = MatmulArgs {
                walk,
                output: output.data(),
                factors: [a.data(), b.data()],
                extents: [shape[down], shape[across], a.shape[across]].map(|extent| extent as u64),
                strides: [a.strides[down], b.strides[across], a.strides[across], b.strides[down]].map(|s| s as u64),
            };
            self.launch(&program, "matmul", [walk.count, 1, 1], THREADS, &args)
        })?;
        Ok(output)
    }

    /// `[batch, m, k]` times `[batch or 1, k, n]`. Neither is empty.
    pub(crate) fn matmul_on(&self, unit: MatrixUnit, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let (batch, m, n) = (a.shape[0], a.shape[1], b.shape[2]);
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
            input: &as_image(a),
            packed: &packed,
            batched: b.shape[0] > 1,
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
