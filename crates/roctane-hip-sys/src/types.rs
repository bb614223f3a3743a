//! HIP's and hiprtc's C types. C enums are integers here, because a newer library may return a value that we lack.

use std::ffi::{c_char, c_int, c_uint};

/// A HIP status code.
pub type hipError_t = c_int;
/// A hiprtc status code.
pub type hiprtcResult = c_int;
/// The direction of a copy.
pub type hipMemcpyKind = c_int;
/// A property that `hipDeviceGetAttribute` reads.
pub type hipDeviceAttribute_t = c_int;
/// A hint about managed memory.
pub type hipMemoryAdvise = c_int;

/// Declares opaque pointers. It is exported for the bindings of other ROCm libraries.
#[doc(hidden)]
#[macro_export]
macro_rules! handles {
    ($($(#[$doc:meta])* $handle:ident => $target:ident;)*) => {$(
        #[doc(hidden)]
        #[repr(C)]
        pub struct $target([u8; 0]);
        $(#[$doc])*
        pub type $handle = *mut $target;
    )*};
}

handles! {
    /// An in-order queue of work. Null is the current device's default stream.
    hipStream_t => ihipStream_t;
    /// A point in a stream.
    hipEvent_t => ihipEvent_t;
    /// A loaded code object.
    hipModule_t => ihipModule_t;
    /// A kernel of a module.
    hipFunction_t => ihipModuleSymbol_t;
    /// A source and the results of compiling it.
    hiprtcProgram => _hiprtcProgram;
}

/// A device's properties, in the layout of HIP 6 and 7. Fields for textures and surfaces are left as padding.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the fields are those of the C struct")]
pub struct hipDeviceProp_tR0600 {
    pub name: [c_char; 256],
    _identifiers: [u8; 32],
    pub totalGlobalMem: usize,
    pub sharedMemPerBlock: usize,
    pub regsPerBlock: c_int,
    pub warpSize: c_int,
    pub memPitch: usize,
    pub maxThreadsPerBlock: c_int,
    pub maxThreadsDim: [c_int; 3],
    pub maxGridSize: [c_int; 3],
    pub clockRate: c_int,
    pub totalConstMem: usize,
    pub major: c_int,
    pub minor: c_int,
    _texture_alignments: [usize; 2],
    pub deviceOverlap: c_int,
    /// On RDNA this counts workgroup processors, which are two compute units each.
    pub multiProcessorCount: c_int,
    pub kernelExecTimeoutEnabled: c_int,
    pub integrated: c_int,
    pub canMapHostMemory: c_int,
    pub computeMode: c_int,
    _texture_limits: [u8; 168],
    pub concurrentKernels: c_int,
    pub ECCEnabled: c_int,
    pub pciBusID: c_int,
    pub pciDeviceID: c_int,
    pub pciDomainID: c_int,
    pub tccDriver: c_int,
    pub asyncEngineCount: c_int,
    pub unifiedAddressing: c_int,
    pub memoryClockRate: c_int,
    pub memoryBusWidth: c_int,
    pub l2CacheSize: c_int,
    pub persistingL2CacheMaxSize: c_int,
    pub maxThreadsPerMultiProcessor: c_int,
    pub streamPrioritiesSupported: c_int,
    pub globalL1CacheSupported: c_int,
    pub localL1CacheSupported: c_int,
    pub sharedMemPerMultiprocessor: usize,
    pub regsPerMultiprocessor: c_int,
    /// Says only that the kernel has HMM, not that pages migrate.
    pub managedMemory: c_int,
    pub isMultiGpuBoard: c_int,
    pub multiGpuBoardGroupID: c_int,
    pub hostNativeAtomicSupported: c_int,
    pub singleToDoublePrecisionPerfRatio: c_int,
    pub pageableMemoryAccess: c_int,
    pub concurrentManagedAccess: c_int,
    _reserved: [u8; 480],
    pub gcnArchName: [c_char; 256],
    pub maxSharedMemoryPerMultiProcessor: usize,
    pub clockInstructionRate: c_int,
    _features: [c_uint; 9],
    pub isLargeBar: c_int,
    pub asicRevision: c_int,
}

const _: () = assert!(size_of::<hipDeviceProp_tR0600>() == 1472 || size_of::<usize>() != 8);

impl Default for hipDeviceProp_tR0600 {
    fn default() -> Self {
        // SAFETY: every field is an integer or an array of them.
        unsafe { std::mem::zeroed() }
    }
}

impl hipDeviceProp_tR0600 {
    /// The marketing name, such as `AMD Radeon RX 7900 XTX`.
    pub fn name(&self) -> String {
        text(&self.name)
    }

    /// The architecture with its features, such as `gfx90a:sramecc+:xnack-`.
    pub fn gcn_arch_name(&self) -> String {
        text(&self.gcnArchName)
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> = field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
