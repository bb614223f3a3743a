//! How a clip goes through a network in the memory that there is.
//!
//! Whole frames stream through all the layers, each of which holds the few that it will read again. If those do not
//! fit, the network is cut into *stages*, and time into *windows*. Each tile of a stage streams through a window alone,
//! and what it holds then waits on the host for the next one. So no memory grows with the length of the clip.

use super::cost::{LAUNCH_SECONDS, host_seconds};
use super::search::sides;
use super::{Area, Problem, Timeline};
use crate::graph::Value;

/// Into how many parts an axis may be cut. Cuts between the layers save as much, with less halo.
const COUNTS: [usize; 7] = [1, 2, 3, 4, 5, 6, 8];
/// The turns that a window may have.
const WINDOWS: [usize; 11] = [1, 2, 3, 4, 6, 8, 10, 12, 16, 20, 32];
/// The host gathers the pictures of a window, so it has at most this many.
const MOST_WINDOW_FRAMES: usize = 128;
/// Beside what lasts, a stage holds about this many of its largest value, or of attention's.
const WORKING_VALUES: f64 = 4.0;
const ATTENTION_VALUES: f64 = 6.0;

/// The steps from one value to another, where no other is pending.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Stage {
    pub from: Value,
    pub to: Value,
    /// The height and width of a tile of `to`.
    pub tile: [usize; 2],
    pub tiles: usize,
    /// The cost model's estimates: for the clip, for one tile, and for all tiles' way to the host and back.
    pub seconds: f64,
    bytes: f64,
    parking_seconds: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Course {
    /// As [`Timeline::together`].
    pub together: usize,
    /// In turns.
    pub window: usize,
    pub stages: Vec<Stage>,
    /// The cost model's estimates for one clip.
    pub seconds: f64,
    pub bytes: f64,
}

impl Course {
    pub fn tiles(&self) -> usize {
        self.stages.iter().map(|stage| stage.tiles).max().unwrap_or(1)
    }
}

impl Problem<'_> {
    /// The frames that step `index` makes in one launch over `area`: as few as fill the chip.
    pub fn launch_frames(&self, timeline: &Timeline, index: usize, area: Area) -> usize {
        let (network, step) = (self.geometry.network, &self.geometry.network.steps[index]);
        let values = area[0].len() as f64 * area[1].len() as f64;
        let channels = if network.rides(index) { self.widest(index - 1) } else { self.widest(index) };
        let wanted = (self.full_launch() / (values * channels as f64)).round().clamp(1.0, timeline.together as f64);
        // It must not make its input wait for company either.
        let most = timeline.rates[index + 1].min(timeline.together / step.time().stride).max(1);
        (wanted as usize).next_power_of_two().min(most)
    }

    fn widest(&self, index: usize) -> usize {
        let (network, step) = (self.geometry.network, &self.geometry.network.steps[index]);
        step.channels.max(network.channels(step.input) / step.zoom()[0].pow(2))
    }

    /// The course that streams whole frames through all the layers at once.
    pub fn unbroken(&self, timeline: &Timeline) -> Course {
        let last = self.geometry.network.steps.len();
        let stages = Vec::from_iter(self.stages(timeline, last, self.geometry.sizes[last]).pop());
        let (seconds, bytes) = (stages[0].seconds, stages[0].bytes);
        Course { together: timeline.together, window: timeline.turns, stages, seconds, bytes }
    }

    /// Each stage that ends at `to` in tiles of `tile`, the shortest first.
    fn stages(&self, timeline: &Timeline, to: Value, tile: [usize; 2]) -> Vec<Stage> {
        let (network, (area, tiles)) = (self.geometry.network, self.typical(to, tile));
        let wide = self.wide_bytes(area, network.channels(to));
        let handing = if to == network.steps.len() { self.link_seconds(wide) } else { LAUNCH_SECONDS };
        let (mut seconds, mut working) = (handing * timeline.share(to), wide);
        let (mut lasting, mut parking, mut stages) = (0.0, 0.0, Vec::new());
        for (index, reach) in self.geometry.footprint(0, to, area).reaches.into_iter().enumerate().rev() {
            let (step, value, area) = (&network.steps[index], index + 1, reach.map(|reach| reach.writes));
            let (frames, bytes) = (self.launch_frames(timeline, index, area), self.bytes(area, step.channels));
            if value < to && timeline.held[value] > 0 {
                lasting += timeline.held[value].next_multiple_of(frames) as f64 * bytes;
                parking += 2.0 * timeline.held[value] as f64 * host_seconds(bytes);
            }
            let stage = |from, seconds: f64, working: f64| {
                let (seconds, parking_seconds) = (seconds * tiles as f64, parking * tiles as f64);
                Stage { from, to, tile, tiles, seconds, bytes: lasting + working, parking_seconds }
            };
            if value < to && network.pending(value).next().is_none() {
                stages.push(stage(value, seconds, working));
            }
            if step.is_attention() && tiles > 1 {
                break;
            }
            seconds += self.step_seconds(index, reach, frames) * timeline.share(value) / frames as f64;
            let values = if step.is_attention() { ATTENTION_VALUES } else { WORKING_VALUES };
            working = working.max(values * frames as f64 * bytes);
            if index == 0 {
                stages.push(stage(0, seconds, working));
            }
        }
        stages
    }
}

