//! Quantized tensors, which stay in their blocks on the device.
//!
//! Making blocks out of floats is done on the host, by Candle's own code, as on its other GPU devices.

use roctane::lazy::{Blocks, Pointwise, Side, Value};
use roctane::{BlockFormat, DType as Native};

use super::{RocmDevice, RocmStorage, WeightScope};
use crate::backend::BackendStorage;
use crate::quantized::{GgmlDType, GgmlType, QStorage, QuantizedType};
use crate::{CpuStorage, Layout, Result, Shape, Tensor};

/// The blocks of a `QTensor` on a [`RocmDevice`]. They count as weights.
pub struct QRocmStorage {
    device: RocmDevice,
    dtype: GgmlDType,
    /// Bytes, or floats for the types that have no blocks.
    stored: Value,
    /// What LoRAs add to blocks.
    side: Option<Side>,
}

enum Encoding {
    Floats(Native),
    Blocks(BlockFormat),
}

fn encoding(dtype: GgmlDType) -> Encoding {
    Encoding::Blocks(match dtype {
        GgmlDType::F32 => return Encoding::Floats(Native::F32),
        GgmlDType::F16 => return Encoding::Floats(Native::F16),
        GgmlDType::BF16 => return Encoding::Floats(Native::BF16),
        GgmlDType::Q4_0 => BlockFormat::Q4_0,
        GgmlDType::Q4_1 => BlockFormat::Q4_1,
        GgmlDType::Q5_0 => BlockFormat::Q5_0,
        GgmlDType::Q5_1 => BlockFormat::Q5_1,
        GgmlDType::Q8_0 => BlockFormat::Q8_0,
        GgmlDType::Q8_1 => BlockFormat::Q8_1,
        GgmlDType::Q2K => BlockFormat::Q2K,
        GgmlDType::Q3K => BlockFormat::Q3K,
        GgmlDType::Q4K => BlockFormat::Q4K,
        GgmlDType::Q5K => BlockFormat::Q5K,
        GgmlDType::Q6K => BlockFormat::Q6K,
        GgmlDType::Q8K => BlockFormat::Q8K,
    })
}

fn stored_type(dtype: GgmlDType) -> Native {
    match encoding(dtype) {
        Encoding::Floats(stored) => stored,
        Encoding::Blocks(_) => Native::U8,
    }
}

pub(crate) fn load_quantized<T: GgmlType>(device: &RocmDevice, blocks: &[T]) -> Result<QStorage> {
    // SAFETY: the slice is this long, and Candle asserts that its blocks have no padding.
    let bytes = unsafe { std::slice::from_raw_parts(blocks.as_ptr().cast(), size_of_val(blocks)) };
    Ok(QStorage::Rocm(QRocmStorage::upload(device, T::DTYPE, bytes)?))
}

impl QRocmStorage {
    fn upload(device: &RocmDevice, dtype: GgmlDType, bytes: &[u8]) -> Result<Self> {
        let (_scope, stored) = (WeightScope::enter(), stored_type(dtype));
        let shape = [bytes.len() / stored.size()];
        let stored = device.graph().eager(|runtime| runtime.tensor_from_bytes(bytes, &shape, stored))?;
        Ok(Self { device: device.clone(), dtype, stored, side: None })
    }

    pub(crate) fn zeros(device: &RocmDevice, elements: usize, dtype: GgmlDType) -> Result<Self> {
        let (_scope, stored) = (WeightScope::enter(), stored_type(dtype));
        let shape = [elements.div_ceil(dtype.block_size()) * dtype.type_size() / stored.size()];
        let stored = device.graph().eager(|runtime| runtime.zeros(&shape, stored))?;
        Ok(Self { device: device.clone(), dtype, stored, side: None })
    }

    pub(crate) fn dtype(&self) -> GgmlDType {
        self.dtype
    }

    pub(crate) fn device(&self) -> &RocmDevice {
        &self.device
    }

    pub(crate) fn storage_size_in_bytes(&self) -> usize {
        self.stored.len() * self.stored.dtype().size()
    }

    pub(crate) fn data(&self) -> Result<Vec<u8>> {
        if self.side.is_some() {
            crate::bail!("these blocks have a LoRA beside them, which their bytes would lose; dequantize them instead")
        }
        Ok(self.device.graph().read(&self.stored)?.reinterpret(Native::U8)?.to_vec()?)
    }

    pub(crate) fn quantize(&mut self, source: &RocmStorage) -> Result<()> {
        self.quantize_onto(&source.to_cpu_storage()?)
    }

    pub(crate) fn quantize_imatrix(&mut self, source: &RocmStorage, importance: &[f32], row: usize) -> Result<()> {
        self.quantize_imatrix_onto(&source.to_cpu_storage()?, importance, row)
    }

    pub(crate) fn quantize_onto(&mut self, source: &CpuStorage) -> Result<()> {
        self.fill(source, |blocks, values| blocks.from_float(values))
    }

    pub(crate) fn quantize_imatrix_onto(&mut self, source: &CpuStorage, importance: &[f32], row: usize) -> Result<()> {
        self.fill(source, |blocks, values| blocks.from_float_imatrix(values, importance, row))
    }

