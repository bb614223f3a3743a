//! Rotary position embeddings: the op of `rotary.hip`.

use bytemuck::{Pod, Zeroable};

use super::walk::{MAX_STEPS, Walk, WalkArgs};
use crate::ops::launch::{Class, Data, check_float};
use crate::ops::programs;
use crate::{Device, Error, Result, Tensor};

const OP: &str = "rotate";

/// `WIDE` in `rotary.hip`.
const WIDE: usize = 4;

/// Which elements of the last axis turn together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pairing {
    /// Each of the first half, with the one at its place in the second.
    Halves,
    /// Each even one, with the next.
    Neighbours,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RotaryArgs {
    walk: WalkArgs<4>,
    tensors: [Data; 4],
    gaps: [i64; 2],
}

impl Pairing {
    /// The first element of each pair, and the distance to the second.
    fn split(self, tensor: &Tensor) -> (Tensor, i64) {
        let (mut firsts, last) = (tensor.clone(), tensor.shape.len() - 1);
        firsts.shape[last] /= 2;
        let step = tensor.strides[last];
        let (stride, gap) = if self == Self::Halves { (step, step * firsts.shape[last]) } else { (2 * step, step) };
        firsts.strides[last] = stride;
        (firsts, gap as i64)
    }
}

impl Device {
    /// Turns each pair `(a, b)` of the last axis into `(a * cos - b * sin, a * sin + b * cos)`.
    ///
    /// The cosines and sines have the tensor's type, and broadcast to its shape with the last axis halved.
    pub fn rotate(&self, tensor: &Tensor, cosines: &Tensor, sines: &Tensor, pairing: Pairing) -> Result<Tensor> {
        self.check_rotation([tensor, cosines, sines])?;
        let output = self.empty(&tensor.shape, tensor.dtype)?;
        self.rotate_into([tensor, cosines, sines], pairing, &output).map(|()| output)
    }

    pub(crate) fn check_rotation(&self, [tensor, cosines, sines]: [&Tensor; 3]) -> Result<()> {
        check_float(OP, self.operands(tensor, &[cosines, sines])?)?;
        if tensor.shape.last().is_none_or(|width| width % 2 != 0) {
            return Err(Error::invalid(OP, format!("the last axis of {:?} does not divide into pairs", tensor.shape)));
        }
        let (firsts, _) = Pairing::Halves.split(tensor);
        cosines.broadcast_to(&firsts.shape).and(sines.broadcast_to(&firsts.shape)).map(drop)
    }

    /// The operands are checked, and the output has the tensor's shape and type, and overlaps none of them.
    pub(crate) fn rotate_into(&self, operands: [&Tensor; 3], pairing: Pairing, output: &Tensor) -> Result<()> {
        let [tensor, cosines, sines] = operands;
        let ((to, output_gap), (from, input_gap)) = (pairing.split(output), pairing.split(tensor));
        let tensors = [&to, &from, &cosines.broadcast_to(&to.shape)?, &sines.broadcast_to(&to.shape)?];
        let program = programs::general(&roctane_kernels::ROTARY, self.chip(), Class::of(tensor.dtype));
        let last = tensor.shape.len() - 1;
        let wide = [output, tensor, tensors[2], tensors[3]].iter().all(|tensor| tensor.has_aligned_runs(last, WIDE));
        let (kernel, gaps) = match pairing {
            Pairing::Neighbours if wide => ("rotary_neighbours", [WIDE as i64; 2]),
            _ => (if wide { "rotary_halves" } else { "rotary" }, [output_gap, input_gap]),
        };
        let mut walk = Walk::over(&to, tensors.map(Some));
        walk.widen(if wide { WIDE } else { 1 });
        let args = |walk| RotaryArgs { walk, tensors: tensors.map(Tensor::data), gaps };
        self.launch_walk(&program, kernel, &walk, MAX_STEPS / WIDE, args)?;
        self.inherit(output, operands);
        Ok(())
    }
}
