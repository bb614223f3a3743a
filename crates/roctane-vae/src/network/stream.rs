//! One tile of one stage, on its way through a clip.
//!
//! Frames are pulled, depth first: a step makes a few only when the next one needs them, and each is dropped once all its
//! readers have passed it. So the stream holds little more than what the taps in time will read again.

use std::collections::VecDeque;
use std::ops::Range;

use roctane::Tensor;

use super::ends::{Region, crop};
use super::piece::{Piece, scheduled};
use super::slots::Slots;
use super::step::{Operands, Places, Runner};
use crate::formats::host;
use crate::graph::{Op, Value};
use crate::tiling::{Area, Footprint, Problem, Stage, Timeline};
use crate::{Error, Result};

/// Whole frames of a value between two stages, from the frame `first` on.
pub(super) struct Window {
    pub first: usize,
    pub frames: Tensor,
}

impl Window {
    fn part(&self, frames: &Range<usize>, area: Area) -> Result<Tensor> {
        crop(&self.frames.narrow(0, frames.start - self.first, frames.len())?, area)
    }
}

/// What a stream is to do. Without a window, an end is the caller's.
pub(super) struct Errand<'a> {
    pub problem: &'a Problem<'a>,
    pub timeline: &'a Timeline<'a>,
    pub stage: &'a Stage,
    pub clip: usize,
    pub area: Area,
    pub input: Option<&'a Window>,
    pub output: Option<&'a Window>,
}

/// One value's state.
#[derive(Clone)]
struct Lane {
    area: Area,
    /// The most frames that are made at once.
    together: usize,
    /// The runs of frames that end with the latest.
    runs: VecDeque<Piece>,
}

pub(super) struct Stream<'s, 'a, 'e, 'p> {
    runner: &'s mut Runner<'a, 'e, 'p>,
    errand: Errand<'s>,
    /// By value, from the stage's first.
    lanes: Vec<Lane>,
    slots: Slots,
    /// By value: the frames that have been made, and those that will be when this turn ends.
    made: Vec<usize>,
    goal: Vec<usize>,
}

impl<'s, 'a, 'e, 'p> Stream<'s, 'a, 'e, 'p> {
    pub fn new(runner: &'s mut Runner<'a, 'e, 'p>, errand: Errand<'s>, turn: usize) -> Self {
        let (Errand { problem, timeline, stage, .. }, network) = (&errand, runner.geometry.network);
        let Footprint { source, reaches } = runner.geometry.footprint(stage.from, stage.to, errand.area);
        let (mut lanes, mut lengths) = (Vec::<Lane>::new(), Vec::new());
        let areas = std::iter::once(source).chain(reaches.iter().map(|reach| reach.map(|reach| reach.writes)));
        for (value, area) in (stage.from..).zip(areas) {
            let together = match lanes.last() {
                Some(conv) if value > stage.from + 1 && network.rides(value - 1) => conv.together,
                _ => problem.launch_frames(timeline, value.saturating_sub(1), area),
            };
            if value < stage.to && timeline.held[value] > 0 {
                lengths.push(together * network.channels(value) * area[0].len() * area[1].len());
            }
            lanes.push(Lane { area, together, runs: VecDeque::new() });
        }
        let (slots, made) = (Slots::new(lengths, runner.parameters.dtype), timeline.made(turn));
        Self { runner, errand, lanes, slots, goal: made.clone(), made }
    }

    /// Once a turn ends as it began, all the steady ones after it are alike, and a plan has them only once.
    pub fn run(&mut self, turns: Range<usize>) -> Result<()> {
        let (device, steady) = (self.runner.device, self.errand.timeline.steady.clone());
        let (mut turn, alike_end) = (turns.start, steady.end.min(turns.end));
        while turn < turns.end {
            let before = self.form();
            self.turn(turn)?;
            turn += 1;
            if turn > steady.start && turn < alike_end && self.form() == before {
                device.repeat_in_plan(alike_end - turn, |index| self.turn(turn + index))?;
                (turn, self.made) = (alike_end, self.errand.timeline.made(alike_end));
            }
        }
        Ok(())
    }

    /// All that decides what the next turn launches and allocates, but for its number.
    fn form(&self) -> (usize, Vec<Vec<usize>>) {
        let lengths = |lane: &Lane| lane.runs.iter().map(|run| run.tensor.shape()[0]).collect();
        (self.slots.count(), self.lanes.iter().map(lengths).collect())
    }

