//! A network's weights on a device, in the form that its kernels read.

use std::collections::HashMap;

use roctane::{Activation, DType, Device, Filter, FilterOptions, Tensor};

use super::transformer;
use crate::graph::{Conv, Op, Param, PixelNorm, Rectifier, Shuffle, Step, Stored, Weight};
use crate::model::{Half, Weights};
use crate::{Error, Progress, Result};

pub(super) struct Parameters {
    pub dtype: DType,
    /// One element.
    pub zero: Tensor,
    /// By step: its own, and then those of its residuals.
    filters: Vec<Vec<Filter>>,
    /// The norms' weights and biases, and the rectifiers' slopes.
    vectors: HashMap<usize, Tensor>,
    /// All of a transformer's, which `offload` may stream.
    kept: HashMap<usize, roctane::Weight>,
}

impl Parameters {
    /// Nothing that is kept shares memory with the tensors as they were loaded, so each is freed once it is packed.
    pub fn load(device: &Device, half: &Half, dtype: DType, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        Self::prepare(&device.for_weights(), half, dtype, progress).map_err(|error| match error {
            Error::Runtime(error) if error.is_out_of_memory() => Error::NoRoomForWeights {
                bytes: count(half) * dtype.size(),
                dtype,
                can_stream: half.network.transformer.is_some(),
            },
            other => other,
        })
    }

    fn prepare(device: &Device, half: &Half, dtype: DType, progress: &mut dyn FnMut(Progress)) -> Result<Self> {
        if let Some(model) = &half.network.transformer {
            let (kept, zero) = (transformer::load(device, half, model, dtype, progress)?, zeros(device, &[1], dtype)?);
            return Ok(Self { dtype, zero, filters: Vec::new(), vectors: HashMap::new(), kept });
        }
        let dtype_of = |stored: &Stored| if stored.shape.len() == 1 { DType::F32 } else { dtype };
        let mut loaded = half.load(device, dtype_of, progress)?;
        let (steps, params) = (&half.network.steps, &half.network.params);
        let mut filters = Vec::with_capacity(steps.len());
        for (index, step) in steps.iter().enumerate() {
            filters
                .push(convs(step).map(|conv| filter(device, (&loaded, params), conv, dtype)).collect::<Result<_>>()?);
            let is_read_later = |param: &Param| steps[index + 1..].iter().flat_map(packed).any(|later| later == *param);
            packed(step).filter(|param| !is_read_later(param)).for_each(|param| loaded.release(param));
        }
        let vectors = gather(device, &loaded, &steps.iter().flat_map(vectors).collect::<Vec<_>>())?;
        Ok(Self { dtype, zero: zeros(device, &[1], dtype)?, filters, vectors, kept: HashMap::new() })
    }

    /// A step's convolution, or attention's query, key, value and output. Those of its residuals follow.
    pub fn filters(&self, step: usize) -> &[Filter] {
        &self.filters[step]
    }

    /// A transformer's tensor, for one op or a few in a row.
    pub fn lend(&self, device: &Device, param: Param) -> Result<Tensor> {
        Ok(device.lend(&self.kept[&param.0])?)
    }

    pub fn vector(&self, param: Param) -> &Tensor {
        &self.vectors[&param.0]
    }

    pub fn pixel_norm(&self, norm: PixelNorm) -> roctane::PixelNorm<'_> {
        let (weight, silu) = (norm.weight.map(|weight| self.vector(weight)), norm.activation == Activation::Silu);
        roctane::PixelNorm { weight, epsilon: norm.eps, silu }
    }
}

fn convs(step: &Step) -> impl Iterator<Item = &Conv> {
    let own = match &step.op {
        Op::Attention(attention) => vec![&attention.query, &attention.key, &attention.value, &attention.out],
        _ => Vec::from_iter(step.conv()),
    };
    own.into_iter().chain(step.ending.residuals.iter().flat_map(|residual| &residual.through))
}

/// The stored weights that a step's filters are made of.
fn packed(step: &Step) -> impl Iterator<Item = Param> {
    convs(step).filter_map(|conv| match conv.weight {
        Weight::Stored(param) | Weight::Joined(param) => Some(param),
        Weight::Unshuffle(..) => None,
    })
}

fn vectors(step: &Step) -> impl Iterator<Item = Param> {
    let own = match &step.op {
        Op::Attention(attention) => attention.norm,
        Op::PixelNorm(norm) => Some(*norm),
        _ => None,
    };
    let slopes = if let Some(Rectifier::Learnt(slopes)) = step.ending.rectifier { Some(slopes) } else { None };
    let of_pixels = own.into_iter().chain(step.ending.norm).filter_map(|norm| norm.weight);
    step.norm.into_iter().flat_map(|(norm, _)| [norm.weight, norm.bias]).chain(of_pixels).chain(slopes)
}

/// The number of values in all the weights.
pub(super) fn count(half: &Half) -> usize {
    half.network.params.iter().map(|stored| stored.shape.iter().product::<usize>()).sum()
}

