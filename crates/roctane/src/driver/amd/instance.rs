//! Loading HIP and listing its devices.

use std::path::Path;
use std::sync::Arc;

use roctane_hip_sys::{Hip, Library, hipDeviceProp_tR0600};
use roctane_miopen_sys::{HipblasLt, Miopen, Rccl, Rocblas, TensileFiles};
use roctane_sim::Machine;

use super::device::AmdDevice;
use super::free_memory::FreeMemory;
use super::{AmdCompiler, hip};
use crate::chip::split_target;
use crate::driver::libraries::absence;
use crate::driver::{Absence, Compiler, Driver, Status};
use crate::{Chip, Result, Vendor};

/// One loaded HIP.
#[derive(Clone)]
pub(crate) struct Instance {
    pub(super) hip: Hip,
    /// The simulator that stands in for the library.
    machine: Option<Machine>,
}

impl Instance {
    pub fn load(prefix: Option<&Path>) -> Result<Self, Absence> {
        Ok(Self { hip: Hip::load(prefix).map_err(|error| Absence::Library(error.to_string()))?, machine: None })
    }

    pub fn simulated(machine: Machine) -> Self {
        Self { hip: machine.hip(), machine: Some(machine) }
    }

    /// The visible devices, by index.
    pub fn chips(&self) -> Status<Vec<Chip>> {
        let mut count = 0;
        // SAFETY: the flags must be 0, and `count` is a valid place for the answer.
        unsafe {
            hip!(self.hip, hipInit(0))?;
            hip!(self.hip, hipGetDeviceCount(&mut count))?;
        }
        (0..count).map(|index| Ok(describe(&self.properties(index)?, cfg!(windows)))).collect()
    }

    /// For the message that there is no GPU: which HIP said so, and the other installs that a search would find.
    pub fn origin(&self, prefix: Option<&Path>) -> Option<String> {
        let file = self.hip.path().filter(|_| self.machine.is_none())?.display();
        let others: Vec<_> =
            Library::other_installs(&self.hip, prefix).iter().map(|folder| folder.display().to_string()).collect();
        // On Windows the others have been tried.
        Some(match others.is_empty() || cfg!(windows) {
            true => format!("HIP is {file}"),
            false => format!("HIP is {file}, and ROCM_PATH can choose another: {}", others.join(" or ")),
        })
    }

    fn properties(&self, index: i32) -> Status<hipDeviceProp_tR0600> {
        let mut properties = hipDeviceProp_tR0600::default();
        // SAFETY: the struct has the layout that this entry point fills.
        unsafe { hip!(self.hip, hipGetDevicePropertiesR0600(&mut properties, index)) }?;
        Ok(properties)
    }

    /// The architecture and the features of the thread's current device.
    fn current_target(&self) -> Status<String> {
        let mut index = 0;
        // SAFETY: `index` is a valid place for the answer.
        unsafe { hip!(self.hip, hipGetDevice(&mut index)) }?;
        Ok(self.properties(index)?.gcn_arch_name())
    }

    pub fn open(&self, index: usize) -> Status<Box<dyn Driver>> {
        let index = index as i32;
        let free_memory = match self.machine {
            Some(_) => FreeMemory::AsReported,
            None => {
                let found = self.properties(index)?;
                let address = [found.pciDomainID, found.pciBusID, found.pciDeviceID];
                FreeMemory::of(&describe(&found, cfg!(windows)), address, "/".as_ref(), cfg!(windows))
            }
        };
        Ok(Box::new(AmdDevice { instance: self.clone(), index, free_memory }))
    }

    /// Equal for two instances whose devices can address each other.
    pub(super) fn system(&self) -> String {
        match &self.machine {
            Some(machine) => format!("{:p}", Arc::as_ptr(&machine.provider()).cast::<()>()),
            None => format!("{:?}", self.hip.path()),
        }
    }

    pub(super) fn miopen(&self) -> Result<Miopen, String> {
        match &self.machine {
            Some(machine) => machine.miopen().ok_or_else(|| "MIOpen was not found".into()),
            None => Miopen::beside(&self.hip).map_err(|error| absence("MIOpen", &error)),
        }
    }

