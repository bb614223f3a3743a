//! JSON objects, as editors on any system save them.

use std::path::Path;

use serde_json::{Map, Value};

use super::{failed_download, read_start};
use crate::{Error, Result};

/// The index of a large sharded checkpoint is a few hundred KiB.
const MAX_BYTES: usize = 16 << 20;

pub(crate) type Object = Map<String, Value>;

pub(crate) fn read(path: &Path) -> Result<Object> {
    parse(&read_start(path, MAX_BYTES as u64 + 1)?).map_err(|problem| Error::file(path, problem))
}

pub(crate) fn parse(bytes: &[u8]) -> std::result::Result<Object, String> {
    if bytes.len() > MAX_BYTES {
        return Err(format!("the file is past the limit of {} MiB for JSON", MAX_BYTES >> 20));
    }
    let text = decode(bytes);
    match serde_json::from_str(&text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err("the JSON is not an object of keys and values".into()),
        Err(error) => Err(failed_download(text.as_bytes()).map_or_else(|| format!("bad JSON: {error}"), String::from)),
    }
}

/// UTF-8 or UTF-16, with or without a byte-order mark. Bytes of a legacy code page can only be in strings that
/// we ignore, or in file names that are then reported as missing, so they are replaced.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_crlf_and_utf16_are_read() {
        let text = "\u{feff}{\r\n \"name\": \"modèle\"\r\n}\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &little, &little[2..], &big, &big[2..]] {
            assert_eq!(parse(bytes).unwrap()["name"], "modèle");
        }
    }

    #[test]
    fn what_is_not_a_json_object_is_named() {
        let problem = |text: &str| parse(text.as_bytes()).unwrap_err();
        assert!(problem("<!DOCTYPE html>").contains("HTML page"));
        assert!(problem("version https://git-lfs.github.com/spec/v1").contains("Git LFS"));
        assert!(problem("").contains("empty"));
        assert!(problem("[1]").contains("not an object"));
        assert!(problem("{\n\"a\": 1,\n}").contains("line 3"));
        assert!(problem(&" ".repeat(MAX_BYTES + 1)).contains("16 MiB"));
    }
}
