//! How long the compute stream stands still for weights, by a pair of the driver's events around each wait.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::driver::{Event, Gpu, Queue};

/// A program that never reads is held to this many streamed weights ahead of the GPU.
const MOST_PENDING: usize = 256;

#[derive(Default)]
pub(super) struct Waits {
    /// Oldest first.
    pending: VecDeque<[Event; 2]>,
    spare: Vec<[Event; 2]>,
    counted: u64,
    total: Duration,
}

impl Waits {
    pub fn start(&mut self, gpu: &Arc<Gpu>) -> Result<[Event; 2]> {
        if self.pending.len() == MOST_PENDING {
            self.pending[0][1].wait()?;
            self.count(self.counted + 1);
        }
        let mut pair = match self.spare.pop() {
            Some(pair) => pair,
            None => [Event::timed(gpu)?, Event::timed(gpu)?],
        };
        pair[0].record(Queue::Compute).map(|()| pair)
    }

    pub fn stop(&mut self, mut pair: [Event; 2]) -> Result<()> {
        pair[1].record(Queue::Compute)?;
        self.pending.push_back(pair);
        Ok(())
    }

    /// How many have been queued since the device opened.
    pub fn begun(&self) -> u64 {
        self.counted + self.pending.len() as u64
    }

    /// Adds up the first `passed` of those. A failure to time one is no reason to fail a read.
    pub fn count(&mut self, passed: u64) {
        while self.counted < passed
            && let Some(pair) = self.pending.pop_front()
        {
            self.total += pair[1].since(&pair[0]).unwrap_or_default();
            self.counted += 1;
            self.spare.push(pair);
        }
    }

    pub fn total(&self) -> Duration {
        self.total
    }
}
