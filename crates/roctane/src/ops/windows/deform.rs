//! Deformable convolution (Dai et al., 2017; Zhu et al., 2019): each tap is sampled where an offset moves it, and a
//! matrix product sums the taps.

use super::Slide;
use super::convolution::{Sweep, check_groups, check_ranks};
use super::sample::Reading;
use crate::{Binary, Device, Error, Fold, Result, Tensor};

const OP: &str = "deform_conv2d";

/// Where a deformable convolution's taps lie, and how much each counts.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Deformation<'a> {
    offsets: &'a Tensor,
    mask: Option<&'a Tensor>,
    slides: [Slide; 2],
}

impl<'a> Deformation<'a> {
    /// Moves the taps of `slides` by `offsets` of `[batch, parts * taps * 2, height, width]`: a step down and a step
    /// across for each tap of each output. The input's channels divide into as many parts, which move apart.
    pub fn new(slides: [Slide; 2], offsets: &'a Tensor) -> Self {
        Self { offsets, mask: None, slides }
    }

    /// Multiplies each tap by its entry of `[batch, parts * taps, height, width]`.
    pub fn mask(self, mask: &'a Tensor) -> Self {
        Self { mask: Some(mask), ..self }
    }
}

/// The gradients of the operands of [`Device::deform_conv2d`]. That of the bias is a sum of the output's.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeformGradients {
    /// The input's.
    pub input: Tensor,
    /// The weight's.
    pub weight: Tensor,
    /// The offsets'.
    pub offsets: Tensor,
    /// The mask's. With no mask, it is that of a mask of ones.
    pub mask: Tensor,
}

/// A checked convolution. Each part of each image counts as an image, and each tap of each output as a point.
struct Taps {
    images: Tensor,
    /// Rows and columns, as `[image, point]`.
    positions: [Tensor; 2],
    /// `[image, 1, point]`.
    mask: Option<Tensor>,
    /// `[batch, group, channel and tap, output position]`.
    columns: [usize; 4],
    output: [usize; 4],
}

impl Device {
    /// [`Device::conv`] of NCHW floats, with each tap read by [`Device::sample`] where `deformation` puts it.
    ///
    /// It takes a workspace that holds the input once for each tap.
    pub fn deform_conv2d(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        deformation: Deformation,
        groups: usize,
    ) -> Result<Tensor> {
        let taps = self.taps(input, weight, deformation, groups)?;
        self.check_filter(OP, input, weight, bias, taps.output[1])?;
        let columns = self.sample(&taps.images, &taps.positions[0], &taps.positions[1])?;
        if let Some(mask) = &taps.mask {
            self.binary_into(Binary::Mul, &columns, mask, &columns)?;
        }
        let rows = self.reshaped(weight, &[groups, taps.output[1] / groups, taps.columns[2]])?;
        let output = self.matmul(&rows, &columns.reshape(&taps.columns)?)?.reshape(&taps.output)?;
        if let Some(bias) = bias {
            self.binary_into(Binary::Add, &output, &bias.reshape(&[taps.output[1], 1, 1])?, &output)?;
        }
        Ok(output)
    }

