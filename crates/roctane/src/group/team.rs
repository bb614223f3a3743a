//! The ranks that one process has in a group.
//!
//! Their parts in a collective meet here, and are queued together by the last to come. So one thread can serve them
//! all, and ranks that disagree are refused before the library, which checks nothing, hears of them.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, LazyLock, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use super::GroupId;
use super::links::{Launch, Links};
use crate::driver::{Call, Event, Queue};
use crate::memory::Verdict;
use crate::sync::lock;
use crate::{Device, Error, Result, Tensor};

/// The calls that are matched with each other in order: the whole group's, or those from one rank to another.
pub(super) type Lane = Option<[usize; 2]>;

/// A place in a lane.
type Turn = (u64, Lane);

/// A rank that joined apart is compared with the others of its process only while it is fewer calls behind them.
const REMEMBERED: u64 = 4096;

/// The first rank to take each turn, and what it called.
type Ledger = Mutex<HashMap<Turn, (usize, String)>>;

/// Ranks that join one by one can still be of one process, and then share a ledger.
static LEDGERS: LazyLock<Mutex<HashMap<GroupId, Weak<Ledger>>>> = LazyLock::new(Mutex::default);

/// One rank's part in a collective.
pub(super) struct Part {
    member: usize,
    call: Call,
    /// The memory that the call reads and writes. Nothing else uses it meanwhile.
    _buffers: Vec<Tensor>,
    ready: Arc<Event>,
    done: OnceLock<Arc<Event>>,
    pub verdict: Arc<Verdict>,
}

impl Part {
    /// Whether it has been queued, or has failed.
    pub fn is_met(&self) -> bool {
        self.done.get().is_some() || self.verdict.get().is_some()
    }

    /// Makes its device's later work wait for it, if it has been queued.
    pub fn hold_back_compute(&self) -> Result<()> {
        self.done.get().map_or(Ok(()), |done| done.hold_back(Queue::Compute))
    }
}

/// Freed memory is reused at once by the compute stream.
impl Drop for Part {
    fn drop(&mut self) {
        if self.hold_back_compute().is_err() {
            let _ = self.done.get().map(|done| done.wait());
        }
    }
}

#[derive(Default)]
struct Meetings {
    /// How many calls each member has made in each lane.
    calls: HashMap<(usize, Lane), u64>,
    /// The parts that have come, or why they could not.
    waiting: HashMap<Turn, Vec<Result<Arc<Part>, String>>>,
}

pub(super) struct Team {
    /// Devices, with their ranks.
    pub members: Vec<(Device, usize)>,
    pub size: usize,
    timeout: Duration,
    ledger: Arc<Ledger>,
    meetings: Mutex<Meetings>,
    changed: Condvar,
    links: Links,
}

impl Team {
    pub fn connect(members: Vec<(Device, usize)>, size: usize, id: &GroupId) -> Result<Arc<Self>> {
        let ledger = {
            let mut ledgers = lock(&LEDGERS);
            ledgers.retain(|_, ledger| ledger.strong_count() > 0);
            let ledger = ledgers.get(id).and_then(Weak::upgrade).unwrap_or_default();
            ledgers.insert(id.clone(), Arc::downgrade(&ledger));
            ledger
        };
        let timeout = members[0].0.context.group_timeout;
        let (links, (meetings, changed)) = (Links::connect(&members, size, id, timeout)?, Default::default());
        Ok(Arc::new(Self { members, size, timeout, ledger, meetings, changed, links }))
    }

    pub fn check(&self) -> Result<()> {
        self.links.check()
    }

    /// Takes a member's next turn in a lane. `request` is what it called, in words that the others' must equal.
    ///
    /// A call that failed takes its turn too, or the member's next would be matched with the wrong one.
    pub fn take_turn(
        &self,
        member: usize,
        lane: Lane,
        request: String,
        prepared: Result<(Call, Vec<Tensor>)>,
    ) -> Result<Arc<Part>> {
        let (device, rank) = &self.members[member];
        let part = prepared.and_then(|(call, _buffers)| {
            device.context.transfers.flush()?;
            let mut ready = Event::new(&device.context.gpu)?;
            ready.record(Queue::Compute)?;
            let (done, verdict) = Default::default();
            Ok(Arc::new(Part { member, call, _buffers, ready: ready.into(), done, verdict }))
        });
        let mut meetings = lock(&self.meetings);
        self.check()?;
        let calls = meetings.calls.entry((member, lane)).or_default();
        let turn = (std::mem::replace(calls, *calls + 1), lane);
        let part = part.and_then(|part| self.compare(turn, *rank, request).map(|()| part));

        let is_here = |rank: &usize| self.members.iter().any(|member| member.1 == *rank);
        let (here, all) =
            lane.map_or((self.members.len(), self.size), |pair| (pair.into_iter().filter(is_here).count(), 2));
        let parts = meetings.waiting.entry(turn).or_default();
        parts.push(part.as_ref().cloned().map_err(|error| match error {
            Error::Group { cause } => cause.clone(),
            other => format!("the call of rank {rank} failed: {other}"),
        }));
        let (outcome, is_complete) = (parts.iter().cloned().collect::<Result<Vec<_>, _>>(), parts.len() == here);
        let failure = match outcome {
            Ok(parts) if is_complete => self.launch(&parts).err(),
            Ok(_) => None,
            // Ranks elsewhere cannot be told, and would match their call with the next one.
            Err(cause) if here < all => Some(self.links.fail(Error::group(cause))),
            Err(cause) => Some(Error::group(cause)),
        };
        if let Some(error) = &failure {
            parts.iter().flatten().for_each(|part| _ = part.verdict.set(super::cause_of(error)));
        }
        if is_complete {
            meetings.waiting.remove(&turn);
            let forgotten = turn.0.wrapping_sub(if here < all { REMEMBERED } else { 0 });
            lock(&self.ledger).remove(&(forgotten, lane));
        }
        self.changed.notify_all();
        part.and_then(|part| failure.map_or(Ok(part), Err))
    }

    fn compare(&self, turn: Turn, rank: usize, request: String) -> Result<()> {
        match lock(&self.ledger).entry(turn).or_insert_with(|| (rank, request.clone())) {
            (_, first) if *first == request => Ok(()),
            (other, first) => Err(Error::group(format!(
                "ranks disagree: rank {other} called for {first}, and rank {rank} for {request}"
            ))),
        }
    }

    fn launch(&self, parts: &[Arc<Part>]) -> Result<()> {
        let launches: Vec<_> = parts
            .iter()
            .map(|part| Launch { member: part.member, call: part.call, ready: &part.ready, verdict: &part.verdict })
            .collect();
        // SAFETY: a part holds its buffers, and lets go of them only once the compute stream waits for its event.
        let events = unsafe { self.links.launch(&launches) }?;
        parts.iter().zip(events).for_each(|(part, done)| _ = part.done.set(done));
        Ok(())
    }

    /// Waits until a part has been queued or has failed, which is once this process's other ranks have come.
    pub fn await_launch(&self, part: &Part) {
        let waits = |_: &mut Meetings| !part.is_met() && self.check().is_ok();
        let waited = self.changed.wait_timeout_while(lock(&self.meetings), self.timeout, waits);
        let _meetings = waited.unwrap_or_else(PoisonError::into_inner);
        if !part.is_met() {
            let late = super::too_late("another rank of this process did not make its call", self.timeout);
            _ = part.verdict.set(super::cause_of(&self.links.fail(late)));
            self.changed.notify_all();
        }
    }
}
