//! Locks that do not spread a panic, and work shared among threads.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{panic, thread};

use crate::Result;

/// Locks `mutex`, even if a holder panicked. `Drop` takes these locks, and a panic there would abort the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The cores that this process may use.
pub(crate) fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `work(thread, job)` for every job, on up to `threads` threads, and stops at the first error.
///
/// The calling thread is number 0, and calls `between` after each job of its own. A thread that the system will not
/// start is done without.
pub(crate) fn share<J>(
    jobs: impl Iterator<Item = J> + Send,
    threads: usize,
    work: impl Fn(usize, J) -> Result<()> + Sync,
    mut between: impl FnMut(),
) -> Result<()> {
    let jobs = Mutex::new(Some(jobs));
    let next = || lock(&jobs).as_mut()?.next();
    let run = |number, between: &mut dyn FnMut()| {
        while let Some(job) = next() {
            work(number, job).inspect_err(|_| *lock(&jobs) = None)?;
            between();
        }
        Ok(())
    };
    thread::scope(|scope| {
        let spawn =
            |number| thread::Builder::new().name("roctane".into()).spawn_scoped(scope, move || run(number, &mut || ()));
        let others: Vec<_> = (1..threads).map_while(|number| spawn(number).ok()).collect();
        let own = run(0, &mut between);
        others
            .into_iter()
            .map(|other| other.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
            .fold(own, Result::and)
    })
}
