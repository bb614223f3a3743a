//! Steps that wait, so that the convolution after them can take them over.
//!
//! Burn's GroupNorm reaches a backend as a dozen general ops on `[image, group, rest]`, a shape that channels-last memory
//! cannot have. So that reshape makes no copy: the result remembers the images, and the ops that follow only change a
//! scale and a shift for them. Their means come from one pass for the moments. Any other op computes the value, once.

use std::sync::{Arc, OnceLock};

use burn_backend::{DType, Shape};
use roctane::{Activation, Binary, Device, Norm, Tensor, Unary};

use crate::dtype::{is_fast, stored};
use crate::failure::Result;
use crate::primitive::{Primitive, Value};

pub(crate) struct Deferred {
    /// NCHW.
    pub images: Tensor,
    pub step: Step,
    computed: OnceLock<Tensor>,
}

pub(crate) enum Step {
    /// `images * scale + shift`.
    Affine(Affine),
    /// The square of that.
    Square(Affine),
    /// The sigmoid of a tensor whose step is `Affine`.
    Sigmoid(Primitive),
    /// A norm, and SiLU.
    Activated(Norm),
    /// Each pixel twice, down and across.
    Doubled,
}

#[derive(Clone)]
pub(crate) struct Affine {
    groups: usize,
    /// In f32. Each broadcasts to `[image, group, channel of the group]`, and is one for a group while the rank is 3.
    scale: Option<Tensor>,
    shift: Option<Tensor>,
    /// The images' mean and variance, as `[image, group, 1]`.
    moments: Arc<OnceLock<[Tensor; 2]>>,
}

impl Affine {
    fn is_identity(&self) -> bool {
        self.scale.is_none() && self.shift.is_none()
    }

    /// This, and then `function` with `operand`.
    fn then(&self, device: &Device, function: Binary, operand: &Tensor) -> Result<Self> {
        let apply = |part: &Option<Tensor>, absent: i32| match part {
            Some(part) => device.binary(function, part, operand),
            None => device.binary(function, absent, operand),
        };
        let (scale, shift) = match function {
            Binary::Add | Binary::Sub => (self.scale.clone(), Some(apply(&self.shift, 0)?)),
            _ => (Some(apply(&self.scale, 1)?), self.shift.is_some().then(|| apply(&self.shift, 0)).transpose()?),
        };
        Ok(Self { scale, shift, ..self.clone() })
    }

    /// The mean of each group's values, or of their squares.
    fn mean(&self, device: &Device, images: &Tensor, of_squares: bool) -> Result<Tensor> {
        let [mean, variance] = get_or_try(&self.moments, || {
            let (mean, variance) = device.mean_and_variance(&device.moments(images, self.groups)?)?;
            let shape = [images.shape()[0], self.groups, 1];
            Ok([mean.reshape(&shape)?, variance.reshape(&shape)?])
        })?;
        let apply = |function, tensor: Tensor, part: &Option<Tensor>| match part {
            Some(part) => device.binary(function, &tensor, part),
            None => Ok(tensor),
        };
        let mean = apply(Binary::Add, apply(Binary::Mul, mean, &self.scale)?, &self.shift)?;
        if !of_squares {
            return Ok(mean);
        }
        let variance = apply(Binary::Mul, apply(Binary::Mul, variance, &self.scale)?, &self.scale)?;
        Ok(device.affine(&mean, &mean, &variance)?)
    }

    fn norm(&self, device: &Device, images: &Tensor) -> Result<Norm> {
        let shape @ [batch, channels] = [images.shape()[0], images.shape()[1]];
        let spread = |part: &Option<Tensor>, absent: i32| match part {
            Some(part) => device.reshaped(&part.broadcast_to(&[batch, self.groups, channels / self.groups])?, &shape),
            None => device.full(&[], absent, roctane::DType::F32),
        };
        Ok(device.affine_norm(shape, &spread(&self.scale, 1)?, &spread(&self.shift, 0)?)?)
    }

    fn apply(&self, device: &Device, images: &Tensor, dtype: DType) -> Result<Tensor> {
        let images = device.cast(images, stored(dtype))?;
        if self.is_identity() {
            return Ok(images);
        }
        Ok(device.normalize(&images, &self.norm(device, &images)?, Activation::Identity)?)
    }
}

fn get_or_try<T: Clone>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<T> {
    match cell.get() {
        Some(value) => Ok(value.clone()),
        None => make().map(|value| cell.get_or_init(|| value).clone()),
    }
}

impl Deferred {
    /// The value of `tensor`, which holds this.
    pub fn compute(&self, tensor: &Primitive) -> Result<Tensor> {
        get_or_try(&self.computed, || {
            let (device, images) = (tensor.gpu.runtime()?, &self.images);
            let value = match &self.step {
                Step::Affine(affine) => affine.apply(device, images, tensor.dtype)?,
                Step::Square(affine) => device.unary(Unary::Square, &affine.apply(device, images, tensor.dtype)?)?,
                Step::Sigmoid(of) => device.unary(Unary::Sigmoid, &of.get()?)?,
                Step::Activated(norm) => device.normalize(images, norm, Activation::Silu)?,
                Step::Doubled => {
                    let size = |axis| roctane::Resize::new(tensor.shape[axis], roctane::Interpolation::Nearest);
                    device.interpolate(images, &[size(2), size(3)])?
                }
            };
            Ok(device.reshaped(&value, &tensor.shape)?)
        })
    }
}

/// Each `defer_` method gives an op's result if the op can wait, or can be answered from what waits.
impl Primitive {
    pub(crate) fn deferred(&self) -> Option<&Arc<Deferred>> {
        if let Ok(Value::Deferred(deferred)) = &self.value { Some(deferred) } else { None }
    }

