//! The layer over [`Driver`] that every vendor shares: a device's streams, and what is queued on them.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::card::Card;
use super::relay::Relay;
use super::stopwatch::Stopwatch;
use super::{Compiler, Driver, Failure, Handle, Launch, Peer, Status};
use crate::sync::lock;
use crate::{Decision, Error, MemoryKind, Result};

/// One of a device's streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queue {
    /// Kernels, and the small copies that are ordered with them.
    Compute,
    /// Large copies. There are two, so that the link does not idle between one copy and the next.
    TransferA,
    TransferB,
}

impl Queue {
    pub const ALL: [Self; 3] = [Self::Compute, Self::TransferA, Self::TransferB];
    pub const TRANSFERS: &[Self] = &[Self::TransferA, Self::TransferB];
}

/// A device with its streams.
pub(crate) struct Gpu {
    card: Arc<Card>,
    relay: Relay,
    /// By [`Queue`], or one that serves them all.
    streams: Vec<Handle>,
    /// Carries order from one stream to another.
    baton: Mutex<Option<Handle>>,
    pub(super) stopwatch: Stopwatch,
}

impl Deref for Gpu {
    type Target = Card;

    fn deref(&self) -> &Card {
        &self.card
    }
}

impl Gpu {
    pub fn new(driver: Box<dyn Driver>, label: String, one_stream: bool) -> Result<Arc<Self>> {
        let (card, (baton, stopwatch)) = (Arc::new(Card::new(driver, label)), Default::default());
        let mut gpu = Self { relay: Relay::new(&card), card, streams: Vec::new(), baton, stopwatch };
        for _ in 0..if one_stream { 1 } else { Queue::ALL.len() } {
            // SAFETY: `call` binds the device.
            let stream = gpu.call(|driver| unsafe { driver.create_stream() })?;
            gpu.streams.push(stream);
        }
        Ok(Arc::new(gpu))
    }

    pub fn compiler(&self) -> Result<Box<dyn Compiler>> {
        self.driver.compiler()
    }

    /// Equal for every opening of one GPU.
    pub fn peer(&self) -> Peer {
        self.driver.peer()
    }

    /// Makes many calls from this thread, with the GPU current throughout. If they are `relayed`, another thread may make
    /// their launches.
    pub fn batch<T>(&self, relayed: bool, calls: impl FnOnce() -> T) -> T {
        let _batch = relayed.then(|| self.relay.batch());
        self.while_current(calls)
    }

    /// A stream, once the driver has all that was queued on it.
    fn stream(&self, queue: Queue) -> Result<Handle> {
        match self.streams.get(queue as usize) {
            Some(&stream) if queue != Queue::Compute => Ok(stream),
            _ => self.relay.catch_up().map(|()| self.streams[0]),
        }
    }

    /// A call that queues work on a stream, or waits for it.
    pub(super) fn call_on<T>(&self, queue: Queue, work: impl FnOnce(&dyn Driver, Handle) -> Status<T>) -> Result<T> {
        let stream = self.stream(queue)?;
        self.call(|driver| work(driver, stream))
    }

    pub fn decision(&self) -> Decision {
        let count = self.streams.len();
        Decision::unless_set(count == 1, "streams", count, "large copies overlap with kernels")
    }

    /// The free memory that the driver reports, if it does.
    pub fn free_memory(&self) -> Result<Option<usize>> {
        // SAFETY: `call` binds the device.
        match self.call(|driver| unsafe { driver.free_memory() }) {
            Err(Error::Driver { .. }) => Ok(None),
            other => other.map(Some),
        }
    }

    /// `None` if the driver has no room.
    pub fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Option<u64>> {
        // No address space is this large, and a driver that rounds such a size up could overflow.
        if bytes as u64 >= 1 << 48 {
            return Ok(None);
        }
        // SAFETY: `call` binds the device.
        unless_full(self.call(|driver| unsafe { driver.allocate(kind, bytes) }))
    }

    /// Waits for all queued work, then frees.
    ///
    /// # Safety
    /// The address came from `allocate` with this kind, and nothing will be queued on it again.
    pub unsafe fn free(&self, kind: MemoryKind, address: u64) {
        self.drain();
        // SAFETY: the caller's promise, and what was queued has run.
        self.dispose(|driver| unsafe { driver.free(kind, address) });
    }

