//! The device, and Candle's constructors on it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use roctane::lazy::{Graph, Value};
use roctane::{DeviceOptions, Selector};

use super::{RocmStorage, dtype};
use crate::backend::{BackendDevice, BackendStorage};
use crate::op::BackpropOp;
use crate::{CpuStorage, DType, Device, DeviceLocation, Result, Shape, Storage, Tensor, WithDType};

/// The one that Candle's CUDA device starts with.
const FIRST_SEED: u64 = 299_792_458;

/// Candle takes two devices with one location to be the same, so they must share their memory and their queue.
static OPEN: Mutex<BTreeMap<usize, Weak<Handles>>> = Mutex::new(BTreeMap::new());

struct Handles {
    graph: Graph,
    ordinal: usize,
}

impl Handles {
    fn new(device: roctane::Device, ordinal: usize) -> Arc<Self> {
        Arc::new(Self { graph: Graph::new(device), ordinal })
    }
}

/// A Roctane device as Candle's. It is cheap to clone, and clones share their random numbers.
#[derive(Clone)]
pub struct RocmDevice {
    handles: Arc<Handles>,
    /// The seed, and how many tensors have been drawn from it.
    random: Arc<Mutex<(u64, u64)>>,
}

impl RocmDevice {
    /// Opens a device of its own, with an allocator, a budget and a convolution policy chosen in code.
    pub fn open(options: DeviceOptions) -> Result<Self> {
        Ok(roctane::Device::open(options)?.into())
    }

    pub(super) fn shared(ordinal: usize) -> roctane::Result<Self> {
        let mut open = OPEN.lock();
        let handles = match open.get(&ordinal).and_then(Weak::upgrade) {
            Some(handles) => handles,
            None => Handles::new(roctane::Device::open(DeviceOptions::new().ordinal(ordinal))?, ordinal),
        };
        open.insert(ordinal, Arc::downgrade(&handles));
        Ok(Self::with(handles))
    }

    fn with(handles: Arc<Handles>) -> Self {
        Self { handles, random: Arc::new(Mutex::new((FIRST_SEED, 0))) }
    }

    /// The runtime's device, for its ops, its memory figures and kernels of your own.
    ///
    /// It knows nothing of Candle's ops that still wait. Candle's own `synchronize` runs those.
    pub fn runtime(&self) -> &roctane::Device {
        self.graph().device()
    }

    #[doc(hidden)]
    pub fn graph(&self) -> &Graph {
        &self.handles.graph
    }

    /// A runtime tensor of this device as what `rocm_fwd` returns. Nothing is copied.
    pub fn storage(&self, tensor: roctane::Tensor) -> Result<(RocmStorage, Shape)> {
        let shape = Shape::from_dims(tensor.shape());
        Ok((self.hold(self.graph().hold(tensor))?, shape))
    }

    /// A runtime tensor of this device as Candle's. Nothing is copied.
    pub fn tensor(&self, tensor: roctane::Tensor) -> Result<Tensor> {
        let (storage, shape) = self.storage(tensor)?;
        Ok(storage.into_tensor(shape))
    }

    /// Candle's tensor as the runtime's, to be read, as [`RocmStorage::view`] gives it.
    pub fn view(&self, tensor: &Tensor) -> Result<roctane::Tensor> {
        self.with_storage(tensor, |storage| storage.view(tensor.layout()))
    }

    #[doc(hidden)]
    pub fn value(&self, tensor: &Tensor) -> Result<Value> {
        self.with_storage(tensor, |storage| storage.value(tensor.layout()))
    }

    #[doc(hidden)]
    pub fn tensor_of(&self, value: Value) -> Result<Tensor> {
        let shape = Shape::from_dims(value.shape());
        Ok(self.hold(Ok(value))?.into_tensor(shape))
    }

    fn with_storage<T>(&self, tensor: &Tensor, read: impl FnOnce(&RocmStorage) -> Result<T>) -> Result<T> {
        match &*tensor.storage() {
            Storage::Rocm(storage) => read(storage),
            _ => crate::bail!("expected a tensor on {self:?}, but it is on {:?}; move it there", tensor.device()),
        }
    }

