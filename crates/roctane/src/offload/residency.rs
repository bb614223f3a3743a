//! Which weights of a loop stay on the card. It touches no device.
//!
//! A lap is fastest when the link never idles, so the streamed bytes are spread evenly over the time of its ops.
//! Evicting the least recently used would miss on every weight of every lap.

use std::collections::VecDeque;

use crate::ALIGNMENT;

/// An op on fewer rows waits for its weights to be read, and takes as long as one on this many.
const LEAST_ROWS: usize = 128;
/// Weights move only for a lap that takes at most this share of the time, so that a loop settles.
const WORTHWHILE: f64 = 0.97;

/// What a lap asks of one weight.
#[derive(Clone, Copy)]
pub(super) struct Need {
    pub bytes: usize,
    pub uses: usize,
    pub rows: usize,
    pub is_resident: bool,
}

impl Need {
    fn traffic(&self) -> f64 {
        self.bytes as f64 * self.uses as f64
    }

    /// The time of its ops, in a unit that only compares weights with each other.
    fn time(&self) -> f64 {
        self.traffic() * self.rows.max(LEAST_ROWS) as f64
    }
}

/// Room for six typical weights, which evens out their sizes, but little of the card. Two are the least that overlap.
pub(super) fn ring_size(sizes: impl Iterator<Item = usize>, ceiling: usize) -> usize {
    let mut sizes: Vec<_> = sizes.collect();
    sizes.sort_unstable();
    let (half, mut passed) = (sizes.iter().sum::<usize>() / 2, 0);
    let holds_middle_byte = |size: &usize| {
        passed += size;
        passed > half
    };
    let Some(typical) = sizes.into_iter().find(holds_middle_byte) else { return 0 };
    let typical = typical.next_multiple_of(ALIGNMENT);
    (6 * typical).clamp(ceiling / 64, ceiling / 8).max(2 * typical).min(ceiling / 2) / ALIGNMENT * ALIGNMENT
}

/// Whether each weight of a lap should be resident, when they have `room` beside a ring of `ring` bytes.
///
/// It is what they are now, unless a change is worth its cost.
pub(super) fn choose(lap: &[Need], mut room: usize, ring: usize) -> Vec<bool> {
    // Those that the ring cannot hold come first, and then those that are used most often.
    let claim = |need: &Need| (need.bytes > ring, need.uses);
    let mut claims: Vec<_> = lap.iter().map(claim).collect();
    claims.sort_unstable();
    claims.dedup();
    let mut stays = vec![false; lap.len()];
    for wanted in claims.into_iter().rev() {
        for index in spread(lap, |need| claim(need) == wanted, room, ring) {
            stays[index] = true;
            room -= lap[index].bytes;
        }
    }

    let present: Vec<_> = lap.iter().map(|need| need.is_resident).collect();
    let traffic: f64 = lap.iter().zip(&stays).filter(|pair| !pair.1).map(|pair| pair.0.traffic()).sum();
    // The link's speed is unknown. The choice matters most where it just keeps up with the kernels.
    let time = |stays| lap_time(lap, stays, ring, lap.iter().map(Need::time).sum::<f64>() / traffic);
    if traffic == 0.0 || time(&stays) < WORTHWHILE * time(&present) { stays } else { present }
}

/// Those of the `candidates` that stay within `room`, such that the others are streamed at an even rate.
fn spread(lap: &[Need], candidates: impl Fn(&Need) -> bool, room: usize, ring: usize) -> Vec<usize> {
    // A weight keeps its place unless that puts the link this far behind or ahead.
    let slack = ring as f64 / 4.0;
    let staying_at = |rate: f64| {
        let (mut staying, mut credit) = (Vec::new(), 0.0);
        for (index, need) in lap.iter().enumerate() {
            let bytes = need.bytes as f64;
            credit = (credit + rate * need.time()).min((bytes + slack).max(ring as f64));
            match (candidates(need), credit >= bytes + if need.is_resident { slack } else { -slack }) {
                (true, true) => credit -= bytes,
                (true, false) => staying.push(index),
                (false, _) => {}
            }
        }
        staying
    };
    let bytes = |staying: &[usize]| staying.iter().map(|&index| lap[index].bytes).sum::<usize>();
    // The lowest rate that leaves few enough. At the highest, none stays.
    let (mut low, mut high) = (1e-12f64, 1e12);
    for _ in 0..24 {
        let middle = (low * high).sqrt();
        *(if bytes(&staying_at(middle)) <= room { &mut high } else { &mut low }) = middle;
    }
    let mut staying = staying_at(high);
    let mut others: Vec<_> =
        (0..lap.len()).filter(|index| candidates(&lap[*index]) && staying.binary_search(index).is_err()).collect();
    others.sort_by_key(|&index| !lap[index].is_resident);
    let mut left = room - bytes(&staying);
    staying.extend(
        others.into_iter().filter(|&index| left.checked_sub(lap[index].bytes).map(|rest| left = rest).is_some()),
    );
    staying
}

