//! A clip's way through a network, in turns. The first turn takes one frame, and each later one as many as the last.
//!
//! A turn makes of each value what an endless clip would allow, until the value is complete. So a network that looks
//! ahead goes on in turns of the same size after the input has ended, and all that lasts between two turns is known
//! from the number of the turn.

use std::ops::Range;

use crate::graph::{Network, Value};

pub(crate) struct Timeline<'a> {
    network: &'a Network,
    /// The most frames in one launch, and the latent frames of a turn.
    pub together: usize,
    /// The input frames of a turn.
    per_turn: usize,
    /// The frames of each value.
    pub totals: Vec<usize>,
    pub turns: usize,
    /// The turns that touch neither end of the clip, and so are alike.
    pub steady: Range<usize>,
    /// The frames of each value that such a turn makes.
    pub rates: Vec<usize>,
    /// The most frames of each value that last from one turn to the next.
    pub held: Vec<usize>,
}

impl<'a> Timeline<'a> {
    pub fn new(network: &'a Network, frames: usize, together: usize) -> Self {
        let shrinks = network.result_frames(1 + network.time_factor) <= network.time_factor;
        let per_turn = together * if shrinks { network.time_factor } else { 1 };
        let (totals, fed) = (network.frames(frames, true), (frames - 1) / per_turn + 1);
        let (rates, held) = (Vec::new(), vec![0; totals.len()]);
        let mut timeline = Self { network, together, per_turn, totals, turns: fed, steady: 1..fed, rates, held };
        while timeline.made(timeline.turns) != timeline.totals {
            timeline.turns += 1;
        }
        while !timeline.is_past_start(&timeline.endless(timeline.steady.start)) {
            timeline.steady.start += 1;
        }
        for turns in 1..=timeline.steady.start + 1 {
            let made = timeline.endless(turns);
            timeline.held =
                (0..made.len()).map(|value| timeline.lasting(value, &made).len().max(timeline.held[value])).collect();
        }
        let [before, after] = [0, 1].map(|more| timeline.endless(timeline.steady.start + more));
        timeline.rates = after.iter().zip(before).map(|(after, before)| after - before).collect();
        timeline
    }

    fn endless(&self, turns: usize) -> Vec<usize> {
        self.network.frames(turns.checked_sub(1).map_or(0, |later| 1 + later * self.per_turn), false)
    }

    fn is_past_start(&self, made: &[usize]) -> bool {
        let mut steps = self.network.steps.iter().zip(&made[1..]);
        steps.all(|(step, &next)| next > 0 && step.frames_read(next..next + 1).all(|(_, frames)| frames.start >= 0))
    }

    /// The frames of each value that so many turns make.
    pub fn made(&self, turns: usize) -> Vec<usize> {
        self.endless(turns).into_iter().zip(&self.totals).map(|(endless, &total)| endless.min(total)).collect()
    }

    /// Those of a value's frames that are `made`, and still to be read.
    pub fn lasting(&self, value: Value, made: &[usize]) -> Range<usize> {
        let next = |&step: &usize| self.network.steps[step].frames_read(made[step + 1]..made[step + 1] + 1);
        let reads = self.network.readers(value).iter().flat_map(next).filter(|(source, _)| *source == value);
        reads.map(|(_, frames)| frames.start.max(0) as usize).fold(made[value], usize::min)..made[value]
    }

    /// The turns of window `index`, if each has `length` of them. The first has the single frame as well.
    pub fn window(&self, length: usize, index: usize) -> Range<usize> {
        let start = |index: usize| if index == 0 { 0 } else { (1 + index * length).min(self.turns) };
        start(index)..start(index + 1)
    }

    pub fn windows(&self, length: usize) -> usize {
        (self.turns - 1).div_ceil(length).max(1)
    }

    /// A value's frames in a clip of this length, as if it had no ends. What is chosen by it suits any length.
    pub(super) fn share(&self, value: Value) -> f64 {
        (self.rates[value] * self.totals[0]) as f64 / self.per_turn as f64
    }
}
