//! Runs a product as its choice says.

use super::choice::{self, Choice};
use super::problem::{Problem, Shape, matrix};
use super::route::Call;
use super::{MatmulPolicy, MatmulUse};
use crate::driver::{Operands, Terms};
use crate::ops::choices::Planned;
use crate::ops::matrix::dense::Dense;
use crate::{DType, Device, Ending, Error, Result, Tensor};

/// A product of a plan.
#[derive(Clone)]
pub(crate) struct PlannedProduct {
    policy: MatmulPolicy,
    /// A product with small weights has none.
    problem: Option<Problem>,
    choice: Choice,
}

impl PlannedProduct {
    /// Counts products by engine and reason, in the order in which each pair first comes. Each is given with the number
    /// of times that it runs.
    pub fn tally<'a>(all: impl Iterator<Item = (&'a Planned, usize)>) -> Vec<MatmulUse> {
        let mut uses: Vec<MatmulUse> = Vec::new();
        for (planned, count) in all {
            let Planned::Product(Self { choice: Choice { engine, reason, .. }, .. }) = planned else { continue };
            match uses.iter_mut().find(|used| used.engine == *engine && used.reason == *reason) {
                Some(used) => used.count = used.count.saturating_add(count),
                None => uses.push(MatmulUse { engine: engine.to_string(), reason: reason.to_string(), count }),
            }
        }
        uses
    }
}

impl Device {
    /// Queues the product on what the policy chooses.
    pub(crate) fn dense_product(&self, product: &Dense) -> Result<()> {
        let policy = self.matmul_policy();
        let copy_if_unreadable = |operand: &Tensor| {
            (policy == MatmulPolicy::Vendor && matrix(operand).is_none()).then(|| self.fresh_copy(operand)).transpose()
        };
        let copies = [copy_if_unreadable(product.left)?, copy_if_unreadable(product.right)?];
        let (left, right) = (copies[0].as_ref().unwrap_or(product.left), copies[1].as_ref().unwrap_or(product.right));
        let product = &Dense { left, right, ..*product };
        self.run_product(product, &self.choose_product(policy, Problem::of(product))?)
    }

    /// Whether the policy would give a layer with factors of `dtype` and this `[batch, rows, columns]` to a library.
    pub(crate) fn has_library(&self, policy: MatmulPolicy, dtype: DType, result: &[usize], depth: usize) -> bool {
        let extents = [0, 1, 2].map(|axis| result[axis]);
        choice::has_library(policy, &Shape { dtype, extents, depth, transposed: [false, true] }, self)
    }

    /// Counts a product with small weights, which no library is offered, among those of a plan.
    pub(crate) fn note_builtin(&self, reason: &'static str) -> Result<()> {
        if self.is_rehearsing() {
            let planned =
                PlannedProduct { policy: self.matmul_policy(), problem: None, choice: Choice::builtin(reason) };
            self.rehearse(|notes| notes.choices.push(Planned::Product(planned)));
        }
        let is_same = |planned: &Planned| matches!(planned, Planned::Product(PlannedProduct { problem: None, .. }));
        self.planned_choice(|planned| is_same(planned).then_some(())).unwrap_or(Ok(()))
    }

    /// Chooses, or in a plan's run repeats the rehearsal's choice.
    fn choose_product(&self, policy: MatmulPolicy, problem: Problem) -> Result<Choice> {
        let planned = self.planned_choice(|planned| match planned {
            Planned::Product(planned) if planned.choice.calls.is_empty() || planned.problem == Some(problem) => {
                (planned.policy == policy).then(|| planned.choice.clone())
            }
            _ => None,
        });
        let choose =
            || choice::choose(policy, &problem, self).or_else(|error| self.context.gpu.check().and(Err(error)));
        let choice = planned.unwrap_or_else(choose)?;
        if self.is_rehearsing() {
            let planned = PlannedProduct { policy, problem: Some(problem), choice: choice.clone() };
            self.rehearse(|notes| notes.choices.push(Planned::Product(planned)));
        } else {
            tracing::debug!(product = %problem.shape, engine = %choice.engine, reason = %choice.reason, "chose the engine");
            if problem.shape.dtype == problem.result {
                self.note_product_for_tuning(problem.shape);
            }
        }
        Ok(choice)
    }

