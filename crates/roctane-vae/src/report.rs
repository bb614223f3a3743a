//! What a decode or an encode did.

use std::collections::{BTreeMap, BTreeSet};

use roctane::DType;

/// How a decode or an encode ran.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The type that it computed in, after any retry in a wider one.
    pub dtype: DType,
    /// The tiles that the image was split into: 1 if it ran whole.
    pub tiles: usize,
    /// The most bytes reserved from the driver, less the weights.
    pub peak_bytes: usize,
    /// The convolutions, by the name of the algorithm that ran them.
    pub convolutions: BTreeMap<&'static str, AlgorithmUse>,
    /// The path that multiplied matrices: `wmma`, `mfma`, `mma` or `fma`.
    pub matrix: &'static str,
}

/// How often one convolution algorithm ran, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AlgorithmUse {
    /// The convolutions that it ran.
    pub count: usize,
    /// Each distinct reason for which it was chosen.
    pub reasons: BTreeSet<String>,
}
