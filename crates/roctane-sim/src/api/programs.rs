//! hiprtc.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;

use roctane_hip_sys::*;

use super::{attempt, lock_as_caller, on_machine, put};
use crate::compiler::{self, Options, Program, Sources};
use crate::state::{Outcome, State, misuse, new_handle};

fn call_on(machine: &Mutex<State>, name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> hiprtcResult {
    attempt(&mut lock_as_caller(machine), name, HIPRTC_ERROR_INTERNAL_ERROR, body)
}

fn call(name: &'static str, body: impl FnOnce(&mut State) -> Outcome) -> hiprtcResult {
    on_machine(|machine| call_on(machine, name, body)).unwrap_or(HIPRTC_ERROR_INTERNAL_ERROR)
}

/// Real hiprtc says 9.0 in every release, so this is no key for a cache. [`crate::compiler_identity`] is.
pub unsafe extern "C" fn hiprtcVersion(major: *mut c_int, minor: *mut c_int) -> hiprtcResult {
    call("hiprtcVersion", |_| put(major, || Ok(9)).and(put(minor, || Ok(0))))
}

pub unsafe extern "C" fn hiprtcGetErrorString(result: hiprtcResult) -> *const c_char {
    on_machine(|_| ());
    let text = match result {
        HIPRTC_SUCCESS => c"HIPRTC_SUCCESS",
        HIPRTC_ERROR_INVALID_INPUT => c"HIPRTC_ERROR_INVALID_INPUT",
        HIPRTC_ERROR_INVALID_PROGRAM => c"HIPRTC_ERROR_INVALID_PROGRAM",
        HIPRTC_ERROR_INVALID_OPTION => c"HIPRTC_ERROR_INVALID_OPTION",
        HIPRTC_ERROR_COMPILATION => c"HIPRTC_ERROR_COMPILATION",
        _ => c"HIPRTC_ERROR_INTERNAL_ERROR",
    };
    text.as_ptr()
}

pub unsafe extern "C" fn hiprtcCreateProgram(
    program: *mut hiprtcProgram,
    source: *const c_char,
    name: *const c_char,
    header_count: c_int,
    headers: *const *const c_char,
    header_names: *const *const c_char,
) -> hiprtcResult {
    call("hiprtcCreateProgram", |state| {
        let sources = Sources {
            name: if name.is_null() { "source".into() } else { string(name)? },
            text: string(source)?,
            headers: strings(header_names, header_count)?.into_iter().zip(strings(headers, header_count)?).collect(),
        };
        put(program, || {
            let handle = new_handle();
            state.programs.insert(handle, Program { sources, log: String::new(), code: None });
            Ok(without_provenance_mut(handle))
        })
    })
}

pub unsafe extern "C" fn hiprtcDestroyProgram(program: *mut hiprtcProgram) -> hiprtcResult {
    call("hiprtcDestroyProgram", |state| {
        let handle = program.as_ref().copied().unwrap_or(null_mut());
        find(state, handle)?;
        state.programs.remove(&handle.addr());
        Ok(())
    })
}

/// The machine is unlocked while the compiler runs, so programs compile in parallel.
pub unsafe extern "C" fn hiprtcCompileProgram(
    program: hiprtcProgram,
    option_count: c_int,
    options: *const *const c_char,
) -> hiprtcResult {
    let run = |machine: &Mutex<State>| {
        let mut request = None;
        let status = call_on(machine, "hiprtcCompileProgram", |state| {
            let current = state.current().ok().map(|device| state.devices[device].spec.arch.clone());
            let options = Options::parse(&strings(options, option_count)?, current);
            request = Some((find(state, program)?.sources.clone(), options));
            Ok(())
        });
        let Some((sources, options)) = request else { return status };
        let result = options
            .map_err(|log| (HIPRTC_ERROR_INVALID_OPTION, log))
            .and_then(|options| compiler::compile(sources, options).map_err(|log| (HIPRTC_ERROR_COMPILATION, log)));
        let mut state = lock_as_caller(machine);
        state.counts.compilations += u64::from(result.is_ok());
        let Ok(program) = find(&mut state, program) else { return HIPRTC_ERROR_INVALID_PROGRAM };
        program.code = result.as_ref().ok().cloned();
        let status;
        (status, program.log) = result.err().unwrap_or_default();
        status
    };
    on_machine(run).unwrap_or(HIPRTC_ERROR_INTERNAL_ERROR)
}

/// As in AMD's hiprtc, and unlike NVRTC, the log has no terminator and its size counts none.
pub unsafe extern "C" fn hiprtcGetProgramLogSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult {
    call("hiprtcGetProgramLogSize", |state| put(bytes, || Ok(find(state, program)?.log.len())))
}

pub unsafe extern "C" fn hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char) -> hiprtcResult {
    call("hiprtcGetProgramLog", |state| copy_out(find(state, program)?.log.as_bytes(), log))
}

pub unsafe extern "C" fn hiprtcGetCodeSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult {
    call("hiprtcGetCodeSize", |state| put(bytes, || Ok(code_of(state, program)?.len())))
}

pub unsafe extern "C" fn hiprtcGetCode(program: hiprtcProgram, code: *mut c_char) -> hiprtcResult {
    call("hiprtcGetCode", |state| copy_out(code_of(state, program)?, code))
}

fn find(state: &mut State, program: hiprtcProgram) -> Outcome<&mut Program> {
    let unknown = || misuse(HIPRTC_ERROR_INVALID_PROGRAM, "the program was destroyed, or never created");
    state.programs.get_mut(&program.addr()).map_or_else(unknown, Ok)
}

fn code_of(state: &mut State, program: hiprtcProgram) -> Outcome<&[u8]> {
    let uncompiled = || misuse(HIPRTC_ERROR_INVALID_PROGRAM, "the program has not been compiled");
    find(state, program)?.code.as_deref().map_or_else(uncompiled, Ok)
}

unsafe fn copy_out(bytes: &[u8], to: *mut c_char) -> Outcome {
    if to.is_null() {
        return misuse(HIPRTC_ERROR_INVALID_INPUT, "the buffer is null");
    }
    to.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
    Ok(())
}

unsafe fn string(text: *const c_char) -> Outcome<String> {
    if text.is_null() {
        return misuse(HIPRTC_ERROR_INVALID_INPUT, "a string is null");
    }
    Ok(CStr::from_ptr(text).to_string_lossy().into_owned())
}

unsafe fn strings(array: *const *const c_char, count: c_int) -> Outcome<Vec<String>> {
    if count < 0 || (count > 0 && array.is_null()) {
        return misuse(HIPRTC_ERROR_INVALID_INPUT, format!("an array of {count} strings is missing"));
    }
    (0..count as usize).map(|index| string(*array.add(index))).collect()
}
