//! Runs one step on pieces of its sources. Stills and clips both do their work through here.

use std::ops::Range;

use roctane::{Binary, Border, Conv, Device, Frames, KeyValues, Moments, Norm, Tensor};

use super::ends::{Port, Region, crop};
use super::pace::Pace;
use super::parameters::Parameters;
use super::piece::{Piece, end_to_end, scheduled};
use crate::graph::{Attention, Op, Rectifier, Shuffle, Step, Value};
use crate::tiling::{Area, Geometry, Reach, Span};
use crate::{Padding, Result};

/// What a step reads.
#[derive(Default)]
pub(super) struct Operands<'a> {
    /// The clip, and the images or frames that are to be made.
    pub clip: usize,
    pub images: Range<usize>,
    /// The input. Only taps in time take several runs of frames, and frames of zeros around them.
    pub runs: Vec<Piece>,
    pub zeros: [usize; 2],
    pub residuals: Vec<Piece>,
    /// The GroupNorm of the input.
    pub norm: Option<&'a Norm>,
    /// Without them, attention's input is whole frames, and it makes its own.
    pub keys: Option<&'a KeyValues>,
}

/// Where a step writes.
pub(super) struct Places {
    pub result: Tensor,
    /// For the result of the next step, if that rides on this one.
    pub rider: Option<Tensor>,
    /// The groups of the result's moments, if those are wanted.
    pub moment_groups: Option<usize>,
}

pub(super) struct Runner<'a, 'e, 'p> {
    pub device: &'a Device,
    pub geometry: &'a Geometry<'a>,
    pub parameters: &'a Parameters,
    pub port: Port<'a, 'e>,
    pub pace: Option<Pace<'p>>,
}

impl<'a> Runner<'a, '_, '_> {
    pub fn allocate(&self, images: usize, channels: usize, area: Area) -> Result<Tensor> {
        Ok(self.device.empty_channels_last(&[images, channels, area[0].len(), area[1].len()], self.parameters.dtype)?)
    }

    pub fn piece(&self, value: Value, area: Area, tensor: Tensor) -> Piece {
        Piece { tensor, area, size: self.geometry.sizes[value] }
    }

    /// Notes that so many more of the cost model's seconds are queued.
    pub fn advance(&mut self, seconds: f64) -> Result<()> {
        self.pace.as_mut().map_or(Ok(()), |pace| pace.advance(self.device, seconds))
    }

    /// Makes `area` of a step's result, or of an appended convolution's.
    pub fn run(&mut self, index: usize, area: Area, operands: &Operands, places: &Places) -> Result<Option<Moments>> {
        let size = self.geometry.sizes[index + 1];
        if !self.geometry.stops_at_border(index) || area[0].end <= size[0] && area[1].end <= size[1] {
            return self.run_within(index, self.geometry.reach(index, area), operands, places);
        }
        // The input, and a downsample that pads with zeros, make each side of the border alone. Neither ends a pass.
        let [rows, columns] = [0, 1].map(|axis| area[axis].unwrapped(size[axis]));
        for (rows, to_rows) in end_to_end(&rows) {
            for (columns, to_columns) in end_to_end(&columns) {
                let part = |tensor: &Tensor| crop(tensor, [to_rows, to_columns]);
                let (result, rider) = (part(&places.result)?, places.rider.as_ref().map(part).transpose()?);
                self.run(index, [rows, columns], operands, &Places { result, rider, moment_groups: None })?;
            }
        }
        Ok(None)
    }

