//! Views: other shapes and strides over the same memory. None launches anything.

use crate::dims::Dims;
use crate::tensor::{byte_len, contiguous_strides, view_byte_len};
use crate::{DType, Device, Error, Result, Tensor};

use super::launch::PIECE_BYTES;

impl Tensor {
    /// The `len` entries of `axis` from `start` on.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Result<Self> {
        if !self.shape.get(axis).is_some_and(|&extent| start <= extent && len <= extent - start) {
            let problem = format!("{len} entries from {start} on axis {axis} do not lie in {:?}", self.shape);
            return Err(Error::invalid("narrow", problem));
        }
        let mut view = self.clone();
        view.shape[axis] = len;
        if !view.is_empty() {
            view.offset += start * self.strides[axis];
        }
        Ok(view)
    }

    /// The view whose axis `i` is this tensor's axis `axes[i]`.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::invalid("permute", format!("{axes:?} is no ordering of the axes of {:?}", self.shape)));
        }
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Ok(self.view(pick(&self.shape), pick(&self.strides)))
    }

    /// The same elements, in the same row-major order, with another shape.
    ///
    /// It never copies: when the strides do not allow the shape, it fails, and [`Device::contiguous`] is the remedy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let refuse = |why| Error::invalid("reshape", format!("{:?} cannot become {shape:?}: {why}", self.shape));
        if view_byte_len(shape, self.dtype)? != self.len() * self.dtype.size() {
            return Err(refuse("the number of elements differs"));
        }
        let strides = if self.is_contiguous() { Some(contiguous_strides(shape)) } else { self.restride(shape) };
        Ok(self.view(shape.into(), strides.ok_or_else(|| refuse("its layout needs a contiguous copy first"))?))
    }

    /// Repeats axes of extent 1, and adds leading axes, to reach `shape`.
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<Self> {
        let refuse = || Error::invalid("broadcast", format!("{:?} does not broadcast to {shape:?}", self.shape));
        view_byte_len(shape, self.dtype)?;
        let added = shape.len().checked_sub(self.shape.len()).ok_or_else(refuse)?;
        let mut strides = Dims::filled(0, shape.len());
        for (axis, (&extent, &stride)) in self.shape.iter().zip(&self.strides).enumerate() {
            if extent == shape[added + axis] {
                strides[added + axis] = stride;
            } else if extent != 1 {
                return Err(refuse());
            }
        }
        Ok(self.view(shape.into(), strides))
    }

    /// Any view of the memory that this tensor spans, `offset` elements from its first. It may repeat elements, but
    /// then cannot be written to.
    pub fn strided(&self, offset: usize, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let span = self.span_bytes() / self.dtype.size();
        let empty = view_byte_len(shape, self.dtype)? == 0;
        let reach =
            |last: usize, (extent, stride): (&usize, &usize)| last.checked_add((extent - 1).checked_mul(*stride)?);
        let fits = || shape.iter().zip(strides).try_fold(offset, reach).is_some_and(|last| last < span);
        if shape.len() != strides.len() || !(empty || fits()) {
            let problem = format!("{shape:?} with strides {strides:?} from {offset} does not lie in {span} elements");
            return Err(Error::invalid("strided", problem));
        }
        if empty {
            return Ok(self.view(shape.into(), contiguous_strides(shape)));
        }
        // The stride of an axis of one entry is never used, but must not overflow what it is multiplied by.
        let strides = strides.iter().map(|&stride| stride.min(span)).collect();
        Ok(Self { offset: self.offset + offset, ..self.view(shape.into(), strides) })
    }

    /// The same bytes as elements of another type.
    ///
    /// If the sizes differ, the last axis grows or shrinks: it must be consecutive, and divide into aligned elements.
    pub fn reinterpret(&self, dtype: DType) -> Result<Self> {
        let (from, to) = (self.dtype.size(), dtype.size());
        if from == to {
            return Ok(Self { dtype, ..self.clone() });
        }
        let refuse = || {
            let problem = format!("{self:?} with strides {:?} has no whole, aligned rows of {dtype}", self.strides);
            Error::invalid("reinterpret", problem)
        };
        let rescale = |count: usize| (count * from).is_multiple_of(to).then_some(count * from / to).ok_or_else(refuse);
        let last = self.shape.len().checked_sub(1).ok_or_else(refuse)?;
        if self.shape[last] > 1 && self.strides[last] != 1 || !self.address().is_multiple_of(to as u64) {
            return Err(refuse());
        }
        let mut view = Self { dtype, offset: rescale(self.offset)?, ..self.clone() };
        (view.shape[last], view.strides[last]) = (rescale(self.shape[last])?, 1);
        for axis in (0..last).filter(|&axis| self.shape[axis] > 1) {
            view.strides[axis] = rescale(self.strides[axis])?;
        }
        Ok(view)
    }

    /// Whether it may be written with no other tensor seeing the change: nothing shares its memory, and it repeats no
    /// element.
    pub fn is_exclusive(&self) -> bool {
        !self.is_shared() && !self.may_repeat_elements()
    }

    /// The caller answers for the view lying inside the buffer.
    pub(crate) fn view(&self, shape: Dims, strides: Dims) -> Self {
        Self { buffer: self.buffer.clone(), offset: self.offset, shape, strides, dtype: self.dtype }
    }

    /// Deals the new axes, innermost first, out of runs of old axes that are evenly spaced.
    fn restride(&self, shape: &[usize]) -> Option<Dims> {
        let mut old = self.shape.iter().zip(&self.strides).rev().filter(|(extent, _)| **extent != 1);
        let (mut left, mut step) = (1, 1);
        let mut strides = Dims::filled(0, shape.len());
        for (axis, &extent) in shape.iter().enumerate().rev() {
            while left % extent != 0 {
                let (&outer, &stride) = old.next()?;
                if left == 1 {
                    step = stride;
                } else if stride != step * left {
                    return None;
                }
                left *= outer;
            }
            strides[axis] = step;
            (left, step) = (left / extent, step * extent);
        }
        Some(strides)
    }

    /// The axes from the outermost in memory to the innermost. A broadcast tensor counts as row-major.
    pub(crate) fn axis_order(&self) -> Dims {
        let mut axes: Dims = (0..self.shape.len()).collect();
        if !self.is_broadcast() {
            axes.sort_by_key(|&axis| std::cmp::Reverse((self.strides[axis], self.shape[axis] != 1)));
        }
        axes
    }

    pub(crate) fn is_broadcast(&self) -> bool {
        self.shape.iter().zip(&self.strides).any(|(&extent, &stride)| extent > 1 && stride == 0)
    }

    /// False if each axis steps over all that the shorter-strided ones reach.
    pub(crate) fn may_repeat_elements(&self) -> bool {
        let axes = || (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1);
        let reach_below = |axis: usize| -> usize {
            let inner = axes().filter(|&other| (self.strides[other], other) < (self.strides[axis], axis));
            inner.map(|other| (self.shape[other] - 1) * self.strides[other]).sum()
        };
        !self.is_empty() && axes().any(|axis| self.strides[axis] <= reach_below(axis))
    }

    /// Whether `axis` is consecutive, and every line along it is whole, aligned runs of `run` elements.
    pub(crate) fn has_aligned_runs(&self, axis: usize, run: usize) -> bool {
        let piece = run.min(PIECE_BYTES / self.dtype.size());
        let aligned =
            |other: usize| other == axis || self.shape[other] == 1 || self.strides[other].is_multiple_of(piece);
        self.strides[axis] == 1
            && self.shape[axis].is_multiple_of(run)
            && self.address().is_multiple_of((piece * self.dtype.size()) as u64)
            && (0..self.shape.len()).all(aligned)
    }

    /// Checks that an op may write this tensor while it reads `sources`. It may be the very same view as those that
    /// are read only at the place being written (`pointwise`); otherwise they must lie apart, or be other
    /// channels of the same pixels.
    pub(crate) fn check_writable(&self, op: &'static str, sources: &[&Self], pointwise: &[&Self]) -> Result<()> {
        if self.may_repeat_elements() {
            return Err(Error::invalid(op, "the destination is a broadcast view, or its axes overlap"));
        }
        let end = |tensor: &Self| tensor.address() + tensor.span_bytes() as u64;
        let spans_meet = |other: &Self| self.address() < end(other) && other.address() < end(self);
        let meets = |other: &Self| spans_meet(other) && !self.interleaves(other);
        if sources.iter().any(|source| meets(source))
            || pointwise.iter().any(|source| meets(source) && !self.is_same_view(source))
        {
            return Err(Error::invalid(op, "the destination overlaps a tensor that is being read"));
        }
        Ok(())
    }

    /// Whether the two keep to different parts of some period, as slices of one buffer's innermost axis do.
    fn interleaves(&self, other: &Self) -> bool {
        let steps = |tensor: &Self, axis: usize| {
            if tensor.shape[axis] > 1 { tensor.strides[axis] * tensor.dtype.size() } else { 0 }
        };
        // The bytes that a tensor covers from its start, if whole periods are left out.
        let reach = |tensor: &Self, period: usize| {
            let axes = (0..tensor.shape.len()).filter(|&axis| !steps(tensor, axis).is_multiple_of(period));
            axes.map(|axis| (tensor.shape[axis] - 1) * steps(tensor, axis)).sum::<usize>() + tensor.dtype.size()
        };
        let periods =
            [self, other].into_iter().flat_map(|tensor| (0..tensor.shape.len()).map(move |axis| steps(tensor, axis)));
        periods.filter(|&period| period > 0).any(|period| {
            let gap = (i128::from(other.address()) - i128::from(self.address())).rem_euclid(period as i128) as usize;
            reach(self, period) <= gap && gap + reach(other, period) <= period
        })
    }

    /// Whether each element of the two is the same place in memory.
    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        let same_steps = |axis: usize| self.shape[axis] == 1 || self.strides[axis] == other.strides[axis];
        (other.address(), other.dtype, &other.shape) == (self.address(), self.dtype, &self.shape)
            && (0..self.shape.len()).all(same_steps)
    }

    /// The bytes from the first element to the end of the last.
    pub(crate) fn span_bytes(&self) -> usize {
        let last: usize = self.shape.iter().zip(&self.strides).map(|(n, stride)| n.saturating_sub(1) * stride).sum();
        if self.is_empty() { 0 } else { (last + 1) * self.dtype.size() }
    }
}

