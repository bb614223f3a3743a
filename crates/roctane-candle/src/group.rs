//! The runtime's collectives, on Candle's tensors.

use candle_core::rocm::roctane::{self, GroupId, Reduction};
use candle_core::{DType, Device, Result, RocmDevice, Tensor};

/// One `rocm` device's place in a group. Each method is that of [`roctane::Rank`], and no gradient flows through it.
#[derive(Debug, Clone)]
pub struct Rank {
    device: RocmDevice,
    rank: roctane::Rank,
}

/// A collective that one [`Rank`] has begun.
#[derive(Debug)]
#[must_use = "its result comes from `finish`"]
pub struct Pending {
    device: RocmDevice,
    pending: roctane::Pending,
}

impl Pending {
    /// Makes the device's later work wait for the collective, and gives its result. The host does not wait for the GPU.
    ///
    /// A thread that serves several ranks must begin the collective on all of them first.
    pub fn finish(self) -> Result<Tensor> {
        self.device.tensor(self.pending.finish()?)
    }
}

impl Rank {
    /// Makes a group of devices of this process, and gives their ranks in order.
    pub fn of_devices(devices: &[Device]) -> Result<Vec<Self>> {
        let devices = devices.iter().map(|device| device.as_rocm_device().cloned()).collect::<Result<Vec<_>>>()?;
        let ranks = roctane::Rank::of_devices(&devices.iter().map(|it| it.runtime().clone()).collect::<Vec<_>>())?;
        Ok(devices.into_iter().zip(ranks).map(|(device, rank)| Self { device, rank }).collect())
    }

    /// The id of a new group, which one process makes and gives to the others as text.
    pub fn new_id(device: &Device) -> Result<GroupId> {
        Ok(GroupId::new(device.as_rocm_device()?.runtime())?)
    }

    /// Makes `device` the rank `rank` of a group of `size`, and waits until the others have joined with the same id.
    pub fn join(device: &Device, rank: usize, size: usize, id: &GroupId) -> Result<Self> {
        let device = device.as_rocm_device()?.clone();
        Ok(Self { rank: roctane::Rank::join(device.runtime(), rank, size, id)?, device })
    }

    /// Its device.
    pub fn device(&self) -> Device {
        self.device.clone().into()
    }

    /// Its number, from 0.
    pub fn rank(&self) -> usize {
        self.rank.rank()
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.rank.size()
    }

    /// Gives every rank the reduction of all their tensors.
    pub fn all_reduce(&self, tensor: &Tensor, reduction: Reduction) -> Result<Pending> {
        self.begun(self.rank.all_reduce(&self.operand(tensor)?, reduction))
    }

    /// Gives each rank its part of the reduction of all their tensors, cut along the first dimension.
    pub fn reduce_scatter(&self, tensor: &Tensor, reduction: Reduction) -> Result<Pending> {
        self.begun(self.rank.reduce_scatter(&self.operand(tensor)?, reduction))
    }

    /// Gives every rank all their tensors, one after another along the first dimension.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Pending> {
        self.begun(self.rank.all_gather(&self.operand(tensor)?))
    }

    /// Gives every rank the tensor of the rank `root`.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Pending> {
        self.begun(self.rank.broadcast(&self.operand(tensor)?, root))
    }

    /// Sends a tensor to the rank `to`, which must [`receive`](Self::receive) it.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<Pending> {
        self.begun(self.rank.send(&self.or_withdraw(Some([self.rank(), to]), self.read(tensor))?, to))
    }

    /// The next tensor that the rank `from` sends to this one, which has these dimensions and this type.
    pub fn receive(&self, dims: &[usize], dtype: DType, from: usize) -> Result<Pending> {
        let dtype = self.or_withdraw(Some([from, self.rank()]), candle_core::rocm::native(dtype))?;
        self.begun(self.rank.receive(dims, dtype, from))
    }

    fn read(&self, tensor: &Tensor) -> Result<roctane::Tensor> {
        Ok(self.device.graph().read(&self.device.value(tensor)?)?)
    }

    fn operand(&self, tensor: &Tensor) -> Result<roctane::Tensor> {
        self.or_withdraw(None, self.read(tensor))
    }

    /// What cannot be had fails the call for the other ranks too.
    fn or_withdraw<T>(&self, transfer: Option<[usize; 2]>, needed: Result<T>) -> Result<T> {
        needed.inspect_err(|error| self.rank.withdraw(transfer, &error.to_string()))
    }

    fn begun(&self, pending: roctane::Result<roctane::Pending>) -> Result<Pending> {
        Ok(Pending { device: self.device.clone(), pending: pending? })
    }
}
