//! Everything that a machine remembers, and the rules that guard it. One lock covers it all, queued work included.

mod exchange;
mod faults;
mod groups;
mod libraries;
mod memory;
mod queues;

use std::collections::HashMap;
use std::ffi::{CString, c_int};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use roctane_hip_sys::*;

pub(crate) use self::exchange::{Call, Verb};
pub(crate) use self::libraries::{Array, Element, Job, LtProduct, Object, Window, Workspace, dot};
pub(crate) use self::memory::{Kind, Memory, POISON, Region};
pub(crate) use self::queues::{Event, Stream, WOULD_BLOCK, Work};
use crate::compiler::Program;
use crate::execute::{Kernel, Module};
use crate::machine::Libraries;
use crate::{Counts, DeviceSpec, MachineBuilder, Usage};

/// A panic is reported as a failed call, so it must not make the lock unusable.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The value behind an opaque pointer. None is ever reused, on any machine, so a stale or foreign one is recognised.
pub(crate) type Handle = usize;

pub(crate) fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// Why a call fails: bad luck, which has only a code, or the caller's mistake, which is also put on record.
pub(crate) struct Failure {
    pub code: c_int,
    pub misuse: Option<String>,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

pub(crate) fn fail<T>(code: c_int) -> Outcome<T> {
    Err(Failure { code, misuse: None })
}

pub(crate) fn misuse<T>(code: c_int, description: impl Into<String>) -> Outcome<T> {
    Err(Failure { code, misuse: Some(description.into()) })
}

pub(crate) struct Device {
    pub spec: DeviceSpec,
    pub fault: Option<hipError_t>,
    pub enabled_peers: Vec<usize>,
    pub default_stream: Handle,
}

/// What HIP keeps for each thread.
#[derive(Clone, Copy, Default)]
pub(crate) struct Thread {
    pub device: usize,
    /// As in HIP 7, an error stays until it is read.
    pub last_error: hipError_t,
    /// The calls of `ncclGroupStart` that have not been ended.
    pub group_depth: usize,
}

pub(crate) struct Loaded {
    pub device: usize,
    pub module: Arc<Module>,
}

#[derive(Default)]
pub(crate) struct State {
    pub devices: Vec<Device>,
    pub peer_access: bool,
    pub pinned_limit: Option<usize>,
    pub libraries: Libraries,

    pub threads: HashMap<Handle, Thread>,
    /// The thread whose call is in progress.
    pub caller: Handle,

    pub memory: Memory,
    pub streams: HashMap<Handle, Stream>,
    pub events: HashMap<Handle, Event>,
    pub modules: HashMap<Handle, Loaded>,
    /// Each kernel that was asked for, with its module.
    pub functions: HashMap<Handle, (Handle, Arc<Kernel>)>,
    pub programs: HashMap<Handle, Program>,
    /// The handles and descriptors of MIOpen and rocBLAS.
    pub objects: HashMap<Handle, Object>,
    pub groups: groups::Groups,
    submissions: u64,

    pub faults: faults::Faults,
    pub counts: Counts,
    /// The misuses as `hipGetErrorString` gives them. They are kept because callers take its result to be static.
    explanations: Vec<(hipError_t, CString)>,
}

impl State {
    pub fn new(machine: MachineBuilder) -> Self {
        let MachineBuilder { devices, peer_access, pinned_limit, libraries } = machine;
        let mut state = Self { peer_access, pinned_limit, libraries, ..Self::default() };
        for (ordinal, spec) in devices.into_iter().enumerate() {
            let default_stream = new_handle();
            state.streams.insert(default_stream, Stream::new(ordinal));
            state.devices.push(Device { spec, fault: None, enabled_peers: Vec::new(), default_stream });
            state.counts.memory_by_device.push(Usage::default());
        }
        state
    }

    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(self.caller).or_default()
    }

    /// The calling thread's device, lost or not.
    pub fn current(&self) -> Outcome<usize> {
        if self.devices.is_empty() {
            return fail(hipErrorNoDevice);
        }
        Ok(self.threads.get(&self.caller).map_or(0, |thread| thread.device))
    }

    /// The calling thread's device, if it still works.
    pub fn working(&self) -> Outcome<usize> {
        let device = self.current()?;
        self.devices[device].fault.map_or(Ok(device), fail)
    }

    pub fn ordinal(&self, device: c_int) -> Outcome<usize> {
        self.current()?;
        usize::try_from(device)
            .ok()
            .filter(|&device| device < self.devices.len())
            .map_or(fail(hipErrorInvalidDevice), Ok)
    }

    /// HIP lets some calls through on the wrong device, and which ones varies by release. Here none passes.
    pub fn require_current(&self, what: &str, owner: usize) -> Outcome {
        match self.current()? {
            current if current == owner => Ok(()),
            current => misuse(
                hipErrorInvalidDevice,
                format!("the {what} belongs to device {owner}, but the current device is {current}"),
            ),
        }
    }

    pub fn record_misuse(&mut self, code: hipError_t, description: String) {
        self.explanations.extend(CString::new(description.as_str()).map(|text| (code, text)));
        self.counts.misuses.push(description);
    }

    /// The latest misuse that was answered with `code`.
    pub fn explanation(&self, code: hipError_t) -> Option<&CString> {
        self.explanations.iter().rfind(|(answer, _)| *answer == code).map(|(_, text)| text)
    }

    pub fn snapshot(&self) -> Counts {
        Counts {
            live_streams: self.streams.len() - self.devices.len(),
            live_events: self.events.len(),
            live_modules: self.modules.len(),
            live_programs: self.programs.len(),
            live_library_objects: self.objects.len() + self.groups.live(),
            pending_errors: self
                .threads
                .values()
                .map(|thread| thread.last_error)
                .filter(|&e| e != hipSuccess)
                .collect(),
            ..self.counts.clone()
        }
    }

    pub fn reset_peaks(&mut self) {
        let Counts { device_memory, pinned_memory, managed_memory, memory_by_device, .. } = &mut self.counts;
        for usage in [device_memory, pinned_memory, managed_memory].into_iter().chain(memory_by_device) {
            usage.peak = usage.live;
        }
    }
}
