//! GGUF's blocks, written value by value from codes and scales that are known.

use roctane::BlockFormat::{self, *};
use roctane::{Device, Tensor, f16};

use crate::ops::reference::Array;
use crate::support::Seeded;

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
pub fn matrix(device: &Device, format: BlockFormat, lines: usize, blocks: usize) -> (Tensor, Array) {
    let (mut seeded, mut bytes, mut values) = (Seeded::new(lines as u64), Vec::new(), Vec::new());
    for _ in 0..lines * blocks {
        let mut block = Block { bytes: vec![0; format.bytes()], seeded: &mut seeded };
        values.extend(block.fill(format));
        bytes.extend(block.bytes);
    }
    let tensor = device.tensor_from_slice(&bytes, &[lines, blocks * format.bytes()]).unwrap();
    (tensor, Array { shape: vec![lines, blocks * format.values()], values })
}
