//! The graph of one device: what becomes of a recorded op, and when waiting work starts.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::{SmallVec, smallvec};

use super::group::{self, Demand, Group, Work};
use super::kept::Keeping;
use super::load::Batch;
use super::node::{Contents, Node};
use super::op::Op;
use super::value::View;
use super::window::Windows;
use super::{Pointwise, Value, WeightScope, patterns};
use crate::context::Buffer;
use crate::tensor::byte_len;
use crate::{Binary, DType, Device, Error, MemoryStats, Result, Tensor};

/// Fewer groups than this are launched sooner than a thread wakes.
const RELAYED_GROUPS: usize = 16;

/// Records ops on a device, and runs them late and fused. Any thread may use it, and read any of its values.
pub struct Graph {
    pub(super) working: Device,
    weights: Device,
    /// A form, from which the others take their device.
    pub(super) nothing: Tensor,
    windows: Windows,
    fuses: bool,
    pub(super) offloads: bool,
    pub(super) keeping: Keeping,
    pub(super) batch: Batch,
    /// The most working memory that there can ever be.
    pub(super) ceiling: usize,
    /// `ROCTANE_LOG` asks for the log, which a framework's program has no subscriber to show.
    prints: bool,
}

/// The first error of a run, and the ids of the nodes that it left without a result.
struct Failure {
    error: Error,
    stranded: HashSet<u64>,
}

impl Graph {
    /// A graph with nothing in it.
    pub fn new(device: Device) -> Self {
        let level = std::env::var("ROCTANE_LOG").unwrap_or_default().to_lowercase();
        let MemoryStats { budget, limit, .. } = device.memory();
        Self {
            nothing: Tensor::from_buffer(Arc::new(Buffer::imaginary(&device.context, 0, 0)), &[0], DType::U8),
            windows: Windows::default(),
            fuses: device.context.fusion.unwrap_or(true),
            offloads: device.context.offload.is_some(),
            keeping: Keeping::default(),
            batch: Batch::default(),
            ceiling: budget.unwrap_or(device.chip().memory_bytes).min(limit.unwrap_or(usize::MAX)),
            prints: ["debug", "trace"].contains(&level.as_str()),
            weights: device.for_weights(),
            working: device,
        }
    }

    /// The handle for eager ops. What it makes in a [`WeightScope`] counts as weights.
    pub fn device(&self) -> &Device {
        self.handle(WeightScope::is_entered())
    }

    pub(super) fn handle(&self, weights: bool) -> &Device {
        if weights { &self.weights } else { &self.working }
    }

    /// Runs what every thread has recorded and still holds, and waits for it.
    ///
    /// Another thread's op that fails is left for that value's reader to report.
    pub fn synchronize(&self) -> Result<()> {
        let outcome = self.flush().and(self.finish_loading());
        self.working.synchronize().and(outcome)
    }

    /// As [`synchronize`](Self::synchronize), but it only queues the work.
    pub fn flush(&self) -> Result<()> {
        self.keep_loose();
        let [own, others] = self.windows.drain();
        let _ = self.run(others, Demand::Drained, u64::MAX);
        self.run(own, Demand::Drained, u64::MAX).map_err(|failure| failure.error)
    }

