//! What is derived from a stored node and kept with it: packed filters, f32 vectors, moments and a join's room.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use super::Graph;
use super::form;
use super::kept::KeptFilter;
use super::node::Contents;
use super::run::Reach;
use super::value::View;
use crate::{DType, FilterOptions, Moments, Result, Tensor};

/// A layer needs one filter, or two if it sometimes follows an upsample.
const MOST_FILTERS: usize = 2;

/// Most nodes have nothing of this, and are made and dropped too often to carry its size.
#[derive(Default)]
pub(super) struct Derived(Option<Box<Derivations>>);

impl Deref for Derived {
    type Target = Derivations;

    fn deref(&self) -> &Derivations {
        static NONE: LazyLock<Derivations> = LazyLock::new(Derivations::default);
        self.0.as_deref().unwrap_or_else(|| &NONE)
    }
}

impl DerefMut for Derived {
    fn deref_mut(&mut self) -> &mut Derivations {
        self.0.get_or_insert_default()
    }
}

#[derive(Default)]
pub(super) struct Derivations {
    /// The newest first, each with the form of the view that it was made from.
    filters: Vec<(Tensor, FilterOptions, KeptFilter)>,
    /// All its elements in f32.
    widened: Option<Tensor>,
    pub narrowed: super::small::Narrowed,
    /// The groups of a GroupNorm that reads it. A convolution gathers their moments as it stores.
    pub groups: Option<usize>,
    pub moments: Option<(usize, Moments)>,
    pub reach: Option<Reach>,
}

impl Graph {
    /// The filter of a weight, packed once.
    ///
    /// The plain weight is then dropped, and is unpacked for whatever reads it. What is not known as a weight may be
    /// an activation of a backward pass, so that waits for its second convolution. A filter with an upsample folded in
    /// has lost the plain taps, and they stay.
    pub(super) fn filter(&self, weight: &View, options: FilterOptions) -> Result<KeptFilter> {
        let node = &weight.node;
        self.evaluate(node)?;
        let known = {
            let state = node.state();
            let fits = |(form, known, _): &&(_, _, _)| *known == options && form::same(form, &weight.form);
            state.derived.filters.iter().find(fits).map(|(.., filter)| filter.clone())
        };
        let pack = || self.handle(node.is_weight).filter(&self.tensor(weight)?, None, options);
        let filter =
            known.clone().map_or_else(|| self.with_room(pack).map(|new| KeptFilter::new(&self.working, new)), Ok)?;

        let mut state = node.state();
        if state.is_exposed() {
            return Ok(filter);
        }
        if known.is_none() {
            state.derived.filters.truncate(MOST_FILTERS - 1);
            state.derived.filters.insert(0, (Tensor::clone(&weight.form), options, filter.clone()));
        }
        let is_plain = matches!(state.contents, Contents::Stored(_) | Contents::Kept(_));
        if is_plain && (node.is_weight || known.is_some()) && weight.is_whole() && options != options.upsample() {
            let _plain = std::mem::replace(&mut state.contents, Contents::Packed(filter.clone().into()));
            drop(state);
        }
        Ok(filter)
    }

    /// A stored vector as dense f32, which is how convolutions and GroupNorm read theirs.
    pub(super) fn widened(&self, vector: &View) -> Result<Tensor> {
        let node = &vector.node;
        if !vector.is_whole() || vector.dtype() == DType::F32 {
            return self.working.dense_f32(&self.tensor(vector)?);
        }
        if let Some(known) = node.state().derived.widened.clone() {
            return Ok(known);
        }
        let widened = self.handle(node.is_weight).dense_f32(&self.tensor(vector)?)?;
        let mut state = node.state();
        if !state.is_exposed() {
            state.derived.widened = Some(widened.clone());
        }
        Ok(widened)
    }
}
