//! The ops of integer tensors.

use std::ops::Range;

use burn_backend::ops::IntTensorOps;
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{
    BoolDType, DType, Distribution, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
};
use cubecl::Device;
use roctane::{Binary, Fold, Unary};

use super::create;
use crate::dtype::number;
use crate::{Gpu, Primitive, Roctane};

impl IntTensorOps<Self> for Roctane {
    methods! {
        int_from_data(data: TensorData, device: &Device) => Gpu::of(device).upload(&data);
        int_empty(shape: Shape, device: &Device, dtype: IntDType) => create::empty(device, shape, dtype);
        int_zeros(shape: Shape, device: &Device, dtype: IntDType) => create::full(device, shape, 0, dtype);
        int_ones(shape: Shape, device: &Device, dtype: IntDType) => create::full(device, shape, 1, dtype);
        int_full(shape: Shape, x: Scalar, on: &Device, dtype: IntDType) => create::full(on, shape, number(x), dtype);
        int_random(shape: Shape, from: Distribution, device: &Device, dtype: IntDType) =>
            create::random(device, shape, from, dtype.into());
        int_cast(x: Primitive, dtype: IntDType) => x.cast(dtype);
        int_to_device(x: Primitive, device: &Device) => x.moved(device);
        int_into_float(x: Primitive, dtype: FloatDType) => x.cast(dtype);
        int_arange_step(range: Range<i64>, step: usize, device: &Device, dtype: IntDType) =>
            create::arange(device, range, step, dtype.into());

        int_reshape(x: Primitive, shape: Shape) => x.reshape(shape);
        int_swap_dims(x: Primitive, a: usize, b: usize) => x.swap(a, b);
        int_permute(x: Primitive, axes: &[usize]) => x.permute(axes);
        int_flip(x: Primitive, axes: &[usize]) => x.flip(axes);
        int_expand(x: Primitive, shape: Shape) => x.expand(shape);
        int_unfold(x: Primitive, axis: usize, size: usize, step: usize) => x.unfold(axis, size, step);
        int_slice(x: Primitive, slices: &[Slice]) => x.slice(slices);
        int_slice_assign(x: Primitive, slices: &[Slice], value: Primitive) => x.slice_assign(slices, value);
        int_repeat_dim(x: Primitive, axis: usize, times: usize) => x.repeat(axis, times);
        int_cat(parts: Vec<Primitive>, axis: usize) => Primitive::cat(parts, axis);

        int_gather(axis: usize, x: Primitive, at: Primitive) => x.gather(axis, at);
        int_select(x: Primitive, axis: usize, at: Primitive) => x.select(axis, at);
        int_gather_nd(x: Primitive, at: Primitive) => x.gather_nd(at);
        int_scatter(axis: usize, x: Primitive, at: Primitive, values: Primitive, op: IndexingUpdateOp) =>
            x.scatter(axis, at, values, op);
        int_select_assign(x: Primitive, axis: usize, at: Primitive, values: Primitive, op: IndexingUpdateOp) =>
            x.select_assign(axis, at, values, op);
        int_scatter_nd(x: Primitive, at: Primitive, values: Primitive, op: IndexingUpdateOp) =>
            x.scatter_nd(at, values, op);
        int_mask_where(x: Primitive, mask: Primitive, value: Primitive) => x.mask_where(mask, value);
        int_mask_fill(x: Primitive, mask: Primitive, value: Scalar) => x.mask_fill(mask, value);

        int_add(a: Primitive, b: Primitive) => a.binary(Binary::Add, b);
        int_add_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::Add, b);
        int_sub(a: Primitive, b: Primitive) => a.binary(Binary::Sub, b);
        int_sub_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::Sub, b);
        int_mul(a: Primitive, b: Primitive) => a.binary(Binary::Mul, b);
        int_mul_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::Mul, b);
        int_div(a: Primitive, b: Primitive) => a.binary(Binary::Div, b);
        int_div_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::Div, b);
        int_remainder(a: Primitive, b: Primitive) => a.binary(Binary::Remainder, b);
        int_remainder_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::Remainder, b);
        int_clamp_min(x: Primitive, low: Scalar) => x.scalar(Binary::Max, low);
        int_clamp_max(x: Primitive, high: Scalar) => x.scalar(Binary::Min, high);
        int_clamp(x: Primitive, low: Scalar, high: Scalar) => x.clamp(low, high);
        int_powi_scalar(x: Primitive, exponent: Scalar) => x.power(exponent);
        int_powi_scalar_impl(x: Primitive, exponent: Scalar) => x.power(exponent);
        int_powi(a: Primitive, b: Primitive) => { let dtype = a.dtype; a.binary(Binary::Pow, b.cast(dtype)) };
        int_matmul(a: Primitive, b: Primitive) => a.matmul(b);
        int_neg(x: Primitive) => x.unary(Unary::Neg);
        int_abs(x: Primitive) => x.unary(Unary::Abs);
        int_sign(x: Primitive) => x.unary(Unary::Sign);
        bitwise_and(a: Primitive, b: Primitive) => a.binary(Binary::BitAnd, b);
        bitwise_and_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::BitAnd, b);
        bitwise_or(a: Primitive, b: Primitive) => a.binary(Binary::BitOr, b);
        bitwise_or_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::BitOr, b);
        bitwise_xor(a: Primitive, b: Primitive) => a.binary(Binary::BitXor, b);
        bitwise_xor_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::BitXor, b);
        bitwise_left_shift(a: Primitive, b: Primitive) => a.binary(Binary::ShiftLeft, b);
        bitwise_left_shift_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::ShiftLeft, b);
        bitwise_right_shift(a: Primitive, b: Primitive) => a.binary(Binary::ShiftRight, b);
        bitwise_right_shift_scalar(a: Primitive, b: Scalar) => a.scalar(Binary::ShiftRight, b);
        bitwise_not(x: Primitive) => x.unary(Unary::BitNot);

        int_equal(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::Equal, b, to);
        int_equal_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::Equal, b, to);
        int_not_equal(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::NotEqual, b, to);
        int_not_equal_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::NotEqual, b, to);
        int_greater(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::Greater, b, to);
        int_greater_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::Greater, b, to);
        int_greater_equal(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::GreaterEqual, b, to);
        int_greater_equal_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::GreaterEqual, b, to);
        int_lower(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::Less, b, to);
        int_lower_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::Less, b, to);
        int_lower_equal(a: Primitive, b: Primitive, to: BoolDType) => a.compare(Binary::LessEqual, b, to);
        int_lower_equal_elem(a: Primitive, b: Scalar, to: BoolDType) => a.compare_scalar(Binary::LessEqual, b, to);

        int_sum(x: Primitive) => x.fold_all(Fold::Sum);
        int_sum_dim(x: Primitive, axis: usize) => x.fold(Fold::Sum, &[axis]);
        int_cumsum(x: Primitive, axis: usize) => x.scan(Fold::Sum, axis);
        int_prod(x: Primitive) => x.fold_all(Fold::Product);
        int_prod_dim(x: Primitive, axis: usize) => x.fold(Fold::Product, &[axis]);
        int_cumprod(x: Primitive, axis: usize) => x.scan(Fold::Product, axis);
        int_min(x: Primitive) => x.fold_all(Fold::Min);
        int_min_dim(x: Primitive, axis: usize) => x.fold(Fold::Min, &[axis]);
        int_cummin(x: Primitive, axis: usize) => x.scan(Fold::Min, axis);
        int_max(x: Primitive) => x.fold_all(Fold::Max);
        int_max_dim(x: Primitive, axis: usize) => x.fold(Fold::Max, &[axis]);
        int_cummax(x: Primitive, axis: usize) => x.scan(Fold::Max, axis);
        int_max_abs(x: Primitive) => x.unary(Unary::Abs).fold_all(Fold::Max);
        int_mean(x: Primitive) => x.whole(Primitive::mean);
        int_any(x: Primitive, to: BoolDType) => x.truth(Fold::Max, None, to);
        int_any_dim(x: Primitive, axis: usize, to: BoolDType) => x.truth(Fold::Max, Some(axis), to);
        int_all(x: Primitive, to: BoolDType) => x.truth(Fold::Min, None, to);
        int_all_dim(x: Primitive, axis: usize, to: BoolDType) => x.truth(Fold::Min, Some(axis), to);
        int_sort(x: Primitive, axis: usize, descending: bool) => x.sort(axis, descending, DType::I32).0;
        int_argsort(x: Primitive, axis: usize, descending: bool) =>
            { let to = x.place_type(axis); x.argsort(axis, descending, to) };
        int_argmax(x: Primitive, axis: usize) => { let to = x.place_type(axis); x.find(Fold::Max, axis, to) };
        int_argmin(x: Primitive, axis: usize) => { let to = x.place_type(axis); x.find(Fold::Min, axis, to) };
        int_mean_dim(x: Primitive, axis: usize) => x.mean(&[axis]);
    }

    async fn int_into_data(x: Primitive) -> Result<TensorData, ExecutionError> {
        x.read()
    }

    fn int_sort_with_indices(x: Primitive, axis: usize, descending: bool) -> (Primitive, Primitive) {
        let to = x.place_type(axis);
        x.sort(axis, descending, to)
    }
}