/// All the stages that a network can be cut into.
pub(crate) struct Staging<'a> {
    problem: &'a Problem<'a>,
    timeline: Timeline<'a>,
    /// In the order of their ends.
    stages: Vec<Stage>,
}

impl<'a> Staging<'a> {
    pub fn new(problem: &'a Problem<'a>, timeline: Timeline<'a>) -> Self {
        let (network, mut stages) = (problem.geometry.network, Vec::new());
        for to in (1..=network.steps.len()).filter(|&to| network.pending(to).next().is_none()) {
            let [heights, widths] =
                problem.geometry.sizes[to].map(|size| sides(size, problem.geometry.grain(to), &COUNTS));
            for tile in heights.iter().flat_map(|&height| widths.iter().map(move |&width| [height, width])) {
                stages.extend(problem.stages(&timeline, to, tile));
            }
        }
        Self { problem, timeline, stages }
    }

    /// The fastest course that is expected to fit in `room` bytes.
    pub fn fastest(&self, room: f64) -> Option<Course> {
        let most = MOST_WINDOW_FRAMES / (self.timeline.together * self.problem.geometry.network.time_factor);
        let windows = WINDOWS.into_iter().filter(|&window| window <= most.max(1));
        let fastest = |window| self.fastest_in(window, (self.timeline.windows(window) - 1) as f64, room);
        windows.filter_map(fastest).min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }

    /// As [`fastest`](Self::fastest) with windows of one turn, and as if there were many. It is the same for any length.
    pub fn smallest(&self, room: f64) -> Option<Course> {
        self.fastest_in(1, self.timeline.share(0) / self.timeline.rates[0] as f64, room)
    }

    /// The least room in which [`fastest`](Self::fastest) finds a course.
    pub fn least_room(&self) -> f64 {
        let mut least = vec![f64::INFINITY; self.timeline.totals.len()];
        least[0] = 0.0;
        for stage in &self.stages {
            least[stage.to] = least[stage.to].min(least[stage.from].max(self.bytes(stage, 1)));
        }
        least[least.len() - 1]
    }

    /// A shortest path over the values, for a clip that is parked so many times.
    fn fastest_in(&self, window: usize, partings: f64, room: f64) -> Option<Course> {
        let values = self.timeline.totals.len();
        let mut best: Vec<Option<(f64, &Stage)>> = vec![None; values];
        for stage in self.stages.iter().filter(|stage| self.bytes(stage, window) <= room) {
            let Some(before) = best[stage.from].map(|best| best.0).or((stage.from == 0).then_some(0.0)) else {
                continue;
            };
            let seconds = before + stage.seconds + partings * stage.parking_seconds;
            if best[stage.to].is_none_or(|best| seconds < best.0) {
                best[stage.to] = Some((seconds, stage));
            }
        }
        let path = std::iter::successors(best[values - 1], |(_, stage)| best[stage.from]);
        let with_parking =
            |stage: &Stage| Stage { seconds: stage.seconds + partings * stage.parking_seconds, ..*stage };
        let mut stages: Vec<_> = path.map(|(_, stage)| with_parking(stage)).collect();
        stages.reverse();
        let bytes = stages.iter().map(|stage| self.bytes(stage, window)).fold(0.0, f64::max);
        Some(Course { together: self.timeline.together, window, stages, seconds: best[values - 1]?.0, bytes })
    }

    /// With a window of whole frames at each end that is not the caller's.
    fn bytes(&self, stage: &Stage, window: usize) -> f64 {
        let ends = [stage.from, stage.to].into_iter().filter(|&end| end > 0 && end + 1 < self.timeline.totals.len());
        let frames = |end: Value| (1 + window * self.timeline.rates[end]) as f64;
        stage.bytes + ends.map(|end| frames(end) * self.problem.whole_bytes(end)).sum::<f64>()
    }
}
