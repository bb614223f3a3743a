//! Small uploads, held back and packed.
//!
//! A driver call costs more than copying a few KiB. So a small upload is only written to a pinned chunk, and reaches
//! the compute stream before the next launch, read or wait. The allocators hand out neighbouring blocks, and uploads
//! to neighbours become one copy.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Span;
use super::pool::{Lane, Lease, Pool};
use crate::driver::Queue;
use crate::{ALIGNMENT, Result};

const LANE: Lane = Lane::MAX;

#[derive(Default)]
pub(super) struct Packer {
    lease: Option<Lease>,
    /// The chunk is written front to back. All before this offset is queued or pending.
    used: usize,
    /// The copies not queued yet, in order, each with its offset in the chunk.
    pending: VecDeque<(usize, Span)>,
}

impl Packer {
    /// `bytes` are as long as `to`, and fit a chunk.
    pub fn push(&mut self, pool: &Arc<Pool>, to: Span, bytes: &[u8]) -> Result<()> {
        let last = self.pending.back().filter(|(_, last)| last.is_followed_by(to));
        let mut joined = last.map(|&(at, last)| at + last.len + last.padding).filter(|&at| at >= self.used);
        // Copy engines are fastest when both sides are aligned.
        let mut at = joined.unwrap_or(self.used.next_multiple_of(ALIGNMENT));
        if at + to.len > pool.chunk_bytes() {
            self.flush()?;
            (self.used, at, joined) = (0, 0, None);
            self.lease.take().map_or(Ok(()), Lease::finish)?;
        }
        let lease = match &mut self.lease {
            Some(lease) => lease,
            none => none.insert(pool.take(LANE)?),
        };
        // SAFETY: every copy that is queued from this lease ends at or before `used`.
        unsafe { lease.bytes(at..at + to.len) }.copy_from_slice(bytes);
        self.used = at + to.len;
        match self.pending.back_mut() {
            Some((start, last)) if joined.is_some() => {
                *last = Span { address: last.address, len: self.used - *start, ..to }
            }
            _ => self.pending.push_back((at, to)),
        }
        Ok(())
    }

    /// Queues the pending copies. One that fails stays pending, because its tensor has been promised its values.
    pub fn flush(&mut self) -> Result<()> {
        while let (Some(&(at, to)), Some(lease)) = (self.pending.front(), &mut self.lease) {
            // SAFETY: `push` checked the range, and a region's copies are forgotten before it is released.
            unsafe { lease.send(at, to, Queue::Compute) }?;
            self.pending.pop_front();
        }
        Ok(())
    }

    /// Drops the pending copies into a region that is about to be released.
    pub fn forget(&mut self, region: u64) {
        self.pending.retain(|(_, to)| to.region != region);
    }
}
