//! Finds schedules: a shortest path over the values, whose edges lead from one checkpoint to the next.

use super::{Goal, Pass, Problem, Schedule};
use crate::graph::Value;

/// Into how many parts an axis may be cut. Finer tiles would be nearly all halo.
const COUNTS: [usize; 16] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32];
const LEAST_SIDE: usize = 8;

/// The tile sides for an axis of `size`, from the whole down.
pub(super) fn sides(size: usize, grain: usize, counts: &[usize]) -> Vec<usize> {
    let side = |&count| size.div_ceil(count).max(LEAST_SIDE).next_multiple_of(grain).min(size);
    let mut sides: Vec<_> = counts.iter().map(side).collect();
    sides.dedup();
    sides
}

impl Problem<'_> {
    /// The schedule that computes nothing twice.
    pub fn whole(&self) -> Schedule {
        let (mut passes, mut from) = (Vec::new(), 0);
        for to in 1..self.geometry.sizes.len() {
            if self.must_stop(to) || to == from + 1 && self.is_free_to_keep(to) {
                passes.extend(
                    self.edge(from, to).map(|(end, goal)| self.pass(from, end, goal, self.geometry.sizes[end])),
                );
                from = to;
            }
        }
        Schedule { images: self.images, passes }
    }

    /// Whether an untiled run must keep a value, or else compute it again.
    fn must_stop(&self, value: Value) -> bool {
        let steps = &self.geometry.network.steps;
        steps[value - 1].is_attention()
            || steps.get(value).is_none_or(|next| next.norm.is_some() || next.is_attention())
    }

    /// Whether keeping a value costs no copy, and parts no norm from its convolution.
    fn is_free_to_keep(&self, value: Value) -> bool {
        let network = self.geometry.network;
        network.can_keep(value) && network.room(value) == network.channels(value) && !network.rides(value)
    }

    fn sides(&self, value: Value) -> [Vec<usize>; 2] {
        self.geometry.sizes[value].map(|size| sides(size, self.geometry.grain(value), &COUNTS))
    }

    /// The fastest schedule that is expected to fit in `room` bytes.
    pub fn fastest(&self, room: f64) -> Option<Schedule> {
        let values = self.geometry.sizes.len();
        // Passes for moments are shared by all the edges that leave a checkpoint.
        let mut known: Vec<Option<Option<Pass>>> = vec![None; values * values];
        let mut best: Vec<Option<(f64, usize, Vec<Pass>)>> = vec![None; values];
        best[0] = Some((0.0, 0, Vec::new()));
        for to in 1..values {
            'edges: for from in self.starts(to) {
                let Some((mut seconds, ..)) = best[from] else { continue };
                if self.resident_bytes(from, to, self.goal(to)) > room {
                    continue;
                }
                let mut passes = Vec::new();
                for (end, goal) in self.edge(from, to) {
                    let find = || self.fastest_pass(from, end, goal, room);
                    let pass = if goal == Goal::Moments {
                        *known[from * values + end].get_or_insert_with(find)
                    } else {
                        find()
                    };
                    let Some(pass) = pass else { continue 'edges };
                    seconds += pass.seconds;
                    if best[to].as_ref().is_some_and(|best| best.0 <= seconds) {
                        continue 'edges;
                    }
                    passes.push(pass);
                }
                best[to] = Some((seconds, from, passes));
            }
        }
        let (mut passes, mut at) = (Vec::new(), values - 1);
        while at > 0 {
            let (_, from, edge) = best[at].take()?;
            passes.splice(0..0, edge);
            at = from;
        }
        Some(Schedule { images: self.images, passes })
    }

    /// The least room in which [`fastest`](Self::fastest) finds a schedule.
    pub fn least_room(&self) -> f64 {
        let sizes = &self.geometry.sizes;
        let mut least = vec![0.0_f64; sizes.len()];
        for to in 1..sizes.len() {
            let through = |from: usize| {
                let finest = |end: usize| self.sides(end).map(|sides| sides[sides.len() - 1]);
                let needs = self.edge(from, to).map(|(end, goal)| self.pass(from, end, goal, finest(end)).bytes);
                needs.fold(least[from], f64::max)
            };
            least[to] = self.starts(to).map(through).fold(f64::INFINITY, f64::min);
        }
        least[sizes.len() - 1]
    }

    /// The checkpoints from which `to` can be the next, nearest first.
    ///
    /// Inside a block, the block's input must have been kept already. Attention's result is always kept: it is the
    /// dearest to compute, and half the size of the keys and values that could then not be dropped.
    fn starts(&self, to: usize) -> impl Iterator<Item = usize> {
        let network = self.geometry.network;
        let after_attention =
            network.steps[..to - 1].iter().rposition(|step| step.is_attention()).map(|index| index + 1);
        let first =
            if network.can_keep(to) { network.pending(to).next().max(after_attention).unwrap_or(0) } else { to };
        (first..to).rev().filter(|&from| from == 0 || network.can_keep(from))
    }

    fn goal(&self, to: usize) -> Goal {
        if to == self.geometry.network.steps.len() { Goal::Deliver } else { Goal::Keep }
    }

    /// Where each pass from the checkpoint `from` ends, until `to` is the next.
    fn edge(&self, from: usize, to: usize) -> impl Iterator<Item = (usize, Goal)> {
        let steps = &self.geometry.network.steps;
        let moments = (from + 1..to).filter(|&value| steps[value].norm.is_some()).map(|value| (value, Goal::Moments));
        moments.chain(steps[to - 1].is_attention().then_some((to - 1, Goal::Keys))).chain([(to, self.goal(to))])
    }

    /// Walks along the edge of the tile shapes that fit: as tiles get narrower, they may get taller.
    fn fastest_pass(&self, from: usize, to: usize, goal: Goal, room: f64) -> Option<Pass> {
        let size = self.geometry.sizes[to];
        let fit = |tile| Some(self.pass(from, to, goal, tile)).filter(|pass| pass.bytes <= room);
        if let Some(whole) = fit(size) {
            return Some(whole);
        }
        let [mut heights, widths] = self.sides(to);
        let mut best: Option<Pass> = None;
        for width in widths {
            while let Some(pass) = heights.last().and_then(|&height| fit([height, width])) {
                best = best.filter(|best| best.seconds <= pass.seconds).or(Some(pass));
                heights.pop();
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use roctane::{Chip, MatrixPath};

    use super::*;
    use crate::Model;
    use crate::graph::Network;
    use crate::tiling::{Geometry, Speed, tiles};

    fn demo_networks() -> [(Network, [usize; 2]); 2] {
        let model = Model::open("../roctane-cli/demo/mini-kl").unwrap();
        [(model.decoder().unwrap().network.clone(), [131, 97]), (model.encoder().unwrap().network.clone(), [1048, 776])]
    }

    fn problem(network: &Network, input: [usize; 2]) -> Problem<'_> {
        let speed = Speed::of(&Chip::from_arch("gfx1100").unwrap(), MatrixPath::Wmma);
        Problem {
            geometry: Geometry::new(network, input),
            images: 1,
            element_bytes: 2,
            on_host: true,
            speed,
            slack: 1.0,
        }
    }

    #[test]
    fn more_room_is_never_slower_and_the_least_room_is_the_least() {
        for (network, input) in demo_networks() {
            let problem = problem(&network, input);
            let (whole, least) = (problem.whole(), problem.least_room());
            assert!(problem.fastest(least - 1.0).is_none());
            let rooms = (0..=8).map(|step| least * (whole.bytes() / least).powf(f64::from(step) / 8.0) + 1.0);
            let schedules: Vec<_> = rooms.map(|room| (room, problem.fastest(room).unwrap())).collect();
            assert!(schedules.iter().all(|(room, schedule)| schedule.bytes() <= *room));
            assert!(schedules.is_sorted_by(|a, b| a.1.seconds() >= b.1.seconds()));
            assert!(schedules[0].1.seconds() > 2.0 * whole.seconds() && schedules[8].1.seconds() <= whole.seconds());
        }
    }

    #[test]
    fn a_pass_makes_each_pixel_once_and_nothing_more() {
        for (network, input) in demo_networks() {
            let problem = problem(&network, input);
            for pass in
                problem.fastest(3.0 * problem.least_room()).unwrap().passes.iter().filter(|pass| pass.to > pass.from)
            {
                let size = problem.geometry.sizes[pass.to];
                let made = |area| problem.geometry.reach(pass.to - 1, area).map(|reach| reach.writes.len());
                let pixels: usize = tiles(size, pass.tile).map(made).map(|[height, width]| height * width).sum();
                assert_eq!((pixels, tiles(size, pass.tile).count()), (size[0] * size[1], pass.tiles), "{pass:?}");
            }
        }
    }
}
