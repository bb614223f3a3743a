//! What one call asks of a convolution, and the checks of that.

use super::choice::Wish;
use super::{ConvAlgorithm, Filter, OP};
use crate::ops::launch::{extents, int};
use crate::ops::matrix::pixel_norm::has_consecutive_channels;
use crate::ops::matrix::steps::{Closing, Rectifier};
use crate::{Activation, Border, Device, Error, Norm, PixelNorm, Result, Tensor};

/// One convolution's padding, and the steps fused into it: `relu(conv(activation(norm(input))) + bias + residual)`.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct Conv<'a> {
    /// Before and after, down and then across.
    pub(super) padding: [[usize; 2]; 2],
    pub(super) border: Border,
    pub(super) norm: Option<(&'a Norm, Activation)>,
    pub(super) residual: Option<&'a Tensor>,
    pub(super) closing: Closing<'a>,
    pub(super) output: Option<&'a Tensor>,
    /// With a tensor of its own, or in the result's place.
    pub(super) pixel_norm: Option<(PixelNorm<'a>, Option<&'a Tensor>)>,
    pub(super) algorithm: Option<ConvAlgorithm>,
}

impl<'a> Conv<'a> {
    /// Pads every side with zeros.
    pub fn padding(self, pixels: usize) -> Self {
        self.padding_sides(pixels, pixels, pixels, pixels)
    }

    /// Pads each side with its own number of zeros.
    pub fn padding_sides(self, top: usize, bottom: usize, left: usize, right: usize) -> Self {
        Self { padding: [[top, bottom], [left, right]], ..self }
    }

    /// Normalises and activates the input as it is read. The padding stays zero.
    pub fn norm(self, norm: &'a Norm, activation: Activation) -> Self {
        Self { norm: Some((norm, activation)), ..self }
    }

    /// Adds a tensor of the output's shape.
    pub fn residual(self, residual: &'a Tensor) -> Self {
        Self { residual: Some(residual), ..self }
    }

    /// Applies ReLU last.
    pub fn relu(self) -> Self {
        self.rectify(Rectifier::Relu)
    }

    /// Writes into a channels-last tensor or a view of one. It may be the residual, or other channels of the
    /// input's pixels, but must not overlap the input.
    pub fn output(self, output: &'a Tensor) -> Self {
        Self { output: Some(output), ..self }
    }

