//! From Candle's layouts, which count in a tensor's row-major order, to views of its memory.

use roctane::Tensor;

use crate::Layout;

/// Consecutive axes of a tensor that are evenly spaced in memory.
struct Axis {
    /// How many places of the row-major order one step passes.
    places: usize,
    extent: usize,
    stride: usize,
    /// The furthest step that the layout takes.
    reach: usize,
}

/// The view of `tensor` that `layout` describes, or `None` if no strides over this memory can express it.
pub(super) fn view(tensor: &Tensor, layout: &Layout) -> Option<roctane::Result<Tensor>> {
    if tensor.is_contiguous() || layout.shape().elem_count() == 0 {
        return Some(tensor.strided(layout.start_offset(), layout.dims(), layout.stride()));
    }
    let (mut axes, mut places) = (Vec::<Axis>::new(), 1);
    for (&extent, &stride) in tensor.shape().iter().zip(tensor.strides()).rev().filter(|axis| *axis.0 > 1) {
        match axes.last_mut() {
            Some(inner) if inner.stride * inner.extent == stride => inner.extent *= extent,
            _ => axes.push(Axis { places, extent, stride, reach: 0 }),
        }
        places *= extent;
    }
    let mut offset = 0;
    for axis in &mut axes {
        axis.reach = layout.start_offset() / axis.places % axis.extent;
        offset += axis.reach * axis.stride;
    }
    // Each dimension must move along one axis alone, and together they must never carry over into the next.
    let mut strides = vec![0; layout.dims().len()];
    for ((&extent, &step), stride) in layout.dims().iter().zip(layout.stride()).zip(&mut strides) {
        if extent > 1 && step > 0 {
            let axis = axes.iter_mut().rfind(|axis| step % axis.places == 0)?;
            axis.reach += step / axis.places * (extent - 1);
            *stride = step / axis.places * axis.stride;
        }
    }
    let fits = layout.start_offset() < places && axes.iter().all(|axis| axis.reach < axis.extent);
    fits.then(|| tensor.strided(offset, layout.dims(), &strides))
}

/// Whether `layout` is all of `len` elements, in their order.
pub(super) fn is_whole(layout: &Layout, len: usize) -> bool {
    layout.contiguous_offsets() == Some((0, len))
}

/// Whether these are images that lie densely with their channels last, and not row-major too.
pub(super) fn is_channels_last(tensor: &Tensor) -> bool {
    tensor.shape().len() == 4
        && !tensor.is_contiguous()
        && tensor.permute(&[0, 2, 3, 1]).is_ok_and(|pixels| pixels.is_contiguous())
}