    /// The gradients of [`Device::deform_conv2d`], from that of its output. Results repeat exactly.
    pub fn deform_conv2d_backward(
        &self,
        input: &Tensor,
        weight: &Tensor,
        gradient: &Tensor,
        deformation: Deformation,
        groups: usize,
    ) -> Result<DeformGradients> {
        let dtype = self.operands(input, &[weight, gradient])?;
        let wide = |tensor: &Tensor| self.cast(tensor, dtype.arithmetic());
        let Taps { images, positions, mask, columns, output } = self.taps(input, weight, deformation, groups)?;
        if gradient.shape != output {
            return Err(Error::invalid(OP, format!("the output is {output:?}, but its gradient {:?}", gradient.shape)));
        }
        let (images, mask, at) = (wide(&images)?, mask.as_ref().map(wide).transpose()?, positions.each_ref());
        let masked = |tensor: &Tensor| match &mask {
            Some(mask) => self.binary(Binary::Mul, tensor, mask),
            None => Ok(tensor.clone()),
        };
        let gradient = self.reshaped(&wide(gradient)?, &[output[0], groups, output[1] / groups, columns[3]])?;
        let rows = self.reshaped(&wide(weight)?, &[groups, output[1] / groups, columns[2]])?;

        let values = self.read_between(Reading::Value, &images, at)?;
        let of_weight = self.matmul(&gradient, &masked(&values)?.reshape(&columns)?.permute(&[0, 1, 3, 2])?)?;
        let of_weight = self.reduce(Fold::Sum, &of_weight, &[0])?;
        let of_columns = self.matmul(&rows.permute(&[0, 2, 1])?, &gradient)?.reshape(&values.shape)?;
        let over_channels = |a: &Tensor, b: &Tensor| self.reduce(Fold::Sum, &self.binary(Binary::Mul, a, b)?, &[1]);
        let of_mask = over_channels(&of_columns, &values)?;
        drop(values);

        let of_values = masked(&of_columns)?;
        let of_input = self.sample_backward(&of_values, at, [input.shape[2], input.shape[3]])?;
        let shape = [output[0], deformation.offsets.shape[1] / 2, output[2], output[3]];
        let of_offsets = self.empty(&[shape[0], shape[1], 2, columns[3]], dtype)?;
        for (axis, reading) in [Reading::SlopeDown, Reading::SlopeAcross].into_iter().enumerate() {
            let slope = over_channels(&of_values, &self.read_between(reading, &images, at)?)?;
            let places = of_offsets.narrow(2, axis, 1)?;
            self.copy(&self.reshaped(&slope, &places.shape)?, &places)?;
        }
        let finish = |tensor: &Tensor, shape: &[usize]| self.cast(&self.reshaped(tensor, shape)?, dtype);
        Ok(DeformGradients {
            input: finish(&of_input, &input.shape)?,
            weight: finish(&of_weight, &weight.shape)?,
            offsets: finish(&of_offsets, &deformation.offsets.shape)?,
            mask: finish(&of_mask, &shape)?,
        })
    }

    fn taps(&self, input: &Tensor, weight: &Tensor, deformation: Deformation, groups: usize) -> Result<Taps> {
        let Deformation { offsets, mask, slides } = deformation;
        let dtype = self.operands(input, &[weight, offsets, mask.unwrap_or(offsets)])?.arithmetic();
        check_ranks(OP, &input.shape, &weight.shape, &slides)?;
        check_groups(OP, &weight.shape, input.shape[1], groups)?;
        let sweep = |axis: usize| Sweep::new(OP, slides[axis], input.shape[2 + axis], weight.shape[2 + axis]);
        let (down, across) = (sweep(0)?, sweep(1)?);
        let (batch, channels, taps) = (input.shape[0], input.shape[1], down.taps * across.taps);
        let parts = offsets.shape.get(1).map_or(1, |extent| extent / (2 * taps)).max(1);
        let per_tap = |count| [batch, parts * taps * count, down.outputs, across.outputs];
        if offsets.shape != per_tap(2) || mask.is_some_and(|mask| mask.shape != per_tap(1)) || channels % parts != 0 {
            let (given, mask, output) = (&offsets.shape, mask.map(Tensor::shape), [down.outputs, across.outputs]);
            let problem = format!("offsets of {given:?} and a mask of {mask:?} do not fit {taps} taps for {output:?}");
            return Err(Error::invalid(OP, format!("{problem} outputs, with an input of {:?}", input.shape)));
        }

        let (count, outputs) = (batch * parts, down.outputs * across.outputs);
        let split = [count, down.taps, across.taps, 2, down.outputs, across.outputs];
        let offsets = self.reshaped(&self.cast(offsets, dtype)?, &split)?;
        let positions = |axis: usize, sweep: Sweep| {
            let ramp = |start: isize, step: usize, len: usize, along: usize| {
                let mut shape = [1; 6];
                shape[along] = len;
                self.arange(start as i64, start as i64 + (step * len) as i64, step as i64, dtype)?.reshape(&shape)
            };
            let starts = ramp(-sweep.before, sweep.stride, sweep.outputs, 4 + axis)?;
            let unmoved = self.binary(Binary::Add, &starts, &ramp(0, sweep.dilation, sweep.taps, 1 + axis)?)?;
            self.reshaped(&self.binary(Binary::Add, &offsets.narrow(3, axis, 1)?, &unmoved)?, &[count, taps * outputs])
        };
        Ok(Taps {
            images: self.reshaped(input, &[count, channels / parts, input.shape[2], input.shape[3]])?,
            positions: [positions(0, down)?, positions(1, across)?],
            mask: mask.map(|mask| self.reshaped(mask, &[count, 1, taps * outputs])).transpose()?,
            columns: [batch, groups, weight.shape[1] * taps, outputs],
            output: [batch, weight.shape[0], down.outputs, across.outputs],
        })
    }
}
