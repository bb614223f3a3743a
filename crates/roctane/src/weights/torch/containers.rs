//! The two forms of a `torch.save` file: where the pickle is, and where each storage's bytes are.

use std::collections::HashMap;
use std::ops::Range;

use rawzip::{CompressionMethod, ZipLocator};

use super::pickle::{self, Graph, Id, Value};
use crate::weights::cursor::{Cursor, Parsed, Source};
use crate::weights::header::{MAX_TENSORS, damaged, truncated};

const PICKLE: &str = "data.pkl";
const MAX_ENTRY_NAME: usize = 512;

pub(super) struct Saved {
    pub graph: Graph,
    pub root: Id,
    /// By key, from the start of the file.
    pub storages: HashMap<String, Range<u64>>,
}

/// PyTorch 1.6 and later: a zip archive of one folder, with `data.pkl` and `data/KEY`, none of it compressed.
pub(super) fn archive(source: &Source) -> Parsed<Saved> {
    let entries = entries(source)?;
    let pickles: Vec<_> = entries.iter().filter(|(name, _)| name.rsplit('/').next() == Some(PICKLE)).collect();
    let [(name, pickle)] = pickles[..] else {
        return Err("is a zip archive that torch.save did not write; unpack it, or if it is an .npz, save its one \
                    array with numpy.save"
            .into());
    };
    let folder = &name[..name.len() - PICKLE.len()];
    let stored = |range: &Option<Range<u64>>| {
        range.clone().ok_or("was zipped again with compression; load it in PyTorch and save it anew")
    };
    if let Some(order) = entries.get(&format!("{folder}byteorder")) {
        let order = Cursor::new(source, stored(order)?).array()?;
        if order != *b"lit" {
            return Err("was saved on a big-endian machine; load it in PyTorch and save it anew".into());
        }
    }
    let data = format!("{folder}data/");
    let keyed = entries.iter().filter_map(|(name, range)| Some((name.strip_prefix(&data)?, range)));
    let storages = keyed.map(|(key, range)| Ok((key.to_owned(), stored(range)?))).collect::<Parsed<_>>()?;
    let (graph, root) = pickle::read(&mut Cursor::new(source, stored(pickle)?))?;
    Ok(Saved { graph, root, storages })
}

/// Where each file of the archive lies, unless it is compressed.
fn entries(source: &Source) -> Parsed<HashMap<String, Option<Range<u64>>>> {
    let broken = |error: rawzip::Error| format!("is a truncated or damaged zip archive ({error}); download it again");
    let mut buffer = vec![0; rawzip::RECOMMENDED_BUFFER_SIZE];
    let archive = ZipLocator::new().locate_in_reader(source, &mut buffer, source.len).map_err(|(_, e)| broken(e))?;
    let (mut listing, mut entries) = (archive.entries(&mut buffer), HashMap::new());
    while let Some(record) = listing.next_entry().map_err(broken)? {
        let name = String::from_utf8_lossy(record.file_path().as_ref()).into_owned();
        if entries.len() == MAX_TENSORS || name.len() > MAX_ENTRY_NAME {
            return Err(format!("is a zip archive past the limit of {MAX_TENSORS} names of {MAX_ENTRY_NAME} bytes"));
        }
        let (start, end) = archive.get_entry(record.wayfinder()).map_err(broken)?.compressed_data_range();
        if end > source.len || start > end {
            return Err(truncated(end, source.len, None));
        }
        let is_stored = record.compression_method() == CompressionMethod::STORE;
        if entries.insert(name.clone(), is_stored.then_some(start..end)).is_some() {
            return Err(damaged(format!("`{name}` is listed twice")));
        }
    }
    Ok(entries)
}

/// Before 1.6: pickles of a magic number, a version, the machine, the object and the storages' keys. Then comes each
/// storage's length in elements, and its bytes, which are little-endian from any machine.
pub(super) fn sequence(source: &Source) -> Parsed<Saved> {
    let cursor = &mut Cursor::new(source, 0..source.len);
    for _ in 0..3 {
        pickle::read(cursor)?;
    }
    let ((graph, root), (listing, list)) = (pickle::read(cursor)?, pickle::read(cursor)?);
    let mut sizes = HashMap::new();
    for value in &graph {
        if let Value::Storage(storage) = value {
            sizes.insert(&storage.key, storage.element.map(|(_, size)| size as u64));
        }
    }

    let unlisted = || damaged("its list of storages has one of an unknown name or type".into());
    let Value::Sequence(keys) = &listing[list] else { return Err(unlisted()) };
    let (mut storages, mut position) = (HashMap::new(), cursor.position());
    for &key in keys {
        let Value::Text(key) = &listing[key] else { return Err(unlisted()) };
        let size = sizes.remove(key).flatten().ok_or_else(unlisted)?;
        let start = position + 8;
        let count = Cursor::new(source, position..source.len.min(start)).unsigned::<8>()?;
        position = count.saturating_mul(size).saturating_add(start);
        if position > source.len {
            return Err(truncated(position, source.len, None));
        }
        storages.insert(key.clone(), start..position);
    }
    Ok(Saved { graph, root, storages })
}
