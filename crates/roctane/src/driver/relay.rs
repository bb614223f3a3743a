//! Launching from a thread of its own, while the caller prepares the next kernels.
//!
//! A launch takes the driver about as long as it takes the graph to record and prepare it. The thread only ever saves
//! time: whoever next needs the compute stream first makes the launches that are left, so the stream gets the same work
//! in the same order either way.
//!
//! A kernel is relayed only in a size of workgroup that the driver has taken before, so a refusal that would repeat still
//! comes from its own op. A launch that is refused all the same stays first in line, and is tried again at each use of
//! the stream.

use std::cell::Cell;
use std::collections::VecDeque;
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
    held: VecDeque<Held>,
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
    /// back before [`catch_up`](Self::catch_up) has succeeded or the device is lost.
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

    /// Returns when the driver has every launch that came before.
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
        launches.held.push_back(Held { kernel, grid, threads, args: start..launches.args.len(), stream });
        self.behind.fetch_add(1, Relaxed);
        Some(launches.held.len())
    }

    fn catch_up(&self) -> Result<()> {
        if self.behind.load(Acquire) == 0 {
            return Ok(());
        }
        let mut outgoing = lock(&self.outgoing);
        self.send(&mut outgoing)?;
        std::mem::swap(&mut *outgoing, &mut lock(&self.incoming).launches);
        self.send(&mut outgoing)
    }

    /// Empties `launches`, or leaves the one that failed first.
    fn send(&self, launches: &mut Launches) -> Result<()> {
        while let Some(&Held { kernel, grid, threads, ref args, stream }) = launches.held.front() {
            let launch = Launch { kernel, grid, threads, args: &launches.args[args.clone()] };
            // SAFETY: the promise that `Relay::launch` was given.
            self.card.call(|driver| unsafe { driver.launch(&launch, stream) })?;
            launches.held.pop_front();
            self.behind.fetch_sub(1, Release);
        }
        launches.args.clear();
        Ok(())
    }

    fn serve(&self) {
        while !self.is_stopped.load(Acquire) {
            // A launch that fails here fails again for the next caller, unless the device is lost or the cause has passed.
            exit::unless_exiting(|| _ = self.card.while_current(|| self.catch_up()));
            thread::park();
        }
    }
}