/// The time of a lap that follows another, with copies that take `per_byte` and wait for room in the ring.
fn lap_time(lap: &[Need], stays: &[bool], ring: usize, per_byte: f64) -> f64 {
    let (mut link, mut compute, mut start) = (0f64, 0f64, 0.0);
    let (mut slots, mut taken) = (VecDeque::new(), 0);
    for _ in 0..2 {
        start = compute;
        for (need, &stays) in lap.iter().zip(stays) {
            if !stays {
                taken += need.bytes;
                while taken > ring
                    && let Some((released, bytes)) = slots.pop_front()
                {
                    (link, taken) = (link.max(released), taken - bytes);
                }
                link += need.traffic() * per_byte;
                compute = compute.max(link);
                slots.push_back((compute + need.time(), need.bytes));
            }
            compute += need.time();
        }
    }
    compute - start
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::{GIB, MIB};

    fn need(bytes: usize, rows: usize) -> Need {
        Need { bytes, uses: 1, rows, is_resident: false }
    }

    /// Blocks of two kinds that take the same time, the first with over twice the weights, as in FLUX.1.
    fn two_kinds() -> Vec<Need> {
        let stream = |rows| [(108, 1), (54, rows), (18, rows), (72, rows), (72, rows)];
        let wide = [stream(4096), stream(512)].concat().repeat(19);
        let narrow = [(54, 1), (126, 4608), (90, 4608)].repeat(38);
        wide.into_iter().chain(narrow).map(|(size, rows)| need(size * MIB, rows)).collect()
    }

    fn settle(lap: &mut [Need], room: usize, ring: usize) -> usize {
        let stays = choose(lap, room, ring);
        let moves = lap.iter().zip(&stays).filter(|(need, stays)| need.is_resident != **stays).count();
        lap.iter_mut().zip(stays).for_each(|(need, stays)| need.is_resident = stays);
        moves
    }

    fn resident(lap: &[Need]) -> usize {
        lap.iter().filter(|need| need.is_resident).map(|need| need.bytes).sum()
    }

    #[test]
    fn the_streamed_bytes_follow_the_time_of_the_ops_and_not_their_weights() {
        let (mut lap, room) = (two_kinds(), 15 * GIB);
        settle(&mut lap, room, 540 * MIB);
        assert!((room - 128 * MIB..=room).contains(&resident(&lap)));
        let streamed = |part: &[Need]| part.iter().map(|need| need.bytes).sum::<usize>() - resident(part);
        let share = streamed(&lap[..190]) as f64 / streamed(&lap) as f64;
        assert!((0.29..0.39).contains(&share), "a third of the time streams {share} of the bytes");
    }

    #[test]
    fn a_loop_settles_at_once_wherever_its_lap_begins_and_ignores_a_little_more_room() {
        for room in [5, 8, 11, 15, 18].map(|size| size * GIB) {
            let mut lap = two_kinds();
            assert!(settle(&mut lap, room, 540 * MIB) > 0);
            for _ in 0..8 {
                lap.rotate_left(37);
                assert_eq!(settle(&mut lap, room + 20 * MIB, 540 * MIB), 0, "in {room}");
            }
        }
    }

    #[test]
    fn a_weight_that_is_too_long_for_the_ring_stays_and_then_one_that_is_used_twice() {
        let mut lap = vec![need(MIB, 1); 8];
        (lap[2].uses, lap[5].bytes) = (2, 5 * MIB);
        let staying = |room| (0..8).filter(|&index| choose(&lap, room * MIB, 4 * MIB)[index]).collect::<Vec<_>>();
        assert_eq!([0, 1, 5, 6].map(staying), [vec![], vec![2], vec![5], vec![2, 5]]);
        assert_eq!(staying(12).len(), 8);
    }

    #[test]
    fn the_ring_holds_several_typical_weights_and_at_most_half_of_the_card() {
        let ring = |sizes: &[usize], ceiling| ring_size(sizes.iter().map(|size| size * MIB), ceiling * MIB) / MIB;
        assert_eq!(ring(&[1, 1, 90, 90, 90, 250], 12_288), 540);
        assert_eq!([ring(&[4; 24], 64), ring(&[12; 8], 64), ring(&[48; 2], 64), ring(&[], 64)], [8, 24, 32, 0]);
    }
}
