//! Arrays on the host, and each op as its textbook loop in f64.

use proptest::prelude::*;
use roctane::{Activation, DType, Device, Tensor, bf16, f16};

use crate::support::{Seeded, relative_error};

pub const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];

pub fn floats() -> impl Strategy<Value = DType> {
    prop::sample::select(&FLOATS[..])
}

/// A row-major array.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Array {
    pub fn from_fn<const N: usize>(shape: [usize; N], mut value: impl FnMut([usize; N]) -> f64) -> Self {
        let index = |mut flat: usize| {
            let mut index = [0; N];
            for axis in (0..N).rev() {
                (index[axis], flat) = (flat % shape[axis], flat / shape[axis]);
            }
            index
        };
        Self { shape: shape.to_vec(), values: (0..shape.iter().product()).map(|flat| value(index(flat))).collect() }
    }

    /// Values from -1 to 1 that `dtype` holds exactly.
    pub fn seeded(seeded: &mut Seeded, shape: &[usize], dtype: DType) -> Self {
        let values = seeded.values(shape.iter().product()).into_iter().map(f64::from).collect();
        Self { shape: shape.to_vec(), values }.rounded(dtype)
    }

    pub fn rounded(self, dtype: DType) -> Self {
        self.map(|value| match dtype {
            DType::F16 => f16::from_f64(value).to_f64(),
            DType::BF16 => bf16::from_f64(value).to_f64(),
            _ => f64::from(value as f32),
        })
    }

    pub fn map(mut self, function: impl Fn(f64) -> f64) -> Self {
        self.values.iter_mut().for_each(|value| *value = function(*value));
        self
    }

    pub fn extents<const N: usize>(&self) -> [usize; N] {
        self.shape[..].try_into().unwrap()
    }

    pub fn at<const N: usize>(&self, index: [usize; N]) -> f64 {
        self.values[index.iter().zip(&self.shape).fold(0, |flat, (at, extent)| flat * extent + at)]
    }

    pub fn upload(&self, device: &Device, dtype: DType) -> Tensor {
        fn send<T: roctane::Element>(array: &Array, device: &Device, narrow: fn(f64) -> T) -> Tensor {
            let values: Vec<T> = array.values.iter().copied().map(narrow).collect();
            device.tensor_from_slice(&values, &array.shape).unwrap()
        }
        match dtype {
            DType::F16 => send(self, device, f16::from_f64),
            DType::BF16 => send(self, device, bf16::from_f64),
            _ => send(self, device, |value| value as f32),
        }
    }

    /// Uploads with the axes in memory in `order`, outermost first.
    pub fn upload_in_order<const N: usize>(&self, device: &Device, dtype: DType, order: [usize; N]) -> Tensor {
        let back: [usize; N] = std::array::from_fn(|axis| order.iter().position(|&other| other == axis).unwrap());
        let stored = Self::from_fn(order.map(|axis| self.shape[axis]), |index| self.at(back.map(|axis| index[axis])));
        stored.upload(device, dtype).permute(&back).unwrap()
    }

    pub fn upload_images(&self, device: &Device, dtype: DType, channels_last: bool) -> Tensor {
        self.upload_in_order(device, dtype, if channels_last { [0, 2, 3, 1] } else { [0, 1, 2, 3] })
    }

    pub fn download(tensor: &Tensor) -> Self {
        fn read<T: roctane::Element + Into<f64>>(tensor: &Tensor) -> Vec<f64> {
            tensor.to_vec::<T>().unwrap().into_iter().map(Into::into).collect()
        }
        let values = match tensor.dtype() {
            DType::F16 => read::<f16>(tensor),
            DType::BF16 => read::<bf16>(tensor),
            _ => read::<f32>(tensor),
        };
        Self { shape: tensor.shape().to_vec(), values }
    }
}

/// A few roundings of the type. The largest single error is bounded too, since one wrong pixel hides in a norm.
#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Array) {
    let tolerance = match actual.dtype() {
        DType::F16 => 2e-3,
        DType::BF16 => 1.6e-2,
        _ => 1e-5,
    };
    let actual = Array::download(actual);
    assert_eq!(actual.shape, expected.shape);
    let error = relative_error(&actual.values, &expected.values);
    assert!(error <= tolerance, "the relative error is {error:e}");
    let largest = expected.values.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    for (index, (a, e)) in actual.values.iter().zip(&expected.values).enumerate() {
        assert!((a - e).abs() <= 2.0 * tolerance * largest, "element {index} is {a}, not {e}");
    }
}

