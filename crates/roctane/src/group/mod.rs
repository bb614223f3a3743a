//! Collectives among several GPUs, on RCCL or NCCL.
//!
//! A [`Rank`] checks a call and copies its operand, `team` brings the calls of one process together, and `links` queues
//! them on streams of their own and watches for failures.

mod id;
mod links;
mod pending;
mod team;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use id::GroupId;
pub use pending::Pending;
use team::{Lane, Team};

use crate::driver::{Call, Verb, summed_as};
use crate::{DType, Device, Error, Reduction, Result, Tensor};

const OP: &str = "group";

/// Far more than any cluster has, and within the library's `int`.
const MOST_RANKS: usize = 1 << 20;

fn too_late(what: &str, timeout: Duration) -> Error {
    Error::group(format!("{what} within {timeout:?}; ROCTANE_GROUP_TIMEOUT allows more seconds"))
}

fn cause_of(error: &Error) -> String {
    if let Error::Group { cause } = error { cause.clone() } else { error.to_string() }
}

/// One GPU's place in a group. Every rank of a group makes the same collective calls, in the same order.
///
/// A call copies its operand and returns. The ranks of [`of_devices`](Self::of_devices) may be served by one thread, or by
/// one each. A rank that has [joined](Self::join) needs a thread of its own.
///
/// ```
/// use roctane::{Device, DeviceOptions, Rank, Reduction};
///
/// let open = |index| Device::open(DeviceOptions::new().device(format!("sim:gfx1100,count=2,index={index}").parse()?));
/// let ranks = Rank::of_devices(&[open(0)?, open(1)?])?;
/// let mut begun = Vec::new();
/// for (rank, value) in ranks.iter().zip([1.0f32, 2.0]) {
///     begun.push(rank.all_reduce(&rank.device().tensor_from_slice(&[value], &[1])?, Reduction::Sum)?);
/// }
/// for sum in begun {
///     assert_eq!(sum.finish()?.to_vec::<f32>()?, [3.0]);
/// }
/// # Ok::<(), roctane::Error>(())
/// ```
#[derive(Clone)]
pub struct Rank {
    team: Arc<Team>,
    member: usize,
}

/// A call's memory.
struct Buffers {
    from: Tensor,
    to: Tensor,
    /// The part of them that is the result.
    output: Tensor,
}

impl Buffers {
    fn in_place(tensor: Tensor) -> Self {
        Self { from: tensor.clone(), to: tensor.clone(), output: tensor }
    }
}

impl Rank {
    /// Makes a group of devices of this process, and gives their ranks in order.
    pub fn of_devices(devices: &[Device]) -> Result<Vec<Self>> {
        let first = devices.first().ok_or_else(|| Error::invalid(OP, "it needs at least one device"))?;
        for (at, device) in devices.iter().enumerate() {
            let peer = device.context.gpu.peer();
            if let Some(other) = devices[..at].iter().position(|other| other.context.gpu.peer() == peer) {
                return Err(Error::invalid(OP, format!("{device} is named twice, as ranks {other} and {at}")));
            }
            if !peer.shares_driver_with(&first.context.gpu.peer()) {
                let problem = format!("{first} and {device} are of different drivers; simulated GPUs need `count=N`");
                return Err(Error::invalid(OP, problem));
            }
        }
        let members = devices.iter().map(Self::plain).zip(0..).collect();
        let team = Team::connect(members, devices.len(), &GroupId::new(first)?)?;
        Ok((0..devices.len()).map(|member| Self { team: Arc::clone(&team), member }).collect())
    }

    /// Makes `device` the rank `rank` of a group of `size`, and waits until the others have joined with the same id.
    pub fn join(device: &Device, rank: usize, size: usize, id: &GroupId) -> Result<Self> {
        if rank >= size || size > MOST_RANKS {
            let problem = format!("there is no rank {rank} among {size}; they count from 0, up to {MOST_RANKS}");
            return Err(Error::invalid(OP, problem));
        }
        Ok(Self { team: Team::connect(vec![(Self::plain(device), rank)], size, id)?, member: 0 })
    }

    /// A group outlives any plan or scope of the handle that it was made with.
    fn plain(device: &Device) -> Device {
        Device { context: Arc::clone(&device.context), scope: Default::default() }
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.team.members[self.member].0
    }

    /// Its number, from 0.
    pub fn rank(&self) -> usize {
        self.team.members[self.member].1
    }

    /// How many ranks the group has.
    pub fn size(&self) -> usize {
        self.team.size
    }

    /// The error that ended the group, if one has. Its devices can then make a new one.
    pub fn check(&self) -> Result<()> {
        self.team.check()
    }

    /// Gives every rank the reduction of all their tensors.
    pub fn all_reduce(&self, tensor: &Tensor, reduction: Reduction) -> Result<Pending> {
        self.begin(Verb::AllReduce(reduction), &tensor.shape, tensor.dtype, || {
            Ok(Buffers::in_place(self.copy_of(tensor, summed_as(tensor.dtype))?))
        })
    }

    /// Gives each rank its part of the reduction of all their tensors, cut along the first axis.
    ///
    /// A part has the axis's extent over the group's size, rounded up. So the last ones may be shorter, or empty.
    pub fn reduce_scatter(&self, tensor: &Tensor, reduction: Reduction) -> Result<Pending> {
        self.begin(Verb::ReduceScatter(reduction), &tensor.shape, tensor.dtype, || {
            let (device, (len, inner)) = (self.device(), first_axis("reduce_scatter", tensor)?);
            let (each, dtype) = (len.div_ceil(self.size()), summed_as(tensor.dtype));
            let from = device.zeros(&[&[each * self.size()], inner].concat(), dtype)?;
            device.copy(tensor, &from.narrow(0, 0, len)?)?;
            let to = device.empty(&[&[each], inner].concat(), dtype)?;
            device.inherit(&to, [tensor]);
            let output = to.narrow(0, 0, len.saturating_sub(self.rank() * each).min(each))?;
            Ok(Buffers { from, to, output })
        })
    }

