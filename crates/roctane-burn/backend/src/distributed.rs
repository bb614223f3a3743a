//! Burn's collectives, on the runtime's groups.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use burn_backend::DeviceId;
use burn_backend::distributed::{CollectiveTensor, DistributedOps, ReduceOperation};
use roctane::{Rank, Reduction};

use crate::failure::{Failure, Result};
use crate::gpu::lock;
use crate::{Gpu, Primitive, Roctane};

/// By their devices' indices, in order. Burn names them in any order, and never closes a group.
static GROUPS: Mutex<BTreeMap<Vec<usize>, Group>> = Mutex::new(BTreeMap::new());

struct Group {
    ranks: Vec<Rank>,
    /// How many calls each rank has made.
    calls: Vec<u64>,
    /// The thread that was first to make the furthest call.
    leader: ThreadId,
    ended: Option<Ending>,
}

/// How the group before this one ended.
struct Ending {
    cause: roctane::Error,
    /// The calls that its leader had made. A rank that comes late to those must not meet the leader's next ones.
    calls: u64,
    leader: ThreadId,
}

impl Group {
    fn furthest(&self) -> u64 {
        self.calls.iter().copied().max().unwrap_or(0)
    }

    /// Counts a call, and refuses one that the ended group was waiting for.
    fn take_turn(&mut self, own: usize) -> Result<Rank> {
        let thread = thread::current().id();
        if let Some(ended) = self.ended.as_ref().filter(|ended| self.calls[own] < ended.calls) {
            if thread != ended.leader {
                self.calls[own] += 1;
                return Err(Failure::new(ended.cause.to_string()));
            }
            // A thread that serves both ranks has gone on to its next collective.
            self.calls[own] = ended.calls;
        }
        if self.calls[own] == self.furthest() {
            self.leader = thread;
        }
        self.calls[own] += 1;
        Ok(self.ranks[own].clone())
    }
}

/// The rank of `gpu` among `devices`, for one call. Their group is made at its first use, and again after it has failed.
fn rank_of(gpu: &Gpu, devices: &[DeviceId]) -> Result<Rank> {
    let mut indices: Vec<usize> = devices.iter().map(|id| id.index_id.into()).collect();
    indices.sort_unstable();
    let Ok(own) = indices.binary_search(&gpu.index) else {
        return Err(Failure::new(format!(
            "all_reduce was given a tensor on device {}, not on one of {indices:?}",
            gpu.index
        )));
    };
    let connect = || {
        let devices = indices.iter().map(|&index| Gpu::at(index).runtime().cloned());
        Rank::of_devices(&devices.collect::<Result<Vec<_>, _>>()?)
    };
    let mut groups = lock(&GROUPS);
    let Some(group) = groups.get_mut(&indices) else {
        let (calls, leader) = (vec![0; indices.len()], thread::current().id());
        let group = Group { ranks: connect()?, calls, leader, ended: None };
        return groups.entry(indices).or_insert(group).take_turn(own);
    };
    if let Err(cause) = group.ranks[own].check() {
        group.ranks = connect()?;
        group.ended = Some(Ending { cause, calls: group.furthest(), leader: group.leader });
    }
    group.take_turn(own)
}

impl DistributedOps<Self> for Roctane {
    fn all_reduce(tensor: Primitive, operation: ReduceOperation, devices: Vec<DeviceId>) -> CollectiveTensor<Self> {
        let reduction = match operation {
            ReduceOperation::Sum => Reduction::Sum,
            ReduceOperation::Mean => Reduction::Mean,
        };
        CollectiveTensor::new(tensor.gpu.record(&tensor.shape, tensor.dtype, |graph| {
            let rank = rank_of(tensor.gpu, &devices)?;
            let own = tensor.tensor().inspect_err(|failure| rank.withdraw(None, &failure.to_string()))?;
            Ok(graph.collective(rank.all_reduce(&own, reduction)?)?)
        }))
    }

    /// A result waits in the graph, which makes whatever reads it wait for its collective. Waiting here would stop a
    /// thread that has yet to call for its other devices.
    fn sync_collective(_: &cubecl::Device) {}
}
