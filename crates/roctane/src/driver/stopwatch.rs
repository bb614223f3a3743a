//! Times the work of the compute stream with the driver's own events, which every vendor has.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{Gpu, Handle, Queue};
use crate::Result;
use crate::sync::lock;

/// The spans of a device, while it is being profiled.
#[derive(Default)]
pub(super) struct Stopwatch {
    running: AtomicBool,
    spans: Mutex<Spans>,
}

#[derive(Default)]
struct Spans {
    /// Every event that was made, for them all to be destroyed.
    events: Vec<Handle>,
    named: Vec<(String, [Handle; 2])>,
}

impl Gpu {
    /// Starts to time what is queued through [`timed`](Self::timed). It is false if that had begun already.
    pub fn start_timing(&self) -> bool {
        !self.stopwatch.running.swap(true, Ordering::SeqCst)
    }

    /// Queues `work`, between two events if the device is being timed.
    pub fn timed(&self, name: impl FnOnce() -> String, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let is_running = || self.stopwatch.running.load(Ordering::SeqCst);
        // The lock keeps other threads' work from coming between the events.
        let Some(mut spans) = is_running().then(|| lock(&self.stopwatch.spans)).filter(|_| is_running()) else {
            return work();
        };
        let mut create = || {
            // SAFETY: `call` binds the device.
            self.call(|driver| unsafe { driver.create_timing_event() }).inspect(|&event| spans.events.push(event))
        };
        let events = [create()?, create()?];
        // SAFETY: the event and the stream are this device's.
        let record =
            |event| self.call_on(Queue::Compute, |driver, stream| unsafe { driver.record_event(event, stream) });
        record(events[0]).and_then(|()| work()).and_then(|()| record(events[1]))?;
        spans.named.push((name(), events));
        Ok(())
    }

    /// Waits for the device, and gives the name and the time of each span.
    pub fn stop_timing(&self) -> Result<Vec<(String, Duration)>> {
        self.stopwatch.running.store(false, Ordering::SeqCst);
        let Spans { events, named } = std::mem::take(&mut *lock(&self.stopwatch.spans));
        let time = |(name, [start, stop]): (String, [Handle; 2])| {
            // SAFETY: both events are this device's, and have passed.
            let milliseconds = self.call(|driver| unsafe { driver.milliseconds_between(start, stop) })?;
            Ok((name, Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default()))
        };
        let times = self.wait(Queue::Compute).and_then(|()| named.into_iter().map(time).collect());
        for event in events {
            // SAFETY: the event is ours, and is not used again.
            self.dispose(|driver| unsafe { driver.destroy_event(event) });
        }
        times
    }
}