pub fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu => x.max(0.0),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        other => panic!("{other:?} has no reference"),
    }
}

pub fn activations() -> impl Strategy<Value = Activation> {
    prop::sample::select(&[Activation::Identity, Activation::Relu, Activation::Silu, Activation::Tanh][..])
}

#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    /// Top, bottom, left, right.
    pub padding: [usize; 4],
    pub groups: usize,
}

impl Geometry {
    pub const SAME_3X3: Self = Self { stride: [1, 1], dilation: [1, 1], padding: [1; 4], groups: 1 };
}

pub fn conv2d(input: &Array, weight: &Array, bias: Option<&Array>, geometry: Geometry) -> Array {
    let ([n, _, height, width], [outputs, channels, taps_y, taps_x]) = (input.extents(), weight.extents());
    let Geometry { stride, dilation, padding: [top, bottom, left, right], groups } = geometry;
    let out_height = (height + top + bottom - dilation[0] * (taps_y - 1) - 1) / stride[0] + 1;
    let out_width = (width + left + right - dilation[1] * (taps_x - 1) - 1) / stride[1] + 1;
    Array::from_fn([n, outputs, out_height, out_width], |[image, output, y, x]| {
        let mut sum = bias.map_or(0.0, |bias| bias.values[output]);
        for tap in 0..taps_y * taps_x {
            let from_y = (y * stride[0] + tap / taps_x * dilation[0]).wrapping_sub(top);
            let from_x = (x * stride[1] + tap % taps_x * dilation[1]).wrapping_sub(left);
            if from_y >= height || from_x >= width {
                continue;
            }
            let first = (image * groups + output / (outputs / groups)) * channels;
            for channel in 0..channels {
                sum += input.values[((first + channel) * height + from_y) * width + from_x]
                    * weight.values[(output * channels + channel) * taps_y * taps_x + tap];
            }
        }
        sum
    })
}

pub fn upsample(images: &Array, factor: usize) -> Array {
    let [n, channels, height, width] = images.extents();
    let shape = [n, channels, height * factor, width * factor];
    Array::from_fn(shape, |[image, channel, y, x]| images.at([image, channel, y / factor, x / factor]))
}

pub fn group_norm(images: &Array, groups: usize, weight: &Array, bias: &Array, epsilon: f64) -> Array {
    let [_, channels, height, width] = images.extents();
    let mut result = images.clone();
    for group in result.values.chunks_mut(channels / groups * height * width) {
        let mean = group.iter().sum::<f64>() / group.len() as f64;
        let variance = group.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / group.len() as f64;
        group.iter_mut().for_each(|value| *value = (*value - mean) / (variance + epsilon).sqrt());
    }
    for (index, value) in result.values.iter_mut().enumerate() {
        let channel = index / (height * width) % channels;
        *value = *value * weight.values[channel] + bias.values[channel];
    }
    result
}

/// A batch of one is repeated.
pub fn matmul(a: &Array, b: &Array) -> Array {
    let ([a_batch, m, k], [b_batch, _, n]) = (a.extents(), b.extents());
    Array::from_fn([a_batch.max(b_batch), m, n], |[batch, row, column]| {
        let (a_row, b_matrix) = ((batch % a_batch * m + row) * k, batch % b_batch * k * n);
        (0..k).map(|i| a.values[a_row + i] * b.values[b_matrix + i * n + column]).sum()
    })
}

pub fn attention(queries: &Array, keys: &Array, values: &Array, scale: f64) -> Array {
    let [batch, tokens, depth] = keys.extents();
    let mut weights = matmul(queries, &Array::from_fn([batch, depth, tokens], |[b, d, t]| keys.at([b, t, d])));
    for row in weights.values.chunks_mut(tokens) {
        let largest = row.iter().fold(f64::MIN, |largest, score| largest.max(score * scale));
        row.iter_mut().for_each(|score| *score = (*score * scale - largest).exp());
        let total: f64 = row.iter().sum();
        row.iter_mut().for_each(|weight| *weight /= total);
    }
    matmul(&weights, values)
}
