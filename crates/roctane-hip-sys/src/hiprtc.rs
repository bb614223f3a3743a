//! hiprtc's entry points.

use std::ffi::{c_char, c_int};
use std::path::Path;

use crate::hip::owned;
use crate::types::*;
use crate::{Component, Hip, Library, LoadError, function_table};

function_table! {
    /// HIP's run-time compiler, which needs neither HIP nor a GPU. The methods are the C functions of `hiprtc.h`.
    pub struct Hiprtc, signatures in hiprtc_signatures;

    fn hiprtcVersion(major: *mut c_int, minor: *mut c_int) -> hiprtcResult;
    fn hiprtcGetErrorString(result: hiprtcResult) -> *const c_char;
    fn hiprtcCreateProgram(
        program: *mut hiprtcProgram, source: *const c_char, name: *const c_char,
        header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
    ) -> hiprtcResult;
    fn hiprtcDestroyProgram(program: *mut hiprtcProgram) -> hiprtcResult;
    fn hiprtcCompileProgram(program: hiprtcProgram, option_count: c_int, options: *const *const c_char) -> hiprtcResult;
    fn hiprtcGetProgramLogSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult;
    fn hiprtcGetProgramLog(program: hiprtcProgram, log: *mut c_char) -> hiprtcResult;
    fn hiprtcGetCodeSize(program: hiprtcProgram, bytes: *mut usize) -> hiprtcResult;
    fn hiprtcGetCode(program: hiprtcProgram, code: *mut c_char) -> hiprtcResult;
}

impl Hiprtc {
    /// Finds and loads hiprtc: under `prefix` alone if one is given, else in the places that [`Library::find`] lists.
    pub fn load(prefix: Option<&Path>) -> Result<Self, LoadError> {
        Library::find(&Component::HIPRTC, prefix, Self::new)
    }

    /// Loads the hiprtc of the install that `hip` came from, whose code objects that HIP is sure to accept.
    pub fn beside(hip: &Hip) -> Result<Self, LoadError> {
        Library::beside(&Component::HIPRTC, hip, Self::new)
    }

    /// hiprtc's description of a result code.
    pub fn error_string(&self, result: hiprtcResult) -> String {
        // SAFETY: any code is accepted, and the result is a static string.
        unsafe { owned(self.hiprtcGetErrorString(result)) }
    }
}
