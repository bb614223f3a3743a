//! Where kernels record an index that is out of range, and who is told of it.
//!
//! Each indexing op has a record of its own. Its fault goes to the thread that queued it, and to whoever reads a
//! result that depends on it. So every op that launches a kernel ends with [`Device::inherit`].

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use bytemuck::{Pod, Zeroable};

use crate::context::Context;
use crate::memory::{Cause, Doubts, Fault, Region, Round, SLOTS, Verdict};
use crate::sync::lock;
use crate::transfer::Span;
use crate::{Device, Result, Tensor};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    filled: u32,
    is_signed: u32,
    index: u64,
    bound: u64,
}

const TABLE_BYTES: usize = SLOTS * size_of::<Record>();

/// Records are zeroed so many at a time, as ops come to need them.
const CLEARED_TOGETHER: usize = SLOTS / 32;

/// The most collectives of a round.
const MOST_VERDICTS: usize = 1 << 16;

/// The most threads whose fault waits for them. One that has ended never collects its own.
const MOST_UNTOLD: usize = 1024;

/// A device's records. They are no [`Buffer`](crate::memory::Buffer), which would keep its device open for ever.
#[derive(Default)]
pub(crate) struct IndexFaults(Mutex<State>);

#[derive(Default)]
struct State {
    /// Allocated by the first op that takes indices.
    table: Option<(u64, Region)>,
    /// How many of its first records have been zeroed since the last fault.
    cleared: usize,
    round: Arc<Round>,
    /// The thread that queued each op of the round.
    threads: Vec<ThreadId>,
    /// The collectives among them, by slot.
    verdicts: Vec<(usize, Arc<Verdict>)>,
    /// The faults that each thread's next wait reports.
    untold: VecDeque<(ThreadId, Vec<Arc<Fault>>)>,
}

fn span((address, region): (u64, Region), first: usize, records: usize) -> Span {
    let size = size_of::<Record>();
    Span { address: address + (first * size) as u64, len: records * size, padding: 0, region: region.start }
}

impl State {
    /// Waits for the round's ops, reads their records and begins the next.
    fn end_round(&mut self, context: &Context) -> Result<()> {
        let Some(table) = self.table else { return Ok(()) };
        let mut records = vec![Record::zeroed(); self.threads.len()];
        // SAFETY: the table has a record for each op of a round, and lives as long as the context.
        unsafe { context.transfers.download(span(table, 0, records.len()), bytemuck::cast_slice_mut(&mut records)) }?;
        let of_index = |(slot, record): (usize, &Record)| {
            let index = if record.is_signed != 0 { (record.index as i64).into() } else { record.index.into() };
            (record.filled != 0).then_some((slot, Cause::Index { index, extent: record.bound as usize }))
        };
        let of_group = |(slot, verdict): (_, Arc<Verdict>)| Some((slot, Cause::Collective(verdict.get()?.clone())));
        let causes =
            records.iter().enumerate().filter_map(of_index).chain(self.verdicts.drain(..).filter_map(of_group));
        let fault = |(slot, cause)| Arc::new(Fault { slot, cause, thread: self.threads[slot], told: false.into() });
        let faults: Vec<_> = causes.map(fault).collect();
        if !faults.is_empty() {
            self.cleared = 0;
        }
        faults.iter().for_each(|fault| self.keep_for_its_thread(fault));
        self.threads.clear();
        std::mem::take(&mut self.round).get_or_init(|| faults);
        Ok(())
    }

    /// Puts a collective in the slot of this thread's last one, once half of the slots are taken. Ending the round would
    /// make the host wait, and a failure that ends a group is likely to be that of both.
    fn share_slot(&mut self, verdict: &Arc<Verdict>) -> Option<Doubts> {
        let is_crowded = self.threads.len() >= SLOTS / 2 && self.verdicts.len() < MOST_VERDICTS;
        let &(slot, _) = self.verdicts.last().filter(|_| is_crowded)?;
        (self.threads[slot] == thread::current().id()).then(|| {
            self.verdicts.push((slot, Arc::clone(verdict)));
            Doubts::about(&self.round, slot)
        })
    }

    fn keep_for_its_thread(&mut self, fault: &Arc<Fault>) {
        match self.untold.iter_mut().find(|(thread, _)| *thread == fault.thread) {
            Some((_, faults)) if faults.len() < SLOTS => faults.push(Arc::clone(fault)),
            Some(_) => {}
            None => self.untold.push_back((fault.thread, vec![Arc::clone(fault)])),
        }
        if self.untold.len() > MOST_UNTOLD {
            self.untold.pop_front();
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some((address, region)) = lock(&self.index_faults.0).table {
            lock(&self.memory).free(address, TABLE_BYTES, region);
        }
    }
}

impl Doubts {
    pub(crate) fn of<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        let mut all = Self::default();
        tensors.into_iter().for_each(|tensor| tensor.buffer.standing.add_to(&mut all));
        all
    }
}

