//! The layers that have weights, and what a step does to its result before it stores it.

use super::{Shuffle, Unshuffle, Value};
use crate::Padding;

/// A tensor of the network: an index into its `params`, and into the loaded `Weights`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Param(pub usize);

/// Where a tensor is stored. Its presence, shape and type have been checked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Stored {
    /// An index into the half's files.
    pub file: usize,
    pub name: String,
    /// `[outputs, inputs, kernel, kernel]`, the same with taps in time before the kernel, or `[channels]`. The file may
    /// differ by axes of one entry.
    pub shape: Vec<usize>,
    /// The file and name of a quantised weight's multiplier: one value, or one for each output.
    pub scale: Option<(usize, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Weight {
    Stored(Param),
    /// A 2-D weight over several frames that are joined along their channels, the newest first.
    Joined(Param),
    /// Constants that move and average the values of an input with so many channels.
    Unshuffle(Unshuffle, usize),
}

/// How a convolution slides over frames.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Time {
    pub taps: usize,
    pub stride: usize,
    /// Frames before the clip and after it.
    pub padding: [usize; 2],
    /// Whether those repeat the nearest frame. Otherwise they are zeros.
    pub repeats_edge: bool,
}

impl Time {
    /// Each frame alone.
    pub const NONE: Self = Self::causal(1);

    /// A frame and those before it, which are zeros at first.
    pub const fn causal(taps: usize) -> Self {
        Self { taps, stride: 1, padding: [taps - 1, 0], repeats_edge: false }
    }
}

/// A square convolution. Attention's linear layers are 1x1 convolutions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Conv {
    pub weight: Weight,
    pub bias: Option<Param>,
    /// Any past those of the weight are zeros.
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: usize,
    pub stride: usize,
    /// Pixels before (top, left) and after (bottom, right). AutoencoderKL's downsampling has `[0, 1]`.
    pub padding: [usize; 2],
    /// What those pixels are, if the model decides and not the caller.
    pub border: Option<Padding>,
    /// Whether a nearest 2x upsample comes first.
    pub upsample: bool,
    pub time: Time,
    /// Where the outputs and the taps in time start among the weight's.
    pub first_output: usize,
    pub first_tap: usize,
    /// The outputs come in the order in which this shuffle takes them: by time, row and column, and then by channel.
    pub sorted_for: Option<Shuffle>,
    /// The result is `gain * (convolution + bias) + offset`. Both are folded into the weights.
    pub gain: f32,
    pub offset: f32,
}

impl Conv {
    /// One with no bias, that keeps the image's size.
    pub fn new(weight: Weight, inputs: usize, outputs: usize, kernel: usize) -> Self {
        Self {
            weight,
            bias: None,
            inputs,
            outputs,
            kernel,
            stride: 1,
            padding: [kernel / 2; 2],
            border: None,
            upsample: false,
            time: Time::NONE,
            first_output: 0,
            first_tap: 0,
            sorted_for: None,
            gain: 1.0,
            offset: 0.0,
        }
    }
}

/// A GroupNorm with a weight and a bias for each channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norm {
    pub weight: Param,
    pub bias: Param,
    pub channels: usize,
    pub groups: usize,
    pub eps: f32,
}

/// `activation(x / sqrt(mean(x^2) + eps) * weight)`, over the channels of each pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PixelNorm {
    pub weight: Option<Param>,
    pub eps: f32,
    /// SiLU or the identity.
    pub activation: roctane::Activation,
}

/// What becomes of values below zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rectifier {
    Relu,
    Leaky(f32),
    /// A slope for each channel.
    Learnt(Param),
}

/// An earlier value that is added to a step's result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Residual {
    pub from: Value,
    /// A 1x1 convolution.
    pub through: Option<Conv>,
    pub scale: f32,
}

/// `norm(rectifier(scale * result + residuals))`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub(crate) struct Ending {
    pub scale: f32,
    pub residuals: Vec<Residual>,
    pub rectifier: Option<Rectifier>,
    pub norm: Option<PixelNorm>,
}

impl Ending {
    /// One that changes nothing.
    pub fn new() -> Self {
        Self { scale: 1.0, residuals: Vec::new(), rectifier: None, norm: None }
    }

    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub fn plus(self, from: Value) -> Self {
        self.plus_through(from, None)
    }

    pub fn plus_scaled(mut self, from: Value, scale: f32) -> Self {
        self.residuals.push(Residual { from, through: None, scale });
        self
    }

    pub fn plus_through(mut self, from: Value, through: impl Into<Option<Conv>>) -> Self {
        self.residuals.push(Residual { from, through: through.into(), scale: 1.0 });
        self
    }

    pub fn rectify(self, rectifier: Rectifier) -> Self {
        Self { rectifier: Some(rectifier), ..self }
    }

    /// Whether it treats all channels alike, so that they may be reordered or added to.
    pub(super) fn ignores_channels(&self) -> bool {
        self.residuals.is_empty() && self.norm.is_none() && !matches!(self.rectifier, Some(Rectifier::Learnt(_)))
    }
}
