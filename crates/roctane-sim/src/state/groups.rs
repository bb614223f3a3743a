//! The communicators of the stand-in RCCL, and the meetings at which their streams exchange data.
//!
//! Every communicator is nonblocking. A call takes effect only after some polls, so what is queued too soon overtakes
//! it. A meeting runs once it is at the front of every one of its ranks' streams, and holds them all up until then.

use std::collections::HashMap;
use std::ffi::c_int;

use roctane_miopen_sys::*;

use super::exchange::{self, Call, Part};
use super::queues::Point;
use super::{Handle, Outcome, State, Work, misuse, new_handle};

/// A call takes effect at the poll after this many.
const FRUITLESS_POLLS: u32 = 2;

/// The calls that are matched with each other in order: the whole group's, or those from one rank to another.
type Lane = Option<[usize; 2]>;

/// A group's id, a lane, and a place in it.
pub(crate) type MeetingId = (Handle, Lane, u64);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Joining,
    Open,
    Finalizing,
    Finalized,
}

struct Communicator {
    group: Handle,
    rank: usize,
    device: usize,
    phase: Phase,
    polls: u32,
    calls: HashMap<Lane, u64>,
    /// What it has been given and has not queued yet, each with its stream.
    held: Vec<(MeetingId, Handle)>,
}

#[derive(Default)]
struct Group {
    size: usize,
    /// The device of each rank that has joined, even if it has left since.
    devices: HashMap<usize, usize>,
    /// Ranks connect at their first call in a lane, and so each of them waits for the others to make it.
    connected: Vec<Lane>,
}

#[derive(Default)]
struct Meeting {
    parts: Vec<Part>,
    /// The places just before it, in the streams that have it.
    places: Vec<Point>,
    has_run: bool,
}

#[derive(Default)]
pub(crate) struct Groups {
    groups: HashMap<Handle, Group>,
    communicators: HashMap<Handle, Communicator>,
    meetings: HashMap<MeetingId, Meeting>,
}

impl Groups {
    pub fn live(&self) -> usize {
        self.communicators.len()
    }

    pub fn new_id(&mut self) -> Handle {
        let id = new_handle();
        self.groups.insert(id, Group::default());
        id
    }

    fn communicator(&mut self, comm: Handle) -> Outcome<&mut Communicator> {
        let unknown = || misuse(ncclInvalidArgument, "the communicator was destroyed, or never created");
        self.communicators.get_mut(&comm).map_or_else(unknown, Ok)
    }

    fn attendance(&self, (group, lane, _): MeetingId) -> usize {
        if lane.is_some() { 2 } else { self.groups[&group].size }
    }

    /// How far the other streams must run before a meeting can.
    pub fn places(&self, id: MeetingId) -> &[Point] {
        &self.meetings[&id].places
    }
}

impl State {
    pub fn join_group(&mut self, id: Handle, rank: c_int, size: c_int) -> Outcome<Handle> {
        let device = self.current()?;
        let Some(group) = self.groups.groups.get_mut(&id) else {
            return misuse(ncclInvalidArgument, "the id did not come from ncclGetUniqueId");
        };
        if !(0..size).contains(&rank) {
            return misuse(ncclInvalidArgument, format!("there is no rank {rank} among {size}"));
        }
        let (rank, size) = (rank as usize, size as usize);
        // The real library notices neither mistake at once.
        if group.devices.is_empty() || group.size == size && !group.devices.contains_key(&rank) {
            group.size = size;
            group.devices.insert(rank, device);
        }
        let (handle, (calls, held)) = (new_handle(), Default::default());
        let communicator = Communicator { group: id, rank, device, phase: Phase::Joining, polls: 0, calls, held };
        self.groups.communicators.insert(handle, communicator);
        Ok(handle)
    }

    /// Takes a call, to be queued at a later poll.
    pub fn hold_call(&mut self, comm: Handle, stream: Handle, call: Call, [from, to]: [usize; 2]) -> Outcome {
        let &mut Communicator { group, rank, device, phase, ref held, .. } = self.groups.communicator(comm)?;
        if phase != Phase::Open || !held.is_empty() {
            return misuse(ncclInvalidUsage, "the communicator is used before its state is ncclSuccess");
        }
        if self.streams.get(&stream).is_none_or(|stream| stream.device != device) {
            return misuse(ncclInvalidArgument, "the stream is not of the communicator's device");
        }
        let size = self.groups.groups[&group].size;
        let [read, written] = call.ranges(rank, size, [from, to])?;
        let mut uses = Vec::new();
        for (what, range) in [("source", &read), ("destination", &written)].into_iter().filter(|it| !it.1.is_empty()) {
            uses.push(self.device_range(what, range.start, range.len(), device)?);
        }
        let (communicator, lane) = (self.groups.communicator(comm)?, call.lane(rank));
        let count = communicator.calls.entry(lane).or_default();
        let id = (group, lane, std::mem::replace(count, *count + 1));
        communicator.held.push((id, stream));
        communicator.polls = 0;
        self.groups.meetings.entry(id).or_default().parts.push(Part { rank, device, call, read, written, uses });
        Ok(())
    }

