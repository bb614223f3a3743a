//! RCCL, or NCCL, whose functions are the same. Every communicator is nonblocking, so no call waits for another rank:
//! its work is queued only once [`Communicator::is_idle`] says so.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use roctane_miopen_sys::*;

use super::{Event, Gpu, Handle};
use crate::{DType, Error, Result};

/// What the ranks of a group find each other by.
pub(crate) type UniqueId = [u8; size_of::<ncclUniqueId>()];

/// How the ranks' values become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum. Integers wrap.
    Sum,
    /// Their mean, of floats.
    Mean,
}

/// A collective. The numbers are ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verb {
    AllReduce(Reduction),
    ReduceScatter(Reduction),
    AllGather,
    Broadcast(usize),
    Send(usize),
    Receive(usize),
}

/// One rank's part in a collective.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub verb: Verb,
    /// In a reduction, one that [`summed_as`] gives.
    pub dtype: DType,
    /// The elements of the shorter buffer.
    pub count: usize,
    pub from: u64,
    pub to: u64,
}

/// The type in which the library adds elements of `dtype`. Its 8-bit floats differ by chip, and it has no 16-bit integers.
pub(crate) fn summed_as(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 | DType::F64 => dtype,
        _ if dtype.is_float() => DType::F32,
        _ => DType::I64,
    }
}

#[derive(Clone)]
pub(crate) struct Collectives {
    pub name: &'static str,
    pub table: Rccl,
}

