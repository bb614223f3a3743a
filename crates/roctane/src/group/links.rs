//! A process's communicators in one group, and the thread that gives them up when a peer fails.
//!
//! A collective whose peer is gone spins on the GPU for ever, and so would any wait for its device. Only an abort ends
//! it, and leaves its results unwritten. So their failure is noted first, for whoever that abort wakes.

use std::collections::VecDeque;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::GroupId;
use crate::driver::{Call, Collectives, Communicator, Event};
use crate::memory::Verdict;
use crate::sync::lock;
use crate::{Device, Error, Result};

/// How often the thread looks at the queued collectives.
const ROUND: Duration = Duration::from_millis(50);
/// The library queues a call within microseconds, unless it must connect first. Only then is a wait worth a sleep.
const SPINNING: Duration = Duration::from_millis(2);

/// One rank's part in a collective, as it is to be queued.
pub(super) struct Launch<'a> {
    pub member: usize,
    pub call: Call,
    pub ready: &'a Arc<Event>,
    pub verdict: &'a Arc<Verdict>,
}

/// A part that is queued, and not known to have run.
struct Flight {
    ready: Arc<Event>,
    done: Arc<Event>,
    verdict: Arc<Verdict>,
    /// When it was first seen to wait for nothing but the other ranks.
    since: Option<Instant>,
}

struct Shared {
    library: Collectives,
    timeout: Duration,
    /// By member. There are none after a failure.
    communicators: Mutex<Vec<Communicator>>,
    /// By member, the oldest first.
    flights: Mutex<Vec<VecDeque<Flight>>>,
    failure: Verdict,
}

pub(super) struct Links {
    shared: Arc<Shared>,
    /// The thread, and what wakes it by being dropped.
    watcher: Option<(JoinHandle<()>, Sender<()>)>,
}

impl Links {
    /// Waits until all `size` ranks have joined. Each member is a device and its rank.
    pub fn connect(members: &[(Device, usize)], size: usize, id: &GroupId, timeout: Duration) -> Result<Self> {
        let library = members[0].0.context.gpu.collectives()?;
        let open = |(device, _): &(Device, usize)| Communicator::new(&device.context.gpu, &library);
        let communicators = members.iter().map(open).collect::<Result<Vec<_>>>()?.into();
        let flights = Mutex::new(members.iter().map(|_| VecDeque::new()).collect());
        let shared = Arc::new(Shared { library, timeout, communicators, flights, failure: OnceLock::new() });
        shared.attempt(&format!("not all of the {size} ranks joined"), |communicators| {
            communicators.iter().zip(members).try_for_each(|(own, &(_, rank))| own.join(&id.0, rank, size))
        })?;
        let (watched, (closer, closed)) = (Arc::clone(&shared), mpsc::channel());
        let watch = move || {
            while closed.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout) {
                watched.look();
            }
        };
        let watcher = thread::Builder::new().name("roctane-group".into()).spawn(watch);
        let watcher = watcher.map_err(|error| shared.fail(Error::group(format!("no thread could start: {error}"))))?;
        Ok(Self { shared, watcher: Some((watcher, closer)) })
    }

    pub fn check(&self) -> Result<()> {
        self.shared.check()
    }

    /// Gives the group up. The result is its first failure.
    pub fn fail(&self, error: Error) -> Error {
        self.shared.fail(error)
    }

    /// Queues the parts of one collective, and gives the event that follows each.
    ///
    /// # Safety
    /// Each call's buffers are of its member's device and long enough. After `ready`, nothing else touches them until
    /// its event has passed, or this has failed.
    pub unsafe fn launch(&self, launches: &[Launch]) -> Result<Vec<Arc<Event>>> {
        let shared = &*self.shared;
        shared.attempt("another rank did not make its call", |communicators| {
            // SAFETY: the caller's promise. The last attempt left every communicator idle.
            launches.iter().try_for_each(|it| unsafe { communicators[it.member].queue(it.call, it.ready) })
        })?;
        let follow = |launch: &Launch| {
            let communicators = lock(&shared.communicators);
            // A failure is noted before the flights are, so this one is either refused or told.
            let mut flights = lock(&shared.flights);
            shared.check()?;
            let done = Arc::new(communicators[launch.member].mark()?);
            let (ready, verdict) = (Arc::clone(launch.ready), Arc::clone(launch.verdict));
            flights[launch.member].push_back(Flight { ready, done: Arc::clone(&done), verdict, since: None });
            Ok(done)
        };
        launches.iter().map(follow).collect::<Result<_>>().map_err(|error| shared.fail(error))
    }
}

