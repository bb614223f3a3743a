//! Keys and values whose heads were repeated to match the queries'. Attention shares heads itself, so the copies go.

use crate::lazy::op::Op;
use crate::lazy::value::View;

/// `[batch, heads, keys, width]` without the repeats of each head, if it is a waiting repetition.
fn source(view: &View) -> Option<View> {
    let op = view.node.op().filter(|_| view.is_whole())?;
    let source = match &*op {
        // Candle joins a head to itself along its keys, and then calls each part a head.
        Op::Join(2, parts) if parts.iter().all(|part| part.same(&parts[0])) => parts[0].clone(),
        Op::Copy(spread) if spread.shape().len() == 5 && spread.form.strides[2] == 0 => {
            let without = |numbers: &[usize]| [0, 1, 3, 4].map(|axis| numbers[axis]).into();
            spread.with(spread.form.view(without(spread.shape()), without(&spread.form.strides)))
        }
        _ => return None,
    };
    let lines_up = source.shape().len() == 4 && [0, 2, 3].iter().all(|&at| source.shape()[at] == view.shape()[at]);
    lines_up.then_some(source)
}

/// The keys and the values of attention, with each head once if both repeat theirs alike.
pub(in crate::lazy) fn without_repeats(keys: View, values: View) -> [View; 2] {
    match (source(&keys), source(&values)) {
        (Some(keys), Some(values)) if keys.shape()[1] == values.shape()[1] && !keys.form.is_empty() => [keys, values],
        _ => [keys, values],
    }
}
