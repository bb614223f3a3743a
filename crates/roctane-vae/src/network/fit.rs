//! Takes the cost model's proposals, fastest first, until a rehearsal shows that one fits.

use roctane::Plan;

use crate::tiling::{Problem, Schedule};
use crate::{Error, Result};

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

/// A schedule and its rehearsal.
pub(super) struct Fit {
    pub schedule: Schedule,
    pub plan: Plan,
    /// Whether more memory would change nothing.
    pub is_best: bool,
}

/// The fastest schedule for `batch` images that fits in `room` bytes or, if none does, the smallest.
/// `rehearse` takes the room that ops may count on for their scratch.
pub(super) fn fit(
    problem: &Problem,
    batch: usize,
    room: usize,
    mut rehearse: impl FnMut(&Schedule, usize) -> Result<Plan>,
) -> Result<Fit> {
    let tiled = |(slack, share)| Problem { slack, ..problem.clone() }.fastest(room as f64 * share);
    let wholes = wholes(problem, batch);
    let plausible = wholes.iter().filter(|whole| whole.bytes() <= room as f64 * DOUBT).cloned();
    let mut refused = None;
    for schedule in plausible.chain(ATTEMPTS.into_iter().map_while(tiled)) {
        if refused.as_ref() == Some(&schedule) {
            continue;
        }
        let plan = rehearse(&schedule, room)?;
        tracing::trace!(room, ?plan, estimate = schedule.bytes(), tiles = schedule.tiles(), "rehearsed a schedule");
        if plan.peak_bytes() <= room {
            return Ok(Fit { is_best: schedule == wholes[0], schedule, plan });
        }
        refused = Some(schedule);
    }
    smallest(problem, rehearse)
}

/// It does not depend on the room, so the figure that an error gives for it is one that will work.
fn smallest(problem: &Problem, mut rehearse: impl FnMut(&Schedule, usize) -> Result<Plan>) -> Result<Fit> {
    let mut fit = |schedule| Ok::<_, Error>(Fit { plan: rehearse(&schedule, 0)?, schedule, is_best: false });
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