    /// Waits for every stream, as far as the device allows.
    pub fn drain(&self) {
        _ = self.relay.catch_up();
        for &stream in &self.streams {
            // SAFETY: the stream is ours.
            let wait = || self.dispose(|driver| unsafe { driver.wait_for_stream(stream) });
            let _ = wait() || wait();
        }
    }

    pub fn wait(&self, queue: Queue) -> Result<()> {
        // SAFETY: the stream is ours.
        self.call_on(queue, |driver, stream| unsafe { driver.wait_for_stream(stream) })
    }

    /// Makes what is queued on `then` from now on wait for what is on `first` now. The host does not wait.
    pub fn order(&self, first: Queue, then: Queue) -> Result<()> {
        let (first, then) = (self.stream(first)?, self.stream(then)?);
        if first == then {
            return self.check();
        }
        let mut baton = lock(&self.baton);
        // SAFETY: the streams and the event are ours, and the lock keeps other records from coming between.
        self.call(|driver| unsafe {
            let event = match *baton {
                Some(event) => event,
                None => *baton.insert(driver.create_event()?),
            };
            driver.record_event(event, first)?;
            driver.queue_wait(then, event)
        })
    }

    /// # Safety
    /// Both ranges are in bounds, and stay allocated and unchanged by others until the copy has run.
    pub unsafe fn copy_to_device(&self, to: u64, from: &Pinned, at: usize, bytes: usize, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call_on(queue, |driver, stream| unsafe {
            driver.copy_to_device(to, from.start.as_ptr().add(at), bytes, stream)
        })
    }

    /// # Safety
    /// Both ranges are in bounds and stay allocated, and `to` is not touched, until the copy has run.
    pub unsafe fn copy_to_host(&self, to: &mut Pinned, from: u64, bytes: usize, queue: Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        self.call_on(queue, |driver, stream| unsafe { driver.copy_to_host(to.start.as_ptr(), from, bytes, stream) })
    }

    /// Queues a direct copy on the compute stream, or returns false if the two devices have no direct path.
    ///
    /// # Safety
    /// Both ranges are in bounds of device memory, and stay allocated until the copy has run.
    pub unsafe fn copy_from_peer(&self, to: u64, peer: &Self, from: u64, bytes: usize) -> Result<bool> {
        let peer = peer.driver.peer();
        // SAFETY: the caller's promise.
        self.call_on(Queue::Compute, |driver, stream| unsafe { driver.copy_from_peer(to, &peer, from, bytes, stream) })
    }

    /// # Safety
    /// The kernel is of a live module of this device, and the arguments are what it takes.
    pub unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.relay.launch(launch, self.streams[0]) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.relay.stop();
        if let Some(event) = *lock(&self.baton) {
            // SAFETY: the event is ours, and is not used again.
            self.dispose(|driver| unsafe { driver.destroy_event(event) });
        }
        for &stream in &self.streams {
            // SAFETY: the stream is ours, and is not used again.
            self.dispose(|driver| unsafe { driver.destroy_stream(stream) });
        }
    }
}

fn unless_full<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Error::Driver { code: Failure::OUT_OF_MEMORY, .. }) => Ok(None),
        other => other.map(Some),
    }
}

/// Page-locked host memory.
pub(crate) struct Pinned {
    gpu: Arc<Gpu>,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its bytes, like a `Box<[u8]>`.
unsafe impl Send for Pinned {}

impl Pinned {
    /// `None` if the driver has no room.
    pub fn new(gpu: &Arc<Gpu>, len: usize) -> Result<Option<Self>> {
        // SAFETY: `call` binds the device.
        let start = unless_full(gpu.call(|driver| unsafe { driver.allocate_pinned(len) }))?;
        Ok(start.map(|start| Self { gpu: Arc::clone(gpu), start, len }))
    }

    /// # Safety
    /// No queued copy writes to it.
    pub unsafe fn contents(&self) -> &[u8] {
        // SAFETY: these are pages that the system has filled, and nothing writes them meanwhile.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// # Safety
    /// No queued copy touches `range`.
    pub unsafe fn bytes(&mut self, range: std::ops::Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside a chunk of {}", self.len);
        // SAFETY: the range is in bounds of pages that the system has filled, and neither host nor device shares it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr().add(range.start), range.len()) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.gpu.drain();
        // SAFETY: the memory is ours, and every copy that used it has run.
        self.gpu.dispose(|driver| unsafe { driver.free_pinned(self.start) });
    }
}
