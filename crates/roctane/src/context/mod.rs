//! What all handles of one device share, and how it is opened.

mod buffer;
mod choice;
mod options;
mod selector;
mod variables;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(crate) use buffer::Buffer;
use choice::{Choice, Clues};
pub use options::DeviceOptions;
use roctane_sim::{DeviceSpec, Machine};
pub use selector::Selector;

use crate::compile::Kernels;
#[cfg(feature = "cuda")]
use crate::driver::nvidia;
use crate::driver::{Absence, Driver, Gpu, Status, amd};
use crate::memory::{Memory, Region};
use crate::offload::Offload;
use crate::ops::{Convolutions, IndexFaults, MatrixChecks, Products, Winners};
use crate::sync::lock;
use crate::transfer::Transfers;
use crate::{Available, Chip, Error, Result, Vendor};

/// One rank may load its weights or compile its kernels much more slowly than another.
const GROUP_TIMEOUT: Duration = Duration::from_secs(120);

pub(crate) struct Context {
    /// Never `auto`.
    pub selector: Selector,
    pub chip: Chip,
    /// Why this GPU was chosen.
    pub reason: &'static str,
    /// Whether the ops of Candle and Burn wait and fuse, if that was said.
    pub fusion: Option<bool>,
    /// How long a rank of a group waits for the others.
    pub group_timeout: Duration,
    pub kernels: Kernels,
    pub index_faults: IndexFaults,
    /// How often the host has waited for the compute stream, which leaves the GPU idle.
    pub waits: AtomicU64,
    pub matrix_checks: MatrixChecks,
    pub convolutions: Convolutions,
    pub products: Products,
    pub winners: Winners,
    pub offload: Option<Offload>,
    pub memory: Mutex<Memory>,
    pub transfers: Arc<Transfers>,
    pub gpu: Arc<Gpu>,
}

impl Context {
    /// The options' variables have been read already.
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        let asked = options.selector.clone().unwrap_or_default();
        let machine = simulator(&asked)?.or_else(|| options.machine.clone());
        let load = |vendor| Library::load(vendor, machine.as_ref(), options);
        let (Choice { index, chip, reason }, library) =
            choice::choose(&asked, |vendor| load(vendor)?.survey(options), Clues::gather)?;
        let selector = if matches!(asked, Selector::Sim { .. }) { asked } else { Selector::of(chip.vendor, index) };
        let label = format!("{selector} ({chip})");
        tracing::debug!(device = label, reason, "chose the device");

        let driver = library.open(index).map_err(|failure| failure.on(&label))?;
        let gpu = Gpu::new(driver, label, options.one_stream == Some(true))?;
        let transfers = Transfers::new(&gpu, options.for_transfers())?;
        let memory = Memory::new(&gpu, &transfers, &chip, options.for_memory())?;
        let kernels = Kernels::new(&gpu, &chip, options.cache_dir.clone());
        Ok(Self {
            convolutions: Convolutions::new(options),
            products: Products::new(options),
            winners: Winners::new(&chip, options),
            selector,
            chip,
            reason,
            fusion: options.fusion,
            group_timeout: options.group_timeout.unwrap_or(GROUP_TIMEOUT),
            kernels,
            index_faults: IndexFaults::default(),
            waits: 0.into(),
            matrix_checks: MatrixChecks::default(),
            offload: memory.offloads().then(|| Offload::new(memory.ceiling(), options.pinned_weights)),
            memory: Mutex::new(memory),
            transfers,
            gpu,
        })
    }

    /// A block of memory, for which weights make way if they can.
    pub fn allocate(&self, len: usize, weights: bool) -> Result<(u64, Region)> {
        match &self.offload {
            Some(offload) => offload.allocate(self, len, weights),
            None => lock(&self.memory).allocate(len, weights),
        }
    }

    pub fn available(&self) -> Result<Available> {
        let weights = self.offload.as_ref().map_or(0, Offload::reclaimable);
        lock(&self.memory).available(weights)
    }
}

pub(crate) fn list(vendor: Vendor, options: &DeviceOptions) -> Result<Vec<Chip>> {
    let survey = Library::load(vendor, options.machine.as_ref(), options).and_then(|library| library.survey(options));
    choice::present(vendor, survey, Clues::gather).map(|(chips, _)| chips)
}

/// The machine that a `sim:` selector describes.
fn simulator(selector: &Selector) -> Result<Option<Machine>> {
    static SHARED: Mutex<Vec<(DeviceSpec, usize, Machine)>> = Mutex::new(Vec::new());
    let Selector::Sim { arch, memory, xnack, count, .. } = selector else { return Ok(None) };
    let spec = DeviceSpec::new(arch).map_err(|error| Error::option("device", arch, error.to_string()))?.xnack(*xnack);
    let spec = memory.iter().copied().fold(spec, DeviceSpec::memory);
    let Some(count) = *count else { return Ok(Some(Machine::new([spec]))) };
    let mut shared = lock(&SHARED);
    if let Some((.., machine)) = shared.iter().find(|known| (&known.0, known.1) == (&spec, count)) {
        return Ok(Some(machine.clone()));
    }
    let machine =
        (0..count).fold(Machine::builder(), |machine, _| machine.device(spec.clone())).peer_access(true).build();
    shared.push((spec, count, machine.clone()));
    Ok(Some(machine))
}

/// A vendor's library.
enum Library {
    Amd(Box<amd::Instance>),
    #[cfg(feature = "cuda")]
    Nvidia(nvidia::Instance),
}

impl Library {
    fn load(vendor: Vendor, machine: Option<&Machine>, options: &DeviceOptions) -> Result<Self, Absence> {
        match (vendor, machine) {
            (Vendor::Amd, Some(machine)) => Ok(Self::Amd(amd::Instance::simulated(machine.clone()).into())),
            (Vendor::Amd, None) => Ok(Self::Amd(amd::Instance::load(options.rocm_path.as_deref())?.into())),
            (Vendor::Nvidia, Some(_)) => Err(Absence::Library("a simulated machine has AMD GPUs only".into())),
            #[cfg(feature = "cuda")]
            (Vendor::Nvidia, None) => nvidia::Instance::load().map(Self::Nvidia),
            #[cfg(not(feature = "cuda"))]
            (Vendor::Nvidia, None) => Err(Absence::Library("turn on roctane's `cuda` feature".into())),
        }
    }

    fn survey(self, options: &DeviceOptions) -> Result<(Vec<Chip>, Self), Absence> {
        let chips = match &self {
            Self::Amd(instance) => instance.chips().map_err(|failure| {
                let origin = instance.origin(options.rocm_path.as_deref());
                origin.map_or_else(|| failure.to_string(), |origin| format!("{failure}; {origin}"))
            }),
            #[cfg(feature = "cuda")]
            Self::Nvidia(instance) => instance.chips().map_err(|failure| failure.to_string()),
        };
        Ok((chips.map_err(Absence::Devices)?, self))
    }

    fn open(&self, index: usize) -> Status<Box<dyn Driver>> {
        match self {
            Self::Amd(instance) => instance.open(index),
            #[cfg(feature = "cuda")]
            Self::Nvidia(instance) => instance.open(index),
        }
    }
}
