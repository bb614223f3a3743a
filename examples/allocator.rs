//! An allocation strategy of one's own: sizes are rounded up to a power of two, and each size has a free list.
//!
//! `cargo run --example allocator`. With no GPU, set `ROCTANE_DEVICE=sim:gfx1100`.

use std::collections::HashMap;

use roctane::{Allocator, ByteSize, DType, Device, DeviceOptions, Heap, MemoryKind, Result};

/// Wastes up to half of each block, and in return never searches or splits.
#[derive(Default)]
pub struct SizeClasses {
    free: HashMap<usize, Vec<u64>>,
}

fn class_of(bytes: usize) -> usize {
    bytes.checked_next_power_of_two().unwrap_or(bytes)
}

// SAFETY: each block is a region of its own, and is handed out again or released only after it has been freed.
unsafe impl Allocator for SizeClasses {
    fn name(&self) -> &str {
        "size-classes"
    }

    fn allocate(&mut self, heap: &mut Heap, bytes: usize) -> Result<u64> {
        let reused = self.free.get_mut(&class_of(bytes)).and_then(Vec::pop);
        reused.map_or_else(|| heap.reserve(MemoryKind::Device, class_of(bytes)), Ok)
    }

    fn free(&mut self, _: &mut Heap, address: u64, bytes: usize) {
        self.free.entry(class_of(bytes)).or_default().push(address);
    }

    fn release_cache(&mut self, heap: &mut Heap) {
        self.free.drain().flat_map(|(_, addresses)| addresses).for_each(|address| heap.release(address));
    }

    fn cached(&self) -> usize {
        self.free.iter().map(|(class, addresses)| class * addresses.len()).sum()
    }
}

fn main() -> Result<()> {
    let device = Device::open(DeviceOptions::new().custom_allocator(SizeClasses::default).memory_budget(8 << 20))?;
    for count in [100_000, 120_000, 1_000_000] {
        let sum = device.sum(&device.ones(&[count], DType::F32)?)?;
        println!("{count} ones add up to {sum}, with {} reserved", ByteSize(device.memory().reserved));
    }
    // The budget, the statistics and the errors are the runtime's, whatever the strategy.
    if let Err(error) = device.zeros(&[3_000_000], DType::F32) {
        println!("{error}");
    }
    Ok(())
}