    fn fill(&mut self, source: &CpuStorage, encode: impl FnOnce(&mut dyn QuantizedType, &[f32])) -> Result<()> {
        let values = source.as_slice()?;
        let count = self.storage_size_in_bytes() / self.dtype.type_size() * self.dtype.block_size();
        // Candle passes a tensor's whole storage and not its layout, so a part of one cannot be found.
        if values.len() != count {
            crate::bail!(
                "cannot quantize {count} of a storage's {} values; call `force_contiguous` first",
                values.len()
            )
        }
        let mut blocks = self.dtype.cpu_zeros(count);
        encode(&mut *blocks, values);
        // SAFETY: that is the address and the size of `blocks`, which outlives the upload.
        let bytes = unsafe { std::slice::from_raw_parts(blocks.as_ptr(), blocks.storage_size_in_bytes()) };
        *self = Self::upload(&self.device, self.dtype, bytes)?;
        Ok(())
    }

    fn blocks<'a>(&'a self, format: BlockFormat, shape: &'a [usize]) -> Blocks<'a> {
        Blocks { bytes: &self.stored, format, shape, side: self.side.as_ref() }
    }

    /// Gives the tensor `name` of a GGUF file this thread's LoRAs.
    pub(crate) fn adapt(&mut self, name: &str, shape: &Shape) -> Result<()> {
        let (graph, shape) = (self.device.graph(), shape.dims());
        match encoding(self.dtype) {
            Encoding::Blocks(format) => self.side = graph.side_of(name, self.blocks(format, shape))?,
            Encoding::Floats(_) => {
                if let Some(merged) = graph.adapted(name, &graph.reshape(&self.stored, shape)?, true)? {
                    self.stored = graph.reshape(&merged, &[merged.len()])?;
                }
            }
        }
        Ok(())
    }

    /// Its floats in `dtype`.
    fn floats(&self, shape: &[usize], dtype: Native) -> roctane::Result<Value> {
        let graph = self.device.graph();
        graph.pointwise(Pointwise::Cast(dtype), &[(&graph.reshape(&self.stored, shape)?).into()])
    }

    /// Its values in f32, which count as weights.
    pub(crate) fn values(&self, shape: &Shape) -> Result<Tensor> {
        Ok(self.widened(shape.dims())?.into_tensor(shape))
    }

    fn widened(&self, shape: &[usize]) -> Result<RocmStorage> {
        let _scope = WeightScope::enter();
        self.device.hold(match encoding(self.dtype) {
            Encoding::Floats(_) => self.floats(shape, Native::F32),
            Encoding::Blocks(format) => self.device.graph().dequantize(self.blocks(format, shape)),
        })
    }

    pub(crate) fn dequantize(&self, elements: usize) -> Result<RocmStorage> {
        self.widened(&[elements])
    }

    pub(crate) fn embedding(
        &self,
        rows: usize,
        depth: usize,
        ids: &RocmStorage,
        layout: &Layout,
    ) -> Result<RocmStorage> {
        let graph = self.device.graph();
        let table = match encoding(self.dtype) {
            Encoding::Floats(_) => graph.reshape(&self.stored, &[rows, depth])?,
            Encoding::Blocks(format) => graph.dequantize(self.blocks(format, &[rows, depth]))?,
        };
        let chosen = graph.index_select(&table, 0, (&ids.read(layout)?).into())?;
        self.device.hold(match chosen.dtype() {
            Native::F32 => Ok(chosen),
            _ => graph.pointwise(Pointwise::Cast(Native::F32), &[(&chosen).into()]),
        })
    }

    pub(crate) fn fwd(&self, shape: &Shape, input: &RocmStorage, layout: &Layout) -> Result<(RocmStorage, Shape)> {
        let (graph, rows, (count, depth)) = (self.device.graph(), input.value(layout)?, shape.dims2()?);
        let Some((_, outer)) = layout.dims().split_last().filter(|(last, _)| **last == depth) else {
            crate::bail!("an input of {:?} does not multiply a quantized matrix of {shape:?}", layout.shape())
        };
        let product = match encoding(self.dtype) {
            Encoding::Floats(_) => {
                let matrix = self.floats(shape.dims(), rows.dtype())?.permute(&[1, 0])?;
                graph.matmul(&graph.reshape(&rows, &[outer.iter().product(), depth])?, &matrix)
            }
            Encoding::Blocks(format) => graph.quantized_matmul(&rows, self.blocks(format, shape.dims())),
        };
        Ok((self.device.hold(product)?, [outer, &[count]].concat().into()))
    }

    /// `[batch, 1 or picks, depth]` times the experts that `[batch, picks]` ids choose.
    pub(crate) fn experts(&self, shape: &Shape, input: &Tensor, ids: &Tensor) -> Result<Tensor> {
        let ((experts, count, depth), (batch, picks)) = (shape.dims3()?, ids.dims2()?);
        let Encoding::Blocks(format) = encoding(self.dtype) else {
            crate::bail!("indexed_moe_forward takes quantized experts, not {:?}", self.dtype)
        };
        let read = |tensor: Tensor| Result::Ok(self.device.graph().read(&self.device.value(&tensor)?)?);
        let (rows, ids) = (read(input.broadcast_as((batch, picks, depth))?.flatten_to(1)?)?, read(ids.flatten_all()?)?);
        let lines = [experts, count, depth / format.values() * format.bytes()];
        let blocks = self.device.graph().read(&self.stored)?.reshape(&lines)?;
        let product = self.device.runtime().quantized_matmul_chosen(&rows, &blocks, format, &ids)?;
        self.device.tensor(product.reshape(&[batch, picks, count])?)
    }
}