    pub(super) fn rccl(&self) -> Result<Rccl, String> {
        match &self.machine {
            Some(machine) => machine.rccl().ok_or_else(|| "RCCL was not found".into()),
            None => Rccl::beside(&self.hip).map_err(|error| absence("RCCL", &error)),
        }
    }

    /// rocBLAS, if it has kernels for the bound device, an `arch`. Without them it would abort the process.
    pub(super) fn rocblas(&self, arch: &str) -> Result<Rocblas, String> {
        let (rocblas, files) = match &self.machine {
            Some(machine) => machine.rocblas().ok_or("rocBLAS was not found")?,
            None => {
                let rocblas = Rocblas::beside(&self.hip).map_err(|error| absence("rocBLAS", &error))?;
                let target = self.current_target().map_err(|failure| failure.to_string())?;
                (rocblas.clone(), TensileFiles::find(&rocblas, &target))
            }
        };
        match &files.folder {
            _ if files.cover(arch) => Ok(rocblas),
            Some(folder) => Err(format!("rocBLAS has no Tensile file for {arch} in {}", folder.display())),
            None => {
                Err("rocBLAS's Tensile files were not found (ROCBLAS_TENSILE_LIBPATH can name their folder)".into())
            }
        }
    }

    /// hipBLASLt, if it has kernels for `arch`.
    pub(super) fn hipblaslt(&self, arch: &str) -> Result<HipblasLt, String> {
        let (table, files) = match &self.machine {
            Some(machine) => machine.hipblaslt().ok_or("hipBLASLt was not found")?,
            None => {
                let table = HipblasLt::beside(&self.hip).map_err(|error| absence("hipBLASLt", &error))?;
                let target = self.current_target().map_err(|failure| failure.to_string())?;
                (table.clone(), table.tensile_files(&target))
            }
        };
        let place = files.folder.as_ref().map_or("any known folder".into(), |folder| folder.display().to_string());
        if files.cover(arch) { Ok(table) } else { Err(format!("hipBLASLt has no Tensile file for {arch} in {place}")) }
    }

    pub(super) fn compiler(&self) -> Result<Box<dyn Compiler>> {
        Ok(Box::new(match &self.machine {
            Some(machine) => AmdCompiler::new(machine.hiprtc(), roctane_sim::compiler_identity()),
            None => AmdCompiler::beside(&self.hip)?,
        }))
    }
}

fn describe(properties: &hipDeviceProp_tR0600, on_windows: bool) -> Chip {
    let (name, target) = (properties.name(), properties.gcn_arch_name());
    let (arch, xnack) = split_target(&target);
    let typical = Chip::from_arch(arch);
    Chip {
        // HIP has no product name for a card that is missing from the system's list.
        name: if name.is_empty() { arch.to_owned() } else { name },
        arch: arch.to_owned(),
        vendor: Vendor::Amd,
        wave_size: match &typical {
            // There HIP reports a setting of its own, and kernels run in the waves that hiprtc compiled them for.
            Ok(chip) if on_windows => chip.wave_size,
            _ => properties.warpSize.unsigned_abs(),
        },
        compute_units: properties.multiProcessorCount.unsigned_abs().max(1),
        lds_bytes: properties.sharedMemPerBlock,
        memory_bytes: properties.totalGlobalMem,
        // HIP 6.0 and 6.1 never set it.
        integrated: properties.integrated != 0 || typical.is_ok_and(|chip| chip.integrated),
        xnack,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reported_wave_size_is_believed_except_on_windows() {
        let mut properties = hipDeviceProp_tR0600::default();
        properties.warpSize = 64;
        properties.gcnArchName[..7].copy_from_slice(&b"gfx1100".map(|byte| byte as _));
        assert_eq!([false, true].map(|on_windows| describe(&properties, on_windows).wave_size()), [64, 32]);
    }

    #[test]
    fn an_apu_is_integrated_even_if_hip_does_not_say_so() {
        let is_integrated = |arch, reported| {
            let spec = roctane_sim::DeviceSpec::new(arch).unwrap().integrated(reported);
            Instance::simulated(Machine::new([spec])).chips().unwrap()[0].integrated
        };
        assert!(is_integrated("gfx1103", false) && is_integrated("gfx942", true));
        assert!(!is_integrated("gfx1100", false));
    }
}
