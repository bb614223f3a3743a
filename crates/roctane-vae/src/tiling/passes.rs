//! What a pass is expected to cost in time and memory. It only ranks schedules: a rehearsal gives the exact peak.

use super::cost::LAUNCH_SECONDS;
use super::{Area, Goal, Pass, Problem, overwritten};
use crate::graph::{Op, Value};

/// Partial moments, as a share of the value that they describe.
const MOMENTS_SHARE: f64 = 1.0 / 32.0;
/// The norms that are settled, as a share of the checkpoints. It keeps those from filling the room to the byte.
const NORMS_SHARE: f64 = 1.0 / 1024.0;

impl Problem<'_> {
    /// A pass in tiles of `tile`, with its cost.
    pub(super) fn pass(&self, from: Value, to: Value, goal: Goal, tile: [usize; 2]) -> Pass {
        let (typical, tiles) = self.typical(to, tile);
        let (seconds, most_bytes) = self.tile(from, to, goal, typical);
        let packing = if goal == Goal::Keys { self.whole_bytes(to) } else { 0.0 };
        let bytes = self.resident_bytes(from, to, goal) + packing.max(most_bytes * self.slack) * self.images as f64;
        Pass { from, to, goal, tile, tiles, seconds: seconds * tiles as f64, bytes }
    }

    /// What stays on the device throughout a pass, whatever its tiles.
    pub(super) fn resident_bytes(&self, from: Value, to: Value, goal: Goal) -> f64 {
        let network = self.geometry.network;
        let kept = network.pending(from).chain([from]).filter(|&value| value > 0);
        let kept: f64 = kept.map(|value| self.whole_bytes(value)).sum();
        let wholes = match goal {
            Goal::Moments | Goal::Deliver => 0,
            Goal::Keys => 2,
            Goal::Keep => {
                2 * u8::from(network.steps[to - 1].is_attention()) + u8::from(overwritten(network, from, to).is_none())
            }
        };
        (kept + f64::from(wholes) * self.whole_bytes(to)) * self.images as f64 * (1.0 + NORMS_SHARE)
    }

    /// The seconds of one tile, and the most bytes that it holds for each image.
    fn tile(&self, from: Value, to: Value, goal: Goal, area: Area) -> (f64, f64) {
        let network = self.geometry.network;
        let (mut seconds, mut most) = (0.0, 0.0_f64);
        // Each buffer's latest value and its bytes. A view of a checkpoint holds nothing more.
        let mut buffers: Vec<(Value, f64)> = Vec::new();
        let held = |buffers: &[(Value, f64)]| buffers.iter().map(|(_, bytes)| bytes).sum::<f64>();
        for (index, reach) in (from..to).zip(self.geometry.footprint(from, to, area).reaches) {
            let (step, area) = (&network.steps[index], reach.map(|reach| reach.writes));
            let (size, is_last) = (self.bytes(area, step.channels), index + 1 == to);
            seconds += self.step_seconds(index, reach, self.images);
            if step.is_attention() {
                most = most.max(held(&buffers) + 2.0 * size);
            }
            let appended = matches!(step.op, Op::Append(_)).then_some(step.input);
            let reused = appended.or(network.spent_residual(index));
            match buffers.iter_mut().find(|(value, _)| Some(*value) == reused) {
                _ if is_last && goal == Goal::Keep => {}
                Some((value, _)) => *value = if appended.is_some() { *value } else { index + 1 },
                None if appended.is_some_and(|input| input > from) => {}
                None => buffers.push((index + 1, self.bytes(area, network.room(index + 1)))),
            }
            let entering = if step.op == Op::Enter { 2.0 * self.wide_bytes(area, network.in_channels) } else { 0.0 };
            let rider = if !is_last && network.rides(index + 1) { size } else { 0.0 };
            let moments = if is_last { size * MOMENTS_SHARE } else { 0.0 };
            most = most.max(held(&buffers) + entering + rider + moments + self.wrapped_bytes(index, reach));
            buffers.retain(|&(value, _)| value == index + 1 || network.buffer_end(value) > index);
        }
        match (goal, network.steps.get(to).map(|step| &step.op)) {
            (Goal::Keys, Some(Op::Attention(attention))) => {
                seconds += 2.0 * self.conv_seconds(&attention.key, area, self.images);
                let normed = attention.norm.map_or(0.0, |_| self.bytes(area, network.channels(to)));
                most = most.max(held(&buffers) + normed);
            }
            (Goal::Deliver, _) => {
                let wide = self.wide_bytes(area, network.channels(to));
                seconds += self.link_seconds(wide * self.images as f64);
                most = most.max(held(&buffers) + wide);
            }
            _ => seconds += 2.0 * LAUNCH_SECONDS,
        }
        (seconds, most)
    }
}