    #[doc(hidden)]
    pub fn hold(&self, result: roctane::Result<Value>) -> Result<RocmStorage> {
        let all = result?;
        let Some(dtype) = dtype::candle(all.dtype()) else {
            crate::bail!("Candle has no type {}; cast the tensor first", all.dtype())
        };
        Ok(RocmStorage { device: self.clone(), dtype, all })
    }

    pub(super) fn eager(
        &self,
        op: impl Fn(&roctane::Device) -> roctane::Result<roctane::Tensor>,
    ) -> Result<RocmStorage> {
        self.hold(self.graph().eager(op))
    }

    pub(crate) fn upload(&self, bytes: &[u8], dtype: DType) -> Result<RocmStorage> {
        let native = dtype::native(dtype).unwrap_or(roctane::DType::U8);
        let all = self.graph().upload(bytes, &[bytes.len() / native.size()], native)?;
        Ok(RocmStorage { device: self.clone(), dtype, all })
    }

    /// The runtime's generator hashes its seed, so an odd step keeps the draws of neighbouring seeds apart.
    fn next_seed(&self) -> u64 {
        let (seed, drawn) = &mut *self.random.lock();
        *drawn += 1;
        seed.wrapping_add(drawn.wrapping_mul(0xd134_2543_de82_ef95))
    }
}

impl RocmStorage {
    pub(super) fn into_tensor(self, shape: impl Into<Shape>) -> Tensor {
        Tensor::from_storage(Storage::Rocm(self), shape, BackpropOp::none(), false)
    }
}

impl From<roctane::Device> for RocmDevice {
    fn from(device: roctane::Device) -> Self {
        let ordinal = match *device.selector() {
            Selector::Rocm(index) | Selector::Cuda(index) => index,
            _ => 0,
        };
        Self::with(Handles::new(device, ordinal))
    }
}

impl From<RocmDevice> for Device {
    fn from(device: RocmDevice) -> Self {
        Self::Rocm(device)
    }
}

impl fmt::Debug for RocmDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RocmDevice({})", self.runtime())
    }
}

impl BackendDevice for RocmDevice {
    type Storage = RocmStorage;

    fn new(ordinal: usize) -> Result<Self> {
        Ok(Self::shared(ordinal)?)
    }

    fn location(&self) -> DeviceLocation {
        DeviceLocation::Rocm { gpu_id: self.handles.ordinal }
    }

    fn same_device(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.handles, &other.handles)
    }

    fn zeros_impl(&self, shape: &Shape, dtype: DType) -> Result<RocmStorage> {
        self.hold(self.graph().full(shape.dims(), 0, dtype::native(dtype)?))
    }

    unsafe fn alloc_uninit(&self, shape: &Shape, dtype: DType) -> Result<RocmStorage> {
        self.hold(self.graph().empty(shape.dims(), dtype::native(dtype)?))
    }

    fn storage_from_slice<T: WithDType>(&self, values: &[T]) -> Result<RocmStorage> {
        self.upload(dtype::bytes(values), T::DTYPE)
    }

    fn storage_from_cpu_storage(&self, storage: &CpuStorage) -> Result<RocmStorage> {
        self.upload(dtype::host_bytes(storage), storage.dtype())
    }

    fn storage_from_cpu_storage_owned(&self, storage: CpuStorage) -> Result<RocmStorage> {
        self.storage_from_cpu_storage(&storage)
    }

    fn rand_uniform(&self, shape: &Shape, dtype: DType, low: f64, high: f64) -> Result<RocmStorage> {
        let (seed, dtype) = (self.next_seed(), dtype::native(dtype)?);
        self.eager(|runtime| runtime.uniform(shape.dims(), low, high, seed, dtype))
    }

    fn rand_normal(&self, shape: &Shape, dtype: DType, mean: f64, deviation: f64) -> Result<RocmStorage> {
        let (seed, dtype) = (self.next_seed(), dtype::native(dtype)?);
        self.eager(|runtime| runtime.normal(shape.dims(), mean, deviation, seed, dtype))
    }

    fn set_seed(&self, seed: u64) -> Result<()> {
        *self.random.lock() = (seed, 0);
        Ok(())
    }

    fn get_current_seed(&self) -> Result<u64> {
        Ok(self.random.lock().0)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(self.graph().synchronize()?)
    }
}
