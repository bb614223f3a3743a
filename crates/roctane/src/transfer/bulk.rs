//! Large copies: chunk by chunk, on several threads, beside the compute stream.
//!
//! One core copies into pinned memory several times slower than the link drains it, so each thread fills chunks and
//! queues them itself, and no thread hands work to another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Span, Transfers};
use crate::Result;
use crate::driver::{Pinned, Queue};
use crate::sync::share;

/// Starting a thread for less than this would cost more than it saves.
const CHUNKS_PER_THREAD: usize = 2;

/// Writes the bytes that belong at an offset of the numbered target.
pub(crate) type Fill<'a> = &'a (dyn Fn(usize, usize, &mut [u8]) -> Result<()> + Sync);

impl Transfers {
    /// Uploads to every target. Later work on the compute stream sees the result, but the host does not wait for it.
    ///
    /// `untouched` says that no queued work uses the targets, so that the copies need not wait for any.
    /// `progress` is called on this thread with the bytes queued so far.
    ///
    /// # Safety
    /// The targets stay allocated until this returns.
    pub unsafe fn upload_large(
        &self,
        targets: &[Span],
        untouched: bool,
        fill: Fill<'_>,
        progress: &mut dyn FnMut(usize),
    ) -> Result<()> {
        let step = self.pool.chunk_bytes();
        let (threads, queues) = self.crew(targets.iter().map(|target| target.len).sum());
        if !untouched {
            self.follow_compute(queues)?;
        }
        let pieces = targets.iter().enumerate().flat_map(|(index, target)| {
            (0..target.len).step_by(step).map(move |offset| (index, offset, target.part(offset, step)))
        });
        let done = AtomicUsize::new(0);
        let send = |lane: usize, (index, offset, piece): (usize, usize, Span)| {
            let mut lease = self.pool.take(lane)?;
            // SAFETY: the lease is fresh, and the piece fits it. What follows the loop keeps the target's next user
            // from coming before the copy.
            unsafe {
                fill(index, offset, lease.bytes(0..piece.len))?;
                lease.send(0, piece, queues[lane % queues.len()])?;
            }
            done.fetch_add(piece.len, Relaxed);
            lease.finish()
        };
        let result = share(pieces, threads, send, || progress(done.load(Relaxed)));
        // After a failure too: the targets will be freed, and their next user must not be overwritten.
        queues.iter().try_for_each(|&queue| self.hand_over(queue)).and(result)
    }

    /// Uploads memory that is pinned already, in one copy that waits for no kernel. Later kernels wait for it.
    ///
    /// # Safety
    /// Both sides are `to.len` long, the host never writes `from` again, and no kernel that the copy could overtake
    /// uses `to`.
    pub unsafe fn upload_pinned(&self, to: Span, from: &Pinned) -> Result<()> {
        // SAFETY: the caller's promise. Each side waits for the device before it is freed.
        let result = unsafe { self.gpu.copy_to_device(to.address, from, 0, to.len, Queue::TransferB) };
        self.hand_over(Queue::TransferB).and(result)
    }

    /// Waits for the compute stream, and copies to memory that is pinned already.
    ///
    /// # Safety
    /// Both sides are `from.len` long, and `to` is dropped untouched if this fails.
    pub unsafe fn download_pinned(&self, from: Span, to: &mut Pinned) -> Result<()> {
        self.flush()?;
        // SAFETY: the caller's promise. Each side waits for the device before it is freed.
        unsafe { self.gpu.copy_to_host(to, from.address, from.len, Queue::Compute) }?;
        self.gpu.wait(Queue::Compute)
    }

    /// Calls `fill` with each chunk of `out` and its offset, on the threads that a transfer of that size has.
    pub fn fill_on_host(&self, out: &mut [u8], fill: impl Fn(usize, &mut [u8]) -> Result<()> + Sync) -> Result<()> {
        let (step, (threads, _)) = (self.pool.chunk_bytes(), self.crew(out.len()));
        share(out.chunks_mut(step).enumerate(), threads, |_, (index, out)| fill(index * step, out), || ())
    }

    /// # Safety
    /// `from` is as long as `out`, and stays allocated until this returns.
    pub(super) unsafe fn download_large(&self, from: Span, out: &mut [u8]) -> Result<()> {
        let step = self.pool.chunk_bytes();
        let (threads, queues) = self.crew(from.len);
        self.follow_compute(queues)?;
        let fetch = |lane: usize, (index, out): (usize, &mut [u8])| {
            let (mut lease, piece) = (self.pool.take(lane)?, from.part(index * step, step));
            // SAFETY: the piece lies in `from` and fits the chunk.
            out.copy_from_slice(unsafe { lease.fetch(piece, queues[lane % queues.len()]) }?);
            Ok(())
        };
        share(out.chunks_mut(step).enumerate(), threads, fetch, || ())
    }

    /// The threads and the queues for a transfer of `bytes`.
    fn crew(&self, bytes: usize) -> (usize, &'static [Queue]) {
        self.pool.forgive();
        let threads = (bytes / (CHUNKS_PER_THREAD * self.pool.chunk_bytes())).clamp(1, self.threads);
        (threads, &Queue::TRANSFERS[..threads.min(Queue::TRANSFERS.len())])
    }

    fn follow_compute(&self, queues: &[Queue]) -> Result<()> {
        self.flush()?;
        queues.iter().try_for_each(|&queue| self.gpu.order(Queue::Compute, queue))
    }

    /// Puts later compute after the copies on `queue`. If nothing can, the device's memory cannot be trusted.
    fn hand_over(&self, queue: Queue) -> Result<()> {
        self.gpu.order(queue, Queue::Compute).or_else(|_| self.gpu.wait(queue)).map_err(|error| self.gpu.lose(error))
    }
}
