//! Convolution in one to three dimensions, by way of the kernels of [`Device::conv2d`] or of a matrix product.

use super::Slide;
use crate::ops::launch::{Class, FLOATS, MAX_DEPTH};
use crate::ops::matrix::pack::chunk;
use crate::{Binary, Conv, DType, Device, Error, FilterOptions, Result, Tensor};

/// One axis of a convolution: tap `t` of output `o` reads entry `o * stride + t * dilation - before`, or zero.
#[derive(Debug, Clone, Copy)]
pub(super) struct Sweep {
    pub stride: usize,
    pub dilation: usize,
    pub before: isize,
    pub taps: usize,
    pub outputs: usize,
}

impl Sweep {
    const STILL: Self = Self { stride: 1, dilation: 1, before: 0, taps: 1, outputs: 1 };

    pub fn new(op: &'static str, slide: Slide, extent: usize, taps: usize) -> Result<Self> {
        let Slide { stride, dilation, padding } = slide;
        Ok(Self { stride, dilation, before: padding[0] as isize, taps, outputs: slide.windows(op, extent, taps, 0)? })
    }

    /// The part of `axis` that is read, and the zeros that are read before and after it.
    fn crop(self, input: &Tensor, axis: usize) -> Result<(Tensor, [usize; 2])> {
        let span = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1;
        let inside = |position: isize| position.clamp(0, input.shape[axis] as isize) as usize;
        let (start, end) = (inside(-self.before), inside(span as isize - self.before));
        let before = (self.before.max(0) as usize).min(span);
        Ok((input.narrow(axis, start, end - start)?, [before, span - before - (end - start)]))
    }
}

/// Checks that `images` and a weight of `kernel` have two axes more than there are slides.
pub(super) fn check_ranks(op: &'static str, images: &[usize], kernel: &[usize], slides: &[Slide]) -> Result<()> {
    let rank = slides.len();
    if !(1..=3).contains(&rank) || images.len() != rank + 2 || kernel.len() != rank + 2 {
        let problem = format!("{images:?} and a weight of {kernel:?} do not convolve along {rank} axes; 1 to 3 can");
        return Err(Error::invalid(op, problem));
    }
    Ok(())
}

/// Checks that a weight of `kernel` takes `inputs` channels in `groups`.
pub(super) fn check_groups(op: &'static str, kernel: &[usize], inputs: usize, groups: usize) -> Result<()> {
    if groups == 0 || !kernel[0].is_multiple_of(groups) || kernel[1].checked_mul(groups) != Some(inputs) {
        return Err(Error::invalid(
            op,
            format!("a weight of {kernel:?} does not fit {inputs} channels in {groups} groups"),
        ));
    }
    Ok(())
}

impl Device {
    /// Convolves `[batch, channels, ..]` with a weight of `[outputs, channels / groups, ..]`, along as many axes as
    /// there are `slides`, from one to three. It takes every type.
    ///
    /// f32, f16 and bf16 run on [`Device::conv2d`], and come out channels last. The weight is packed at each call,
    /// which a [`Filter`](crate::Filter) avoids.
    pub fn conv(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        slides: &[Slide],
        groups: usize,
    ) -> Result<Tensor> {
        const OP: &str = "conv";
        check_ranks(OP, &input.shape, &weight.shape, slides)?;
        check_groups(OP, &weight.shape, input.shape[1], groups)?;
        self.check_filter(OP, input, weight, bias, weight.shape[0])?;
        let sweep = |(i, &slide)| Sweep::new(OP, slide, input.shape[2 + i], weight.shape[2 + i]);
        self.correlate(input, weight, bias, &slides.iter().enumerate().map(sweep).collect::<Result<Vec<_>>>()?, groups)
    }

    pub(super) fn check_filter(
        &self,
        op: &'static str,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        outputs: usize,
    ) -> Result<()> {
        self.operands(input, &[weight, bias.unwrap_or(weight)])?;
        match bias.filter(|bias| bias.shape != [outputs]) {
            Some(bias) => {
                Err(Error::invalid(op, format!("there are {outputs} outputs, but the bias is {:?}", bias.shape)))
            }
            None => Ok(()),
        }
    }

    /// Fills `[batch, channels, ..]` with each channel's bias, or zero.
    pub(super) fn fill_with_bias(&self, output: &Tensor, bias: Option<&Tensor>) -> Result<()> {
        match bias {
            Some(bias) => self.copy(&per_channel(bias, output)?, output),
            None => self.copy(&self.zeros(&[], output.dtype)?, output),
        }
    }

