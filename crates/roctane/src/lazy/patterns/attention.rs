//! Attention: a product, any scaling, masks, biases and casts, a softmax, and a second product.
//!
//! It is found from the second product, at any size. If the three operands were all widened from one 16-bit type, it
//! runs in that type on the matrix units, which rounds the probabilities and the bias to it. So it does, in bf16, if
//! a product with blocks feeds it.

use super::Match;
use super::algebra::{linear_step, narrower};
use super::casts::constant;
use crate::lazy::form::in_order;
use crate::lazy::op::{Arg, Attention, Op, Product, Rows};
use crate::lazy::value::View;
use crate::lazy::{Graph, Pointwise, RowKind, Scoring, Value};
use crate::ops::FLOATS;
use crate::{Binary, DType, Result, Tensor, Unary, bf16, f16};

/// The most steps between the first product and the softmax.
const MOST_STEPS: usize = 8;
/// In f32, two products are faster than the attention kernel for a head as wide as a VAE's.
const WIDE_HEAD: usize = 512;
/// The most that is stored for that gain: a VAE's scores at 1024 px.
const MOST_STORED_BYTES: usize = 1 << 30;

/// What is added to the scaled product.
enum Term {
    /// A view, times a factor.
    Bias(View, f64),
    /// Minus infinity where a mask is set, or else where it is not.
    Hidden(View, bool),
}

struct Scores {
    product: Product,
    scale: f64,
    terms: Vec<Term>,
}

/// Whether a view is all of its node, with the node's own rows and columns. Only the batch axes may differ.
fn keeps_matrices(view: &View) -> bool {
    view.is_whole() && view.shape().last_chunk::<2>().is_some_and(|matrix| view.node.form.shape.ends_with(matrix))
}

/// The scores that `view`, times `scale`, is.
fn scores(view: &View, scale: f64, steps_left: usize) -> Option<Scores> {
    let op = view.node.op().filter(|_| keeps_matrices(view) && FLOATS.contains(&view.dtype()))?;
    let (op, args) = match &*op {
        Op::Product(product) if product.small.is_none() => {
            return Some(Scores { product: product.clone(), scale, terms: Vec::new() });
        }
        Op::Pointwise(op, args) => (*op, args),
        _ => return None,
    };
    let steps_left = steps_left.checked_sub(1)?;
    let with = |inner: &View, term| {
        let mut scores = scores(inner, scale, steps_left)?;
        scores.terms.push(term);
        Some(scores)
    };
    let hides = |arg: &Arg| {
        let number = arg.view().map_or_else(|| if let Arg::Scalar(n) = arg { Some(*n) } else { None }, constant);
        scale > 0.0 && number.is_some_and(|number| number.float() == f64::NEG_INFINITY)
    };
    match (op, &args[..]) {
        (Pointwise::Cast(_), [Arg::View(x)]) => scores(x, scale, steps_left),
        (Pointwise::Binary(Binary::Add), [Arg::View(a), Arg::View(b)]) => {
            with(a, Term::Bias(b.clone(), scale)).or_else(|| with(b, Term::Bias(a.clone(), scale)))
        }
        (Pointwise::Select, [Arg::View(mask), fill, Arg::View(x)]) if hides(fill) => {
            with(x, Term::Hidden(mask.clone(), true))
        }
        (Pointwise::Select, [Arg::View(mask), Arg::View(x), fill]) if hides(fill) => {
            with(x, Term::Hidden(mask.clone(), false))
        }
        _ => {
            let (x, factor, _) = linear_step(op, args).filter(|(.., shift)| *shift == 0.0)?;
            scores(x, scale * factor, steps_left)
        }
    }
}

/// Whether a view is a waiting product that has only been scaled, cast, biased and masked.
pub(super) fn is_scores(view: &View) -> bool {
    scores(view, 1.0, MOST_STEPS).is_some()
}

