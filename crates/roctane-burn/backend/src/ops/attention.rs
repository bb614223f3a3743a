//! Attention.

use burn_backend::ops::AttentionModuleOptions;
use burn_backend::ops::attention::attention_fallback;
use burn_backend::{DType, TensorMetadata};
use roctane::{Scores, Tensor};

use super::create;
use crate::failure::Result;
use crate::primitive::optional;
use crate::{Primitive, Roctane};

/// The view without its repeats, so that a mask that Burn has expanded stays small.
fn compact(tensor: Tensor) -> Result<Tensor> {
    let axes = tensor.shape().iter().zip(tensor.strides());
    let shape: Vec<usize> = axes.map(|(&extent, &stride)| if stride == 0 { extent.min(1) } else { extent }).collect();
    Ok(tensor.strided(0, &shape, tensor.strides())?)
}

pub(super) fn attention(
    [queries, keys, values]: [Primitive; 3],
    mask: Option<Primitive>,
    bias: Option<Primitive>,
    options: AttentionModuleOptions,
) -> Primitive {
    let ([batch, heads, tokens, depth], [_, _, key_count, width]) = (queries.shape.dims(), values.shape.dims());
    let shape = [batch, heads, tokens, width];
    if key_count == 0 || shape.contains(&0) {
        return create::full(&queries.device(), shape.into(), 0, queries.dtype);
    }
    // The matrix units have no f64. Burn's own steps run on the device too, but hold every score.
    if queries.dtype == DType::F64 || depth == 0 {
        return attention_fallback::<Roctane>(queries, keys, values, mask, bias, options);
    }
    queries.reshaping(shape, |device, queries| {
        let mut bias = optional(&bias)?.map(compact).transpose()?;
        if let Some(mask) = optional(&mask)? {
            let shown = bias.map_or_else(|| device.zeros(&[], queries.dtype()), Ok)?;
            bias = Some(device.select(&compact(mask)?, f64::NEG_INFINITY, &shown)?);
        }
        let scores = Scores::scaled(options.scale.unwrap_or((depth as f64).sqrt().recip()) as f32);
        let scores = options.softcap.map_or(scores, |cap| scores.capped(cap as f32));
        let scores = bias.as_ref().map_or(scores, |bias| scores.biased(bias));
        let scores = if options.is_causal { scores.causal() } else { scores };
        let batched =
            |x: Primitive| Ok::<_, crate::Failure>(x.get()?.broadcast_to(&[&[batch], &x.shape[1..]].concat())?);
        Ok(device.attention_heads(&queries, &batched(keys)?, &batched(values)?, scores)?)
    })
}
