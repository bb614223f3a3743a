//! The loader: from a file to tensors on a device.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::Origin;
use super::layout::{Slab, pack};
use crate::context::Buffer;
use crate::size::MIB;
use crate::tensor::byte_len;
use crate::{DType, Device, Result, Tensor, Weight, WeightFile, WeightInfo};

/// The most that is on the device in the file's type at one time, waiting to be converted.
const CONVERSION_BATCH: usize = 256 * MIB;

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

    /// Converts every floating-point tensor to `dtype`, on the device. Integers keep their types.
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

/// One tensor to load.
struct Wanted<'a> {
    name: String,
    info: &'a WeightInfo,
    dtype: DType,
}

/// Slabs, the buffer of each, and their tensors in the order in which they were wanted.
struct Placed {
    slabs: Vec<Slab>,
    buffers: Vec<Arc<Buffer>>,
    tensors: Vec<Tensor>,
}

impl Device {
    /// Loads the named tensors, and reads no others. They count as weights: see [`for_weights`](Self::for_weights).
    ///
    /// Every name is checked before anything is read. Neighbouring tensors share an allocation, which is freed when
    /// the last of them is dropped.
    ///
    /// ```no_run
    /// use roctane::{DType, Device, DeviceOptions, LoadOptions, WeightFile};
    ///
    /// let device = Device::open(DeviceOptions::new())?;
    /// let file = WeightFile::open("model.safetensors")?;
    /// let names = file.names().filter(|name| name.starts_with("decoder."));
    /// let weights = device.load_weights(&file, names, LoadOptions::new().dtype(DType::BF16))?;
    /// # Ok::<(), roctane::Error>(())
    /// ```
    pub fn load_weights(
        &self,
        file: &WeightFile,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        options: LoadOptions<'_>,
    ) -> Result<HashMap<String, Tensor>> {
        let wanted = names.into_iter().map(|name| want(file, name.as_ref())).collect::<Result<_>>()?;
        self.for_weights().load(file, wanted, options)
    }

    /// As [`load_weights`](Self::load_weights), but under `offload` they need not fit.
    #[doc(hidden)]
    pub fn load_kept(
        &self,
        file: &WeightFile,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        options: LoadOptions<'_>,
    ) -> Result<HashMap<String, Weight>> {
        let wanted: Vec<_> = names.into_iter().map(|name| want(file, name.as_ref())).collect::<Result<_>>()?;
        let (total, dtype) = (bytes_of(&wanted), options.dtype);
        let mut report = options.progress.unwrap_or_else(|| Box::new(|_| ()));
        let (movable, fixed): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|tensor| self.could_move(tensor.info.byte_len()));

        let (mut weights, mut done) = (HashMap::new(), 0);
        for batch in [fixed].into_iter().chain(movable.into_iter().map(|tensor| vec![tensor])) {
            let bytes = bytes_of(&batch);
            let mut progress = |now: usize| report(LoadProgress { done: done + now, total });
            if let [tensor] = &batch[..]
                && dtype.is_none_or(|dtype| !converts(tensor, dtype))
                && let Some(weight) = self.leave_in_file(&Origin::new(file, &tensor.name)?)
            {
                weights.insert(tensor.name.clone(), weight);
                progress(bytes);
            } else {
                let options = LoadOptions { dtype, progress: Some(Box::new(|now| progress(now.done))) };
                let loaded = self.for_weights().load(file, batch, options)?;
                weights.extend(loaded.into_iter().map(|(name, tensor)| (name, self.keep(tensor))));
            }
            done += bytes;
        }
        self.bring_in_new_weights();
        Ok(weights)
    }

    fn load(
        &self,
        file: &WeightFile,
        mut wanted: Vec<Wanted<'_>>,
        options: LoadOptions<'_>,
    ) -> Result<HashMap<String, Tensor>> {
        self.context.gpu.check()?;
        wanted.sort_by(|a, b| (a.info.range.start, &a.name).cmp(&(b.info.range.start, &b.name)));
        wanted.dedup_by(|a, b| a.name == b.name);
        let total = bytes_of(&wanted);
        let mut report = options.progress.unwrap_or_else(|| Box::new(|_| ()));
        let (kept, converted): (Vec<_>, Vec<_>) =
            wanted.into_iter().partition(|tensor| options.dtype.is_none_or(|dtype| !converts(tensor, dtype)));

        let (mut tensors, mut before) = (HashMap::new(), 0);
        for batch in batches(&converted).chain([&kept[..]]) {
            let bytes = bytes_of(batch);
            // What was sent includes padding, so it can be a little more than what was read.
            let mut progress = |sent: usize| report(LoadProgress { done: before + sent.min(bytes), total });
            let mut loaded = self.load_as_stored(file, batch, &mut progress)?;
            if let Some(dtype) = options.dtype.filter(|&dtype| batch.iter().any(|tensor| converts(tensor, dtype))) {
                let targets = self.place(batch, |_| dtype)?.tensors;
                loaded.iter().zip(&targets).try_for_each(|(stored, target)| self.copy(stored, target))?;
                loaded = targets;
            }
            tensors.extend(batch.iter().map(|tensor| tensor.name.clone()).zip(loaded));
            before += bytes;
        }
        report(LoadProgress { done: total, total });
        Ok(tensors)
    }

    fn load_as_stored(
        &self,
        file: &WeightFile,
        wanted: &[Wanted<'_>],
        progress: &mut dyn FnMut(usize),
    ) -> Result<Vec<Tensor>> {
        let Placed { slabs, buffers, tensors } = self.place(wanted, |tensor| tensor.dtype)?;
        if self.skips_work()? {
            return Ok(tensors);
        }
        let targets = buffers.iter().map(|buffer| buffer.span(0, buffer.len())).collect::<Result<Vec<_>>>()?;
        let untouched = buffers.iter().all(|buffer| buffer.is_untouched());
        let fill = |slab: usize, offset: usize, out: &mut [u8]| read_window(file, wanted, &slabs[slab], offset, out);
        // SAFETY: `buffers` outlives the call.
        unsafe { self.context.transfers.upload_large(&targets, untouched, &fill, progress) }?;
        Ok(tensors)
    }

    /// Allocates uninitialised tensors of the wanted shapes, packed into slabs.
    fn place(&self, wanted: &[Wanted<'_>], dtype: impl Fn(&Wanted<'_>) -> DType) -> Result<Placed> {
        let sizes = wanted.iter().map(|tensor| byte_len(tensor.info.shape(), dtype(tensor)));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let slabs = pack(&sizes);
        let buffers = slabs.iter().map(|slab| self.alloc(slab.len)).collect::<Result<Vec<_>>>()?;
        let mut tensors = BTreeMap::new();
        for (slab, buffer) in slabs.iter().zip(&buffers) {
            for &(index, offset) in &slab.members {
                // Only a weight that has an allocation to itself can be offloaded.
                let is_alone = slab.members.len() == 1 && self.could_move(slab.len);
                let part = if is_alone { Arc::clone(buffer) } else { Buffer::slice(buffer, offset, sizes[index])? };
                let tensor = &wanted[index];
                tensors.insert(index, Tensor::from_buffer(part, tensor.info.shape(), dtype(tensor)));
            }
        }
        Ok(Placed { slabs, buffers, tensors: tensors.into_values().collect() })
    }
}

