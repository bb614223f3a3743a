//! RCCL's communicators and collectives.

use std::ffi::{c_char, c_int, c_void};

use roctane_hip_sys::hipStream_t;
use roctane_miopen_sys::*;

use super::{library_call, on_machine, put};
use crate::state::{Call, Handle, Outcome, State, Verb, misuse};

fn call(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> ncclResult_t {
    library_call(name, ncclSystemError, body)
}

/// A call that has more to do. Inside a group, it is `ncclGroupEnd` that says so.
fn begin(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> ncclResult_t {
    let mut is_grouped = false;
    let code = call(name, |state| body(state).map(|()| is_grouped = state.thread().group_depth > 0));
    if code == ncclSuccess && !is_grouped { ncclInProgress } else { code }
}

pub unsafe extern "C" fn ncclGetVersion(version: *mut c_int) -> ncclResult_t {
    call("ncclGetVersion", |_| put(version, || Ok(22707)))
}

pub unsafe extern "C" fn ncclGetErrorString(result: ncclResult_t) -> *const c_char {
    on_machine(|_| ());
    match result {
        ncclSystemError => c"unhandled system error",
        ncclInvalidUsage => c"invalid usage",
        ncclRemoteError => c"remote process exited or there was a network error",
        _ => c"invalid argument",
    }
    .as_ptr()
}

pub unsafe extern "C" fn ncclGetLastError(_: ncclComm_t) -> *const c_char {
    on_machine(|_| ());
    c"".as_ptr()
}

pub unsafe extern "C" fn ncclGetUniqueId(id: *mut ncclUniqueId) -> ncclResult_t {
    call("ncclGetUniqueId", |state| {
        put(id, || {
            let mut id = ncclUniqueId { internal: [-1i8 as c_char; 128] };
            id.internal.as_mut_ptr().cast::<Handle>().write_unaligned(state.groups.new_id());
            Ok(id)
        })
    })
}

pub unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut ncclComm_t,
    ranks: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *mut ncclConfig_t,
) -> ncclResult_t {
    begin("ncclCommInitRankConfig", |state| {
        let is_filled = |config: &ncclConfig_t| config.magic == 0xcafe_beef && config.version >= 21400;
        if !config.as_ref().is_some_and(|config| is_filled(config) && config.blocking == 0) {
            return misuse(ncclInvalidArgument, "a blocking communicator could not be aborted, and is not simulated");
        }
        let id = id.internal.as_ptr().cast::<Handle>().read_unaligned();
        put(comm, || state.join_group(id, rank, ranks).map(std::ptr::without_provenance_mut))
    })
}

pub unsafe extern "C" fn ncclCommGetAsyncError(comm: ncclComm_t, result: *mut ncclResult_t) -> ncclResult_t {
    call("ncclCommGetAsyncError", |state| match state.thread().group_depth {
        0 => put(result, || state.poll_communicator(comm.addr())),
        _ => misuse(ncclInvalidUsage, "nothing starts before ncclGroupEnd"),
    })
}

pub unsafe extern "C" fn ncclCommFinalize(comm: ncclComm_t) -> ncclResult_t {
    begin("ncclCommFinalize", |state| state.finalize_communicator(comm.addr()))
}

pub unsafe extern "C" fn ncclCommDestroy(comm: ncclComm_t) -> ncclResult_t {
    call("ncclCommDestroy", |state| state.end_communicator(comm.addr(), false))
}

pub unsafe extern "C" fn ncclCommAbort(comm: ncclComm_t) -> ncclResult_t {
    call("ncclCommAbort", |state| state.end_communicator(comm.addr(), true))
}

pub unsafe extern "C" fn ncclGroupStart() -> ncclResult_t {
    call("ncclGroupStart", |state| {
        state.thread().group_depth += 1;
        Ok(())
    })
}

pub unsafe extern "C" fn ncclGroupEnd() -> ncclResult_t {
    begin("ncclGroupEnd", |state| match state.thread().group_depth.checked_sub(1) {
        Some(depth) => {
            state.thread().group_depth = depth;
            Ok(())
        }
        None => misuse(ncclInvalidUsage, "no group was started"),
    })
}

/// Defines a collective from its parameters before the communicator, and what they mean.
macro_rules! collectives {
    ($($name:ident($($parameter:ident: $type:ty),*) => $verb:expr, $count:ident $element:ident, $buffers:expr;)*) => {$(
        pub unsafe extern "C" fn $name($($parameter: $type,)* comm: ncclComm_t, stream: hipStream_t) -> ncclResult_t {
            let call = Call { verb: $verb, element: $element, count: $count };
            begin(stringify!($name), |state| state.hold_call(comm.addr(), stream.addr(), call, $buffers))
        }
    )*};
}

collectives! {
    ncclAllReduce(from: *const c_void, to: *mut c_void, count: usize, element: c_int, op: c_int)
        => Verb::AllReduce(op), count element, [from.addr(), to.addr()];
    ncclReduceScatter(from: *const c_void, to: *mut c_void, count: usize, element: c_int, op: c_int)
        => Verb::ReduceScatter(op), count element, [from.addr(), to.addr()];
    ncclAllGather(from: *const c_void, to: *mut c_void, count: usize, element: c_int)
        => Verb::AllGather, count element, [from.addr(), to.addr()];
    ncclBroadcast(from: *const c_void, to: *mut c_void, count: usize, element: c_int, root: c_int)
        => Verb::Broadcast(root), count element, [from.addr(), to.addr()];
    ncclSend(from: *const c_void, count: usize, element: c_int, peer: c_int)
        => Verb::Send(peer), count element, [from.addr(), 0];
    ncclRecv(to: *mut c_void, count: usize, element: c_int, peer: c_int)
        => Verb::Receive(peer), count element, [0, to.addr()];
}
