//! [`Driver`] over the CUDA driver. It has no managed memory and no peer copies, which prove nothing about a kernel.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut, without_provenance_mut};
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice, CUevent_flags, CUfunction_attribute, CUresult, CUstream_flags};
use roctane_hip_sys::{Component, Library};
use roctane_miopen_sys::Rccl;
use rustc_hash::FxHashMap;

use super::{NvidiaCompiler, cuda};
use crate::driver::libraries::absence;
use crate::driver::{
    Blas, Collectives, Compiler, ConvLibrary, Driver, Failure, Found, GemmLibrary, Handle, Launch, Peer, Status,
};
use crate::sync::lock;
use crate::{MemoryKind, Result};

const NCCL: Component = Component::new("NCCL", &["libnccl.so.2"], &["nccl.dll"]);

const LAUNCH_PARAM_END: *mut c_void = null_mut();
const LAUNCH_PARAM_BUFFER_POINTER: *mut c_void = without_provenance_mut(1);
const LAUNCH_PARAM_BUFFER_SIZE: *mut c_void = without_provenance_mut(2);

pub(super) struct NvidiaDevice {
    device: CUdevice,
    /// The primary context, which the process's other CUDA libraries share.
    context: Handle,
    /// The LDS that each kernel is given at launch, by its address. See `LDS_SIZE` in `panel.h`.
    lds_bytes: Mutex<FxHashMap<usize, u32>>,
}

impl NvidiaDevice {
    pub fn open(device: CUdevice) -> Status<Self> {
        let mut context = null_mut();
        // SAFETY: `context` is a valid place for the answer.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context, device)) }?;
        Ok(Self { device, context: Handle::new(context), lds_bytes: Mutex::default() })
    }
}

impl Drop for NvidiaDevice {
    fn drop(&mut self) {
        // SAFETY: it balances the retain in `open`, and all that was made in the context has gone.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Driver for NvidiaDevice {
    fn bind(&self) -> Status<Option<Handle>> {
        let mut current = null_mut();
        // SAFETY: `current` is a valid place for the answer.
        unsafe { cuda!(cuCtxGetCurrent(&mut current)) }?;
        if Handle::new(current) == self.context {
            return Ok(None);
        }
        // SAFETY: the context is retained.
        unsafe { cuda!(cuCtxSetCurrent(self.context.get())) }?;
        Ok(Some(Handle::new(current)))
    }

    unsafe fn restore(&self, previous: Handle) -> Status {
        // SAFETY: it is the caller's own context, or null, which unbinds ours.
        unsafe { cuda!(cuCtxSetCurrent(previous.get())) }
    }

    fn peer(&self) -> Peer {
        Peer { system: "cuda".into(), index: self.device }
    }

    fn compiler(&self) -> Result<Box<dyn Compiler>> {
        Ok(Box::new(NvidiaCompiler::load()?))
    }

    unsafe fn free_memory(&self) -> Status<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both are valid places for the answers.
        unsafe { cuda!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    unsafe fn allocate(&self, kind: MemoryKind, bytes: usize) -> Status<u64> {
        let (mut address, mut host) = (0, null_mut());
        match kind {
            // SAFETY: `address` is a valid place for the answer.
            MemoryKind::Device => unsafe { cuda!(cuMemAlloc_v2(&mut address, bytes)) }.map(|()| address),
            // Addressing is unified, so the host's pointer is the device's too.
            // SAFETY: `host` is a valid place for the answer.
            MemoryKind::Host => unsafe { cuda!(cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }
                .map(|()| host.expose_provenance() as u64),
            MemoryKind::Managed => Err(Failure {
                call: "a managed allocation",
                code: CUresult::CUDA_ERROR_NOT_SUPPORTED as i32,
                message: "managed memory is offered on AMD GPUs only".into(),
            }),
        }
    }

    unsafe fn free(&self, kind: MemoryKind, address: u64) -> Status {
        // SAFETY: the trait's contract.
        unsafe {
            match kind {
                MemoryKind::Device | MemoryKind::Managed => cuda!(cuMemFree_v2(address)),
                MemoryKind::Host => cuda!(cuMemFreeHost(with_exposed_provenance_mut(address as usize))),
            }
        }
    }

    unsafe fn allocate_pinned(&self, bytes: usize) -> Status<NonNull<u8>> {
        let mut start = null_mut();
        // SAFETY: `start` is a valid place for the answer.
        unsafe { cuda!(cuMemHostAlloc(&mut start, bytes, 0)) }?;
        NonNull::new(start.cast()).ok_or_else(|| Failure::null("cuMemHostAlloc"))
    }

    unsafe fn free_pinned(&self, pinned: NonNull<u8>) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuMemFreeHost(pinned.as_ptr().cast())) }
    }

