//! GGUF's block formats. The blocks are written here value by value, from codes and scales that are known.

use proptest::prelude::*;
use roctane::BlockFormat::{self, *};
use roctane::{DType, Device, Tensor, f16};

use super::reference::{self, Array, assert_close, floats};
use crate::support::{Seeded, device, property_config, relative_error, sim};

struct Block<'a> {
    bytes: Vec<u8>,
    seeded: &'a mut Seeded,
}

impl Block<'_> {
    /// Draws a number whose bits, lowest first, lie in these `(byte, first bit, bits)`.
    fn draw(&mut self, parts: &[(usize, usize, usize)]) -> f64 {
        let (mut number, mut below) = (0, 0);
        for &(byte, first, bits) in parts {
            let part = self.seeded.below(1 << bits);
            self.bytes[byte] |= (part << first) as u8;
            (number, below) = (number | part << below, below + bits);
        }
        number as f64
    }

    fn signed(&mut self, byte: usize) -> f64 {
        f64::from(self.draw(&[(byte, 0, 8)]) as u8 as i8)
    }

    fn half(&mut self, byte: usize) -> f64 {
        let value = f16::from_f32(self.seeded.values(1)[0] / 64.0);
        self.bytes[byte..byte + 2].copy_from_slice(&value.to_le_bytes());
        value.to_f64()
    }

    /// The scale and the minimum of each 32 values of Q4_K and Q5_K.
    fn eighths(&mut self) -> [[f64; 2]; 8] {
        let factors = [self.half(0), self.half(2)];
        std::array::from_fn(|j| {
            [0, 1].map(|which| match j {
                0..4 => factors[which] * self.draw(&[(4 + 4 * which + j, 0, 6)]),
                _ => factors[which] * self.draw(&[(8 + j, 4 * which, 4), (4 * which + j, 6, 2)]),
            })
        })
    }

    fn fill(&mut self, format: BlockFormat) -> Vec<f64> {
        let all = 0..format.values();
        let nibble = |start: usize, i: usize| (start + i % 16, i / 16 * 4, 4);
        let two_bits = |start: usize, i: usize| (start + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 2);
        match format {
            Q4_0 | Q4_1 | Q5_0 | Q5_1 => {
                let (scale, least) = (self.half(0), matches!(format, Q4_1 | Q5_1).then(|| self.half(2)));
                let (start, fifth) = (format.bytes() - 16, usize::from(matches!(format, Q5_0 | Q5_1)));
                let least = least.unwrap_or(-scale * f64::from(8 << fifth));
                all.map(|i| scale * self.draw(&[nibble(start, i), (start - 4 * fifth + i / 8, i % 8, fifth)]) + least)
                    .collect()
            }
            Q8_0 | Q8_1 => {
                let scale = self.half(0);
                all.map(|i| scale * self.signed(format.bytes() - 32 + i)).collect()
            }
            Q2K => {
                let (d, m) = (self.half(80), self.half(82));
                let runs: [_; 16] = std::array::from_fn(|j| (self.draw(&[(j, 0, 4)]), self.draw(&[(j, 4, 4)])));
                all.map(|i| d * runs[i / 16].0 * self.draw(&[two_bits(16, i)]) - m * runs[i / 16].1).collect()
            }
            Q3K => {
                let d = self.half(108);
                let scales: [_; 16] = std::array::from_fn(|j| {
                    self.draw(&[(96 + j % 8, j / 8 * 4, 4), (104 + j % 4, j / 4 * 2, 2)]) - 32.0
                });
                all.map(|i| d * scales[i / 16] * (self.draw(&[two_bits(32, i), (i % 32, i / 32, 1)]) - 4.0)).collect()
            }
            Q4K | Q5K => {
                let (eighths, start) = (self.eighths(), format.bytes() - 128);
                let low = |i: usize| (start + i / 64 * 32 + i % 32, i % 64 / 32 * 4, 4);
                let high = |i: usize| (16 + i % 32, i / 32, usize::from(format == Q5K));
                all.map(|i| eighths[i / 32][0] * self.draw(&[low(i), high(i)]) - eighths[i / 32][1]).collect()
            }
            Q6K => {
                let (d, scales): (_, [_; 16]) = (self.half(208), std::array::from_fn(|j| self.signed(192 + j)));
                let low = |i: usize| (i / 128 * 64 + i % 64, i % 128 / 64 * 4, 4);
                all.map(|i| d * scales[i / 16] * (self.draw(&[low(i), two_bits(128, i)]) - 32.0)).collect()
            }
            Q8K => {
                let scale = self.seeded.values(1)[0];
                self.bytes[..4].copy_from_slice(&scale.to_le_bytes());
                all.map(|i| f64::from(scale) * self.signed(4 + i)).collect()
            }
            other => panic!("{other:?} has no reference"),
        }
    }
}

/// `[lines, bytes]` blocks, and their `[lines, depth]` values.
fn matrix(device: &Device, format: BlockFormat, lines: usize, blocks: usize) -> (Tensor, Array) {
    let (mut seeded, mut bytes, mut values) = (Seeded::new(lines as u64), Vec::new(), Vec::new());
    for _ in 0..lines * blocks {
        let mut block = Block { bytes: vec![0; format.bytes()], seeded: &mut seeded };
        values.extend(block.fill(format));
        bytes.extend(block.bytes);
    }
    let tensor = device.tensor_from_slice(&bytes, &[lines, blocks * format.bytes()]).unwrap();
    (tensor, Array { shape: vec![lines, blocks * format.values()], values })
}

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
    let device = device();
    let (few, _) = matrix(&device, Q4_0, 3, 128);
    let (input, lines) = (device.uniform(&[33, 4096], -1.0, 1.0, 1, DType::BF16).unwrap(), 4200);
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
