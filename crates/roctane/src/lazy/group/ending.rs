//! The steps that a product applies before it stores: a bias, an activation, a gate and a residual, in that order.

use super::Demand;
use super::survey::Survey;
use crate::lazy::Pointwise;
use crate::lazy::op::{Arg, Op, Product};
use crate::lazy::value::View;
use crate::ops::{ACTIVATIONS, FLOATS};
use crate::{Binary, Unary};

/// A product with its ending.
#[derive(Clone)]
pub(in crate::lazy) struct Ended {
    pub product: Product,
    pub activation: Option<Unary>,
    /// The bias, the gate and the residual, in the shape of the last step.
    pub terms: [Option<View>; 3],
}

const BIAS: usize = 0;
const GATE: usize = 1;
const RESIDUAL: usize = 2;

/// Claims every product and its ending, and gives them to the entry of their last step.
pub(super) fn claim(survey: &mut Survey) {
    for index in 0..survey.entries.len() {
        let Op::Product(product) = &*survey.entries[index].op else { continue };
        let mut ended = Ended { product: product.clone(), activation: None, terms: [None, None, None] };
        let (mut last, mut members) = (index, Vec::new());
        loop {
            survey.entries[last].is_claimed = true;
            let &[reader] = &survey.entries[last].readers[..] else { break };
            match extend(survey, &ended, [index, last, reader]) {
                Ok(longer) => ended = longer,
                Err(refusal) => {
                    survey.entries[last].refusal = Some(refusal);
                    break;
                }
            }
            members.push(std::mem::replace(&mut last, reader));
        }
        survey.entries[last].product = Some((ended.into(), members));
    }
}

/// The ending of the product `first`, which now reaches to `last`, with the step `next` too.
fn extend(survey: &Survey, ended: &Ended, [first, last, next]: [usize; 3]) -> Result<Ended, &'static str> {
    const UNFIT: &str = "the next step is not one that ends a product";
    let (product, so_far, step) = (&survey.entries[first].node, &survey.entries[last].node, &survey.entries[next]);
    let Op::Pointwise(op, args) = &*step.op else { return Err("its reader takes it only from memory") };
    survey.check_private(last, &[next])?;
    // A backward pass would have to multiply again.
    if so_far.is_held() && survey.demand == Demand::Aged {
        return Err("the program holds it");
    }
    let (shape, own) = (&step.node.form.shape, &product.form.shape);
    let keeps_rows = shape == own || (own.len() == 2 && shape.len() >= 2 && shape.last() == own.last());
    if step.is_claimed || !keeps_rows || !FLOATS.contains(&product.form.dtype) || product.form.is_empty() {
        return Err(UNFIT);
    }

    let is_it = |view: &View| view.node.id == so_far.id;
    let mut longer = ended.clone();
    for term in longer.terms.iter_mut().flatten().filter(|term| term.shape() != shape) {
        *term = term.with(term.form.reshape(shape).map_err(|_| UNFIT)?);
    }
    let [bias, gate, residual] = ended.terms.each_ref().map(Option::is_some);
    let activated = ended.activation.is_some();
    match (*op, &args[..]) {
        (Pointwise::Unary(function), [Arg::View(x)])
            if x.is_whole() && ACTIVATIONS.contains(&function) && !(activated || gate || residual) =>
        {
            longer.activation = Some(function);
        }
        (Pointwise::Binary(function), [Arg::View(a), Arg::View(b)]) if is_it(a) != is_it(b) && !residual => {
            let (x, term) = if is_it(a) { (a, b) } else { (b, a) };
            let is_first = !(bias || activated || gate);
            let slot = match function {
                _ if !x.is_whole() || term.form.strides.last() != Some(&1) => return Err(UNFIT),
                Binary::Add if is_first && term.distinct().form.len() == shape[shape.len() - 1] => BIAS,
                Binary::Add => RESIDUAL,
                Binary::Mul if !gate => GATE,
                _ => return Err(UNFIT),
            };
            longer.terms[slot] = Some(term.clone());
        }
        _ => return Err(UNFIT),
    }
    Ok(longer)
}
