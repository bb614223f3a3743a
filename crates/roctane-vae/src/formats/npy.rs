//! NumPy's `.npy` format: floats of 2, 4 or 8 bytes, in either byte order and either memory order.

use std::io::{self, Read, Write};

use roctane::DType;

use super::{Array, floats, host, value_count};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's own reader stops at 10,000 bytes.
const MAX_HEADER: usize = 1 << 16;

/// NumPy's own limit.
const MAX_AXES: usize = 64;

struct Header {
    dtype: DType,
    big_endian: bool,
    fortran_order: bool,
    shape: Vec<usize>,
}

/// A stream of `left` more bytes.
struct Source<R> {
    stream: R,
    left: u64,
}

impl<R: Read> Source<R> {
    fn take(&mut self, count: usize, part: &str) -> Result<Vec<u8>, String> {
        let Some(rest) = self.left.checked_sub(count as u64) else {
            return Err(format!("the file is truncated: its {part} needs {count} bytes, and {} are left", self.left));
        };
        self.left = rest;
        let mut bytes = host::zeros(count)?;
        self.stream.read_exact(&mut bytes).map_err(|error| error.to_string())?;
        Ok(bytes)
    }

    fn header(&mut self) -> Result<Header, String> {
        let length_bytes = match self.take(MAGIC.len() + 2, "header")?[MAGIC.len()] {
            1 => 2,
            2 | 3 => 4,
            version => return Err(format!("version {version} of the .npy format is not supported")),
        };
        let length = self.take(length_bytes, "header")?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte));
        if length > MAX_HEADER {
            return Err(format!("the header claims {length} bytes, past the limit of {MAX_HEADER}"));
        }
        parse_header(&String::from_utf8_lossy(&self.take(length, "header")?))
    }
}

/// Reads only the header of a stream of `length` bytes that starts with [`MAGIC`].
pub(crate) fn shape(stream: impl Read, length: u64) -> Result<Vec<usize>, String> {
    Ok(Source { stream, left: length }.header()?.shape)
}

/// Reads an array from a stream of `length` bytes that starts with [`MAGIC`].
pub(crate) fn read(stream: impl Read, length: u64) -> Result<Array, String> {
    let mut source = Source { stream, left: length };
    let Header { dtype, big_endian, fortran_order, shape } = source.header()?;
    let mut data = source.take(value_count(&shape)?.saturating_mul(dtype.size()), "data")?;
    if source.left > 0 {
        return Err(format!("{} bytes follow the array of shape {shape:?}; save one array to a file", source.left));
    }
    if big_endian {
        data.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    let values = floats::to_f32(dtype, &data)?;
    drop(data);
    let values = if fortran_order { to_row_major(&values, &shape)? } else { values };
    Ok(Array { shape, values })
}

/// The header is a Python literal, such as `{'descr': '<f4', 'fortran_order': False, 'shape': (4, 8), }`.
fn parse_header(text: &str) -> Result<Header, String> {
    let text: String = text.replace('"', "'").split_whitespace().collect();
    let malformed = |key: &str| format!("the .npy header has no usable '{key}'");
    let after = |key: &str| text.split_once(&format!("'{key}':")).map(|(_, rest)| rest).ok_or_else(|| malformed(key));
    let between = |key: &str, open: char, close: char| {
        let inner = after(key)?.strip_prefix(open).and_then(|rest| rest.split_once(close));
        inner.map(|(inner, _)| inner).ok_or_else(|| malformed(key))
    };

    let descr = between("descr", '\'', '\'')?;
    let dtype = match descr.trim_start_matches(['<', '>', '=', '|']) {
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        "O" => return Err("the array holds pickled objects, which are never loaded; save plain floats".into()),
        _ => {
            return Err(format!(
                "the array's type is {descr:?}, not float16, float32 or float64; save it with `.astype('float32')`"
            ));
        }
    };
    let fortran_order = match after("fortran_order")? {
        rest if rest.starts_with("True") => true,
        rest if rest.starts_with("False") => false,
        _ => return Err(malformed("fortran_order")),
    };
    // Python 2 wrote long integers with an `L`.
    let lengths = between("shape", '(', ')')?.split_terminator(',').map(|length| length.trim_end_matches('L').parse());
    let shape = lengths.collect::<Result<Vec<usize>, _>>().ok().filter(|shape| shape.len() <= MAX_AXES);
    let shape = shape.ok_or_else(|| malformed("shape"))?;
    Ok(Header { dtype, big_endian: descr.starts_with('>'), fortran_order, shape })
}

fn to_row_major(values: &[f32], shape: &[usize]) -> Result<Vec<f32>, String> {
    let column_major = |mut index: usize| {
        shape.iter().rev().fold(0, |offset, &length| {
            let coordinate = index % length;
            index /= length;
            offset * length + coordinate
        })
    };
    host::collect(values.len(), (0..values.len()).map(|index| values[column_major(index)]))
}

/// `shape` has at least two axes.
pub(crate) fn write(stream: &mut dyn Write, shape: &[usize], values: &[f32]) -> io::Result<()> {
    let shape = shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({shape}), }}");
    // The data starts at a multiple of 64 bytes, after the magic, the version, the length, the header and a newline.
    let before = MAGIC.len() + 4;
    let width = (before + header.len() + 1).next_multiple_of(64) - before - 1;
    stream.write_all(MAGIC)?;
    stream.write_all(&[1, 0])?;
    stream.write_all(&(width as u16 + 1).to_le_bytes())?;
    writeln!(stream, "{header:width$}")?;
    floats::write(stream, values)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(descr: &str, order: &str, shape: &str, data: &[u8]) -> Result<Array, String> {
        let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}\n");
        let file = [MAGIC, &[1, 0], &(header.len() as u16).to_le_bytes(), header.as_bytes(), data].concat();
        read(file.as_slice(), file.len() as u64)
    }

    #[test]
    fn a_big_endian_fortran_array_comes_out_row_major() {
        // np.arange(12).reshape(2, 3, 2).ravel(order="F")
        let data = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11].map(|value| f64::from(value).to_be_bytes()).concat();
        let expected = Array { shape: vec![2, 3, 2], values: (0..12_u8).map(f32::from).collect() };
        assert_eq!(parse(">f8", "True", "(2L, 3L, 2L)", &data).unwrap(), expected);
    }

    #[test]
    fn half_floats_are_widened() {
        assert_eq!(parse("<f2", "False", "(2,)", &[0, 0x3c, 0, 0xc0]).unwrap().values, [1.0, -2.0]);
    }

    #[test]
    fn bad_arrays_are_refused_before_their_data_is_allocated() {
        let problem = |descr, shape, data: &[u8]| parse(descr, "False", shape, data).unwrap_err();
        assert!(problem("<f4", "(1, 4, 9999999, 9999999)", &[]).contains("past the limit"));
        assert!(problem("<f4", "(1, 4, 8192, 8192)", &[0; 4]).contains("truncated"));
        assert!(problem("<f4", "(-1,)", &[]).contains("'shape'"));
        assert!(problem("<f4", "(1,)", &[0; 9]).contains("5 bytes follow"));
        assert!(problem("<i8", "(1,)", &[0; 8]).contains("astype"));
        assert!(problem("|O", "(1,)", &[0; 8]).contains("pickled"));
    }
}
