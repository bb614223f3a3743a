//! The storage: what it holds, and how it is read and written.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use roctane::{Activation, Interpolation, Norm, Resize, Tensor};

use super::conv::Filters;
use super::scores::Scores;
use super::{RocmDevice, WeightScope, dtype, layout};
use crate::{DType, Layout, Result};

/// The elements of a storage are those of a tensor in row-major order, however that lies in memory.
#[derive(Clone)]
pub(super) enum Contents {
    Ready(Tensor),
    /// Images, once a GroupNorm and an activation have been applied.
    Normalized(Tensor, Norm, Activation),
    /// Images, once each pixel has been repeated down and across.
    Doubled(Tensor),
    Scores(Scores),
}

impl Contents {
    pub(super) fn shape(&self) -> Vec<usize> {
        match self {
            Self::Ready(tensor) | Self::Normalized(tensor, ..) => tensor.shape().to_vec(),
            Self::Doubled(images) => images.shape().iter().zip([1, 1, 2, 2]).map(|(n, factor)| n * factor).collect(),
            Self::Scores(scores) => scores.shape(),
        }
    }

    fn finish(&mut self, device: &roctane::Device) -> Result<&mut Tensor> {
        loop {
            *self = Self::Ready(match self {
                Self::Ready(tensor) => return Ok(tensor),
                Self::Normalized(images, norm, activation) => device.normalize(images, norm, *activation)?,
                Self::Scores(scores) => scores.finish(device)?,
                Self::Doubled(images) => {
                    let sizes = [2, 3].map(|axis| Resize::new(2 * images.shape()[axis], Interpolation::Nearest));
                    device.interpolate(images, &sizes)?
                }
            });
        }
    }
}

/// The elements of Candle tensors on a [`RocmDevice`].
pub struct RocmStorage {
    pub(super) device: RocmDevice,
    pub(super) dtype: DType,
    contents: Mutex<Contents>,
    /// It was made in a [`WeightScope`], and so what is kept with it counts as weights too.
    pub(super) is_weight: bool,
    /// No other storage has it, and each write changes it.
    pub(super) version: u64,
    pub(super) filters: Filters,
}

fn next_version() -> u64 {
    static VERSIONS: AtomicU64 = AtomicU64::new(0);
    VERSIONS.fetch_add(1, Relaxed)
}

impl RocmStorage {
    pub(super) fn new(device: &RocmDevice, dtype: DType, contents: Contents) -> Self {
        Self {
            device: device.clone(),
            dtype,
            contents: Mutex::new(contents),
            is_weight: WeightScope::is_entered(),
            version: next_version(),
            filters: Filters::default(),
        }
    }

    /// The elements that `layout` describes, to be read.
    ///
    /// The view's strides may differ from the layout's. [`roctane::Device::contiguous`] makes it row-major.
    pub fn view(&self, layout: &Layout) -> Result<Tensor> {
        dtype::native(self.dtype)?;
        let (device, mut contents) = (self.device.handle(self.is_weight), self.contents.lock());
        let tensor = contents.finish(device)?;
        if let Some(view) = layout::view(tensor, layout) {
            return Ok(view?);
        }
        *tensor = device.contiguous(tensor)?;
        Ok(tensor.strided(layout.start_offset(), layout.dims(), layout.stride())?)
    }

    /// As [`view`](Self::view), to be written. Take it once for each write, and drop it afterwards.
    pub fn view_mut(&mut self, layout: &Layout) -> Result<Tensor> {
        self.note_write();
        let device = self.device.handle(self.is_weight);
        let tensor = self.contents.get_mut().finish(device)?;
        // Any other layout might repeat elements.
        if tensor.is_shared() || !(tensor.is_contiguous() || layout::is_channels_last(tensor)) {
            let own = device.empty_like(tensor, tensor.dtype())?;
            device.copy(tensor, &own)?;
            *tensor = own;
        }
        self.view(layout)
    }

    /// Makes `images` the whole of this storage, if they can take its shape and then lie channels last.
    pub(super) fn adopt(&mut self, images: &Tensor) -> bool {
        let reshaped = images.reshape(&self.contents.get_mut().shape()).ok().filter(layout::is_channels_last);
        let Some(images) = reshaped.filter(|_| !self.is_weight) else { return false };
        self.note_write();
        *self.contents.get_mut() = Contents::Ready(images);
        true
    }

    fn note_write(&mut self) {
        (self.version, self.filters) = (next_version(), Filters::default());
    }

    /// What it holds, with nothing finished, if `layout` is all of that.
    pub(super) fn whole(&self, layout: &Layout) -> Option<Contents> {
        let contents = self.contents.lock();
        layout::is_whole(layout, contents.shape().iter().product()).then(|| contents.clone())
    }

    /// The waiting scores, if `layout` is all of them with their own rows and columns.
    pub(super) fn scores(&self, layout: &Layout) -> Option<Scores> {
        let Contents::Scores(scores) = &*self.contents.lock() else { return None };
        let shape = scores.shape();
        let same =
            layout::is_whole(layout, shape.iter().product()) && layout.dims().ends_with(&shape[shape.len() - 2..]);
        same.then(|| scores.clone())
    }

    /// Every element.
    pub(super) fn all(&self) -> Result<Tensor> {
        Ok(self.contents.lock().finish(self.device.handle(self.is_weight))?.clone())
    }

    /// Another storage of this device and type.
    pub(super) fn holding(&self, contents: Contents) -> Self {
        Self::new(&self.device, self.dtype, contents)
    }

    pub(crate) fn to_device(&self, device: &RocmDevice) -> Result<Self> {
        Ok(Self::new(device, self.dtype, Contents::Ready(self.all()?.to_device(device.runtime())?)))
    }
}

impl fmt::Debug for RocmStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RocmStorage({:?}, {:?}, {:?})", self.contents.lock().shape(), self.dtype, self.device)
    }
}
