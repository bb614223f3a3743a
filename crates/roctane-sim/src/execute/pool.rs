//! Shares a launch's workgroups between the calling thread and the process's pool of helpers.
//!
//! The caller holds its machine's lock, so it must not run other people's jobs while it waits, as a work-stealing
//! pool would have it do; nor does it wait for a helper that is busy elsewhere.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError, Weak};
use std::thread;

use super::Launch;
use super::workgroup::Runner;
use crate::state::lock;

struct Job {
    launch: Launch,
    workgroups: u64,
    /// The first workgroup that nobody has taken.
    next: AtomicU64,
    progress: Mutex<Progress>,
    idle: Condvar,
}

#[derive(Default)]
struct Progress {
    workers: usize,
    matrix_ops: u64,
    failure: Option<String>,
}

static INVITATIONS: Mutex<VecDeque<Weak<Job>>> = Mutex::new(VecDeque::new());
static INVITED: Condvar = Condvar::new();

/// The number of helpers. A thread that can't be started only costs speed.
static HELPERS: LazyLock<u64> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    (1..cores).filter(|_| thread::Builder::new().name("roctane-sim".into()).spawn(help).is_ok()).count() as u64
});

pub(super) fn run(launch: Launch) -> Result<u64, String> {
    let workgroups = launch.grid.iter().map(|&blocks| u64::from(blocks)).product();
    let job =
        Arc::new(Job { launch, workgroups, next: AtomicU64::new(0), progress: Mutex::default(), idle: Condvar::new() });
    for _ in 0..(workgroups - 1).min(*HELPERS) {
        lock(&INVITATIONS).push_back(Arc::downgrade(&job));
        INVITED.notify_one();
    }
    job.work();
    let progress = job.idle.wait_while(lock(&job.progress), |progress| progress.workers > 0);
    let mut progress = progress.unwrap_or_else(PoisonError::into_inner);
    progress.failure.take().map_or(Ok(progress.matrix_ops), Err)
}

fn help() {
    loop {
        let waiting = INVITED.wait_while(lock(&INVITATIONS), |invitations| invitations.is_empty());
        let invitation = waiting.unwrap_or_else(PoisonError::into_inner).pop_front();
        if let Some(job) = invitation.and_then(|job| job.upgrade()) {
            job.work();
        }
    }
}

impl Job {
    /// Returns once every workgroup has been taken. One who joins after that touches no simulated memory.
    fn work(&self) {
        lock(&self.progress).workers += 1;
        let outcome = self.take_workgroups();
        let mut progress = lock(&self.progress);
        match outcome {
            Ok(matrix_ops) => progress.matrix_ops += matrix_ops,
            Err(why) => {
                self.next.store(self.workgroups, Ordering::Relaxed);
                progress.failure.get_or_insert(why);
            }
        }
        progress.workers -= 1;
        self.idle.notify_all();
    }

    fn take_workgroups(&self) -> Result<u64, String> {
        if self.next.load(Ordering::Relaxed) >= self.workgroups {
            return Ok(0);
        }
        let mut runner = Runner::new(&self.launch)?;
        // Neighbouring workgroups share cache lines, so they go to one thread.
        let batch = (self.workgroups / (16 * (*HELPERS + 1))).clamp(1, 64);
        loop {
            let first = self.next.fetch_add(batch, Ordering::Relaxed);
            if first >= self.workgroups {
                return Ok(runner.matrix_ops);
            }
            (first..self.workgroups.min(first + batch)).try_for_each(|index| runner.run(index))?;
        }
    }
}
