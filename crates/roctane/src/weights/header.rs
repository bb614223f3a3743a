//! What the header of a weight file says, whatever its format, and the checks that the formats share.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::size::MIB;
use crate::tensor::byte_len;
use crate::{BlockFormat, DType};

/// Safetensors' own bound. The largest real headers are a few MiB.
pub(super) const MAX_HEADER: u64 = 100 * MIB as u64;
pub(super) const MAX_RANK: usize = 16;
/// For the binary formats, in which a tensor's entry can be a few bytes.
pub(super) const MAX_TENSORS: usize = 1 << 18;

/// How a tensor's values lie in the file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Order {
    RowMajor,
    /// Each axis's step, in elements.
    Strided(Vec<usize>),
    Blocks(BlockFormat),
    /// Not even its size is known. It keeps no other tensor from being read.
    Unknown,
}

/// What the header says of one tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WeightInfo {
    pub(super) dtype_name: String,
    pub(super) shape: Vec<usize>,
    /// From the start of the file. A strided tensor's is as long as its row-major copy.
    pub(super) range: Range<u64>,
    pub(super) order: Order,
}

impl WeightInfo {
    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type, unless it is one that the runtime does not have.
    pub fn dtype(&self) -> Option<DType> {
        Some(match self.dtype_name.as_str() {
            "F32" => DType::F32,
            "F16" => DType::F16,
            "BF16" => DType::BF16,
            "F64" => DType::F64,
            "U8" => DType::U8,
            "I8" => DType::I8,
            "U16" => DType::U16,
            "I16" => DType::I16,
            "U32" => DType::U32,
            "I32" => DType::I32,
            "U64" => DType::U64,
            "I64" => DType::I64,
            "F8_E4M3" => DType::F8E4M3,
            "F8_E5M2" => DType::F8E5M2,
            _ => return None,
        })
    }

    /// The format of a quantized GGUF tensor, which has no [`dtype`](Self::dtype). Its blocks run over its values in
    /// row-major order.
    pub fn block_format(&self) -> Option<BlockFormat> {
        if let Order::Blocks(format) = self.order { Some(format) } else { None }
    }

    /// The element type as safetensors or GGUF names it, such as `BF16`, `I64` or `Q4_K`.
    pub fn dtype_name(&self) -> &str {
        &self.dtype_name
    }

    /// The bytes that it takes in the file.
    pub fn byte_len(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub tensors: BTreeMap<String, WeightInfo>,
    pub metadata: BTreeMap<String, String>,
}

pub(super) fn damaged(problem: String) -> String {
    format!("has a damaged header: {problem}; download it again")
}

pub(super) fn truncated(needed: u64, file_len: u64, first_cut: Option<&str>) -> String {
    let cut = first_cut.map(|name| format!(" at `{name}`")).unwrap_or_default();
    format!("is truncated{cut}: its header describes {needed} bytes, but it has {file_len}; download it again")
}

impl Header {
    /// Adds a tensor. An error, here and below, is the rest of a sentence about the file.
    pub fn insert(&mut self, name: String, info: WeightInfo) -> Result<(), String> {
        if self.tensors.len() == MAX_TENSORS {
            return Err(format!("is past the limit of {MAX_TENSORS} tensors"));
        }
        if self.tensors.contains_key(&name) {
            return Err(damaged(format!("`{name}` is listed twice")));
        }
        self.tensors.insert(name, info);
        Ok(())
    }

    /// Checks tensors whose ranges count from `data_start`, and makes those count from the start of the file.
    pub fn place(mut self, data_start: u64, file_len: u64) -> Result<Self, String> {
        let mut needed = data_start;
        for (name, info) in &mut self.tensors {
            info.range = place(info, data_start).map_err(|problem| damaged(format!("`{name}` {problem}")))?;
            needed = needed.max(info.range.end);
        }
        if needed > file_len {
            let cut = self.tensors.iter().filter(|(_, info)| info.range.end > file_len);
            let first = cut.min_by_key(|(_, info)| info.range.start).map(|(name, _)| name.as_str());
            return Err(truncated(needed, file_len, first));
        }
        // With no overlap, loading a file never takes more memory than its length.
        let mut stored: Vec<_> = self.tensors.iter().filter(|(_, info)| !info.range.is_empty()).collect();
        stored.sort_by_key(|(_, info)| info.range.start);
        if let Some(pair) = stored.windows(2).find(|pair| pair[0].1.range.end > pair[1].1.range.start) {
            return Err(damaged(format!("`{}` and `{}` overlap", pair[0].0, pair[1].0)));
        }
        Ok(self)
    }
}

/// Checks one entry, and turns its offsets into the file's.
fn place(info: &WeightInfo, data_start: u64) -> Result<Range<u64>, String> {
    let Range { start, end } = info.range;
    if start > end || end.checked_add(data_start).is_none() {
        return Err(format!("has the impossible offsets {start} to {end}"));
    }
    if info.shape.len() > MAX_RANK {
        return Err(format!("has {} axes, past the limit of {MAX_RANK}", info.shape.len()));
    }
    let (shape, name) = (&info.shape, &info.dtype_name);
    match byte_len(shape, info.dtype().unwrap_or(DType::U8)) {
        Err(_) => Err(format!("has the impossible shape {shape:?}")),
        Ok(bytes) if info.dtype().is_some() && bytes as u64 != end - start => {
            Err(format!("is {shape:?} of {name}, which takes {bytes} bytes, but has {}", end - start))
        }
        Ok(_) => Ok(data_start + start..data_start + end),
    }
}
