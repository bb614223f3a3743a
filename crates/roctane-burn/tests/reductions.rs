//! Reductions, scans, sorting and matrix products.

use burn::prelude::*;
use burn::tensor::DType;

use crate::support::{FLOATS, INTEGERS, agree, device};

#[test]
fn reductions_of_floats_agree_on_nan_and_ties_too() {
    agree(&FLOATS, |c| {
        for x in [c.floats([3, 4, 5]), c.specials([4, 3, 5]), c.floats([3, 5, 3]).round() + 0] {
            each!(c, x: sum(), mean(), max(), min(), max_abs(), any(), all());
            check!(c: x.clone().sum_dims(&[0, 2]), x.clone().mean_dims(&[1, 2]));
            for axis in 0..3 {
                c.label = format!("axis {axis}");
                each!(c, x: sum_dim(axis), mean_dim(axis), prod_dim(axis), max_dim(axis), min_dim(axis), argmax(axis));
                each!(c, x: argmin(axis), max_abs_dim(axis), any_dim(axis), all_dim(axis), var(axis), cumsum(axis));
                each!(c, x: cumprod(axis), cummin(axis), cummax(axis), sort(axis), sort_descending(axis), topk(2, axis));
                let (greatest, least) = (x.clone().max_dim_with_indices(axis), x.clone().min_dim_with_indices(axis));
                check!(c: greatest.0, greatest.1, least.0, least.1);
                // Equal elements may come in any order, so the places are checked by what they hold.
                let (sorted, top) = (x.clone().sort_with_indices(axis), x.clone().topk_with_indices(2, axis));
                check!(c: sorted.0, x.clone().gather(axis, sorted.1), top.0, x.clone().gather(axis, top.1));
                check!(c: x.clone().gather(axis, x.clone().argsort_descending(axis)));
                check!(c: x.clone().gather(axis, x.clone().argtopk(2, axis)));
            }
        }
        let (few, long) = (c.floats([2, 3]) - 2, c.floats([2, 5000]));
        each!(c, few: prod());
        each!(c, long: mean(), sum_dim(1), argmax(1), sort(1), cummax(1), all());
    });
}

#[test]
fn reductions_of_nothing_agree() {
    agree(&[DType::F32, DType::BF16], |c| {
        let x = c.floats([2, 0, 3]);
        each!(c, x: sum(), prod(), mean(), any(), all(), sum_dim(1), prod_dim(1), mean_dim(1), any_dim(1), all_dim(1));
        each!(c, x: sum_dim(0), max_dim(2), argmax(2), cumsum(1), sort(1), argsort(2));
    });
}

#[test]
fn reductions_of_integers_and_truth_values_agree() {
    agree(&INTEGERS, |c| {
        let (x, truths) = (c.integers([3, 4, 3], -2..4), c.truths([3, 2, 4]));
        each!(c, x: sum(), max(), min(), max_abs(), any(), all());
        each!(c, truths: any(), all());
        for axis in 0..3 {
            each!(c, x: sum_dim(axis), prod_dim(axis), max_dim(axis), min_dim(axis), argmax(axis), argmin(axis));
            each!(c, x: cumsum(axis), cumprod(axis), cummin(axis), cummax(axis), sort(axis), topk(2, axis));
            each!(c, x: any_dim(axis), all_dim(axis));
            each!(c, truths: any_dim(axis), all_dim(axis));
            check!(c: x.clone().gather(axis, x.clone().argsort(axis)), x.clone().max_dim_with_indices(axis).0);
        }
    });
    agree(&INTEGERS[..4], |c| {
        let x = c.integers([2, 3], -9..9);
        each!(c, x: mean(), mean_dim(1), prod(), neg());
    });
}

#[test]
fn places_among_narrow_integers_are_not_cut_to_their_type() {
    let x = Tensor::<1, Int>::zeros([300], (&device(), DType::I8)).slice_fill(290..291, 1);
    assert_eq!(x.clone().argmax(0).into_scalar::<i64>(), 290);
    assert_eq!(x.argsort_descending(0).slice(0..1).into_scalar::<i64>(), 290);
}

#[test]
fn matrix_products_agree_and_broadcast() {
    agree(&FLOATS, |c| {
        let shapes = [
            [[2, 1, 19, 33], [1, 3, 33, 21]],
            [[1, 2, 1, 16], [1, 2, 16, 1]],
            [[3, 1, 2, 24], [1, 1, 24, 8]],
            [[1, 1, 3, 0], [1, 1, 0, 2]],
            [[1, 1, 0, 3], [1, 1, 3, 2]],
        ];
        for [left, right] in shapes {
            let (a, b) = (c.floats(left), c.floats(right));
            each!(c, a: matmul(b));
        }
    });
    agree(&[DType::I32, DType::I64], |c| {
        let (a, b) = (c.integers([2, 5, 7], -99..99), c.integers([1, 7, 3], -99..99));
        each!(c, a: matmul(b));
    });
}
