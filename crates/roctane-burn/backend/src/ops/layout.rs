//! Views, and the ops that only move elements.

use burn_backend::ops::unfold::calculate_unfold_shape;
use burn_backend::{Shape, Slice};
use roctane::Tensor;

use crate::Primitive;
use crate::failure::{Failure, Result};

/// The order of `rank` axes with two of them exchanged.
pub(crate) fn swapped(rank: usize, a: usize, b: usize) -> Vec<usize> {
    let mut axes: Vec<usize> = (0..rank).collect();
    axes.swap(a, b);
    axes
}

fn permuted(values: &[usize], axes: &[usize]) -> Vec<usize> {
    axes.iter().map(|&axis| values[axis]).collect()
}

fn sliced(shape: &Shape, slices: &[Slice]) -> Shape {
    let extent = |(axis, &extent): (usize, &usize)| slices.get(axis).map_or(extent, |slice| slice.output_size(extent));
    shape.iter().enumerate().map(extent).collect()
}

/// The view of the elements that `slices` name, in rising order, and the axes that run the other way.
fn window(tensor: &Tensor, slices: &[Slice]) -> Result<(Tensor, Vec<usize>)> {
    let (mut shape, mut strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
    let (mut offset, mut reversed) = (0, Vec::new());
    for (axis, slice) in slices.iter().enumerate().take(shape.len()) {
        let (range, step, count) =
            (slice.to_range(shape[axis]), slice.step.unsigned_abs(), slice.output_size(shape[axis]));
        let mut first = range.start;
        if slice.is_reversed() && count > 0 {
            first = range.end - 1 - (count - 1) * step;
            reversed.push(axis);
        }
        offset += first * strides[axis];
        (shape[axis], strides[axis]) = (count, strides[axis].saturating_mul(step));
    }
    Ok((tensor.strided(offset, &shape, &strides)?, reversed))
}

/// A view whose `axis` counts windows, with a last axis for the taps of each.
pub(super) fn windows(
    tensor: &Tensor,
    axis: usize,
    [count, step]: [usize; 2],
    [taps, gap]: [usize; 2],
) -> Result<Tensor> {
    let (mut shape, mut strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
    shape.push(taps);
    strides.push(strides[axis].saturating_mul(gap));
    (shape[axis], strides[axis]) = (count, strides[axis].saturating_mul(step));
    Ok(tensor.strided(0, &shape, &strides)?)
}

impl Primitive {
    pub(crate) fn reshape(self, shape: impl Into<Shape>) -> Self {
        let shape = shape.into();
        if shape == self.shape {
            return self;
        }
        self.defer_reshape(&shape)
            .unwrap_or_else(|| self.reshaping(&shape, |device, x| Ok(device.reshaped(&x, &shape)?)))
    }

    pub(crate) fn permute(self, axes: &[usize]) -> Self {
        let shape = permuted(&self.shape, axes);
        self.reshaping(shape, |_, tensor| Ok(tensor.permute(axes)?))
    }

    pub(super) fn swap(self, a: usize, b: usize) -> Self {
        let axes = swapped(self.shape.len(), a, b);
        self.permute(&axes)
    }

    pub(crate) fn flip(self, axes: &[usize]) -> Self {
        self.map(|device, tensor| Ok(device.flip(&tensor, axes)?))
    }

    pub(crate) fn expand(self, shape: Shape) -> Self {
        self.reshaping(&shape, |_, tensor| Ok(tensor.broadcast_to(&shape)?))
    }

    pub(super) fn unfold(self, axis: usize, size: usize, step: usize) -> Self {
        let shape = calculate_unfold_shape(&self.shape, axis, size, step);
        self.reshaping(&shape, |_, tensor| windows(&tensor, axis, [shape[axis], step], [size, 1]))
    }

    pub(crate) fn slice(self, slices: &[Slice]) -> Self {
        let shape = sliced(&self.shape, slices);
        self.reshaping(shape, |device, tensor| match window(&tensor, slices)? {
            (view, reversed) if reversed.is_empty() => Ok(view),
            (view, reversed) => Ok(device.flip(&view, &reversed)?),
        })
    }

    pub(super) fn slice_assign(self, slices: &[Slice], value: Self) -> Self {
        self.update(|device, tensor| {
            let ((view, reversed), value) = (window(tensor, slices)?, value.get()?);
            let value = if reversed.is_empty() { value } else { device.flip(&value, &reversed)? };
            Ok(device.copy(&value, &view)?)
        })
    }

    pub(super) fn repeat(self, axis: usize, times: usize) -> Self {
        let (mut shape, mut single, mut split) = (self.shape.clone(), self.shape.clone(), self.shape.clone());
        shape[axis] *= times;
        single.insert(axis, 1);
        split.insert(axis, times);
        self.reshaping(&shape, |device, x| Ok(device.reshaped(&x.reshape(&single)?.broadcast_to(&split)?, &shape)?))
    }

    /// The result lies in memory as the first part does, so images that are joined stay channels last.
    pub(super) fn cat(parts: Vec<Self>, axis: usize) -> Self {
        let first = parts.first().expect("Burn joins at least one tensor");
        let mut shape = first.shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        first.gpu.make(&shape, first.dtype, |device| {
            let model = first.get()?;
            let output = if shape.len() == 4 && model.strides()[1] == 1 && !model.is_contiguous() {
                device.empty_channels_last(&shape, model.dtype())?
            } else {
                device.empty(&shape, model.dtype())?
            };
            let mut start = 0;
            for part in &parts {
                let place = output.narrow(axis, start, part.shape[axis])?;
                if place.shape() != &part.shape[..] {
                    return Err(Failure::new(format!(
                        "cat: {} does not join {} on axis {axis}",
                        part.shape, first.shape
                    )));
                }
                device.copy(&part.get()?, &place)?;
                start += part.shape[axis];
            }
            Ok(output)
        })
    }
}
