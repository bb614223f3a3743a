//! The structs that the scheduler shares with compiled kernels. They mirror `prelude/lanes.h`.

use std::ffi::c_void;

#[repr(C)]
pub(super) struct Context {
    pub pc: *const c_void,
    pub sp: *mut u8,
    pub fp: *mut u8,
}

#[repr(C)]
pub(super) struct Lane {
    pub context: Context,
    pub next: *mut Lane,
    pub group: *mut Group,
    /// The stack pointer with which it starts.
    pub stack: *mut u8,
    pub thread: [u32; 3],
    pub in_wave: u32,
}

/// A site is a source line shifted left by two, with one of these in its low bits.
pub(super) const BARRIER: u32 = 1;
pub(super) const SHUFFLE: u32 = 2;
pub(super) const MATRIX: u32 = 3;

/// What a wave operation returns.
pub(super) const DONE: u32 = 0;
pub(super) const PARTIAL_WAVE: u32 = 1;

#[repr(C, align(64))]
pub(super) struct Group {
    operands: [u8; 4096],
    /// The end of every chain of lanes.
    pub scheduler: Lane,
    pub current: *mut Lane,
    pub arguments: *const u8,
    /// The wave operation at which the lanes wait, if it is one.
    pub op: Option<unsafe extern "C" fn(*mut Group) -> u32>,
    /// The lanes of the running wave that have not exited.
    pub live: u64,
    /// The lanes that exited in this pass.
    pub exited: u64,
    /// Where the lanes wait, and another such place if they disagree.
    pub site: u32,
    pub other_site: u32,
    pub block: [u32; 3],
    pub block_size: [u32; 3],
    pub grid_size: [u32; 3],
    pub wave_size: u32,
    pub foreign_layout: u32,
}

#[repr(C)]
pub(super) struct Description {
    pub start: unsafe extern "C" fn(),
    pub offsets: *const u32,
    pub sizes: *const u32,
    pub parameters: u32,
    pub max_threads: u32,
}
