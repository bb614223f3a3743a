//! The ops that the graph has nodes for. Each makes the eager op's checks at once, and gives the eager op's value.

use super::form::{self, compose, in_order};
use super::graph::shelve_unread;
use super::op::{self, Arg, Convolution, Op, Product, Rows};
use super::value::View;
use super::{Graph, Pointwise, RowKind, RowNorm, Value, patterns};
use crate::ops::{CHANNELS_LAST, FLOATS, broadcast_shape, check_axes, check_float, extents};
use crate::tensor::view_byte_len;
use crate::{DType, Ending, Error, FilterOptions, Fold, Pending, Result, Scalar, Tensor, bf16, f16};

/// An operand of [`Graph::pointwise`].
#[derive(Debug, Clone, Copy)]
pub enum Input<'a> {
    /// It broadcasts against the other values.
    Value(&'a Value),
    /// It takes the arithmetic of the values beside it.
    Scalar(Scalar),
}

impl<'a> From<&'a Value> for Input<'a> {
    fn from(value: &'a Value) -> Self {
        Self::Value(value)
    }
}

impl<T: Into<Scalar>> From<T> for Input<'_> {
    fn from(number: T) -> Self {
        Self::Scalar(number.into())
    }
}

impl Graph {
    pub(super) fn form(&self, shape: &[usize], dtype: DType) -> Tensor {
        form::row_major(&self.nothing, shape, dtype)
    }

