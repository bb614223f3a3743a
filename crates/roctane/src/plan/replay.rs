//! Hands a running job the buffers that its rehearsal asked for, and refuses one that strays from it.

use std::sync::{Arc, Weak};

use super::placement::Place;
use crate::memory::Buffer;
use crate::{Error, Result};

pub(crate) struct Replay {
    places: Arc<[Place]>,
    slabs: Vec<Arc<Buffer>>,
    next: usize,
    live: Vec<(Place, Weak<Buffer>)>,
}

impl Replay {
    pub(super) fn new(places: Arc<[Place]>, slabs: Vec<Arc<Buffer>>) -> Self {
        Self { places, slabs, next: 0, live: Vec::new() }
    }

    pub(super) fn allocate(&mut self, bytes: usize) -> Result<Arc<Buffer>> {
        let stray = |how| Error::invalid("run", format!("the job is not the one that was planned: {how}"));
        let Some(&place) = self.places.get(self.next).filter(|place| place.bytes == bytes) else {
            return Err(stray(format!("its buffer number {}, of {bytes} bytes, was not rehearsed", self.next)));
        };
        self.live.retain(|(_, buffer)| buffer.strong_count() > 0);
        if self.live.iter().any(|&(other, _)| place.meets(other)) {
            return Err(stray("it still holds a tensor that the rehearsal had dropped".into()));
        }
        let buffer = Buffer::slice(&self.slabs[place.slab], place.offset, bytes)?;
        self.next += 1;
        self.live.push((place, Arc::downgrade(&buffer)));
        Ok(buffer)
    }
}
