//! Matrix products.

use bytemuck::{Pod, Zeroable};

use super::dense::Dense;
use super::ending::Ending;
use crate::dims::Dims;
use crate::memory::Doubts;
use crate::ops::general::walk::{Axis, Walk, WalkArgs};
use crate::ops::launch::{Class, Data, FLOATS, MAX_DEPTH, THREADS, int};
use crate::ops::programs;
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
    /// f64 is summed in f64 and the other floats in f32; integers wrap. Any strides work. Operands are read where they
    /// lie, whichever of their last two axes is consecutive, so a layer's weights need no other form.
    pub fn matmul(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        self.matmul_ending(a, b, Ending::new())
    }

    /// [`Device::matmul`], with the pointwise steps that follow it done before the result is stored.
    ///
    /// ```
    /// # use roctane::{Device, DeviceOptions, Ending, Unary};
    /// # let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
    /// let x = device.tensor_from_slice(&[1.0f32, 2.0], &[1, 2])?;
    /// let weight = device.tensor_from_slice(&[1.0f32, 1.0, -1.0, -1.0], &[2, 2])?;
    /// let bias = device.tensor_from_slice(&[0.5f32, 0.5], &[2])?;
    /// let layer = Ending::new().bias(&bias).activation(Unary::Relu);
    /// assert_eq!(device.matmul_ending(&x, &weight.permute(&[1, 0])?, layer)?.to_vec::<f32>()?, [3.5, 0.0]);
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn matmul_ending(&self, a: &Tensor, b: &Tensor, ending: Ending) -> Result<Tensor> {
        let shape = self.check_matmul(a, b, &ending)?;
        let (dtype, depth) = (a.dtype, a.shape[a.shape.len() - 1]);
        let (batch, &[m, n]) = shape.split_last_chunk().expect("a product has rows and columns");
        let batched = |rows, columns| [batch, &[rows, columns]].concat();
        let plain = if a.is_empty() || b.is_empty() {
            self.zeros(&shape, dtype)?
        } else if depth > MAX_DEPTH {
            self.matmul_in_parts(a, b, &shape)?
        } else if Class::of(dtype) != Class::Single {
            self.plain_matmul(&a.broadcast_to(&batched(m, depth))?, &b.broadcast_to(&batched(depth, n))?, &shape)?
        } else if !FLOATS.contains(&dtype) {
            self.cast(&self.matmul(&self.cast(a, DType::F32)?, &self.cast(b, DType::F32)?)?, dtype)?
        } else {
            let doubts = Doubts::of(ending.terms().into_iter().flatten().chain([a, b]));
            return self.float_matmul(a, b, &shape, ending).inspect(|result| self.pass_on(doubts, result));
        };
        self.end_in_steps(plain, ending)
    }

    /// The shape of the product, if the operands and the ending go together.
    pub(crate) fn check_matmul(&self, a: &Tensor, b: &Tensor, ending: &Ending) -> Result<Dims> {
        self.operands(a, &[b])?;
        let unfit = || Error::invalid(OP, format!("{:?} and {:?} do not multiply", a.shape, b.shape));
        let (a_batch, &[m, k]) = a.shape.split_last_chunk().ok_or_else(unfit)?;
        let (b_batch, &[_, n]) = b.shape.split_last_chunk().filter(|(_, [rows, _])| *rows == k).ok_or_else(unfit)?;
        let mut shape = broadcast_shape(OP, [a_batch, b_batch]).map_err(|_| unfit())?;
        shape.extend([m, n]);
        self.check_ending(OP, a, &shape, ending, [b])?;
        Ok(shape)
    }

    /// Checks an ending of a product of this shape. `others` are what the product reads besides `left`.
    pub(super) fn check_ending<'a>(
        &self,
        op: &'static str,
        left: &Tensor,
        shape: &[usize],
        ending: &Ending,
        others: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<()> {
        ending.activation_code()?;
        for term in ending.terms().into_iter().flatten() {
            self.operands(left, &[term])?;
            term.broadcast_to(shape)?;
        }
        if let Some(output) = ending.output {
            self.check_output(op, left, shape, output)?;
            let mut read_anywhere: Vec<_> = others.into_iter().collect();
            read_anywhere.extend(ending.bias.into_iter().chain([left]));
            let read_in_place: Vec<_> = ending.gate.into_iter().chain(ending.residual).collect();
            output.check_writable(op, &read_anywhere, &read_in_place)?;
        }
        Ok(())
    }

    fn float_matmul(&self, a: &Tensor, b: &Tensor, shape: &[usize], ending: Ending) -> Result<Tensor> {
        let (batch, &[_, n]) = shape.split_last_chunk().expect("a product has rows and columns");
        let right = self.stacked(b, batch, [a.shape[a.shape.len() - 1], n])?;
        self.stacked_product(a, shape, right.strides[0] == 0, ending, |left, output, ending| {
            self.dense_product(&Dense { left, right: &right.narrow(0, 0, left.shape[0])?, output, ending })
        })
    }

    /// The tensor broadcast to a batch of matrices, with one axis for the batch.
    fn stacked(&self, tensor: &Tensor, batch: &[usize], [rows, columns]: [usize; 2]) -> Result<Tensor> {
        let shape: Dims = batch.iter().copied().chain([rows, columns]).collect();
        let whole = if tensor.shape == shape { tensor } else { &tensor.broadcast_to(&shape)? };
        self.reshaped(whole, &[batch.iter().product(), rows, columns])
    }

    /// Makes a result of `shape` by `multiply`, which gets the left operand, the output and the ending with one batch
    /// axis, as [`Dense`] has them.
    pub(super) fn stacked_product(
        &self,
        left: &Tensor,
        shape: &[usize],
        shares_right: bool,
        ending: Ending,
        multiply: impl FnOnce(&Tensor, &Tensor, Ending) -> Result<()>,
    ) -> Result<Tensor> {
        let (batch, [m, n]) = shape.split_last_chunk().map_or((&[][..], [1, shape[0]]), |(batch, last)| (batch, *last));
        let (count, depth) = (batch.iter().product(), left.shape[left.shape.len() - 1]);
        let in_rows = |tensor: &Tensor| n == 1 || tensor.strides[2] == 1;
        let term = |term: &Tensor| {
            let term = self.stacked(term, batch, [m, n])?;
            if in_rows(&term) { Ok(term) } else { self.fresh_copy(&term) }
        };
        let [bias, gate, residual] = ending.terms().map(|tensor| tensor.map(term).transpose());
        let in_place = ending.output.and_then(|output| output.reshape(&[count, m, n]).ok()).filter(in_rows);
        let result = in_place.clone().map_or_else(|| self.empty(&[count, m, n], left.dtype), Ok)?;

        let mut rows = [Some(self.stacked(left, batch, [m, depth])?), Some(result.clone()), bias?, gate?, residual?];
        // Matrices that share their right operand fill tiles better as one tall matrix.
        if count > 1 && shares_right {
            let tall = |tensor: &Tensor| tensor.reshape(&[1, count * m, tensor.shape[2]]);
            let all = rows.each_ref().map(|tensor| tensor.as_ref().map(tall));
            if all.iter().flatten().all(Result::is_ok) {
                rows = all.map(|tensor| tensor.and_then(Result::ok));
            }
        }
        let [Some(left), Some(output), bias, gate, residual] = rows.each_ref().map(Option::as_ref) else {
            unreachable!("the first two are always there")
        };
        multiply(left, output, Ending { bias, gate, residual, output: None, ..ending })?;

        let Some(wanted) = ending.output else { return result.reshape(shape) };
        if in_place.is_none() {
            self.copy(&result.reshape(shape)?, wanted)?;
        }
        Ok(wanted.clone())
    }

    /// The ending of a product that no matrix kernel made, as separate ops.
    pub(super) fn end_in_steps(&self, result: Tensor, ending: Ending) -> Result<Tensor> {
        let step = |function, term: Option<&Tensor>| {
            term.map_or(Ok(()), |term| self.binary_into(function, &result, term, &result))
        };
        step(Binary::Add, ending.bias)?;
        ending.activation.map_or(Ok(()), |function| self.unary_into(function, &result, &result))?;
        step(Binary::Mul, ending.gate)?;
        step(Binary::Add, ending.residual)?;
        let Some(output) = ending.output else { return Ok(result) };
        self.copy(&result, output)?;
        Ok(output.clone())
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
        self.inherit(&output, [a, b]);
        Ok(output)
    }
}
