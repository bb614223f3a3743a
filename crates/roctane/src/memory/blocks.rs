//! Best-fit bookkeeping of blocks within segments. It touches no device.

use std::collections::{BTreeMap, BTreeSet};

/// The free blocks of some segments. Neighbours merge, but never across a segment's edge.
#[derive(Debug, Default)]
pub(super) struct Blocks {
    segments: BTreeMap<u64, usize>,
    by_address: BTreeMap<u64, usize>,
    by_size: BTreeSet<(usize, u64)>,
}

impl Blocks {
    /// Adds a segment whose first `taken` bytes are already in use.
    pub fn add(&mut self, start: u64, len: usize, taken: usize) {
        self.segments.insert(start, len);
        self.insert(start + taken as u64, len - taken);
    }

    /// Cuts `bytes` from the front of the smallest block that holds them, so that successive blocks are adjacent.
    ///
    /// An empty segment longer than `longest_empty` is passed over.
    pub fn take(&mut self, bytes: usize, longest_empty: usize) -> Option<u64> {
        let mut fitting = self.by_size.range((bytes, 0)..);
        let &(len, start) = fitting.find(|&&(len, start)| len <= longest_empty || !self.is_segment(start, len))?;
        self.remove(start, len);
        self.insert(start + bytes as u64, len - bytes);
        Some(start)
    }

    /// Takes a block back. It returns false, and does nothing, if the block is in none of these segments.
    pub fn give(&mut self, mut start: u64, mut len: usize) -> bool {
        let segment = self.segments.range(..=start).next_back().map(|(&first, &len)| first..first + len as u64);
        let Some(segment) = segment.filter(|segment| segment.contains(&start)) else { return false };
        let end = start + len as u64;
        if let Some(&after) = self.by_address.get(&end).filter(|_| end < segment.end) {
            self.remove(end, after);
            len += after;
        }
        if let Some((&first, &before)) = self.by_address.range(segment.start..start).next_back()
            && first + before as u64 == start
        {
            self.remove(first, before);
            (start, len) = (first, len + before);
        }
        self.insert(start, len);
        true
    }

    /// Forgets the empty segments shorter than `limit`, and returns their addresses.
    pub fn drain_empty(&mut self, limit: usize) -> Vec<u64> {
        let empty: Vec<_> = self.empty().filter(|&(_, len)| len < limit).collect();
        for &(start, len) in &empty {
            self.remove(start, len);
            self.segments.remove(&start);
        }
        empty.into_iter().map(|(start, _)| start).collect()
    }

    pub fn empty_bytes(&self) -> usize {
        self.empty().map(|(_, len)| len).sum()
    }

    pub fn largest(&self) -> usize {
        self.by_size.last().map_or(0, |&(len, _)| len)
    }

    fn empty(&self) -> impl Iterator<Item = (u64, usize)> {
        self.segments.iter().filter(|&(start, len)| self.by_address.get(start) == Some(len)).map(|(&a, &b)| (a, b))
    }

    fn is_segment(&self, start: u64, len: usize) -> bool {
        self.segments.get(&start) == Some(&len)
    }

    fn insert(&mut self, start: u64, len: usize) {
        if len > 0 {
            self.by_address.insert(start, len);
            self.by_size.insert((len, start));
        }
    }

    fn remove(&mut self, start: u64, len: usize) {
        self.by_address.remove(&start);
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
        assert_eq!(blocks.drain_empty(usize::MAX), [1000, 1300]);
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
