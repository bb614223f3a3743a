//! The `direct` strategy: one driver call for each buffer, which lets a memory checker see every tensor's bounds.

use super::{Allocator, Heap, MemoryKind};
use crate::{AllocatorKind, Result};

pub(super) struct Direct;

// SAFETY: each block is a region of its own, released when the block is freed.
unsafe impl Allocator for Direct {
    fn name(&self) -> &str {
        AllocatorKind::Direct.name()
    }

    fn allocate(&mut self, heap: &mut Heap, bytes: usize) -> Result<u64> {
        heap.reserve(MemoryKind::Device, bytes)
    }

    fn free(&mut self, heap: &mut Heap, address: u64, _: usize) {
        heap.release(address);
    }
}