impl Shared {
    fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::group(cause)))
    }

    /// Makes grouped calls, and waits until the library has taken them. `lateness` says what a timeout means.
    fn attempt(&self, lateness: &str, calls: impl FnOnce(&[Communicator]) -> Result<()>) -> Result<()> {
        let attempt = || {
            let (communicators, start) = (lock(&self.communicators), Instant::now());
            self.check()?;
            self.library.grouped(|| calls(&communicators))?;
            while !communicators.iter().try_fold(true, |all, own| own.is_idle().map(|is_idle| all && is_idle))? {
                self.check()?;
                match start.elapsed() {
                    waited if waited > self.timeout => return Err(super::too_late(lateness, self.timeout)),
                    waited if waited > SPINNING => thread::sleep(SPINNING),
                    _ => thread::yield_now(),
                }
            }
            Ok(())
        };
        attempt().map_err(|error| self.fail(error))
    }

    /// Forgets the collectives that have run, and fails the group if another cannot. It says whether any is left.
    fn look(&self) -> bool {
        let look = || {
            let mut is_busy = false;
            for flights in lock(&self.flights).iter_mut() {
                while flights.front().map_or(Ok(false), |flight| flight.done.has_passed())? {
                    flights.pop_front();
                }
                let Some(flight) = flights.front_mut() else { continue };
                is_busy = true;
                if flight.ready.has_passed()? && flight.since.get_or_insert_with(Instant::now).elapsed() > self.timeout
                {
                    return Err(super::too_late(
                        "a peer died, or its call differs: a collective did not end",
                        self.timeout,
                    ));
                }
            }
            // Whoever holds them is asking the same.
            if is_busy && let Ok(communicators) = self.communicators.try_lock() {
                communicators.iter().try_for_each(|own| own.is_idle().map(drop))?;
            }
            Ok(is_busy)
        };
        look().map_err(|error| self.fail(error)).unwrap_or(false)
    }

    fn fail(&self, error: Error) -> Error {
        let cause = self.failure.get_or_init(|| super::cause_of(&error));
        for flight in lock(&self.flights).iter_mut().flat_map(std::mem::take) {
            if !flight.done.has_passed().unwrap_or(false) {
                flight.verdict.get_or_init(|| cause.clone());
            }
        }
        // One abort can wait for the others of its machine, and some have been seen never to return. The lock keeps a
        // second caller here until the streams are empty too.
        let mut communicators = lock(&self.communicators);
        let (ending, ended) = mpsc::channel::<()>();
        for own in communicators.drain(..).map(|own| (own, ending.clone())) {
            // A thread that cannot start drops what it was given.
            let _ = thread::Builder::new().name("roctane-abort".into()).spawn(|| drop(own));
        }
        drop(ending);
        let _ = ended.recv_timeout(self.timeout.max(Duration::from_secs(10)));
        Error::group(cause)
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if let Some((watcher, closer)) = self.watcher.take() {
            drop(closer);
            let _ = watcher.join();
        }
        while self.shared.look() {
            thread::sleep(SPINNING);
        }
        let finalize = |communicators: &[Communicator]| communicators.iter().try_for_each(Communicator::finalize);
        if self.shared.attempt("the other ranks did not take what was sent", finalize).is_ok() {
            lock(&self.shared.communicators).drain(..).for_each(Communicator::destroy);
        }
    }
}
