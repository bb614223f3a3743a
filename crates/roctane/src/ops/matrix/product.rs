//! A built-in convolution as a plain value, and what its operands allow. `grid` launches it.

use super::pack::chunk;
use super::pixel_norm::PixelNorm;
use super::steps::{Border, Clip, Closing};
use crate::Tensor;
use crate::ops::general::functions::Activation;
use crate::ops::launch::PIECE_BYTES;
use crate::ops::norm::Norm;
use crate::ops::programs::{ConvKind, Target, Writes};

/// The channels that a lane stores at once.
pub(super) const RUN: usize = 8;

/// How a filter slides over an image.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    pub kernel: [usize; 2],
    pub time_taps: usize,
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    /// The filter is 3x3, and follows a nearest 2x upsample.
    pub upsample: bool,
}

impl Window {
    pub const POINTWISE: Self =
        Self { kernel: [1, 1], time_taps: 1, stride: [1, 1], dilation: [1, 1], groups: 1, upsample: false };

    /// Whether this is the dense 3x3 window of `conv.hip`.
    pub fn is_dense_3x3(&self) -> bool {
        (self.kernel, self.stride, self.dilation, self.groups) == ([3, 3], [1, 1], [1, 1], 1)
    }
}

/// One checked product over NCHW tensors. The outputs and the residual have consecutive channels.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub op: &'static str,
    pub target: Target<'a>,
    pub window: Window,
    /// Before and after, down and then across.
    pub padding: [[usize; 2]; 2],
    pub border: Border,
    pub input: &'a Tensor,
    pub clip: Clip<'a>,
    pub packed: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub norm: Option<(&'a Norm, Activation)>,
    pub residual: Option<&'a Tensor>,
    pub closing: Closing<'a>,
    pub output: &'a Tensor,
    /// The result's norm and its place, which may be the output.
    pub normed: Option<(PixelNorm<'a>, &'a Tensor)>,
    pub wants_moments: bool,
    /// The bytes that it may take to divide its depth.
    pub scratch: usize,
}

impl<'a> Product<'a> {
    /// A 1x1 convolution with nothing around it.
    pub fn pointwise(op: &'static str, target: Target<'a>, [input, packed, output]: [&'a Tensor; 3]) -> Self {
        Self {
            op,
            target,
            window: Window::POINTWISE,
            padding: [[0; 2]; 2],
            border: Border::Zeros,
            input,
            clip: Clip::STILL,
            packed,
            bias: None,
            norm: None,
            residual: None,
            closing: Closing::default(),
            output,
            normed: None,
            wants_moments: false,
            scratch: 0,
        }
    }

    pub(super) fn channels(&self) -> usize {
        self.input.shape[1] / self.window.groups
    }

    pub(super) fn out_channels(&self) -> usize {
        self.output.shape[1] / self.window.groups
    }

    /// The output's height and width in one phase.
    pub(super) fn out_size(&self) -> [usize; 2] {
        [2, 3].map(|axis| self.output.shape[axis] >> usize::from(self.window.upsample))
    }

    pub(super) fn phases(&self) -> usize {
        if self.window.upsample { 4 } else { 1 }
    }

    /// The filter's height and width in one phase.
    pub(super) fn kernel(&self) -> [usize; 2] {
        if self.window.upsample { [2, 2] } else { self.window.kernel }
    }

    /// The chunks of a frame's channels, and the taps of each.
    pub(super) fn depth(&self) -> (usize, usize) {
        let [height, width] = self.kernel();
        (self.channels().div_ceil(chunk(self.target.dtype)), height * width * self.window.time_taps)
    }

    /// In place of padding, such kernels may read the input's first piece, so it must have one.
    pub(super) fn reads_pieces(&self) -> bool {
        let (input, size) = (self.input, self.input.dtype.size());
        let whole = input.has_aligned_runs(1, PIECE_BYTES / size) && self.channels().is_multiple_of(PIECE_BYTES / size);
        !input.is_empty() && whole && self.clip.is_aligned(size)
    }

    pub(super) fn writes_runs(&self) -> bool {
        let in_runs = |tensor: &Tensor| tensor.has_aligned_runs(1, RUN);
        in_runs(self.output) && self.residual.is_none_or(in_runs) && self.out_channels().is_multiple_of(RUN)
    }

    /// The variant of `conv.hip` that can run this, if any.
    pub(super) fn conv_variant(&self) -> Option<(ConvKind, Writes)> {
        let (zeros, still) = (self.border == Border::Zeros, self.clip.is_still(self.window.time_taps));
        let kind = match (self.norm.map(|(_, activation)| activation), self.window.upsample) {
            // The layer that widens a latent is too little work to be worth a program of its own at a cold start.
            (None, false) if self.channels() <= 16 && self.out_channels() >= 256 && zeros && still => return None,
            (None, false) => ConvKind::Plain,
            (None, true) => ConvKind::AfterUpsample,
            (Some(Activation::Silu), false) if zeros && still && self.closing.is_lean() => ConvKind::AfterNormAndSilu,
            _ => return None,
        };
        // Offsets within a patch, which is under 32 pixels a side, are 32-bit.
        let near = self.input.strides[2..].iter().all(|&stride| stride < 1 << 25);
        let thin = zeros || self.padding.as_flattened().iter().all(|&side| side <= 1);
        let writes = if self.writes_runs() { Some(Writes::Runs) } else { kind.ragged(self.out_channels()) };
        writes
            .filter(|_| self.window.is_dense_3x3() && self.reads_pieces() && near && thin)
            .map(|writes| (kind, writes))
    }
}