    fn affine(&self) -> Option<(&Tensor, &Affine)> {
        let deferred = self.deferred()?;
        if let Step::Affine(affine) = &deferred.step { Some((&deferred.images, affine)) } else { None }
    }

    fn waiting(&self, shape: &Shape, dtype: DType, step: impl FnOnce(&Device) -> Result<(Tensor, Step)>) -> Self {
        let deferred =
            self.gpu.attempt(step).map(|(images, step)| Deferred { images, step, computed: OnceLock::new() });
        Self { gpu: self.gpu, shape: shape.clone(), dtype, value: deferred.map(Arc::new).map(Value::Deferred) }
    }

    fn is_fast_images(&self) -> bool {
        self.shape.len() == 4 && self.shape.num_elements() > 0 && is_fast(self.dtype)
    }

    pub(crate) fn defer_reshape(&self, shape: &Shape) -> Option<Self> {
        let keep = |images: &Tensor, affine| Ok((images.clone(), Step::Affine(affine)));
        if let Some((images, affine)) = self.affine().filter(|(images, _)| images.shape() == &shape[..]) {
            return Some(self.waiting(shape, self.dtype, |_| keep(images, affine.clone())));
        }
        let &[batch, groups, _] = &shape[..] else { return None };
        if !self.is_fast_images() || batch != self.shape[0] || !self.shape[1].is_multiple_of(groups) {
            return None;
        }
        let images = match self.gpu.attempt(|_| self.get()) {
            Ok(images) => images,
            failed => return Some(self.gpu.hold(shape.clone(), self.dtype, failed)),
        };
        let applies =
            images.strides()[1] == 1 && images.len() == shape.num_elements() && images.reshape(shape).is_err();
        let affine = Affine { groups, scale: None, shift: None, moments: Arc::default() };
        applies.then(|| self.waiting(shape, self.dtype, |_| keep(&images, affine)))
    }

    /// Only to f32 before any arithmetic, which is exact, and back to the images' type. Any other cast must round.
    pub(crate) fn defer_cast(&self, dtype: DType) -> Option<Self> {
        let (images, affine) = self.affine().filter(|_| is_fast(dtype))?;
        let waits = stored(dtype) == images.dtype() || (affine.is_identity() && dtype == DType::F32);
        waits.then(|| self.waiting(&self.shape, dtype, |_| Ok((images.clone(), Step::Affine(affine.clone())))))
    }

    pub(crate) fn defer_binary(&self, function: Binary, operand: &Self) -> Option<Self> {
        let (images, affine) = self.affine().filter(|_| operand.dtype == self.dtype)?;
        if let Some(Step::Sigmoid(of)) = operand.deferred().map(|deferred| &deferred.step)
            && function == Binary::Mul
            && Arc::ptr_eq(of.deferred()?, self.deferred()?)
        {
            let step = |device: &Device| Ok((images.clone(), Step::Activated(affine.norm(device, images)?)));
            return Some(self.waiting(&self.shape, self.dtype, step));
        }
        let (&[batch, parts, ref rest @ ..], own) = (&operand.shape[..], &self.shape) else { return None };
        let fits = operand.shape.len() == own.len() && [1, own[0]].contains(&batch) && [1, own[1]].contains(&parts);
        let is_arithmetic = matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div);
        (fits && is_arithmetic && rest.iter().all(|&extent| extent == 1)).then(|| {
            self.waiting(own, self.dtype, |device| {
                let groups = affine.groups.min(parts);
                let operand = device.cast(&operand.get()?, roctane::DType::F32)?;
                let operand = device.reshaped(&operand, &[batch, groups, parts / groups])?;
                Ok((images.clone(), Step::Affine(affine.then(device, function, &operand)?)))
            })
        })
    }

    pub(crate) fn defer_unary(&self, function: Unary) -> Option<Self> {
        let (images, affine) = self.affine()?;
        let step = match (function, self.shape.len()) {
            (Unary::Square, 3) => Step::Square(affine.clone()),
            (Unary::Sigmoid, 4) if stored(self.dtype) == images.dtype() => Step::Sigmoid(self.clone()),
            _ => return None,
        };
        Some(self.waiting(&self.shape, self.dtype, |_| Ok((images.clone(), step))))
    }

    pub(crate) fn defer_mean(&self, axis: usize) -> Option<Self> {
        let deferred = self.deferred().filter(|_| axis == 2 && self.shape.len() == 3)?;
        let (Step::Affine(affine) | Step::Square(affine)) = &deferred.step else { return None };
        let mean = |device: &Device| affine.mean(device, &deferred.images, matches!(deferred.step, Step::Square(_)));
        Some(self.gpu.make([self.shape[0], self.shape[1], 1], self.dtype, mean))
    }

    /// For a nearest upsample to `shape`.
    pub(crate) fn defer_upsample(&self, shape: &Shape) -> Option<Self> {
        let doubles = self.is_fast_images() && [2, 3].iter().all(|&axis| shape[axis] == 2 * self.shape[axis]);
        doubles.then(|| self.waiting(shape, self.dtype, |_| Ok((self.get()?, Step::Doubled))))
    }

    /// GroupNorm and SiLU of NCHW images in any layout, if they are f32, f16 or bf16 and not empty.
    pub fn group_norm_silu(&self, groups: usize, weight: &Self, bias: &Self, epsilon: f64) -> Option<Self> {
        self.is_fast_images().then(|| {
            self.waiting(&self.shape, self.dtype, |device| {
                let images = self.get()?;
                let norm =
                    device.norm(&device.moments(&images, groups)?, &weight.get()?, &bias.get()?, epsilon as f32)?;
                Ok((images, Step::Activated(norm)))
            })
        })
    }
}
