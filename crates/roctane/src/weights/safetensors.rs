//! The safetensors header, and naming what a file is instead.
//!
//! The `safetensors` crate needs the whole file in memory and refuses a file for one dtype that it does not know.
//! Neither will do for a checkpoint of which a few tensors are wanted.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess};

use super::header::{Header, MAX_HEADER, Order, WeightInfo, damaged, truncated};
use crate::ByteSize;

/// The length of the header, from a file's first bytes. An error is the rest of a sentence about the file.
pub(super) fn header_len(start: &[u8], file_len: u64) -> Result<usize, String> {
    let claimed = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
    let opens_object = start.get(8..).is_some_and(|rest| rest.trim_ascii_start().starts_with(b"{"));
    match claimed {
        Some(len) if opens_object && len <= MAX_HEADER && len <= file_len - 8 => Ok(len as usize),
        Some(len) if opens_object && len <= MAX_HEADER => Err(truncated(len + 8, file_len, None)),
        _ => Err(match (identify(start), claimed) {
            (Some(problem), _) => problem.to_owned(),
            (None, Some(len)) if opens_object => format!(
                "claims a header of {len} bytes, past the limit of {}; it is damaged, so download it again",
                ByteSize(MAX_HEADER as usize)
            ),
            (None, None) => {
                format!("is only {file_len} bytes long, too short for a safetensors file; download it again")
            }
            (None, Some(_)) => "is not a safetensors file, nor one of GGUF or torch.save: it has no header".to_owned(),
        }),
    }
}

/// Names the things that people commonly have in place of weights.
fn identify(start: &[u8]) -> Option<&'static str> {
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(start).trim_ascii_start();
    Some(match start {
        [] => "is empty; download it again",
        [0x80, 2..=5, ..] => {
            "is a pickle that torch.save did not write, and nothing in a pickle is ever run; save its tensors with \
             torch.save or as safetensors"
        }
        _ if text.starts_with(b"version https://git-lfs") => {
            "is a Git LFS pointer, not the file itself; run `git lfs pull`"
        }
        _ if text.starts_with(b"<") && start.iter().take(8).all(|&byte| byte != 0) => {
            "is an HTML page, not a safetensors file; download it again from the file's direct link"
        }
        _ => return None,
    })
}

/// Parses and checks the JSON that follows the length. An error is the rest of a sentence about the file.
pub(super) fn parse(json: &[u8], file_len: u64) -> Result<Header, String> {
    let header: Header = serde_json::from_slice(json).map_err(|error| damaged(error.to_string()))?;
    header.place(8 + json.len() as u64, file_len)
}

/// What is wrong with a safetensors file that another reader has refused, as the rest of a sentence about it.
pub fn explain_safetensors(bytes: &[u8]) -> Option<String> {
    parse_whole(bytes).err()
}

pub(super) fn parse_whole(bytes: &[u8]) -> Result<Header, String> {
    let len = bytes.len() as u64;
    header_len(bytes, len).and_then(|json_len| parse(&bytes[8..][..json_len], len))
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
            let info = WeightInfo { dtype_name: dtype, shape, range: start..end, order: Order::RowMajor };
            if self.tensors.insert(name.clone(), info).is_some() {
                return Err(de::Error::custom(format!("`{name}` is listed twice")));
            }
        }
        Ok(self)
    }
}
