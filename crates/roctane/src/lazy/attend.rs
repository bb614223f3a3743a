//! Attention and rotary embeddings that a framework asks for as one op.

use std::sync::Arc;

use super::form::in_order;
use super::graph::shelve_unread;
use super::op::{Attention, Op};
use super::{Graph, Pointwise, Value, patterns};
use crate::{Pairing, Result, Scores};

/// What [`Graph::attention`] does to its scores. Each is as in [`Scores`].
#[derive(Debug, Clone, Copy)]
pub struct Scoring {
    /// It multiplies them.
    pub scale: f32,
    /// They stay below it.
    pub cap: Option<f32>,
    /// A query sees no key after it.
    pub causal: bool,
    /// A query that sees no key gives NaN, and not zeros.
    pub nan_if_hidden: bool,
}

impl Scoring {
    pub(super) fn scores<'a>(self) -> Scores<'a> {
        let scores = self.cap.into_iter().fold(Scores::scaled(self.scale), Scores::capped);
        let scores = if self.causal { scores.causal() } else { scores };
        if self.nan_if_hidden { scores.nan_if_hidden() } else { scores }
    }
}

impl Graph {
    /// As [`Device::attention_heads`](crate::Device::attention_heads), of queries, keys and values. The result lies with
    /// its tokens first, so merging its heads is free.
    ///
    /// A `mask` is set where a key is hidden. Like the bias, it broadcasts to the scores, and its repeats are not stored.
    /// With no bias, it runs in 16 bits wherever attention that is written out would.
    pub fn attention(
        &self,
        [queries, keys, values]: [&Value; 3],
        mask: Option<&Value>,
        bias: Option<&Value>,
        scoring: Scoring,
    ) -> Result<Value> {
        let (queries, keys, values) = (self.input(queries)?, self.input(keys)?, self.input(values)?);
        let shape = self.working.check_heads([&queries.form, &keys.form, &values.form], scoring.scores())?;
        let distinct = |value: &Value| {
            let view = self.input(value)?;
            view.form.broadcast_to(&[shape[0], shape[1], shape[2], keys.shape()[2]])?;
            Ok::<_, crate::Error>(Value::new(view.distinct()))
        };
        let (mask, mut bias) = (mask.map(distinct).transpose()?, bias.map(distinct).transpose()?);
        let (dtype, given) = (queries.dtype(), [&queries, &keys, &values].map(|view| Arc::clone(&view.node)));
        // Sixteen bits would lose a large bias, such as ALiBi's, and it would have to be copied.
        let may_narrow = self.matches_patterns() && bias.is_none();
        let operands = [queries, keys, values];
        let [queries, keys, values] = if may_narrow { patterns::unwidened(operands) } else { operands };
        let [keys, values] = patterns::without_repeats(keys, values);
        let operands = [queries, keys, values];
        let [queries, keys, values] = if may_narrow { self.narrowed_heads(operands)? } else { operands };
        if let Some(mask) = mask {
            let shown = bias.map_or_else(|| self.full(&[], 0, queries.dtype()), Ok)?;
            let inputs = [(&mask).into(), f64::NEG_INFINITY.into(), (&shown).into()];
            bias = Some(self.pointwise(Pointwise::Select, &inputs)?);
        }
        let form = in_order(self.form(&shape, queries.dtype()), &[0, 2, 1, 3]);
        let bias = bias.map(|bias| bias.input());
        let result = self.add(Op::Attention(Attention { queries, keys, values, bias, scoring }), form)?;
        given.iter().for_each(shelve_unread);
        if result.dtype() == dtype { Ok(result) } else { self.pointwise(Pointwise::Cast(dtype), &[(&result).into()]) }
    }

    /// As [`Device::rotate`](crate::Device::rotate), of a value, its cosines and its sines.
    pub fn rotate(&self, [x, cosines, sines]: [&Value; 3], pairing: Pairing) -> Result<Value> {
        let operands = [self.input(x)?, self.input(cosines)?, self.input(sines)?];
        self.working.check_rotation(operands.each_ref().map(|view| &*view.form))?;
        let form = self.form_like(x.shape(), x.dtype(), [&operands[0]]);
        self.add(Op::Rotate(operands, pairing), form)
    }
}
