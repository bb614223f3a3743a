//! What each collective reads, writes and computes.

#![allow(non_upper_case_globals)]

use std::ffi::c_int;
use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use half::{bf16, f16};
use roctane_miopen_sys::*;

use super::{Outcome, Region, misuse};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Verb {
    AllReduce(ncclRedOp_t),
    ReduceScatter(ncclRedOp_t),
    AllGather,
    Broadcast(c_int),
    Send(c_int),
    Receive(c_int),
}

/// What the ranks of a collective must agree on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Call {
    pub verb: Verb,
    pub element: ncclDataType_t,
    pub count: usize,
}

/// One rank's call.
pub(super) struct Part {
    pub rank: usize,
    pub device: usize,
    pub call: Call,
    pub read: Range<usize>,
    pub written: Range<usize>,
    pub uses: Vec<Region>,
}

impl Call {
    fn element_bytes(self) -> Option<usize> {
        let types =
            [(ncclUint8, 1), (ncclFloat16, 2), (ncclBfloat16, 2), (ncclFloat32, 4), (ncclFloat64, 8), (ncclInt64, 8)];
        types.into_iter().find(|known| known.0 == self.element).map(|known| known.1)
    }

    pub(super) fn lane(self, rank: usize) -> Option<[usize; 2]> {
        match self.verb {
            Verb::Send(peer) => Some([rank, peer as usize]),
            Verb::Receive(peer) => Some([peer as usize, rank]),
            _ => None,
        }
    }

    /// The bytes that a rank's call reads and writes, if it is valid.
    pub(super) fn ranges(self, rank: usize, size: usize, [from, to]: [usize; 2]) -> Outcome<[Range<usize>; 2]> {
        let Some(bytes) = self.element_bytes().filter(|bytes| from.is_multiple_of(*bytes) && to.is_multiple_of(*bytes))
        else {
            return misuse(ncclInvalidArgument, format!("the type {} is not simulated, or misaligned", self.element));
        };
        let (one, is_rank) = (self.count * bytes, |other: c_int| (0..size as c_int).contains(&other));
        let reduces = |op| self.element != ncclUint8 && (op == ncclSum || op == ncclAvg && self.element != ncclInt64);
        let (read, written, in_place) = match self.verb {
            Verb::AllReduce(op) if reduces(op) => (one, one, from == to),
            Verb::ReduceScatter(op) if reduces(op) => (size * one, one, to == from + rank * one),
            Verb::AllGather => (one, size * one, from == to + rank * one),
            Verb::Broadcast(root) if is_rank(root) => (if root as usize == rank { one } else { 0 }, one, from == to),
            Verb::Send(peer) if is_rank(peer) && peer as usize != rank => (one, 0, false),
            Verb::Receive(peer) if is_rank(peer) && peer as usize != rank => (0, one, false),
            _ => return misuse(ncclInvalidArgument, "the reduction is not simulated, or the other rank is invalid"),
        };
        if !in_place && from.max(to) < (from + read).min(to + written) {
            return misuse(ncclInvalidArgument, "the buffers overlap, and are not those of a call in place");
        }
        Ok([from..from + read, to..to + written])
    }
}

/// The real library would hang or corrupt memory if they did not. Here they wait for ever.
pub(super) fn agree(parts: &[Part]) -> bool {
    let first = parts[0].call;
    let is_pair = first.lane(parts[0].rank).is_some();
    parts.iter().all(|part| Call { verb: if is_pair { first.verb } else { part.call.verb }, ..part.call } == first)
}

/// Adds each element of the ranks' buffers in order, and rounds every step, as a ring does.
fn reduce(element: ncclDataType_t, op: ncclRedOp_t, sources: &[Vec<u8>]) -> Vec<u8> {
    macro_rules! fold {
        ($type:ty, $add:expr) => {{
            const SIZE: usize = size_of::<$type>();
            let column = |at: usize| sources.iter().map(move |bytes| <$type>::from_ne_bytes(bytes.as_chunks().0[at]));
            (0..sources[0].len() / SIZE)
                .flat_map(|at| column(at).fold(<$type>::default(), $add).to_ne_bytes())
                .collect()
        }};
    }
    let share = if op == ncclAvg { 1.0 / sources.len() as f64 } else { 1.0 };
    match element {
        ncclFloat16 => fold!(f16, |sum, x| sum + x * f16::from_f64(share)),
        ncclBfloat16 => fold!(bf16, |sum, x| sum + x * bf16::from_f64(share)),
        ncclFloat32 => fold!(f32, |sum, x| sum + x * share as f32),
        ncclFloat64 => fold!(f64, |sum, x| sum + x * share),
        _ => fold!(i64, i64::wrapping_add),
    }
}

/// # Safety
/// The parts are all of one meeting's and agree, and their ranges are allocated.
pub(super) unsafe fn run(mut parts: Vec<Part>) {
    parts.sort_by_key(|part| part.rank);
    // SAFETY: the caller's promise.
    let read =
        |part: &Part| unsafe { std::slice::from_raw_parts(with_exposed_provenance(part.read.start), part.read.len()) };
    let sources: Vec<Vec<u8>> =
        parts.iter().filter(|part| !part.read.is_empty()).map(|part| read(part).to_vec()).collect();
    let Call { verb, element, .. } = parts[0].call;
    let result = match verb {
        Verb::AllReduce(op) | Verb::ReduceScatter(op) if !sources.is_empty() => reduce(element, op, &sources),
        _ => sources.concat(),
    };
    for Part { rank, written, .. } in parts.iter().filter(|part| !part.written.is_empty()) {
        let start = if matches!(verb, Verb::ReduceScatter(_)) { rank * written.len() } else { 0 };
        let bytes = &result[start..][..written.len()];
        // SAFETY: the caller's promise.
        unsafe { with_exposed_provenance_mut::<u8>(written.start).copy_from(bytes.as_ptr(), bytes.len()) };
    }
}
