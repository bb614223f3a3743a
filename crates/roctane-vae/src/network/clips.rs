//! Carries out a course on clips: window by window, stage by stage and tile by tile.

use std::ops::Range;

use roctane::ALIGNMENT;

use super::step::Runner;
use super::stream::{Errand, Stream, Window};
use crate::Result;
use crate::graph::Value;
use crate::tiling::{Course, Problem, Timeline, tiles};

/// A course, and what it was chosen for.
#[derive(Clone, Copy)]
struct Trip<'a> {
    problem: &'a Problem<'a>,
    timeline: &'a Timeline<'a>,
    course: &'a Course,
}

impl Runner<'_, '_, '_> {
    pub fn run_clips(mut self, problem: &Problem, course: &Course) -> Result<()> {
        let timeline = &Timeline::new(self.geometry.network, self.port.shapes.input[0], course.together);
        let trip = Trip { problem, timeline, course };
        let is_tiled = course.stages[0].tiles > 1;
        self.port.stream(if is_tiled { timeline.made(1 + course.window)[0] } else { 0 });
        self.device.repeat_in_plan(self.port.shapes.clips, |clip| self.run_clip(trip, clip))?;
        let Some(pace) = &mut self.pace else { return Ok(()) };
        self.device.marker()?.wait()?;
        pace.finish()
    }

    fn run_clip(&mut self, trip: Trip, clip: usize) -> Result<()> {
        let Trip { timeline, course, .. } = trip;
        let (device, windows) = (self.device, timeline.windows(course.window));
        let is_steady = |index: usize| {
            let turns = timeline.window(course.window, index);
            timeline.steady.start <= turns.start && turns.end <= timeline.steady.end && index + 1 < windows
        };
        let mut parked = vec![Vec::new(); course.stages.iter().map(|stage| stage.tiles).sum()];
        let mut next = 0;
        while next < windows {
            let alike = (next..windows).take_while(|&index| is_steady(index)).count().max(1);
            let turns = |index: usize| timeline.window(course.window, next + index);
            device.repeat_in_plan(alike, |index| self.run_window(trip, clip, turns(index), &mut parked))?;
            next += alike;
        }
        Ok(())
    }

    /// `parked` has what each tile of each stage held when the last window ended.
    fn run_window(&mut self, trip: Trip, clip: usize, turns: Range<usize>, parked: &mut [Vec<u8>]) -> Result<()> {
        let Trip { problem, timeline, course } = trip;
        let (is_real, mut parked, mut input) = (!self.port.is_rehearsing, parked.iter_mut(), None);
        let [before, after] = [turns.start, turns.end].map(|turn| timeline.made(turn));
        for stage in &course.stages {
            let frames = before[stage.to]..after[stage.to];
            let output = (stage.to + 1 < after.len()).then(|| self.window(stage.to, frames)).transpose()?;
            for (area, parked) in tiles(self.geometry.sizes[stage.to], stage.tile).zip(&mut parked) {
                let errand =
                    Errand { problem, timeline, stage, clip, area, input: input.as_ref(), output: output.as_ref() };
                let mut stream = Stream::new(self, errand, turns.start);
                stream.resume(is_real.then_some(parked))?;
                stream.run(turns.clone())?;
                if is_real && turns.end < timeline.turns {
                    stream.park(parked)?;
                }
            }
            input = output;
        }
        Ok(())
    }

    /// Its frames are all aligned alike, so that a convolution's algorithm does not depend on which it reads.
    fn window(&self, value: Value, frames: Range<usize>) -> Result<Window> {
        let ([height, width], channels) = (self.geometry.sizes[value], self.geometry.network.channels(value));
        let pitch = (height * width * channels).next_multiple_of(ALIGNMENT);
        let memory = self.device.empty(&[frames.len(), pitch], self.parameters.dtype)?;
        let (shape, strides) = ([frames.len(), channels, height, width], [pitch, 1, width * channels, channels]);
        Ok(Window { first: frames.start, frames: memory.strided(0, &shape, &strides)? })
    }
}
