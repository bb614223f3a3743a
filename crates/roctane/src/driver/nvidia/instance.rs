//! Loading the CUDA driver and listing its devices.

use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute};

use super::cuda;
use super::device::NvidiaDevice;
use crate::driver::rtc::text_of;
use crate::driver::{Absence, Driver, Status};
use crate::{Chip, Result, Vendor};

/// Proof that the driver's library is there.
pub(crate) struct Instance(());

impl Instance {
    pub fn load() -> Result<Self, Absence> {
        // SAFETY: the driver's initialisers ask nothing of their caller.
        static PRESENT: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
        let missing = || Absence::Library("the CUDA driver (libcuda) was not found; install NVIDIA's driver".into());
        PRESENT.then_some(Self(())).ok_or_else(missing)
    }

    /// The visible devices, by index.
    pub fn chips(&self) -> Status<Vec<Chip>> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and `count` is a valid place for the answer.
        unsafe {
            cuda!(cuInit(0))?;
            cuda!(cuDeviceGetCount(&mut count))?;
        }
        (0..count).map(|index| self.chip(self.device(index)?)).collect()
    }

    fn device(&self, index: i32) -> Status<CUdevice> {
        let mut device = 0;
        // SAFETY: `device` is a valid place for the answer.
        unsafe { cuda!(cuDeviceGet(&mut device, index)) }.map(|()| device)
    }

    fn chip(&self, device: CUdevice) -> Status<Chip> {
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: `value` is a valid place for the answer.
            unsafe { cuda!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value.unsigned_abs())
        };
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the name's length is given, and `memory_bytes` is a valid place for the answer.
        unsafe {
            cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device))?;
            cuda!(cuDeviceTotalMem_v2(&mut memory_bytes, device))?;
        }
        let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(Chip {
            name: text_of(&name),
            arch: format!("sm_{major}{minor}"),
            vendor: Vendor::Nvidia,
            wave_size: attribute(Attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE)?,
            compute_units: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            lds_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)? as usize,
            memory_bytes,
            integrated: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            xnack: false,
        })
    }

    pub fn open(&self, index: usize) -> Status<Box<dyn Driver>> {
        Ok(Box::new(NvidiaDevice::open(self.device(index as i32)?)?))
    }
}