fn filter(device: &Device, loaded: (&Weights, &[Stored]), conv: &Conv, dtype: DType) -> Result<Filter> {
    let &Conv { inputs, outputs, kernel, stride, gain, offset, .. } = conv;
    let rows = |tensor: &Tensor, shape: &[usize]| {
        let rows = resize(device, &tensor.narrow(0, conv.first_output, tensor.shape()[0] - conv.first_output)?, shape)?;
        conv.sorted_for.map_or(Ok(rows.clone()), |shuffle| sort(device, &rows, shuffle))
    };
    let taps = whole_weight(device, loaded, conv, dtype)?.narrow(2, conv.first_tap, conv.time.taps)?;
    let mut weight = rows(&taps, &[outputs, inputs, conv.time.taps, kernel, kernel])?;
    let mut bias =
        conv.bias.map(|bias| rows(&loaded.0[bias].reshape(&loaded.1[bias.0].shape)?, &[outputs])).transpose()?;
    if (gain, offset) != (1.0, 0.0) {
        // A power of two rounds nothing, and the bias is f32.
        weight = device.affine(&weight, gain, 0.0)?;
        let unit = bias.map_or_else(|| zeros(device, &[outputs], DType::F32), Ok)?;
        bias = Some(device.affine(&unit, gain, offset)?);
    }
    let options = FilterOptions::default().stride(stride, stride);
    let options = if conv.upsample { options.upsample() } else { options };
    Ok(match conv.time.taps {
        1 => device.filter(&weight.reshape(&[outputs, inputs, kernel, kernel])?, bias.as_ref(), options)?,
        _ => device.filter_in_time(&weight, bias.as_ref(), options)?,
    })
}

/// As `[outputs, inputs, taps in time, kernel, kernel]`.
fn whole_weight(device: &Device, (loaded, params): (&Weights, &[Stored]), conv: &Conv, dtype: DType) -> Result<Tensor> {
    let kernel = conv.kernel;
    Ok(match conv.weight {
        Weight::Stored(param) => {
            let (outputs, inputs) = (params[param.0].shape[0], params[param.0].shape[1]);
            let taps = loaded[param].len() / (outputs * inputs * kernel * kernel);
            loaded[param].reshape(&[outputs, inputs, taps, kernel, kernel])?
        }
        Weight::Joined(param) => {
            let (outputs, taps) = (params[param.0].shape[0], params[param.0].shape[1] / conv.inputs);
            let newest_first = loaded[param].reshape(&[outputs, taps, conv.inputs, kernel, kernel])?;
            device.flip(&newest_first, &[1])?.permute(&[0, 2, 1, 3, 4])?
        }
        Weight::Unshuffle(unshuffle, inputs) => {
            let shape = unshuffle.shape(inputs);
            let mut values = vec![0.0; shape.iter().product()];
            unshuffle.taps(inputs).for_each(|tap| values[tap] = (unshuffle.group as f32).recip());
            device.cast(&device.tensor_from_slice(&values, &shape)?, dtype)?
        }
    })
}

/// Puts the rows in the order of the shuffle's frames, rows, columns and channels.
fn sort(device: &Device, rows: &Tensor, shuffle: Shuffle) -> Result<Tensor> {
    let Shuffle { factors: [time, space], channels, strides: [channel, frame, row, column], .. } = shuffle;
    let len = rows.len() / rows.shape()[0];
    let (shape, strides) =
        ([time, space, space, channels, len], [frame * len, row * len, column * len, channel * len, 1]);
    Ok(device.reshaped(&device.contiguous(rows)?.strided(0, &shape, &strides)?, rows.shape())?)
}

/// Cuts each axis to `shape`, or fills it up with zeros.
fn resize(device: &Device, tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let common = |whole: &Tensor| {
        let mut axes = shape.iter().zip(tensor.shape()).enumerate();
        axes.try_fold(whole.clone(), |part, (axis, (&new, &old))| part.narrow(axis, 0, new.min(old)))
    };
    let part = common(tensor)?;
    if part.shape() == shape {
        return Ok(part);
    }
    let padded = zeros(device, shape, tensor.dtype())?;
    device.copy(&part, &common(&padded)?)?;
    Ok(padded)
}

/// An upload of a few zeros is far quicker than the first compilation of the kernel that makes them.
fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Result<Tensor> {
    Ok(device.tensor_from_bytes(&vec![0; shape.iter().product::<usize>() * dtype.size()], shape, dtype)?)
}

/// Copies vectors into one allocation, each to a place from which a kernel can load four values at once.
fn gather(device: &Device, loaded: &Weights, params: &[Param]) -> Result<HashMap<usize, Tensor>> {
    let room = |&param: &Param| loaded[param].len().next_multiple_of(4);
    let all = device.empty(&[params.iter().map(room).sum()], DType::F32)?;
    let mut used = 0;
    let keep = |param: &Param| {
        let place = all.narrow(0, used, loaded[*param].len())?;
        used += room(param);
        device.copy(&loaded[*param].reshape(place.shape())?, &place)?;
        Ok((param.0, place))
    };
    params.iter().map(keep).collect()
}
