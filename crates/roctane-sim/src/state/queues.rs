//! Streams and events: work is put off for as long as HIP's contract allows, and then run in the least kind order.
//!
//! A wait runs only what it depends on, and among streams that are free to go, the one whose next work was submitted
//! last goes first. A consumer therefore overtakes its producer, and a writer its reader, unless an event forbids it.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use roctane_hip_sys::*;

use super::groups::MeetingId;
use super::{Handle, Outcome, Region, State, fail, misuse};
use crate::execute::{Launch, Module};

/// A poll succeeds after this many have not, so that both a loop of polls and a caller who ignores one are exercised.
const FRUITLESS_POLLS: u32 = 2;

/// What a wait fails with, having changed nothing, while a collective holds it up. Its call then tries again.
pub(crate) const WOULD_BLOCK: hipError_t = -1;

pub(crate) enum Work {
    /// Runs on the host, provided that the memory it `uses` is still allocated by then.
    Task {
        uses: Vec<Region>,
        run: Box<dyn FnOnce() + Send>,
    },
    Launch {
        uses: Vec<Region>,
        launch: Launch,
    },
    Stamp(Arc<OnceLock<Instant>>),
    Wait(Point),
    /// A collective, and the communicator that takes part in it.
    Meet(MeetingId, Handle),
}

/// The moment at which a stream has finished its first `position` pieces of work.
#[derive(Clone, Copy)]
pub(crate) struct Point {
    stream: Handle,
    position: u64,
}

pub(crate) struct Stream {
    pub device: usize,
    /// The work, each with its place in the machine's order of submission.
    queue: VecDeque<(u64, Work)>,
    finished: u64,
    polls: u32,
}

impl Stream {
    pub fn new(device: usize) -> Self {
        Self { device, queue: VecDeque::new(), finished: 0, polls: 0 }
    }
}

pub(crate) struct Event {
    pub device: usize,
    pub timed: bool,
    pub recorded: Option<(Point, Arc<OnceLock<Instant>>)>,
}

impl State {
    /// Checks a stream of the current device. The null stream is one like any other: it orders nothing implicitly.
    pub fn stream(&self, stream: hipStream_t) -> Outcome<Handle> {
        if stream.is_null() {
            return Ok(self.devices[self.current()?].default_stream);
        }
        match self.streams.get(&stream.addr()) {
            Some(found) => self.require_current("stream", found.device).map(|()| stream.addr()),
            None => misuse(hipErrorInvalidHandle, "the stream was destroyed, or never created"),
        }
    }

    /// An event of any device.
    pub fn any_event(&self, event: hipEvent_t) -> Outcome<&Event> {
        let unknown = || misuse(hipErrorInvalidHandle, "the event was destroyed, or never created");
        self.events.get(&event.addr()).map_or_else(unknown, Ok)
    }

    /// An event of the current device.
    pub fn event(&self, event: hipEvent_t) -> Outcome<&Event> {
        let event = self.any_event(event)?;
        self.require_current("event", event.device).map(|()| event)
    }

    /// Queues work, and returns the point just after it.
    pub fn submit(&mut self, stream: hipStream_t, work: Work) -> Outcome<Point> {
        let stream = self.stream(stream)?;
        self.working()?;
        self.enqueue(stream, work);
        Ok(self.end_of(stream))
    }

    pub(super) fn enqueue(&mut self, stream: Handle, work: Work) {
        self.submissions += 1;
        if let Some(found) = self.streams.get_mut(&stream) {
            found.queue.push_back((self.submissions, work));
        }
    }

    pub fn end_of(&self, stream: Handle) -> Point {
        let Stream { finished, queue, .. } = &self.streams[&stream];
        Point { stream, position: finished + queue.len() as u64 }
    }

    pub fn has_reached(&self, point: Point) -> bool {
        self.streams.get(&point.stream).is_none_or(|stream| stream.finished >= point.position)
    }

    /// Whether a stream has come to a point, and not gone on.
    pub(super) fn is_at(&self, point: Point) -> bool {
        self.streams.get(&point.stream).is_some_and(|stream| stream.finished == point.position)
    }

    pub(super) fn has_queued_meeting(&self, comm: Handle) -> bool {
        let mut queued = self.streams.values().flat_map(|stream| &stream.queue);
        queued.any(|(_, work)| matches!(work, Work::Meet(_, own) if *own == comm))
    }

    pub fn has_queued_launch_of(&self, module: &Arc<Module>) -> bool {
        let mut queued = self.streams.values().flat_map(|stream| &stream.queue);
        queued
            .any(|(_, work)| matches!(work, Work::Launch { launch, .. } if Arc::ptr_eq(&launch.kernel.module, module)))
    }

