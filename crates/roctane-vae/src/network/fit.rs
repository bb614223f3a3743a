//! Takes the cost model's proposals, fastest first, until a rehearsal shows that one fits.

use roctane::Plan;

use super::ends::Shapes;
use super::transformer::Groups;
use crate::Result;
use crate::tiling::{Course, Problem, Schedule, Staging, Timeline};

/// More images go through together only to save more than this share of the time, since each costs its memory.
const WORTHWHILE: f64 = 0.03;
/// How far past the room an estimate may be, for its schedule still to be rehearsed.
const DOUBT: f64 = 1.25;
const MOST_SLACK: f64 = 2.2;
/// For each attempt at tiles: the model's slack, and the share of the room that it is given. The last ones leave room
/// for a convolution algorithm's workspace, of which the model knows nothing.
const ATTEMPTS: [(f64, f64); 7] = [
    (1.15, 1.0),
    (1.5, 1.0),
    (MOST_SLACK, 0.97),
    (MOST_SLACK, 0.85),
    (MOST_SLACK, 0.7),
    (MOST_SLACK, 0.5),
    (MOST_SLACK, 0.25),
];

/// The most frames in one launch that are tried: with whole frames throughout, and in stages.
const UNBROKEN_FRAMES: [usize; 3] = [1, 2, 4];
const STAGED_FRAMES: [usize; 2] = [1, 2];
/// How often the room for stages is corrected by a rehearsal, and by how much more than it showed.
const CORRECTIONS: usize = 6;
const CAUTION: f64 = 0.97;
/// The smallest course has this much more than the least room. The last of that would take many times the tiles.
const LEEWAY: f64 = 1.25;

pub(super) enum Work {
    Stills(Schedule),
    Clips(Course),
    Tiles(Groups),
}

impl Work {
    pub fn tiles(&self) -> usize {
        match self {
            Self::Stills(schedule) => schedule.tiles(),
            Self::Clips(course) => course.tiles(),
            Self::Tiles(groups) => groups.tiles,
        }
    }

    /// The cost model's time for all of a run.
    pub fn seconds(&self, shapes: Shapes) -> f64 {
        match self {
            Self::Stills(schedule) => schedule.seconds() * shapes.input[0].div_ceil(schedule.images) as f64,
            Self::Clips(course) => course.seconds * shapes.clips as f64,
            Self::Tiles(groups) => groups.seconds * shapes.clips as f64,
        }
    }
}

/// Plans some work, whose ops may count on so much room for their scratch.
pub(super) type Rehearse<'a> = &'a mut dyn FnMut(&Work, usize) -> Result<Plan>;

/// Some work and its rehearsal.
pub(super) struct Fit {
    pub work: Work,
    pub plan: Plan,
    /// Whether more memory would change nothing.
    pub is_best: bool,
}

impl Fit {
    pub fn new(work: Work, is_best: bool, room: usize, rehearse: Rehearse) -> Result<Self> {
        let plan = rehearse(&work, room)?;
        tracing::trace!(room, ?plan, tiles = work.tiles(), "rehearsed");
        Ok(Self { work, plan, is_best })
    }
}

/// The fastest schedule for `batch` images that fits in `room` bytes or, if none does, the smallest.
pub(super) fn stills(problem: &Problem, batch: usize, room: usize, rehearse: Rehearse) -> Result<Fit> {
    let tiled = |(slack, share)| Problem { slack, ..problem.clone() }.fastest(room as f64 * share);
    let wholes = wholes(problem, batch);
    let plausible = wholes.iter().filter(|whole| whole.bytes() <= room as f64 * DOUBT).cloned();
    let mut refused = None;
    for schedule in plausible.chain(ATTEMPTS.into_iter().map_while(tiled)) {
        if refused.as_ref() == Some(&schedule) {
            continue;
        }
        let fit = Fit::new(Work::Stills(schedule.clone()), schedule == wholes[0], room, rehearse)?;
        if fit.plan.peak_bytes() <= room {
            return Ok(fit);
        }
        refused = Some(schedule);
    }
    smallest(problem, rehearse)
}

/// It does not depend on the room, so the figure that an error gives for it is one that will work.
fn smallest(problem: &Problem, rehearse: Rehearse) -> Result<Fit> {
    let mut fit = |schedule| Fit::new(Work::Stills(schedule), false, 0, rehearse);
    let (whole, cautious) = (problem.whole(), Problem { slack: MOST_SLACK, ..problem.clone() });
    let Some(finest) = cautious.fastest(cautious.least_room()) else { return fit(whole) };
    let finest = fit(finest)?;
    if whole.bytes() > finest.plan.peak_bytes() as f64 * DOUBT {
        return Ok(finest);
    }
    Ok(std::cmp::min_by_key(fit(whole)?, finest, |fit| fit.plan.peak_bytes()))
}

/// The untiled schedules, from the best number of images together down to one.
fn wholes(problem: &Problem, batch: usize) -> Vec<Schedule> {
    let halves = std::iter::successors(Some(batch), |&images| (images > 1).then(|| images.div_ceil(2)));
    let mut wholes: Vec<_> = halves.map(|images| Problem { images, ..problem.clone() }.whole()).collect();
    let seconds = |whole: &Schedule| whole.seconds() * batch.div_ceil(whole.images) as f64;
    let enough = seconds(&wholes[0]) * (1.0 + WORTHWHILE);
    wholes.split_off(wholes.iter().rposition(|whole| seconds(whole) <= enough).unwrap_or(0))
}

/// As [`stills`], for a clip of so many frames.
pub(super) fn clips(problem: &Problem, frames: usize, room: usize, rehearse: Rehearse) -> Result<Fit> {
    let timeline = |together| Timeline::new(problem.geometry.network, frames, together);
    let mut unbroken = UNBROKEN_FRAMES.map(|together| problem.unbroken(&timeline(together))).to_vec();
    let enough = unbroken.iter().map(|course| course.seconds).fold(f64::INFINITY, f64::min) * (1.0 + WORTHWHILE);
    unbroken.truncate(1 + unbroken.iter().position(|course| course.seconds <= enough).unwrap_or(0));
    for (rank, course) in unbroken.iter().rev().enumerate().filter(|(_, course)| course.bytes <= room as f64 * DOUBT) {
        let fit = Fit::new(Work::Clips(course.clone()), rank == 0, room, rehearse)?;
        if fit.plan.peak_bytes() <= room {
            return Ok(fit);
        }
    }

    let stagings = STAGED_FRAMES.map(|together| Staging::new(problem, timeline(together)));
    let (least, mut share) = (stagings[0].least_room() * LEEWAY, room as f64);
    for _ in 0..CORRECTIONS {
        let courses = stagings.iter().filter(|_| share > least).filter_map(|staging| staging.fastest(share));
        let Some(course) = courses.min_by(|a, b| a.seconds.total_cmp(&b.seconds)) else { break };
        let estimate = course.bytes;
        let fit = Fit::new(Work::Clips(course), false, room, rehearse)?;
        if fit.plan.peak_bytes() <= room {
            return Ok(fit);
        }
        share = estimate * CAUTION * room as f64 / fit.plan.peak_bytes() as f64;
    }
    let smallest = stagings[0].smallest(least).unwrap_or_else(|| unbroken.swap_remove(0));
    Fit::new(Work::Clips(smallest), false, 0, rehearse)
}