/// The shape that all of `shapes` broadcast to.
pub(crate) fn broadcast_shape<'a>(op: &'static str, shapes: impl IntoIterator<Item = &'a [usize]>) -> Result<Dims> {
    let mut shapes = shapes.into_iter();
    let mut all = shapes.next().map_or_else(Dims::default, Dims::from);
    for shape in shapes {
        if all == *shape {
            continue;
        }
        let clashes = all.iter().rev().zip(shape.iter().rev()).any(|(&a, &b)| a != b && a != 1 && b != 1);
        if clashes {
            return Err(Error::invalid(op, format!("{all:?} and {shape:?} do not broadcast together")));
        }
        let added = shape.len().saturating_sub(all.len());
        all.insert_from_slice(0, &shape[..added]);
        for (extent, &other) in all.iter_mut().rev().zip(shape.iter().rev()).filter(|(extent, _)| **extent == 1) {
            *extent = other;
        }
    }
    Ok(all)
}

/// NCHW's axes as channels-last memory orders them.
pub(crate) const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

impl Device {
    /// A row-major tensor whose values are unspecified until something is written to it.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let bytes = if shape.contains(&0) { view_byte_len(shape, dtype) } else { byte_len(shape, dtype) };
        let buffer = self.alloc(bytes?)?;
        buffer.standing.set_blank();
        Ok(Tensor::from_buffer(buffer, shape, dtype))
    }

    /// A dense tensor with the shape of `model`, and its order in memory. Its values are unspecified.
    pub fn empty_like(&self, model: &Tensor, dtype: DType) -> Result<Tensor> {
        if model.is_contiguous() {
            return self.empty(&model.shape, dtype);
        }
        self.empty_in_order(&model.shape, dtype, &model.axis_order())
    }

    /// A dense `[batch, channels, ..]` with the channels innermost. Its values are unspecified.
    pub fn empty_channels_last(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        if shape.len() < 2 {
            return self.empty(shape, dtype);
        }
        self.empty_in_order(shape, dtype, &[0].into_iter().chain(2..shape.len()).chain([1]).collect::<Vec<_>>())
    }

    /// A dense tensor whose axes lie in memory in `order`, outermost first.
    pub(crate) fn empty_in_order(&self, shape: &[usize], dtype: DType, order: &[usize]) -> Result<Tensor> {
        let mut tensor = self.empty(shape, dtype)?;
        let mut step = 1;
        for &axis in order.iter().rev() {
            tensor.strides[axis] = step;
            step *= shape[axis].max(1);
        }
        Ok(tensor)
    }
}
