//! The loader: from a file to tensors on a device.

use std::collections::HashMap;

use crate::{DType, Device, Result, Tensor, WeightFile};

/// How [`Device::load_weights`] loads.
#[derive(Default)]
#[must_use]
pub struct LoadOptions<'a> {
    dtype: Option<DType>,
    progress: Option<Box<dyn FnMut(LoadProgress) + 'a>>,
}

impl<'a> LoadOptions<'a> {
    /// Tensors keep the types that they have in the file, and nothing is reported.
    pub fn new() -> Self {
        Self::default()
    }

    /// Converts every tensor to `dtype`, on the device.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Calls `report` on the calling thread as the load advances, and last with `done` equal to `total`.
    pub fn progress(self, report: impl FnMut(LoadProgress) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }
}

/// How far a load has come, in bytes of the file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadProgress {
    /// The bytes read so far.
    pub done: usize,
    /// The bytes of all the tensors asked for.
    pub total: usize,
}

impl Device {
    /// Loads the named tensors as weights, and no others.
    pub fn load_weights(
        &self,
        file: &WeightFile,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        options: LoadOptions<'_>,
    ) -> Result<HashMap<String, Tensor>> {
        let _ = (file, names.into_iter(), options);
        match *self.context {}
    }
}