impl Collectives {
    /// Whether the call is over, and not still in progress.
    fn check(&self, call: &str, code: ncclResult_t) -> Result<bool> {
        if code == ncclSuccess || code == ncclInProgress {
            return Ok(code == ncclSuccess);
        }
        // SAFETY: both give C strings that are never freed, and the second ignores its argument.
        let [text, detail] = unsafe {
            [self.table.ncclGetErrorString(code), self.table.ncclGetLastError(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        let detail = if detail.is_empty() { String::new() } else { format!(" ({})", detail.trim()) };
        Err(Error::group(format!("{}'s {call} says: {text}{detail}; NCCL_DEBUG=WARN shows more", self.name)))
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: `id` is a valid place for the answer.
        self.check("ncclGetUniqueId", unsafe { self.table.ncclGetUniqueId(&mut id) })?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Makes `calls` one, as a thread that serves several ranks must.
    pub fn grouped(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.check("ncclGroupStart", unsafe { self.table.ncclGroupStart() })?;
        let outcome = calls();
        // SAFETY: the group was started on this thread.
        outcome.and(self.check("ncclGroupEnd", unsafe { self.table.ncclGroupEnd() }).map(drop))
    }
}

impl Gpu {
    pub fn collectives(&self) -> Result<Collectives> {
        self.call(|driver| Ok(driver.collectives()))?.map_err(|why| Error::group(format!("{why}, and groups need it")))
    }
}

/// One rank's end of a group, with a stream of its own. Dropping it aborts what it still has to do.
///
/// Only one thread may use it at a time.
pub(crate) struct Communicator {
    gpu: Arc<Gpu>,
    library: Collectives,
    stream: Handle,
    /// Null until it joins. It never moves, in case the library writes it from a thread of its own.
    comm: Box<AtomicPtr<ncclComm>>,
}

/// Calls the library with the communicator's device current. It must stand in an `unsafe` block.
macro_rules! rccl {
    ($this:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $this.gpu
            .call(|_| Ok($this.library.table.$call($($argument),*)))
            .and_then(|code| $this.library.check(stringify!($call), code))
    };
}

impl Communicator {
    pub fn new(gpu: &Arc<Gpu>, library: &Collectives) -> Result<Self> {
        // SAFETY: `call` binds the device.
        let stream = gpu.call(|driver| unsafe { driver.create_stream() })?;
        Ok(Self { gpu: Arc::clone(gpu), library: library.clone(), stream, comm: Box::default() })
    }

    fn comm(&self) -> ncclComm_t {
        self.comm.load(Ordering::Acquire)
    }

    /// Begins to look for the other ranks.
    pub fn join(&self, id: &UniqueId, rank: usize, size: usize) -> Result<()> {
        let (id, mut config) = (ncclUniqueId { internal: bytemuck::cast(*id) }, ncclConfig_t::NONBLOCKING);
        let (comm, [rank, size]) = (self.comm.as_ptr(), [rank, size].map(|number| number as c_int));
        // SAFETY: `comm` is a valid place for the answer, and the library copies the settings at once.
        unsafe { rccl!(self, ncclCommInitRankConfig(comm, size, id, rank, &mut config)) }.map(drop)
    }

    /// Whether its last call has been carried out or queued. It also reports a failure of what was queued before.
    pub fn is_idle(&self) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the communicator is live, and `state` is a valid place for the answer.
        unsafe { rccl!(self, ncclCommGetAsyncError(self.comm(), &mut state)) }?;
        self.library.check("communicator", state)
    }

    /// Queues a call after `ready`, which is an event of its device.
    ///
    /// # Safety
    /// It is idle. The buffers are of its device and long enough, and nothing else touches them until the call has run.
    pub unsafe fn queue(&self, call: Call, ready: &Event) -> Result<()> {
        let Call { verb, dtype, count, from, to } = call;
        let [from, to]: [*mut c_void; 2] = [from, to].map(|address| with_exposed_provenance_mut(address as usize));
        let (comm, stream, bytes) = (self.comm(), self.stream.get(), count * dtype.size());
        let op = |reduction| if reduction == Reduction::Mean { ncclAvg } else { ncclSum };
        let element = match dtype {
            DType::F16 => ncclFloat16,
            DType::BF16 => ncclBfloat16,
            DType::F32 => ncclFloat32,
            DType::F64 => ncclFloat64,
            _ => ncclInt64,
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.gpu.call(|driver| driver.queue_wait(self.stream, ready.handle))?;
            match verb {
                Verb::AllReduce(how) => rccl!(self, ncclAllReduce(from, to, count, element, op(how), comm, stream)),
                Verb::ReduceScatter(how) => {
                    rccl!(self, ncclReduceScatter(from, to, count, element, op(how), comm, stream))
                }
                Verb::AllGather => rccl!(self, ncclAllGather(from, to, bytes, ncclUint8, comm, stream)),
                Verb::Broadcast(root) => {
                    rccl!(self, ncclBroadcast(from, to, bytes, ncclUint8, root as c_int, comm, stream))
                }
                Verb::Send(peer) => rccl!(self, ncclSend(from, bytes, ncclUint8, peer as c_int, comm, stream)),
                Verb::Receive(peer) => rccl!(self, ncclRecv(to, bytes, ncclUint8, peer as c_int, comm, stream)),
            }
        }
        .map(drop)
    }

    /// The end of what it has queued. It must be idle.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(&self.gpu)?;
        // SAFETY: the event and the stream are this device's.
        self.gpu.call(|driver| unsafe { driver.record_event(event.handle, self.stream) }).map(|()| event)
    }

    /// Begins to let the other ranks have all that it owes them. It must be idle.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: the communicator is live.
        unsafe { rccl!(self, ncclCommFinalize(self.comm())) }.map(drop)
    }

    /// It has been finalized, and is idle again.
    pub fn destroy(self) {
        self.release(Rccl::ncclCommDestroy);
    }

    fn release(&self, end: unsafe fn(&Rccl, ncclComm_t) -> ncclResult_t) {
        let Some(comm) = NonNull::new(self.comm.swap(null_mut(), Ordering::AcqRel)) else { return };
        self.gpu.dispose(|_| {
            // SAFETY: the communicator is live, and is not used again.
            if let Err(error) = self.library.check("release", unsafe { end(&self.library.table, comm.as_ptr()) }) {
                tracing::warn!(%error, "a communicator could not be given back");
            }
            Ok(())
        });
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.release(Rccl::ncclCommAbort);
        // SAFETY: the stream is ours, and is not used again.
        self.gpu
            .dispose(|driver| unsafe { driver.wait_for_stream(self.stream).and(driver.destroy_stream(self.stream)) });
    }
}
