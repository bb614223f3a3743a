//! Constructors, conversions, arithmetic, comparisons and activations.

use burn::prelude::*;
use burn::tensor::activation::*;
use burn::tensor::{BoolStore, DType, Distribution};
use burn_backend::ops::BoolTensorOps;
use roctane_burn_backend::Roctane;

use crate::support::{FLOATS, INTEGERS, agree, device, values};

#[test]
fn functions_of_floats_agree_on_nan_and_infinities_too() {
    agree(&FLOATS, |c| {
        for x in [c.floats([2, 3, 8]), c.specials([3, 5, 7]), c.floats([2, 0, 3])] {
            each!(c, x: neg(), abs(), sign(), recip(), exp(), log(), log1p(), sqrt(), square(), erf(), sin(), cos());
            each!(c, x: tan(), sinh(), cosh(), tanh(), asin(), acos(), atan(), asinh(), acosh(), atanh(), round());
            each!(c, x: floor(), ceil(), trunc(), is_nan(), is_inf(), is_finite(), bool(), clamp(-0.5, 1.25));
            each!(c, x: add_scalar(0.75), sub_scalar(3), mul_scalar(-1.5), div_scalar(4), div_scalar(0), clamp_min(0.25));
            each!(c, x: clamp_max(0.25), remainder_scalar(0.75), remainder_scalar(-0.75), powf_scalar(1.5));
            each!(c, x: powi_scalar(0), powi_scalar(1), powi_scalar(3), powi_scalar(-1), powf_scalar(-2.0));
            each!(c, x: equal_elem(0.5), not_equal_elem(0.5), greater_elem(0.5), greater_equal_elem(0.5));
            each!(c, x: lower_elem(0.5), lower_equal_elem(0.5), clamp_min(f32::NAN), clamp(f32::NAN, 1.0));
        }
    });
}

#[test]
fn pairs_of_floats_agree_and_broadcast() {
    agree(&FLOATS, |c| {
        for [left, right] in [[[3, 4, 8]; 2], [[3, 1, 5], [1, 4, 5]], [[1, 1, 1], [2, 3, 4]], [[2, 0, 3], [2, 1, 3]]] {
            let (a, b, mask) = (c.specials(left), c.specials(right), c.truths(left));
            c.label = format!("{left:?} {right:?}");
            each!(c, a: add(b), sub(b), mul(b), div(b), remainder(b), powf(b), atan2(b), equal(b), not_equal(b));
            each!(c, a: greater(b), greater_equal(b), lower(b), lower_equal(b), mask_fill(mask, -3), mul(a));
            let (a, b) = (c.floats(left), c.floats(right));
            each!(c, a: hypot(b), mask_where(mask, b));
        }
        let (a, b) = (c.floats([4, 3, 3]), c.floats([4, 3, 3]));
        each!(c, a: cross(b, 1), cross(b, 2), max_pair(b), min_pair(b), triu(1), tril(0), int());
    });
}

#[test]
fn activations_agree() {
    agree(&FLOATS, |c| {
        let (x, slopes) = (c.floats([2, 3, 9]) * 4, c.floats([3]));
        let x = || x.clone();
        check!(c: relu(x()), leaky_relu(x(), 0.25), prelu(x(), slopes), gelu(x()), gelu_approximate(x()), silu(x()));
        check!(c: sigmoid(x()), hard_sigmoid(x(), 0.25, 0.5), log_sigmoid(x()), mish(x()), softplus(x(), 1.0));
        for axis in 0..3 {
            check!(c: softmax(x(), axis), log_softmax(x(), axis), softmin(x(), axis), quiet_softmax(x(), axis));
        }
        let (x, empty) = (c.specials([4, 6, 3]), c.floats([0, 3]));
        check!(c: relu(x.clone()), sigmoid(x.clone()), leaky_relu(x.clone(), 0.5), softmax(x, 2), softmax(empty, 1));
    });
}

#[test]
fn integer_arithmetic_agrees_in_every_type() {
    agree(&INTEGERS, |c| {
        for [left, right] in [[[3, 4, 8]; 2], [[3, 1, 5], [1, 4, 5]], [[2, 0, 3]; 2]] {
            let (a, b, small) = (c.integers(left, -100..100), c.integers(right, -100..100), c.integers(right, 0..7));
            let (divisor, mask) = (b.clone().mask_fill(b.clone().equal_elem(0), 7), c.truths(left));
            c.label = format!("{left:?} {right:?}");
            each!(c, a: add(b), sub(b), mul(b), div(divisor), remainder(divisor), abs(), sign(), powi(small), float());
            each!(c, a: add_scalar(90), sub_scalar(9), mul_scalar(3), div_scalar(7), remainder_scalar(7), bool());
            each!(c, a: powi_scalar(0), powi_scalar(2), powi_scalar(5), clamp(3, 50), clamp_min(3), clamp_max(3));
            each!(c, a: equal(b), not_equal(b), greater(b), greater_equal(b), lower(b), lower_equal(b), equal_elem(5));
            each!(c, a: not_equal_elem(5), greater_elem(5), greater_equal_elem(5), lower_elem(5), lower_equal_elem(5));
            each!(c, a: bitwise_and(b), bitwise_or(b), bitwise_xor(b), bitwise_not(), bitwise_and_scalar(22));
            each!(c, a: bitwise_or_scalar(22), bitwise_xor_scalar(22), bitwise_left_shift(small));
            each!(c, a: bitwise_right_shift(small), bitwise_left_shift_scalar(3), bitwise_right_shift_scalar(3));
            each!(c, a: mask_fill(mask, 4), mask_where(mask, b));
        }
    });
    agree(&[DType::I64], |c| {
        let x: Tensor<1, Int> = c.tensor([i64::MIN, i64::MAX, (1 << 53) + 1, -3].into(), c.dtype);
        each!(c, x: abs(), neg(), div_scalar(3), remainder_scalar(-5), equal_elem(1i64 << 53));
        each!(c, x: powi_scalar(3), clamp_max(i64::MAX - 1), max(), sort(0));
    });
}

