//! What a rehearsal writes down.

use std::sync::{Arc, Weak};

use super::Plan;
use super::lives::Request;
use super::placement::place;
use crate::compile::Program;
use crate::context::{Buffer, Context};
use crate::ops::{Planned, Settings};
use crate::tensor::MOST_ELEMENTS;
use crate::{ALIGNMENT, Available, Chip, Result};

/// Rehearsed buffers get addresses from here up, clear of every real one, so that overlap checks still work.
const FIRST_ADDRESS: u64 = 1 << 60;

#[derive(Default)]
pub(crate) struct Notes {
    pub flop: f64,
    pub choices: Vec<Planned>,
    room: usize,
    requests: Vec<Request>,
    /// Requests that were alive at the last allocation.
    live: Vec<(usize, Weak<Buffer>)>,
    addresses_used: u64,
    programs: Vec<Program>,
    launches: usize,
    /// How many times each of the first choices runs. The others run once.
    repeats: Vec<usize>,
}

/// How far a rehearsal has come.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    flop: f64,
    launches: usize,
    choices: usize,
}

impl Notes {
    pub fn new(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    pub fn allocate(&mut self, context: &Arc<Context>, bytes: usize) -> Result<Arc<Buffer>> {
        // No device has this much, and merely counting the launches over more could take hours.
        if bytes > MOST_ELEMENTS {
            let Available { bytes: available, limit } = context.available()?;
            return Err(Available { bytes: available.min(MOST_ELEMENTS), limit }.refuse(bytes));
        }
        let index = self.requests.len();
        for (dropped, _) in self.live.extract_if(.., |(_, buffer)| buffer.strong_count() == 0) {
            self.requests[dropped].end = index;
        }
        self.requests.push(Request { bytes, end: usize::MAX });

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

    pub fn totals(&self) -> Totals {
        Totals { flop: self.flop, launches: self.launches, choices: self.choices.len() }
    }

    /// Counts all that has been noted since `start` so many times.
    pub fn repeat(&mut self, start: Totals, times: usize) {
        self.flop += (self.flop - start.flop) * (times - 1) as f64;
        self.launches = start.launches.saturating_add((self.launches - start.launches).saturating_mul(times));
        self.repeats.resize(self.choices.len(), 1);
        self.repeats[start.choices..].iter_mut().for_each(|count| *count = count.saturating_mul(times));
    }

    pub fn into_plan(self, chip: &Chip, settings: Settings) -> Plan {
        let (places, slabs) = place(&self.requests);
        let Self { programs, launches, flop, choices, repeats, .. } = self;
        let (outcomes, choices) = (Arc::new(choices.clone().into()), choices.into());
        Plan {
            places: places.into(),
            slabs,
            programs,
            launches,
            flop,
            choices,
            repeats,
            outcomes,
            chip: chip.clone(),
            settings,
        }
    }
}