    fn run_within(
        &mut self,
        index: usize,
        reach: [Reach; 2],
        operands: &Operands,
        places: &Places,
    ) -> Result<Option<Moments>> {
        let (device, network, result) = (self.device, self.geometry.network, &places.result);
        let (step, area) = (&network.steps[index], reach.map(|reach| reach.writes));
        let read = |run: &Piece| run.part(device, reach.map(|reach| reach.reads));
        let runs = operands.runs.iter().map(read).collect::<Result<Vec<_>>>()?;
        match &step.op {
            Op::Enter => {
                let given = network.in_channels;
                device.copy(&self.parameters.zero, &result.narrow(1, given, step.channels - given)?)?;
                let region = Region { clip: operands.clip, images: operands.images.clone(), area };
                self.port.fetch(device, &region, network.input, &result.narrow(1, 0, given)?)?;
            }
            Op::Conv(_) | Op::Append(_) => {
                let [[top, bottom], [left, right]] = reach.map(|reach| reach.padding);
                let fused = normed(step, operands.norm)?.padding_sides(top, bottom, left, right);
                let fused = if step.padding() == Padding::Reflect { fused.border(Border::Reflect) } else { fused };
                return self.convolve(index, area, &runs, fused, operands, places);
            }
            Op::Attention(attention) => {
                let mixed = self.attend(index, attention, &runs[0], operands)?;
                return self.convolve(index, area, &[mixed], Conv::default(), operands, places);
            }
            Op::PixelNorm(norm) => device.pixel_norm(&runs[0], self.parameters.pixel_norm(*norm), result)?,
            Op::Shuffle(shuffle) => {
                shuffle_frames(device, *shuffle, &runs[0], operands.images.start, result)?;
                if let Some(term) = self.residual(index, area, operands, None)? {
                    device.binary_into(Binary::Add, result, &term, result)?;
                }
            }
            Op::DropFrames(_) | Op::Lead(_) => device.copy(&runs[0], result)?,
        }
        places.moment_groups.map(|groups| Ok(device.moments(result, groups)?)).transpose()
    }

    /// A step's last convolution, with its ending.
    fn convolve(
        &self,
        index: usize,
        area: Area,
        runs: &[Tensor],
        fused: Conv,
        operands: &Operands,
        places: &Places,
    ) -> Result<Option<Moments>> {
        let (steps, parameters) = (&self.geometry.network.steps, self.parameters);
        let (step, residual) = (&steps[index], self.residual(index, area, operands, Some(&places.result))?);
        let mut fused = residual.iter().fold(fused.output(&places.result).scale(step.ending.scale), Conv::residual);
        fused = match step.ending.rectifier {
            None => fused,
            Some(Rectifier::Relu) => fused.relu(),
            Some(Rectifier::Leaky(slope)) => fused.leaky_relu(slope),
            Some(Rectifier::Learnt(slopes)) => fused.prelu(parameters.vector(slopes)),
        };
        fused = match (step.ending.norm, &places.rider, steps.get(index + 1).map(|next| &next.op)) {
            (Some(norm), ..) => fused.then_norm(parameters.pixel_norm(norm)),
            (_, Some(rider), Some(Op::PixelNorm(norm))) => fused.also_norm(parameters.pixel_norm(*norm), rider),
            _ => fused,
        };
        let (filter, time) = (&parameters.filters(index)[if step.is_attention() { 3 } else { 0 }], step.time());
        match places.moment_groups {
            Some(groups) => return Ok(Some(self.device.conv2d_with_moments(&runs[0], filter, fused, groups)?.1)),
            None if time.taps == 1 => self.device.conv2d(&runs[0], filter, fused)?,
            None => {
                self.device.conv_frames(Frames { runs, zeros: operands.zeros, stride: time.stride }, filter, fused)?
            }
        };
        Ok(None)
    }

    /// The sum of a step's residuals. It may be made in `scratch`, which the step then writes over.
    fn residual(
        &self,
        index: usize,
        area: Area,
        operands: &Operands,
        scratch: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let (device, residuals) = (self.device, &self.geometry.network.steps[index].ending.residuals);
        let mut filters = self.parameters.filters(index).iter().rev();
        let mut sum: Option<Tensor> = None;
        for (residual, source) in residuals.iter().zip(&operands.residuals).rev() {
            let mut term = source.part(device, area)?;
            if residual.through.is_some() {
                let into = scratch.filter(|_| sum.is_none()).into_iter().fold(Conv::default(), Conv::output);
                term = device.conv2d(&term, scheduled(filters.next())?, into)?;
            }
            if residual.scale != 1.0 {
                term = device.affine(&term, residual.scale, 0.0)?;
            }
            sum = Some(match (sum, scratch) {
                (Some(sum), Some(scratch)) => {
                    device.binary_into(Binary::Add, &sum, &term, scratch).map(|()| scratch.clone())?
                }
                (Some(sum), None) => device.binary(Binary::Add, &sum, &term)?,
                (None, _) => term,
            });
        }
        Ok(sum)
    }

