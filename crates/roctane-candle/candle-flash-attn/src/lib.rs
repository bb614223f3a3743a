//! The functions of the published candle-flash-attn, on Roctane's `rocm` device and with no nvcc.
//!
//! Queries, keys and values are `[batch, tokens, heads, width]`, or `[tokens, heads, width]` where sequences of several
//! lengths lie end to end. A head of the keys may serve several heads of the queries.
//!
//! The last query lines up with the last key. A window counts the keys that a query sees on each side of its own, and
//! `None` sets no limit there. A query that sees no key gives zeros. There is no backward pass.

// The signatures are the published ones.
#![allow(clippy::too_many_arguments)]

mod band;
mod packed;

use candle_core::backend::BackendStorage;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, CustomOp3, Layout, Result, RocmStorage, Shape, Storage, Tensor, bail};

use crate::packed::{Packed, Pages};

/// Attention over sequences of one length, as an op for [`Tensor::apply_op3`].
pub struct FlashAttn {
    /// It multiplies the scores.
    pub softmax_scale: f32,
    /// For each head, what a score loses for each token between its query and its key.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys before its own a query sees.
    pub window_size_left: Option<usize>,
    /// How many keys after its own a query sees.
    pub window_size_right: Option<usize>,
    /// If it is positive, a score becomes `softcap * tanh(score / softcap)`.
    pub softcap: Option<f32>,
}

impl FlashAttn {
    fn new(softmax_scale: f32, window_size_left: Option<usize>, window_size_right: Option<usize>) -> Self {
        Self { softmax_scale, alibi_slopes: None, window_size_left, window_size_right, softcap: None }
    }

    fn with(self, alibi_slopes: Option<&Tensor>, softcap: Option<f32>) -> Self {
        Self { alibi_slopes: alibi_slopes.cloned(), softcap, ..self }
    }
}

/// Makes a type's `attend`, which takes whole tensors, an op. Candle then refuses mixed devices and gradients for it.
macro_rules! custom_op {
    ($type:ty) => {
        impl CustomOp3 for $type {
            fn name(&self) -> &'static str {
                "flash-attn"
            }

            fn cpu_fwd(
                &self,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
                _: &CpuStorage,
                _: &Layout,
            ) -> Result<(CpuStorage, Shape)> {
                bail!("flash-attn does not run on the CPU; move its tensors to the rocm device")
            }

            fn rocm_fwd(
                &self,
                q: &RocmStorage,
                q_layout: &Layout,
                k: &RocmStorage,
                k_layout: &Layout,
                v: &RocmStorage,
                v_layout: &Layout,
            ) -> Result<(RocmStorage, Shape)> {
                let device = q.device();
                let operand = |storage: &RocmStorage, layout: &Layout| {
                    Result::Ok(tensor(device.hold(Ok(storage.value(layout)?))?, layout.dims()))
                };
                let result = self.attend(&operand(q, q_layout)?, &operand(k, k_layout)?, &operand(v, v_layout)?)?;
                Ok((device.hold(Ok(device.value(&result)?))?, result.shape().clone()))
            }
        }
    };
}

custom_op!(FlashAttn);
custom_op!(Packed);

fn tensor(storage: RocmStorage, shape: &[usize]) -> Tensor {
    Tensor::from_storage(Storage::Rocm(storage), shape, BackpropOp::none(), false)
}

/// Attention to every key or, if `causal`, to none after the query's own.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// Attention within a window.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    q.apply_op3(k, v, FlashAttn::new(softmax_scale, window_size_left, window_size_right))
}

/// [`flash_attn`] with [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn_windowed`] with [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.0)
}

/// [`flash_attn_windowed`] with a [cap](FlashAttn::softcap), and any [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, window_size_left, window_size_right);
    q.apply_op3(k, v, rule.with(alibi_slopes, Some(softcap)))
}

/// [`flash_attn`] of sequences that lie end to end. Each `seqlens` has where each one starts, and where the last ends.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let right = causal.then_some(0);
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] within a window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, window_size_left, window_size_right);
    q.apply_op3(k, v, Packed::new(rule, (seqlens_q, max_seqlen_q), (seqlens_k, max_seqlen_k), None)?)
}

/// [`flash_attn_varlen_windowed`] of keys and values in pages: `[pages, page_block_size, heads, width]`.
///
/// `block_table` lists each sequence's pages. `mm_prefix_ranges` is `[sequences, ranges, 2]`: the start and the end of
/// runs of tokens that all see each other, whatever the window.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, window_size_left, window_size_right).with(None, softcap);
    let pages = Pages::new(block_table, page_block_size, mm_prefix_ranges)?;
    q.apply_op3(k, v, Packed::new(rule, (seqlens_q, max_seqlen_q), (seqlens_k, max_seqlen_k), Some(pages))?)
}

/// [`flash_attn_varlen`] with [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, None, causal.then_some(0)).with(Some(alibi_slopes), None);
    q.apply_op3(k, v, Packed::new(rule, (seqlens_q, max_seqlen_q), (seqlens_k, max_seqlen_k), None)?)
}

/// [`flash_attn_varlen_windowed`] with [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, window_size_left, window_size_right).with(Some(alibi_slopes), None);
    q.apply_op3(k, v, Packed::new(rule, (seqlens_q, max_seqlen_q), (seqlens_k, max_seqlen_k), None)?)
}

/// [`flash_attn_varlen_windowed`] with a [cap](FlashAttn::softcap), and any [slopes](FlashAttn::alibi_slopes).
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let rule = FlashAttn::new(softmax_scale, window_size_left, window_size_right).with(alibi_slopes, Some(softcap));
    q.apply_op3(k, v, Packed::new(rule, (seqlens_q, max_seqlen_q), (seqlens_k, max_seqlen_k), None)?)
}
