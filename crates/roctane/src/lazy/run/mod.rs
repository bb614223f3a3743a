//! Queues a group's kernels through the eager ops.

mod growing;
mod joins;

use std::sync::Arc;

pub(super) use growing::Reach;
use smallvec::SmallVec;

use super::group::{Ended, Group, Work};
use super::node::Node;
use super::op::{Arg, Attention, Convolution, GroupNorm, Op, Rows};
use super::value::View;
use super::{Graph, Pointwise};
use crate::ops::writes_in_place;
use crate::sync::lock;
use crate::{Conv, ConvAlgorithm, Device, Ending, Interpolation, Norm, Operand, Resize, Result, Scores, Tensor};

impl Graph {
    /// Stores the group's root, whose inputs are stored. If it fails, every node is as it was.
    pub(super) fn run_group(&self, group: &Group) -> Result<()> {
        let root = &group.root;
        let _running = lock(&root.running);
        if root.op().is_none() || self.offloads && self.offer_weights(group) {
            return Ok(());
        }
        let target = Target { graph: self, group, device: self.handle(root.is_weight), root };
        let result = match &group.work {
            Work::Expression(expression, inputs) => {
                let inputs = inputs.iter().map(|input| self.tensor(input)).collect::<Result<Vec<_>>>()?;
                let inputs: Vec<_> = inputs.iter().collect();
                let output = target.output(inputs.iter().copied())?;
                self.working.compute(expression, &inputs, &output).map(|()| output)
            }
            Work::Product(ended) => target.product(ended),
            Work::Alone(op) => target.alone(op),
        };
        root.store(result?);
        self.keep(root);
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
    fn output<'t>(&self, inputs: impl IntoIterator<Item = &'t Tensor>) -> Result<Tensor> {
        self.slot(inputs)?.map_or_else(|| self.graph.allocate(self.root), Ok)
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
                let output = self.output(operands)?;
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
            Op::Pointwise(op, args) => self.step(*op, args),
            Op::Rows(Rows { norm, rows, affine: [weight, bias], .. }) => {
                let (rows, weight, bias) = (graph.tensor(rows)?, graph.optional(weight)?, graph.optional(bias)?);
                let (read, affine) = ([&rows].into_iter().chain(&weight).chain(&bias), [&weight, &bias]);
                let (axis, output) = (rows.shape.len() - 1, self.output(read)?);
                graph.working.normalize_rows(*norm, &rows, axis, affine.map(Option::as_ref), Some(&output))
            }
            Op::Collective(pending) => pending.result(),
            Op::Product(_) => unreachable!("it has a group of its own kind"),
        }
    }

    fn step(&self, op: Pointwise, args: &[Arg]) -> Result<Tensor> {
        let mut tensors = [None, None, None];
        for (tensor, arg) in tensors.iter_mut().zip(args) {
            *tensor = arg.view().map(|view| self.graph.tensor(view)).transpose()?;
        }
        let operand = |(arg, tensor)| match arg {
            &Arg::Scalar(number) => Some(Operand::Scalar(number)),
            Arg::View(_) => Option::as_ref(tensor).map(Operand::Tensor),
        };
        let operands: SmallVec<[_; 3]> = args.iter().zip(&tensors).filter_map(operand).collect();
        let output = self.output(tensors.iter().flatten())?;
        op.apply(&self.graph.working, &operands, Some(&output)).map(|_| output)
    }

    fn product(&self, ended: &Ended) -> Result<Tensor> {
        let (graph, shape) = (self.graph, &self.root.form.shape);
        let (mut left, small) = (graph.tensor(&ended.product.left)?, &ended.product.small);
        let right = small.is_none().then(|| graph.tensor(&ended.product.right)).transpose()?;
        // The ending may divide a matrix's rows among several axes.
        if let (&[_, depth], 2) = (&left.shape[..], ended.product.right.shape().len()) {
            let mut rows = shape.clone();
            rows[shape.len() - 1] = depth;
            left = left.reshape(&rows)?;
        }
        let [bias, gate, residual] = ended.terms.each_ref().map(|term| graph.optional(term));
        let (bias, gate, residual) = (bias?, gate?, residual?);
        let slot = self.slot([&left].into_iter().chain(&right).chain(&bias).chain(&gate).chain(&residual))?;
        let [bias, gate, residual, output] = [&bias, &gate, &residual, &slot].map(Option::as_ref);
        let ending = Ending { bias, activation: ended.activation, gate, residual, output, scale: None };
        ended.product.policy.scope(|| match (small, &right) {
            (Some(small), _) => graph.multiply(self.device, &left, &small.weight, ending),
            (None, right) => self.device.matmul_ending(&left, right.as_ref().expect("it is dense"), ending),
        })
    }

    fn attention(&self, attention: &Attention) -> Result<Tensor> {
        let graph = self.graph;
        let [queries, keys, values] = [&attention.queries, &attention.keys, &attention.values].map(|x| graph.tensor(x));
        let (queries, keys, values, bias) = (queries?, keys?, values?, graph.optional(&attention.bias)?);
        let (operands, scores) = ([&queries, &keys, &values], attention.scoring.scores());
        let read = operands.into_iter().chain(&bias);
        let output = if writes_in_place(operands) { Some(self.output(read)?) } else { self.slot(read)? };
        let scores = output.iter().fold(bias.iter().fold(scores, Scores::biased), Scores::output);
        self.device.attention_heads(&queries, &keys, &values, scores)
    }

    fn convolution(&self, conv: &Convolution) -> Result<Tensor> {
        let graph = self.graph;
        let (images, residual) = (graph.tensor(&conv.images)?, graph.optional(&conv.residual)?);
        let filter = conv.filter.lend(self.device, conv.bias.as_ref().map(|bias| graph.widened(bias)).transpose()?)?;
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