    /// A dense form that lies as the first of `models` that has an order.
    pub(super) fn form_like<'a>(
        &self,
        shape: &[usize],
        dtype: DType,
        models: impl IntoIterator<Item = &'a View>,
    ) -> Tensor {
        let form = self.form(shape, dtype);
        let order = |model: &View| if model.is_row_major() { Some(None) } else { model.order().map(Some) };
        match models.into_iter().find_map(order).flatten() {
            Some(order) => in_order(form, &order),
            None => form,
        }
    }

    /// Row-major, unless one of `models` has another axis innermost, as images do.
    fn plain_form<'a>(&self, shape: &[usize], dtype: DType, models: impl IntoIterator<Item = &'a View>) -> Tensor {
        let is_turned = |model: &&View| {
            let long = |axis: &usize| model.shape()[*axis] > 1;
            model.order().is_some_and(|order| order.into_iter().rfind(long) != (0..shape.len()).rfind(long))
        };
        self.form_like(shape, dtype, models.into_iter().find(is_turned))
    }

    pub(super) fn input(&self, value: &Value) -> Result<View> {
        self.working.check_owns(&value.0.form).map(|()| value.input())
    }

    /// Unspecified values. They take no memory unless they are read, or written in part.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Value> {
        view_byte_len(shape, dtype)?;
        self.add(Op::Empty, self.form(shape, dtype))
    }

    /// As [`Device::full`](crate::Device::full).
    pub fn full(&self, shape: &[usize], number: impl Into<Scalar>, dtype: DType) -> Result<Value> {
        view_byte_len(shape, dtype)?;
        // It stands in for the elements, so it is rounded as they are.
        let number = match (number.into(), dtype) {
            (number, DType::F16) => f16::from_f32(number.float() as f32).into(),
            (number, DType::BF16) => bf16::from_f32(number.float() as f32).into(),
            (number, _) => number,
        };
        self.add(Op::Fill(number), self.form(shape, dtype))
    }

    /// The result of a collective. It is finished only when it is needed, so this thread can first call for other ranks.
    pub fn collective(&self, pending: Pending) -> Result<Value> {
        let (shape, dtype) = pending.form();
        let form = self.form(shape, dtype);
        self.add(Op::Collective(pending.into()), form)
    }

    /// A value of its own with the same elements. Its readers take them from where they lie, if strides can say how.
    pub fn copy(&self, value: &Value) -> Result<Value> {
        self.copy_of(self.input(value)?)
    }

    pub(super) fn copy_of(&self, view: View) -> Result<Value> {
        let form = match compose(&view.node.form, &view.form).and_then(|lying| form::dense_order(&lying)) {
            Some(order) => in_order(self.form(view.shape(), view.dtype()), &order),
            None => self.plain_form(view.shape(), view.dtype(), [&view]),
        };
        self.add(Op::Copy(view), form)
    }

    /// Any view of a value, with an offset and strides that count in its row-major order.
    pub fn strided(&self, value: &Value, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Value> {
        let view = &value.0;
        if view.form.is_contiguous() {
            let is_same = offset == 0 && view.form.shape == shape && view.form.strides == strides;
            return Ok(Value::new(if is_same {
                view.clone()
            } else {
                view.with(view.form.strided(offset, shape, strides)?)
            }));
        }
        let layout = self.form(&[view.form.len()], view.dtype()).strided(offset, shape, strides)?;
        match compose(&view.form, &layout) {
            Some(form) => Ok(Value::new(view.with(form))),
            None => Ok(Value::new(self.copy(value)?.0.with(layout))),
        }
    }

    /// As [`Device::reshaped`](crate::Device::reshaped).
    pub fn reshape(&self, value: &Value, shape: &[usize]) -> Result<Value> {
        self.reshape_view(&value.0, shape).map(Value::new)
    }

    pub(super) fn reshape_view(&self, view: &View, shape: &[usize]) -> Result<View> {
        if view.shape() == shape {
            return Ok(view.clone());
        }
        if let Ok(form) = view.form.reshape(shape) {
            return Ok(view.with(form));
        }
        self.working.check_owns(&view.form)?;
        let layout = self.form(view.shape(), view.dtype()).reshape(shape)?;
        Ok(self.copy_of(view.clone().direct())?.0.with(layout))
    }

    /// A pointwise op. Its values broadcast together.
    pub fn pointwise(&self, op: Pointwise, inputs: &[Input]) -> Result<Value> {
        let arg = |input: &Input| match *input {
            Input::Value(value) => self.input(value).map(Arg::View),
            Input::Scalar(number) => Ok(Arg::Scalar(number)),
        };
        let mut args = Vec::with_capacity(inputs.len());
        inputs.iter().try_for_each(|input| arg(input).map(|arg| args.push(arg)))?;
        self.step(op, args)
    }

    pub(super) fn step(&self, op: Pointwise, mut args: Vec<Arg>) -> Result<Value> {
        let dtype = op.result_type(&op::types(&args))?;
        let shape = broadcast_shape(op.name(), args.iter().filter_map(Arg::view).map(View::shape))?;
        for arg in &mut args {
            if let Arg::View(view) = arg
                && view.shape() != shape
            {
                *view = view.with(view.form.broadcast_to(&shape)?);
            }
        }
        if let (Pointwise::Cast(_), [Arg::View(view)]) = (op, &args[..])
            && let Some(small) = self.widened_later(view, dtype)
        {
            return Ok(small);
        }
        match (op, &args[..]) {
            (Pointwise::Cast(_), [Arg::View(view)]) if view.dtype() == dtype => return self.copy_of(view.clone()),
            // Diffusion models divide each block's result by a factor that is nearly always 1.
            (Pointwise::Affine, [Arg::View(view), Arg::Scalar(scale), Arg::Scalar(shift)])
                if (scale.float(), shift.float()) == (1.0, 0.0) =>
            {
                return self.copy_of(view.clone());
            }
            _ => {}
        }
        patterns::inline_constants(op, &mut args);
        let form = self.form_like(&shape, dtype, args.iter().filter_map(Arg::view));
        self.record(Op::Pointwise(op, args), form)
    }

    /// A norm of the last axis. The weight and the bias apply before the result is rounded.
    pub fn rows(
        &self,
        kind: RowKind,
        epsilon: f64,
        rows: &Value,
        weight: Option<&Value>,
        bias: Option<&Value>,
    ) -> Result<Value> {
        let (op, rows) = (kind.name(), self.input(rows)?);
        check_float(op, rows.dtype())?;
        let last = rows.shape().len().saturating_sub(1);
        check_axes(op, &rows.form, &[last])?;
        let length = rows.shape()[last];
        let vector = |vector: &Value| match vector.shape() {
            shape if shape == [length] => self.input(vector),
            shape => Err(Error::invalid(op, format!("rows of {length} cannot take a weight or a bias of {shape:?}"))),
        };
        let affine = [weight.map(vector).transpose()?, bias.map(vector).transpose()?];
        self.add_rows(Rows { norm: RowNorm { kind, epsilon, dtype: rows.dtype() }, rows, affine, is_open: false })
    }

    pub(super) fn add_rows(&self, rows: Rows) -> Result<Value> {
        let form = self.form_like(rows.rows.shape(), rows.norm.dtype, [&rows.rows]);
        self.record(Op::Rows(rows), form)
    }

    /// As [`Device::reduce`](crate::Device::reduce).
    pub fn reduce(&self, fold: Fold, value: &Value, axes: &[usize]) -> Result<Value> {
        self.add_reduction(Some(fold), value, axes)
    }

    /// As [`Device::mean`](crate::Device::mean).
    pub fn mean(&self, value: &Value, axes: &[usize]) -> Result<Value> {
        self.add_reduction(None, value, axes)
    }

    fn add_reduction(&self, fold: Option<Fold>, value: &Value, axes: &[usize]) -> Result<Value> {
        let view = self.input(value)?;
        check_axes(if fold.is_some() { "reduce" } else { "mean" }, &view.form, axes)?;
        let mut shape = view.shape().to_vec();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let form = self.form_like(&shape, view.dtype(), [&view]);
        let result = self.add(Op::Reduce(fold, axes.to_vec(), view), form)?;
        // No elements have no extreme, which the eager op says.
        if value.is_empty() { self.evaluate(&result.0.node).map(|()| result) } else { Ok(result) }
    }

    /// The parts, one after another along `axis`. Their producers write into its slices.
    pub fn join(&self, parts: &[&Value], axis: usize) -> Result<Value> {
        const OP: &str = "join";
        let mut parts = parts.iter().map(|part| self.input(part)).collect::<Result<Vec<_>>>()?;
        let first = parts.first().ok_or_else(|| Error::invalid(OP, "there are no parts"))?;
        check_axes(OP, &first.form, &[axis])?;
        let (mut shape, dtype) = (first.shape().to_vec(), first.dtype());
        for part in &parts[1..] {
            self.working.operands(&first.form, &[&part.form])?;
            let agrees = |other: usize| other == axis || part.shape()[other] == shape[other];
            if part.shape().len() != shape.len() || !(0..shape.len()).all(agrees) {
                let problem = format!("{:?} and {:?} do not join on axis {axis}", first.shape(), part.shape());
                return Err(Error::invalid(OP, problem));
            }
            shape[axis] = shape[axis].saturating_add(part.shape()[axis]);
        }
        view_byte_len(&shape, dtype)?;
        parts.retain(|part| part.shape()[axis] > 0);
        let mut form = self.plain_form(&shape, dtype, &parts);
        // With a cache's entries outermost, a new one is consecutive memory, which a product can write.
        if let [earlier, entry] = &parts[..]
            && (earlier.is_node() && entry.shape()[axis] == 1)
            && (form.is_contiguous() && form.strides[axis] > 1 && axis == 2 && shape.len() == 4)
        {
            form = in_order(form, &[2, 0, 1, 3]);
        }
        self.record(Op::Join(axis, parts), form)
    }

    /// As [`Device::matmul`](crate::Device::matmul).
    pub fn matmul(&self, left: &Value, right: &Value) -> Result<Value> {
        let (left, right) = (self.input(left)?, self.input(right)?);
        let shape = self.working.check_matmul(&left.form, &right.form, &Ending::new())?;
        view_byte_len(&shape, left.dtype())?;
        if let Some(product) = self.small_matmul(&left, &right, &shape) {
            return product;
        }
        let form = self.form(&shape, left.dtype());
        self.record(Op::Product(Product { left, right, policy: self.working.matmul_policy(), small: None }), form)
    }

    /// As [`Device::conv2d`](crate::Device::conv2d), with a weight that is packed once and then held only so.
    ///
    /// The padding is before and after, down and then across. The policy is the one in force now.
    pub fn conv2d(
        &self,
        images: &Value,
        weight: &Value,
        bias: Option<&Value>,
        options: FilterOptions,
        padding: [[usize; 2]; 2],
    ) -> Result<Value> {
        const OP: &str = "conv2d";
        let (given, weight) = (self.input(images)?, self.input(weight)?);
        let bias = bias.map(|bias| self.input(bias)).transpose()?;
        self.working.float_operands(OP, &weight.form, &[&given.form])?;
        let [outputs, ..] = extents::<4>(OP, &weight.form, "outputs, inputs, height, width")?;
        if let Some(bias) = bias.as_ref().filter(|bias| bias.shape() != [outputs]) {
            return Err(Error::invalid(OP, format!("there are {outputs} outputs, but the bias is {:?}", bias.shape())));
        }
        let (images, norm, options) = patterns::before_convolution(self, &given, weight.shape(), options, padding);
        let filter = self.filter(&weight, options)?;
        let activation = norm.as_ref().map(|norm| norm.activation);
        let (shape, is_builtin) = self.working.foresee_conv(&images.form, &filter, padding, activation)?;
        let conv = Convolution { images, norm, filter, padding, bias, residual: None, relu: false, is_builtin };
        let result = self.add(Op::Conv(conv.into()), in_order(self.form(&shape, given.dtype()), &CHANNELS_LAST))?;
        shelve_unread(&given.node);
        Ok(result)
    }

    /// NCHW images with each pixel repeated down and across: a nearest upsample by 2.
    pub fn doubled(&self, images: &Value) -> Result<Value> {
        let images = self.input(images)?;
        let [batch, channels, height, width] = extents("interpolate", &images.form, "batch, channels, height, width")?;
        let form = self.form_like(&[batch, channels, 2 * height, 2 * width], images.dtype(), [&images]);
        let is_plain = FLOATS.contains(&form.dtype) && !form.is_empty();
        let result = self.add(Op::Doubled(images), form)?;
        if is_plain { Ok(result) } else { self.evaluate(&result.0.node).map(|()| result) }
    }
}
