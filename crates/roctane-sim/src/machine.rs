//! The handle through which a simulated machine is built, watched and sabotaged.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use roctane_hip_sys::{Hip, Hiprtc, Provider, hipErrorIllegalAddress};
use roctane_miopen_sys::{HipblasLt, Miopen, Rccl, Rocblas, TensileFiles};

use crate::state::{State, lock};
use crate::{Counts, DeviceSpec, api};

/// A simulated computer with any number of AMD GPUs. Clones are handles to the same one.
#[derive(Clone)]
pub struct Machine(Arc<Shared>);

struct Shared(Mutex<State>);

// SAFETY: `api::symbol` checks each function against its signature, and they are all static.
unsafe impl Provider for Shared {
    fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        api::symbol(name)
    }

    fn enter(&self) {
        api::select(&self.0);
    }
}

/// The description of a [`Machine`].
#[derive(Clone, Debug, Default)]
pub struct MachineBuilder {
    pub(crate) devices: Vec<DeviceSpec>,
    pub(crate) peer_access: bool,
    pub(crate) pinned_limit: Option<usize>,
    pub(crate) libraries: Libraries,
}

/// Which optional libraries are installed, and how they behave.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Libraries {
    miopen: bool,
    rocblas: bool,
    hipblaslt: bool,
    rccl: bool,
    pub epilogues: bool,
    tf32: bool,
    pub miopen_version: [usize; 3],
    pub naive_only: bool,
}

impl Default for Libraries {
    fn default() -> Self {
        Self {
            miopen: true,
            rocblas: true,
            hipblaslt: true,
            rccl: true,
            epilogues: true,
            tf32: false,
            miopen_version: [3, 4, 0],
            naive_only: false,
        }
    }
}

impl Libraries {
    /// What a product does to a factor's values before it multiplies them.
    pub fn precision(self) -> impl Fn(Vec<f32>) -> Vec<f32> + Send + use<> {
        let kept = if self.tf32 { !0 << 13 } else { !0 };
        move |values| values.into_iter().map(|value| f32::from_bits(value.to_bits() & kept)).collect()
    }
}

impl MachineBuilder {
    /// Adds a device, with the next ordinal.
    pub fn device(mut self, spec: DeviceSpec) -> Self {
        self.devices.push(spec);
        self
    }

    /// Sets whether the devices can reach each other's memory. By default they can't.
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access, ..self }
    }

    /// Makes `hipHostMalloc` fail rather than hold more than `bytes` in all.
    pub fn pinned_limit(self, bytes: usize) -> Self {
        Self { pinned_limit: Some(bytes), ..self }
    }

    /// Leaves MIOpen out of the install.
    pub fn without_miopen(self) -> Self {
        Self { libraries: Libraries { miopen: false, ..self.libraries }, ..self }
    }

    /// Leaves rocBLAS out of the install, and so MIOpen, which is linked to it.
    pub fn without_rocblas(self) -> Self {
        Self { libraries: Libraries { miopen: false, rocblas: false, ..self.libraries }, ..self }
    }

    /// Leaves hipBLASLt out of the install.
    pub fn without_hipblaslt(self) -> Self {
        Self { libraries: Libraries { hipblaslt: false, ..self.libraries }, ..self }
    }

    /// Leaves RCCL out of the install.
    pub fn without_rccl(self) -> Self {
        Self { libraries: Libraries { rccl: false, ..self.libraries }, ..self }
    }

    /// Makes hipBLASLt offer no algorithm for a product with a bias or an activation.
    pub fn without_epilogues(self) -> Self {
        Self { libraries: Libraries { epilogues: false, ..self.libraries }, ..self }
    }

    /// Makes rocBLAS and hipBLASLt cut a factor to the precision of TF32, unasked.
    pub fn tf32_products(self) -> Self {
        Self { libraries: Libraries { tf32: true, ..self.libraries }, ..self }
    }

    /// Makes MIOpen offer only its naive solver, whose launches are counted as the kernel `naive_conv`.
    pub fn naive_miopen(self) -> Self {
        Self { libraries: Libraries { naive_only: true, ..self.libraries }, ..self }
    }

    /// Sets the version that MIOpen reports.
    pub fn miopen_version(self, miopen_version: [usize; 3]) -> Self {
        Self { libraries: Libraries { miopen_version, ..self.libraries }, ..self }
    }

    /// Builds the machine.
    pub fn build(self) -> Machine {
        Machine(Arc::new(Shared(Mutex::new(State::new(self)))))
    }
}

