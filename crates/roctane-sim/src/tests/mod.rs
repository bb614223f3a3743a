//! The simulator, tested through its C interface.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each is a C call, and many break its contract on purpose")]

mod compiling;
mod devices;
mod kernels;
mod libraries;
mod matrix;
mod memory;
mod ordering;

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};

use bytemuck::Pod;
use roctane_hip_sys::*;

use crate::{DeviceSpec, Machine};

type Pointer = *mut c_void;

const EMPTY: &str = r#"extern "C" __global__ void empty(void*) {}"#;

/// Calls HIP and returns its status.
macro_rules! status {
    ($rig:ident.$name:ident($($argument:expr),*)) => { unsafe { $rig.hip.$name($($argument),*) } };
}

/// Calls HIP, which must succeed.
macro_rules! ok {
    ($rig:ident.$name:ident($($argument:expr),*)) => {
        assert_eq!(status!($rig.$name($($argument),*)), hipSuccess, "{:?}", $rig.machine.counts().misuses)
    };
}

/// Calls HIP, which must succeed, and returns what it stored through its first argument.
macro_rules! get {
    ($rig:ident.$name:ident($($argument:expr),*)) => {{
        let mut out = Default::default();
        ok!($rig.$name(&mut out $(, $argument)*));
        out
    }};
}

use {get, ok, status};

struct Rig {
    machine: Machine,
    hip: Hip,
}

fn spec(text: &str) -> DeviceSpec {
    text.parse().unwrap()
}

impl Rig {
    fn new(device: &str) -> Self {
        Self::on(Machine::new([spec(device)]))
    }

    fn on(machine: Machine) -> Self {
        Self { hip: machine.hip(), machine }
    }

    /// Asserts that a call failed, and that the latest misuse says `words`.
    #[track_caller]
    fn assert_caught(&self, status: hipError_t, words: &str) {
        let misuses = self.machine.counts().misuses;
        assert_ne!(status, hipSuccess, "expected: {words}");
        assert!(misuses.last().is_some_and(|last| last.contains(words)), "expected `{words}` in {misuses:?}");
    }

    /// Pinned memory, which kernels can use too, holding `values`.
    fn pinned<T: Pod>(&self, values: &[T]) -> Pointer {
        let pointer: Pointer = get!(self.hipHostMalloc(size_of_val(values), 0));
        write(pointer, values);
        pointer
    }

    fn compile(&self, source: &str, options: &[&str]) -> Result<Vec<u8>, String> {
        let (rtc, source) = (self.machine.hiprtc(), CString::new(source).unwrap());
        let options: Vec<_> = options.iter().map(|option| CString::new(*option).unwrap()).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (header, name) = (c"#pragma once\nconstexpr int SEVEN = 7;".as_ptr(), c"lib/seven.h".as_ptr());
        let (mut program, mut size) = (null_mut(), 0);
        unsafe {
            assert_eq!(
                rtc.hiprtcCreateProgram(&mut program, source.as_ptr(), c"test.hip".as_ptr(), 1, &header, &name),
                0
            );
            let compiled = rtc.hiprtcCompileProgram(program, options.len() as i32, options.as_ptr()) == HIPRTC_SUCCESS;
            let measure = if compiled { Hiprtc::hiprtcGetCodeSize } else { Hiprtc::hiprtcGetProgramLogSize };
            let fetch = if compiled { Hiprtc::hiprtcGetCode } else { Hiprtc::hiprtcGetProgramLog };
            assert_eq!(measure(&rtc, program, &mut size), 0);
            let mut bytes = vec![0u8; size];
            assert_eq!(fetch(&rtc, program, bytes.as_mut_ptr().cast()), 0);
            assert_eq!(rtc.hiprtcDestroyProgram(&mut program), 0);
            if compiled { Ok(bytes) } else { Err(String::from_utf8(bytes).unwrap()) }
        }
    }

    fn module(&self, source: &str) -> hipModule_t {
        let code = self.compile(source, &[]).unwrap_or_else(|log| panic!("{log}"));
        get!(self.hipModuleLoadData(code.as_ptr().cast()))
    }

    fn kernel(&self, source: &str, name: &str) -> hipFunction_t {
        let name = CString::new(name).unwrap();
        get!(self.hipModuleGetFunction(self.module(source), name.as_ptr()))
    }

    /// Queues a launch on the null stream, with its arguments as one buffer.
    fn launch<A>(&self, kernel: hipFunction_t, [x, y, z]: [u32; 3], threads: u32, arguments: A) -> hipError_t {
        let mut size = size_of::<A>();
        let mut extra = [
            HIP_LAUNCH_PARAM_BUFFER_POINTER,
            (&raw const arguments).cast_mut().cast(),
            HIP_LAUNCH_PARAM_BUFFER_SIZE,
            (&raw mut size).cast(),
            HIP_LAUNCH_PARAM_END,
        ];
        status!(self.hipModuleLaunchKernel(
            kernel,
            x,
            y,
            z,
            threads,
            1,
            1,
            0,
            null_mut(),
            null_mut(),
            extra.as_mut_ptr()
        ))
    }

    /// Launches and waits.
    fn run<A>(&self, kernel: hipFunction_t, blocks: u32, threads: u32, arguments: A) -> hipError_t {
        assert_eq!(self.launch(kernel, [blocks, 1, 1], threads, arguments), 0, "{:?}", self.machine.counts().misuses);
        status!(self.hipDeviceSynchronize())
    }
}

fn write<T: Pod>(to: Pointer, values: &[T]) {
    unsafe { to.cast::<T>().copy_from(values.as_ptr(), values.len()) }
}

fn read<T: Pod>(from: Pointer, count: usize) -> Vec<T> {
    unsafe { std::slice::from_raw_parts(from.cast(), count) }.to_vec()
}