impl Device {
    /// Notes that `output` was just computed from `inputs`. One that is updated in place is among its own inputs.
    pub(crate) fn inherit<'a>(&self, output: &Tensor, inputs: impl IntoIterator<Item = &'a Tensor>) {
        self.pass_on(Doubts::of(inputs), output);
    }

    /// [`Device::inherit`], for an op that drops or overwrites its inputs before it ends.
    pub(crate) fn pass_on(&self, doubts: Doubts, output: &Tensor) {
        if !self.is_rehearsing() {
            output.buffer.standing.write(doubts, || output.len() * output.dtype.size() == output.buffer.len());
        }
    }

    /// Runs `launches`, which compute `output` from `inputs`, with the address of a record.
    pub(crate) fn recording_faults(
        &self,
        output: &Tensor,
        inputs: &[&Tensor],
        launches: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        if self.skips_work()? { launches(0) } else { self.join_round(output, inputs, |_, record| launches(record)) }
    }

    /// Notes that `output` comes from a collective that the compute stream waits for. It fails if that has.
    pub(crate) fn rely_on(&self, verdict: &Arc<Verdict>, output: &Tensor) -> Result<()> {
        let Some(cause) = verdict.get() else {
            if let Some(mut doubts) = lock(&self.context.index_faults.0).share_slot(verdict) {
                doubts.merge(&mut Doubts::of([output]));
                self.pass_on(doubts, output);
                return Ok(());
            }
            return self.join_round(output, &[output], |state, _| {
                state.verdicts.push((state.threads.len() - 1, Arc::clone(verdict)));
                Ok(())
            });
        };
        let (cause, thread, mut doubts) = (Cause::Collective(cause.clone()), thread::current().id(), Doubts::default());
        let fault = Arc::new(Fault { slot: 0, cause, thread, told: true.into() });
        doubts.add_fault(&fault);
        self.pass_on(doubts, output);
        Err(fault.error())
    }

    /// Gives an op the round's next slot, and calls `queue` with the address of its record.
    fn join_round(
        &self,
        output: &Tensor,
        inputs: &[&Tensor],
        queue: impl FnOnce(&mut State, u64) -> Result<()>,
    ) -> Result<()> {
        let context = &*self.context;
        // Held throughout, so that no round ends between an op's joining it and its launches.
        let mut state = lock(&context.index_faults.0);
        let table = match state.table {
            Some(table) => table,
            None => *state.table.insert(context.allocate(TABLE_BYTES, true)?),
        };
        if state.threads.len() == SLOTS {
            state.end_round(context)?;
        }
        let slot = state.threads.len();
        if slot == state.cleared {
            let zeros = [Record::zeroed(); CLEARED_TOGETHER];
            let records = span(table, slot, CLEARED_TOGETHER);
            // SAFETY: these records lie in the table, which lives as long as the context.
            unsafe { context.transfers.upload(records, bytemuck::cast_slice(&zeros), || false) }?;
            state.cleared += CLEARED_TOGETHER;
        }
        state.threads.push(thread::current().id());
        let mut doubts = Doubts::about(&state.round, slot);
        doubts.merge(&mut Doubts::of(inputs.iter().copied()));
        self.pass_on(doubts, output);
        queue(&mut state, table.0 + (slot * size_of::<Record>()) as u64)
    }

    /// Reports a bad index that `read` depends on, or else one of this thread's that it has not been told of.
    pub(crate) fn check_indices(&self, read: Option<&Tensor>) -> Result<()> {
        if self.is_rehearsing() {
            return Ok(());
        }
        let reader = thread::current().id();
        let mut state = lock(&self.context.index_faults.0);
        let mut doubts = Doubts::of(read);
        if doubts.is_unchecked() || state.threads.contains(&reader) {
            state.end_round(&self.context)?;
            doubts.settle();
        }
        let error = |fault: &Arc<Fault>| Err(fault.error());
        let behind = doubts.faults().iter().find(|fault| fault.stops(reader));
        if let Some(fault) = behind.filter(|fault| fault.thread != reader) {
            return error(fault);
        }
        let place = state.untold.iter().position(|(thread, _)| *thread == reader);
        let (_, untold) = place.and_then(|place| state.untold.remove(place)).unwrap_or((reader, Vec::new()));
        let own = || behind.into_iter().chain(&untold);
        // An error from the read of something else says nothing about the bad result, whose own read must still fail.
        if read.is_none() || behind.is_some() {
            own().for_each(|fault| fault.told.store(true, Ordering::Relaxed));
        }
        own().next().map_or(Ok(()), error)
    }
}