    pub(super) fn correlate(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        sweeps: &[Sweep],
        groups: usize,
    ) -> Result<Tensor> {
        let (dtype, batch, outputs) = (input.dtype, input.shape[0], weight.shape[0]);
        let shape: Vec<usize> = [batch, outputs].into_iter().chain(sweeps.iter().map(|sweep| sweep.outputs)).collect();
        let reads_nothing =
            |(i, sweep): (usize, &Sweep)| sweep.crop(input, 2 + i).is_ok_and(|(part, _)| part.is_empty());
        if weight.is_empty() || sweeps.iter().enumerate().any(reads_nothing) {
            let output = self.empty_channels_last(&shape, dtype)?;
            return self.fill_with_bias(&output, bias).map(|()| output);
        }
        if Class::of(dtype) == Class::Single && !FLOATS.contains(&dtype) {
            let wide = |tensor| self.cast(tensor, DType::F32);
            let bias = bias.map(wide).transpose()?;
            return self.cast(&self.correlate(&wide(input)?, &wide(weight)?, bias.as_ref(), sweeps, groups)?, dtype);
        }
        match *sweeps {
            _ if !FLOATS.contains(&dtype) => {
                let rows = self.reshaped(weight, &[groups, outputs / groups, weight.len() / outputs])?;
                let patches = self.patches(input, sweeps, groups, batch)?.permute(&[0, 1, 3, 2])?;
                let output = self.matmul(&rows, &patches)?.reshape(&shape)?;
                bias.map_or(Ok(()), |bias| {
                    self.binary_into(Binary::Add, &output, &per_channel(bias, &output)?, &output)
                })?;
                Ok(output)
            }
            [across] => {
                let flat = |t: &Tensor| t.reshape(&[t.shape[0], t.shape[1], 1, t.shape[2]]);
                self.correlate(&flat(input)?, &flat(weight)?, bias, &[Sweep::STILL, across], groups)?.reshape(&shape)
            }
            _ => {
                let taps: usize = sweeps.iter().map(|sweep| sweep.taps).product();
                if taps > 1 && taps * weight.shape[1].next_multiple_of(chunk(dtype)) > MAX_DEPTH {
                    return self.correlate_in_halves(input, weight, bias, sweeps, groups);
                }
                let (rank, down, across) = (shape.len(), sweeps[sweeps.len() - 2], sweeps[sweeps.len() - 1]);
                let (input, [top, bottom]) = down.crop(input, rank - 2)?;
                let (input, [left, right]) = across.crop(&input, rank - 1)?;
                let options = FilterOptions::default().stride(down.stride, across.stride).groups(groups);
                let options = options.dilation(down.dilation, across.dilation);
                let conv = Conv::default().padding_sides(top, bottom, left, right);
                let &[deep, _, _] = sweeps else {
                    return self.conv2d(&input, &self.filter(weight, bias, options)?, conv);
                };
                let (input, [before, _]) = deep.crop(&input, 2)?;
                let filter = self.filter_in_time(weight, bias, options)?;
                let output =
                    self.conv_clips(&input, [deep.outputs, deep.stride, deep.dilation, before], &filter, conv)?;
                output.reshape(&[batch, deep.outputs, outputs, down.outputs, across.outputs])?.permute(&[0, 2, 1, 3, 4])
            }
        }
    }

    /// For a filter as large as an image, which is how some frameworks find a weight's gradient.
    fn correlate_in_halves(
        &self,
        input: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        sweeps: &[Sweep],
        groups: usize,
    ) -> Result<Tensor> {
        let wide = |tensor| self.cast(tensor, DType::F32);
        let (images, weight, bias) = (wide(input)?, wide(weight)?, bias.map(wide).transpose()?);
        let axis = (0..sweeps.len()).rev().max_by_key(|&axis| sweeps[axis].taps).unwrap_or(0);
        let whole = sweeps[axis];
        let half = |first: usize, taps, bias| {
            let mut sweeps = sweeps.to_vec();
            sweeps[axis] = Sweep { taps, before: whole.before - (first * whole.dilation) as isize, ..whole };
            self.correlate(&images, &weight.narrow(2 + axis, first, taps)?, bias, &sweeps, groups)
        };
        let middle = whole.taps / 2;
        let total = half(0, middle, bias.as_ref())?;
        self.binary_into(Binary::Add, &total, &half(middle, whole.taps - middle, None)?, &total)?;
        self.cast(&total, input.dtype)
    }

    /// A view, of a padded copy if need be, whose axes from the third on count outputs. An axis of taps follows for each.
    fn unfold(&self, input: &Tensor, sweeps: &[Sweep]) -> Result<Tensor> {
        let (mut view, mut shape, mut starts) = (input.clone(), input.shape.clone(), Vec::new());
        for (axis, sweep) in (2..).zip(sweeps) {
            let (part, [before, after]) = sweep.crop(&view, axis)?;
            (shape[axis], view) = (before + part.shape[axis] + after, part);
            starts.push((axis, before));
        }
        if view.shape != shape {
            let padded = self.zeros(&shape, input.dtype)?;
            let narrow = |inner: Tensor, (axis, start)| inner.narrow(axis, start, view.shape[axis]);
            self.copy(&view, &starts.into_iter().try_fold(padded.clone(), narrow)?)?;
            view = padded;
        }
        for (axis, sweep) in (2..).zip(sweeps) {
            view.shape[axis] = sweep.outputs;
            view.shape.push(sweep.taps);
            let step = view.strides[axis];
            view.strides.push(step * sweep.dilation);
            view.strides[axis] *= sweep.stride;
        }
        Ok(view)
    }

    /// What each output reads, as `[part of the batch, group, image and output, channel and tap]`.
    pub(super) fn patches(&self, input: &Tensor, sweeps: &[Sweep], groups: usize, parts: usize) -> Result<Tensor> {
        let (unfolded, rank) = (self.unfold(input, sweeps)?, sweeps.len());
        let (images, channels) = (input.shape[0] / parts, input.shape[1] / groups);
        let split = unfolded.reshape(&[&[parts, images, groups, channels], &unfolded.shape[2..]].concat())?;
        let order: Vec<usize> =
            [0, 2, 1].into_iter().chain(4..4 + rank).chain([3]).chain(4 + rank..4 + 2 * rank).collect();
        let [outputs, taps] = [4, 4 + rank].map(|first| split.shape[first..][..rank].iter().product::<usize>());
        self.contiguous(&split.permute(&order)?)?.reshape(&[parts, groups, images * outputs, channels * taps])
    }
}

fn per_channel(bias: &Tensor, images: &Tensor) -> Result<Tensor> {
    bias.reshape(&[bias.shape(), &vec![1; images.shape.len() - 2]].concat())
}
