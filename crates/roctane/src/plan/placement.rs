//! Gives each buffer of a plan its place, so that buffers that live at the same time never meet. It touches no device.

use crate::memory::ALIGNMENT;

/// On Windows, an allocation past 4 GB lands silently in host memory. Only a single buffer that large makes one.
const SLAB_LIMIT: usize = 4_000_000_000;

/// A buffer that a job asks for.
#[derive(Debug, Clone, Default)]
pub(super) struct Request {
    pub bytes: usize,
    /// The requests that are alive at some moment when this one is.
    pub neighbours: Vec<usize>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub slab: usize,
    pub offset: usize,
    pub bytes: usize,
}

impl Place {
    fn end(self) -> usize {
        self.offset.saturating_add(self.bytes.next_multiple_of(ALIGNMENT))
    }

    pub fn meets(self, other: Self) -> bool {
        self.slab == other.slab && self.offset.max(other.offset) < self.end().min(other.end())
    }
}

/// Returns each request's place and each slab's size. The largest go first, each into the lowest gap that holds it.
pub(super) fn place(requests: &[Request]) -> (Vec<Place>, Vec<usize>) {
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(requests[index].bytes));
    let mut places: Vec<Option<Place>> = vec![None; requests.len()];
    let mut slabs: Vec<usize> = Vec::new();
    for index in order {
        let mut taken: Vec<Place> = requests[index].neighbours.iter().filter_map(|&other| places[other]).collect();
        taken.sort_by_key(|place| (place.slab, place.offset));
        let mut place = Place { slab: 0, offset: 0, bytes: requests[index].bytes };
        loop {
            for &other in &taken {
                if place.meets(other) {
                    place.offset = other.end();
                }
            }
            if slabs.get(place.slab).is_none_or(|&size| place.end() <= size.max(SLAB_LIMIT)) {
                break;
            }
            (place.slab, place.offset) = (place.slab + 1, 0);
        }
        slabs.resize(slabs.len().max(place.slab + 1), 0);
        slabs[place.slab] = slabs[place.slab].max(place.end());
        places[index] = Some(place);
    }
    (places.into_iter().flatten().collect(), slabs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Request `i` lives from step `i` for `steps` more.
    fn requests(lives: &[(usize, usize)]) -> Vec<Request> {
        let together = |a: usize, b: usize| a != b && a.max(b) <= a.min(b) + lives[a.min(b)].1;
        let request = |a: usize| Request {
            bytes: lives[a].0,
            neighbours: (0..lives.len()).filter(|&b| together(a, b)).collect(),
        };
        (0..lives.len()).map(request).collect()
    }

    #[test]
    fn a_chain_of_layers_takes_the_memory_of_its_widest_step() {
        let (_, slabs) = place(&requests(&[(1024, 1), (4096, 2), (2048, 1), (2048, 2), (2048, 1), (2048, 0)]));
        assert_eq!(slabs, [8192]);
    }

    #[test]
    fn only_a_single_large_buffer_makes_a_slab_past_4_gb() {
        let (_, slabs) = place(&requests(&[(2 << 30, 2), (1 << 30, 1), (1 << 30, 0)]));
        assert_eq!(slabs, [3 << 30, 1 << 30]);
        let (_, slabs) = place(&requests(&[(8 << 30, 1), (1 << 30, 1), (5 << 30, 0)]));
        assert_eq!(slabs, [8 << 30, 1 << 30]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn buffers_that_live_together_never_share_a_byte(
            lives in prop::collection::vec((prop_oneof![0..5000usize, 0..3_000_000_000usize], 0..6usize), 0..30),
        ) {
            let requests = requests(&lives);
            let (places, slabs) = place(&requests);
            for (request, a) in requests.iter().zip(&places) {
                prop_assert!(a.bytes == request.bytes && a.offset % ALIGNMENT == 0 && a.offset + a.bytes <= slabs[a.slab]);
                for b in request.neighbours.iter().map(|&other| places[other]).filter(|b| b.slab == a.slab) {
                    prop_assert!(a.offset.max(b.offset) >= (a.offset + a.bytes).min(b.offset + b.bytes));
                }
            }
        }
    }
}
