//! Transposed convolution, and the gradients of both kinds of convolution.

use super::Slide;
use super::convolution::{Sweep, check_groups, check_ranks};
use crate::ops::launch::int;
use crate::{Device, Error, Fold, Result, Tensor};

/// A weight's gradient is summed in parts, which fill the chip, while these have fewer elements together.
const PARTIAL_ELEMENTS: usize = 1 << 22;

/// The outputs of a transposed convolution whose positions leave one remainder by the stride. Only every few taps
/// reach them, and those make an ordinary convolution, so no product with an inserted zero is ever computed.
#[derive(Clone, Copy)]
struct Phase {
    first_output: usize,
    /// In the reversed weight.
    first_tap: usize,
    tap_step: usize,
    sweep: Sweep,
}

/// The phases of one axis that any tap reaches.
fn phases(slide: Slide, taps: usize, extent: usize) -> Vec<Phase> {
    let Slide { stride, dilation, padding } = slide;
    let tap_step = (1..taps).find(|step| (step * dilation).is_multiple_of(stride)).unwrap_or(taps);
    let phase = |first_tap: usize| {
        // Where this tap puts the first input.
        let landing = ((taps - 1 - first_tap) * dilation) as isize - padding[0] as isize;
        let first_output = landing.rem_euclid(stride as isize) as usize;
        let sweep = Sweep {
            stride: 1,
            dilation: (tap_step * dilation / stride).max(1),
            before: landing.div_euclid(stride as isize),
            taps: (taps - first_tap).div_ceil(tap_step),
            outputs: extent.saturating_sub(first_output).div_ceil(stride),
        };
        (sweep.outputs > 0).then_some(Phase { first_output, first_tap, tap_step, sweep })
    };
    (0..tap_step).filter_map(phase).collect()
}

impl Device {
    /// The transpose of [`Device::conv`], with a weight of `[channels, outputs / groups, ..]`.
    ///
    /// An axis of `n` entries becomes one of `(n - 1) * stride + (taps - 1) * dilation + 1`, less the slide's padding,
    /// plus its `output_padding`. The result is channels last.
    pub fn conv_transpose(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        slides: &[Slide],
        output_padding: &[usize],
        groups: usize,
    ) -> Result<Tensor> {
        const OP: &str = "conv_transpose";
        check_ranks(OP, &input.shape, &weight.shape, slides)?;
        let mut shape = vec![input.shape[0], weight.shape[1].saturating_mul(groups)];
        for (axis, (slide, &extra)) in (2..).zip(slides.iter().zip(output_padding)) {
            let span = slide.span(OP, weight.shape[axis])?;
            let full = int(OP, input.shape[axis])? as usize * slide.stride + span + int(OP, extra)? as usize;
            let cut = || Error::invalid(OP, format!("a padding of {:?} is more than the output", slide.padding));
            shape.push(full.checked_sub(slide.stride + slide.padding[0] + slide.padding[1]).ok_or_else(cut)?);
        }
        if output_padding.len() != slides.len() {
            return Err(Error::invalid(
                OP,
                format!("{} axes have the output padding {output_padding:?}", slides.len()),
            ));
        }
        self.spread(OP, [input, weight], bias, slides, groups, &shape)
    }

    /// The gradient of the input of [`Device::conv`], which had `shape`, from that of its output.
    ///
    /// That of the input of [`Device::conv_transpose`] is [`Device::conv`] itself.
    pub fn conv_backward_input(
        &self,
        gradient: &Tensor,
        weight: &Tensor,
        slides: &[Slide],
        groups: usize,
        shape: &[usize],
    ) -> Result<Tensor> {
        const OP: &str = "conv_backward_input";
        sweeps(OP, shape, &weight.shape, gradient, slides, groups)?;
        self.spread(OP, [gradient, weight], None, slides, groups, shape)
    }

