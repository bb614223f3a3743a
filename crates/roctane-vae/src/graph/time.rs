//! How many frames each value has, and which frames a step reads.

use std::ops::Range;

use super::{Network, Op, Step, Time, Value};

impl Step {
    pub fn time(&self) -> Time {
        self.conv().map_or(Time::NONE, |conv| conv.time)
    }

    /// The frames that it makes from each of its input's, as a numerator and a denominator.
    pub(super) fn rate(&self) -> [usize; 2] {
        if let Op::Shuffle(shuffle) = self.op { [shuffle.factors[0], 1] } else { [1, self.time().stride] }
    }

    /// Each source, and the frames of it that `frames` of the result read. They may lie past either end of the clip.
    pub fn frames_read(&self, frames: Range<usize>) -> impl Iterator<Item = (Value, Range<isize>)> {
        let (start, end) = (frames.start as isize, frames.end as isize);
        let Time { taps, stride, padding: [before, _], .. } = self.time();
        let [taps, stride, before] = [taps, stride, before].map(|count| count as isize);
        let (input, aligned) = match self.op {
            Op::Shuffle(shuffle) => {
                let factor = shuffle.factors[0] as isize;
                (Some(start / factor..(end - 1) / factor + 1), start..end)
            }
            Op::DropFrames(count) => (Some(start + count as isize..end + count as isize), start..end),
            Op::Lead(_) => ((start == 0).then_some(0..1), start - 1..end - 1),
            _ => (Some(start * stride - before..(end - 1) * stride - before + taps), start..end),
        };
        let aligned = self.aligned_sources().map(move |source| (source, aligned.clone()));
        input.map(|frames| (self.input, frames)).into_iter().chain(aligned)
    }
}

impl Network {
    /// Whether each frame goes through alone.
    pub fn is_still(&self) -> bool {
        let is_still = |step: &Step| !matches!(step.op, Op::DropFrames(_) | Op::Lead(_)) && step.rate() == [1, 1];
        self.transformer.is_none() && self.steps.iter().all(|step| is_still(step) && step.time().taps == 1)
    }

    /// The frames of each value that can be made from `given` frames, which are the whole clip if it has `ended`.
    pub fn frames(&self, given: usize, ended: bool) -> Vec<usize> {
        let mut counts = vec![given];
        for step in &self.steps {
            let (input, Time { taps, stride, padding: [before, after], .. }) = (counts[step.input], step.time());
            let padded = input + before + if ended { after } else { 0 };
            let count = match step.op {
                _ if input == 0 => 0,
                Op::Shuffle(shuffle) => input * shuffle.factors[0],
                Op::DropFrames(count) => input.saturating_sub(count),
                Op::Lead(rest) => 1 + counts[rest],
                _ => padded.checked_sub(taps).map_or(0, |spare| spare / stride + 1),
            };
            counts.push(step.ending.residuals.iter().map(|residual| counts[residual.from]).fold(count, usize::min));
        }
        counts
    }

    /// The frames that a clip of `given` frames becomes.
    pub fn result_frames(&self, given: usize) -> usize {
        self.frames(given, true)[self.steps.len()]
    }
}
