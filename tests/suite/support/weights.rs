//! Safetensors files, written with no padding, as some tools write them.

use serde_json::{Value, json};

/// A tensor's name, its type as the format spells it, its shape and its bytes.
pub type Stored<'a> = (&'a str, &'a str, &'a [usize], &'a [u8]);

/// The tensors in this order, after a header of odd length.
pub fn unpadded_file(tensors: &[Stored<'_>]) -> Vec<u8> {
    unpadded_file_from(json!({}), tensors)
}

/// The same, with a header that starts as `header`.
pub fn unpadded_file_from(mut header: Value, tensors: &[Stored<'_>]) -> Vec<u8> {
    let mut data = Vec::new();
    for &(name, dtype, shape, bytes) in tensors {
        header[name] =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()] });
        data.extend_from_slice(bytes);
    }
    let mut header = header.to_string();
    header += if header.len().is_multiple_of(2) { " " } else { "" };
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

pub fn f32_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}
