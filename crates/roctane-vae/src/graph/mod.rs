//! A network as a list of steps, each of which is one fused op. A plain value: it holds no tensors and touches no device.
//!
//! A family's file describes its layers to a [`Builder`]. Tiling and the jobs read the result, and know no family.
//! Value `i + 1` is the result of step `i`. So value 0 is what the caller gave, and the last value is what it gets.

mod builder;
mod layers;
mod lives;
mod rewrite;
mod shuffle;
mod time;
pub(crate) mod transformer;

use roctane::Activation;

pub(crate) use self::builder::Builder;
pub(crate) use self::layers::{Conv, Ending, Norm, Param, PixelNorm, Rectifier, Stored, Time, Weight};
use self::lives::Life;
pub(crate) use self::shuffle::{Order, Shuffle, Unshuffle};
pub(crate) use self::transformer::Transformer;
use crate::Padding;

pub(crate) type Value = usize;

/// What is done to the input before the first layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Input {
    Unchanged,
    /// `3 * tanh(x / 3)`.
    SoftClamp,
    /// `(x + 1) / 2`.
    ToUnitRange,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    /// Brings the caller's values to the network's range, type and layout. Any channels past the caller's are zero.
    Enter,
    Conv(Conv),
    /// The input's channels and then the convolution's. The input is made with room for them, so nothing is copied.
    Append(Conv),
    /// Once the keys and values of the whole frame are known, each pixel depends on itself alone.
    Attention(Box<Attention>),
    PixelNorm(PixelNorm),
    Shuffle(Shuffle),
    /// All but so many frames at the start.
    DropFrames(usize),
    /// The input's first frame, and then all the frames of another value.
    Lead(Value),
}

/// `out(softmax(q k^T / sqrt(channels)) v)` over all the pixels of a frame, with one head.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    /// Applied to the input, unless the step has a GroupNorm.
    pub norm: Option<PixelNorm>,
    pub query: Conv,
    pub key: Conv,
    pub value: Conv,
    pub out: Conv,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Step {
    pub input: Value,
    /// Applied to the input, which is then the latest value. It needs that value's moments over the whole image.
    pub norm: Option<(Norm, Activation)>,
    pub op: Op,
    /// A shuffle has only residuals, and the ops after it in [`Op`] have nothing.
    pub ending: Ending,
    /// Of the step's result.
    pub channels: usize,
}

impl Step {
    pub fn is_attention(&self) -> bool {
        matches!(self.op, Op::Attention(_))
    }

    /// Its convolution, if it is one.
    pub fn conv(&self) -> Option<&Conv> {
        if let Op::Conv(conv) | Op::Append(conv) = &self.op { Some(conv) } else { None }
    }

    /// What it reads past the border.
    pub fn padding(&self) -> Padding {
        self.conv().and_then(|conv| conv.border).unwrap_or_default()
    }

    /// The values that it reads at the pixels that it writes.
    pub fn aligned_sources(&self) -> impl Iterator<Item = Value> {
        let rest = if let Op::Lead(rest) = self.op { Some(rest) } else { None };
        self.ending.residuals.iter().map(|residual| residual.from).chain(rest)
    }

    pub fn sources(&self) -> impl Iterator<Item = Value> {
        std::iter::once(self.input).chain(self.aligned_sources())
    }

    /// The pixels that it makes along a side from each of its input's, as a numerator and a denominator.
    pub fn zoom(&self) -> [usize; 2] {
        match (&self.op, self.conv()) {
            (Op::Shuffle(shuffle), _) => [shuffle.factors[1], 1],
            (_, Some(conv)) => [1 + usize::from(conv.upsample), conv.stride],
            _ => [1, 1],
        }
    }
}

/// A decoder, an encoder or an upscaler.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Network {
    pub input: Input,
    pub steps: Vec<Step>,
    pub params: Vec<Stored>,
    pub in_channels: usize,
    pub out_channels: usize,
    /// The pixels of its larger end along one side of a pixel of the other.
    pub factor: usize,
    /// The same for frames, after the first.
    pub time_factor: usize,
    /// It takes the place of the steps.
    pub transformer: Option<Box<Transformer>>,
    /// By value.
    lives: Vec<Life>,
}

impl Network {
    fn new(input: Input, in_channels: usize, steps: Vec<Step>, params: Vec<Stored>) -> Self {
        let factor = |ratio: fn(&Step) -> [usize; 2]| {
            let mut scales = vec![1.0_f64];
            for step in &steps {
                let source = if let Op::Lead(rest) = step.op { rest } else { step.input };
                scales.push(scales[source] * ratio(step)[0] as f64 / ratio(step)[1] as f64);
            }
            scales[steps.len()].max(scales[steps.len()].recip()).round() as usize
        };
        let (factor, time_factor) = (factor(Step::zoom), factor(Step::rate));
        let (out_channels, lives) = (steps[steps.len() - 1].channels, lives::of(&steps));
        Self { input, steps, params, in_channels, out_channels, factor, time_factor, transformer: None, lives }
    }

    pub fn is_tiny(&self) -> bool {
        self.input != Input::Unchanged
    }

    pub fn channels(&self, value: Value) -> usize {
        self.steps[value.saturating_sub(1)].channels
    }
}
