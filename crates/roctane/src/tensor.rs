//! Tensors: typed, shaped views of device memory.

use std::fmt;
use std::sync::Arc;

use crate::context::Buffer;
use crate::dims::Dims;
use crate::{DType, Error, Result};

/// The most elements of a view, whether it repeats them or has an empty axis. No device holds as many, and with these
/// few no product of a tensor's numbers overflows.
pub(crate) const MOST_ELEMENTS: usize = 1 << 43;

/// An array on a device. Cloning shares the memory.
///
/// The shape is logical (NCHW for images); the physical layout is in the strides.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) buffer: Arc<Buffer>,
    /// In elements, like the strides.
    pub(crate) offset: usize,
    pub(crate) shape: Dims,
    pub(crate) strides: Dims,
    pub(crate) dtype: DType,
}

impl Tensor {
    /// A row-major tensor at the start of `buffer`, which must hold [`byte_len`] of the shape.
    pub(crate) fn from_buffer(buffer: Arc<Buffer>, shape: &[usize], dtype: DType) -> Self {
        Self { buffer, offset: 0, shape: shape.into(), strides: contiguous_strides(shape), dtype }
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether an axis has no extent.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether the elements lie in row-major order with no gaps.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        let mut axes = self.shape.iter().zip(&self.strides).rev();
        axes.try_fold(1, |step, (&n, &stride)| (n == 1 || stride == step).then_some(step * n)).is_some()
            || self.is_empty()
    }

    /// Whether another tensor or view holds this one's memory, and so would see a write to it.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.buffer) > 1
    }

    /// The device address of the first element.
    pub(crate) fn address(&self) -> u64 {
        self.buffer.address() + (self.offset * self.dtype.size()) as u64
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({:?}, {}, {})", self.shape, self.dtype, self.buffer.context().selector)
    }
}

/// The bytes of a dense tensor. A shape that passes has strides that cannot overflow, even if it is empty.
#[inline]
pub(crate) fn byte_len(shape: &[usize], dtype: DType) -> Result<usize> {
    let mut is_empty = false;
    let mut extents = shape.iter().inspect(|&&extent| is_empty |= extent == 0);
    match extents.try_fold(dtype.size(), |bytes, &extent| bytes.checked_mul(extent.max(1))) {
        Some(bytes) if isize::try_from(bytes).is_ok() => Ok(if is_empty { 0 } else { bytes }),
        _ => Err(Error::invalid("shape", format!("{shape:?} of {dtype} is too large to address"))),
    }
}

/// [`byte_len`], for a shape that no allocation bounds.
pub(crate) fn view_byte_len(shape: &[usize], dtype: DType) -> Result<usize> {
    let bytes = byte_len(shape, dtype)?;
    let is_small = (1..=MOST_ELEMENTS).contains(&bytes);
    if !is_small && shape.iter().map(|&extent| extent.max(1)).product::<usize>() > MOST_ELEMENTS {
        return Err(Error::invalid("shape", format!("{shape:?} passes the limit of {MOST_ELEMENTS} elements")));
    }
    Ok(bytes)
}

#[inline]
pub(crate) fn contiguous_strides(shape: &[usize]) -> Dims {
    let mut strides = Dims::filled(1, shape.len());
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis] * shape[axis].max(1);
    }
    strides
}
