//! A range of device memory that frees itself.

use std::sync::Arc;

use super::Context;
use crate::memory::{Region, Standing};
use crate::sync::lock;
use crate::transfer::Span;
use crate::{ALIGNMENT, Error, Result};

/// Device memory. It keeps its device open, and may be dropped while kernels that use it are still queued.
pub(crate) struct Buffer {
    context: Arc<Context>,
    address: u64,
    len: usize,
    /// `None` if the allocation was empty, or only rehearsed.
    region: Option<Region>,
    /// The buffer that owns the memory, if this one is a slice.
    parent: Option<Arc<Buffer>>,
    pub standing: Standing,
}

impl Buffer {
    fn new(
        context: &Arc<Context>,
        address: u64,
        len: usize,
        region: Option<Region>,
        parent: Option<Arc<Self>>,
    ) -> Self {
        Self { context: Arc::clone(context), address, len, region, parent, standing: Standing::default() }
    }

    pub fn allocate(context: &Arc<Context>, len: usize, weights: bool) -> Result<Self> {
        context.gpu.check()?;
        if len == 0 {
            return Ok(Self::new(context, 0, 0, None, None));
        }
        Ok(Self::owning(context, context.allocate(len, weights)?, len))
    }

    /// Takes charge of a block that was allocated with this length.
    pub fn owning(context: &Arc<Context>, (address, region): (u64, Region), len: usize) -> Self {
        Self::new(context, address, len, Some(region), None)
    }

    /// Whether it is the whole of an allocation of weights, which its end would give back to the driver.
    pub fn is_own_weight(&self) -> bool {
        self.parent.is_none() && self.region.is_some_and(|region| region.weights)
    }

    /// A rehearsal's stand-in: an address with no memory behind it.
    pub fn imaginary(context: &Arc<Context>, address: u64, len: usize) -> Self {
        Self::new(context, address, len, None, None)
    }

    pub fn is_imaginary(&self) -> bool {
        self.region.is_none() && self.len > 0
    }

    /// A part of `this` that keeps the whole alive.
    pub fn slice(this: &Arc<Self>, offset: usize, len: usize) -> Result<Arc<Self>> {
        let address = this.span(offset, len)?.address;
        let parent = Some(Arc::clone(this.parent.as_ref().unwrap_or(this)));
        Ok(Arc::new(Self::new(&this.context, address, len, this.region, parent)))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// The device address. It is 0 for an empty allocation.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn region(&self) -> Option<Region> {
        self.region
    }

    /// A checked range, for a copy.
    pub fn span(&self, offset: usize, len: usize) -> Result<Span> {
        if offset.checked_add(len).is_none_or(|end| end > self.len) {
            return Err(Error::invalid("buffer", format!("{len} bytes at {offset} lie outside its {}", self.len)));
        }
        let reaches_end = self.parent.is_none() && offset + len == self.len;
        let padding = if reaches_end { self.len.next_multiple_of(ALIGNMENT) - self.len } else { 0 };
        let region = self.region.map_or(0, |region| region.start);
        Ok(Span { address: self.address + offset as u64, len, padding, region })
    }

    /// Whether no queued work can touch this buffer, given that none was queued on it since it was allocated.
    pub fn is_untouched(&self) -> bool {
        self.parent.is_none() && lock(&self.context.memory).is_settled(self.address, self.len)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let (Some(region), None) = (self.region, &self.parent) {
            lock(&self.context.memory).free(self.address, self.len, region);
        }
    }
}
