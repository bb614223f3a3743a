//! Best-fit bookkeeping of blocks within segments. It touches no device.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Debug, Clone, Copy)]
struct Segment {
    len: usize,
    /// The size of the block that it was made for.
    first_block: usize,
}

/// The free blocks of some segments. Neighbours merge, but never across a segment's edge.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    segments: BTreeMap<u64, Segment>,
    /// Each one's length by its end, which stays when a block is cut from its front or given back there.
    by_end: BTreeMap<u64, usize>,
    by_size: BTreeSet<(usize, u64)>,
}

impl Blocks {
    /// Adds a segment whose first `taken` bytes are already in use.
    pub fn add(&mut self, start: u64, len: usize, taken: usize) {
        self.segments.insert(start, Segment { len, first_block: if taken == 0 { len } else { taken } });
        self.insert(start + taken as u64, len - taken);
    }

    /// Cuts `bytes` from the front of the smallest block that holds them, so that successive blocks are adjacent.
    ///
    /// An empty segment that was made for a block longer than `longest` is passed over.
    pub fn take(&mut self, bytes: usize, longest: usize) -> Option<u64> {
        let mut fitting = self.by_size.range((bytes, 0)..);
        let &(len, start) = fitting.find(|&&(len, start)| {
            len <= longest || self.whole(start, len).is_none_or(|segment| segment.first_block <= longest)
        })?;
        if len == bytes {
            self.remove(start, len);
        } else {
            self.by_size.remove(&(len, start));
            self.insert(start + bytes as u64, len - bytes);
        }
        Some(start)
    }

    /// Takes a block back. It returns false, and does nothing, if the block is in none of these segments.
    pub fn give(&mut self, mut start: u64, mut len: usize) -> bool {
        let segment =
            self.segments.range(..=start).next_back().map(|(&first, segment)| first..first + segment.len as u64);
        let Some(segment) = segment.filter(|segment| segment.contains(&start)) else { return false };
        let end = start + len as u64;
        if let Some((&last, &after)) = self.by_end.range(end..=segment.end).next()
            && last - after as u64 == end
        {
            self.by_size.remove(&(after, end));
            len += after;
        }
        if let Some(before) = (start > segment.start).then(|| self.by_end.remove(&start)).flatten() {
            (start, len) = (start - before as u64, len + before);
            self.by_size.remove(&(before, start));
        }
        self.insert(start, len);
        true
    }

    /// Forgets up to `most` empty segments of those of these lengths that `may_go`, and returns their addresses and lengths.
    pub fn drain_empty(
        &mut self,
        lengths: Range<usize>,
        most: usize,
        may_go: impl Fn(usize) -> bool,
    ) -> Vec<(u64, usize)> {
        let fitting = self.by_size.range((lengths.start, 0)..(lengths.end, 0)).map(|&(len, start)| (start, len));
        let empty: Vec<_> =
            fitting.filter(|&(start, len)| self.whole(start, len).is_some() && may_go(len)).take(most).collect();
        for &(start, len) in &empty {
            self.remove(start, len);
            self.segments.remove(&start);
        }
        empty
    }

    pub fn empty_bytes(&self) -> usize {
        let is_empty =
            |&(start, segment): &(&u64, &Segment)| self.by_end.get(&(start + segment.len as u64)) == Some(&segment.len);
        self.segments.iter().filter(is_empty).map(|(_, segment)| segment.len).sum()
    }

    pub fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |&(len, _)| len)
    }

    /// The segment that a block is the whole of.
    fn whole(&self, start: u64, len: usize) -> Option<&Segment> {
        self.segments.get(&start).filter(|segment| segment.len == len)
    }

    fn insert(&mut self, start: u64, len: usize) {
        if len > 0 {
            self.by_end.insert(start + len as u64, len);
            self.by_size.insert((len, start));
        }
    }

    fn remove(&mut self, start: u64, len: usize) {
        self.by_end.remove(&(start + len as u64));
        self.by_size.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_within_a_segment_but_not_across_two_that_touch() {
        let mut blocks = Blocks::default();
        blocks.add(1000, 300, 0);
        blocks.add(1300, 300, 300);
        let taken = [(); 3].map(|()| blocks.take(100, usize::MAX).unwrap());
        assert_eq!(taken, [1000, 1100, 1200]);
        assert!([(1300, 300), (1000, 100), (1200, 100), (1100, 100)].iter().all(|&(at, len)| blocks.give(at, len)));
        assert_eq!((blocks.largest(), blocks.empty_bytes()), (300, 600));
        assert!(!blocks.give(1600, 100));
        assert_eq!(blocks.drain_empty(0..usize::MAX, usize::MAX, |_| true), [(1000, 300), (1300, 300)]);
    }

    #[test]
    fn a_long_empty_segment_is_passed_over_but_the_rest_of_a_used_one_is_not() {
        let mut blocks = Blocks::default();
        blocks.add(0, 500, 0);
        assert_eq!(blocks.take(100, 200), None);
        blocks.add(1000, 900, 100);
        assert_eq!(blocks.take(100, 200), Some(1100));
    }
}