    fn turn(&mut self, turn: usize) -> Result<()> {
        let Errand { timeline, stage, .. } = self.errand;
        self.goal = timeline.made(turn + 1);
        let count = |frames: &[usize]| frames[stage.from + 1..=stage.to].iter().sum::<usize>() as f64;
        let share = (count(&self.goal) - count(&self.made)) / count(&timeline.totals);
        for value in (stage.from.max(1)..=stage.to).rev() {
            self.pull(value, self.goal[value])?;
        }
        self.runner.advance(stage.seconds * share / stage.tiles as f64)
    }

    fn lane(&self, value: Value) -> &Lane {
        &self.lanes[value - self.errand.stage.from]
    }

    /// Makes a value's frames up to `end`.
    fn pull(&mut self, value: Value, end: usize) -> Result<()> {
        let (network, from) = (self.runner.geometry.network, self.errand.stage.from);
        while self.made[value] < end {
            let start = self.made[value];
            let frames = start..self.goal[value].min(start + self.lane(value).together);
            match value {
                _ if frames.is_empty() => return scheduled(None),
                _ if value == from => self.take_input(frames)?,
                _ if value > from + 1 && network.rides(value - 1) => self.pull(value - 1, end)?,
                _ => self.make(value - 1, frames)?,
            }
        }
        Ok(())
    }

    fn take_input(&mut self, frames: Range<usize>) -> Result<()> {
        let value = self.errand.stage.from;
        let mut area = self.runner.whole(value);
        let mut tensor = scheduled(self.errand.input)?.part(&frames, area)?;
        if self.errand.timeline.held[value] > 0 {
            let part = self.runner.piece(value, area, tensor).part(self.runner.device, self.lane(value).area)?;
            (tensor, area) = (self.place(value, frames.len())?, self.lane(value).area);
            self.runner.device.copy(&part, &tensor)?;
        }
        self.add(value, self.runner.piece(value, area, tensor));
        self.release(value)
    }

    /// Runs step `index` for the first of `frames`, and for as many more as one launch can take.
    fn make(&mut self, index: usize, mut frames: Range<usize>) -> Result<()> {
        let Errand { timeline, stage, clip, output, .. } = self.errand;
        let (network, value, area) = (self.runner.geometry.network, index + 1, self.lane(index + 1).area);
        let step = &network.steps[index];
        if matches!(step.op, Op::Lead(_)) && frames.start == 0 {
            frames.end = 1;
        }
        let reads =
            |frames: Range<usize>| step.frames_read(frames).filter(|(source, read)| *source > 0 && read.end > 0);
        for (source, read) in reads(frames.clone()) {
            self.pull(source, timeline.totals[source].min(read.end as usize))?;
        }
        // Only taps in time can read frames that lie apart.
        let is_apart = |(source, read): (Value, Range<isize>)| self.runs(source, read).is_ok_and(|runs| runs.len() > 1);
        while reads(frames.clone()).skip(usize::from(step.time().taps > 1)).any(is_apart) {
            frames.end -= 1;
        }
        let mut operands = Operands { clip, images: frames.clone(), ..Operands::default() };
        for (source, read) in reads(frames.clone()) {
            if operands.runs.is_empty() {
                (operands.runs, operands.zeros) = self.padded(source, read, step.time().repeats_edge)?;
            } else {
                operands.residuals.extend(self.runs(source, read)?);
            }
        }

        let is_inner = value < stage.to;
        if matches!(step.op, Op::DropFrames(_) | Op::Lead(_)) && timeline.held[value] == 0 && is_inner {
            self.add(value, scheduled(operands.runs.pop())?);
        } else {
            let result = match output.filter(|_| !is_inner) {
                Some(window) => window.part(&frames, area)?,
                None => self.place(value, frames.len())?,
            };
            let rider = (is_inner && network.rides(value)).then(|| self.place(value + 1, frames.len())).transpose()?;
            let places = Places { result, rider, moment_groups: None };
            self.runner.run(index, area, &operands, &places)?;
            if let Some(rider) = places.rider {
                self.add(value + 1, self.runner.piece(value + 1, area, rider));
            }
            self.add(value, self.runner.piece(value, area, places.result));
        }
        drop(operands);
        step.sources().filter(|&source| source > 0).try_for_each(|source| self.release(source))?;
        let Some(finished) = (!is_inner).then(|| self.lanes[stage.to - stage.from].runs.pop_back()).flatten() else {
            return self.release(value);
        };
        if output.is_none() {
            self.runner.port.deliver(self.runner.device, &Region { clip, images: frames, area }, &finished.tensor)?;
        }
        Ok(())
    }

