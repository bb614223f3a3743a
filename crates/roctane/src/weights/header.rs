//! The safetensors header: parsing, validation, and naming what a file is instead.
//!
//! The `safetensors` crate needs the whole file in memory and refuses a file for one dtype that it does not know.
//! Neither will do for a checkpoint of which a few tensors are wanted.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess};

use crate::size::MIB;
use crate::tensor::byte_len;
use crate::{ByteSize, DType};

/// The format's own bound. The largest real headers are a few MiB.
const MAX_HEADER: u64 = 100 * MIB as u64;
const MAX_RANK: usize = 16;

/// What the header says of one tensor.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WeightInfo {
    dtype_name: String,
    shape: Vec<usize>,
    /// From the start of the file.
    pub(super) range: Range<u64>,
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

    /// The element type as the file names it, such as `BF16` or `I64`.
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

/// The length of the header, from a file's first bytes. An error is the rest of a sentence about the file.
pub(super) fn header_len(start: &[u8], file_len: u64) -> Result<usize, String> {
    let claimed = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_object = start.get(8..).is_some_and(|rest| rest.trim_ascii_start().starts_with(b"{"));
    match claimed {
        Some(len) if opens_object && len <= MAX_HEADER && len <= file_len - 8 => Ok(len as usize),
        Some(len) if opens_object && len <= MAX_HEADER => Err(truncated(len + 8, file_len)),
        _ => Err(match (identify(start), claimed) {
            (Some(problem), _) => problem.to_owned(),
            (None, Some(len)) if opens_object => format!(
                "claims a header of {len} bytes, past the limit of {}; it is damaged, so download it again",
                ByteSize(MAX_HEADER as usize)
            ),
            (None, None) => {
                format!("is only {file_len} bytes long, too short for a safetensors file; download it again")
            }
            (None, Some(_)) => "is not a safetensors file: it has no header".to_owned(),
        }),
    }
}

/// Names the things that people commonly have in place of weights.
fn identify(start: &[u8]) -> Option<&'static str> {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    Some(match start {
        [] => "is empty; download it again",
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            "is a PyTorch pickle or a zip archive, which is never opened because a pickle can run code; convert it \
             in Python with `d = torch.load(PATH, 'cpu', weights_only=True); \
             safetensors.torch.save_file(d.get('state_dict', d), NEW)`"
        }
        [b'G', b'G', b'U', b'F', ..] => "is a GGUF file; use the model's safetensors release",
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        _ if text.starts_with(b"<") && start.iter().take(8).all(|&byte| byte != 0) => {
            "is an HTML page, not a safetensors file; download it again from the file's direct link"
        }
        _ => return None,
    })
}

fn truncated(needed: u64, file_len: u64) -> String {
    format!("is truncated: its header describes {needed} bytes, but it has {file_len}; download it again")
}

/// Parses and checks the JSON that follows the length. An error is the rest of a sentence about the file.
pub(super) fn parse(json: &[u8], file_len: u64) -> Result<Header, String> {
    let damaged = |problem: String| format!("has a damaged header: {problem}; download it again");
    let mut header: Header = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    let data_start = 8 + json.len() as u64;
    let mut needed = data_start;
    for (name, info) in &mut header.tensors {
        info.range = place(info, data_start).map_err(|problem| damaged(format!("`{name}` {problem}")))?;
        needed = needed.max(info.range.end);
    }
    if needed > file_len {
        return Err(truncated(needed, file_len));
    }
    // With no overlap, loading a file never takes more memory than its length.
    let mut stored: Vec<_> = header.tensors.iter().filter(|(_, info)| !info.range.is_empty()).collect();
    stored.sort_by_key(|(_, info)| info.range.start);
    if let Some(pair) = stored.windows(2).find(|pair| pair[0].1.range.end > pair[1].1.range.start) {
        return Err(damaged(format!("`{}` and `{}` overlap", pair[0].0, pair[1].0)));
    }
    Ok(header)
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

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> de::Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                // The format asks for strings, but some writers put numbers and nulls here.
                let values = map.next_value::<Option<BTreeMap<String, serde_json::Value>>>()?.unwrap_or_default();
                let text = |value: serde_json::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                self.metadata.extend(values.into_iter().map(|(key, value)| (key, text(value))));
                continue;
            }
            let Entry { dtype, shape, data_offsets: (start, end) } = map.next_value()?;
            if self.tensors.insert(name.clone(), WeightInfo { dtype_name: dtype, shape, range: start..end }).is_some() {
                return Err(de::Error::custom(format!("`{name}` is listed twice")));
            }
        }
        Ok(self)
    }
}
