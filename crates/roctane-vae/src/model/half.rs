//! A decoder or encoder in its files, and its tensors on a device.

use std::ops::Index;
use std::path::PathBuf;
use std::sync::Arc;

use roctane::{DType, Device, Tensor, WeightFile, WeightInfo};

use super::store::Store;
use crate::formats::tensors;
use crate::graph::{Network, Param, Stored};
use crate::{Error, Progress, Result};

/// A network and the open files that hold its tensors. Clones share the files.
#[derive(Clone, Debug)]
pub(crate) struct Half {
    pub network: Network,
    /// For messages.
    pub path: PathBuf,
    pub files: Arc<[WeightFile]>,
}

/// A half's tensors on a device, indexed by [`Param`].
pub(crate) struct Weights(Vec<Option<Tensor>>);

impl Weights {
    /// Lets go of a tensor that will not be read again.
    pub fn release(&mut self, param: Param) {
        self.0[param.0] = None;
    }
}

impl Index<Param> for Weights {
    type Output = Tensor;

    fn index(&self, param: Param) -> &Tensor {
        self.0[param.0].as_ref().expect("it is not read once it is released")
    }
}

/// Tensors that go to the device in one call.
struct Batch<'a> {
    file: &'a WeightFile,
    dtype: DType,
    params: Vec<usize>,
}

impl Half {
    pub(super) fn new(network: Network, store: &Store) -> Self {
        Self { network, path: store.path.clone(), files: store.files.clone() }
    }

    /// Another network over the same tensors.
    pub fn with_network(&self, network: Network) -> Self {
        Self { network, path: self.path.clone(), files: self.files.clone() }
    }

    /// Its form for single pictures.
    pub fn still(&self) -> Result<Self> {
        let refusal = || Error::file(&self.path, "this VAE takes only clips; use VideoDecoder or VideoEncoder");
        Ok(self.with_network(self.network.still().ok_or_else(refusal)?))
    }

    /// Loads the network's tensors and no others, each as the type that `dtype_of` gives. `progress` counts bytes.
    pub fn load(
        &self,
        device: &Device,
        dtype_of: impl Fn(&Stored) -> DType,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Weights> {
        let params = &self.network.params;
        let scaled = self.apply_scales()?;
        let mut batches: Vec<Batch> = Vec::new();
        let (mut total, mut loaded) = (0, Vec::with_capacity(params.len()));
        for (index, stored) in params.iter().enumerate() {
            let file = if stored.scale.is_some() { &scaled } else { &self.files[stored.file] };
            let dtype = dtype_of(stored);
            if let Some(format) = file.info(&stored.name).and_then(WeightInfo::block_format) {
                let bytes = file.read(&stored.name)?;
                let blocks = device.tensor_from_bytes(&bytes, &[bytes.len()], DType::U8)?;
                loaded.push((index, device.dequantize(&blocks, format, dtype)?.reshape(&stored.shape)?));
                continue;
            }
            total += file.info(&stored.name).map_or(0, |info| info.byte_len());
            match batches.iter_mut().find(|batch| std::ptr::eq(batch.file, file) && batch.dtype == dtype) {
                Some(batch) => batch.params.push(index),
                None => batches.push(Batch { file, dtype, params: vec![index] }),
            }
        }

        let mut done = 0;
        for batch in batches {
            let before = done;
            let options = roctane::LoadOptions::new().dtype(batch.dtype).progress(|step| {
                done = before + step.done;
                progress(Progress { done, total });
            });
            let tensors = device.load_weights(batch.file, batch.params.iter().map(|&i| &params[i].name), options)?;
            loaded.extend(batch.params.iter().map(|&index| (index, tensors[&params[index].name].clone())));
        }
        loaded.sort_by_key(|&(index, _)| index);
        Ok(Weights(loaded.into_iter().map(|(_, tensor)| Some(tensor)).collect()))
    }

    /// The quantised weights times their scales, as an f32 file in memory. The product is taken before any narrowing.
    pub(super) fn apply_scales(&self) -> Result<WeightFile> {
        let mut products = Vec::new();
        for stored in &self.network.params {
            let Some((file, name)) = &stored.scale else { continue };
            let scales = tensors::read(&self.files[*file], name)?.values;
            if !scales.iter().all(|scale| scale.is_finite()) {
                return Err(Error::file(self.files[*file].path(), format!("the scale {name} is not finite")));
            }
            let mut weight = tensors::read(&self.files[stored.file], &stored.name)?;
            let per_scale = weight.values.len() / scales.len();
            for (values, scale) in weight.values.chunks_exact_mut(per_scale).zip(scales) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
            products.push((stored.name.as_str(), weight));
        }
        let views: Vec<_> = products.iter().map(|(name, array)| (*name, &array.shape[..], &array.values[..])).collect();
        let mut bytes = Vec::new();
        tensors::write(&mut bytes, &views).map_err(Error::reading(&self.path))?;
        Ok(WeightFile::from_memory(&self.path, bytes)?)
    }
}