    pub(super) fn run_product(&self, whole: &Dense, choice: &Choice) -> Result<()> {
        match &choice.calls[..] {
            [] => self.builtin_product(whole),
            [call] => self.run_call(whole, call, choice),
            calls => calls.iter().try_for_each(|call| {
                let (origin, extents) = (call.origin, call.extents());
                let part = |tensor: &Tensor, axes: &[usize]| {
                    axes.iter().try_fold(tensor.clone(), |view, &axis| view.narrow(axis, origin[axis], extents[axis]))
                };
                let terms = whole.ending.terms().map(|term| term.map(|term| part(term, &[0, 1, 2])).transpose());
                let [bias, gate, residual] = terms;
                let (bias, gate, residual) = (bias?, gate?, residual?);
                let ending =
                    Ending { bias: bias.as_ref(), gate: gate.as_ref(), residual: residual.as_ref(), ..whole.ending };
                let (left, right) = (&part(whole.left, &[0, 1])?, &part(whole.right, &[0, 2])?);
                self.run_call(&Dense { left, right, output: &part(whole.output, &[0, 1, 2])?, ending }, call, choice)
            }),
        }
    }

    /// Each call gives way on its own, since those before it may have added a residual in place.
    fn run_call(&self, product: &Dense, call: &Call, choice: &Choice) -> Result<()> {
        let stored = match self.call_library_for(product, call) {
            Err(error) if !choice.required && error.is_out_of_memory() => {
                tracing::debug!("{} has no room for its scratch, so builtin runs in its place", choice.engine);
                return self.builtin_product(product);
            }
            Err(error @ Error::Driver { .. }) if !choice.required => {
                tracing::warn!("{} failed, so builtin runs in its place: {error}", choice.engine);
                self.context.products.withdraw(call);
                // No plan has rehearsed this.
                return self.unplanned().builtin_product(product);
            }
            other => other?,
        };
        let (done, ending) = (call.gemm.epilogue, product.ending);
        let rest = Ending {
            bias: ending.bias.filter(|_| !done.bias),
            activation: ending.activation.filter(|_| done.activation.is_none()),
            residual: ending.residual.filter(|_| !done.residual),
            ..ending
        };
        self.end_product(stored.as_ref().unwrap_or(product.output), rest, product.output)
    }

    /// Queues one call on the part of a product that it was made for. It gives what it wrote, if that is not the output.
    pub(super) fn call_library_for(&self, product: &Dense, call: &Call) -> Result<Option<Tensor>> {
        let Call { gemm, algorithm, .. } = call;
        let stored = (!call.direct).then(|| self.empty(&product.output.shape, gemm.dtype)).transpose()?;
        let workspace = (algorithm.workspace > 0).then(|| self.alloc(algorithm.workspace)).transpose()?;
        self.rehearse(|notes| notes.flop += 2.0 * f64::from(gemm.depth) * product.output.len() as f64);
        if self.skips_work()? {
            return Ok(stored);
        }
        let operands = Operands {
            input: product.left.address(),
            weights: product.right.address(),
            output: stored.as_ref().unwrap_or(product.output).address(),
            workspace: workspace.as_ref().map_or(0, |buffer| buffer.address()),
            workspace_bytes: algorithm.workspace,
        };
        let [bias, _, residual] = product.ending.terms().map(|term| term.map_or(0, Tensor::address));
        let scale = product.ending.scale.map_or(0, Tensor::address);
        let missing = |why| Error::invalid("matmul", format!("the plan was made for another device: {why}"));
        let library = self.gemm_library(call.library, false).map_err(missing)?;
        self.context.transfers.flush()?;
        // SAFETY: the tensors are held until here, and the call was made from their shapes and strides.
        unsafe { library.multiply(gemm, algorithm, &operands, Terms { bias, residual, scale }) }.map(|()| stored)
    }
}
