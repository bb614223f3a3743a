//! The questions that patterns ask of a view. Each is answered from waiting ops alone, and in the view's own shape.

use crate::lazy::Pointwise;
use crate::lazy::op::{Arg, Op};
use crate::lazy::value::View;
use crate::{Binary, DType, Fold, Unary};

/// `x`, if the view is `function(x)`.
pub(super) fn unary(view: &View, function: Unary) -> Option<View> {
    let (op, args) = view.pointwise()?;
    args.first()?.view().filter(|_| op == Pointwise::Unary(function)).cloned()
}

/// `a` and `b`, if the view is `function(a, b)`.
pub(super) fn binary(view: &View, function: Binary) -> Option<[View; 2]> {
    let (_, args) = view.pointwise().filter(|(op, _)| *op == Pointwise::Binary(function))?;
    Some([args[0].view()?.clone(), args[1].view()?.clone()])
}

/// `x`, if the view is its square.
pub(super) fn squared(view: &View) -> Option<View> {
    let (op, args) = view.pointwise()?;
    match (op, &args[..]) {
        (Pointwise::Unary(Unary::Square), [Arg::View(x)]) => Some(x.clone()),
        (Pointwise::Binary(Binary::Mul), [Arg::View(x), Arg::View(again)]) if x.same(again) => Some(x.clone()),
        (Pointwise::Binary(Binary::Pow), [Arg::View(x), Arg::Scalar(power)]) if power.float() == 2.0 => Some(x.clone()),
        _ => None,
    }
}

/// The 16-bit view that this one is widened from, if it is.
pub(in crate::lazy) fn narrower(view: &View) -> Option<View> {
    let (op, args) = view.pointwise()?;
    let is_half = |x: &&View| matches!(x.dtype(), DType::F16 | DType::BF16);
    args.first()?.view().filter(is_half).filter(|_| op == Pointwise::Cast(DType::F32)).cloned()
}

/// The operand, the scale and the shift of a step that only scales and shifts by numbers.
pub(super) fn linear_step(op: Pointwise, args: &[Arg]) -> Option<(&View, f64, f64)> {
    use {Arg::Scalar as Number, Binary::*};
    match (op, args) {
        (Pointwise::Affine, [Arg::View(x), Number(scale), Number(shift)]) => Some((x, scale.float(), shift.float())),
        (Pointwise::Binary(Mul), [Arg::View(x), Number(n)] | [Number(n), Arg::View(x)]) => Some((x, n.float(), 0.0)),
        (Pointwise::Binary(Add), [Arg::View(x), Number(n)] | [Number(n), Arg::View(x)]) => Some((x, 1.0, n.float())),
        (Pointwise::Binary(Div), [Arg::View(x), Number(n)]) => Some((x, 1.0 / n.float(), 0.0)),
        _ => None,
    }
}

/// `x`, a scale and a shift, such that the view is `x * scale + shift`. It looks through two steps at most.
pub(super) fn linear(view: &View) -> (View, f64, f64) {
    let (mut x, mut scale, mut shift) = (view.clone(), 1.0, 0.0);
    for _ in 0..2 {
        let Some((op, args)) = x.pointwise() else { break };
        let Some((inner, inner_scale, inner_shift)) = linear_step(op, &args) else { break };
        (x, scale, shift) = (inner.clone(), scale * inner_scale, shift + scale * inner_shift);
    }
    (x, scale, shift)
}

/// A reduction of one axis, seen at each element of the line that it is of.
pub(super) struct Reduced {
    /// `None` is the mean.
    pub fold: Option<Fold>,
    pub axis: usize,
    pub of: View,
}

pub(super) fn reduced(view: &View) -> Option<Reduced> {
    let Op::Reduce(fold, axes, of) = &*view.node.op()? else { return None };
    let &[axis] = &axes[..] else { return None };
    let whole = View::whole(&view.node);
    let lines_up = whole.with(whole.form.broadcast_to(of.shape()).ok()?).same(view);
    lines_up.then(|| Reduced { fold: *fold, axis, of: of.clone() })
}

/// The mean and the number, if the view is a mean of one axis plus a number.
pub(super) fn mean_plus(view: &View) -> Option<(Reduced, f64)> {
    let (total, scale, shift) = linear(view);
    let total = reduced(&total)?;
    let count = match total.fold {
        None => 1,
        Some(Fold::Sum) => view.shape()[total.axis],
        Some(_) => return None,
    };
    ((scale * count as f64 - 1.0).abs() <= f64::from(f32::EPSILON)).then_some((total, shift))
}