    /// Attention from the pixels of `input` to the whole frame, before its last projection.
    fn attend(&self, index: usize, attention: &Attention, input: &Tensor, operands: &Operands) -> Result<Tensor> {
        let (step, filters) = (&self.geometry.network.steps[index], self.parameters.filters(index));
        let source = self.attention_input(attention, input)?;
        let project =
            |part: usize| tokens(self.device.conv2d(&source, &filters[part], normed(step, operands.norm)?)?);
        let own =
            operands.keys.is_none().then(|| Ok::<_, crate::Error>(self.device.key_values(project(1)?, project(2)?)?));
        let (own, queries) = (own.transpose()?, project(0)?);
        drop(source);
        let scale = (attention.query.outputs as f32).sqrt().recip();
        let mixed = self.device.attend(queries, scheduled(operands.keys.or(own.as_ref()))?, scale)?;
        Ok(mixed.permute(&[0, 2, 1])?.reshape(input.shape())?)
    }

    /// What attention's projections read.
    pub fn attention_input(&self, attention: &Attention, input: &Tensor) -> Result<Tensor> {
        let Some(norm) = attention.norm else { return Ok(input.clone()) };
        let normed = self.device.empty_channels_last(input.shape(), input.dtype())?;
        self.device.pixel_norm(input, self.parameters.pixel_norm(norm), &normed)?;
        Ok(normed)
    }

    /// All of a value.
    pub fn whole(&self, value: Value) -> Area {
        self.geometry.sizes[value].map(|end| Span { start: 0, end })
    }
}

/// A convolution that applies the step's GroupNorm, if it has one, as it reads.
pub(super) fn normed<'n>(step: &Step, norm: Option<&'n Norm>) -> Result<Conv<'n>> {
    step.norm.map_or(Ok(Conv::default()), |(_, activation)| Ok(Conv::default().norm(scheduled(norm)?, activation)))
}

/// Dense images as `[batch, pixels, channels]`. It takes the tensor, so that attention can free it.
pub(super) fn tokens(images: Tensor) -> Result<Tensor> {
    let shape = images.shape();
    Ok(images.reshape(&[shape[0], shape[1], shape[2] * shape[3]])?.permute(&[0, 2, 1])?)
}

/// `result` starts at frame `first` of the clip, and `input` at the frame that makes that one.
fn shuffle_frames(device: &Device, shuffle: Shuffle, input: &Tensor, first: usize, result: &Tensor) -> Result<()> {
    let time = shuffle.factors[0];
    if time == 1 {
        return shuffle_pixels(device, shuffle, input, result);
    }
    (0..result.shape()[0]).try_for_each(|index| {
        let frame = first % time + index;
        shuffle_pixels(
            device,
            shuffle.frame(frame % time),
            &input.narrow(0, frame / time, 1)?,
            &result.narrow(0, index, 1)?,
        )
    })
}

fn shuffle_pixels(device: &Device, shuffle: Shuffle, input: &Tensor, result: &Tensor) -> Result<()> {
    let Shuffle { factors: [_, space], channels, copies, first, strides: [channel, _, row, column] } = shuffle;
    let (size, from, to) = (input.shape(), input.strides(), result.strides());
    let shape = [size[0], size[2], space, size[3], space, copies, channels];
    let reads = [from[0], from[2], row * from[1], from[3], column * from[1], 0, channel * from[1]];
    let writes = [to[0], space * to[2], to[2], space * to[3], to[3], channels * to[1], to[1]];
    Ok(device.copy(&input.strided(first * from[1], &shape, &reads)?, &result.strided(0, &shape, &writes)?)?)
}
