//! Interpolation.

use std::f64::consts::PI;

use super::resample::{Merge, Resampling, Taps, tables};
use crate::ops::launch::check_float;
use crate::{DType, Device, Error, Result, Tensor};

/// How an output is made from the inputs around it. With `step` inputs to each output, output `i` lies at
/// `(i + 0.5) * step - 0.5`, unless [`Resize::align_corners`] says otherwise.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Interpolation {
    /// Input `floor(i * step)`. It takes every type.
    Nearest,
    /// Input `floor((i + 0.5) * step)`. It takes every type.
    NearestExact,
    /// Two taps. The first and the last input go on for ever.
    Linear,
    /// Four taps of Keys's cubic, with `a = -0.75`. The first and the last input go on for ever.
    Cubic,
    /// Six taps of Lanczos's window. Those beyond the input are left out, and the rest scaled to a sum of 1.
    Lanczos3,
}

impl Interpolation {
    /// The taps on each side of a position.
    fn radius(self) -> isize {
        match self {
            Self::Nearest | Self::NearestExact => 0,
            Self::Linear => 1,
            Self::Cubic => 2,
            Self::Lanczos3 => 3,
        }
    }

    /// The weight of a tap at a distance of at most the radius.
    fn weight(self, distance: f64) -> f64 {
        const A: f64 = -0.75;
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            Self::Cubic if distance < 1.0 => (distance - 1.0) * ((A + 2.0) * distance * distance - distance - 1.0),
            Self::Cubic => A * (distance - 1.0) * (distance - 2.0).powi(2),
            Self::Lanczos3 => sinc(distance) * sinc(distance / 3.0),
            _ => 1.0 - distance,
        }
    }
}

/// The new extent of one axis, and how its entries are made.
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use]
pub struct Resize {
    outputs: usize,
    method: Interpolation,
    align_corners: bool,
    scale: Option<f64>,
}

impl Resize {
    /// To `outputs` entries.
    pub fn new(outputs: usize, method: Interpolation) -> Self {
        Self { outputs, method, align_corners: false, scale: None }
    }

    /// Whether the first and the last output lie exactly on the first and the last input. The nearest methods ignore it.
    pub fn align_corners(self, align_corners: bool) -> Self {
        Self { align_corners, ..self }
    }

    /// Takes the step from this factor, and not from the two extents, whose ratio rounding has changed.
    pub fn scale(self, outputs_per_input: f64) -> Self {
        Self { scale: Some(outputs_per_input), ..self }
    }

    fn check_type(&self, op: &'static str, dtype: DType) -> Result<()> {
        if self.method.radius() == 0 { Ok(()) } else { check_float(op, dtype) }
    }
}

impl Resampling for Resize {
    fn taps(&self, op: &'static str, extent: usize) -> Result<Taps> {
        let Self { outputs, method, align_corners, scale } = *self;
        let step = scale.map_or(extent as f64 / outputs as f64, f64::recip);
        if outputs > 0 && !(extent > 0 && step > 0.0 && step <= u32::MAX.into()) {
            return Err(Error::invalid(op, format!("{extent} entries do not give {outputs} at a step of {step}")));
        }
        let (radius, last) = (method.radius(), extent as isize - 1);
        Taps::new(op, outputs, 2 * radius as usize, |i| {
            let (i, mut taps) = (i as f64, [(0, 0.0); 6]);
            let position = match method {
                Interpolation::Nearest => i * step,
                Interpolation::NearestExact => (i + 0.5) * step,
                _ if align_corners => i * (last as f64 / (outputs - 1).max(1) as f64),
                _ => (i + 0.5) * step - 0.5,
            };
            let (floor, mut count) = (position.floor() as isize, 0);
            for at in floor + 1 - radius.max(1)..=floor + radius {
                if method != Interpolation::Lanczos3 || (0..=last).contains(&at) {
                    let weight = if radius == 0 { 1.0 } else { method.weight((position - at as f64).abs()) };
                    taps[count] = (at.clamp(0, last) as usize, weight);
                    count += 1;
                }
            }
            let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
            taps.into_iter().take(count).map(move |(input, weight)| (input, weight / total))
        })
    }
}

impl Device {
    /// Resizes as many of the last axes as there are `sizes`, from one to three, keeping the order in memory.
    ///
    /// Before a 3x3 convolution, [`FilterOptions::upsample`](crate::FilterOptions::upsample) doubles an image for free.
    ///
    /// ```
    /// # use roctane::{Device, DeviceOptions, Interpolation, Resize};
    /// # let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse()?))?;
    /// let x = device.tensor_from_slice(&[0.0f32, 4.0], &[2])?;
    /// let wider = device.interpolate(&x, &[Resize::new(4, Interpolation::Linear)])?;
    /// assert_eq!(wider.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn interpolate(&self, tensor: &Tensor, sizes: &[Resize]) -> Result<Tensor> {
        const OP: &str = "interpolate";
        sizes.iter().try_for_each(|size| size.check_type(OP, tensor.dtype))?;
        let (axes, shape) = tables(OP, &tensor.shape, sizes)?;
        let first = shape.len() - sizes.len();
        // Repeating each entry a whole number of times is a copy from a broadcast view.
        let (mut from, mut to) = (shape[..first].to_vec(), shape[..first].to_vec());
        for (axis, &extent) in axes.iter().zip(&tensor.shape[first..]) {
            let factor = axis.outputs / extent.max(1);
            let repeats = factor > 0 && factor * extent == axis.outputs && axis.taps.len() == axis.outputs;
            if !(repeats && axis.taps.iter().all(|tap| tap.input == tap.output / factor)) {
                return self.resample(tensor, &axes, &shape, Merge::Sum);
            }
            from.extend([extent, 1]);
            to.extend([extent, factor]);
        }
        let output = self.empty_in_order(&shape, tensor.dtype, &tensor.axis_order())?;
        self.copy(&tensor.reshape(&from)?, &output.reshape(&to)?)?;
        Ok(output)
    }

    /// The gradient of the input of [`Device::interpolate`], which had `shape`.
    pub fn interpolate_backward(&self, gradient: &Tensor, sizes: &[Resize], shape: &[usize]) -> Result<Tensor> {
        const OP: &str = "interpolate_backward";
        sizes.iter().try_for_each(|size| size.check_type(OP, gradient.dtype))?;
        self.resample_backward(OP, gradient, sizes, shape)
    }
}
