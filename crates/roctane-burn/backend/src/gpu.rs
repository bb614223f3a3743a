//! The devices that Burn names by index.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cubecl::ir::DeviceIdentity;
use roctane::lazy::Graph;
use roctane::{Device, DeviceOptions, Selector, Vendor};

use crate::failure::{Failure, Result};

/// Burn's devices are plain numbers that nothing closes, so each of these lasts as long as the process.
static GPUS: Mutex<BTreeMap<usize, &'static Gpu>> = Mutex::new(BTreeMap::new());

/// The most distinct causes that wait to be reported. A program that never reads must not fill the host.
const MOST_CAUSES: usize = 8;

thread_local! {
    /// By device, the failures of this thread's ops that none of its syncs or reads has reported yet.
    static UNREPORTED: RefCell<BTreeMap<usize, Vec<Failure>>> = const { RefCell::new(BTreeMap::new()) };
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What stands behind `Device::rocm(index)`. It opens at its first use.
pub struct Gpu {
    pub(crate) index: usize,
    graph: OnceLock<Graph>,
    opening: Mutex<()>,
    next_seed: Mutex<u64>,
}

impl Gpu {
    /// The one behind `Device::rocm(index)`.
    pub fn at(index: usize) -> &'static Self {
        lock(&GPUS).entry(index).or_insert_with(|| {
            Box::leak(Box::new(Self {
                index,
                graph: OnceLock::new(),
                opening: Mutex::default(),
                next_seed: Mutex::new(RandomState::new().hash_one(index)),
            }))
        })
    }

    /// The one behind a device of Burn's.
    pub fn of(cubecl::Device::Hip(device): &cubecl::Device) -> &'static Self {
        Self::at(device.index)
    }

    pub(crate) fn burn_device(&self) -> cubecl::Device {
        cubecl::Device::Hip(cubecl::hip::AmdDevice::new(self.index))
    }

    /// Opens it with `options`, unless it is open already, and says whether it did.
    pub fn open(&self, options: DeviceOptions) -> roctane::Result<bool> {
        let _opening = lock(&self.opening);
        if self.graph.get().is_some() {
            return Ok(false);
        }
        Ok(self.graph.set(Graph::new(Device::open(options.ordinal(self.index))?)).is_ok())
    }

    pub(crate) fn opened(&self) -> Option<&Graph> {
        self.graph.get()
    }

    pub(crate) fn graph(&self) -> roctane::Result<&Graph> {
        loop {
            match self.opened() {
                Some(graph) => return Ok(graph),
                None => self.open(DeviceOptions::new())?,
            };
        }
    }

    /// The runtime's device.
    pub fn runtime(&self) -> roctane::Result<&Device> {
        self.graph().map(Graph::device)
    }

    /// Does some work, whose failure this thread's next sync or read will report.
    pub(crate) fn noting<T>(&self, work: impl FnOnce(&Graph) -> Result<T>) -> Result<T> {
        self.graph().map_err(Failure::from).and_then(work).inspect_err(|failure| self.queue(failure))
    }

    /// The same for an op that runs at once. If memory runs out, the waiting ops let go of theirs and it runs again.
    pub(crate) fn attempt<T>(&self, op: impl Fn(&Device) -> Result<T>) -> Result<T> {
        self.noting(|graph| match op(graph.device()) {
            Err(failure) if failure.is_fresh_lack_of_memory() => {
                let _ = self.noting(|graph| Ok(graph.flush()?));
                op(graph.device())
            }
            outcome => outcome,
        })
    }

    fn queue(&self, failure: &Failure) {
        if failure.is_news() {
            let text = failure.to_string();
            UNREPORTED.with_borrow_mut(|all| {
                let failures = all.entry(self.index).or_default();
                if failures.len() < MOST_CAUSES && failures.iter().all(|known| known.to_string() != text) {
                    failures.push(failure.clone());
                }
            });
        }
    }

    /// Runs a sync or a read. It fails with every failure of this thread that has not been reported yet, and with its
    /// own.
    pub fn observe<T>(&self, read: impl FnOnce(&Device) -> Result<T>) -> Result<T> {
        let result = self.runtime().map_err(Failure::from).and_then(read);
        let mut failures = UNREPORTED.with_borrow_mut(|all| all.remove(&self.index)).unwrap_or_default();
        if let Err(own) = &result
            && failures.iter().all(|known| known.to_string() != own.to_string())
        {
            failures.push(own.clone());
        }
        match &failures[..] {
            [] => result,
            [only] => Err(only.clone()),
            all => Err(Failure::new(all.iter().map(Failure::to_string).collect::<Vec<_>>().join("\n  and then: "))),
        }
    }

    pub(crate) fn seed(&self, seed: u64) {
        *lock(&self.next_seed) = seed;
    }

    /// The seed of the next random tensor: Knuth's linear congruential sequence, which the runtime hashes.
    pub(crate) fn draw(&self) -> u64 {
        let mut state = lock(&self.next_seed);
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        *state
    }
}

/// The `cubecl` shim declares this and the next.
#[unsafe(no_mangle)]
pub(crate) fn roctane_burn_device_count() -> usize {
    let first = std::env::var("ROCTANE_DEVICE").ok().and_then(|name| name.parse().ok());
    let from =
        |vendor, first| Device::list(vendor, &DeviceOptions::new()).map_or(0, |all| all.len().saturating_sub(first));
    match first.unwrap_or(Selector::Rocm(0)) {
        Selector::Rocm(first) => from(Vendor::Amd, first),
        Selector::Cuda(first) => from(Vendor::Nvidia, first),
        Selector::Sim { count: Some(count), index, .. } => count.saturating_sub(index),
        _ => Gpu::at(0).runtime().is_ok().into(),
    }
}

#[unsafe(no_mangle)]
fn roctane_burn_device_identity(index: usize) -> DeviceIdentity {
    let chip = Gpu::at(index).attempt(|device| Ok([device.chip().name(), device.chip().arch()].map(String::from)));
    let [name, fingerprint] = chip.unwrap_or_else(|_| ["no device".into(), String::new()]);
    DeviceIdentity { name, fingerprint, physical: None }
}
