//! Forms: tensors with no memory, which only say a device, a type, a shape and strides.
//!
//! Being tensors, they take the eager ops' own views and checks. None may reach a kernel.

use smallvec::SmallVec;

use crate::dims::Dims;
use crate::tensor::contiguous_strides;
use crate::{DType, Tensor};

/// A row-major form on the device of `model`, which is a form.
pub(super) fn row_major(model: &Tensor, shape: &[usize], dtype: DType) -> Tensor {
    Tensor { offset: 0, dtype, ..model.view(shape.into(), contiguous_strides(shape)) }
}

/// A dense form whose axes lie in `order`, outermost first.
pub(super) fn in_order(mut form: Tensor, order: &[usize]) -> Tensor {
    let mut step = 1;
    for &axis in order.iter().rev() {
        form.strides[axis] = step;
        step *= form.shape[axis].max(1);
    }
    form
}

/// Whether two tensors take the same elements of their memory, in the same order.
pub(super) fn same(a: &Tensor, b: &Tensor) -> bool {
    let steps_alike = |axis: usize| a.shape[axis] == 1 || a.strides[axis] == b.strides[axis];
    a.offset == b.offset && a.shape == b.shape && (0..a.shape.len()).all(steps_alike)
}

/// A tensor with each repeated axis cut to one entry.
pub(super) fn distinct(tensor: &Tensor) -> Tensor {
    let once = |(&extent, &stride): (&usize, &usize)| if stride == 0 { extent.min(1) } else { extent };
    tensor.view(tensor.shape.iter().zip(&tensor.strides).map(once).collect(), tensor.strides.clone())
}

/// The order of the axes in which `tensor` is row-major, if it has no gaps and no repeats.
pub(super) fn dense_order(tensor: &Tensor) -> Option<Dims> {
    let order = tensor.axis_order();
    tensor.permute(&order).is_ok_and(|sorted| sorted.is_contiguous()).then_some(order)
}

/// Consecutive axes of a tensor that are evenly spaced.
struct Axis {
    /// How many places of the row-major order one step passes.
    places: usize,
    extent: usize,
    stride: usize,
    /// The furthest step that the layout takes.
    reach: usize,
}

/// The view of `base` that `layout` describes, or `None` if no strides can express it.
///
/// The layout counts in the row-major order of `base`, and lies within it.
pub(super) fn compose(base: &Tensor, layout: &Tensor) -> Option<Tensor> {
    let view = |offset, strides| Tensor { offset: base.offset + offset, ..base.view(layout.shape.clone(), strides) };
    if layout.is_empty() {
        return Some(view(0, contiguous_strides(&layout.shape)));
    }
    if base.is_contiguous() {
        return Some(view(layout.offset, layout.strides.clone()));
    }
    if layout.shape == base.shape && layout.is_contiguous() {
        return Some(base.clone());
    }
    let (mut axes, mut places) = (SmallVec::<[Axis; 5]>::new(), 1);
    for (&extent, &stride) in base.shape.iter().zip(&base.strides).rev().filter(|axis| *axis.0 > 1) {
        match axes.last_mut() {
            Some(inner) if inner.stride * inner.extent == stride => inner.extent *= extent,
            _ => axes.push(Axis { places, extent, stride, reach: 0 }),
        }
        places *= extent;
    }
    let mut offset = 0;
    for axis in &mut axes {
        axis.reach = layout.offset / axis.places % axis.extent;
        offset += axis.reach * axis.stride;
    }
    // Each dimension must move along one axis alone, and together they must never carry over into the next.
    let mut strides = Dims::filled(0, layout.shape.len());
    for ((&extent, &step), stride) in layout.shape.iter().zip(&layout.strides).zip(strides.iter_mut()) {
        if extent > 1 && step > 0 {
            let axis = axes.iter_mut().rfind(|axis| step % axis.places == 0)?;
            axis.reach += step / axis.places * (extent - 1);
            *stride = step / axis.places * axis.stride;
        }
    }
    axes.iter().all(|axis| axis.reach < axis.extent).then(|| view(offset, strides))
}
