//! A convolution as a plain value, which is all that a choice may know of it.

use std::fmt;

use crate::ops::matrix::product::Window;
use crate::{Activation, DType};

/// What decides a convolution's speed. Its text is the key under which tuning is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub dtype: DType,
    /// NCHW. With taps in time, the images are those of the result.
    pub input: [usize; 4],
    pub out_channels: usize,
    pub window: Window,
    /// Before and after, down and then across.
    pub padding: [[usize; 2]; 2],
    /// The output's height and width. After a folded upsample, each position is 2x2 pixels.
    pub positions: [usize; 2],
    pub norm: Option<Activation>,
    pub residual: bool,
    pub moments: bool,
}

/// A shape, and whether a library could use its tensors as they lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Problem {
    pub shape: Shape,
    /// Channels last, with no gaps, and aligned.
    pub dense_input: bool,
    /// The same, and apart from the residual.
    pub dense_output: bool,
}

impl Shape {
    /// Images, rows and columns of positions.
    pub fn extent(&self) -> [usize; 3] {
        [self.input[0], self.positions[0], self.positions[1]]
    }

    /// `[outputs, inputs of a group, height, width]` of the plain filter that a library is given. A folded upsample's
    /// is 2x2, with the outputs of its four phases side by side. Taps in time become inputs.
    pub fn plain_filter(&self) -> [usize; 4] {
        let (phases, [height, width]) = if self.window.upsample { (4, [2, 2]) } else { (1, self.window.kernel) };
        [phases * self.out_channels, self.input[1] / self.window.groups * self.window.time_taps, height, width]
    }

    /// The products in one output of the plain filter.
    pub fn depth(&self) -> usize {
        self.plain_filter()[1..].iter().product()
    }

    /// NCHW of the plain filter's result for a piece. The later phases of an upsample lie one position further on.
    pub fn sums(&self, [images, rows, columns]: [usize; 3]) -> [usize; 4] {
        let more = usize::from(self.window.upsample);
        [images, self.plain_filter()[0], rows + more, columns + more]
    }

    /// NCHW of the padded input that a piece reads.
    pub fn padded_input(&self, piece: [usize; 3]) -> [usize; 4] {
        let (sums, filter, Window { stride, dilation, .. }) = (self.sums(piece), self.plain_filter(), self.window);
        let side = |axis: usize| (sums[2 + axis] - 1) * stride[axis] + (filter[2 + axis] - 1) * dilation[axis] + 1;
        [piece[0], self.input[1] * self.window.time_taps, side(0), side(1)]
    }

    /// NCHW of im2col's matrix for a piece.
    pub fn columns(&self, piece: [usize; 3]) -> [usize; 4] {
        let [images, _, height, width] = self.sums(piece);
        [images, self.window.groups * self.depth(), height, width]
    }

    pub fn flop(&self, piece: [usize; 3]) -> f64 {
        self.sums(piece).iter().fold(2.0 * self.depth() as f64, |flop, &extent| flop * extent as f64)
    }

    pub fn bytes(&self, shape: [usize; 4]) -> usize {
        shape.iter().fold(self.dtype.size(), |bytes, &extent| bytes.saturating_mul(extent))
    }

    /// A 3x3 layer over one square image, padded by 1.
    #[cfg(test)]
    pub fn example(dtype: DType, [in_channels, out_channels]: [usize; 2], side: usize) -> Self {
        Self {
            dtype,
            input: [1, in_channels, side, side],
            out_channels,
            window: Window { kernel: [3, 3], ..Window::POINTWISE },
            padding: [[1; 2]; 2],
            positions: [side; 2],
            norm: None,
            residual: false,
            moments: false,
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([images, channels, height, width], [[top, bottom], [left, right]]) = (self.input, self.padding);
        let Window { kernel: [taps_y, taps_x], time_taps, stride, dilation, groups, upsample } = self.window;
        let time = if time_taps > 1 { format!("{time_taps}x") } else { String::new() };
        write!(
            f,
            "{} {time}{taps_y}x{taps_x} {channels}-{} on {images}x{height}x{width}",
            self.dtype, self.out_channels
        )?;
        match self.padding.as_flattened().iter().all(|&side| side == top) {
            true => write!(f, ", padding {top}")?,
            false => write!(f, ", padding {top} {bottom} {left} {right}")?,
        }
        for (name, [y, x]) in
            [("stride", stride), ("dilation", dilation)].into_iter().filter(|(_, pair)| *pair != [1, 1])
        {
            write!(f, ", {name} {y}x{x}")?;
        }
        if groups > 1 {
            write!(f, ", {groups} groups")?;
        }
        if let Some(activation) = self.norm {
            write!(f, ", norm+{}", format!("{activation:?}").to_lowercase())?;
        }
        let steps = [("upsample", upsample), ("residual", self.residual), ("moments", self.moments)];
        steps.iter().filter(|(_, present)| *present).try_for_each(|(name, _)| write!(f, ", {name}"))
    }
}
