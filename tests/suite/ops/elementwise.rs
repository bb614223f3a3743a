//! Copies, casts, pointwise arithmetic and sums.

use proptest::prelude::*;
use roctane::{Activation, Binary, DType, Interpolation, Resize, Unary, bf16, f16};

use super::reference::{self, Array, assert_close, floats};
use crate::support::{Seeded, device, is_simulated, property_config};

proptest! {
    #![proptest_config(property_config(32))]

    #[test]
    fn pointwise_ops_match_the_reference_in_any_layout(
        dtype in floats(),
        shape in [1..3usize, 1..4, 1..9, 1..20],
        [whole_runs, a_last, b_last] in any::<[bool; 3]>(),
        repeated: [bool; 4],
        factor in 1..4usize,
    ) {
        let shape = [shape[0], shape[1] * if whole_runs { 8 } else { 1 }, shape[2], shape[3]];
        let (device, mut seeded) = (device(), Seeded::new(shape[3] as u64));
        let b_shape: [usize; 4] = std::array::from_fn(|axis| if repeated[axis] { 1 } else { shape[axis] });
        let [a, b] = [shape, b_shape].map(|shape| Array::seeded(&mut seeded, &shape, dtype));
        let (x, y) = (a.upload_images(&device, dtype, a_last), b.upload_images(&device, dtype, b_last));
        let other = |at: [usize; 4]| b.at::<4>(std::array::from_fn(|axis| at[axis] % b_shape[axis]));

        assert_close(&device.binary(Binary::Add, &x, &y).unwrap(), &Array::from_fn(shape, |at| a.at(at) + other(at)));
        assert_close(&device.binary(Binary::Mul, &y, &x).unwrap(), &Array::from_fn(shape, |at| a.at(at) * other(at)));
        assert_close(&device.affine(&x, 3.0, -0.5).unwrap(), &a.clone().map(|x| 3.0 * x - 0.5));
        assert_close(&device.unary(Unary::Silu, &x).unwrap(), &a.clone().map(|x| reference::activate(Activation::Silu, x)));
        let sizes = [2, 3].map(|axis| Resize::new(shape[axis] * factor, Interpolation::Nearest));
        prop_assert_eq!(Array::download(&device.interpolate(&x, &sizes).unwrap()), reference::upsample(&a, factor));
        prop_assert!((device.sum(&x).unwrap() - a.values.iter().sum::<f64>()).abs() < 1e-9);
    }
}

#[test]
fn casts_round_to_nearest_even_and_keep_what_is_not_finite() {
    let device = device();
    let mut seeded = Seeded::new(3);
    let mut values: Vec<f32> = (0..4001).map(|_| f32::from_bits(seeded.bits() as u32 & !0xfff)).collect();
    values.extend([f32::NAN, f32::from_bits(0x7fff_ffff), f32::INFINITY, -0.0, 65_519.0, 65_520.0, 3e-8]);
    let tensor = device.tensor_from_slice(&values, &[values.len()]).unwrap();
    let halves = device.cast(&tensor, DType::F16).unwrap().to_vec::<f16>().unwrap();
    let brains = device.cast(&tensor, DType::BF16).unwrap().to_vec::<bf16>().unwrap();
    for ((&value, half), brain) in values.iter().zip(halves).zip(brains) {
        if value.is_nan() {
            assert!(half.is_nan() && brain.is_nan());
        } else {
            let expected = (f16::from_f32(value).to_bits(), bf16::from_f32(value).to_bits());
            assert_eq!((half.to_bits(), brain.to_bits()), expected, "{value:e}");
        }
    }
}

#[test]
fn every_code_of_both_8_bit_floats_widens_exactly() {
    let device = device();
    let codes: Vec<u8> = (0..=255).collect();
    for (dtype, mantissa_bits, bias) in [(DType::F8E4M3, 3, 7), (DType::F8E5M2, 2, 15)] {
        let tensor = device.tensor_from_bytes(&codes, &[256], dtype).unwrap();
        for (code, found) in (0..256).zip(device.cast(&tensor, DType::F32).unwrap().to_vec::<f32>().unwrap()) {
            let (exponent, fraction) =
                ((code & 127) >> mantissa_bits, (code as f32 / (1 << mantissa_bits) as f32).fract());
            let magnitude = match (dtype, exponent) {
                (DType::F8E4M3, _) if code & 127 == 127 => f32::NAN,
                (DType::F8E5M2, 31) if fraction > 0.0 => f32::NAN,
                (DType::F8E5M2, 31) => f32::INFINITY,
                (_, 0) => fraction * 2f32.powi(1 - bias),
                _ => (1.0 + fraction) * 2f32.powi(exponent - bias),
            };
            let expected = if code < 128 { magnitude } else { -magnitude };
            assert!(found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan(), "{dtype} {code:#x}");
        }
    }
}

/// Field report 9. The simulator would take hours over these sizes, so it only checks that the launches are legal.
#[test]
fn tensors_past_2_to_the_31_and_32_elements_are_filled_and_summed_to_their_end() {
    let device = device();
    for len in [(1 << 31) + 17, (1 << 32) + 17] {
        let job = |device: &roctane::Device| {
            let (ones, copy) = (device.ones(&[len], DType::U8)?, device.empty(&[len], DType::U8)?);
            device.copy(&device.full(&[1], 7.0, DType::U8)?, &ones.narrow(0, len - 1, 1)?)?;
            device.copy(&ones, &copy)?;
            Ok::<_, roctane::Error>((device.sum(&copy)?, device.to_vec::<u8>(&copy.narrow(0, len - 2, 2)?)?))
        };
        let plan = device.plan(job).unwrap();
        assert!(plan.peak_bytes() >= 2 * len);
        if is_simulated() {
            continue;
        }
        if plan.peak_bytes() > device.available().unwrap().bytes {
            return crate::support::skip(&format!("{} bytes of device memory", plan.peak_bytes()));
        }
        assert_eq!(device.run(&plan, job).unwrap(), ((len + 6) as f64, vec![1, 7]));
    }
}
