//! Burn's backend traits on Roctane. Programs reach it through `Device::rocm`, and `roctane-burn` has the extras.
//!
//! - Burn's ops return no `Result`, so an op that fails gives a tensor that has its shape and holds the failure. Reading
//!   it, or anything made from it, gives the cause; so does the same thread's next sync or read.
//! - An op that the runtime's lazy graph has a node for is recorded there, and fusing it is the graph's business. Any
//!   other reads its operands and runs at once.

mod distributed;
mod dtype;
mod failure;
mod gpu;
mod ops;
mod primitive;
mod quantized;

use burn_backend::ops::TransactionOps;
use burn_backend::{
    Backend, BackendTypes, DType, DTypeUsage, DTypeUsageSet, ExecutionError, GraphUnsupported, MemoryPoolUsage,
};
use cubecl::Device;
pub use failure::Failure;
pub use gpu::Gpu;
pub use primitive::Primitive;
pub use quantized::Quantized;

/// The backend.
#[derive(Debug, Clone, Copy, Default)]
pub struct Roctane;

impl BackendTypes for Roctane {
    type Device = Device;
    type FloatTensorPrimitive = Primitive;
    type IntTensorPrimitive = Primitive;
    type BoolTensorPrimitive = Primitive;
    type QuantizedTensorPrimitive = Quantized;
    type GraphPrimitive = GraphUnsupported;
}

impl Backend for Roctane {
    fn name(_: &Device) -> String {
        "roctane".into()
    }

    fn seed(device: &Device, seed: u64) {
        Gpu::of(device).seed(seed);
    }

    fn sync(device: &Device) -> Result<(), ExecutionError> {
        let gpu = Gpu::of(device);
        Ok(gpu.observe(|_| Ok(gpu.graph()?.synchronize()?))?)
    }

    fn flush(device: &Device) -> Result<(), ExecutionError> {
        let gpu = Gpu::of(device);
        Ok(gpu.observe(|_| Ok(gpu.graph()?.flush()?))?)
    }

    fn memory_persistent_allocations<Output: Send, Input: Send, Func: Fn(Input) -> Output + Send>(
        _: &Device,
        input: Input,
        func: Func,
    ) -> Output {
        let _scope = roctane::lazy::WeightScope::enter();
        func(input)
    }

    fn memory_cleanup(device: &Device) {
        let gpu = Gpu::of(device);
        if let Some(graph) = gpu.opened() {
            let _ = gpu.noting(|graph| Ok(graph.flush()?));
            graph.device().release_cache();
        }
    }

    fn memory_pool_usage(device: &Device) -> Option<MemoryPoolUsage> {
        let memory = Gpu::of(device).runtime().ok()?.memory();
        Some(MemoryPoolUsage {
            bytes_in_use: (memory.in_use + memory.weights) as u64,
            bytes_reserved: (memory.reserved + memory.weights) as u64,
            ..MemoryPoolUsage::default()
        })
    }

    fn dtype_usage(_: &Device, dtype: DType) -> DTypeUsageSet {
        match dtype {
            DType::QFloat(scheme) if !quantized::is_supported(&scheme) => DTypeUsageSet::empty(),
            DType::F16 | DType::BF16 => DTypeUsage::general() | DTypeUsage::Accelerated,
            _ => DTypeUsage::general(),
        }
    }

    fn device_count(_: u16) -> usize {
        gpu::roctane_burn_device_count()
    }
}

/// The first read waits for the device, and the others then have nothing to wait for.
impl TransactionOps<Self> for Roctane {}
