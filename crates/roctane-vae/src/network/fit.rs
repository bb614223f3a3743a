//! Takes the cost model's proposals, fastest first, until a rehearsal shows that one fits.

use roctane::Plan;

use crate::Result;
use crate::tiling::{Problem, Schedule};

/// More images go through together only to save more than this share of the time, since each costs its memory.
const WORTHWHILE: f64 = 0.03;
/// How far past the room an estimate may be, for its schedule still to be rehearsed.
const DOUBT: f64 = 1.25;
/// For each attempt at tiles: the model's slack, and the share of the room that it is given.
const ATTEMPTS: [(f64, f64); 7] =
    [(1.15, 1.0), (1.5, 1.0), (2.2, 0.97), (2.2, 0.85), (2.2, 0.7), (2.2, 0.5), (2.2, 0.25)];

/// A schedule and its rehearsal.
pub(super) struct Fit {
    pub schedule: Schedule,
    pub plan: Plan,
    /// Whether more memory would change nothing.
    pub is_best: bool,
}

/// The fastest schedule for `batch` images that fits in `room` bytes or, if none does, the smallest.
pub(super) fn fit(
    problem: &Problem,
    batch: usize,
    room: usize,
    mut rehearse: impl FnMut(&Schedule) -> Result<Plan>,
) -> Result<Fit> {
    let tiled = |(slack, share)| Problem { slack, ..problem.clone() }.fastest(room as f64 * share);
    let wholes = wholes(problem, batch);
    let plausible = wholes.iter().filter(|whole| whole.bytes() <= room as f64 * DOUBT).cloned();
    let mut refused = None;
    for schedule in plausible.chain(ATTEMPTS.into_iter().map_while(tiled)) {
        if refused.as_ref() == Some(&schedule) {
            continue;
        }
        let plan = rehearse(&schedule)?;
        tracing::trace!(room, ?plan, estimate = schedule.bytes(), tiles = schedule.tiles(), "rehearsed a schedule");
        if plan.peak_bytes() <= room {
            return Ok(Fit { is_best: schedule == wholes[0], schedule, plan });
        }
        refused = Some(schedule);
    }
    // This one does not depend on the room, so the figure that an error gives for it is one that will work.
    let schedule = problem.fastest(problem.least_room()).unwrap_or_else(|| problem.whole());
    Ok(Fit { plan: rehearse(&schedule)?, schedule, is_best: false })
}

/// The untiled schedules, from the best number of images together down to one.
fn wholes(problem: &Problem, batch: usize) -> Vec<Schedule> {
    let halves = std::iter::successors(Some(batch), |&images| (images > 1).then(|| images.div_ceil(2)));
    let mut wholes: Vec<_> = halves.map(|images| Problem { images, ..problem.clone() }.whole()).collect();
    let seconds = |whole: &Schedule| whole.seconds() * batch.div_ceil(whole.images) as f64;
    let enough = seconds(&wholes[0]) * (1.0 + WORTHWHILE);
    wholes.split_off(wholes.iter().rposition(|whole| seconds(whole) <= enough).unwrap_or(0))
}
