//! Launching from a thread of its own, while the caller prepares the next kernels.
//!
//! A launch takes the driver about as long as it takes the graph to record and prepare it. The thread only ever saves
//! time: whoever next needs the compute stream first makes the launches that are left, so the stream gets the same work
//! in the same order either way.
//!
//! A kernel is relayed only in a size of workgroup that the driver has taken before, so a refusal that would repeat still
//! comes from its own op. A launch that is refused all the same is tried once more. Then the device is lost, since later
//! work already counts on its result.

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;

use super::card::Card;
use super::{Handle, Launch};
use crate::sync::lock;
use crate::{Result, exit};

/// The thread is woken for so many launches. Fewer, as between two calls of a library, are not worth it.
const WORTH_WAKING: usize = 8;
/// A driver holds up a host that is far ahead of the GPU. Past so many launches, that holds up the caller too.
const MOST_BEHIND: usize = 512;

thread_local! {
    /// The line that this thread's launches may join.
    static BATCHED: Cell<*const Line> = const { Cell::new(std::ptr::null()) };
}

pub(super) struct Relay {
    line: Arc<Line>,
    /// It starts when it is first needed. If the system will not start it, the callers do its work.
    thread: OnceLock<Option<JoinHandle<()>>>,
}

/// The launches that the driver has yet to get.
struct Line {
    card: Arc<Card>,
    incoming: Mutex<Incoming>,
    /// Those before the incoming ones. Whoever launches them holds the lock.
    outgoing: Mutex<Launches>,
    /// How many there are in both.
    behind: AtomicUsize,
    is_stopped: AtomicBool,
}

#[derive(Default)]
struct Incoming {
    launches: Launches,
    /// The kernels that the driver has launched, each with the threads of its workgroups.
    proven: FxHashSet<(Handle, u32)>,
}

#[derive(Default)]
struct Launches {
    held: Vec<Held>,
    args: Vec<u8>,
}

struct Held {
    kernel: Handle,
    grid: [u32; 3],
    threads: u32,
    args: Range<usize>,
    stream: Handle,
}

/// While it lives, this thread's launches may be relayed.
pub(super) struct Batch<'a> {
    relay: &'a Relay,
    outer: *const Line,
}

impl Relay {
    pub fn new(card: &Arc<Card>) -> Self {
        let (incoming, outgoing, behind, is_stopped) = Default::default();
        let line = Line { card: Arc::clone(card), incoming, outgoing, behind, is_stopped };
        Self { line: line.into(), thread: OnceLock::new() }
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { relay: self, outer: BATCHED.replace(Arc::as_ptr(&self.line)) }
    }

    /// # Safety
    /// The kernel and the stream are this device's, and the arguments are what the kernel takes. None of them is given
    /// back before [`catch_up`](Self::catch_up) has returned.
    pub unsafe fn launch(&self, launch: &Launch<'_>, stream: Handle) -> Result<()> {
        let line = &*self.line;
        let is_batched = std::ptr::eq(BATCHED.get(), line);
        if is_batched
            && line.behind.load(Relaxed) < MOST_BEHIND
            && let Some(incoming) = line.join(launch, stream)
        {
            if incoming.is_multiple_of(WORTH_WAKING) {
                self.wake();
            }
            return Ok(());
        }
        line.catch_up()?;
        // SAFETY: the caller's promise.
        line.card.call(|driver| unsafe { driver.launch(launch, stream) })?;
        if is_batched {
            lock(&line.incoming).proven.insert((launch.kernel, launch.threads));
        }
        Ok(())
    }

    /// Returns when the driver has every launch that came before. It fails only if the device is lost.
    pub fn catch_up(&self) -> Result<()> {
        self.line.catch_up()
    }

    fn wake(&self) {
        let start = || {
            exit::guard_globals();
            let line = Arc::clone(&self.line);
            thread::Builder::new().name("roctane-launch".into()).spawn(move || line.serve()).ok()
        };
        match self.thread.get_or_init(start) {
            Some(thread) => thread.thread().unpark(),
            None => drop(self.catch_up()),
        }
    }

    /// Ends the thread.
    pub fn stop(&mut self) {
        self.line.is_stopped.store(true, Release);
        if let Some(Some(thread)) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        BATCHED.set(self.outer);
        if self.relay.line.behind.load(Relaxed) > 0 {
            self.relay.wake();
        }
    }
}

impl Line {
    /// Takes a launch if its kernel is proven, and says how many are then incoming.
    fn join(&self, &Launch { kernel, grid, threads, args }: &Launch<'_>, stream: Handle) -> Option<usize> {
        let Incoming { launches, proven } = &mut *lock(&self.incoming);
        proven.get(&(kernel, threads))?;
        let start = launches.args.len();
        launches.args.extend_from_slice(args);
        launches.held.push(Held { kernel, grid, threads, args: start..launches.args.len(), stream });
        self.behind.fetch_add(1, Relaxed);
        Some(launches.held.len())
    }

    fn catch_up(&self) -> Result<()> {
        if self.behind.load(Acquire) == 0 {
            return Ok(());
        }
        let outgoing = &mut *lock(&self.outgoing);
        self.card.check()?;
        outgoing.args.clear();
        std::mem::swap(outgoing, &mut lock(&self.incoming).launches);
        for Held { kernel, grid, threads, args, stream } in outgoing.held.drain(..) {
            let launch = Launch { kernel, grid, threads, args: &outgoing.args[args] };
            // SAFETY: the promise that `Relay::launch` was given.
            let attempt = || self.card.call(|driver| unsafe { driver.launch(&launch, stream) });
            attempt().or_else(|_| attempt()).map_err(|error| self.card.lose(error))?;
            self.behind.fetch_sub(1, Release);
        }
        Ok(())
    }

    fn serve(&self) {
        while !self.is_stopped.load(Acquire) {
            // A failure has lost the device, so the next caller hears of it.
            exit::LAUNCHING.unless_exiting(|| _ = self.card.while_current(|| self.catch_up()));
            thread::park();
        }
    }
}
