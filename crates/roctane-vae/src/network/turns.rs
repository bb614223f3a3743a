//! Runs that share a device. They go side by side, and one that lacks memory beside others waits to go alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use roctane::Device;

use super::lock;
use crate::Result;

/// How long a run may sit in its caller's progress callback and still be waited for. That callback may itself be
/// waiting for the run that waits.
const PATIENCE: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_secs(1);

/// The runs of all devices, in the order in which they came. Each waits only for earlier ones.
static QUEUE: Mutex<Vec<Arc<Run>>> = Mutex::new(Vec::new());
static ENDED: Condvar = Condvar::new();

struct Run {
    device: Device,
    thread: ThreadId,
    is_alone: bool,
    had_company: AtomicBool,
    in_callback_since: Mutex<Option<Instant>>,
}

impl Run {
    fn holds_up(&self, later: &Self) -> bool {
        let is_stuck = || lock(&self.in_callback_since).is_some_and(|since| since.elapsed() > PATIENCE);
        self.device.is_same_device(&later.device) && (self.is_alone || later.is_alone) && !is_stuck()
    }
}

/// A run's place in the queue.
pub(crate) struct Turn(Arc<Run>);

impl Turn {
    fn wait(device: &Device, is_alone: bool) -> Self {
        let (device, thread) = (device.clone(), thread::current().id());
        let run = Arc::new(Run { device, thread, is_alone, had_company: false.into(), in_callback_since: None.into() });
        let mut queue = lock(&QUEUE);
        for other in queue.iter().filter(|other| other.device.is_same_device(&run.device)) {
            other.had_company.store(true, Relaxed);
            run.had_company.store(true, Relaxed);
        }
        // A run that starts from another's callback would wait for itself.
        let is_nested = queue.iter().any(|other| other.thread == thread);
        queue.push(Arc::clone(&run));
        while !is_nested && queue.iter().take_while(|other| !Arc::ptr_eq(other, &run)).any(|other| other.holds_up(&run))
        {
            queue = ENDED.wait_timeout(queue, RECHECK).unwrap_or_else(PoisonError::into_inner).0;
        }
        Self(run)
    }

    /// Runs one of the caller's callbacks.
    pub fn call_back<T>(&self, callback: impl FnOnce() -> T) -> T {
        *lock(&self.0.in_callback_since) = Some(Instant::now());
        let answer = callback();
        *lock(&self.0.in_callback_since) = None;
        answer
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        lock(&QUEUE).retain(|run| !Arc::ptr_eq(run, &self.0));
        ENDED.notify_all();
    }
}

/// Runs `work`, which must hold no memory once it has failed. If it lacks room beside other runs, it runs again alone.
pub(crate) fn take<T>(device: &Device, mut work: impl FnMut(&Turn) -> Result<T>) -> Result<T> {
    let beside = Turn::wait(device, false);
    match work(&beside) {
        Err(error) if error.is_lack_of_room() && beside.0.had_company.load(Relaxed) => {
            tracing::debug!(%error, "waiting for the device's other runs");
        }
        outcome => return outcome,
    }
    drop(beside);
    work(&Turn::wait(device, true))
}
