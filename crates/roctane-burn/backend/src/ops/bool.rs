//! The ops of tensors of truth values, which the device holds as bytes of 0 and 1.

use burn_backend::ops::BoolTensorOps;
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{BoolDType, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData};
use cubecl::Device;
use roctane::{Binary, Fold};

use super::create;
use crate::{Gpu, Primitive, Roctane};

impl BoolTensorOps<Self> for Roctane {
    methods! {
        bool_from_data(data: TensorData, device: &Device) => Gpu::of(device).upload(&data);
        bool_empty(shape: Shape, device: &Device, dtype: BoolDType) => create::empty(device, shape, dtype);
        bool_zeros(shape: Shape, device: &Device, dtype: BoolDType) => create::full(device, shape, 0, dtype);
        bool_ones(shape: Shape, device: &Device, dtype: BoolDType) => create::full(device, shape, 1, dtype);
        bool_to_device(x: Primitive, device: &Device) => x.moved(device);
        bool_into_int(x: Primitive, dtype: IntDType) => x.cast(dtype);
        bool_into_float(x: Primitive, dtype: FloatDType) => x.cast(dtype);

        bool_reshape(x: Primitive, shape: Shape) => x.reshape(shape);
        bool_swap_dims(x: Primitive, a: usize, b: usize) => x.swap(a, b);
        bool_permute(x: Primitive, axes: &[usize]) => x.permute(axes);
        bool_flip(x: Primitive, axes: &[usize]) => x.flip(axes);
        bool_expand(x: Primitive, shape: Shape) => x.expand(shape);
        bool_unfold(x: Primitive, axis: usize, size: usize, step: usize) => x.unfold(axis, size, step);
        bool_slice(x: Primitive, slices: &[Slice]) => x.slice(slices);
        bool_slice_assign(x: Primitive, slices: &[Slice], value: Primitive) => x.slice_assign(slices, value);
        bool_repeat_dim(x: Primitive, axis: usize, times: usize) => x.repeat(axis, times);
        bool_cat(parts: Vec<Primitive>, axis: usize) => Primitive::cat(parts, axis);

        bool_gather(axis: usize, x: Primitive, at: Primitive) => x.gather(axis, at);
        bool_select(x: Primitive, axis: usize, at: Primitive) => x.select(axis, at);
        bool_scatter_or(axis: usize, x: Primitive, at: Primitive, values: Primitive) =>
            x.scatter(axis, at, values, IndexingUpdateOp::Max);
        bool_select_or(x: Primitive, axis: usize, at: Primitive, values: Primitive) =>
            x.select_assign(axis, at, values, IndexingUpdateOp::Max);
        bool_mask_where(x: Primitive, mask: Primitive, value: Primitive) => x.mask_where(mask, value);
        bool_mask_fill(x: Primitive, mask: Primitive, value: Scalar) => x.mask_fill(mask, Scalar::Bool(value.elem()));

        bool_equal(a: Primitive, b: Primitive) => a.binary(Binary::Equal, b);
        bool_not_equal(a: Primitive, b: Primitive) => a.binary(Binary::NotEqual, b);
        bool_equal_elem(a: Primitive, b: Scalar) => a.scalar(Binary::Equal, Scalar::Bool(b.elem()));
        bool_not_equal_elem(a: Primitive, b: Scalar) => a.scalar(Binary::NotEqual, Scalar::Bool(b.elem()));
        bool_not(x: Primitive) => x.scalar(Binary::Equal, Scalar::Bool(false));
        bool_and(a: Primitive, b: Primitive) => a.binary(Binary::Min, b);
        bool_or(a: Primitive, b: Primitive) => a.binary(Binary::Max, b);

        bool_any(x: Primitive) => { let to = x.dtype; x.truth(Fold::Max, None, to) };
        bool_any_dim(x: Primitive, axis: usize) => { let to = x.dtype; x.truth(Fold::Max, Some(axis), to) };
        bool_all(x: Primitive) => { let to = x.dtype; x.truth(Fold::Min, None, to) };
        bool_all_dim(x: Primitive, axis: usize) => { let to = x.dtype; x.truth(Fold::Min, Some(axis), to) };
    }

    async fn bool_into_data(x: Primitive) -> Result<TensorData, ExecutionError> {
        x.read()
    }

    async fn bool_argwhere(x: Primitive, to: IntDType) -> Primitive {
        x.argwhere(to.into())
    }
}
