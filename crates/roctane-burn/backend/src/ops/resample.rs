//! Pooling and interpolation.

use burn_backend::Shape;
use burn_backend::ops::{InterpolateMode, InterpolateOptions};
use roctane::{Interpolation, Pool, Resize, Slide};

use crate::Primitive;

/// The windows of a pooling of the last two axes, as Burn gives them.
pub(super) struct Windows {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub ceil: bool,
}

impl Windows {
    pub fn pools(&self, counts_padding: bool) -> [Pool; 2] {
        [0, 1].map(|i| {
            let slide = Slide::default().stride(self.stride[i]).dilation(self.dilation[i]);
            let pool = Pool::new(self.size[i], slide.padding(self.padding[i], self.padding[i]));
            pool.ceil(self.ceil).count_padding(counts_padding)
        })
    }

    /// An axis that no window fits is empty, and the op will refuse it.
    pub fn output(&self, input: &Shape) -> Shape {
        let outputs = |i: usize| {
            let (extent, stride) = (input[2 + i] + self.padding[i], self.stride[i].max(1));
            let room = extent + self.padding[i] + if self.ceil { stride - 1 } else { 0 };
            let count = room.saturating_sub(self.dilation[i] * self.size[i].saturating_sub(1)).div_ceil(stride);
            count - usize::from(self.ceil && count > 0 && (count - 1) * stride >= extent)
        };
        resized(input, &[outputs(0), outputs(1)])
    }
}

pub(super) fn resized(input: &Shape, extents: &[usize]) -> Shape {
    [&input[..2], extents].concat().into()
}

pub(super) fn adaptive(extents: &[usize]) -> Vec<Pool> {
    extents.iter().map(|&extent| Pool::adaptive(extent)).collect()
}

pub(super) fn resizes(extents: [usize; 2], options: &InterpolateOptions) -> [Resize; 2] {
    let method = match options.mode {
        InterpolateMode::Nearest => Interpolation::Nearest,
        InterpolateMode::NearestExact => Interpolation::NearestExact,
        InterpolateMode::Bilinear => Interpolation::Linear,
        InterpolateMode::Bicubic => Interpolation::Cubic,
        InterpolateMode::Lanczos3 => Interpolation::Lanczos3,
    };
    extents.map(|extent| Resize::new(extent, method).align_corners(options.align_corners))
}

impl Primitive {
    pub(super) fn average(self, shape: Shape, pools: &[Pool]) -> Self {
        self.reshaping(shape, |device, tensor| Ok(device.average_pool(&tensor, pools)?))
    }

    /// The gradient of the input of an average, from this one of its output.
    pub(super) fn spread(self, shape: &Shape, pools: &[Pool]) -> Self {
        self.reshaping(shape, |device, gradient| Ok(device.average_pool_backward(&gradient, pools, shape)?))
    }

    pub(super) fn interpolate(self, extents: [usize; 2], options: &InterpolateOptions) -> Self {
        let shape = resized(&self.shape, &extents);
        let is_nearest = matches!(options.mode, InterpolateMode::Nearest | InterpolateMode::NearestExact);
        if is_nearest && extents == [2, 3].map(|axis| 2 * self.shape[axis]) {
            return self.record(shape, |graph, x| Ok(graph.doubled(x)?));
        }
        self.reshaping(shape, |device, tensor| Ok(device.interpolate(&tensor, &resizes(extents, options))?))
    }
}
