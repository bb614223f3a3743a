//! Matrix products.

use proptest::prelude::*;
use roctane::DType;

use super::reference::{self, Array, assert_close, floats};
use crate::support::{Seeded, device, property_config};

proptest! {
    #![proptest_config(property_config(24))]

    #[test]
    fn products_of_any_size_and_layout_match_the_reference(
        dtype in floats(),
        batches in prop::sample::select(&[[1, 1], [3, 1], [1, 2], [2, 2]][..]),
        [m, k, n] in [1..150usize, 1..100, 1..150],
        [whole_runs, a_transposed, b_transposed] in any::<[bool; 3]>(),
    ) {
        let [k, n] = [k, n].map(|extent| if whole_runs { extent.next_multiple_of(8) } else { extent });
        let (device, mut seeded) = (device(), Seeded::new(m as u64));
        let [a, b] = [[batches[0], m, k], [batches[1], k, n]].map(|shape| Array::seeded(&mut seeded, &shape, dtype));
        let upload = |array: &Array, transposed| array.upload_in_order(&device, dtype, if transposed { [0, 2, 1] } else { [0, 1, 2] });
        assert_close(&device.matmul(&upload(&a, a_transposed), &upload(&b, b_transposed)).unwrap(), &reference::matmul(&a, &b));
    }
}

proptest! {
    #![proptest_config(property_config(16))]

    #[test]
    fn a_few_rows_times_a_layers_weights_need_no_workspace(
        dtype in floats(),
        batches in prop::sample::select(&[[1, 1], [3, 1], [1, 2], [2, 2]][..]),
        [m, runs, n] in [prop_oneof![1..2usize, 1..33usize].boxed(), (1..40usize).boxed(), (1..70usize).boxed()],
    ) {
        let (device, mut seeded, k) = (device(), Seeded::new(n as u64), 16 * runs);
        let [a, b] = [[batches[0], m, k], [batches[1], k, n]].map(|shape| Array::seeded(&mut seeded, &shape, dtype));
        let (rows, weights) = (a.upload(&device, dtype), b.upload_in_order(&device, dtype, [0, 2, 1]));
        let product = device.matmul(&rows, &weights).unwrap();
        assert_close(&product, &reference::matmul(&a, &b));
        let peak = device.plan(|device| device.matmul(&rows, &weights)).unwrap().peak_bytes();
        assert_eq!(peak, (product.len() * dtype.size()).next_multiple_of(roctane::ALIGNMENT));
    }
}

#[test]
fn a_product_over_nothing_is_zero_and_a_mismatch_is_refused() {
    let device = device();
    let ones = |shape: &[usize]| device.ones(shape, DType::F32).unwrap();
    assert_eq!(device.matmul(&ones(&[2, 0]), &ones(&[0, 3])).unwrap().to_vec::<f32>().unwrap(), [0.0; 6]);
    assert!(device.matmul(&ones(&[2, 3]), &ones(&[4, 5])).unwrap_err().to_string().contains("do not multiply"));
}
