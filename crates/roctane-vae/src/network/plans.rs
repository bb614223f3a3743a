//! Finds an engine's plans, remembers them and runs them.

use std::sync::Arc;

use roctane::{ALIGNMENT, Available, DType, Device, MemoryLimit};

use super::ends::{Ends, Port, Shapes, check_finite};
use super::fit::{self, Fit, Rehearse, Work};
use super::pace::Pace;
use super::parameters::Parameters;
use super::step::Runner;
use super::{Callback, Engine, lock, no_room, transformer};
use crate::tiling::{Geometry, Problem, Speed};
use crate::{Error, Report, Result};

const REMEMBERED_PLANS: usize = 16;

/// All that a plan depends on, but for the room.
#[derive(Clone, Copy, PartialEq)]
struct Task {
    shapes: Shapes,
    dtype: DType,
    /// The type of the caller's tensors and the number of scalings, unless the ends are on the host.
    tensors: Option<(DType, usize)>,
}

impl Task {
    fn new(shapes: Shapes, dtype: DType, ends: &Ends) -> Self {
        let tensors =
            if let Ends::Device { input, scalings, .. } = ends { Some((input.dtype(), scalings.len())) } else { None };
        Self { shapes, dtype, tensors }
    }
}

pub(super) struct Remembered {
    task: Task,
    room: usize,
    fit: Arc<Fit>,
}

impl Remembered {
    /// Free memory wavers, and a little more of it is not worth a new search.
    fn serves(&self, task: Task, room: usize) -> bool {
        let fits = self.fit.plan.peak_bytes() <= room || self.room == room;
        self.task == task && fits && (self.fit.is_best || room - room / 8 <= self.room)
    }
}

impl Engine {
    /// Runs the fastest plan that fits, and smaller ones for as long as the memory turns out not to be there.
    pub(super) fn run_in(
        &self,
        parameters: &Parameters,
        ends: &mut Ends,
        shapes: Shapes,
        progress: &mut Option<Callback>,
    ) -> Result<Report> {
        let (problem, mut ceiling) = (self.problem(Task::new(shapes, parameters.dtype, ends))?, usize::MAX);
        loop {
            let available = self.device.available()?;
            let room = available.bytes.min(ceiling);
            let fit = self.fit(parameters, ends, shapes, room)?;
            let peak = fit.plan.peak_bytes();
            if peak > available.bytes && available.limit == MemoryLimit::Budget {
                return Err(no_room(peak, self.held(available), available.bytes, available.limit));
            }
            // With no budget, the smallest plan is tried anyway: drivers under-report, and some allocators spill.
            let outcome = self.device.run(&fit.plan, |device| {
                let seconds = fit.work.seconds(shapes);
                let pace = progress.as_mut().map(|callback| Pace::start(&mut **callback, seconds)).transpose()?;
                job(device, parameters, &problem, Port::new(ends, shapes, false), &fit.work, pace)?;
                Ok(device.memory().reserved)
            });
            match outcome {
                Err(Error::Runtime(roctane::Error::OutOfMemory { available: left, limit, .. })) if peak > room => {
                    return Err(no_room(peak, self.held(available), left.min(available.bytes), limit));
                }
                Err(Error::Runtime(error)) if error.is_out_of_memory() => {
                    tracing::warn!("{error}; trying a smaller plan");
                    ceiling = peak / 4 * 3;
                }
                Err(error) => return Err(error),
                Ok(reserved) => {
                    if let (Work::Clips(_) | Work::Tiles(_), Ends::Device { output: Some(output), .. }) =
                        (&fit.work, &ends)
                    {
                        check_finite(&self.device, output, parameters.dtype)?;
                    }
                    return self.report(&fit, parameters.dtype, available, reserved);
                }
            }
        }
    }

    fn problem(&self, Task { shapes, dtype, tensors }: Task) -> Result<Problem<'_>> {
        let speed = Speed::of(self.device.chip(), self.device.matrix_path(dtype)?);
        let geometry = Geometry::new(&self.half.network, [shapes.input[2], shapes.input[3]]);
        Ok(Problem { geometry, images: 1, element_bytes: dtype.size(), on_host: tensors.is_none(), speed, slack: 1.0 })
    }

    pub(super) fn fit(
        &self,
        parameters: &Parameters,
        ends: &mut Ends,
        shapes: Shapes,
        room: usize,
    ) -> Result<Arc<Fit>> {
        let task = Task::new(shapes, parameters.dtype, ends);
        let mut plans = lock(&self.plans);
        let serves = |known: &Remembered| known.serves(task, room) && known.fit.plan.is_current(&self.device);
        let known = plans.iter().position(serves).and_then(|index| plans.remove(index));
        let entry = match known {
            Some(known) => known,
            None => {
                let problem = self.problem(task)?;
                let rehearse: Rehearse = &mut |work, room| {
                    let port = Port::new(ends, shapes, true);
                    self.device.plan_within(room, |device| job(device, parameters, &problem, port, work, None))
                };
                let fit = match &self.half.network.transformer {
                    Some(model) => transformer::fit(model, shapes, problem.speed, room, rehearse)?,
                    None if self.half.network.is_still() => fit::stills(&problem, shapes.input[0], room, rehearse)?,
                    None => fit::clips(&problem, shapes.input[0], room, rehearse)?,
                };
                tracing::debug!(room, plan = ?fit.plan, tiles = fit.work.tiles(), "chose a plan");
                Remembered { task, room, fit: Arc::new(fit) }
            }
        };
        let fit = Arc::clone(&entry.fit);
        plans.push_front(entry);
        plans.truncate(REMEMBERED_PLANS);
        Ok(fit)
    }

    /// The working memory that other tensors keep from a plan.
    pub(super) fn held(&self, available: Available) -> usize {
        let memory = self.device.memory();
        let unavailable = |budget: usize| budget.saturating_sub(available.bytes) / ALIGNMENT * ALIGNMENT;
        memory.budget.map_or(memory.in_use, unavailable)
    }

    pub(super) fn report(&self, fit: &Fit, dtype: DType, available: Available, peak_bytes: usize) -> Result<Report> {
        Ok(Report::new(&fit.plan, fit.work.tiles(), dtype, self.device.matrix_path(dtype)?, available, peak_bytes))
    }
}

fn job(
    device: &Device,
    parameters: &Parameters,
    problem: &Problem,
    port: Port,
    work: &Work,
    pace: Option<Pace>,
) -> Result<()> {
    let runner = Runner { device, geometry: &problem.geometry, parameters, port, pace };
    match work {
        Work::Stills(schedule) => runner.run_stills(schedule),
        Work::Clips(course) => runner.run_clips(problem, course),
        Work::Tiles(groups) => runner.run_tiles(*groups),
    }
}
