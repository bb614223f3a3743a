//! The values of a small weight, for the ops that cannot read its codes.

use std::sync::Arc;

use super::{Small, small_of};
use crate::lazy::node::{Contents, Node};
use crate::lazy::{Graph, Value};
use crate::{BlockFormat, DType, Device, Ending, Indices, Quantized, Result, Tensor};

/// A [`Small`] in memory.
pub(super) struct Parts {
    pub codes: Tensor,
    pub format: Option<BlockFormat>,
    pub scale: Option<Tensor>,
    /// Down, and up.
    pub side: Option<[Tensor; 2]>,
}

impl Parts {
    /// The matrix without its side.
    pub fn base(&self) -> Quantized<'_> {
        match self.format {
            Some(format) => Quantized::blocks(&self.codes, format),
            None => self.scale.iter().fold(Quantized::fp8(&self.codes), Quantized::scale),
        }
    }

    /// A code times its scale is rounded once.
    fn values(&self, device: &Device, dtype: DType) -> Result<Tensor> {
        if dtype == DType::F64 {
            return device.cast(&self.values(device, DType::F32)?, dtype);
        }
        let values = device.widen(self.base(), dtype)?;
        if let Some([down, up]) = &self.side {
            let ending = Ending::new().residual(&values).output(&values);
            device.matmul_ending(&device.cast(up, dtype)?, &device.cast(down, dtype)?, ending)?;
        }
        Ok(values)
    }
}

impl Graph {
    pub(super) fn parts(&self, small: &Small) -> Result<Parts> {
        let side = small.side.as_ref().map(|side| Result::Ok([self.tensor(&side.down)?, self.tensor(&side.up)?]));
        Ok(Parts {
            codes: self.tensor(&small.codes)?,
            format: small.format,
            scale: small.scale.as_ref().map(|scale| self.tensor(scale)).transpose()?,
            side: side.transpose()?,
        })
    }

    /// All the values of a small node. Unless it is to stay small, it keeps them.
    pub(in crate::lazy) fn widen(&self, node: &Arc<Node>, small: &Small) -> Result<Tensor> {
        if small.lasts(&node.form) {
            self.parts(small)?.values(self.device(), node.form.dtype)
        } else {
            self.widen_for_good(node, small)
        }
    }

    fn widen_for_good(&self, node: &Arc<Node>, small: &Small) -> Result<Tensor> {
        let values = self.parts(small)?.values(self.handle(true), node.form.dtype)?.reshape(&node.form.shape)?;
        let mut state = node.state();
        if matches!(state.contents, Contents::Small(_)) {
            let _codes = std::mem::replace(&mut state.contents, Contents::Stored(values.clone()));
            drop(state);
            self.keep(node);
        }
        Ok(values)
    }

    /// Gives a node values of its own if it is small, because its codes may be written.
    pub(in crate::lazy) fn detach(&self, node: &Arc<Node>) -> Result<()> {
        small_of(node).map_or(Ok(()), |small| self.with_room(|| self.widen_for_good(node, &small).map(drop)))
    }

    /// As [`Device::index_select`], and at once. Of a small weight, only the lines that are picked are widened.
    pub fn index_select(&self, table: &Value, axis: usize, indices: Indices) -> Result<Value> {
        let view = self.input(table)?;
        let Some(small) = small_of(&view.node).filter(|_| axis == 0 && view.is_node() && view.shape().len() == 2)
        else {
            let table = self.read(table)?;
            return self.eager(|device| device.index_select(&table, axis, indices));
        };
        self.eager(|device| {
            let (all, pick) = (self.parts(&small)?, |lines: &Tensor| device.index_select(lines, 0, indices));
            let picked = Parts {
                codes: pick(&all.codes)?,
                format: all.format,
                scale: all.scale.map(|scale| if scale.len() == 1 { Ok(scale) } else { pick(&scale) }).transpose()?,
                side: all.side.map(|[down, up]| pick(&up).map(|up| [down, up])).transpose()?,
            };
            picked.values(device, view.dtype())
        })
    }
}
