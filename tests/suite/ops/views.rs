//! Views.

use proptest::prelude::*;
use roctane::DType;

use super::reference::Array;
use crate::support::{device, property_config};

proptest! {
    #![proptest_config(property_config(64))]

    #[test]
    fn a_reshape_of_any_view_keeps_the_order_of_elements_or_is_refused(
        shape in [1..5usize, 2..5, 1..5],
        order in Just(vec![0, 1, 2]).prop_shuffle(),
        start in 0..2usize,
        split in 0..4usize,
    ) {
        let array = Array::from_fn(shape, |[a, b, c]| (100 * a + 10 * b + c) as f64);
        let stored = array.upload_in_order::<3>(&device(), DType::F32, order[..].try_into().unwrap());
        let view = stored.narrow(1, start, shape[1] - start).unwrap();
        let [a, b, c] = [shape[0], shape[1] - start, shape[2]];
        let expected = Array::from_fn([a, b, c], |[a, b, c]| array.at([a, b + start, c]));
        prop_assert_eq!(&Array::download(&view), &expected);

        let target = [vec![a * b, c], vec![a, b * c], vec![c, 1, b, a], vec![a, 1, b, c]][split].clone();
        match view.reshape(&target) {
            Ok(reshaped) => prop_assert_eq!(Array::download(&reshaped).values, expected.values),
            Err(_) => prop_assert!(!view.is_contiguous() && split != 3),
        }
    }
}

#[test]
fn views_that_leave_the_tensor_are_refused() {
    let tensor = device().zeros(&[2, 3], DType::F32).unwrap();
    for view in [
        tensor.narrow(1, 2, 2),
        tensor.narrow(1, usize::MAX, 2),
        tensor.narrow(2, 0, 1),
        tensor.permute(&[0, 0]),
        tensor.reshape(&[7]),
        tensor.reshape(&[usize::MAX, 2]),
        tensor.broadcast_to(&[4, 3]),
    ] {
        assert!(view.is_err());
    }
}
