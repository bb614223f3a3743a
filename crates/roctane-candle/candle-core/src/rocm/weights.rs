//! Loading weights.

use std::path::Path;

use parking_lot::Mutex;
use roctane::lazy::{Pointwise, Scales, Value, explain_safetensors};
use roctane::{DType as Native, WeightFile};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use super::{RocmDevice, WeightScope, dtype};
use crate::backend::BackendDevice;
use crate::{Device, Error, Result, Tensor};

/// The files that Candle has mapped, which the runtime reads straight into pinned memory with no page faults.
///
/// They are opened with the mappings, so both see the same files even if the paths come to name others.
pub(crate) struct Files {
    files: Vec<WeightFile>,
    /// Those that have been asked for tensors, which they read in batches.
    devices: Mutex<Vec<RocmDevice>>,
    /// Why their fp8 cannot be trusted.
    missing_scale: Option<String>,
}

impl Files {
    /// If the runtime refuses any, every tensor is uploaded from its mapping instead.
    pub(crate) fn open(paths: &[impl AsRef<Path>]) -> Self {
        let files: Vec<_> = paths.iter().map(WeightFile::open).collect::<roctane::Result<_>>().unwrap_or_default();
        let missing_scale = Scales::check_listed(&files).err().map(|error| error.to_string());
        Self { files, devices: Mutex::default(), missing_scale }
    }

    /// `None` leaves it to Candle: another device, a missing name, or a type that Candle converts or only stores.
    pub(crate) fn load(&self, name: &str, device: &Device) -> Result<Option<Tensor>> {
        let found = self.files.iter().rev().find_map(|file| Some((file, file.info(name)?)));
        let (Device::Rocm(device), Some((file, info))) = (device, found) else { return Ok(None) };
        match (info.dtype(), &self.missing_scale) {
            (Some(Native::F8E4M3 | Native::F8E5M2), Some(problem)) => crate::bail!("{problem}"),
            (Some(Native::F8E5M2), _) => {}
            (stored, _) if stored.and_then(dtype::candle).is_none() => return Ok(None),
            _ => {}
        }
        let mut devices = self.devices.lock();
        if !devices.iter().any(|known| known.same_device(device)) {
            devices.push(device.clone());
        }
        drop(devices);
        weight(device, device.graph().load(file, name)?).map(Some)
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

/// A loaded value as a tensor. Candle has no E5M2, so that poses as bf16, which holds it exactly.
fn weight(device: &RocmDevice, value: Value) -> Result<Tensor> {
    device.tensor_of(match value.dtype() {
        Native::F8E5M2 => device.graph().pointwise(Pointwise::Cast(Native::BF16), &[(&value).into()])?,
        _ => value,
    })
}

/// A tensor of a safetensors file in memory, if it is E5M2 and for a `rocm` device.
pub(crate) fn load_e5m2(view: &TensorView, device: &Device) -> Result<Option<Tensor>> {
    let (Device::Rocm(device), Dtype::F8_E5M2) = (device, view.dtype()) else { return Ok(None) };
    let _scope = WeightScope::enter();
    weight(device, device.graph().upload(view.data(), view.shape(), Native::F8E5M2)?).map(Some)
}

/// As `SafeTensors::deserialize`, but the error of a truncated file names the tensor that is cut.
pub(crate) fn deserialize(bytes: &[u8]) -> Result<SafeTensors<'_>> {
    SafeTensors::deserialize(bytes).map_err(|error| {
        let is_cut = matches!(error, SafeTensorError::MetadataIncompleteBuffer);
        match explain_safetensors(bytes).filter(|_| is_cut) {
            Some(problem) => Error::from(error).context(format!("the file {problem}")),
            None => error.into(),
        }
    })
}