/// The input of the softmax that `view` is, in any type.
pub(super) fn before_softmax(view: &View) -> Option<View> {
    match &*view.node.op().filter(|_| keeps_matrices(view))? {
        Op::Rows(Rows { norm, rows, affine: [None, None], .. }) if norm.kind == RowKind::Softmax => Some(rows.clone()),
        _ => None,
    }
}

/// The queries or the keys, without a factor that they were given.
fn unscaled(view: View) -> (View, f64) {
    let step = |(op, args): (_, Vec<_>)| match linear_step(op, &args)? {
        (x, factor, 0.0) => Some((x.clone(), factor)),
        _ => None,
    };
    view.pointwise().and_then(step).unwrap_or((view, 1.0))
}

/// `weights` times `values`, with the result's form.
pub(super) fn find(graph: &Graph, Product { left: weights, right: values, .. }: &Product, form: &Tensor) -> Match {
    let logits = before_softmax(weights)?;
    let refuse = |why: &str| {
        graph.log(|| format!("a softmax of {:?} and its product are not attention: {why}", logits.shape()));
        None
    };
    let Some(Scores { product, scale, terms }) = scores(&logits, 1.0, MOST_STEPS) else {
        return refuse("its input is not a waiting product that is only scaled, cast, biased and masked");
    };
    let mut turned: Vec<_> = (0..product.right.shape().len()).collect();
    turned.swap(product.right.shape().len() - 2, product.right.shape().len() - 1);
    let (queries, query_scale) = unscaled(product.left);
    let (keys, key_scale) = unscaled(product.right.with(product.right.form.permute(&turned).ok()?));
    let scale = (scale * query_scale * key_scale) as f32;

    let operands = unwidened([queries, keys, values.clone()]);
    if !is_uniform(&operands) {
        return refuse("the queries, the keys and the values differ in type");
    }
    let batch = |shape: &[usize]| shape[..shape.len() - 2].iter().product::<usize>();
    let is_stacked = |view: &View| !view.form.is_empty() && batch(view.shape()) == batch(&form.shape);
    if !scale.is_normal() || !operands.iter().chain([weights]).all(is_stacked) {
        return refuse("its scale is zero or not finite, or an operand is empty or broadcast");
    }
    if is_worth_storing(graph, &operands[0], weights.form.len()) {
        return refuse("two products are faster for so wide a head in f32, and there is room for the scores");
    }
    Some(record(graph, operands, scale, terms, form))
}

fn is_uniform(views: &[View; 3]) -> bool {
    views.iter().all(|view| view.dtype() == views[0].dtype())
}

/// The queries, the keys and the values as they were before they were widened, if that was one type.
pub(in crate::lazy) fn unwidened(given: [View; 3]) -> [View; 3] {
    let narrow = given.each_ref().map(|view| narrower(view).map_or_else(|| view.clone(), View::direct));
    if is_uniform(&narrow) { narrow } else { given }
}

/// Whether storing the scores is faster, and they and their softmax leave half of the available memory.
fn is_worth_storing(graph: &Graph, queries: &View, scores: usize) -> bool {
    let bytes = scores * size_of::<f32>();
    queries.dtype() == DType::F32
        && queries.shape().last() >= Some(&WIDE_HEAD)
        && bytes <= MOST_STORED_BYTES
        && graph.working.available().is_ok_and(|available| 4 * bytes <= available.bytes)
}

/// Divides the matrices into a batch and heads. Any division is right, and the model's own one spares copies.
fn batch_and_heads(queries: &View, terms: &[Term]) -> [usize; 2] {
    let shape = queries.shape();
    let count = shape[..shape.len() - 2].iter().product::<usize>();
    let of_terms = terms.iter().map(|(Term::Bias(view, _) | Term::Hidden(view, _))| view.shape());
    let whole = &queries.node.form.shape;
    let batch = match of_terms.chain([shape]).find(|shape| shape.len() > 3) {
        Some(shape) => count / shape[shape.len() - 3],
        None if shape.len() == 3 && queries.form.strides[0] < queries.form.strides[1] => 1,
        None if whole.len() > 3 && count.is_multiple_of(whole[0]) => whole[0],
        None => count,
    };
    [batch, count / batch]
}

