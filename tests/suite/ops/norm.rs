//! GroupNorm and its statistics.

use proptest::prelude::*;
use roctane::{Activation, DType};

use super::reference::{self, Array, activations, assert_close, floats};
use crate::support::{Seeded, device, property_config, relative_error};

proptest! {
    #![proptest_config(property_config(24))]

    #[test]
    fn group_norm_and_its_activation_match_the_reference(
        dtype in floats(),
        [images, groups, group_channels, height, width] in [1..3usize, 1..5, 1..9, 1..40, 2..30],
        activation in activations(),
        channels_last: bool,
    ) {
        let (device, mut seeded, channels) = (device(), Seeded::new(height as u64), groups * group_channels);
        let input = Array::seeded(&mut seeded, &[images, channels, height, width], dtype);
        let [weight, bias] = [(); 2].map(|()| Array::seeded(&mut seeded, &[channels], dtype));
        let expected = reference::group_norm(&input, groups, &weight, &bias, 1e-3);
        let [weight, bias] = [weight, bias].map(|array| array.upload(&device, dtype));
        let input = input.upload_images(&device, dtype, channels_last);
        let output = device.group_norm(&input, groups, &weight, &bias, 1e-3, activation).unwrap();
        assert_close(&output, &expected.map(|x| reference::activate(activation, x)));
    }
}

fn identity(channels: usize) -> [Array; 2] {
    [1.0, 0.0].map(|value| Array::from_fn([channels], |_| value))
}

#[test]
fn a_mean_a_thousand_times_the_deviation_costs_no_variance() {
    let device = device();
    let input = Array::seeded(&mut Seeded::new(1), &[1, 4, 50, 50], DType::F32).map(|x| x + 1e3).rounded(DType::F32);
    let [weight, bias] = identity(4);
    let expected = reference::group_norm(&input, 1, &weight, &bias, 0.0);
    let [input, weight, bias] = [input, weight, bias].map(|array| array.upload(&device, DType::F32));
    let output = device.group_norm(&input, 1, &weight, &bias, 0.0, Activation::Identity).unwrap();
    // The mean itself rounds at 6e-5. A sum of squares in f32 would be wrong by a tenth.
    assert!(relative_error(&Array::download(&output).values, &expected.values) < 5e-4);
}

#[test]
fn moments_of_a_dark_and_a_bright_part_merge_into_those_of_the_whole() {
    let device = device();
    let noise = Array::seeded(&mut Seeded::new(2), &[2, 8, 9, 5], DType::F32);
    let input =
        Array::from_fn([2, 8, 9, 5], |at| noise.at(at) + if at[2] < 2 { -4.0 } else { 4.0 }).rounded(DType::F32);
    let [weight, bias] = identity(8);
    let expected = reference::group_norm(&input, 2, &weight, &bias, 0.0);
    let [input, weight, bias] = [input, weight, bias].map(|array| array.upload(&device, DType::F32));
    let part = |start, len| device.moments(&input.narrow(2, start, len).unwrap(), 2).unwrap();
    let norm = device.norm(&device.merge_moments(&part(0, 2), &part(2, 7)).unwrap(), &weight, &bias, 0.0).unwrap();
    assert_close(&device.normalize(&input, &norm, Activation::Identity).unwrap(), &expected);
}

#[test]
fn a_variance_that_overflows_gives_nan_and_not_a_flat_picture() {
    let device = device();
    let input = Array::from_fn([1, 1, 2, 2], |[.., x]| if x == 0 { 1e30 } else { -1e30 }).upload(&device, DType::F32);
    let [weight, bias] = identity(1).map(|array| array.upload(&device, DType::F32));
    let output = device.group_norm(&input, 1, &weight, &bias, 1e-6, Activation::Silu).unwrap();
    assert!(output.to_vec::<f32>().unwrap().iter().all(|value| value.is_nan()));
}
