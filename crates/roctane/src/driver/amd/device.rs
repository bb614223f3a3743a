//! [`Driver`] over HIP.
//!
//! `hipMallocAsync` and the virtual memory calls are left alone: both have open reports of zeroed data and false
//! out-of-memory errors.

use std::ffi::{CStr, c_void};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use roctane_hip_sys::*;

use super::free_memory::FreeMemory;
use super::{Instance, hip};
use crate::driver::{
    Blas, Collectives, Compiler, ConvLibrary, Driver, Failure, Found, GemmLibrary, Handle, Launch, Peer, Status,
};
use crate::{MemoryKind, Result};

pub(super) struct AmdDevice {
    pub instance: Instance,
    pub index: i32,
    pub free_memory: FreeMemory,
}

fn pointer(address: u64) -> *mut c_void {
    with_exposed_provenance_mut(address as usize)
}

impl AmdDevice {
    fn hip(&self) -> &Hip {
        &self.instance.hip
    }
}

impl Driver for AmdDevice {
    fn bind(&self) -> Status<Option<Handle>> {
        let mut current = 0;
        // SAFETY: `current` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipGetDevice(&mut current)) }?;
        if current == self.index {
            return Ok(None);
        }
        // SAFETY: HIP checks the index.
        unsafe { hip!(self.hip(), hipSetDevice(self.index)) }?;
        Ok(Some(Handle(current as usize)))
    }

    unsafe fn restore(&self, previous: Handle) -> Status {
        // SAFETY: HIP checks the index.
        unsafe { hip!(self.hip(), hipSetDevice(previous.0 as i32)) }
    }

    fn peer(&self) -> Peer {
        Peer { system: self.instance.system(), index: self.index }
    }

    fn compiler(&self) -> Result<Box<dyn Compiler>> {
        self.instance.compiler()
    }