    /// The gradient of the weight of [`Device::conv`], which had `shape`, from its input and its output's gradient.
    ///
    /// For [`Device::conv_transpose`], give its output's gradient as `input` and its input as `gradient`. This takes a
    /// workspace that holds the input once for each tap.
    pub fn conv_backward_weight(
        &self,
        input: &Tensor,
        gradient: &Tensor,
        slides: &[Slide],
        groups: usize,
        shape: &[usize],
    ) -> Result<Tensor> {
        let dtype = self.operands(input, &[gradient])?;
        let sweeps = sweeps("conv_backward_weight", &input.shape, shape, gradient, slides, groups)?;
        if input.is_empty() || gradient.is_empty() {
            return self.zeros(shape, dtype);
        }
        let (batch, outputs) = (input.shape[0], shape[0] / groups);
        let most = shape.iter().fold(PARTIAL_ELEMENTS, |room, extent| room / extent).min(batch);
        let parts = (1..=most).rev().find(|&parts| batch.is_multiple_of(parts)).unwrap_or(1);
        let patches = self.patches(input, &sweeps, groups, parts)?;
        let split = gradient.reshape(&[&[parts, batch / parts, groups, outputs], &gradient.shape[2..]].concat())?;
        let order: Vec<usize> = [0, 2, 3, 1].into_iter().chain(4..split.shape.len()).collect();
        let rows = self.reshaped(&split.permute(&order)?, &[parts, groups, outputs, patches.shape[2]])?;
        self.reduce(Fold::Sum, &self.matmul(&rows, &patches)?, &[0])?.reshape(shape)
    }

    fn spread(
        &self,
        op: &'static str,
        [input, weight]: [&Tensor; 2],
        bias: Option<&Tensor>,
        slides: &[Slide],
        groups: usize,
        shape: &[usize],
    ) -> Result<Tensor> {
        check_groups(op, &weight.shape, shape[1], groups)?;
        self.check_filter(op, input, weight, bias, shape[1])?;
        let (channels, taps) = (input.shape[1], &weight.shape[2..]);
        if channels != weight.shape[0] {
            return Err(Error::invalid(
                op,
                format!("a weight of {:?} does not take {channels} channels", weight.shape),
            ));
        }
        let split = weight.reshape(&[&[groups, channels / groups, weight.shape[1]], taps].concat())?;
        let order: Vec<usize> = [0, 2, 1].into_iter().chain(3..split.shape.len()).collect();
        let reversed = self.flip(&split.permute(&order)?, &order[3..])?;
        let reversed = self.reshaped(&reversed, &[&[shape[1], channels / groups], taps].concat())?;

        let axes: Vec<Vec<Phase>> = (0..taps.len()).map(|i| phases(slides[i], taps[i], shape[2 + i])).collect();
        let output = self.empty_channels_last(shape, input.dtype)?;
        if (0..axes.len()).any(|i| axes[i].len() < slides[i].stride) {
            self.fill_with_bias(&output, bias)?;
        }
        for mut number in 0..if output.is_empty() { 0 } else { axes.iter().map(Vec::len).product() } {
            let (mut kernel, mut places, mut sweeps) = (reversed.clone(), output.clone(), Vec::new());
            for (axis, (phases, slide)) in (2..).zip(axes.iter().zip(slides)) {
                let Phase { first_output, first_tap, tap_step, sweep } = phases[number % phases.len()];
                kernel = kernel.narrow(axis, first_tap, sweep.taps)?;
                kernel.strides[axis] *= tap_step;
                places = places.narrow(axis, first_output, sweep.outputs)?;
                places.strides[axis] *= slide.stride;
                sweeps.push(sweep);
                number /= phases.len();
            }
            self.copy(&self.correlate(input, &kernel, bias, &sweeps, groups)?, &places)?;
        }
        Ok(output)
    }
}

/// The axes of the convolution of `input` by `kernel`, checked against its output's gradient.
///
/// That may be shorter, as the input of a transposed convolution is when the output padding passes the stride.
fn sweeps(
    op: &'static str,
    input: &[usize],
    kernel: &[usize],
    gradient: &Tensor,
    slides: &[Slide],
    groups: usize,
) -> Result<Vec<Sweep>> {
    check_ranks(op, input, kernel, slides)?;
    check_ranks(op, &gradient.shape, kernel, slides)?;
    check_groups(op, kernel, input[1], groups)?;
    let sweep = |(axis, &slide): (usize, _)| {
        let (whole, outputs) = (Sweep::new(op, slide, input[axis], kernel[axis])?, gradient.shape[axis]);
        if gradient.shape[..2] != [input[0], kernel[0]] || outputs > whole.outputs {
            let problem = format!("convolving {input:?} by {kernel:?} does not give {:?}", gradient.shape);
            return Err(Error::invalid(op, problem));
        }
        Ok(Sweep { outputs, ..whole })
    };
    (2..).zip(slides).map(sweep).collect()
}
