//! The memory that was freed while the compute stream may still be using it.
//!
//! A block is freed when its last tensor is dropped, which is often before its last kernel has run. That is harmless
//! on the compute stream, which runs in order. A copy on another stream must wait for that kernel, but only if it
//! lands on such a block; otherwise it overlaps with the compute.

use std::collections::VecDeque;
use std::ops::Range;

const REMEMBERED: usize = 64;

/// A moment in the order of frees.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mark(u64);

#[derive(Debug, Default)]
pub(super) struct RecentlyFreed {
    ranges: VecDeque<(Range<u64>, Mark)>,
    now: Mark,
}

impl RecentlyFreed {
    pub fn push(&mut self, range: Range<u64>) {
        self.now.0 += 1;
        self.ranges.push_back((range, self.now));
        // The two oldest become one that covers both: that can cost a wait, but never miss one.
        if self.ranges.len() > REMEMBERED
            && let Some((oldest, _)) = self.ranges.pop_front()
        {
            let next = &mut self.ranges[0].0;
            *next = next.start.min(oldest.start)..next.end.max(oldest.end);
        }
    }

    pub fn overlaps(&self, range: Range<u64>) -> bool {
        self.ranges.iter().any(|(freed, _)| freed.start < range.end && range.start < freed.end)
    }

    pub fn mark(&self) -> Mark {
        self.now
    }

    /// Notes that the compute stream has run all that was queued at `mark`.
    pub fn settle(&mut self, mark: Mark) {
        self.ranges.retain(|&(_, freed_at)| freed_at > mark);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_remembered_until_a_wait_that_began_after_its_free() {
        let mut recent = RecentlyFreed::default();
        recent.push(0..10);
        let mark = recent.mark();
        recent.push(20..30);
        assert!(recent.overlaps(9..11) && !recent.overlaps(10..20));
        recent.settle(mark);
        assert!(!recent.overlaps(0..10) && recent.overlaps(29..40));
    }

    #[test]
    fn no_range_is_lost_when_there_are_too_many_to_remember() {
        let mut recent = RecentlyFreed::default();
        let ranges = (0..500u64).map(|i| i * 7919 % 1000 * 10).map(|start| start..start + 5);
        ranges.clone().for_each(|range| recent.push(range));
        assert_eq!(recent.ranges.len(), REMEMBERED);
        assert!(ranges.into_iter().all(|range| recent.overlaps(range)));
    }
}
