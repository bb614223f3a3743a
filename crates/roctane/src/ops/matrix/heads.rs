//! Attention over heads, with shared keys, masks and capped scores.

use bytemuck::{Pod, Zeroable};

use super::attention::check_depth;
use super::narrow;
use crate::ops::launch::{extents, int};
use crate::{Device, Error, Result, Tensor};

const OP: &str = "attention";

/// What is done to the scores of [`Device::attention_heads`], in the order of these methods.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Scores<'a> {
    pub(super) scale: f32,
    pub(super) cap: Option<f32>,
    pub(super) bias: Option<&'a Tensor>,
    pub(super) causal: bool,
    /// The result of a query from which every key is hidden.
    pub(super) hidden: f32,
    output: Option<&'a Tensor>,
}

impl<'a> Scores<'a> {
    /// Multiplies them.
    pub fn scaled(scale: f32) -> Self {
        Self { scale, cap: None, bias: None, causal: false, hidden: 0.0, output: None }
    }

    /// Takes `cap * tanh(score / cap)`.
    pub fn capped(self, cap: f32) -> Self {
        Self { cap: Some(cap), ..self }
    }

    /// Adds a tensor that broadcasts to `[batch, heads, queries, keys]`. Its `-inf` hides a key.
    pub fn biased(self, bias: &'a Tensor) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Hides from each query the keys after it. The last query lines up with the last key.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Gives NaN for a query from which every key is hidden, as a plain softmax does.
    pub(crate) fn nan_if_hidden(self) -> Self {
        Self { hidden: f32::NAN, ..self }
    }

    /// Writes into a view of the result's shape, such as one with its tokens first. It overlaps no operand.
    #[doc(hidden)]
    pub fn output(self, output: &'a Tensor) -> Self {
        Self { output: Some(output), ..self }
    }
}

/// `Masking` in `attention.hip`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Masking {
    pub bias: u64,
    pub strides: [i64; 4],
    pub key_heads: i32,
    pub tokens: i32,
    pub causal: i32,
    pub cap: f32,
    /// What a query that sees no key gives: zero or NaN.
    pub hidden: f32,
    pub unused: u32,
}

/// Whether attention of these queries, keys and values can write an output itself, and so need not copy its result.
pub(crate) fn writes_in_place(operands: [&Tensor; 3]) -> bool {
    narrow::suits(operands)
}

impl Device {
    /// [`Device::attention`] of `[batch, heads, tokens, width]`. Each head of the keys and values may serve several
    /// consecutive heads of the queries. A query from which every key is hidden gives zeros.
    pub fn attention_heads(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, scores: Scores) -> Result<Tensor> {
        let (operands, dtype) = ([queries, keys, values], queries.dtype);
        let shape @ [batch, heads, tokens, _] = self.check_heads(operands, scores)?;
        let key_count = keys.shape[2];
        let read: Vec<_> = operands.into_iter().chain(scores.bias).collect();
        if let Some(output) = scores.output {
            self.check_output(OP, queries, &shape, output)?;
            output.check_writable(OP, &read, &[])?;
        }
        let spread = |bias| self.cast(bias, dtype)?.broadcast_to(&[batch, heads, tokens, key_count]);
        let bias = scores.bias.map(spread).transpose()?;
        let checked = Scores { bias: bias.as_ref(), causal: scores.causal && tokens > 1, ..scores };

        let suits = narrow::suits(operands);
        let in_place = scores.output.filter(|output| suits && narrow::lies_well(output));
        let result = if suits {
            let result = in_place.cloned().map_or_else(|| self.empty(&shape, dtype), Ok)?;
            self.attend_narrow(operands, checked, &result)?;
            result
        } else {
            self.attend_packed(operands, checked)?.reshape(&shape)?
        };
        self.inherit(&result, read);
        match scores.output {
            Some(output) if in_place.is_none() => self.copy(&result, output).map(|()| output.clone()),
            _ => Ok(result),
        }
    }

    /// Checks the queries, the keys and the values, and gives the result's shape.
    pub(crate) fn check_heads(&self, [queries, keys, values]: [&Tensor; 3], scores: Scores) -> Result<[usize; 4]> {
        const AXES: &str = "batch, heads, tokens, width";
        self.float_operands(OP, queries, &[keys, values])?;
        let [batch, heads, tokens, depth] = extents(OP, queries, AXES)?;
        let [_, key_heads, key_count, width] = extents(OP, values, AXES)?;
        let agree = keys.shape == [batch, key_heads, key_count, depth] && values.shape[0] == batch;
        if !agree || [key_heads, key_count, depth].contains(&0) || heads % key_heads != 0 {
            let (q, k, v) = (&queries.shape, &keys.shape, &values.shape);
            return Err(Error::invalid(OP, format!("queries {q:?}, keys {k:?} and values {v:?} do not go together")));
        }
        check_depth(depth)?;
        if let Some(cap) = scores.cap.filter(|cap| !(cap.is_finite() && *cap > 0.0)) {
            return Err(Error::invalid(OP, format!("the cap is {cap}")));
        }
        if !scores.scale.is_finite() {
            return Err(Error::invalid(OP, format!("the scale is {}", scores.scale)));
        }
        Ok([batch, heads, tokens, width])
    }

    /// Heads that are wide, or are not whole runs, go through `attention.hip`. Any bias has its full shape.
    fn attend_packed(&self, [queries, keys, values]: [&Tensor; 3], scores: Scores) -> Result<Tensor> {
        let Scores { bias, causal, .. } = scores;
        let (batch, key_heads, tokens) = (queries.shape[0], keys.shape[1], queries.shape[2]);
        let masking = Masking {
            bias: bias.map_or(0, Tensor::address),
            strides: [0, 1, 2, 3].map(|axis| bias.map_or(0, |bias| bias.strides[axis] as i64)),
            key_heads: int(OP, key_heads)?,
            tokens: int(OP, tokens)?,
            causal: causal.into(),
            cap: scores.cap.unwrap_or(0.0),
            hidden: scores.hidden,
            unused: 0,
        };
        let masking = (causal || bias.is_some() || scores.cap.is_some()).then_some(masking);

        // The heads that share keys become one longer run of queries, so the keys are read once for all.
        let fold = |tensor: &Tensor| {
            let shape = [batch * key_heads, tensor.shape[1] / key_heads * tensor.shape[2], tensor.shape[3]];
            self.reshaped(tensor, &shape)
        };
        let key_values = self.pack_key_values(fold(keys)?, fold(values)?, masking.is_some())?;
        self.attend_masked(fold(queries)?, &key_values, scores.scale, masking)
    }
}
