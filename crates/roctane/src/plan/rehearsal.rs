//! What a rehearsal writes down.

use std::sync::{Arc, Weak};

use super::Plan;
use super::placement::{Request, place};
use crate::compile::Program;
use crate::device::Context;
use crate::memory::{ALIGNMENT, Buffer};
use crate::ops::{ConvSettings, PlannedConv};
use crate::sync::lock;
use crate::tensor::MOST_ELEMENTS;
use crate::{Available, Chip, Error, Result};

/// Rehearsed buffers get addresses from here up, clear of every real one, so that overlap checks still work.
const FIRST_ADDRESS: u64 = 1 << 60;

#[derive(Default)]
pub(crate) struct Notes {
    pub flop: f64,
    pub choices: Vec<PlannedConv>,
    room: usize,
    requests: Vec<Request>,
    /// Requests that were alive at the last allocation.
    live: Vec<(usize, Weak<Buffer>)>,
    addresses_used: u64,
    programs: Vec<Program>,
    launches: usize,
}

impl Notes {
    pub(super) fn new(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    pub(super) fn allocate(&mut self, context: &Arc<Context>, bytes: usize) -> Result<Arc<Buffer>> {
        // No device has this much, and merely counting the launches over more could take hours.
        if bytes > MOST_ELEMENTS {
            let Available { bytes: available, limit } = lock(&context.memory).available()?;
            return Err(Error::OutOfMemory { needed: bytes, available: available.min(MOST_ELEMENTS), limit });
        }
        let index = self.requests.len();
        self.live.retain(|(_, buffer)| buffer.strong_count() > 0);
        let neighbours: Vec<usize> = self.live.iter().map(|&(other, _)| other).collect();
        for &other in &neighbours {
            self.requests[other].neighbours.push(index);
        }
        self.requests.push(Request { bytes, neighbours });

        let buffer = Arc::new(Buffer::imaginary(context, FIRST_ADDRESS + self.addresses_used, bytes));
        self.addresses_used = (self.addresses_used + bytes.next_multiple_of(ALIGNMENT) as u64) % FIRST_ADDRESS;
        self.live.push((index, Arc::downgrade(&buffer)));
        Ok(buffer)
    }

    /// The room that the job does not hold at this point.
    pub fn bytes_left(&self) -> usize {
        let held = self.live.iter().filter(|(_, buffer)| buffer.strong_count() > 0);
        held.fold(self.room, |left, &(index, _)| left.saturating_sub(self.requests[index].bytes))
    }

    pub fn count_launch(&mut self, program: &Program) {
        self.launches += 1;
        if !self.programs.contains(program) {
            self.programs.push(program.clone());
        }
    }

    pub(super) fn into_plan(self, chip: &Chip, settings: ConvSettings) -> Plan {
        let (places, slabs) = place(&self.requests);
        let Self { programs, launches, flop, choices, .. } = self;
        let (outcomes, choices) = (Arc::new(choices.clone().into()), choices.into());
        Plan { places: places.into(), slabs, programs, launches, flop, choices, outcomes, chip: chip.clone(), settings }
    }
}
