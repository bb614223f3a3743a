//! Weights in fp8, with rows of 16 bits or of fp8 too.

use roctane::DType::{self, BF16, F8E4M3, F8E5M2, F16, F32};
use roctane::{Device, DeviceOptions, Ending, MatmulPolicy, Quantized, Tensor, Unary};
use roctane_sim::{DeviceSpec, Machine};
use rstest::rstest;

use super::layers::times_transpose;
use crate::ops::reference::{Array, FLOATS, assert_close};
use crate::support::{Seeded, assert_clean, device, machine, options, options_on, relative_error, sim};

/// By the Open Compute Project's definition.
fn value(code: u8, dtype: DType) -> f64 {
    let (bits, bias) = if dtype == F8E4M3 { (3, 7) } else { (2, 15) };
    let (exponent, fraction) = (i32::from(code & 127) >> bits, f64::from(code % (1 << bits)) / f64::from(1 << bits));
    let magnitude = match (dtype, code & 127) {
        (F8E5M2, 0x7c) => f64::INFINITY,
        (F8E5M2, 0x7d..) | (_, 0x7f) => f64::NAN,
        _ if exponent == 0 => fraction * 2f64.powi(1 - bias),
        _ => (1.0 + fraction) * 2f64.powi(exponent - bias),
    };
    if code < 128 { magnitude } else { -magnitude }
}

/// `[lines, depth]` codes of up to about 2, zeros of both signs and subnormals among them, and their values.
pub fn matrix(device: &Device, dtype: DType, lines: usize, depth: usize) -> (Tensor, Array) {
    let mut seeded = Seeded::new(5);
    let codes: Vec<u8> = (0..lines * depth).map(|_| seeded.below(256) as u8 & 0xbf).collect();
    let values = Array { shape: vec![lines, depth], values: codes.iter().map(|&code| value(code, dtype)).collect() };
    (device.tensor_from_bytes(&codes, &[lines, depth], dtype).unwrap(), values)
}

fn scales(device: &Device, count: usize) -> (Tensor, Vec<f32>) {
    let values: Vec<f32> = (0..count).map(|line| 0.3 + line as f32 / 67.0).collect();
    (device.tensor_from_slice(&values, &[count, 1]).unwrap(), values)
}

fn scaled(values: &Array, scales: &[f32]) -> Array {
    Array::from_fn(values.extents(), |[line, k]| values.at([line, k]) * f64::from(scales[line % scales.len()]))
}

fn rounding(options: DeviceOptions) -> Device {
    Device::open(options.fp8_activations(true)).unwrap()
}

/// Each line has one code, and each row picks one place, so a product is a weight as the kernel saw it.
#[rstest]
fn every_code_is_scaled_and_rounded_as_widening_first_would(
    #[values((F8E4M3, BF16), (F8E5M2, F16))] (stored, dtype): (DType, DType),
    #[values(device(), sim("gfx942"))] device: Device,
) {
    let bytes: Vec<u8> = (0..256 * 128).map(|at| if at % 128 == at / 128 % 2 { (at / 128) as u8 } else { 0 }).collect();
    let codes = device.tensor_from_bytes(&bytes, &[256, 128], stored).unwrap();
    let (scale, factors) = scales(&device, 256);
    let weights = Quantized::fp8(&codes).scale(&scale);
    let exact = Array::from_fn([256], |[code]| value(code as u8, stored) * f64::from(factors[code]));
    let expected = exact.rounded(F32).rounded(dtype).values;
    let check = |found: &dyn Fn(usize) -> f64, what: &str| {
        for (code, &expected) in expected.iter().enumerate() {
            // RDNA3's matrix unit loses a bit far below those of a 16-bit type, even of a zero.
            let is_equal = found(code) == expected || (found(code) - expected).abs() < 1e-30;
            assert!(is_equal || found(code).is_nan() && expected.is_nan(), "{what}: {code:#x} is {}", found(code));
        }
    };
    let plain = Array::download(&device.widen(weights, dtype).unwrap());
    check(&|code| plain.at([code, code % 2]), "widened");
    for rows in [1, 9] {
        let picks = Array::from_fn([rows, 128], |[_, k]| f64::from(k < 2)).upload(&device, dtype);
        let product = Array::download(&device.quantized_matmul_ending(&picks, weights, Ending::new()).unwrap());
        check(&|code| product.at([rows - 1, code]), &format!("{rows} rows"));
    }
}

#[rstest]
fn any_depth_and_either_kind_of_scale_multiply_in_every_type(
    #[values(64, 37)] depth: usize,
    #[values(1, 11)] count: usize,
) {
    let device = device();
    let ((codes, values), (scale, factors)) = (matrix(&device, F8E4M3, 11, depth), scales(&device, count));
    for dtype in FLOATS {
        let rows = Array::seeded(&mut Seeded::new(1), &[3, depth], dtype);
        let weights = Quantized::fp8(&codes).scale(&scale);
        let product = device.quantized_matmul_ending(&rows.upload(&device, dtype), weights, Ending::new()).unwrap();
        assert_close(&product, &times_transpose(&rows, &scaled(&values, &factors).rounded(dtype)));
    }
}

