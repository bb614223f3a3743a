//! Streams and events.

use std::ffi::c_uint;
use std::ptr::without_provenance_mut;
use std::sync::{Arc, OnceLock};

use roctane_hip_sys::*;

use super::{call, put, require_flags, waiting_call};
use crate::state::{Event, Stream, Work, fail, misuse, new_handle};

pub unsafe extern "C" fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint) -> hipError_t {
    call("hipStreamCreateWithFlags", |state| {
        require_flags(flags, hipStreamNonBlocking)?;
        put(stream, || {
            let handle = new_handle();
            state.streams.insert(handle, Stream::new(state.working()?));
            Ok(without_provenance_mut(handle))
        })
    })
}

pub unsafe extern "C" fn hipStreamDestroy(stream: hipStream_t) -> hipError_t {
    waiting_call("hipStreamDestroy", |state| {
        if stream.is_null() {
            return misuse(hipErrorInvalidHandle, "the null stream can't be destroyed");
        }
        let stream = state.stream(stream)?;
        let end = state.end_of(stream);
        let outcome = state.wait(end);
        if state.has_reached(end) {
            state.streams.remove(&stream);
        }
        outcome
    })
}

pub unsafe extern "C" fn hipStreamQuery(stream: hipStream_t) -> hipError_t {
    call("hipStreamQuery", |state| state.poll(state.end_of(state.stream(stream)?)))
}

pub unsafe extern "C" fn hipStreamSynchronize(stream: hipStream_t) -> hipError_t {
    waiting_call("hipStreamSynchronize", |state| state.wait(state.end_of(state.stream(stream)?)))
}

/// It waits for the event's latest record so far, and so for nothing if there is none.
pub unsafe extern "C" fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, flags: c_uint) -> hipError_t {
    call("hipStreamWaitEvent", |state| {
        require_flags(flags, 0)?;
        match state.any_event(event)?.recorded {
            Some((point, _)) => state.submit(stream, Work::Wait(point)).map(drop),
            None => state.stream(stream).and(state.working()).map(drop),
        }
    })
}

pub unsafe extern "C" fn hipEventCreateWithFlags(event: *mut hipEvent_t, flags: c_uint) -> hipError_t {
    call("hipEventCreateWithFlags", |state| {
        require_flags(flags, hipEventBlockingSync | hipEventDisableTiming)?;
        put(event, || {
            let (handle, device) = (new_handle(), state.working()?);
            state.events.insert(handle, Event { device, timed: flags & hipEventDisableTiming == 0, recorded: None });
            Ok(without_provenance_mut(handle))
        })
    })
}

pub unsafe extern "C" fn hipEventDestroy(event: hipEvent_t) -> hipError_t {
    call("hipEventDestroy", |state| {
        state.event(event)?;
        state.events.remove(&event.addr());
        state.working().map(drop)
    })
}

pub unsafe extern "C" fn hipEventRecord(event: hipEvent_t, stream: hipStream_t) -> hipError_t {
    call("hipEventRecord", |state| {
        state.event(event)?;
        let time = Arc::new(OnceLock::new());
        let point = state.submit(stream, Work::Stamp(time.clone()))?;
        state.events.entry(event.addr()).and_modify(|event| event.recorded = Some((point, time)));
        Ok(())
    })
}

pub unsafe extern "C" fn hipEventQuery(event: hipEvent_t) -> hipError_t {
    call("hipEventQuery", |state| match state.event(event)?.recorded {
        Some((point, _)) => state.poll(point),
        None => state.working().map(drop),
    })
}

pub unsafe extern "C" fn hipEventSynchronize(event: hipEvent_t) -> hipError_t {
    waiting_call("hipEventSynchronize", |state| match state.event(event)?.recorded {
        Some((point, _)) => state.wait(point),
        None => state.working().map(drop),
    })
}

pub unsafe extern "C" fn hipEventElapsedTime(
    milliseconds: *mut f32,
    start: hipEvent_t,
    stop: hipEvent_t,
) -> hipError_t {
    call("hipEventElapsedTime", |state| {
        state.working()?;
        let time_of = |event| match state.event(event)? {
            Event { timed: true, recorded: Some((_, time)), .. } => {
                time.get().copied().map_or(fail(hipErrorNotReady), Ok)
            }
            _ => misuse(hipErrorInvalidHandle, "both events must have timing, and must have been recorded"),
        };
        let (start, stop) = (time_of(start)?, time_of(stop)?);
        put(milliseconds, || Ok(((stop - start).as_secs_f32() - (start - stop).as_secs_f32()) * 1e3))
    })
}