    /// Memory for frames of a value. It is as large for a few as for a full launch, so a short clip has a long one's peak.
    fn place(&mut self, value: Value, frames: usize) -> Result<Tensor> {
        let (&Lane { area, together, .. }, channels) = (self.lane(value), self.runner.geometry.network.channels(value));
        let full = if value < self.errand.stage.to && self.errand.timeline.held[value] > 0 {
            self.slots.take(self.runner.device, [together, channels, area[0].len(), area[1].len()])?
        } else {
            self.runner.allocate(together, channels, area)?
        };
        Ok(full.narrow(0, 0, frames)?)
    }

    fn add(&mut self, value: Value, run: Piece) {
        self.made[value] += run.tensor.shape()[0];
        self.lanes[value - self.errand.stage.from].runs.push_back(run);
    }

    /// Drops the frames of a value that no step will read again.
    fn release(&mut self, value: Value) -> Result<()> {
        let lasting = self.errand.timeline.lasting(value, &self.made);
        let runs = self.runs(value, lasting.start as isize..lasting.end as isize)?;
        self.lanes[value - self.errand.stage.from].runs = runs.into();
        Ok(())
    }

    /// Those of `frames` that lie in the clip.
    fn runs(&self, value: Value, frames: Range<isize>) -> Result<Vec<Piece>> {
        let (first, mut end, mut runs) = (frames.start.max(0) as usize, self.made[value], Vec::new());
        for run in self.lane(value).runs.iter().rev() {
            let start = end - run.tensor.shape()[0];
            let shared = start.max(first)..end.min(frames.end.max(0) as usize);
            if !shared.is_empty() {
                runs.insert(0, run.narrow(shared.start - start, shared.len())?);
            }
            end = start;
        }
        scheduled((end <= first).then_some(runs))
    }

    /// The runs of `frames`, and the frames of zeros before and after them.
    fn padded(&self, value: Value, frames: Range<isize>, repeats_edge: bool) -> Result<(Vec<Piece>, [usize; 2])> {
        let total = self.errand.timeline.totals[value] as isize;
        let [before, after] = [-frames.start, frames.end - total].map(|count| count.max(0) as usize);
        let runs = self.runs(value, frames)?;
        if !repeats_edge {
            return Ok((runs, [before, after]));
        }
        let (first, last) = (scheduled(runs.first())?, scheduled(runs.last())?);
        let (first, last) = (first.narrow(0, 1)?, last.narrow(last.tensor.shape()[0] - 1, 1)?);
        Ok(([vec![first; before], runs, vec![last; after]].concat(), [0, 0]))
    }

    /// The frames that the stream holds, as bytes on the host. It takes no memory on the device.
    pub fn park(&self, parked: &mut Vec<u8>) -> Result<()> {
        let runs = || self.lanes.iter().flat_map(|lane| &lane.runs).map(|run| &run.tensor);
        let size = |tensor: &Tensor| tensor.len() * tensor.dtype().size();
        let bytes = runs().map(size).sum();
        if parked.len() != bytes {
            *parked = host::zeros(bytes).map_err(Error::Input)?;
        }
        let mut rest = &mut parked[..];
        for tensor in runs() {
            let bytes = scheduled(rest.split_off_mut(..size(tensor)))?;
            self.runner.device.read_bytes(&tensor.permute(&[0, 2, 3, 1])?, bytes)?;
        }
        Ok(())
    }

    /// Takes back the frames that the last window left, or in a rehearsal only their memory.
    pub fn resume(&mut self, mut parked: Option<&[u8]>) -> Result<()> {
        let (Errand { timeline, stage, .. }, device) = (&self.errand, self.runner.device);
        let lasting: Vec<_> =
            (stage.from.max(1)..stage.to).map(|value| (value, timeline.lasting(value, &self.made))).collect();
        for (value, frames) in lasting {
            let &Lane { area, together, .. } = self.lane(value);
            self.made[value] = frames.start;
            for start in frames.clone().step_by(together) {
                let place = self.place(value, together.min(frames.end - start))?;
                let (dense, dtype) = (place.permute(&[0, 2, 3, 1])?, place.dtype());
                let bytes = parked.as_mut().map(|rest| scheduled(rest.split_off(..place.len() * dtype.size())));
                let frames = match bytes.transpose()? {
                    Some(bytes) => device.tensor_from_bytes(bytes, dense.shape(), dtype)?,
                    None => device.empty(dense.shape(), dtype)?,
                };
                device.copy(&frames, &dense)?;
                self.add(value, self.runner.piece(value, area, place));
            }
        }
        Ok(())
    }
}
