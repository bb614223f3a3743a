//! RCCL's entry points, from its version 2.14 on. NCCL has the same ones.

use std::ffi::{c_char, c_int, c_uint, c_void};

use roctane_hip_sys::{Component, Hip, Library, LoadError, function_table, hipStream_t};

const RCCL: Component = Component::new("RCCL", &["librccl.so.1", "librccl.so"], &["rccl.dll"]);

/// A status.
pub type ncclResult_t = c_int;
/// The type of a buffer's elements.
pub type ncclDataType_t = c_int;
/// A reduction.
pub type ncclRedOp_t = c_int;

/// What a communicator points to.
#[repr(C)]
pub struct ncclComm([u8; 0]);
/// One rank's end of a group.
pub type ncclComm_t = *mut ncclComm;

/// What the ranks of a group find each other by.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ncclUniqueId {
    /// Its bytes.
    pub internal: [c_char; 128],
}

/// The start of a communicator's settings. The library reads only `size` bytes, and of those what `version` had.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct ncclConfig_t {
    /// The bytes of this struct.
    pub size: usize,
    /// What tells the library that the struct was filled in.
    pub magic: c_uint,
    /// The version whose fields it has.
    pub version: c_uint,
    /// Whether calls wait for other ranks, or else return `ncclInProgress`.
    pub blocking: c_int,
    /// A later version's field, which would otherwise be padding.
    pub cgaClusterSize: c_int,
}

impl ncclConfig_t {
    /// A communicator whose calls never wait, and which can so be aborted at any time.
    pub const NONBLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0, cgaClusterSize: c_int::MIN };
}

function_table! {
    /// RCCL's collectives. The methods are the C functions of `rccl.h`.
    pub struct Rccl, signatures in rccl_signatures;

    fn ncclGetVersion(version: *mut c_int) -> ncclResult_t;
    fn ncclGetErrorString(result: ncclResult_t) -> *const c_char;
    fn ncclGetLastError(comm: ncclComm_t) -> *const c_char;
    fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t;
    fn ncclCommInitRankConfig(
        comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t,
    ) -> ncclResult_t;
    fn ncclCommGetAsyncError(comm: ncclComm_t, result: *mut ncclResult_t) -> ncclResult_t;
    fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t;
    fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t;
    fn ncclGroupStart() -> ncclResult_t;
    fn ncclGroupEnd() -> ncclResult_t;
    fn ncclAllReduce(
        from: *const c_void, to: *mut c_void, count: usize, element: ncclDataType_t, reduction: ncclRedOp_t,
        comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
    fn ncclReduceScatter(
        from: *const c_void, to: *mut c_void, count_each: usize, element: ncclDataType_t, reduction: ncclRedOp_t,
        comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
    fn ncclAllGather(
        from: *const c_void, to: *mut c_void, count_each: usize, element: ncclDataType_t,
        comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
    fn ncclBroadcast(
        from: *const c_void, to: *mut c_void, count: usize, element: ncclDataType_t, root: c_int,
        comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
    fn ncclSend(
        from: *const c_void, count: usize, element: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
    fn ncclRecv(
        to: *mut c_void, count: usize, element: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: hipStream_t,
    ) -> ncclResult_t;
}

impl Rccl {
    /// Loads the RCCL of the install that `hip` came from. Another would bring a second HIP into the process.
    pub fn beside(hip: &Hip) -> Result<Self, LoadError> {
        Library::beside(&RCCL, hip, Self::new)
    }

    /// Such as `2.27.7`.
    pub fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: `code` is a valid place for the answer.
        unsafe { self.ncclGetVersion(&mut code) };
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    }
}
