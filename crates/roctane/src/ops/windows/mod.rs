//! Ops that slide a window along the last axes of a tensor: convolution of any rank, pooling and interpolation.

mod convolution;
mod deform;
mod gradients;
mod interpolate;
mod pool;
mod resample;
mod sample;

pub use deform::{DeformGradients, Deformation};
pub use interpolate::{Interpolation, Resize};
pub use pool::Pool;

use super::launch::int;
use crate::{Error, Result};

/// How a window moves along one axis. The default has a stride of 1, no gaps between taps and no padding.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Slide {
    stride: usize,
    dilation: usize,
    padding: [usize; 2],
}

impl Default for Slide {
    fn default() -> Self {
        Self { stride: 1, dilation: 1, padding: [0; 2] }
    }
}

impl Slide {
    /// The step between outputs.
    pub fn stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The step between taps.
    pub fn dilation(self, dilation: usize) -> Self {
        Self { dilation, ..self }
    }

    /// The entries that are added before the first and after the last.
    pub fn padding(self, before: usize, after: usize) -> Self {
        Self { padding: [before, after], ..self }
    }

    /// The entries from a window's first tap to its last. Once this passes, no sum or product of its numbers overflows.
    fn span(self, op: &'static str, taps: usize) -> Result<usize> {
        let Self { stride, dilation, padding } = self;
        if [taps, stride, dilation].contains(&0) {
            let problem =
                format!("a window has {taps} taps, stride {stride} and dilation {dilation}, and none may be 0");
            return Err(Error::invalid(op, problem));
        }
        int(op, stride.max(padding[0]).max(padding[1]).max(dilation.saturating_mul(taps)))?;
        Ok(dilation * (taps - 1) + 1)
    }

    /// How many windows fit in `extent` entries and their padding, if the last may pass the end by `overhang`.
    fn windows(self, op: &'static str, extent: usize, taps: usize, overhang: usize) -> Result<usize> {
        let span = self.span(op, taps)?;
        let padded = int(op, extent)? as usize + self.padding[0] + self.padding[1];
        let small = || Error::invalid(op, format!("a window spans {span} entries, but the padded input only {padded}"));
        Ok((padded + overhang).checked_sub(span).ok_or_else(small)? / self.stride + 1)
    }
}
