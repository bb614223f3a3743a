//! Products with small weights. These are those of GGUF's blocks.

mod blocks;
mod fp8;
mod layers;

use proptest::prelude::*;
use roctane::BlockFormat::{self, *};
use roctane::{DType, Device, MatmulPolicy, Tensor};

use self::blocks::matrix;
use super::reference::{self, Array, assert_close, floats};
use crate::support::{Seeded, device, property_config, relative_error, sim};

/// The product on the device, and the exact one.
fn product(device: &Device, format: BlockFormat, dtype: DType, [rows, lines, blocks]: [usize; 3]) -> (Tensor, Array) {
    let (tensor, weights) = matrix(device, format, lines, blocks);
    let depth = weights.shape[1];
    let input = Array::seeded(&mut Seeded::new(1), &[1, rows, depth], dtype);
    let exact = reference::matmul(&input, &Array::from_fn([1, depth, lines], |[_, k, line]| weights.at([line, k])));
    let input = input.upload_in_order(device, dtype, [0, 1 + rows % 2, 2 - rows % 2]).reshape(&[rows, depth]).unwrap();
    (device.quantized_matmul(&input, &tensor, format).unwrap(), Array { shape: vec![rows, lines], ..exact })
}

#[test]
fn every_format_expands_exactly_and_multiplies_one_row_or_several() {
    let device = device();
    for &format in BlockFormat::ALL {
        let (blocks, values) = matrix(&device, format, 5, 3);
        for dtype in reference::FLOATS {
            let expanded = Array::download(&device.dequantize(&blocks, format, dtype).unwrap());
            assert_eq!(expanded, values.clone().rounded(DType::F32).rounded(dtype), "{format:?} as {dtype}");
        }
        for rows in [1, 6] {
            let (actual, exact) = product(&device, format, DType::F32, [rows, 7, 5]);
            assert_close(&actual, &exact);
        }
    }
}

proptest! {
    #![proptest_config(property_config(24))]

    #[test]
    fn products_of_any_size_and_type_match_the_reference(
        format in prop::sample::select(&[Q4_0, Q4K, Q6K][..]),
        dtype in floats(),
        sizes in [1..64usize, 1..70, 1..4],
    ) {
        let device = device();
        let (actual, exact) = product(&device, format, dtype, sizes);
        let through_bf16 = dtype == DType::F32 && sizes[0] > 32;
        assert_close(&if through_bf16 { device.cast(&actual, DType::BF16).unwrap() } else { actual }, &exact);
    }
}

#[test]
fn a_wave_of_64_lanes_multiplies_and_a_chip_with_no_matrix_unit_keeps_f32() {
    for rows in [3, 40] {
        let (actual, exact) = product(&sim("gfx906"), Q5K, DType::F32, [rows, 9, 5]);
        assert_close(&actual, &exact);
    }
}

#[test]
fn a_large_matrix_is_expanded_a_part_at_a_time() {
    // A library's stand-in multiplies faster than a simulated kernel.
    let device = sim("gfx1030").with_matmul_policy(MatmulPolicy::Vendor);
    let (few, _) = matrix(&device, Q4_0, 3, 128);
    let (input, lines) = (device.uniform(&[33, 4096], -1.0, 1.0, 1, DType::F16).unwrap(), 4200);
    let many = device.contiguous(&few.broadcast_to(&[lines / 3, 3, 128 * 18]).unwrap()).unwrap();
    let many = many.reshape(&[lines, 128 * 18]).unwrap();
    let peak = device.plan(|device| device.quantized_matmul(&input, &many, Q4_0)).unwrap().peak_bytes();
    assert!(peak < lines * 4096 * 2 * 9 / 8, "{peak}");

    let [part, whole] =
        [few, many].map(|blocks| Array::download(&device.quantized_matmul(&input, &blocks, Q4_0).unwrap()));
    let repeated = Array::from_fn([33, lines], |[row, line]| part.at([row, line % 3]));
    assert_eq!(relative_error(&whole.values, &repeated.values), 0.0);
}

#[test]
fn long_lines_take_several_turns_and_a_row_has_the_same_bits_among_few_others() {
    let device = device();
    for (format, blocks) in [(Q4K, 35), (Q4_0, 131)] {
        let (actual, exact) = product(&device, format, DType::F32, [3, 70, blocks]);
        assert_close(&actual, &exact);
        let (first, _) = product(&device, format, DType::F32, [1, 70, blocks]);
        assert_eq!(first.to_vec::<f32>().unwrap(), actual.to_vec::<f32>().unwrap()[..70]);
    }
}

#[test]
fn each_row_takes_the_matrix_chosen_for_it_and_a_choice_out_of_range_is_an_error() {
    let device = device();
    let (blocks, weights) = matrix(&device, Q4K, 3 * 5, 1);
    let (input, choices) = (Array::seeded(&mut Seeded::new(2), &[4, 256], DType::F32), [2i64, 0, 2, 1]);
    let exact = Array::from_fn([4, 5], |[row, line]| {
        (0..256).map(|k| input.at([row, k]) * weights.at([choices[row] as usize * 5 + line, k])).sum()
    });
    let (input, blocks) = (input.upload(&device, DType::F32), blocks.reshape(&[3, 5, 144]).unwrap());
    let product = |choices: [i64; 4]| {
        let choices = device.tensor_from_slice(&choices, &[4]).unwrap();
        device.quantized_matmul_chosen(&input, &blocks, Q4K, &choices).unwrap()
    };
    assert_close(&product(choices), &exact);
    assert!(matches!(product([0, 3, 0, 0]).to_vec::<f32>(), Err(roctane::Error::IndexOutOfRange { index: 3, .. })));
}

#[test]
fn misaligned_blocks_are_read_and_partial_ones_are_refused() {
    let device = device();
    let (blocks, values) = matrix(&device, Q4K, 1, 1);
    let shifted = device.empty(&[1, 145], DType::U8).unwrap().narrow(1, 1, 144).unwrap();
    device.copy(&blocks, &shifted).unwrap();
    assert_close(&device.dequantize(&shifted, Q4K, DType::F32).unwrap(), &values);

    let error = device.dequantize(&blocks, Q4_1, DType::F32).unwrap_err();
    assert!(error.to_string().contains("a multiple of 20"), "{error}");
    let error = device.quantized_matmul(&device.empty(&[1, 32], DType::F32).unwrap(), &blocks, Q4K).unwrap_err();
    assert!(error.to_string().contains("a row has 32 values, but a line has 256"), "{error}");
}