impl Machine {
    /// A machine with these devices, which may be none.
    pub fn new(devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        devices.into_iter().fold(Self::builder(), MachineBuilder::device).build()
    }

    /// Starts the description of a machine with no devices.
    pub fn builder() -> MachineBuilder {
        MachineBuilder::default()
    }

    /// The machine's entry points, for all of its libraries.
    pub fn provider(&self) -> Arc<dyn Provider> {
        self.0.clone()
    }

    /// The machine's HIP.
    pub fn hip(&self) -> Hip {
        Hip::new(self.provider()).expect("the simulator has every entry point")
    }

    /// The machine's hiprtc.
    pub fn hiprtc(&self) -> Hiprtc {
        Hiprtc::new(self.provider()).expect("the simulator has every entry point")
    }

    /// The machine's MIOpen, if it has one.
    pub fn miopen(&self) -> Option<Miopen> {
        Miopen::new(self.provider()).ok().filter(|_| lock(&self.0.0).libraries.miopen)
    }

    /// The machine's rocBLAS, if it has one, and the files in its folder of kernels.
    pub fn rocblas(&self) -> Option<(Rocblas, TensileFiles)> {
        let (rocblas, state) = (Rocblas::new(self.provider()).ok()?, lock(&self.0.0));
        let covered = state.devices.iter().filter(|device| device.spec.has_tensile_file);
        let names = covered.map(|device| format!("TensileLibrary_lazy_{}.dat", device.spec.arch.processor)).collect();
        state.libraries.rocblas.then_some((rocblas, TensileFiles { folder: Some("rocblas/library".into()), names }))
    }

    /// The machine's hipBLASLt, if it has one, and the files in its folder of kernels.
    pub fn hipblaslt(&self) -> Option<(HipblasLt, TensileFiles)> {
        let (table, state) = (HipblasLt::new(self.provider()).ok()?, lock(&self.0.0));
        let covered = state.devices.iter().filter(|device| device.spec.has_hipblaslt_file());
        let names = covered.map(|device| format!("TensileLibrary_lazy_{}.dat", device.spec.arch.processor)).collect();
        state.libraries.hipblaslt.then_some((table, TensileFiles { folder: Some("hipblaslt/library".into()), names }))
    }

    /// The machine's RCCL, if it has one.
    pub fn rccl(&self) -> Option<Rccl> {
        Rccl::new(self.provider()).ok().filter(|_| lock(&self.0.0).libraries.rccl)
    }

    /// The counters as they stand. Reading them runs no queued work.
    pub fn counts(&self) -> Counts {
        lock(&self.0.0).snapshot()
    }

    /// Lowers each peak to what is allocated now, so that one phase of a program can be measured.
    pub fn reset_peaks(&self) {
        lock(&self.0.0).reset_peaks();
    }

    /// Fails the `nth` call from now, once; 1 is the next.
    ///
    /// An allocation reports that memory is out, and any other call an unknown error. A call that releases something
    /// still releases it, so a leak is always the caller's.
    pub fn fail_call(&self, nth: u64) {
        lock(&self.0.0).faults.plan(None, nth);
    }

    /// As [`fail_call`](Self::fail_call), counting only calls of the entry point `name`.
    pub fn fail_call_to(&self, name: &str, nth: u64) {
        lock(&self.0.0).faults.plan(Some(name), nth);
    }

    /// Cancels the failures that have not happened yet, and returns how many there were.
    pub fn cancel_failures(&self) -> usize {
        lock(&self.0.0).faults.cancel()
    }

    /// Loses a device, as a kernel's wild access does: its queued work is dropped, and every later use of it returns
    /// `hipErrorIllegalAddress`. An ordinal that the machine lacks is ignored.
    pub fn fault_device(&self, ordinal: usize) {
        if let Some(device) = lock(&self.0.0).devices.get_mut(ordinal) {
            device.fault = Some(hipErrorIllegalAddress);
        }
    }
}

impl std::fmt::Debug for Machine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Machine").finish_non_exhaustive()
    }
}
