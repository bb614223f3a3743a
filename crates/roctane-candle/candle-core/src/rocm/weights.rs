//! Loading weights.

use std::path::Path;

use parking_lot::Mutex;
use roctane::WeightFile;

use super::{RocmDevice, dtype};
use crate::backend::BackendDevice;
use crate::{Device, Result, Tensor};

/// The files that Candle has mapped, which the runtime reads straight into pinned memory with no page faults.
///
/// They are opened with the mappings, so both see the same files even if the paths come to name others.
pub(crate) struct Files {
    files: Vec<WeightFile>,
    /// Those that have been asked for tensors, which they read in batches.
    devices: Mutex<Vec<RocmDevice>>,
}

impl Files {
    /// If the runtime refuses any, every tensor is uploaded from its mapping instead.
    pub(crate) fn open(paths: &[impl AsRef<Path>]) -> Self {
        let files = paths.iter().map(WeightFile::open).collect::<roctane::Result<_>>().unwrap_or_default();
        Self { files, devices: Mutex::default() }
    }

    /// `None` leaves it to Candle: another device, a missing name, or a type that Candle converts or only stores.
    pub(crate) fn load(&self, name: &str, device: &Device) -> Result<Option<Tensor>> {
        let found = self.files.iter().rev().find_map(|file| Some((file, file.info(name)?)));
        let (Device::Rocm(device), Some((file, info))) = (device, found) else { return Ok(None) };
        if info.dtype().and_then(dtype::candle).is_none() {
            return Ok(None);
        }
        let mut devices = self.devices.lock();
        if !devices.iter().any(|known| known.same_device(device)) {
            devices.push(device.clone());
        }
        drop(devices);
        Ok(Some(device.hold(device.graph().load(file, name))?.into_tensor(info.shape())))
    }
}

/// A program may change its files once they are no longer mapped.
impl Drop for Files {
    fn drop(&mut self) {
        for device in self.devices.get_mut() {
            // A tensor that could not be read says so when it is used.
            let _ = device.graph().finish_loading();
        }
    }
}