    /// Waits for a point of one of the current device's streams.
    pub fn wait(&mut self, point: Point) -> Outcome {
        self.run_to(vec![point])?;
        self.working().map(drop)
    }

    pub fn poll(&mut self, point: Point) -> Outcome {
        self.working()?;
        if let Some(stream) = self.streams.get_mut(&point.stream).filter(|stream| stream.finished < point.position) {
            stream.polls = (stream.polls + 1) % (FRUITLESS_POLLS + 1);
            if stream.polls != 0 {
                return fail(hipErrorNotReady);
            }
        }
        self.wait(point)
            .or_else(|failure| if failure.code == WOULD_BLOCK { fail(hipErrorNotReady) } else { Err(failure) })
    }

    /// Runs all the work of one device, or of every device.
    pub fn finish_device(&mut self, device: Option<usize>) -> Outcome {
        let streams = self.streams.iter().filter(|(_, stream)| device.is_none_or(|device| stream.device == device));
        self.run_to(streams.map(|(&handle, _)| self.end_of(handle)).collect())
    }

    fn run_to(&mut self, points: Vec<Point>) -> Outcome {
        let goals = self.with_dependencies(points.clone());
        while let Some(handle) = self.next_to_run(&goals) {
            let Some(stream) = self.streams.get_mut(&handle) else { break };
            let Some((_, work)) = stream.queue.pop_front() else { break };
            stream.finished += 1;
            let device = stream.device;
            if self.devices[device].fault.is_none()
                && let Err((code, description)) = self.perform(work)
            {
                self.devices[device].fault = Some(code);
                self.record_misuse(code, description);
            }
        }
        if points.into_iter().all(|point| self.has_reached(point)) { Ok(()) } else { fail(WOULD_BLOCK) }
    }

    /// How far each stream must run for all of `points` to be reached.
    fn with_dependencies(&self, mut points: Vec<Point>) -> HashMap<Handle, u64> {
        let mut goals = HashMap::new();
        while let Some(point) = points.pop() {
            let Some(stream) = self.streams.get(&point.stream) else { continue };
            let goal = goals.entry(point.stream).or_insert(stream.finished);
            if point.position > *goal {
                let added = (*goal - stream.finished) as usize..(point.position - stream.finished) as usize;
                points.extend(stream.queue.range(added).flat_map(|(_, work)| match work {
                    Work::Wait(point) => std::slice::from_ref(point),
                    Work::Meet(id, _) => self.groups.places(*id),
                    _ => &[],
                }));
                *goal = point.position;
            }
        }
        goals
    }

    /// A wait can only name work submitted before it, so only a collective can leave no stream free to run.
    fn next_to_run(&self, goals: &HashMap<Handle, u64>) -> Option<Handle> {
        let runnable = goals.iter().filter_map(|(handle, &goal)| {
            let stream = self.streams.get(handle).filter(|stream| stream.finished < goal)?;
            let priority = match stream.queue.front()? {
                (_, Work::Wait(point)) if !self.has_reached(*point) => return None,
                (_, Work::Meet(id, comm))
                    if self.devices[stream.device].fault.is_none() && !self.can_pass(*id, *comm) =>
                {
                    return None;
                }
                // These touch no memory, and would only hold back the work behind them.
                (_, Work::Wait(_) | Work::Stamp(_)) => u64::MAX,
                (submitted, _) => *submitted,
            };
            Some((priority, *handle))
        });
        runnable.max().map(|(_, handle)| handle)
    }

    fn perform(&mut self, work: Work) -> Result<(), (hipError_t, String)> {
        if let Work::Task { uses, .. } | Work::Launch { uses, .. } = &work
            && let Some(freed) = uses.iter().find(|region| !self.memory.is_live(region))
        {
            let description = format!("{} bytes were freed while another device had work queued on them", freed.bytes);
            return Err((hipErrorIllegalAddress, description));
        }
        match work {
            Work::Task { run, .. } => run(),
            Work::Launch { launch, .. } => {
                let name = launch.kernel.name.clone();
                let matrix_ops =
                    launch.run().map_err(|why| (hipErrorLaunchFailure, format!("kernel {name}: {why}")))?;
                if let Some(Region { bytes, .. }) = self.memory.find_overrun() {
                    let description = format!("kernel {name} wrote just outside an allocation of {bytes} bytes");
                    return Err((hipErrorIllegalAddress, description));
                }
                self.counts.kernels.entry(name).or_default().matrix_ops += matrix_ops;
            }
            Work::Stamp(time) => drop(time.set(Instant::now())),
            Work::Meet(id, comm) => self.meet(id, comm).map_err(|why| (hipErrorIllegalAddress, why))?,
            Work::Wait(_) => {}
        }
        Ok(())
    }
}
