//! Which algorithm runs a convolution.

use std::fmt;

/// A way to run a convolution.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ConvAlgorithm {
    /// Roctane's implicit GEMM, which needs no search and no workspace.
    Builtin,
}

impl fmt::Display for ConvAlgorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Builtin => "builtin",
        })
    }
}

/// The convolutions of a plan that use one algorithm for one reason.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConvUse {
    /// The algorithm.
    pub algorithm: ConvAlgorithm,
    /// Why it was chosen.
    pub reason: String,
    /// How many convolutions.
    pub count: usize,
}
