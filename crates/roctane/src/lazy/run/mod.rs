//! Queues a group's kernels through the eager ops.

mod growing;
mod joins;

use std::sync::Arc;

pub(super) use growing::Reach;

use super::Graph;
use super::group::{Ended, Group, Work};
use super::node::Node;
use super::op::{Attention, Convolution, GroupNorm, Op};
use super::value::View;
use crate::sync::lock;
use crate::{Conv, ConvAlgorithm, Device, Ending, Interpolation, Norm, Resize, Result, Scores, Tensor};

impl Graph {
    /// Stores the group's root, whose inputs are stored. If it fails, every node is as it was.
    pub(super) fn run_group(&self, group: &Group) -> Result<()> {
        let root = &group.root;
        let _running = lock(&root.running);
        if root.op().is_none() {
            return Ok(());
        }
        let target = Target { graph: self, group, device: self.handle(root.is_weight), root };
        let result = match &group.work {
            Work::Expression(expression, inputs) => {
                let inputs = inputs.iter().map(|input| self.tensor(input)).collect::<Result<Vec<_>>>()?;
                let inputs: Vec<_> = inputs.iter().collect();
                let output = target.output(&inputs)?;
                self.working.compute(expression, &inputs, &output).map(|()| output)
            }
            Work::Product(ended) => target.product(ended),
            Work::Alone(op) => target.alone(op),
        };
        root.store(result?);
        Ok(())
    }

    fn optional(&self, view: &Option<View>) -> Result<Option<Tensor>> {
        view.as_ref().map(|view| self.tensor(view)).transpose()
    }

    /// The scale and the shift of a GroupNorm, from the moments that a convolution left if there are any.
    fn norm(&self, norm: &GroupNorm, images: &Tensor) -> Result<Norm> {
        let left = norm.images.node.state().derived.moments.clone();
        let moments = match left.filter(|(groups, _)| *groups == norm.groups && norm.images.is_node()) {
            Some((_, moments)) => moments,
            None => self.working.moments(images, norm.groups)?,
        };
        self.working.norm(&moments, &self.widened(&norm.weight)?, &self.widened(&norm.bias)?, norm.epsilon)
    }
}

/// The node that is being stored.
struct Target<'a> {
    graph: &'a Graph,
    group: &'a Group,
    /// The handle that allocates its result.
    device: &'a Device,
    root: &'a Arc<Node>,
}

