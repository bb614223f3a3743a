//! How long a step is expected to take. It only ranks schedules.

use roctane::{Chip, MatrixPath};

use super::{Area, Geometry, Reach, Span};
use crate::Padding;
use crate::graph::{Conv, Op, Value};

pub(super) const LAUNCH_SECONDS: f64 = 4e-6;
/// A tile that crosses the link is gathered by the host and waited for, so it gets a part of the link's 20 GB/s.
const HOST_BYTES_PER_SECOND: f64 = 5e9;
const HOST_WAIT_SECONDS: f64 = 30e-6;
/// The pixels and the channels of a workgroup, near enough on every chip. A part of one costs as much as the whole.
const BLOCK: [usize; 2] = [8, 16];
const BLOCK_CHANNELS: f64 = 128.0;
const CHANNEL_STEP: usize = 32;
/// The arithmetic that a chip does in the time that it moves a byte.
const FLOP_PER_BYTE: f64 = 100.0;
/// The launches that wrap a tile around the border: nine for a whole image, four at a corner and none inside.
const PADDING_COPIES: f64 = 4.0;
/// The workgroups for each compute unit that make a launch long enough for its tail not to matter.
const FULL_LAUNCH: f64 = 8.0;

/// How fast a chip is, roughly.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Speed {
    units: f64,
    pub flop_per_second: f64,
}

impl Speed {
    pub fn of(chip: &Chip, path: MatrixPath) -> Self {
        let units = f64::from(chip.compute_units().max(1));
        let per_unit = match path {
            MatrixPath::Fma => 0.25e12,
            MatrixPath::Wmma => 1.2e12,
            _ => 3e12,
        };
        Self { units, flop_per_second: units * per_unit }
    }
}

/// One network on one size of input.
#[derive(Clone, Debug)]
pub(crate) struct Problem<'a> {
    pub geometry: Geometry<'a>,
    /// How many go through together.
    pub images: usize,
    pub element_bytes: usize,
    /// Whether the input and the result are in host memory.
    pub on_host: bool,
    pub speed: Speed,
    /// What a tile's buffers count for, in times their size, since they seldom fill the gaps between checkpoints.
    pub slack: f64,
}

impl Problem<'_> {
    /// A tile of a value that stands for all of them, and their number.
    pub(super) fn typical(&self, value: Value, tile: [usize; 2]) -> (Area, usize) {
        let size = self.geometry.sizes[value];
        let counts = [0, 1].map(|axis| size[axis].div_ceil(tile[axis]));
        // An inner tile, if there is one, has halos on both sides.
        ([0, 1].map(|axis| Span::part(size[axis], tile[axis], usize::from(counts[axis] > 2))), counts[0] * counts[1])
    }

    /// Of one image.
    pub(super) fn bytes(&self, area: Area, channels: usize) -> f64 {
        pixels(area) * (channels * self.element_bytes) as f64
    }

    pub(super) fn whole_bytes(&self, value: Value) -> f64 {
        self.bytes(self.geometry.sizes[value].map(|end| Span { start: 0, end }), self.geometry.network.channels(value))
    }

    /// The values that a launch must make to keep the whole chip busy.
    pub(super) fn full_launch(&self) -> f64 {
        FULL_LAUNCH * self.speed.units * (BLOCK[0] * BLOCK[1]) as f64 * BLOCK_CHANNELS
    }

    /// Step `index` on so many images at once.
    pub(super) fn step_seconds(&self, index: usize, reach: [Reach; 2], images: usize) -> f64 {
        let (step, area) = (&self.geometry.network.steps[index], reach.map(|reach| reach.writes));
        let conv = |conv: &Conv| self.conv_seconds(conv, area, images);
        let copy = LAUNCH_SECONDS + self.copy_seconds(self.bytes(area, step.channels) * images as f64);
        let own = match &step.op {
            Op::Enter => self.link_seconds(self.wide_bytes(area, self.geometry.network.in_channels) * images as f64),
            Op::Conv(layer) | Op::Append(layer) => conv(layer),
            Op::Attention(attention) => {
                let [height, width] = self.geometry.sizes[step.input];
                let flop = 4.0 * height as f64 * width as f64 * step.channels as f64;
                let projections = conv(&attention.query) + conv(&attention.out);
                self.seconds(area, images, flop, BLOCK_CHANNELS * 4.0) + LAUNCH_SECONDS + projections
            }
            Op::PixelNorm(_) | Op::Shuffle(_) | Op::DropFrames(_) | Op::Lead(_) => copy,
        };
        let wrapped = self.wrapped_bytes(index, reach) * images as f64;
        let wrapping = if wrapped > 0.0 { PADDING_COPIES * LAUNCH_SECONDS + self.copy_seconds(wrapped) } else { 0.0 };
        own + wrapping + step.ending.residuals.iter().flat_map(|residual| &residual.through).map(conv).sum::<f64>()
    }

    /// Of the copy of a step's input that wraps around the border. Only tiles there make one, but they set the peak.
    pub(super) fn wrapped_bytes(&self, index: usize, reach: [Reach; 2]) -> f64 {
        let (network, step) = (self.geometry.network, &self.geometry.network.steps[index]);
        let wraps = step.padding() == Padding::Circular && step.conv().is_some_and(|conv| conv.kernel > 1);
        if wraps { self.bytes(reach.map(|reach| reach.reads), network.channels(step.input)) } else { 0.0 }
    }

    /// Of one image in f32, as it comes from the caller or goes back.
    pub(super) fn wide_bytes(&self, area: Area, channels: usize) -> f64 {
        4.0 * pixels(area) * channels as f64
    }

    /// The time that a tile takes to come from the caller or go back.
    pub(super) fn link_seconds(&self, bytes: f64) -> f64 {
        if self.on_host { host_seconds(bytes) } else { LAUNCH_SECONDS }
    }

    pub(super) fn conv_seconds(&self, conv: &Conv, area: Area, images: usize) -> f64 {
        let [inputs, outputs] = [conv.inputs, conv.outputs].map(|count| count.next_multiple_of(CHANNEL_STEP));
        let taps = conv.time.taps * if conv.upsample { 4 } else { conv.kernel * conv.kernel };
        let traffic = ((conv.inputs + conv.outputs) * self.element_bytes) as f64 * FLOP_PER_BYTE;
        self.seconds(area, images, traffic.max((2 * taps * inputs * outputs) as f64), outputs as f64)
    }

    fn copy_seconds(&self, bytes: f64) -> f64 {
        2.0 * bytes * FLOP_PER_BYTE / self.speed.flop_per_second
    }

    /// One launch. As it ends, about a workgroup's time passes on each compute unit with the chip half idle.
    fn seconds(&self, area: Area, images: usize, flop_per_pixel: f64, outputs: f64) -> f64 {
        let [height, width] = [0, 1].map(|axis| area[axis].len().next_multiple_of(BLOCK[axis]) as f64);
        let tail = self.speed.units * (BLOCK[0] * BLOCK[1]) as f64 * (BLOCK_CHANNELS / outputs).min(1.0);
        LAUNCH_SECONDS + (height * width * images as f64 + tail) * flop_per_pixel / self.speed.flop_per_second
    }
}

/// One transfer to the host or from it.
pub(super) fn host_seconds(bytes: f64) -> f64 {
    HOST_WAIT_SECONDS + bytes / HOST_BYTES_PER_SECOND
}

fn pixels(area: Area) -> f64 {
    area[0].len() as f64 * area[1].len() as f64
}
