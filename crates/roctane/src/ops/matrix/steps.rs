//! What lies around a convolution's product, whichever algorithm runs it. It mirrors `steps.h`.

use bytemuck::{Pod, Zeroable};

use crate::ops::launch::{Divisor, PIECE_BYTES, int};
use crate::{Result, Tensor};

/// What a convolution's padding holds, in the order of the codes in `steps.h`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Border {
    /// Zeros.
    #[default]
    Zeros,
    /// The image, mirrored about its outermost pixels. A side of one pixel is repeated.
    Reflect,
    /// The nearest pixel.
    Replicate,
}

/// The steps between images, rows and pixels of NCHW images.
pub(crate) fn pixel_strides(images: &Tensor) -> [i64; 3] {
    [0, 2, 3].map(|axis| images.strides[axis] as i64)
}

/// The most frames that one launch finds by their addresses.
pub(crate) const LISTED_FRAMES: usize = 24;

/// A filter's way through time. Each image of the input is the first frame of a clip, which gives `outputs` images of the
/// result. Tap `t` of output `o` reads frame `o * stride + t * dilation - before`, or zeros where there is none.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Clip<'a> {
    pub outputs: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: usize,
    pub places: Places<'a>,
}

/// Where a clip's frames are.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Places<'a> {
    /// This many, `step` elements apart.
    Strided { frames: usize, step: usize },
    /// At these addresses, of which there are at most [`LISTED_FRAMES`].
    Listed(&'a [u64]),
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ClipArgs {
    outputs: Divisor,
    dilation: Divisor,
    kind: i32,
    frames: i32,
    taps: i32,
    stride: i32,
    before: i32,
    unused: i32,
    frame_stride: i64,
    list: [u64; LISTED_FRAMES],
}

impl Clip<'_> {
    /// Each image alone.
    pub const STILL: Self =
        Self { outputs: 1, stride: 1, dilation: 1, before: 0, places: Places::Strided { frames: 1, step: 0 } };

    /// Whether a filter of `taps` in time reads each image alone.
    pub fn is_still(&self, taps: usize) -> bool {
        (taps, self.outputs, self.before) == (1, 1, 0) && matches!(self.places, Places::Strided { frames: 1.., .. })
    }

    /// Whether every frame starts on a piece if the first does. An element takes `size` bytes.
    pub fn is_aligned(&self, size: usize) -> bool {
        match self.places {
            Places::Strided { frames, step } => frames <= 1 || (step * size).is_multiple_of(PIECE_BYTES),
            Places::Listed(addresses) => addresses.iter().all(|address| address.is_multiple_of(PIECE_BYTES as u64)),
        }
    }

    pub fn args(&self, op: &'static str, taps: usize) -> Result<ClipArgs> {
        let mut list = [0; LISTED_FRAMES];
        let (kind, frames, step) = match self.places {
            Places::Strided { frames, step } => (i32::from(!self.is_still(taps)), frames, step),
            Places::Listed(addresses) => {
                list[..addresses.len()].copy_from_slice(addresses);
                (2, addresses.len(), 0)
            }
        };
        // Kernels add all of these up, in 32 bits.
        let span = [self.outputs.saturating_mul(self.stride), taps.saturating_mul(self.dilation), self.before, frames];
        int(op, span.into_iter().fold(0, usize::saturating_add))?;
        let [frames, taps, stride, before] = [frames, taps, self.stride, self.before].map(|value| value as i32);
        let [outputs, dilation] = [self.outputs, self.dilation].map(Divisor::new);
        Ok(ClipArgs {
            kind,
            outputs,
            frames,
            taps,
            stride,
            dilation,
            before,
            unused: 0,
            frame_stride: step as i64,
            list,
        })
    }
}

/// What becomes of a negative result.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Rectifier<'a> {
    Relu,
    Leaky(f32),
    /// Dense f32 slopes, one for each output channel.
    PerChannel(&'a Tensor),
}

/// `rectifier(scale * (sum + bias) + residual)`, without its tensors of bias and residual.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Closing<'a> {
    pub scale: f32,
    pub rectifier: Option<Rectifier<'a>>,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ClosingArgs {
    slopes: u64,
    scale: f32,
    slope: f32,
    activation: i32,
    unused: i32,
}

impl Default for Closing<'_> {
    fn default() -> Self {
        Self { scale: 1.0, rectifier: None }
    }
}

impl<'a> Closing<'a> {
    pub fn slopes(&self) -> Option<&'a Tensor> {
        if let Some(Rectifier::PerChannel(slopes)) = self.rectifier { Some(slopes) } else { None }
    }

    /// Whether it is at most a ReLU.
    pub fn is_lean(&self) -> bool {
        self.scale == 1.0 && matches!(self.rectifier, None | Some(Rectifier::Relu))
    }

    pub fn changes_nothing(&self) -> bool {
        self.scale == 1.0 && self.rectifier.is_none()
    }

    pub fn args(&self) -> ClosingArgs {
        const LEAKY_RELU: i32 = 4;
        let (activation, slope) = match self.rectifier {
            None => (0, 0.0),
            Some(Rectifier::Relu) => (crate::Activation::Relu.code(), 0.0),
            Some(Rectifier::Leaky(slope)) => (LEAKY_RELU, slope),
            Some(Rectifier::PerChannel(_)) => (LEAKY_RELU, 0.0),
        };
        ClosingArgs {
            slopes: self.slopes().map_or(0, Tensor::address),
            scale: self.scale,
            slope,
            activation,
            unused: 0,
        }
    }
}
