//! Burn's collectives, on the runtime's groups.

use std::collections::BTreeMap;
use std::sync::Mutex;

use burn_backend::DeviceId;
use burn_backend::distributed::{CollectiveTensor, DistributedOps, ReduceOperation};
use roctane::{Pending, Rank, Reduction};

use crate::failure::{Failure, Result};
use crate::gpu::lock;
use crate::{Gpu, Primitive, Roctane};

/// By their devices' indices, in order. Burn names them in any order, and never closes a group.
static GROUPS: Mutex<BTreeMap<Vec<usize>, Vec<Rank>>> = Mutex::new(BTreeMap::new());

/// The collectives of one device that `sync_collective` has yet to finish.
#[derive(Default)]
pub(crate) struct Unfinished {
    begun: Mutex<Vec<Pending>>,
    /// Held while some are being finished, so that no other thread's sync returns before them.
    finishing: Mutex<()>,
}

/// The rank of `gpu` among `devices`. Their group is made at its first use, and again after it has failed.
fn rank_of(gpu: &Gpu, devices: &[DeviceId]) -> Result<Rank> {
    let mut indices: Vec<usize> = devices.iter().map(|id| id.index_id.into()).collect();
    indices.sort_unstable();
    let Ok(own) = indices.binary_search(&gpu.index) else {
        return Err(Failure::new(format!(
            "all_reduce was given a tensor on device {}, not on one of {indices:?}",
            gpu.index
        )));
    };
    let mut groups = lock(&GROUPS);
    if let Some(ranks) = groups.get(&indices).filter(|ranks| ranks[own].check().is_ok()) {
        return Ok(ranks[own].clone());
    }
    let devices = indices.iter().map(|&index| Gpu::at(index).runtime().cloned()).collect::<Result<Vec<_>, _>>()?;
    let ranks = Rank::of_devices(&devices)?;
    let rank = ranks[own].clone();
    groups.insert(indices, ranks);
    Ok(rank)
}

impl DistributedOps<Self> for Roctane {
    fn all_reduce(tensor: Primitive, operation: ReduceOperation, devices: Vec<DeviceId>) -> CollectiveTensor<Self> {
        let reduction = match operation {
            ReduceOperation::Sum => Reduction::Sum,
            ReduceOperation::Mean => Reduction::Mean,
        };
        CollectiveTensor::new(tensor.gpu.make(&tensor.shape, tensor.dtype, |_| {
            let rank = rank_of(tensor.gpu, &devices)?;
            let own = tensor.tensor().inspect_err(|failure| rank.withdraw(&failure.to_string()))?;
            let pending = rank.all_reduce(&own, reduction)?;
            let memory = pending.memory().clone();
            lock(&tensor.gpu.unfinished.begun).push(pending);
            Ok(memory)
        }))
    }

    /// The device's later work waits for its collectives, and the host does not.
    fn sync_collective(device: &cubecl::Device) {
        let gpu = Gpu::of(device);
        let _finishing = lock(&gpu.unfinished.finishing);
        let begun = std::mem::take(&mut *lock(&gpu.unfinished.begun));
        for pending in begun {
            // Its result holds the failure too.
            let _ = gpu.noting(|_| Ok(pending.finish()?));
        }
    }
}
