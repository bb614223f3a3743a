//! What a decode or an encode did.

use std::collections::{BTreeMap, BTreeSet};

use roctane::{Available, ConvAlgorithm, DType, MatrixPath, Plan};

/// How a decode or an encode ran.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// The type that it computed in, after any retry in a wider one.
    pub dtype: DType,
    /// The most tiles that an image was split into: 1 if it ran whole.
    pub tiles: usize,
    /// The bytes reserved from the driver while it ran, less the weights. The device's other tensors count, and so does
    /// what its allocator keeps for reuse.
    pub peak_bytes: usize,
    /// The working memory that it took, scratch included.
    pub planned_bytes: usize,
    /// The memory that it could have taken, and where that figure came from.
    pub available: Available,
    /// The arithmetic of its matrix kernels, with all that tiles computed more than once.
    pub flop: f64,
    /// The convolutions, by the algorithm that ran them. Each tile's count.
    pub convolutions: BTreeMap<ConvAlgorithm, AlgorithmUse>,
    /// The instructions that multiplied matrices.
    pub matrix: MatrixPath,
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

impl Report {
    pub(crate) fn new(
        plan: &Plan,
        tiles: usize,
        dtype: DType,
        matrix: MatrixPath,
        available: Available,
        peak_bytes: usize,
    ) -> Self {
        let mut convolutions = BTreeMap::<_, AlgorithmUse>::new();
        for used in plan.convolutions() {
            let entry = convolutions.entry(used.algorithm).or_default();
            entry.count += used.count;
            entry.reasons.insert(used.reason);
        }
        let (planned_bytes, flop) = (plan.peak_bytes(), plan.flop());
        Self { dtype, tiles, peak_bytes, planned_bytes, available, flop, convolutions, matrix }
    }
}