    /// Runs by this algorithm, whatever the [`ConvPolicy`](crate::ConvPolicy).
    pub fn algorithm(self, algorithm: ConvAlgorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Fills the padding with this.
    #[doc(hidden)]
    pub fn border(self, border: Border) -> Self {
        Self { border, ..self }
    }

    /// Multiplies the sum and the bias, before the residual is added.
    #[doc(hidden)]
    pub fn scale(self, scale: f32) -> Self {
        Self { closing: Closing { scale, ..self.closing }, ..self }
    }

    /// In place of ReLU, multiplies negative results by `slope`.
    #[doc(hidden)]
    pub fn leaky_relu(self, slope: f32) -> Self {
        self.rectify(Rectifier::Leaky(slope))
    }

    /// The same with dense f32 `slopes`, one for each output channel.
    #[doc(hidden)]
    pub fn prelu(self, slopes: &'a Tensor) -> Self {
        self.rectify(Rectifier::PerChannel(slopes))
    }

    /// Normalises the result, after every other step.
    #[doc(hidden)]
    pub fn then_norm(self, norm: PixelNorm<'a>) -> Self {
        Self { pixel_norm: Some((norm, None)), ..self }
    }

    /// Keeps the result, and writes its norm to `second`, which is channels last.
    #[doc(hidden)]
    pub fn also_norm(self, norm: PixelNorm<'a>, second: &'a Tensor) -> Self {
        Self { pixel_norm: Some((norm, Some(second))), ..self }
    }

    fn rectify(self, rectifier: Rectifier<'a>) -> Self {
        Self { closing: Closing { rectifier: Some(rectifier), ..self.closing }, ..self }
    }

    /// What the padding holds, in the input's own pixels.
    pub(super) fn border_of(&self, filter: &Filter) -> Border {
        match self.border {
            _ if self.padding == [[0; 2]; 2] => Border::Zeros,
            // An upsampled image's second row is its first again.
            Border::Reflect if filter.window.upsample => Border::Replicate,
            border => border,
        }
    }

    pub(super) fn wish(&self) -> Option<Wish> {
        self.algorithm.map(|algorithm| Wish::require(algorithm, "the call asks for it"))
    }

    pub(super) fn output_shape(&self, input: &Tensor, filter: &Filter) -> Result<[usize; 4]> {
        let [n, channels, height, width] = extents(OP, input, "batch, channels, height, width")?;
        if channels != filter.in_channels {
            let problem = format!("the input has {channels} channels, but the filter takes {}", filter.in_channels);
            return Err(Error::invalid(OP, problem));
        }
        let window = filter.window;
        if window.upsample && self.padding.as_flattened().iter().any(|&side| side > 1) {
            return Err(Error::invalid(OP, "after a folded upsample, each side's padding is 0 or 1"));
        }
        let extent = |axis: usize, size: usize| {
            let (widest, border) = (self.padding[axis][0].max(self.padding[axis][1]), self.border_of(filter));
            if widest > 0
                && (border == Border::Reflect && size != 1 && widest >= size || border != Border::Zeros && size == 0)
            {
                return Err(Error::invalid(
                    OP,
                    format!("a side of {size} pixels is too short to fill a padding of {widest}"),
                ));
            }
            let padded = self.padding[axis].iter().fold(size, |sum, &side| sum.saturating_add(side));
            let reach = window.dilation[axis] * (window.kernel[axis] - 1) + 1;
            // Kernels add a tap's offset to a position, in 32 bits.
            int(OP, padded.saturating_add(reach))?;
            let small =
                || Error::invalid(OP, format!("the filter spans {reach} pixels, but the padded input only {padded}"));
            Ok::<_, Error>(
                (padded.checked_sub(reach).ok_or_else(small)? / window.stride[axis] + 1)
                    << usize::from(window.upsample),
            )
        };
        Ok([n, filter.out_channels, extent(0, height)?, extent(1, width)?])
    }
}

impl Device {
    /// Checks a convolution that gives `outputs` images for each of `input`'s and reads nothing else but `others`. Returns
    /// the tensor for its result.
    pub(super) fn checked_output(
        &self,
        (input, others): (&Tensor, &[&Tensor]),
        outputs: usize,
        filter: &Filter,
        conv: &Conv,
    ) -> Result<Tensor> {
        let dtype = self.float_operands(OP, &filter.packed, &[input])?;
        let mut shape = conv.output_shape(input, filter)?;
        shape[0] = shape[0].saturating_mul(outputs);
        for (name, tensor) in [("residual", conv.residual), ("output", conv.output)] {
            let Some(tensor) = tensor else { continue };
            self.float_operands(OP, input, &[tensor])?;
            if tensor.shape != shape {
                let problem = format!("the result is {shape:?}, but the {name} is {:?}", tensor.shape);
                return Err(Error::invalid(OP, problem));
            }
        }
        if let Some((norm, _)) = conv.norm {
            self.check_owns(&norm.affine)?;
            norm.check_fits(OP, input)?;
        }
        conv.closing.slopes().map_or(Ok(()), |slopes| self.check_per_channel(OP, "the slopes", slopes, shape[1]))?;
        let output = match conv.output {
            Some(output) if has_consecutive_channels(output) => output.clone(),
            Some(_) => return Err(Error::invalid(OP, "the output is not channels last")),
            None => self.empty_in_order(&shape, dtype, &crate::ops::CHANNELS_LAST)?,
        };
        output.check_writable(OP, &[input], conv.residual.as_slice())?;
        output.check_writable(OP, others, &[])?;
        if let Some((norm, second)) = conv.pixel_norm {
            self.check_pixel_norm(OP, norm, &output, second.unwrap_or(&output))?;
        }
        if let Some((_, Some(second))) = conv.pixel_norm {
            second.check_writable(OP, &[input, &output], conv.residual.as_slice())?;
            second.check_writable(OP, others, &[])?;
        }
        Ok(output)
    }
}
