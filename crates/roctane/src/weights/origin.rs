//! One tensor's place in an open file, from which it can be read later.

use std::path::Path;
use std::sync::Arc;

use super::load::loadable_type;
use crate::{DType, Result, WeightFile, WeightInfo};

#[derive(Clone)]
pub(crate) struct Origin {
    file: Arc<WeightFile>,
    name: String,
    info: WeightInfo,
    /// Quantized blocks are a row of bytes.
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl Origin {
    /// It fails as a load would, but reads nothing.
    pub fn new(file: &WeightFile, name: &str) -> Result<Self> {
        let info = file.require(name)?.clone();
        let (shape, dtype) = match info.block_format() {
            Some(_) => (vec![info.byte_len()], DType::U8),
            None => (info.shape().to_vec(), loadable_type(file, name, &info)?),
        };
        let origin = Self { file: file.without_header().into(), name: name.to_owned(), info, shape, dtype };
        origin.check().map(|()| origin)
    }

    pub fn len(&self) -> usize {
        self.info.byte_len()
    }

    /// Fails if the file has changed.
    pub fn check(&self) -> Result<()> {
        self.file.read_at(0, &mut [])
    }

    /// Whether it can be relied on for long, because a change would be noticed.
    pub fn lasts(&self) -> bool {
        self.file.is_on_disk()
    }

    /// Sorts tensors into the order in which a disk reads them fastest.
    pub fn position(&self) -> (&Path, u64) {
        (self.file.path(), self.info.range.start)
    }

    /// Fills `out` with its bytes from `offset` on.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.file.read_part(&self.name, &self.info, offset, out)
    }
}
