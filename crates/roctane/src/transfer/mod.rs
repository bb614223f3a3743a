//! Copies between the host and a device.
//!
//! The driver is only ever given pinned chunks of our own [`Pool`]. Handed a caller's memory, it would lock those
//! pages itself, which on a file mapping can be thousands of times slower. So the caller may also change or free its
//! memory as soon as a call returns.
//!
//! Locks are taken in this order: the offloaded weights, the device's memory, the packer, the pool.

mod bulk;
mod packer;
mod pool;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use packer::Packer;
pub(crate) use pool::CHUNK_SIZES;
use pool::Pool;

use crate::driver::{Gpu, Queue};
use crate::size::{KIB, MIB};
use crate::sync::{cores, lock};
use crate::{ByteSize, Decision, MemoryKind, Result};

/// Two of these stay in a core's cache, and each copy is still long beside the driver call that queues it.
const DEFAULT_CHUNK: usize = MIB;
const DEFAULT_PINNED: usize = 128 * MIB;
const MOST_THREADS: usize = 16;
/// Copies up to this size go through the compute stream. It fits any chunk.
pub(crate) const SMALL_COPY: usize = *CHUNK_SIZES.start();

/// A range of device memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub address: u64,
    pub len: usize,
    /// The bytes after it that belong to nobody, and may be overwritten.
    pub padding: usize,
    /// The start of the driver's allocation. One copy cannot cross from one to another.
    pub region: u64,
}

impl Span {
    /// At most `len` bytes from `offset`.
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { address: self.address + offset as u64, len: len.min(self.len - offset), padding: 0, ..self }
    }

    fn is_followed_by(self, next: Self) -> bool {
        self.region == next.region && self.address + (self.len + self.padding) as u64 == next.address
    }
}

/// What was asked of a device's transfers.
pub(crate) struct TransferOptions {
    pub chunk: Option<usize>,
    pub pinned_budget: Option<usize>,
    pub threads: Option<usize>,
}

pub(crate) struct Transfers {
    gpu: Arc<Gpu>,
    pool: Arc<Pool>,
    threads: usize,
    packer: Mutex<Packer>,
    /// Whether the packer may hold copies back. It spares every launch the lock.
    held_back: AtomicBool,
    pub decisions: [Decision; 2],
}

impl Transfers {
    pub fn new(gpu: &Arc<Gpu>, options: TransferOptions) -> Result<Arc<Self>> {
        let chunk = options.chunk.unwrap_or(DEFAULT_CHUNK);
        let budget = options.pinned_budget.unwrap_or(DEFAULT_PINNED);
        let threads = options.threads.unwrap_or_else(|| cores().min(MOST_THREADS));
        let pool = Pool::new(gpu, chunk, budget)?;
        let staging = format!("up to {}, in chunks of {}", ByteSize(budget), ByteSize(pool.chunk_bytes()));
        let is_sized = options.chunk.or(options.pinned_budget).is_some();
        let decisions = [
            Decision::unless_set(is_sized, "pinned memory", staging, "small chunks stay in a core's cache"),
            Decision::unless_set(
                options.threads.is_some(),
                "transfer threads",
                threads,
                "one core cannot fill the link, so each of up to 16 gets one",
            ),
        ];
        let (gpu, held_back) = (Arc::clone(gpu), AtomicBool::new(false));
        let transfers = Self { gpu, pool, threads, packer: Mutex::default(), held_back, decisions };
        transfers.warm()?;
        Ok(Arc::new(transfers))
    }

    /// The driver creates a stream's queues on first use: one for copies by shader, and one for those above 16 KiB.
    fn warm(&self) -> Result<()> {
        const SIZES: [usize; 2] = [256, 32 * KIB];
        let Some(address) = self.gpu.allocate(MemoryKind::Device, SIZES[1])? else { return Ok(()) };
        let result = self.pool.take(0).and_then(|mut lease| {
            for (queue, len) in Queue::ALL.into_iter().flat_map(|queue| SIZES.map(|len| (queue, len))) {
                let span = Span { address, len, padding: 0, region: address };
                // SAFETY: the span fits the allocation and any chunk, and the fetch waits for both copies.
                unsafe { lease.send(0, span, queue).and_then(|()| lease.fetch(span, queue)) }?;
            }
            Ok(())
        });
        // SAFETY: it was allocated above, and is not used again.
        unsafe { self.gpu.free(MemoryKind::Device, address) };
        result
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pool.pinned_bytes()
    }

    /// Copies `bytes` to the device, in order with the compute stream.
    ///
    /// `untouched` is asked only of a large upload, and says whether it may overtake the work that is queued.
    ///
    /// # Safety
    /// `to` is as long as `bytes`, and stays allocated until this returns.
    pub unsafe fn upload(&self, to: Span, bytes: &[u8], untouched: impl FnOnce() -> bool) -> Result<()> {
        self.gpu.check()?;
        if bytes.len() > SMALL_COPY {
            let fill = |_, offset: usize, out: &mut [u8]| {
                out.copy_from_slice(&bytes[offset..][..out.len()]);
                Ok(())
            };
            // SAFETY: the caller's promise.
            return unsafe { self.upload_large(&[to], untouched(), &fill, &mut |_| ()) };
        }
        if !bytes.is_empty() {
            let mut packer = lock(&self.packer);
            self.held_back.store(true, Ordering::Release);
            packer.push(&self.pool, to, bytes)?;
        }
        Ok(())
    }

    /// Waits for the compute stream, and copies to `out`.
    ///
    /// # Safety
    /// `from` is as long as `out`, and stays allocated until this returns.
    pub unsafe fn download(&self, from: Span, out: &mut [u8]) -> Result<()> {
        if out.len() > self.pool.chunk_bytes() {
            // SAFETY: the caller's promise.
            return unsafe { self.download_large(from, out) };
        }
        self.flush()?;
        if out.is_empty() {
            return self.gpu.wait(Queue::Compute);
        }
        let mut lease = self.pool.take(0)?;
        // SAFETY: the caller's promise, and the span fits the chunk.
        out.copy_from_slice(unsafe { lease.fetch(from, Queue::Compute) }?);
        Ok(())
    }

    /// Queues the small uploads that were held back. It comes before all else that is put on the compute stream.
    pub fn flush(&self) -> Result<()> {
        if self.held_back.load(Ordering::Acquire) {
            let mut packer = lock(&self.packer);
            packer.flush()?;
            self.held_back.store(false, Ordering::Release);
        }
        Ok(())
    }

    /// Drops the uploads held back for a region that is about to be released.
    pub fn forget(&self, region: u64) {
        lock(&self.packer).forget(region);
    }
}
