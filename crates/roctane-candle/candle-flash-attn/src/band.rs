//! Attention over sequences of one length, as the graph's.
//!
//! Plain and causal attention are one op. A window or slopes need a mask or a bias, so the queries then go in blocks, each
//! with only the keys that it can see: neither the mask nor the work of a window grows with the square of the length.

use std::ops::Range;

use candle_core::rocm::roctane::lazy::Scoring;
use candle_core::{DType, Result, Tensor, bail};

use crate::{FlashAttn, tensor};

/// Enough queries to fill a GPU, and few enough that most of a block's keys are in each query's window.
const BLOCK_QUERIES: usize = 512;
/// The most elements of one block's bias.
const BLOCK_BIAS: usize = 1 << 25;

impl FlashAttn {
    pub(crate) fn attend(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.attend_with(q, k, v, &[])
    }

    /// The tokens of each `open` range see each other, whatever the window.
    pub(crate) fn attend_with(&self, q: &Tensor, k: &Tensor, v: &Tensor, open: &[Range<i64>]) -> Result<Tensor> {
        self.check(q, k, v)?;
        let ((_, queries, heads, _), keys) = (q.dims4()?, k.dim(1)?);
        if q.elem_count() == 0 || keys == 0 {
            return q.zeros_like();
        }
        // No query and key are further apart than this.
        let far = queries.max(keys);
        let [left, right] = [self.window_size_left, self.window_size_right].map(|side| side.unwrap_or(far).min(far));
        let is_plain = left >= keys - 1 && self.alibi_slopes.is_none();
        if is_plain && (right >= queries - 1 || right == 0 && open.is_empty()) {
            return self.record([q, k, v], None, None, right == 0);
        }

        let most = if self.alibi_slopes.is_some() { BLOCK_BIAS / (heads * keys) } else { BLOCK_QUERIES };
        let most = most.clamp(1, BLOCK_QUERIES);
        let blocks = (0..queries).step_by(most).map(|first| {
            let q = q.narrow(1, first, most.min(queries - first))?;
            self.attend_block([&q, k, v], (first + keys) as i64 - queries as i64, [left as i64, right as i64], open)
        });
        Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 1)
    }

    fn check(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<()> {
        let agree = match (q.dims(), k.dims()) {
            (&[batch, _, heads, width], &[key_batch, _, key_heads, key_width]) => {
                (batch, width) == (key_batch, key_width) && key_heads > 0 && heads % key_heads == 0
            }
            _ => false,
        };
        if !agree || k.dims() != v.dims() {
            bail!(
                "flash-attn takes [batch, tokens, heads, width], and keys and values of one shape whose heads divide \
                 the queries', but got {:?}, {:?} and {:?}",
                q.dims(),
                k.dims(),
                v.dims()
            )
        }
        let types = [q.dtype(), k.dtype(), v.dtype()];
        if ![DType::F16, DType::BF16, DType::F32].iter().any(|&dtype| types == [dtype; 3]) {
            bail!("flash-attn takes operands that are all f16, all bf16 or all f32, but got {types:?}")
        }
        match &self.alibi_slopes {
            Some(slopes) if slopes.dims() != [q.dim(2)?] => {
                bail!("flash-attn takes a slope for each of {} heads, but got {:?}", q.dim(2)?, slopes.dims())
            }
            _ => Ok(()),
        }
    }

    /// The first query lines up with the key `first`, which is negative where there are more queries than keys.
    fn attend_block(
        &self,
        [q, k, v]: [&Tensor; 3],
        first: i64,
        [left, right]: [i64; 2],
        open: &[Range<i64>],
    ) -> Result<Tensor> {
        let end = first + q.dim(1)? as i64;
        let open = Vec::from_iter(open.iter().filter(|range| range.start.max(first) < range.end.min(end)));
        let from = open.iter().map(|range| range.start).fold(first - left, i64::min).max(0);
        let to = open.iter().map(|range| range.end).fold(end + right, i64::max).min(k.dim(1)? as i64);
        if from >= to {
            return q.zeros_like();
        }
        let [k, v] = [k, v].map(|all| all.narrow(1, from as usize, (to - from) as usize));
        let sees_all = from >= end - 1 - left && to - 1 <= first + right;
        if sees_all && self.alibi_slopes.is_none() {
            return self.record([q, &k?, &v?], None, None, false);
        }

        let query_places = Tensor::arange(first, end, q.device())?.unsqueeze(1)?;
        let key_places = Tensor::arange(from, to, q.device())?.unsqueeze(0)?;
        let ahead = key_places.broadcast_sub(&query_places)?;
        let mut hidden = ahead.lt(-left)?.maximum(&ahead.gt(right)?)?;
        for range in open {
            let outside = |places: &Tensor| places.lt(range.start)?.maximum(&places.ge(range.end)?);
            hidden = hidden.minimum(&outside(&query_places)?.broadcast_maximum(&outside(&key_places)?)?)?;
        }
        let bias = self.alibi_slopes.as_ref().map(|slopes| {
            let slopes = slopes.to_dtype(DType::F32)?.neg()?.reshape(((), 1, 1))?;
            slopes.broadcast_mul(&ahead.to_dtype(DType::F32)?.abs()?)?.to_dtype(q.dtype())
        });
        self.record([q, &k?, &v?], Some(&hidden), bias.transpose()?.as_ref(), false)
    }

    /// The graph counts heads before tokens, but lays its result out with the tokens first, so nothing is moved.
    fn record(
        &self,
        operands: [&Tensor; 3],
        hidden: Option<&Tensor>,
        bias: Option<&Tensor>,
        causal: bool,
    ) -> Result<Tensor> {
        let device = operands[0].device().as_rocm_device()?;
        let [q, k, v] = operands.map(|operand| device.value(&operand.transpose(1, 2)?));
        let [hidden, bias] = [hidden, bias].map(|extra| extra.map(|extra| device.value(extra)).transpose());
        let cap = self.softcap.filter(|&cap| cap > 0.0);
        let scoring = Scoring { scale: self.softmax_scale, cap, causal, nan_if_hidden: false };
        let result = device.graph().attention([&q?, &k?, &v?], hidden?.as_ref(), bias?.as_ref(), scoring)?;
        let shape = result.shape().to_vec();
        tensor(device.hold(Ok(result))?, &shape).transpose(1, 2)
    }
}