fn want<'a>(file: &'a WeightFile, name: &str) -> Result<Wanted<'a>> {
    let info = file.require(name)?;
    Ok(Wanted { name: name.to_owned(), info, dtype: loadable_type(file, name, info)? })
}

pub(super) fn loadable_type(file: &WeightFile, name: &str, info: &WeightInfo) -> Result<DType> {
    info.dtype().ok_or_else(|| {
        let stored = info.dtype_name();
        file.invalid(format!(
            "stores `{name}` as {stored}, which cannot be loaded; use an f32, f16, bf16 or fp8 release"
        ))
    })
}

/// A checkpoint's integers are indices or packed codes, which a float would spoil.
fn converts(tensor: &Wanted<'_>, dtype: DType) -> bool {
    tensor.dtype != dtype && tensor.dtype.is_float()
}

fn bytes_of(tensors: &[Wanted<'_>]) -> usize {
    tensors.iter().map(|tensor| tensor.info.byte_len()).sum()
}

fn batches<'a, 'f>(tensors: &'a [Wanted<'f>]) -> impl Iterator<Item = &'a [Wanted<'f>]> {
    let mut bytes = 0;
    tensors.chunk_by(move |last, next| {
        bytes += last.info.byte_len();
        let fits = bytes + next.info.byte_len() <= CONVERSION_BATCH;
        bytes = if fits { bytes } else { 0 };
        fits
    })
}

/// Reads the part of a slab that starts at `offset` straight into `out`, which is pinned. Padding is left as it is.
fn read_window(file: &WeightFile, wanted: &[Wanted<'_>], slab: &Slab, offset: usize, out: &mut [u8]) -> Result<()> {
    let end = offset + out.len();
    let first = slab.members.partition_point(|&(index, at)| at + wanted[index].info.byte_len() <= offset);
    for &(index, at) in slab.members[first..].iter().take_while(|&&(_, at)| at < end) {
        let Wanted { name, info, .. } = &wanted[index];
        let (from, to) = (at.max(offset), end.min(at + info.byte_len()));
        file.read_part(name, info, from - at, &mut out[from - offset..to - offset])?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ALIGNMENT, DeviceOptions};

    #[test]
    fn tensors_that_share_an_upload_have_aligned_addresses() {
        let header = br#"{"a":{"dtype":"U8","shape":[3],"data_offsets":[0,3]},
            "b":{"dtype":"F16","shape":[1],"data_offsets":[3,5]},"c":{"dtype":"F32","shape":[1],"data_offsets":[5,9]}}"#;
        let bytes = [&(header.len() as u64).to_le_bytes()[..], header, &[0; 9]].concat();
        let file = WeightFile::from_memory("odd", bytes).unwrap();
        let device = Device::open(DeviceOptions::new().device("sim:gfx1100".parse().unwrap())).unwrap();
        let loaded = device.load_weights(&file, file.names(), LoadOptions::new()).unwrap();
        let first = loaded["a"].address();
        assert!(first.is_multiple_of(ALIGNMENT as u64));
        assert_eq!(["b", "c"].map(|name| loaded[name].address() - first), [256, 512]);
    }
}