    /// What `ncclCommGetAsyncError` says, after any progress that is due.
    pub fn poll_communicator(&mut self, comm: Handle) -> Outcome<ncclResult_t> {
        let communicator = self.groups.communicator(comm)?;
        communicator.polls = communicator.polls.saturating_add(1);
        let &mut Communicator { group: id, phase, polls, .. } = communicator;
        let (next, group) = (communicator.held.first().copied(), &self.groups.groups[&id]);
        let devices: Vec<_> = group.devices.values().copied().collect();
        if devices.iter().any(|&device| self.devices[device].fault.is_some()) {
            return Ok(ncclRemoteError);
        }
        let after = match (phase, next) {
            (Phase::Open | Phase::Finalized, None) => return Ok(ncclSuccess),
            _ if polls <= FRUITLESS_POLLS => return Ok(ncclInProgress),
            (Phase::Joining, _) if devices.len() < group.size => return Ok(ncclInProgress),
            (Phase::Joining, _) if (1..devices.len()).any(|at| devices[..at].contains(&devices[at])) => {
                return Ok(ncclInvalidUsage);
            }
            (Phase::Joining, _) => Phase::Open,
            (Phase::Finalizing, _) if self.has_queued_meeting(comm) => return Ok(ncclInProgress),
            (Phase::Finalizing | Phase::Finalized, _) => Phase::Finalized,
            (Phase::Open, Some((meeting, stream))) => {
                if !group.connected.contains(&meeting.1) {
                    if self.groups.meetings[&meeting].parts.len() < self.groups.attendance(meeting) {
                        return Ok(ncclInProgress);
                    }
                    self.groups.groups.entry(id).or_default().connected.push(meeting.1);
                }
                let place = self.end_of(stream);
                self.groups.meetings.entry(meeting).or_default().places.push(place);
                self.enqueue(stream, Work::Meet(meeting, comm));
                Phase::Open
            }
        };
        let communicator = self.groups.communicator(comm)?;
        communicator.phase = after;
        communicator.held.clear();
        Ok(ncclSuccess)
    }

    pub fn finalize_communicator(&mut self, comm: Handle) -> Outcome {
        let communicator = self.groups.communicator(comm)?;
        if communicator.phase != Phase::Open || !communicator.held.is_empty() {
            return misuse(ncclInvalidUsage, "the communicator is finalized before its state is ncclSuccess");
        }
        (communicator.phase, communicator.polls) = (Phase::Finalizing, 0);
        Ok(())
    }

    /// An abort lets the communicator's streams go on, with what they were to receive unwritten.
    pub fn end_communicator(&mut self, comm: Handle, aborts: bool) -> Outcome {
        let phase = self.groups.communicator(comm)?.phase;
        self.groups.communicators.remove(&comm);
        if !aborts && phase != Phase::Finalized {
            return misuse(ncclInvalidUsage, "the communicator was not finalized, so this could wait for ever");
        }
        Ok(())
    }

    /// Whether a stream can get past a meeting now.
    pub(super) fn can_pass(&self, id: MeetingId, comm: Handle) -> bool {
        let Meeting { parts, places, has_run } = &self.groups.meetings[&id];
        let all_have_come = || {
            places.len() == self.groups.attendance(id)
                && places.iter().all(|&place| self.is_at(place))
                && parts.iter().all(|part| self.devices[part.device].fault.is_none())
                && exchange::agree(parts)
        };
        *has_run || !self.groups.communicators.contains_key(&comm) || all_have_come()
    }

    /// The first stream to pass does the work of all.
    pub(super) fn meet(&mut self, id: MeetingId, comm: Handle) -> Result<(), String> {
        let is_aborted = !self.groups.communicators.contains_key(&comm);
        let Some(meeting) = self.groups.meetings.get_mut(&id).filter(|it| !it.has_run && !is_aborted) else {
            return Ok(());
        };
        meeting.has_run = true;
        let parts = std::mem::take(&mut meeting.parts);
        if let Some(freed) = parts.iter().flat_map(|part| &part.uses).find(|region| !self.memory.is_live(region)) {
            return Err(format!("{} bytes were freed while a collective was queued on them", freed.bytes));
        }
        // SAFETY: the ranges were checked, and are still allocated.
        unsafe { exchange::run(parts) };
        Ok(())
    }
}