    // The direction is left to CUDA in both copies, because the device's side may be spilled to the host.
    unsafe fn copy_to_device(&self, to: u64, pinned: *const u8, bytes: usize, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuMemcpyAsync(to, pinned.expose_provenance() as u64, bytes, stream.get())) }
    }

    unsafe fn copy_to_host(&self, pinned: *mut u8, from: u64, bytes: usize, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuMemcpyAsync(pinned.expose_provenance() as u64, from, bytes, stream.get())) }
    }

    unsafe fn copy_from_peer(&self, _: u64, _: &Peer, _: u64, _: usize, _: Handle) -> Status<bool> {
        Ok(false)
    }

    unsafe fn create_stream(&self) -> Status<Handle> {
        let mut stream = null_mut();
        // SAFETY: `stream` is a valid place for the answer.
        unsafe { cuda!(cuStreamCreate(&mut stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        Ok(Handle::new(stream))
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuStreamDestroy_v2(stream.get())) }
    }

    unsafe fn wait_for_stream(&self, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuStreamSynchronize(stream.get())) }
    }

    unsafe fn create_event(&self) -> Status<Handle> {
        let mut event = null_mut();
        // SAFETY: `event` is a valid place for the answer.
        unsafe { cuda!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Handle::new(event))
    }

    unsafe fn create_timing_event(&self) -> Status<Handle> {
        let mut event = null_mut();
        // SAFETY: `event` is a valid place for the answer.
        unsafe { cuda!(cuEventCreate(&mut event, CUevent_flags::CU_EVENT_DEFAULT as u32)) }?;
        Ok(Handle::new(event))
    }

    unsafe fn milliseconds_between(&self, start: Handle, stop: Handle) -> Status<f32> {
        let mut time = 0.0;
        // SAFETY: the trait's contract, and `time` is a valid place for the answer.
        unsafe { cuda!(cuEventElapsedTime_v2(&mut time, start.get(), stop.get())) }.map(|()| time)
    }

    unsafe fn destroy_event(&self, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuEventDestroy_v2(event.get())) }
    }

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuEventRecord(event.get(), stream.get())) }
    }

    unsafe fn wait_for_event(&self, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuEventSynchronize(event.get())) }
    }

    unsafe fn has_passed(&self, event: Handle) -> Status<bool> {
        // SAFETY: the trait's contract.
        match unsafe { cuda!(cuEventQuery(event.get())) } {
            Err(failure) if failure.code == CUresult::CUDA_ERROR_NOT_READY as i32 => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    unsafe fn queue_wait(&self, stream: Handle, event: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuStreamWaitEvent(stream.get(), event.get(), 0)) }
    }

    unsafe fn load_module(&self, code: &[u8]) -> Status<Handle> {
        let mut module = null_mut();
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuModuleLoadData(&mut module, code.as_ptr().cast())) }?;
        Ok(Handle::new(module))
    }

    unsafe fn unload_module(&self, module: Handle) -> Status {
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuModuleUnload(module.get())) }
    }

    unsafe fn kernel(&self, module: Handle, name: &CStr) -> Status<Handle> {
        let mut kernel = null_mut();
        // SAFETY: the trait's contract.
        unsafe { cuda!(cuModuleGetFunction(&mut kernel, module.get(), name.as_ptr())) }?;
        let symbol = CString::new([name.to_bytes(), b"_lds_bytes"].concat()).expect("neither part has a NUL");
        let (mut address, mut size, mut bytes) = (0, 0, 0u32);
        // SAFETY: the module is live, and the copy is of a variable that it has, into one of the same size.
        unsafe {
            let found = sys::cuModuleGetGlobal_v2(&mut address, &mut size, module.get(), symbol.as_ptr());
            if found == CUresult::CUDA_SUCCESS && size == size_of_val(&bytes) {
                cuda!(cuMemcpyDtoH_v2((&raw mut bytes).cast(), address, size))?;
                let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                cuda!(cuFuncSetAttribute(kernel, limit, bytes as i32))?;
            }
        }
        lock(&self.lds_bytes).insert(kernel.addr(), bytes);
        Ok(Handle::new(kernel))
    }

    unsafe fn launch(&self, launch: &Launch<'_>, stream: Handle) -> Status {
        let Launch { kernel, grid: [x, y, z], threads, args } = *launch;
        let mut size = args.len();
        let mut extra = [
            LAUNCH_PARAM_BUFFER_POINTER,
            args.as_ptr().cast_mut().cast(),
            LAUNCH_PARAM_BUFFER_SIZE,
            (&raw mut size).cast(),
            LAUNCH_PARAM_END,
        ];
        let (kernel, stream, extra) = (kernel.get(), stream.get(), extra.as_mut_ptr());
        let lds = lock(&self.lds_bytes).get(&sys::CUfunction::addr(kernel)).copied().unwrap_or(0);
        // SAFETY: the trait's contract. CUDA copies the arguments before it returns, and writes to none of them.
        unsafe { cuda!(cuLaunchKernel(kernel, x, y, z, threads, 1, 1, lds, stream, null_mut(), extra)) }
    }

    fn collectives(&self) -> Result<Collectives, String> {
        let table = Library::find(&NCCL, None, Rccl::new).map_err(|error| absence("NCCL", &error))?;
        Ok(Collectives { name: "NCCL", table })
    }

    unsafe fn conv_library(&self, _: &str, stream: Handle) -> Status<Found<dyn ConvLibrary>> {
        // SAFETY: the trait's contract.
        unsafe { super::conv::open(stream) }
    }

    unsafe fn gemm_library(&self, library: Blas, _: &str, stream: Handle) -> Status<Found<dyn GemmLibrary>> {
        // SAFETY: the trait's contract.
        unsafe {
            match library {
                Blas::Lt => super::lt::open(stream),
                Blas::Classic => super::gemm::open(stream),
            }
        }
    }
}