fn record(graph: &Graph, operands: [View; 3], scale: f32, terms: Vec<Term>, form: &Tensor) -> Result<Value> {
    let outer = batch_and_heads(&operands[0], &terms);
    let stacked = |view: &View| {
        let matrix = &view.shape()[view.shape().len() - 2..];
        Ok(graph.reshape_view(view, &[&outer, matrix].concat())?.direct())
    };
    let [queries, keys, values]: [Result<View>; 3] = operands.each_ref().map(stacked);
    let [keys, values] = super::without_repeats(keys?, values?);
    let [queries, keys, values] = graph.narrowed_heads([queries?, keys, values])?;
    let dtype = queries.dtype();
    let mut bias: Option<Value> = None;
    for term in &terms {
        let (Term::Bias(view, _) | Term::Hidden(view, _)) = term;
        let term = addend(graph, term, stacked(view)?.distinct(), dtype)?;
        bias = Some(match bias {
            Some(sum) => graph.pointwise(Pointwise::Binary(Binary::Add), &[(&sum).into(), (&term).into()])?,
            None => term,
        });
    }
    let scoring = Scoring { scale, cap: None, causal: false, nan_if_hidden: true };
    let attention = Attention { queries, keys, values, bias: bias.map(|bias| bias.input()), scoring };
    // With the tokens outside the heads, merging those is free.
    let shape = [&outer, &form.shape[form.shape.len() - 2..]].concat();
    let result = graph.add(Op::Attention(attention), in_order(graph.form(&shape, dtype), &[0, 2, 1, 3]))?;
    let result = graph.reshape(&result, &form.shape)?;
    if dtype == form.dtype { Ok(result) } else { graph.pointwise(Pointwise::Cast(form.dtype), &[(&result).into()]) }
}

/// What a term adds, in the attention's type. `view` is its own view with no repeats.
fn addend(graph: &Graph, term: &Term, view: View, dtype: DType) -> Result<Value> {
    let view = Value::new(narrower(&view).filter(|source| source.dtype() == dtype).unwrap_or(view));
    let bias = match *term {
        Term::Hidden(_, where_set) => {
            let [set, unset] = if where_set { [f64::NEG_INFINITY, 0.0] } else { [0.0, f64::NEG_INFINITY] };
            let set = graph.full(&[], set, dtype)?;
            return graph.pointwise(Pointwise::Select, &[(&view).into(), (&set).into(), unset.into()]);
        }
        Term::Bias(_, 1.0) => view,
        Term::Bias(_, factor) => graph.pointwise(Pointwise::Affine, &[(&view).into(), factor.into(), 0.into()])?,
    };
    let most = match dtype {
        _ if dtype == bias.dtype() => return Ok(bias),
        DType::F16 => f16::MAX.to_f32(),
        DType::BF16 => bf16::MAX.to_f32(),
        _ => f32::MAX,
    };
    // The least float is a common mask, and unlike minus infinity it gives no NaN. So it must stay finite.
    let bias = graph.pointwise(Pointwise::Cast(DType::F32), &[(&bias).into()])?;
    let finite = graph.pointwise(Pointwise::Clamp, &[(&bias).into(), (-most).into(), most.into()])?;
    let is_infinite = graph.pointwise(Pointwise::Unary(Unary::IsInfinite), &[(&bias).into()])?;
    let bounded = graph.pointwise(Pointwise::Select, &[(&is_infinite).into(), (&bias).into(), (&finite).into()])?;
    graph.pointwise(Pointwise::Cast(dtype), &[(&bounded).into()])
}
