//! Views, slices, gathering and scattering, for every kind of tensor.

use burn::prelude::*;
use burn::tensor::kind::Basic;
use burn::tensor::ops::PadMode;
use burn::tensor::{DType, IndexingUpdateOp};

use crate::support::{Case, FLOATS, INTEGERS, agree, device, values};

const UPDATES: [IndexingUpdateOp; 5] = [
    IndexingUpdateOp::Add,
    IndexingUpdateOp::Mul,
    IndexingUpdateOp::Min,
    IndexingUpdateOp::Max,
    IndexingUpdateOp::Assign,
];

fn moves<K: Basic>(c: &mut Case, make: fn(&mut Case, [usize; 3]) -> Tensor<3, K>, updates: &[IndexingUpdateOp]) {
    let (x, other, empty) = (make(c, [3, 4, 6]), make(c, [3, 2, 6]), make(c, [3, 0, 6]));
    each!(c, x: transpose(), swap_dims(0, 2), permute([1, 2, 0]), flip([0, 2]), reshape([6, 12]), reshape([2, 6, 6]));
    each!(c, x: repeat_dim(1, 3), repeat_dim(2, 0), roll_dim(2, 2), slice(s![1.., ..;2, 1..5]), slice(s![..;-1, 1..3]));
    each!(c, x: slice(s![.., 0..4;-3, -5..;-2]), slice(s![2..2]), slice(s![.., .., ..;9]));
    each!(c, empty: reshape([18, 0]), flip([1]), permute([2, 0, 1]), repeat_dim(0, 2));
    check!(c: x.clone().narrow(1, 2, 1).expand([2, 3, 5, 6]), x.clone().unfold::<4, _>(2, 3, 2));
    check!(c: x.clone().unfold::<4, _>(1, 4, 3), x.clone().unfold::<4, _>(1, 2, 1).reshape([9, 12]));
    check!(c: Tensor::cat(vec![x.clone(), empty, other.clone()], 1), Tensor::stack::<4>(vec![x.clone(); 2], 3));
    each!(c, x: slice_assign(s![.., 1..3], other), slice_assign(s![..;-1, ..;2], other));
    each!(c, x: slice_assign(s![.., ..;-2, ..;-1], other));
    check!(c: x.clone().slice_assign(s![.., 1..], x.clone().slice(s![.., ..3])));
    check!(c: x.clone().narrow(1, 0, 1).expand([3, 4, 6]).slice_assign(s![.., 1..3], other));

    let mask = c.truths([3, 4, 6]);
    each!(c, x: mask_select(mask));
    for axis in 0..3 {
        let (mut shape, bound) = (x.dims(), x.dims()[axis]);
        shape[axis] = 7;
        let (each, line, none, source) =
            (c.indices(shape, bound), c.indices([7], bound), c.indices([0], 1), make(c, shape));
        each!(c, x: gather(axis, each), select(axis, line), select(axis, none));
        for update in updates {
            c.label = format!("axis {axis} {update:?}");
            check!(c: x.clone().scatter(axis, each.clone(), source.clone(), *update));
            check!(c: x.clone().select_assign(axis, line.clone(), source.clone(), *update));
        }
    }
    // None of that may have written to what was only lent.
    check!(c: x);
}

#[test]
fn floats_move_as_on_the_cpu() {
    agree(&FLOATS, |c| moves(c, Case::floats, &UPDATES));
}

#[test]
fn integers_move_as_on_the_cpu() {
    agree(&INTEGERS, |c| {
        moves(c, |c, shape| c.integers(shape, -1..3), &[UPDATES[0], UPDATES[2], UPDATES[3], UPDATES[4]])
    });
}

#[test]
fn truth_values_move_as_on_the_cpu() {
    agree(&[DType::I32], |c| moves(c, Case::truths, &UPDATES[..1]));
}

#[test]
fn coordinates_gather_and_scatter_as_on_the_cpu() {
    agree(&FLOATS, |c| {
        let (x, pairs, triples) = (c.floats([3, 4, 5]), c.indices([6, 2], 3), c.indices([2, 4, 3], 3));
        check!(c: x.clone().gather_nd::<2, 2>(pairs.clone()), x.clone().gather_nd::<3, 2>(triples.clone()));
        for update in UPDATES {
            let (rows, elements) = (c.floats([6, 5]), c.floats([2, 4]));
            each!(c, x: scatter_nd(pairs, rows, update), scatter_nd(triples, elements, update));
        }
    });
    agree(&[DType::I32, DType::I64], |c| {
        let (x, pairs, rows) = (c.integers([3, 4, 5], -9..9), c.indices([6, 2], 3), c.integers([6, 5], -9..9));
        check!(c: x.clone().gather_nd::<2, 2>(pairs.clone()), x.scatter_nd(pairs, rows, IndexingUpdateOp::Add));
    });
}

#[test]
fn padding_and_searching_agree() {
    agree(&[DType::F32, DType::BF16], |c| {
        let x = c.floats([2, 4, 5]);
        for mode in [PadMode::Constant(1.5), PadMode::Reflect, PadMode::Edge] {
            each!(c, x: pad((1, 2, 3, 0), mode));
        }
        for mask in [c.truths([3, 4, 5]), c.truths([2, 0, 2]), x.clone().greater_elem(9), c.truths([3, 30, 31])] {
            each!(c, mask: argwhere());
        }
        let classes = c.indices([7], 4);
        check!(c: classes.one_hot::<2>(4));
    });
}

#[test]
fn a_tensor_that_is_handed_over_is_written_in_place_and_a_shared_one_is_not() {
    let x = Tensor::<1>::from_floats([1.0, 2.0, 3.0], &device());
    assert!(x.can_mut());
    let view = x.clone().slice(1..);
    assert!(!x.can_mut() && !view.can_mut());
    assert_eq!(values(x.mul_scalar(2).neg().slice_fill(2..3, 9.0)), [-2.0, -4.0, 9.0]);
    assert_eq!(values(view.clone()), [2.0, 3.0]);
    assert_eq!(values(view.reshape([2, 1]).expand([2, 2]) + 1), [3.0, 3.0, 4.0, 4.0]);
}