impl Target<'_> {
    /// Its slice of a join, unless that lies in the memory of one of `inputs`.
    fn slot<'t>(&self, inputs: impl IntoIterator<Item = &'t Tensor>) -> Result<Option<Tensor>> {
        let Some(place) = &self.group.place else { return Ok(None) };
        let slot = self.graph.slot(place)?;
        Ok(slot.filter(|slot| !inputs.into_iter().any(|input| Arc::ptr_eq(&input.buffer, &slot.buffer))))
    }

    /// Its slot, or else new memory.
    fn output(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.slot(inputs.iter().copied())?.map_or_else(|| self.graph.allocate(self.root), Ok)
    }

    fn alone(&self, op: &Op) -> Result<Tensor> {
        let (&Self { graph, device, .. }, form) = (self, &self.root.form);
        match op {
            Op::Empty => graph.allocate(self.root),
            Op::Fill(number) => device.full(&form.shape, *number, form.dtype),
            Op::Copy(view) => self.copy(view),
            Op::Join(axis, parts) => self.join(*axis, parts),
            Op::Reduce(Some(fold), axes, view) => device.reduce(*fold, &graph.tensor(view)?, axes),
            Op::Reduce(None, axes, view) => device.mean(&graph.tensor(view)?, axes),
            Op::Attention(attention) => self.attention(attention),
            Op::Rotate([x, cosines, sines], pairing) => {
                let operands = [&graph.tensor(x)?, &graph.tensor(cosines)?, &graph.tensor(sines)?];
                let output = self.output(&operands)?;
                device.rotate_into(operands, *pairing, &output).map(|()| output)
            }
            Op::Conv(conv) => self.convolution(conv),
            Op::GroupNorm(norm) => {
                let images = graph.tensor(&norm.images)?;
                device.normalize(&images, &graph.norm(norm, &images)?, norm.activation)
            }
            Op::Doubled(images) => {
                let sizes = [2, 3].map(|axis| Resize::new(form.shape[axis], Interpolation::Nearest));
                device.interpolate(&graph.tensor(images)?, &sizes)
            }
            Op::Pointwise(..) | Op::Rows(_) | Op::Product(_) => unreachable!("these have groups of their own kind"),
        }
    }

    fn product(&self, ended: &Ended) -> Result<Tensor> {
        let (graph, shape) = (self.graph, &self.root.form.shape);
        let (mut left, small) = (graph.tensor(&ended.product.left)?, &ended.product.small);
        let right = small.is_none().then(|| graph.tensor(&ended.product.right)).transpose()?;
        // The ending may divide a matrix's rows among several axes.
        if let (&[_, depth], 2) = (&left.shape[..], ended.product.right.shape().len()) {
            left = left.reshape(&[&shape[..shape.len() - 1], &[depth]].concat())?;
        }
        let [bias, gate, residual] = ended.terms.each_ref().map(|term| graph.optional(term));
        let (bias, gate, residual) = (bias?, gate?, residual?);
        let slot = self.slot([&left].into_iter().chain(&right).chain(&bias).chain(&gate).chain(&residual))?;
        let [bias, gate, residual, output] = [&bias, &gate, &residual, &slot].map(Option::as_ref);
        let ending = Ending { bias, activation: ended.activation, gate, residual, output };
        ended.product.policy.scope(|| match (small, &right) {
            (Some(small), _) => graph.multiply(self.device, &left, &small.weight, ending),
            (None, right) => self.device.matmul_ending(&left, right.as_ref().expect("it is dense"), ending),
        })
    }

    fn attention(&self, attention: &Attention) -> Result<Tensor> {
        let graph = self.graph;
        let [queries, keys, values] = [&attention.queries, &attention.keys, &attention.values].map(|x| graph.tensor(x));
        let (queries, keys, values, bias) = (queries?, keys?, values?, graph.optional(&attention.bias)?);
        let output = self.output(&[&queries, &keys, &values].into_iter().chain(&bias).collect::<Vec<_>>())?;
        let scores = bias.iter().fold(attention.scoring.scores(), Scores::biased).output(&output);
        self.device.attention_heads(&queries, &keys, &values, scores)
    }

    fn convolution(&self, conv: &Convolution) -> Result<Tensor> {
        let graph = self.graph;
        let (images, residual) = (graph.tensor(&conv.images)?, graph.optional(&conv.residual)?);
        let filter = conv.filter.with_bias(conv.bias.as_ref().map(|bias| graph.widened(bias)).transpose()?);
        let norm = conv.norm.as_ref().map(|norm| Ok((graph.norm(norm, &images)?, norm.activation))).transpose()?;
        let slot = self.slot([&images].into_iter().chain(&residual))?.filter(|slot| slot.strides[1] == 1);

        let [[top, bottom], [left, right]] = conv.padding;
        let mut steps = Conv::default().padding_sides(top, bottom, left, right);
        steps = norm.iter().fold(steps, |steps, (norm, activation)| steps.norm(norm, *activation));
        steps = slot.iter().fold(residual.iter().fold(steps, Conv::residual), Conv::output);
        steps = if conv.relu { steps.relu() } else { steps };
        steps = if conv.is_builtin { steps.algorithm(ConvAlgorithm::Builtin) } else { steps };

        let Some(groups) = self.root.state().derived.groups else { return self.device.conv2d(&images, &filter, steps) };
        let (output, moments) = self.device.conv2d_with_moments(&images, &filter, steps, groups)?;
        self.root.state().derived.moments = Some((groups, moments));
        Ok(output)
    }
}