    /// Tries `work` again if memory ran out, once the waiting ops have let go of their inputs.
    pub(super) fn with_room<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        match work() {
            Err(error) if error.is_out_of_memory() && (self.fuses || self.offloads) => {
                let _ = self.flush();
                work()
            }
            outcome => outcome,
        }
    }

    /// Gives a node its result, if it has none.
    pub(super) fn evaluate(&self, node: &Arc<Node>) -> Result<()> {
        if !node.is_waiting() {
            return Ok(());
        }
        self.with_room(|| self.run(vec![Arc::clone(node)], Demand::Read, u64::MAX).map_err(|failure| failure.error))
    }

    /// Records a checked op, or the pattern that it completes.
    pub(super) fn record(&self, op: Op, form: Tensor) -> Result<Value> {
        if self.matches_patterns()
            && !form.is_empty()
            && let Some(value) = patterns::rewrite(self, &op, &form)?
        {
            op.for_each_input(|input| shelve_unread(&input.node));
            return Ok(value);
        }
        self.add(op, form)
    }

    pub(super) fn matches_patterns(&self) -> bool {
        self.fuses && !WeightScope::is_entered()
    }

    /// Makes a node of an op as it is.
    pub(super) fn add(&self, op: Op, form: Tensor) -> Result<Value> {
        let (is_weight, bytes) = (WeightScope::is_entered(), byte_len(&form.shape, form.dtype)?);
        let is_oversized = bytes > self.ceiling / 8 && bytes > self.working.available()?.bytes;
        let mut waits = self.fuses && !is_weight && (!is_oversized || may_never_be_stored(&op));
        waits &= !matches!(&op, Op::Conv(conv) if !conv.is_builtin);
        waits |= matches!(op, Op::Empty | Op::Collective(_));

        // Most results lie as one of their inputs does, and share its form.
        let mut shared = None;
        op.for_each_input(|input| {
            let known = &input.node.form;
            if shared.is_none()
                && (known.dtype, &known.shape, &known.strides) == (form.dtype, &form.shape, &form.strides)
            {
                shared = Some(Arc::clone(known));
            }
        });
        let (op, form) = (Arc::new(op), shared.unwrap_or_else(|| form.into()));
        let node = Node::new(form, Contents::Waiting(Arc::clone(&op)), is_weight, is_oversized);
        node.follows_blocks.store(super::small::follows_blocks(&op), Relaxed);
        op.for_each_input(|input| waits &= !input.node.add_reader(&node));
        if let Op::Fill(number) = *op {
            node.state().constant = Some(number).filter(|_| self.fuses);
        }
        drop(op);
        let value = Value::new(View::whole(&node));
        if !waits {
            self.evaluate(&node)?;
        } else if let Some((held, last_old)) = self.windows.push(&node, self.working.context.waits.load(Relaxed))
            && let Err(failure) = self.run(held, Demand::Aged, last_old)
            && failure.stranded.contains(&node.id)
        {
            return Err(failure.error);
        }
        Ok(value)
    }

    /// Groups `nodes` and all that they wait for, and runs the groups up to the id `last`.
    ///
    /// A group that fails keeps its op, as do those after it, so that a later read tries again.
    fn run(&self, nodes: Vec<Arc<Node>>, demand: Demand, last: u64) -> Result<(), Box<Failure>> {
        let groups = group::plan(nodes, demand);
        self.working.context.gpu.batch(groups.len() >= RELAYED_GROUPS, || self.run_groups(groups, demand, last))
    }

    fn run_groups(&self, groups: Vec<Group>, demand: Demand, last: u64) -> Result<(), Box<Failure>> {
        let (mut failure, mut postponed) = (None::<Failure>, HashSet::new());
        for group in groups {
            if demand == Demand::Aged && awaits_peers(&group.work, &postponed) {
                postponed.insert(group.root.id);
                continue;
            }
            let mut is_stranded = false;
            if let Some(Failure { stranded, .. }) = &failure {
                group.work.for_each_input(|input| is_stranded |= stranded.contains(&input.node.id));
            }
            if !is_stranded {
                if group.root.id > last {
                    continue;
                }
                self.log(|| group.to_string());
                let Err(error) = self.run_group(&group) else {
                    group.members.iter().for_each(|member| member.note_fused());
                    continue;
                };
                failure.get_or_insert(Failure { error: error.in_op(group.name), stranded: HashSet::new() });
            }
            for node in group.members.iter().chain([&group.root]) {
                node.shelve();
                failure.iter_mut().for_each(|failure| failure.stranded.extend([node.id]));
            }
        }
        failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    pub(super) fn log(&self, line: impl FnOnce() -> String) {
        if self.prints {
            use std::io::Write;
            let _ = writeln!(std::io::stderr(), "roctane: {}", line());
        } else {
            tracing::debug!("{}", line());
        }
    }
}

/// Whether work is a collective that another rank of this process has yet to call for, or reads what is `postponed`
/// behind one. This very thread may be the one to make that call.
fn awaits_peers(work: &Work, postponed: &HashSet<u64>) -> bool {
    let mut awaits = matches!(work, Work::Alone(op) if matches!(&**op, Op::Collective(pending) if !pending.is_met()));
    if !postponed.is_empty() {
        work.for_each_input(|input| awaits |= postponed.contains(&input.node.id));
    }
    awaits
}

/// Whether an op may be a step of attention, of a norm or of a convolution, and so need not fit in memory.
fn may_never_be_stored(op: &Op) -> bool {
    let is_waiting_mean = |view: &View| view.node.is_waiting() && view.form.is_broadcast();
    match op {
        Op::Doubled(_) | Op::GroupNorm(_) | Op::Pointwise(Pointwise::Cast(DType::F32), _) => true,
        Op::Rows(rows) if rows.is_open || rows.norm.dtype != rows.rows.dtype() => true,
        Op::Pointwise(Pointwise::Binary(Binary::Sub), args) if args[1].view().is_some_and(is_waiting_mean) => true,
        Op::Product(product) => product.left.shape().len() > 2 && !product.right.node.is_weight,
        Op::Pointwise(..) | Op::Rows(_) => {
            let mut follows = false;
            op.for_each_input(|input| follows |= input.node.is_oversized && input.node.is_waiting());
            follows
        }
        _ => false,
    }
}

/// Shelves the steps that a pattern has passed over. They end at its operands, which it reads.
pub(super) fn shelve_unread(node: &Arc<Node>) {
    let mut passed: SmallVec<[_; 8]> = smallvec![Arc::clone(node)];
    while let Some(node) = passed.pop() {
        if node.is_due()
            && !node.has_due_reader()
            && let Some(op) = node.op()
        {
            node.shelve();
            op.for_each_input(|input| passed.push(Arc::clone(&input.node)));
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({})", self.working)
    }
}
