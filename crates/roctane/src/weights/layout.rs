//! Where a load's tensors go in device memory. It touches no device.
//!
//! Tensors are packed into slabs, in the order of the file. A slab is one driver allocation and is copied in whole
//! chunks, so a file of many small tensors costs no more calls than a file of one large one.

use crate::ALIGNMENT;
use crate::size::{KIB, MIB};

/// Biases and norms are smaller than this. They get slabs of their own, because they are often kept when the matrices
/// are repacked and dropped, and a slab lives as long as any tensor in it.
const TINY: usize = 16 * KIB;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Slab {
    pub len: usize,
    /// Each tensor's index and its aligned offset, ascending.
    pub members: Vec<(usize, usize)>,
}

/// Packs tensors of these sizes. No slab is a large part of the whole, unless a single tensor is.
pub(super) fn pack(sizes: &[usize]) -> Vec<Slab> {
    let limit = (sizes.iter().sum::<usize>() / 32).clamp(256 * KIB, 256 * MIB);
    let mut slabs = Vec::new();
    for tiny in [false, true] {
        let mut slab = Slab::default();
        for (index, &size) in sizes.iter().enumerate().filter(|&(_, &size)| (size < TINY) == tiny) {
            if slab.len > 0 && slab.len + size > limit {
                slabs.push(std::mem::take(&mut slab));
            }
            slab.members.push((index, slab.len));
            slab.len += size.next_multiple_of(ALIGNMENT);
        }
        slabs.extend((!slab.members.is_empty()).then_some(slab));
    }
    slabs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiny_tensors_share_a_slab_apart_from_the_large_ones() {
        let slabs = pack(&[3, MIB + 4, 0, 4096, 100 * KIB, 100 * KIB]);
        let expected = [
            Slab { len: MIB + 256, members: vec![(1, 0)] },
            Slab { len: 200 * KIB, members: vec![(4, 0), (5, 100 * KIB)] },
            Slab { len: 256 + 4096, members: vec![(0, 0), (2, 256), (3, 256)] },
        ];
        assert_eq!(slabs, expected);
    }

    #[test]
    fn a_large_file_takes_a_few_dozen_allocations() {
        let slabs = pack(&[16 * MIB, 2 * MIB, 4096, 4096].repeat(228));
        assert!((32..48).contains(&slabs.len()), "{}", slabs.len());
    }
}
