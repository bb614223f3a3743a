//! Seeded inputs, and the measure of error.

use proptest::test_runner::{Config, RngSeed};

/// SplitMix64: the same values on every machine and in every release of every crate.
pub struct Seeded(u64);

impl Seeded {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A number from 0 to `bound - 1`.
    pub fn below(&mut self, bound: usize) -> usize {
        (self.bits() % bound as u64) as usize
    }

    /// Values spread evenly from -1 to 1.
    pub fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| (self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
    }

    /// Past the first few pages they repeat with a prime period, which is quick in a debug build and still shows a
    /// misplaced chunk.
    pub fn bytes(&mut self, count: usize) -> Vec<u8> {
        const PERIOD: usize = 16_381;
        let mut period: Vec<u8> = (0..count.min(PERIOD).div_ceil(8)).flat_map(|_| self.bits().to_le_bytes()).collect();
        period.truncate(PERIOD);
        let mut bytes = period.repeat(count.div_ceil(PERIOD));
        bytes.truncate(count);
        bytes
    }
}

/// `norm(actual - expected) / norm(expected)`. It is infinite, and so fails any bound, if a value is not finite.
#[track_caller]
pub fn relative_error<A: Copy + Into<f64>, E: Copy + Into<f64>>(actual: &[A], expected: &[E]) -> f64 {
    assert_eq!(actual.len(), expected.len(), "the lengths differ");
    let difference: f64 = actual.iter().zip(expected).map(|(&a, &e)| (a.into() - e.into()).powi(2)).sum();
    let norm: f64 = expected.iter().map(|&e| e.into().powi(2)).sum();
    let error = if difference == 0.0 { 0.0 } else { (difference / norm).sqrt() };
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Settings for a property test that runs the same `cases` every time, and writes no file. `PROPTEST_CASES` asks for
/// more or fewer.
pub fn property_config(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 64, ..Config::default() }
}
