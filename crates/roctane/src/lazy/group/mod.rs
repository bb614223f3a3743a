//! From waiting nodes to the kernels that compute them. Nothing here touches a device or changes a node.
//!
//! The passes, in order:
//!
//! 1. `survey` finds the nodes, and who reads each.
//! 2. `ending` gives each product the pointwise steps after it.
//! 3. `pointwise` gathers the other steps, from the youngest back, into expressions.
//! 4. `place` sends results straight to their slices of joins.
//!
//! No pass changes a result's bits.

mod ending;
mod place;
mod pointwise;
mod survey;

use std::fmt;
use std::sync::Arc;

pub(super) use ending::Ended;
pub(super) use place::Place;
use survey::Survey;

use super::Expression;
use super::node::Node;
use super::op::Op;
use super::value::View;

/// Why nodes are to run.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Demand {
    /// They are read, and so must be stored.
    Read,
    /// The program holds them, and waits for the device.
    Drained,
    /// The program holds them, and has gone on for a long time.
    Aged,
}

/// The work that stores one node.
pub(super) struct Group {
    pub root: Arc<Node>,
    /// The recorded op that errors name.
    pub name: &'static str,
    pub work: Work,
    /// The nodes that it computes and does not store.
    pub members: Vec<Arc<Node>>,
    pub place: Option<Arc<Place>>,
    /// Why the root is not inside a later group.
    reason: &'static str,
}

pub(super) enum Work {
    /// The root's own op.
    Alone(Arc<Op>),
    Expression(Expression, Vec<View>),
    Product(Box<Ended>),
}

impl Work {
    pub fn for_each_input<'a>(&'a self, mut visit: impl FnMut(&'a View)) {
        match self {
            Self::Alone(op) => op.for_each_input(visit),
            Self::Expression(_, inputs) => inputs.iter().for_each(visit),
            Self::Product(ended) => {
                ended.product.for_each_input(&mut visit);
                ended.terms.iter().flatten().for_each(visit);
            }
        }
    }
}

/// The groups that compute `nodes`, in the order in which their roots were recorded.
pub(super) fn plan(nodes: Vec<Arc<Node>>, demand: Demand) -> Vec<Group> {
    let mut survey = Survey::new(nodes, demand);
    ending::claim(&mut survey);
    let mut groups = Vec::with_capacity(survey.entries.len());
    for index in 0..survey.entries.len() {
        let entry = &mut survey.entries[index];
        let product = entry.product.take();
        if product.is_none() && entry.is_claimed {
            continue;
        }
        let (root, op) = (Arc::clone(&entry.node), Arc::clone(&entry.op));
        let (name, (work, members)) = match product {
            Some((ended, members)) => ("matmul", (Work::Product(ended), members)),
            None if pointwise::may_gather(&survey, &op) => (op.name(), pointwise::gather(&mut survey, index)),
            None => (op.name(), (Work::Alone(op), Vec::new())),
        };
        let members = members.into_iter().map(|member| Arc::clone(&survey.entries[member].node)).collect();
        let place = place::choose(&mut survey, index);
        groups.push(Group { root, name, work, members, place, reason: survey.reason(index) });
    }
    groups.reverse();
    groups
}

/// An op in the log's words.
fn describe(op: &Op) -> String {
    let words = match op {
        Op::Pointwise(super::Pointwise::Unary(function), _) => format!("{function:?}"),
        Op::Pointwise(super::Pointwise::Binary(function), _) => format!("{function:?}"),
        Op::Conv(conv) => {
            let steps = [
                (conv.norm.is_some(), "group_norm"),
                (conv.filter.upsamples(), "upsample"),
                (true, "conv2d"),
                (conv.bias.is_some(), "bias"),
                (conv.residual.is_some(), "residual"),
                (conv.relu, "relu"),
            ];
            steps.iter().filter(|step| step.0).map(|step| step.1).collect::<Vec<_>>().join(" + ")
        }
        other => other.name().into(),
    };
    words.to_lowercase()
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut nodes: Vec<_> = self.members.iter().chain([&self.root]).collect();
        nodes.sort_by_key(|node| node.id);
        let steps: Vec<_> = nodes.iter().filter_map(|node| node.op()).map(|op| describe(&op)).collect();
        write!(f, "{} gives {:?} of {}", steps.join(" + "), self.root.form.shape, self.root.form.dtype)?;
        if self.place.is_some() { write!(f, ", in a slice of a join") } else { write!(f, ": {}", self.reason) }
    }
}
