//! One file of weights, on disk or in the caller's memory.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, io};

use super::cursor::Source;
use super::header::{Header, Order, WeightInfo};
use super::strided::Strided;
use super::{gguf, safetensors, torch};
use crate::{ByteSize, Error, Result};

/// A safetensors, GGUF or `torch.save` file whose header has been read and checked. It needs no device, and reads no
/// tensor until asked.
///
/// The contents tell the format. Nothing in a pickle is ever run: its tensors are named by the keys and indices that
/// lead to them, as in `state_dict.decoder.conv_in.weight`, and one that was saved alone is named `tensor`.
pub struct WeightFile {
    path: PathBuf,
    bytes: Bytes,
    header: Header,
}

#[derive(Clone)]
enum Bytes {
    File(Arc<File>, Stamp),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

/// What a write to a file changes, and renaming or deleting it does not.
#[derive(Clone, PartialEq)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(|metadata| Self { len: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl WeightFile {
    /// Opens a file. Once it has been written to, which its length and time of modification show, every read of it is
    /// an error. It may be renamed or deleted.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let io = |error| Error::Io { path: path.to_owned(), error };
        // Checked before opening, because opening a pipe can wait for ever.
        if !path.metadata().map_err(io)?.is_file() {
            return Err(Error::InvalidFile { path: path.to_owned(), problem: "is not a regular file".into() });
        }
        let file = File::open(path).map_err(io)?;
        let stamp @ Stamp { len, .. } = Stamp::of(&file).map_err(io)?;
        Self::new(path.to_owned(), Bytes::File(file.into(), stamp), len)
    }

    /// Takes a file that is already in memory: a `memmap2::Mmap` or `MmapMut`, a `Vec<u8>` or a static slice.
    ///
    /// `name` stands for it in messages. The driver is never given this memory, only pinned copies of it.
    pub fn from_memory(name: impl Into<PathBuf>, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::from_shared(name, Arc::new(bytes))
    }

    /// As [`from_memory`](Self::from_memory), for a caller who keeps the mapping.
    pub fn from_shared(name: impl Into<PathBuf>, bytes: Arc<dyn AsRef<[u8]> + Send + Sync>) -> Result<Self> {
        let len = (*bytes).as_ref().len() as u64;
        Self::new(name.into(), Bytes::Memory(bytes), len)
    }

    fn new(path: PathBuf, bytes: Bytes, len: u64) -> Result<Self> {
        let file = Self { path, bytes, header: Header::default() };
        let start = file.read_range(0, len.min(256) as usize)?;
        let header = match if start.starts_with(gguf::MAGIC) { Some(gguf::parse as _) } else { torch::parser(&start) } {
            Some(parser) => Source::parse(&file, len, parser)?,
            None => {
                let json_len = safetensors::header_len(&start, len).map_err(|problem| file.invalid(problem))?;
                safetensors::parse(&file.read_range(8, json_len)?, len).map_err(|problem| file.invalid(problem))?
            }
        };
        Ok(Self { header, ..file })
    }

    /// A safetensors file in borrowed memory, of which no tensor can be read.
    pub(super) fn header_of(bytes: &[u8]) -> Option<Self> {
        let header = safetensors::parse_whole(bytes).ok()?;
        Some(Self { path: "the buffer".into(), bytes: Bytes::Memory(Arc::new([])), header })
    }

    /// The path that it was opened from, or the name that it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The tensors' names, sorted.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.header.tensors.keys().map(String::as_str)
    }

    /// The shape and type of a tensor, if the file has it.
    pub fn info(&self, name: &str) -> Option<&WeightInfo> {
        self.header.tensors.get(name)
    }

    /// A safetensors header's `__metadata__`, or the keys of a GGUF file that are not arrays.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.header.metadata
    }

    /// Reads one tensor's little-endian bytes into host memory, in row-major order.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let info = self.require(name)?;
        let mut bytes = self.zeroed(info.byte_len())?;
        self.read_part(name, info, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// As [`read`](Self::read), for `len` of the tensor's bytes from `offset` on.
    #[doc(hidden)]
    pub fn read_some(&self, name: &str, offset: usize, len: usize) -> Result<Vec<u8>> {
        let info = self.require(name)?;
        if offset.saturating_add(len) > info.byte_len() {
            return Err(self.invalid(format!("has no {len} bytes from {offset} on in `{name}`")));
        }
        let mut bytes = self.zeroed(len)?;
        self.read_part(name, info, offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` with a tensor's row-major bytes from `offset` on.
    pub(super) fn read_part(&self, name: &str, info: &WeightInfo, offset: usize, out: &mut [u8]) -> Result<()> {
        match &info.order {
            Order::Unknown => {
                Err(self.invalid(format!("stores `{name}` as {}, which cannot be read", info.dtype_name)))
            }
            Order::Strided(strides) if !out.is_empty() => {
                let element_bytes = info.byte_len() / info.shape.iter().product::<usize>();
                let view = Strided { shape: &info.shape, strides, element_bytes };
                let source = view.source(&(offset..offset + out.len()));
                view.gather(&self.read_range(info.range.start + source.start as u64, source.len())?, offset, out);
                Ok(())
            }
            _ => self.read_at(info.range.start + offset as u64, out),
        }
    }

    /// The same open file, for reading tensors whose places are known.
    pub(super) fn without_header(&self) -> Self {
        Self { path: self.path.clone(), bytes: self.bytes.clone(), header: Header::default() }
    }

    /// Whether a change to it would be noticed, which one to the caller's memory would not.
    pub(super) fn is_on_disk(&self) -> bool {
        matches!(self.bytes, Bytes::File(..))
    }

    pub(super) fn require(&self, name: &str) -> Result<&WeightInfo> {
        self.info(name).ok_or_else(|| Error::MissingTensor { path: self.path.clone(), name: name.to_owned() })
    }

    pub(super) fn invalid(&self, problem: String) -> Error {
        Error::InvalidFile { path: self.path.clone(), problem }
    }

    fn zeroed(&self, len: usize) -> Result<Vec<u8>> {
        bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
            self.invalid(format!("needs {} of host memory, which is not free (out of memory)", ByteSize(len)))
        })
    }

    fn read_range(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = self.zeroed(len)?;
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` from `offset`. Many threads may call it at once.
    pub(super) fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let io = |error| Error::Io { path: self.path.clone(), error };
        let changed = |how| self.invalid(format!("has changed: {how}; open it again once nothing is writing to it"));
        let shrank = || changed("it shrank while it was being read");
        match &self.bytes {
            Bytes::File(file, opened) => {
                let read = read_exact_at(file, offset, out);
                // A write stamps the file before its bytes can be seen, so this comes after the read.
                match Stamp::of(file).map_err(io)? {
                    now if now.len < opened.len => Err(shrank()),
                    now if now != *opened => Err(changed("it was written to after it was opened")),
                    _ => read.map_err(io),
                }
            }
            Bytes::Memory(bytes) => {
                let source = (**bytes).as_ref().get(offset as usize..offset as usize + out.len());
                source.map(|source| out.copy_from_slice(source)).ok_or_else(shrank)
            }
        }
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, out: &mut [u8]) -> io::Result<()> {
    let mut done = 0;
    while done < out.len() {
        match std::os::windows::fs::FileExt::seek_read(file, &mut out[done..], offset + done as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => done += read,
        }
    }
    Ok(())
}

impl fmt::Debug for WeightFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WeightFile({}, {} tensors)", self.path.display(), self.header.tensors.len())
    }
}
