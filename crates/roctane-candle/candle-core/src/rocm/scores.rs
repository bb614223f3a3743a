//! Attention that is written as a product, a softmax and a product, run with no matrix of all scores.

use roctane::{DType, Device, Result, Tensor};

/// Smaller matrices of scores are cheap to keep.
const LEAST_SCORES: usize = 1 << 20;
/// In f32, two products are faster than the attention kernel for a head as wide as a VAE's.
const WIDE_HEAD: usize = 512;
/// The most that is stored for that gain: a VAE's scores at 1024 px.
const MOST_STORED_BYTES: usize = 1 << 30;

/// A batched product that has not run, and what has been asked of it since.
#[derive(Clone)]
pub(super) struct Scores {
    queries: Tensor,
    /// `[.., width, tokens]`.
    keys: Tensor,
    scale: f64,
    softmaxed: bool,
}

impl Scores {
    /// The product of two tensors with the same batch axes, if it is far larger than they are.
    pub(super) fn of(queries: &Tensor, keys: &Tensor) -> Option<Self> {
        let (&[_, .., rows, width], &[.., columns]) = (queries.shape(), keys.shape()) else { return None };
        let is_large = rows.saturating_mul(columns) >= LEAST_SCORES && rows.min(columns) >= 4 * width;
        is_large.then(|| Self { queries: queries.clone(), keys: keys.clone(), scale: 1.0, softmaxed: false })
    }

    /// Whether storing them is faster, and they and their softmax leave half of the available memory.
    pub(super) fn are_worth_storing(&self, device: &Device) -> bool {
        let bytes = self.shape().into_iter().fold(size_of::<f32>(), usize::saturating_mul);
        self.queries.dtype() == DType::F32
            && self.queries.shape().last() >= Some(&WIDE_HEAD)
            && bytes <= MOST_STORED_BYTES
            && device.available().is_ok_and(|available| 4 * bytes <= available.bytes)
    }

    pub(super) fn shape(&self) -> Vec<usize> {
        let last = self.queries.shape().len() - 1;
        [&self.queries.shape()[..last], &self.keys.shape()[last..]].concat()
    }

    pub(super) fn scaled(self, factor: f64) -> Option<Self> {
        let scale = self.scale * factor;
        (!self.softmaxed && (scale as f32).is_normal()).then_some(Self { scale, ..self })
    }

    /// The softmax of the last axis.
    pub(super) fn softmax(self) -> Option<Self> {
        (!self.softmaxed).then_some(Self { softmaxed: true, ..self })
    }

    /// The product with `values`, if that makes it attention.
    pub(super) fn attend(&self, device: &Device, values: &Tensor) -> Option<Result<Tensor>> {
        let stacked = |tensor: &Tensor| {
            let (batch, matrix) = tensor.shape().split_at(tensor.shape().len() - 2);
            device.reshaped(tensor, &[batch.iter().product(), matrix[0], matrix[1]])
        };
        self.softmaxed.then(|| {
            let keys = stacked(&self.keys)?.permute(&[0, 2, 1])?;
            device.attention(stacked(&self.queries)?, keys, stacked(values)?, self.scale as f32)
        })
    }

    /// Every score, for any other reader.
    pub(super) fn finish(&self, device: &Device) -> Result<Tensor> {
        let mut scores = device.matmul(&self.queries, &self.keys)?;
        if self.scale != 1.0 {
            scores = device.affine(&scores, self.scale, 0.0)?;
        }
        if self.softmaxed { device.softmax(&scores, scores.shape().len() - 1) } else { Ok(scores) }
    }
}
