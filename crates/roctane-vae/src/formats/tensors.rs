//! Files of tensors that the host itself uses.

use std::io::{self, Write};

use roctane::{DType, WeightFile};
use serde_json::{Map, Value, json};

use super::{Array, floats, value_count};
use crate::error::list;
use crate::{Error, Result};

/// Whether a file's first bytes are a length and the start of a JSON object.
pub(crate) fn may_start_with(start: &[u8]) -> bool {
    start.get(8..).is_some_and(|header| header.trim_ascii_start().starts_with(b"{"))
}

/// The name of the file's one tensor. `what` is the thing that the file should hold.
pub(crate) fn only_name<'a>(file: &'a WeightFile, what: &str) -> Result<&'a str> {
    let names: Vec<_> = file.names().collect();
    let problem = match names[..] {
        [name] => return Ok(name),
        [] => format!("it holds no tensors, but {what} is one"),
        [_, _] | [_, _, _] => format!("it holds {}, but {what} is one tensor; save it alone", list(&names, ", ")),
        _ => format!("it holds {} tensors, but {what} is one; is this a model?", names.len()),
    };
    Err(Error::file(file.path(), problem))
}

/// The shape and type of a tensor of floats.
pub(crate) fn describe<'a>(file: &'a WeightFile, name: &str) -> Result<(&'a [usize], DType)> {
    let refuse = |problem| Error::file(file.path(), problem);
    let info = file.info(name).ok_or_else(|| refuse(format!("{name:?} is missing")))?;
    let no_float = || refuse(format!("{name:?} has the type {:?}; save it as floats", info.dtype_name()));
    Ok((info.shape(), info.dtype().filter(|&dtype| floats::is_float(dtype)).ok_or_else(no_float)?))
}

pub(crate) fn read(file: &WeightFile, name: &str) -> Result<Array> {
    let refuse = |problem| Error::file(file.path(), problem);
    let (shape, dtype) = describe(file, name)?;
    value_count(shape).map_err(refuse)?;
    Ok(Array { shape: shape.to_vec(), values: floats::to_f32(dtype, &file.read(name)?).map_err(refuse)? })
}

/// All that comes before the values of f32 tensors with these names and shapes.
pub(crate) fn header<'a>(tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Vec<u8> {
    let mut header = Map::new();
    let mut end = 0;
    for (name, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * size_of::<f32>();
        header.insert(name.to_string(), json!({ "dtype": "F32", "shape": shape, "data_offsets": [start, end] }));
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes(), header.as_slice()].concat()
}

/// Writes f32 tensors, each given as its name, shape and values, with no copy of them in memory.
pub(crate) fn write(stream: &mut dyn Write, tensors: &[(&str, &[usize], &[f32])]) -> io::Result<()> {
    stream.write_all(&header(tensors.iter().map(|&(name, shape, _)| (name, shape))))?;
    tensors.iter().try_for_each(|(_, _, values)| floats::write(stream, values))
}