    unsafe fn free_memory(&self) -> Status<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both are valid places for the answers.
        unsafe { hip!(self.hip(), hipMemGetInfo(&mut free, &mut total)) }.map(|()| self.free_memory.given(free))
    }

    unsafe fn allocate(&self, kind: MemoryKind, bytes: usize) -> Status<u64> {
        let mut start = null_mut();
        // SAFETY: `start` is a valid place for the answer.
        unsafe {
            match kind {
                MemoryKind::Device => hip!(self.hip(), hipMalloc(&mut start, bytes)),
                MemoryKind::Managed => hip!(self.hip(), hipMallocManaged(&mut start, bytes, hipMemAttachGlobal)),
                // Addressing is unified, so the host's pointer is the device's too. The host never touches this
                // memory, so it need not be coherent, and the GPU may cache it.
                MemoryKind::Host => {
                    hip!(self.hip(), hipHostMalloc(&mut start, bytes, hipHostMallocMapped | hipHostMallocNonCoherent))
                }
            }
        }?;
        if start.is_null() {
            return Err(Failure::null("an allocation"));
        }
        if kind == MemoryKind::Managed {
            // Managed memory starts out coherent with the host, which many chips achieve by not caching it. It works
            // either way, and a system with no HMM takes no advice.
            // SAFETY: the range was allocated above.
            let advice =
                unsafe { hip!(self.hip(), hipMemAdvise(start, bytes, hipMemAdviseSetCoarseGrain, self.index)) };
            advice.unwrap_or_else(|failure| tracing::debug!(%failure, "managed memory stays fine-grained"));
        }
        Ok(start.expose_provenance() as u64)
    }

    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Status {
        // SAFETY: the trait's contract.
        unsafe {
            match kind {
                MemoryKind::Device | MemoryKind::Managed => hip!(self.hip(), hipFree(pointer(address))),
                MemoryKind::Host => hip!(self.hip(), hipHostFree(pointer(address))),
            }
        }
    }

    unsafe fn allocate_pinned(&self, bytes: usize) -> Status<NonNull<u8>> {
        let mut start = null_mut();
        // SAFETY: `start` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipHostMalloc(&mut start, bytes, hipHostMallocDefault)) }?;
        NonNull::new(start.cast()).ok_or_else(|| Failure::null("hipHostMalloc"))
    }

    unsafe fn free_pinned(&self, pinned: NonNull<u8>) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipHostFree(pinned.as_ptr().cast())) }
    }

    // The direction is left to HIP in both copies, because the device's side may be spilled to the host.
    unsafe fn copy_to_device(&self, to: u64, pinned: *const u8, bytes: usize, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipMemcpyAsync(pointer(to), pinned.cast(), bytes, hipMemcpyDefault, stream.get())) }
    }

    unsafe fn copy_to_host(&self, pinned: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipMemcpyAsync(pinned.cast(), pointer(from), bytes, hipMemcpyDefault, stream.get())) }
    }

    unsafe fn copy_from_peer(&self, to: u64, peer: &Peer, from: u64, bytes: usize, stream: Handle) -> Status<bool> {
        if peer.system != self.instance.system() || peer.index == self.index {
            return Ok(false);
        }
        let mut reachable = 0;
        // SAFETY: `reachable` is a valid place for the answer, and HIP checks the indices.
        unsafe { hip!(self.hip(), hipDeviceCanAccessPeer(&mut reachable, self.index, peer.index)) }?;
        if reachable == 0 {
            return Ok(false);
        }
        // SAFETY: the flags must be 0.
        match unsafe { hip!(self.hip(), hipDeviceEnablePeerAccess(peer.index, 0)) } {
            Err(failure) if failure.code != hipErrorPeerAccessAlreadyEnabled => return Err(failure),
            _ => {}
        }
        let (to, from) = (pointer(to), pointer(from));
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipMemcpyPeerAsync(to, self.index, from, peer.index, bytes, stream.get())) }?;
        Ok(true)
    }

    unsafe fn create_stream(&self) -> Status<Handle> {
        let mut stream = null_mut();
        // SAFETY: `stream` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipStreamCreateWithFlags(&mut stream, hipStreamNonBlocking)) }?;
        Ok(Handle::new(stream))
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipStreamDestroy(stream.get())) }
    }

    unsafe fn wait_for_stream(&self, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipStreamSynchronize(stream.get())) }
    }

    unsafe fn create_event(&self) -> Status<Handle> {
        let mut event = null_mut();
        // SAFETY: `event` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipEventCreateWithFlags(&mut event, hipEventDisableTiming)) }?;
        Ok(Handle::new(event))
    }

    unsafe fn create_timing_event(&self) -> Status<Handle> {
        let mut event = null_mut();
        // SAFETY: `event` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipEventCreateWithFlags(&mut event, hipEventDefault)) }?;
        Ok(Handle::new(event))
    }

    unsafe fn milliseconds_between(&self, start: Handle, stop: Handle) -> Status<f32> {
        let mut time = 0.0;
        // SAFETY: the trait's contract, and `time` is a valid place for the answer.
        unsafe { hip!(self.hip(), hipEventElapsedTime(&mut time, start.get(), stop.get())) }.map(|()| time)
    }

    unsafe fn destroy_event(&self, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipEventDestroy(event.get())) }
    }

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipEventRecord(event.get(), stream.get())) }
    }

    unsafe fn wait_for_event(&self, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipEventSynchronize(event.get())) }
    }

    unsafe fn has_passed(&self, event: Handle) -> Status<bool> {
        // SAFETY: the trait's contract.
        match unsafe { hip!(self.hip(), hipEventQuery(event.get())) } {
            Err(failure) if failure.code == hipErrorNotReady => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    unsafe fn queue_wait(&self, stream: Handle, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipStreamWaitEvent(stream.get(), event.get(), 0)) }
    }

    unsafe fn load_module(&self, code: &[u8]) -> Status<Handle> {
        let mut module = null_mut();
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipModuleLoadData(&mut module, code.as_ptr().cast())) }?;
        Ok(Handle::new(module))
    }

    unsafe fn unload_module(&self, module: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipModuleUnload(module.get())) }
    }

    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Status<Handle> {
        let mut kernel = null_mut();
        // SAFETY: the trait's contract.
        unsafe { hip!(self.hip(), hipModuleGetFunction(&mut kernel, module.get(), name.as_ptr())) }?;
        Ok(Handle::new(kernel))
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: Handle) -> Status {
        let Launch { kernel, grid: [x, y, z], threads, args } = *launch;
        let mut size = args.len();
        let mut extra = [
            HIP_LAUNCH_PARAM_BUFFER_POINTER,
            args.as_ptr().cast_mut().cast(),
            HIP_LAUNCH_PARAM_BUFFER_SIZE,
            (&raw mut size).cast(),
            HIP_LAUNCH_PARAM_END,
        ];
        let (kernel, stream, extra) = (kernel.get(), stream.get(), extra.as_mut_ptr());
        // SAFETY: the trait's contract. HIP copies the arguments before it returns, and writes to none of them.
        unsafe { hip!(self.hip(), hipModuleLaunchKernel(kernel, x, y, z, threads, 1, 1, 0, stream, null_mut(), extra)) }
    }

    fn collectives(&self) -> Result<Collectives, String> {
        self.instance.rccl().map(|table| Collectives { name: "RCCL", table })
    }

    unsafe fn conv_library(&self, arch: &str, stream: Handle) -> Status<Found<dyn ConvLibrary>> {
        // SAFETY: the trait's contract.
        unsafe { super::conv::open(&self.instance, arch, stream) }
    }

    unsafe fn gemm_library(&self, library: Blas, arch: &str, stream: Handle) -> Status<Found<dyn GemmLibrary>> {
        // SAFETY: the trait's contract.
        unsafe {
            match library {
                Blas::Lt => super::lt::open(&self.instance, arch, stream),
                Blas::Classic => super::gemm::open(&self.instance, arch, stream),
            }
        }
    }
}
