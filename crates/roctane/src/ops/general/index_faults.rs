//! Where kernels record an index that is out of range, until the host next waits.

use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};

use crate::device::Context;
use crate::memory::Region;
use crate::sync::lock;
use crate::transfer::Span;
use crate::{Device, Error, Result};

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Record {
    filled: u32,
    is_signed: u32,
    index: u64,
    bound: u64,
}

/// A device's record. It is no [`Buffer`](crate::memory::Buffer), which would keep its device open for ever.
#[derive(Default)]
pub(crate) struct IndexFaults(Mutex<State>);

#[derive(Default)]
struct State {
    /// Allocated by the first op that takes indices.
    block: Option<(u64, Region)>,
    /// Whether such an op has been queued since the record was last read.
    unread: bool,
}

fn span((address, region): (u64, Region)) -> Span {
    Span { address, len: size_of::<Record>(), padding: 0, region: region.start }
}

impl Context {
    fn clear_record(&self, block: (u64, Region)) -> Result<()> {
        // SAFETY: the block has a record's size, and lives as long as the context.
        unsafe { self.transfers.upload(span(block), bytemuck::bytes_of(&Record::zeroed()), || false) }
    }

    fn free_record(&self, (address, region): (u64, Region)) {
        lock(&self.memory).free(address, size_of::<Record>(), region);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(block) = lock(&self.index_faults.0).block {
            self.free_record(block);
        }
    }
}

impl Device {
    /// Runs `launches` with the record's address.
    pub(crate) fn recording_faults(&self, launches: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        if self.skips_work()? {
            return launches(0);
        }
        let context = &*self.context;
        // Held throughout, so that no kernel is queued between a reading of the record and its clearing.
        let mut state = lock(&context.index_faults.0);
        let block = match state.block {
            Some(block) => block,
            None => {
                let block = lock(&context.memory).allocate(size_of::<Record>(), true)?;
                context.clear_record(block).inspect_err(|_| context.free_record(block))?;
                block
            }
        };
        *state = State { block: Some(block), unread: true };
        launches(block.0)
    }

    /// Reports, once, an index that was out of range in the work queued so far.
    pub(crate) fn check_indices(&self) -> Result<()> {
        let mut state = lock(&self.context.index_faults.0);
        let Some(block) = state.block.filter(|_| state.unread && !self.is_rehearsing()) else { return Ok(()) };
        let mut record = Record::zeroed();
        // SAFETY: the block has a record's size, and lives as long as the context.
        unsafe { self.context.transfers.download(span(block), bytemuck::bytes_of_mut(&mut record)) }?;
        if record.filled != 0 {
            self.context.clear_record(block)?;
        }
        state.unread = false;
        let index = if record.is_signed != 0 { (record.index as i64).into() } else { record.index.into() };
        if record.filled == 0 { Ok(()) } else { Err(Error::IndexOutOfRange { index, extent: record.bound as usize }) }
    }
}
