//! Which steps read each value, and what follows for its memory. The cost model and the jobs both ask here.

use super::{Network, Op, Step, Value};

/// More values than this are never kept whole at once. It also keeps the search for a schedule short.
const MOST_KEPT: usize = 2;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Life {
    /// In order. A step that reads it twice is here twice.
    pub readers: Vec<usize>,
    /// The channels of its buffer, with those that are appended later.
    room: usize,
    /// The last step that reads its buffer.
    end: usize,
}

pub(super) fn of(steps: &[Step]) -> Vec<Life> {
    let life = |value: Value| Life { readers: Vec::new(), room: steps[value.saturating_sub(1)].channels, end: 0 };
    let mut lives: Vec<_> = (0..=steps.len()).map(life).collect();
    for (index, step) in steps.iter().enumerate() {
        for source in step.sources() {
            lives[source].readers.push(index);
            lives[source].end = index;
        }
    }
    for (index, step) in steps.iter().enumerate().rev().filter(|(_, step)| matches!(step.op, Op::Append(_))) {
        lives[step.input].room = lives[index + 1].room;
        lives[step.input].end = lives[step.input].end.max(lives[index + 1].end);
    }
    lives
}

impl Network {
    pub fn readers(&self, value: Value) -> &[usize] {
        &self.lives[value].readers
    }

    /// The channels of a value's buffer.
    pub fn room(&self, value: Value) -> usize {
        self.lives[value].room
    }

    /// Whether step `index` or a later one reads the value.
    pub fn is_read_from(&self, value: Value, index: usize) -> bool {
        self.readers(value).last().is_some_and(|&last| last >= index)
    }

    /// The last step that needs a value's buffer.
    pub fn buffer_end(&self, value: Value) -> usize {
        self.lives[value].end
    }

    /// The earlier values that are still to be read once `value` is made, latest first.
    pub fn pending(&self, value: Value) -> impl Iterator<Item = Value> {
        (0..value).rev().filter(move |&earlier| self.is_read_from(earlier, value))
    }

    /// Whether a run may stop at `value`, and keep it whole with those that are pending.
    pub fn can_keep(&self, value: Value) -> bool {
        !matches!(self.steps[value - 1].op, Op::Append(_)) && self.pending(value).count() < MOST_KEPT
    }

    /// The residual over which step `index` can write its result, since nothing reads it later.
    pub fn spent_residual(&self, index: usize) -> Option<Value> {
        let step = &self.steps[index];
        let [residual] = step.ending.residuals[..] else { return None };
        let from = residual.from;
        let is_spent = !self.is_read_from(from, index + 1) && (from != step.input || step.is_attention());
        let is_alone = |value: Value| {
            self.room(value) == self.channels(value) && !matches!(self.steps[value - 1].op, Op::Append(_))
        };
        let adds_in_place = matches!(step.op, Op::Conv(_) | Op::Attention(_)) && residual.through.is_none();
        (adds_in_place && is_spent && is_alone(from) && is_alone(index + 1)).then_some(from)
    }

    /// Whether step `index` is a norm that the convolution before it can write as a second result.
    pub fn rides(&self, index: usize) -> bool {
        let Some(Step { op: Op::PixelNorm(_), input, .. }) = self.steps.get(index) else { return false };
        let before = &self.steps[index - 1];
        *input == index && matches!(before.op, Op::Conv(_)) && before.ending.norm.is_none()
    }
}
