//! Running an expression through the eager ops, a launch for each step.

use super::{Expression, Pointwise, Term};
use crate::lazy::form::distinct;
use crate::ops::Formula;
use crate::{Binary, DType, Device, Operand, Result, Tensor};

/// The results that later steps have yet to read.
struct Values<'a> {
    inputs: &'a [&'a Tensor],
    normed: Option<Tensor>,
    steps: Vec<Option<Tensor>>,
}

impl Values<'_> {
    /// The term's tensor, without its repeats: what is computed from a broadcast input stays small.
    fn get(&self, term: Term) -> Option<Tensor> {
        match term {
            Term::Input(index) => Some(distinct(self.inputs[index])),
            Term::Normed => self.normed.clone(),
            Term::Step(index) => self.steps[index].clone(),
            Term::Scalar(_) => None,
        }
    }

    fn release(&mut self, term: Term) {
        match term {
            Term::Normed => self.normed = None,
            Term::Step(index) => self.steps[index] = None,
            Term::Input(_) | Term::Scalar(_) => {}
        }
    }
}

pub(super) fn run(device: &Device, expression: &Expression, inputs: &[&Tensor], output: &Tensor) -> Result<()> {
    let steps = &expression.steps;
    let mut values = Values { inputs, normed: None, steps: Vec::with_capacity(steps.len()) };
    if let Some(head) = &expression.head {
        let into = (steps.is_empty() && inputs[head.rows].shape == output.shape).then_some(output);
        let normed = head.run(device, inputs, into)?;
        if into.is_some() {
            return Ok(());
        }
        values.normed = Some(normed);
    }
    if steps.is_empty() {
        return device.copy(values.normed.as_ref().unwrap_or(inputs[0]), output);
    }
    for (index, step) in steps.iter().enumerate() {
        let later = &steps[index + 1..];
        let tensors = step.operands.map(|term| values.get(term?));
        let operand = |(term, tensor)| match term {
            Term::Scalar(scalar) => Some(Operand::Scalar(scalar)),
            _ => Option::as_ref(tensor).map(Operand::Tensor),
        };
        let operands: Vec<_> = step.terms().zip(&tensors).filter_map(operand).collect();
        let result = step.op.apply(device, &operands, later.is_empty().then_some(output))?;
        values.steps.push(result);
        for term in step.terms().filter(|&term| !later.iter().any(|step| step.terms().any(|read| read == term))) {
            values.release(term);
        }
    }
    Ok(())
}

impl Pointwise {
    /// Computes it into `output`, or else into a new tensor, which it returns. Its operands have been checked.
    pub(in crate::lazy) fn apply(
        self,
        device: &Device,
        operands: &[Operand],
        output: Option<&Tensor>,
    ) -> Result<Option<Tensor>> {
        let (truth, mask_last);
        let operands = match (self, operands, output) {
            (Self::Cast(_), [Operand::Tensor(x)], Some(output)) => return device.copy(x, output).map(|()| None),
            (Self::Cast(dtype), [Operand::Tensor(x)], None) => return device.cast(x, dtype).map(Some),
            (Self::Select, &[Operand::Tensor(mask), chosen, otherwise], _) => {
                let mask = distinct(mask);
                truth = if mask.dtype == DType::U8 { mask } else { device.binary(Binary::NotEqual, &mask, 0)? };
                mask_last = [chosen, otherwise, (&truth).into()];
                &mask_last
            }
            _ => operands,
        };
        let formula = Formula::new(self.name(), self.function(), operands)?;
        match output {
            Some(output) => device.evaluate_into(formula, output).map(|()| None),
            None => device.evaluate(formula).map(Some),
        }
    }
}
