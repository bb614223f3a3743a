//! What a family's file describes its network to. Each method adds a step, and returns its result.

use roctane::Activation;

use super::{
    Attention, Conv, Ending, Input, Network, Norm, Op, PixelNorm, Shuffle, Step, Stored, Time, Unshuffle, Value,
    Weight, rewrite,
};

pub(crate) struct Builder {
    input: Input,
    steps: Vec<Step>,
}

impl Builder {
    pub fn new(channels: usize, input: Input) -> Self {
        Self { input, steps: vec![Step { input: 0, norm: None, op: Op::Enter, ending: Ending::new(), channels }] }
    }

    /// The caller's values, in the network's range.
    pub fn input(&self) -> Value {
        1
    }

    pub fn channels(&self, value: Value) -> usize {
        self.steps[value - 1].channels
    }

    pub fn conv(&mut self, x: Value, conv: Conv) -> Value {
        self.fused(x, conv, Ending::new())
    }

    pub fn fused(&mut self, x: Value, conv: Conv, ending: Ending) -> Value {
        self.push(x, Op::Conv(conv), ending, conv.outputs)
    }

    /// As [`fused`](Self::fused), after a GroupNorm of `x`, which must be the latest value. It is for stills only.
    pub fn normed(&mut self, x: Value, norm: (Norm, Activation), conv: Conv, ending: Ending) -> Value {
        let result = self.fused(x, conv, ending);
        self.steps[result - 1].norm = Some(norm);
        result
    }

    /// The channels of `x` and then the convolution's. A value is appended to at most once. It is for stills only.
    pub fn append(&mut self, x: Value, conv: Conv, ending: Ending) -> Value {
        self.push(x, Op::Append(conv), ending, self.channels(x) + conv.outputs)
    }

    /// `x`, which must be the latest value, plus attention over its norm.
    pub fn attention(&mut self, x: Value, group_norm: Option<Norm>, attention: Attention) -> Value {
        let result = self.push(x, Op::Attention(Box::new(attention)), Ending::new().plus(x), self.channels(x));
        self.steps[result - 1].norm = group_norm.map(|norm| (norm, Activation::Identity));
        result
    }

    pub fn pixel_norm(&mut self, x: Value, norm: PixelNorm) -> Value {
        self.push(x, Op::PixelNorm(norm), Ending::new(), self.channels(x))
    }

    /// Twice a norm and a convolution, plus `x` or its shortcut.
    pub fn resnet(&mut self, x: Value, norms: [PixelNorm; 2], convs: [Conv; 2], shortcut: Option<Conv>) -> Value {
        let normed = self.pixel_norm(x, norms[0]);
        let hidden = self.conv(normed, convs[0]);
        let normed = self.pixel_norm(hidden, norms[1]);
        self.fused(normed, convs[1], Ending::new().plus_through(x, shortcut))
    }

    pub fn shuffle(&mut self, x: Value, shuffle: Shuffle) -> Value {
        self.push(x, Op::Shuffle(shuffle), Ending::new(), shuffle.copies * shuffle.channels)
    }

    /// `shuffle(x) + scale * other`.
    pub fn shuffle_onto(&mut self, x: Value, shuffle: Shuffle, other: Value, scale: f32) -> Value {
        self.push(x, Op::Shuffle(shuffle), Ending::new().plus_scaled(other, scale), shuffle.copies * shuffle.channels)
    }

    /// The convolution that unshuffles `x`. Beside the layers around it, its arithmetic is small.
    pub fn unshuffle(&self, x: Value, unshuffle: Unshuffle) -> Conv {
        let [outputs, inputs, taps, kernel, _] = unshuffle.shape(self.channels(x));
        let conv = Conv::new(Weight::Unshuffle(unshuffle, inputs), inputs, outputs, kernel);
        Conv { stride: kernel, padding: [0, 0], time: Time { taps, stride: taps, ..Time::NONE }, ..conv }
    }

    pub fn drop_frames(&mut self, x: Value, count: usize) -> Value {
        if count == 0 { x } else { self.push(x, Op::DropFrames(count), Ending::new(), self.channels(x)) }
    }

    /// The first frame of `first`, and then all those of `rest`.
    pub fn lead(&mut self, first: Value, rest: Value) -> Value {
        self.push(first, Op::Lead(rest), Ending::new(), self.channels(first))
    }

    pub fn finish(mut self, last: Value, params: Vec<Stored>) -> Network {
        let in_channels = self.channels(self.input());
        self.steps.truncate(last);
        Network::new(self.input, in_channels, rewrite::tune(self.steps), params)
    }

    fn push(&mut self, input: Value, op: Op, ending: Ending, channels: usize) -> Value {
        self.steps.push(Step { input, norm: None, op, ending, channels });
        self.steps.len()
    }
}
