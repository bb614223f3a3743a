//! Weights that stay in GGUF blocks or in fp8, though a framework sees them as floats.
//!
//! Such a node holds [`Contents::Small`]. A product reads its codes where they lie, and a lookup widens only the lines
//! that it picks. Any other op gets a widened copy from `Graph::tensor`.

mod loading;
mod narrow;
mod product;
mod widen;

use std::sync::Arc;

pub(super) use narrow::{Narrowed, follows_blocks};
pub(super) use product::SmallProduct;

use super::node::{Contents, Node};
use super::value::View;
use super::{Graph, Value, WeightScope};
use crate::{BlockFormat, DType, Error, Result, Tensor};

/// Codes, and what makes values of them.
#[derive(Clone)]
pub(super) struct Small {
    /// A row-major matrix, of fp8 or of the bytes of whole blocks.
    pub codes: View,
    pub format: Option<BlockFormat>,
    /// An f32 factor for all lines, or one for each.
    scale: Option<View>,
    side: Option<Side>,
}

/// What LoRAs add to a matrix: `up` times `down`.
#[derive(Clone)]
pub struct Side {
    /// `[rank, depth]`
    down: View,
    /// `[lines, rank]`
    up: View,
}

/// A tensor in GGUF blocks.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    /// All its bytes, as the file has them.
    pub bytes: &'a Value,
    /// The format of its blocks.
    pub format: BlockFormat,
    /// The shape of its values.
    pub shape: &'a [usize],
    /// What LoRAs add to it.
    pub side: Option<&'a Side>,
}

impl Small {
    /// Calls `visit` with each view but the codes.
    pub fn for_each_extra<'a>(&'a self, visit: impl FnMut(&'a View)) {
        self.side.iter().flat_map(|side| [&side.down, &side.up]).chain(&self.scale).for_each(visit);
    }

    /// Whether a node of this form stays small after an op has read all of it. A convolution packs its weight anyway,
    /// the matrix units take no f32, and a program that dequantizes blocks means to use the floats.
    fn lasts(&self, form: &Tensor) -> bool {
        self.format.is_none() && form.shape.len() == 2 && form.dtype.size() == 2
    }

    fn is_plain(&self) -> bool {
        self.scale.is_none() && self.side.is_none()
    }

    fn lines(&self, start: usize, count: usize) -> Result<Self> {
        let part = |view: &View| Ok::<_, Error>(view.with(view.form.narrow(0, start, count)?));
        let scale = |scale: &View| if scale.form.len() == 1 { Ok(scale.clone()) } else { part(scale) };
        let side = |side: &Side| Ok::<_, Error>(Side { down: side.down.clone(), up: part(&side.up)? });
        Ok(Self {
            codes: part(&self.codes)?,
            format: self.format,
            scale: self.scale.as_ref().map(scale).transpose()?,
            side: self.side.as_ref().map(side).transpose()?,
        })
    }
}

fn small_of(node: &Node) -> Option<Arc<Small>> {
    if !node.is_weight {
        return None;
    }
    match &node.state().contents {
        Contents::Small(small) => Some(Arc::clone(small)),
        _ => None,
    }
}

/// The fp8 codes behind a view of all of a node.
fn fp8_of(view: &View) -> Option<Arc<Small>> {
    small_of(&view.node).filter(|small| small.format.is_none() && view.is_node())
}

impl Value {
    /// Whether it is a weight that was widened from fp8, has no scale or LoRA yet, and is still held so.
    pub fn is_fp8(&self) -> bool {
        fp8_of(&self.0).is_some_and(|small| small.is_plain())
    }
}

impl Graph {
    fn add_small(&self, small: Small, shape: &[usize], dtype: DType) -> Value {
        let codes = Arc::clone(&small.codes.node);
        let node = Node::new(self.form(shape, dtype), Contents::Small(small.into()), true, false);
        codes.add_reader(&node);
        Value::new(View::whole(&node))
    }

    /// A cast of an fp8 weight, which widens nothing yet.
    pub(super) fn widened_later(&self, x: &View, dtype: DType) -> Option<Value> {
        if !(x.node.is_weight || WeightScope::is_entered()) || !dtype.is_float() || dtype.size() == 1 {
            return None;
        }
        let small = if matches!(x.dtype(), DType::F8E4M3 | DType::F8E5M2) {
            let is_plain = x.is_row_major() && !x.form.is_empty();
            let is_settled = self.evaluate(&x.node).is_ok() && !x.node.state().is_exposed();
            let lines = *x.shape().first().filter(|_| is_plain && is_settled)?;
            let codes = x.with(x.form.reshape(&[lines, x.form.len() / lines]).ok()?);
            Small { codes, format: None, scale: None, side: None }
        } else {
            // Every wider type holds the codes exactly, but would round a scale or a side in its own way.
            Small::clone(&*fp8_of(x).filter(|small| small.is_plain())?)
        };
        Some(self.add_small(small, x.shape(), dtype))
    }

    fn blocks(&self, Blocks { bytes, format, shape, side }: Blocks) -> Result<Small> {
        let Some((depth, outer)) = shape.split_last().filter(|(depth, _)| depth.is_multiple_of(format.values())) else {
            return Err(Error::invalid("dequantize", format!("{shape:?} is not whole blocks of {format:?}")));
        };
        let lines = [outer.iter().product(), depth / format.values() * format.bytes()];
        let codes = self.reshape_view(&self.input(bytes)?, &lines)?;
        Ok(Small { codes, format: Some(format), scale: None, side: side.cloned() })
    }

    /// The values of blocks, in f32. They count as weights, and are made when an op reads more than some lines of them.
    pub fn dequantize(&self, blocks: Blocks) -> Result<Value> {
        Ok(self.add_small(self.blocks(blocks)?, blocks.shape, DType::F32))
    }
}
