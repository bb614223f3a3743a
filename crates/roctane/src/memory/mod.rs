//! Device memory.

mod stats;
mod strategy;

use std::sync::Arc;

pub use stats::{Available, MemoryLimit, MemoryStats};
pub use strategy::AllocatorKind;

pub(crate) struct Buffer {
    pub(crate) context: Arc<crate::device::Context>,
}

impl Buffer {
    pub fn address(&self) -> u64 {
        match *self.context {}
    }
    pub fn len(&self) -> usize {
        match *self.context {}
    }
    pub fn slice(this: &Arc<Self>, _offset: usize, _len: usize) -> crate::Result<Arc<Self>> {
        match *this.context {}
    }
}
