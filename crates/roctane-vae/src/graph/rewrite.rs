//! Rewrites that keep a network's result, and make it faster.

use super::{Conv, Network, Op, Order, Shuffle, Step, Time, Value, lives};
use crate::Padding;

/// The channels that the fast kernels load at once.
const WIDE_LOAD: usize = 8;

pub(super) fn tune(steps: Vec<Step>) -> Vec<Step> {
    let mut steps = fold_norms(steps);
    sort_for_shuffles(&mut steps);
    pad_first_values(&mut steps);
    steps
}

/// Makes a pixel norm the ending of the convolution before it, if nothing else reads that.
fn fold_norms(mut steps: Vec<Step>) -> Vec<Step> {
    let (lives, mut same) = (lives::of(&steps), Vec::from_iter(0..=steps.len()));
    for index in 1..steps.len() {
        let Step { op: Op::PixelNorm(norm), input, .. } = steps[index] else { continue };
        let before = &mut steps[input - 1];
        if lives[input].readers.len() == 1 && matches!(before.op, Op::Conv(_)) {
            (before.ending.norm, same[index + 1]) = (Some(norm), input);
        }
    }
    prune(steps, &same)
}

/// Has a convolution write its channels in the order in which a shuffle takes them, which then copies whole pixels.
fn sort_for_shuffles(steps: &mut [Step]) {
    let lives = lives::of(steps);
    for index in 1..steps.len() {
        let Step { op: Op::Shuffle(shuffle), input, .. } = steps[index] else { continue };
        let sorted = Shuffle::new(shuffle.factors, shuffle.channels, Order::TimeChannel).tiled(shuffle.copies);
        let Step { op: Op::Conv(conv), ending, .. } = &mut steps[input - 1] else { continue };
        if lives[input].readers.len() == 1 && ending.ignores_channels() && conv.outputs == shuffle.block() {
            conv.sorted_for = Some(shuffle).filter(|&shuffle| shuffle != sorted);
            steps[index].op = Op::Shuffle(sorted);
        }
    }
}

/// Gives the narrow values at the start channels of zeros, up to a multiple that the fast kernels can load at once.
fn pad_first_values(steps: &mut [Step]) {
    let lives = lives::of(steps);
    for index in 1..steps.len() {
        // A shuffle takes the channels that it names, however many there are.
        let minds = |&&reader: &&usize| !matches!(steps[reader].op, Op::Shuffle(_)) || steps[reader].input != index;
        if lives[index].readers.iter().filter(minds).ne([&index]) || steps[index].input != index {
            break;
        }
        let [before, Step { op: Op::Conv(conv), norm: None, .. }] = &mut steps[index - 1..=index] else { break };
        if !before.ending.ignores_channels() {
            break;
        }
        conv.inputs = conv.inputs.next_multiple_of(WIDE_LOAD);
        before.channels = conv.inputs;
        if let Op::Conv(earlier) = &mut before.op {
            earlier.outputs = conv.inputs;
        }
    }
}

/// Reads `same[value]` in place of each value, and leaves out the steps that the result then does not need.
fn prune(mut steps: Vec<Step>, same: &[Value]) -> Vec<Step> {
    let mut is_needed = vec![false; same.len()];
    is_needed[same[steps.len()]] = true;
    for (index, step) in steps.iter_mut().enumerate().rev() {
        rename(step, same);
        if is_needed[index + 1] {
            step.sources().for_each(|source| is_needed[source] = true);
        }
    }
    let (mut kept, mut numbers) = (Vec::new(), vec![0; same.len()]);
    for (index, mut step) in steps.into_iter().enumerate().filter(|(index, _)| is_needed[index + 1]) {
        rename(&mut step, &numbers);
        kept.push(step);
        numbers[index + 1] = kept.len();
    }
    kept
}

fn rename(step: &mut Step, names: &[Value]) {
    step.input = names[step.input];
    step.ending.residuals.iter_mut().for_each(|residual| residual.from = names[residual.from]);
    if let Op::Lead(rest) = &mut step.op {
        *rest = names[*rest];
    }
}

impl Network {
    /// The same network with the caller's choice of padding.
    pub fn with_padding(mut self, padding: Padding) -> Self {
        for step in &mut self.steps {
            // Uneven padding is a layer of its own in PyTorch, and always zeros.
            if let Op::Conv(conv) | Op::Append(conv) = &mut step.op
                && conv.padding[0] == conv.padding[1]
            {
                conv.border = conv.border.or(Some(padding));
            }
        }
        self
    }

    /// The network of 2-D layers that does the same to a clip of one frame, if there is one. Zeros stand around that
    /// frame, so each convolution keeps one tap in time.
    pub fn still(&self) -> Option<Self> {
        let (frames, mut steps) = (self.frames(1, true), self.steps.clone());
        let mut same = Vec::from_iter(0..=steps.len());
        for (index, step) in steps.iter_mut().enumerate().filter(|(index, _)| frames[index + 1] > 0) {
            let (is_one, is_plain) = (frames[index + 1] == 1, step.ending.residuals.is_empty());
            match (&mut step.op, self.readers(index + 1)) {
                (Op::Shuffle(shuffle), &[reader]) if !is_one && is_plain => {
                    let Op::DropFrames(count) = self.steps[reader].op else { return None };
                    *shuffle = shuffle.frame(count);
                }
                _ if !is_one => return None,
                (Op::DropFrames(_) | Op::Lead(_), _) => same[index + 1] = same[step.input],
                (Op::Conv(Conv { time: Time { repeats_edge: true, .. }, .. }), _) => return None,
                (Op::Conv(conv), _) => {
                    (conv.first_tap, conv.time) = (conv.first_tap + conv.time.padding[0], Time::NONE)
                }
                _ => {}
            }
        }
        let still = || Self::new(self.input, self.in_channels, prune(steps, &same), self.params.clone());
        (frames[self.steps.len()] == 1 && self.transformer.is_none()).then(still)
    }
}
