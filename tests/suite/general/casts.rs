//! Conversions, and constructors in every type.

use roctane::{DType, Device};

use super::arrays::{Array, Case, FLOATS, INTEGERS, bytes_of, decode, encode, read_integers, upload_integers, wrap};

/// Integers at the ends of every type, and just past ties of f32 and bf16 that an f64 cannot tell from the tie.
pub fn edges(dtype: DType) -> Vec<i128> {
    let ends = [7, 8, 15, 16, 31, 32, 63].into_iter().flat_map(|bits| [(1 << bits) - 1, 1 << bits]);
    let others = [0, 1, -1, 2, 3, -7, 100, (1 << 60) + (1 << 36) + 1, -(1 << 60) - (1 << 52) - 1];
    let mut values: Vec<i128> = ends.chain(others).map(|value| wrap(value, dtype)).collect();
    values.sort_unstable();
    values.dedup();
    values
}

fn cast_floats(device: &Device, values: &[f64], dtype: DType) -> roctane::Tensor {
    device.cast(&device.tensor_from_slice(values, &[values.len()]).unwrap(), dtype).unwrap()
}

#[test]
fn integers_wrap_into_each_other_and_round_once_into_floats() {
    let device = Case::new().device;
    for from in INTEGERS {
        let values = edges(from);
        let x = upload_integers(&device, &values, from);
        for to in INTEGERS {
            let wrapped: Vec<i128> = values.iter().map(|&value| wrap(value, to)).collect();
            assert_eq!(read_integers(&device.cast(&x, to).unwrap()), wrapped, "{from} to {to}");
        }
        for (to, digits) in [(DType::F32, 24), (DType::F16, 11), (DType::BF16, 8), (DType::F64, 53)] {
            let round = |&value: &i128| {
                let unit = 1 << (128 - value.unsigned_abs().leading_zeros()).saturating_sub(digits);
                let (units, rest) = (value.div_euclid(unit), value.rem_euclid(unit));
                ((units + i128::from(2 * rest + (units & 1) > unit)) * unit) as f64
            };
            let rounded = Array { shape: vec![values.len()], values: values.iter().map(round).collect() };
            rounded.assert_is(&device.cast(&x, to).unwrap());
        }
    }
}

#[test]
fn floats_saturate_into_integers_and_round_into_each_other() {
    let mut case = Case::new();
    let mut values = vec![0.0, 0.9, -0.9, 1.5, -2.5, 127.9, 255.5, 256.0, -129.0, 4e4, 3e9, -3e9, 1e19, -1e19, 2e19];
    values.extend([1e-7, 1e300, f64::INFINITY, f64::NEG_INFINITY, f64::NAN]);
    for from in FLOATS {
        let values: Vec<f64> = values.iter().map(|&value| decode(&encode(value, from), from)).collect();
        let array = Array { shape: vec![values.len()], values };
        let x = case.upload(&array, from);
        for to in INTEGERS {
            let range = edges(to);
            let saturate = |&value: &f64| (value as i128).clamp(range[0], range[range.len() - 1]);
            let saturated: Vec<i128> = array.values.iter().map(saturate).collect();
            assert_eq!(read_integers(&case.device.cast(&x, to).unwrap()), saturated, "{from} to {to}");
        }
        FLOATS.iter().for_each(|&to| array.assert_is(&case.device.cast(&x, to).unwrap()));
    }
    for (dtype, step) in [(DType::F16, 1.0 / 1024.0), (DType::BF16, 1.0 / 128.0)] {
        let near_ties = [1.0 + step / 2.0 + 1e-12, 1.0 + 1.5 * step - 1e-12];
        assert_eq!(Array::read(&cast_floats(&case.device, &near_ties, dtype)).values, [1.0 + step; 2]);
    }
}

#[test]
fn eight_bit_floats_have_their_values_and_round_to_the_nearest_even_code() {
    let device = Case::new().device;
    for (dtype, bits, bias, last, overflow) in [(DType::F8E4M3, 3, 7, 0x7e, 0x7e), (DType::F8E5M2, 2, 15, 0x7b, 0x7c)] {
        let value = |code: u8| {
            let (exponent, fraction) = (i32::from(code >> bits), f64::from(code % (1 << bits)) / f64::from(1 << bits));
            (fraction + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) - bias)
        };
        let codes: Vec<u8> = (0..=last).collect();
        let x = device.tensor_from_bytes(&codes, &[codes.len()], dtype).unwrap();
        Array::from_fn(&[codes.len()], |at| value(at[0] as u8)).assert_is(&device.cast(&x, DType::F32).unwrap());

        let mut pairs = vec![(1e9, overflow), (f64::NEG_INFINITY, overflow | 0x80), (f64::NAN, 0x7f)];
        for code in 0..last {
            let tie = (value(code) + value(code + 1)) / 2.0;
            pairs.extend([(-value(code), code | 0x80), (tie, code + code % 2), (tie * 0.999, code)]);
            pairs.push((tie * 1.001, code + 1));
        }
        let (values, codes): (Vec<f64>, Vec<u8>) = pairs.into_iter().unzip();
        for through in [DType::F32, DType::F64] {
            assert_eq!(bytes_of(&device.cast(&cast_floats(&device, &values, through), dtype).unwrap()), codes);
        }
    }
}

#[test]
fn fills_and_ranges_of_64_bit_integers_are_exact() {
    let device = Case::new().device;
    assert_eq!(device.full(&[5], u64::MAX - 1, DType::U64).unwrap().to_vec::<u64>().unwrap(), [u64::MAX - 1; 5]);
    assert_eq!(device.full(&[2], -1e9, DType::I16).unwrap().to_vec::<i16>().unwrap(), [i16::MIN; 2]);
    let top = i64::MAX;
    let falling = device.arange(top, top - 7, -3, DType::I64).unwrap();
    assert_eq!(falling.to_vec::<i64>().unwrap(), [top, top - 3, top - 6]);
    assert_eq!(device.arange(0.5, 3.0, 0.75, DType::U8).unwrap().to_vec::<u8>().unwrap(), [0, 1, 2, 2]);
    assert!(device.arange(5, 0, 1, DType::I32).unwrap().is_empty() && device.arange(0, 5, 0, DType::I32).is_err());
}

#[test]
fn random_f64_has_its_moments_and_more_digits_than_f32() {
    let device = Case::new().device;
    let uniform = device.uniform(&[20_001], 0.0, 1.0, 3, DType::F64).unwrap();
    let normal = device.normal(&[20_001], 5.0, 2.0, 3, DType::F64).unwrap();
    for (tensor, mean, variance) in [(uniform, 0.5, 1.0 / 12.0), (normal, 5.0, 4.0f64)] {
        let values = tensor.to_vec::<f64>().unwrap();
        let moment = |power| values.iter().map(|x| ((x - mean) / variance.sqrt()).powi(power)).sum::<f64>() / 20_001.0;
        assert!(moment(1).abs() < 0.03 && (moment(2) - 1.0).abs() < 0.04);
        assert!(values.iter().all(|&x| f64::from(x as f32) != x));
    }
}