#[test]
fn logic_agrees() {
    agree(&[DType::I32], |c| {
        let (a, b, mask) = (c.truths([3, 4, 5]), c.truths([3, 1, 5]), c.truths([3, 4, 5]));
        each!(c, a: bool_not(), bool_and(b), bool_or(b), bool_xor(b), equal(b), not_equal(b), int(), float());
        each!(c, a: equal_elem(true), not_equal_elem(true), mask_fill(mask, true), mask_where(mask, b));
    });
}

#[test]
fn truth_values_keep_their_store_and_any_number_is_true() {
    // `Tensor::from_data` would convert to the device's own store.
    let (_open, given) = (device(), |store| TensorData::from([true, false, true]).convert_dtype(DType::Bool(store)));
    for store in [BoolStore::Native, BoolStore::U8, BoolStore::U32] {
        let truths =
            Tensor::<1, Bool>::from_primitive::<Roctane>(Roctane::bool_from_data(given(store), &Default::default()));
        let data = truths.bool_not().into_data();
        assert_eq!((data.dtype(), data.iter().collect()), (DType::Bool(store), vec![false, true, false]));
    }
    let loose = TensorData::from_bytes_vec(vec![0, 2, 255], [3], DType::Bool(BoolStore::U8));
    assert_eq!(Tensor::<1, Bool>::from_data(loose, &device()).int().sum().into_scalar::<i32>(), 2);
}

#[test]
fn constructors_and_casts_agree() {
    agree(&FLOATS, |c| {
        let (device, x) = (c.device.clone(), c.specials([3, 8]));
        let on = (&device, c.dtype);
        check!(c: Tensor::<2>::zeros([2, 3], on), Tensor::<2>::ones([0, 3], on), Tensor::<2>::full([2, 3], -2.5, on));
        check!(c: Tensor::<2>::eye(3, &device), Tensor::<2, Bool>::tril_mask([3, 4], 1, &device));
        FLOATS.into_iter().for_each(|dtype| check!(c: x.clone().cast(dtype).cast(DType::F64)));
        check!(c: x.clone().int());
    });
    agree(&INTEGERS, |c| {
        let (device, x) = (c.device.clone(), c.integers([3, 8], -128..128));
        let on = (&device, c.dtype);
        check!(c: Tensor::<1, Int>::arange_step(3..100, 7, on), Tensor::<1, Int>::arange(5..5, on));
        check!(c: Tensor::<2, Int>::full([2, 3], 9, on), Tensor::<2, Int>::zeros([2, 3], on));
        INTEGERS.into_iter().for_each(|dtype| check!(c: x.clone().cast(dtype)));
    });
}

#[test]
fn flex32_is_computed_as_f32() {
    let x = Tensor::<1>::from_floats([0.1, 3.0], &device()).cast(DType::Flex32) * 2;
    assert_eq!((x.dtype(), values(x)), (DType::Flex32, vec![0.2f32.into(), 6.0]));
}

#[test]
fn random_values_follow_their_distribution_and_their_seed() {
    let device = crate::support::open(crate::support::options());
    let draw = |distribution| values(Tensor::<1>::random([4000], distribution, &device));
    let whole = |distribution| values(Tensor::<1, Int>::random([4000], distribution, &device).float());
    device.seed(3);
    let (first, second) = (draw(Distribution::Default), draw(Distribution::Default));
    device.seed(3);
    assert!(first != second && first == draw(Distribution::Default));
    let cases = [
        (first, 0.5, 1.0 / 12.0, 0.0..1.0),
        (draw(Distribution::Uniform(-4.0, 2.0)), -1.0, 3.0, -4.0..2.0),
        (draw(Distribution::Normal(5.0, 2.0)), 5.0, 4.0, -9.0..19.0),
        (draw(Distribution::Bernoulli(0.25)), 0.25, 0.1875, 0.0..1.1),
        (whole(Distribution::Uniform(-2.0, 3.0)), 0.0, 2.0, -2.0..2.1),
        (whole(Distribution::Bernoulli(0.25)), 0.25, 0.1875, 0.0..1.1),
    ];
    for (drawn, mean, variance, range) in cases {
        let moment = |power| drawn.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / 4000.0;
        assert!(moment(1).abs() < 0.08 * f64::sqrt(variance) && (moment(2) / variance - 1.0).abs() < 0.1, "{range:?}");
        assert!(drawn.iter().all(|x| range.contains(x)), "{range:?}");
    }
}