/// The nearest of E4M3's values, under the power of two that brings the largest to between 128 and 256.
fn in_fp8(rows: &Array) -> Array {
    let scale = rows.values.iter().fold(0.0, |peak: f64, x| peak.max(x.abs())).log2().floor().exp2() / 128.0;
    rows.clone().map(|x| {
        let step = ((x / scale).abs().log2().floor().max(-6.0) - 3.0).exp2() * scale;
        (x / step).round_ties_even() * step
    })
}

/// Multiplies with a bias and a ReLU, and gives the error against rows that were not rounded.
fn check_rounded_rows(device: &Device, dtype: DType, [rows, depth, lines]: [usize; 3], scale_count: usize) -> f64 {
    let ((codes, values), (scale, factors)) = (matrix(device, F8E4M3, lines, depth), scales(device, scale_count));
    let input = Array::seeded(&mut Seeded::new(2), &[rows, depth], dtype).map(|x| x * 64.0);
    let bias = Array::seeded(&mut Seeded::new(3), &[lines], dtype);
    let (weights, row) = (Quantized::fp8(&codes).scale(&scale), bias.upload(device, dtype));
    let ending = Ending::new().bias(&row).activation(Unary::Relu);
    let actual = device.quantized_matmul_ending(&input.upload(device, dtype), weights, ending).unwrap();
    let [rounded, exact] = [&in_fp8(&input), &input].map(|input| {
        let product = times_transpose(input, &scaled(&values, &factors));
        Array::from_fn([rows, lines], |[row, line]| (product.at([row, line]) + bias.at([line])).max(0.0))
    });
    assert_close(&actual, &rounded);
    relative_error(&Array::download(&actual).values, &exact.values)
}

#[rstest]
#[case("gfx1201", F16, 1)]
#[case("gfx1201", BF16, 48)]
#[case("gfx942", BF16, 1)]
#[case("gfx950", BF16, 48)]
fn rows_are_rounded_to_fp8_where_asked(#[case] chip: &str, #[case] dtype: DType, #[case] scale_count: usize) {
    let error = check_rounded_rows(&rounding(options_on(&machine(&[chip]), 0)), dtype, [35, 288, 48], scale_count);
    assert!((0.015..0.035).contains(&error), "{error}");
}

#[rstest]
fn a_library_multiplies_fp8_by_fp8(#[values(F16, BF16)] dtype: DType) {
    let simulated = machine(&["gfx1201"]);
    let options = if crate::support::is_simulated() { options_on(&simulated, 0) } else { options() };
    let error = check_rounded_rows(&rounding(options.matmul_policy(MatmulPolicy::Vendor)), dtype, [35, 96, 48], 1);
    assert!((0.015..0.035).contains(&error), "{error}");
    assert_eq!(simulated.counts().kernel("hipblaslt_matmul").launches > 0, crate::support::is_simulated());
    assert_clean(&simulated);
}

#[rstest]
fn a_nan_among_the_weights_or_an_overflow_among_the_rows_spoils_only_its_own_results(
    #[values("gfx1201", "gfx942")] chip: &str,
) {
    let device = rounding(options_on(&machine(&[chip]), 0));
    let bytes: Vec<u8> = (0..3 * 32).map(|at| if at == 40 { 0xff } else { 0x38 }).collect();
    let codes = device.tensor_from_bytes(&bytes, &[3, 32], F8E4M3).unwrap();
    let rows =
        Array::from_fn([33, 32], |place| if place == [7, 3] { f64::INFINITY } else { 0.5 }).upload(&device, BF16);
    let found = Array::download(&device.quantized_matmul_ending(&rows, Quantized::fp8(&codes), Ending::new()).unwrap());
    for (at, value) in found.values.into_iter().enumerate() {
        assert!(if at / 3 == 7 || at % 3 == 1 { value.is_nan() } else { value == 16.0 }, "{at} is {value}");
    }
}

#[test]
fn rows_keep_16_bits_unless_asked_and_on_a_chip_whose_fp8_is_missing_or_wrong() {
    let foreign = Machine::new([DeviceSpec::new("gfx1201").unwrap().foreign_matrix_layout()]);
    for (simulated, asked) in [(machine(&["gfx1201"]), false), (machine(&["gfx1100"]), true), (foreign, true)] {
        let device = Device::open(options_on(&simulated, 0).fp8_activations(asked)).unwrap();
        let (codes, values) = matrix(&device, F8E4M3, 5, 32);
        let rows = Array::seeded(&mut Seeded::new(1), &[33, 32], BF16);
        let product =
            device.quantized_matmul_ending(&rows.upload(&device, BF16), Quantized::fp8(&codes), Ending::new());
        assert_close(&product.unwrap(), &times_transpose(&rows, &values));
        assert_eq!(simulated.counts().kernel("round_rows").launches, 0);
    }
}