    /// Gives every rank all their tensors, one after another along the first axis.
    pub fn all_gather(&self, tensor: &Tensor) -> Result<Pending> {
        self.begin(Verb::AllGather, &tensor.shape, tensor.dtype, || {
            let (len, inner) = first_axis("all_gather", tensor)?;
            let to = self.device().empty(&[&[len * self.size()], inner].concat(), tensor.dtype)?;
            let from = to.narrow(0, len * self.rank(), len)?;
            self.device().copy(tensor, &from)?;
            Ok(Buffers { from, to: to.clone(), output: to })
        })
    }

    /// Gives every rank the tensor of the rank `root`. Of the others' tensors, only the shape and the type count.
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> Result<Pending> {
        self.begin(Verb::Broadcast(root), &tensor.shape, tensor.dtype, || {
            self.check_rank("broadcast", root)?;
            self.device().check_owns(tensor)?;
            let is_root = root == self.rank();
            let own = if is_root {
                self.copy_of(tensor, tensor.dtype)
            } else {
                self.device().empty(&tensor.shape, tensor.dtype)
            };
            own.map(Buffers::in_place)
        })
    }

    /// Sends a tensor to the rank `to`, which must [`receive`](Self::receive) it. The result is what was sent.
    ///
    /// A rank's calls run in order, and this one waits for the other side. So of two ranks, one must receive first.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<Pending> {
        self.check_peer("send", to)?;
        self.begin(Verb::Send(to), &tensor.shape, tensor.dtype, || {
            self.copy_of(tensor, tensor.dtype).map(Buffers::in_place)
        })
    }

    /// The next tensor that the rank `from` sends to this one, which has this shape and type.
    pub fn receive(&self, shape: &[usize], dtype: DType, from: usize) -> Result<Pending> {
        self.check_peer("receive", from)?;
        self.begin(Verb::Receive(from), shape, dtype, || self.device().empty(shape, dtype).map(Buffers::in_place))
    }

    /// Takes this rank's turn in a call that it has no tensor for, and so fails it for the others too. A transfer is
    /// named by the ranks that it goes from and to.
    #[doc(hidden)]
    pub fn withdraw(&self, transfer: Option<[usize; 2]>, cause: &str) {
        if transfer.is_none_or(|[from, to]| from != to && from.max(to) < self.size()) {
            let error = Error::group(format!("rank {} has no tensor for its call: {cause}", self.rank()));
            let _ = self.team.take_turn(self.member, transfer, String::new(), Err(error));
        }
    }

    fn check_rank(&self, op: &'static str, rank: usize) -> Result<()> {
        let problem = || Error::invalid(op, format!("there is no rank {rank} among {}", self.size()));
        (rank < self.size()).then_some(()).ok_or_else(problem)
    }

    fn check_peer(&self, op: &'static str, rank: usize) -> Result<()> {
        let problem = || Error::invalid(op, format!("rank {rank} cannot be its own peer"));
        self.check_rank(op, rank).and((rank != self.rank()).then_some(()).ok_or_else(problem))
    }

    /// A row-major copy, since the call may be queued later and the caller may write to its tensor meanwhile.
    fn copy_of(&self, tensor: &Tensor, dtype: DType) -> Result<Tensor> {
        let copy = self.device().empty(&tensor.shape, dtype)?;
        self.device().copy(tensor, &copy).map(|()| copy)
    }

    fn begin(
        &self,
        verb: Verb,
        shape: &[usize],
        dtype: DType,
        prepare: impl FnOnce() -> Result<Buffers>,
    ) -> Result<Pending> {
        let (lane, name): (Lane, _) = match verb {
            Verb::Send(to) => (Some([self.rank(), to]), "a transfer".into()),
            Verb::Receive(from) => (Some([from, self.rank()]), "a transfer".into()),
            _ => (None, format!("{verb:?}")),
        };
        let buffers = match verb {
            Verb::AllReduce(Reduction::Mean) | Verb::ReduceScatter(Reduction::Mean) if !dtype.is_float() => {
                Err(Error::invalid(OP, format!("a mean takes floats, not {dtype}; cast first")))
            }
            _ => prepare(),
        };
        let output = buffers.as_ref().ok().map(|buffers| buffers.output.clone());
        let prepared = buffers.map(|Buffers { from, to, .. }| {
            let count = from.len().min(to.len());
            (Call { verb, dtype: to.dtype, count, from: from.address(), to: to.address() }, vec![from, to])
        });
        let part = self.team.take_turn(self.member, lane, format!("{name} of {shape:?} in {dtype}"), prepared)?;
        let output = output.expect("a call with no buffers fails");
        Ok(Pending { part, team: Arc::clone(&self.team), device: self.device().clone(), output, dtype })
    }
}

/// The extent of the first axis, and those of the others.
fn first_axis<'a>(op: &'static str, tensor: &'a Tensor) -> Result<(usize, &'a [usize])> {
    let (&len, inner) = tensor.shape.split_first().ok_or_else(|| Error::invalid(op, "the tensor has no axis"))?;
    Ok((len, inner))
}

impl fmt::Debug for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rank({} of {}, {})", self.rank(), self.size(), self.device())
    }
}
