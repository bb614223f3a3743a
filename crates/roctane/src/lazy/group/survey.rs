//! The waiting nodes of one plan, and who reads each.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Demand, Ended, Place};
use crate::lazy::node::Node;
use crate::lazy::op::Op;

pub(super) struct Entry {
    pub node: Arc<Node>,
    /// As it was when the survey was made. Another thread may store the node at any time.
    pub op: Arc<Op>,
    /// The entries that read it, each once.
    pub readers: SmallVec<[usize; 2]>,
    is_read: bool,
    /// It is inside a group.
    pub is_claimed: bool,
    /// Why a later group refused it.
    pub refusal: Option<&'static str>,
    pub place: Option<Arc<Place>>,
    /// The product that it ends, with the other entries of that.
    pub product: Option<(Box<Ended>, Vec<usize>)>,
}

pub(super) struct Survey {
    /// The youngest first.
    pub entries: Vec<Entry>,
    pub demand: Demand,
}

/// A waiting node, and the entry that reads it unless the plan was asked for it. The youngest node is the greatest.
struct Edge {
    node: Arc<Node>,
    reader: Option<usize>,
}

impl Ord for Edge {
    fn cmp(&self, other: &Self) -> Ordering {
        self.node.id.cmp(&other.node.id)
    }
}

impl PartialOrd for Edge {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Edge {
    fn eq(&self, other: &Self) -> bool {
        self.node.id == other.node.id
    }
}

impl Eq for Edge {}

impl Survey {
    pub fn new(nodes: Vec<Arc<Node>>, demand: Demand) -> Self {
        let mut unseen: BinaryHeap<_> = nodes.into_iter().map(|node| Edge { node, reader: None }).collect();
        let mut entries: Vec<Entry> = Vec::with_capacity(unseen.len());
        while let Some(Edge { node, reader }) = unseen.pop() {
            let (mut readers, mut is_asked) = (SmallVec::new(), false);
            let mut note = |reader: Option<usize>| match reader {
                Some(reader) => readers.push(reader),
                None => is_asked = true,
            };
            note(reader);
            while let Some(again) = unseen.peek_mut().filter(|edge| edge.node.id == node.id).map(PeekMut::pop) {
                note(again.reader);
            }
            let Some(op) = node.op() else { continue };
            let reader = Some(entries.len());
            op.for_each_input(|input| {
                if input.node.is_waiting() {
                    unseen.push(Edge { node: Arc::clone(&input.node), reader });
                }
            });
            readers.sort_unstable();
            readers.dedup();
            let is_read = is_asked && demand == Demand::Read;
            entries.push(Entry {
                node,
                op,
                readers,
                is_read,
                is_claimed: false,
                refusal: None,
                place: None,
                product: None,
            });
        }
        Self { entries, demand }
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.entries.binary_search_by(|entry| id.cmp(&entry.node.id)).ok()
    }

    /// Checks that only `readers` need the entry, so that they may compute it and not store it.
    pub fn check_private(&self, index: usize, readers: &[usize]) -> Result<(), &'static str> {
        let Entry { node, is_read, readers: all, .. } = &self.entries[index];
        if *is_read {
            Err("it is read")
        } else if !all.iter().all(|reader| readers.contains(reader))
            || node
                .readers(|id| all.iter().all(|&reader| self.entries[reader].node.id != id))
                .iter()
                .any(|reader| reader.is_due())
        {
            Err("several kernels read it")
        } else if node.was_fused() && node.is_held() {
            Err("it is held, and was computed once before")
        } else {
            Ok(())
        }
    }

    /// Why an entry is stored.
    pub fn reason(&self, index: usize) -> &'static str {
        let entry = &self.entries[index];
        match (entry.refusal, &entry.readers[..]) {
            _ if entry.is_read => "it is read",
            (Some(refusal), _) => refusal,
            (None, []) => "the program holds it",
            (None, [_]) => "its reader takes it only from memory",
            (None, _) => "several kernels read it",
        }
    }
}
