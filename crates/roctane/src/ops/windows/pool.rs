//! Pooling.

use super::Slide;
use super::resample::{Merge, Resampling, Taps, tables};
use crate::ops::launch::{check_float, check_index_type};
use crate::{DType, Device, Error, Indices, Result, Tensor, Update};

/// The windows of a pooling along one axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Pool {
    windows: Windows,
    ceil: bool,
    counts_padding: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Windows {
    Sliding(usize, Slide),
    Adaptive(usize),
}

impl Pool {
    /// Windows of `size` taps.
    pub fn new(size: usize, slide: Slide) -> Self {
        Self { windows: Windows::Sliding(size, slide), ceil: false, counts_padding: false }
    }

    /// As many windows as `outputs`. Of `n` entries, window `i` has those from `floor(i * n / outputs)` up to
    /// `ceil((i + 1) * n / outputs)`.
    pub fn adaptive(outputs: usize) -> Self {
        Self { windows: Windows::Adaptive(outputs), ceil: false, counts_padding: false }
    }

    /// Whether a last window that passes the end of the padding is kept, provided that it starts before the input ends.
    pub fn ceil(self, ceil: bool) -> Self {
        Self { ceil, ..self }
    }

    /// Whether an average counts the padding as zeros. Otherwise it is left out, as it always is from a maximum.
    pub fn count_padding(self, counts_padding: bool) -> Self {
        Self { counts_padding, ..self }
    }
}

impl Resampling for Pool {
    fn taps(&self, op: &'static str, extent: usize) -> Result<Taps> {
        let (size, slide) = match self.windows {
            Windows::Sliding(size, slide) => (size, slide),
            Windows::Adaptive(outputs) => {
                return Taps::new(op, outputs, extent / outputs.max(1) + 2, |i| {
                    let window = i * extent / outputs..((i + 1) * extent).div_ceil(outputs);
                    let weight = 1.0 / window.len() as f64;
                    window.map(move |input| (input, weight))
                });
            }
        };
        let Slide { stride, dilation, padding: [before, after] } = slide;
        let mut outputs = slide.windows(op, extent, size, if self.ceil { stride.saturating_sub(1) } else { 0 })?;
        if self.ceil && (outputs - 1) * stride >= before + extent {
            outputs -= 1;
        }
        Taps::new(op, outputs, size, |i| {
            let padded =
                (0..size).map(move |tap| i * stride + tap * dilation).filter(move |&at| at < before + extent + after);
            let inside = padded.clone().filter_map(move |at| at.checked_sub(before).filter(|&input| input < extent));
            let weight = 1.0 / if self.counts_padding { padded.count() } else { inside.clone().count() } as f64;
            inside.map(move |input| (input, weight))
        })
    }
}

/// Pooling, along as many of the last axes as there are `pools`, from one to three. A result has its input's order in
/// memory.
impl Device {
    /// The greatest of each window, or NaN if it has one.
    pub fn max_pool(&self, tensor: &Tensor, pools: &[Pool]) -> Result<Tensor> {
        let (axes, shape) = tables("max_pool", &tensor.shape, pools)?;
        self.resample(tensor, &axes, &shape, Merge::Greatest(None))
    }

    /// As [`Device::max_pool`], and where each was first found: its row-major index among the pooled axes, as an
    /// integer of 32 or 64 bits. A window of nothing but padding gives the greatest value of that type.
    pub fn max_pool_with_indices(&self, tensor: &Tensor, pools: &[Pool], indices: DType) -> Result<(Tensor, Tensor)> {
        const OP: &str = "max_pool";
        let (axes, shape) = tables(OP, &tensor.shape, pools)?;
        check_index_type(OP, indices, tensor.shape[shape.len() - pools.len()..].iter().product::<usize>() + 1)?;
        let places = self.empty_in_order(&shape, indices, &tensor.axis_order())?;
        Ok((self.resample(tensor, &axes, &shape, Merge::Greatest(Some(&places)))?, places))
    }

    /// The gradient of the input of [`Device::max_pool_with_indices`], whose pooled axes had `extents`.
    pub fn max_pool_backward(&self, gradient: &Tensor, indices: &Tensor, extents: &[usize]) -> Result<Tensor> {
        let Some(first) = gradient.shape.len().checked_sub(extents.len()).filter(|_| gradient.shape == indices.shape)
        else {
            let problem = format!("{gradient:?} and {indices:?} are not what pooling {extents:?} gives");
            return Err(Error::invalid("max_pool_backward", problem));
        };
        let output = self.zeros(&[&gradient.shape[..first], extents].concat(), gradient.dtype)?;
        let flat = |t: &Tensor| self.reshaped(t, &[&t.shape[..first], &[t.shape[first..].iter().product()]].concat());
        self.scatter(Update::Add, &flat(&output)?, first, Indices::with_gaps(&flat(indices)?), &flat(gradient)?)?;
        Ok(output)
    }

    /// The mean of each window of floats.
    pub fn average_pool(&self, tensor: &Tensor, pools: &[Pool]) -> Result<Tensor> {
        const OP: &str = "average_pool";
        check_float(OP, tensor.dtype)?;
        let (axes, shape) = tables(OP, &tensor.shape, pools)?;
        // One thread would have a whole image to itself.
        if pools.iter().all(|pool| pool.windows == Windows::Adaptive(1)) {
            return self.mean(tensor, &(shape.len() - pools.len()..shape.len()).collect::<Vec<_>>());
        }
        self.resample(tensor, &axes, &shape, Merge::Sum)
    }

    /// The gradient of the input of [`Device::average_pool`], which had `shape`.
    pub fn average_pool_backward(&self, gradient: &Tensor, pools: &[Pool], shape: &[usize]) -> Result<Tensor> {
        const OP: &str = "average_pool_backward";
        check_float(OP, gradient.dtype)?;
        self.resample_backward(OP, gradient, pools, shape)
    }
}
