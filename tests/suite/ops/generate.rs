//! Constructors.

use proptest::prelude::*;
use roctane::DType;

use super::reference::{Array, floats};
use crate::support::{device, device_on, machine, property_config};

proptest! {
    #![proptest_config(property_config(24))]

    #[test]
    fn fills_and_ranges_have_every_element_right(dtype in floats(), len in 0..3000usize, start in -9..9i32) {
        let (device, start) = (device(), f64::from(start));
        let full = device.full(&[len], start / 4.0, dtype).unwrap();
        prop_assert_eq!(Array::download(&full), Array::from_fn([len], |_| start / 4.0));
        let range = device.arange(start, start - 0.25 * len as f64, -0.25, dtype).unwrap();
        prop_assert_eq!(Array::download(&range), Array::from_fn([len], |[i]| start - 0.25 * i as f64).rounded(dtype));
    }

    #[test]
    fn uniform_values_stay_in_range_and_follow_from_the_seed_alone(dtype in floats(), len in 20..3000usize, seed: u64) {
        let draw = |len, seed| Array::download(&device().uniform(&[len], -1.0, 3.0, seed, dtype).unwrap()).values;
        let values = draw(len, seed);
        prop_assert!(values.iter().all(|value| (-1.0..3.0).contains(value)));
        prop_assert_eq!(&values[..], &draw(len + 5, seed)[..len]);
        prop_assert_ne!(values, draw(len, seed ^ 1 << 40));
    }
}

/// The first known answer of Philox4x32-10 (Salmon and others, 2011), for a counter and a key of zero.
#[test]
fn the_generator_is_philox() {
    let values = device().uniform(&[4], 0.0, 1.0, 0, DType::F32).unwrap().to_vec::<f32>().unwrap();
    for (value, word) in values.into_iter().zip([0x6627_e8d5_u32, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]) {
        assert!((f64::from(value) - f64::from(word) / 2f64.powi(32)).abs() < 2e-7, "{value} for {word:#x}");
    }
}

#[test]
fn normal_values_have_the_mean_the_deviation_and_the_tails_asked_for() {
    let values = Array::download(&device().normal(&[100_001], 2.0, 3.0, 7, DType::F32).unwrap()).values;
    let moment = |power| values.iter().map(|x| ((x - 2.0) / 3.0).powi(power)).sum::<f64>() / values.len() as f64;
    for (power, expected, margin) in [(1, 0.0, 0.015), (2, 1.0, 0.02), (3, 0.0, 0.05), (4, 3.0, 0.15)] {
        assert!((moment(power) - expected).abs() < margin, "moment {power} is {}", moment(power));
    }
}

#[test]
fn constructors_copy_nothing_from_the_host() {
    let machine = machine(&["gfx1100"]);
    let device = device_on(&machine);
    let before = machine.counts().uploads;
    let tensors = [
        device.ones(&[9], DType::F16),
        device.arange(0.0, 9.0, 1.0, DType::F32),
        device.normal(&[9], 0.0, 1.0, 1, DType::BF16),
    ];
    device.synchronize().unwrap();
    assert!(tensors.iter().all(Result::is_ok));
    assert_eq!(machine.counts().uploads, before);
}
