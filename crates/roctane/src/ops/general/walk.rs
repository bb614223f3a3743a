//! Walks: how the general kernels step through several tensors together. `walk.h` is the kernels' side.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::compile::Program;
use crate::ops::launch::{Divisor, PIECE_BYTES, THREADS};
use crate::{Device, Result, Tensor};

const MAX_RANK: usize = 6;

/// The most steps of one launch whose threads each do a few dozen instructions.
pub(crate) const MAX_STEPS: usize = 1 << 28;

/// Below this many steps, a second launch for a ragged end costs more than wide loads save.
const WORTH_TWO_LAUNCHES: usize = 1 << 16;

/// One axis of a walk, with each operand's stride.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Axis<const K: usize> {
    pub size: usize,
    pub strides: [isize; K],
}

/// The fewest axes that visit `K` operands together, innermost first. There is always at least one.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Walk<const K: usize> {
    pub axes: SmallVec<[Axis<K>; 4]>,
    pub starts: [isize; K],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct WalkArgs<const K: usize> {
    pub count: u32,
    rank: u32,
    sizes: [u32; MAX_RANK],
    reciprocals: [u32; MAX_RANK],
    shifts: [u32; MAX_RANK],
    starts: [i64; K],
    strides: [[i64; K]; MAX_RANK],
}

// SAFETY: every field is made of integers.
unsafe impl<const K: usize> Zeroable for WalkArgs<K> {}
// SAFETY: every field is made of integers, and the twenty of 32 bits leave no padding before those of 64.
unsafe impl<const K: usize> Pod for WalkArgs<K> {}

impl Tensor {
    /// The stride along `axis` of a shape of `rank` axes that this tensor is broadcast to.
    pub(crate) fn stride_in(&self, rank: usize, axis: usize) -> isize {
        match (axis + self.shape.len()).checked_sub(rank) {
            Some(own) if self.shape[own] != 1 => self.strides[own] as isize,
            _ => 0,
        }
    }
}

impl<const K: usize> Walk<K> {
    /// Merges axes, which come innermost first.
    pub fn new(all: impl IntoIterator<Item = Axis<K>>) -> Self {
        let mut axes = SmallVec::<[Axis<K>; 4]>::new();
        for axis in all.into_iter().filter(|axis| axis.size != 1) {
            match axes.last_mut() {
                Some(inner) if inner.strides.map(|stride| stride.wrapping_mul(inner.size as isize)) == axis.strides => {
                    inner.size *= axis.size;
                }
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { size: 1, strides: [0; K] });
        }
        Self { axes, starts: [0; K] }
    }

    /// Visits `lead`'s shape in its order in memory, with the strides that `strides` gives for each of its axes.
    pub fn along(lead: &Tensor, strides: impl Fn(usize) -> [isize; K]) -> Self {
        Self::new(
            lead.axis_order().into_iter().rev().map(|axis| Axis { size: lead.shape[axis], strides: strides(axis) }),
        )
    }

    /// Visits `lead`'s shape in its order in memory. The operands broadcast to it, and an absent one stays at 0.
    pub fn over(lead: &Tensor, operands: [Option<&Tensor>; K]) -> Self {
        Self::along(lead, |axis| operands.map(|operand| operand.map_or(0, |t| t.stride_in(lead.shape.len(), axis))))
    }

    pub fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// Whether runs of `run` elements of `tensor` are aligned wherever the axes from `first_axis` outwards lead.
    pub fn aligns(&self, operand: usize, tensor: &Tensor, run: usize, first_axis: usize) -> bool {
        let size = tensor.dtype.size();
        let piece = run.min(PIECE_BYTES / size) as isize;
        tensor.address().is_multiple_of(piece as u64 * size as u64)
            && self.starts[operand] % piece == 0
            && self.axes[first_axis..].iter().all(|axis| axis.strides[operand] % piece == 0)
    }

    /// Whether the innermost axis of `tensor` can be read or written `run` elements at a time.
    pub fn has_runs(&self, operand: usize, tensor: &Tensor, run: usize) -> bool {
        let inner = self.axes[0];
        inner.size.is_multiple_of(run) && inner.strides[operand] == 1 && self.aligns(operand, tensor, run, 1)
    }

    /// Makes each step cover `run` elements of the innermost axis.
    pub fn widen(&mut self, run: usize) {
        let inner = &mut self.axes[0];
        *inner = Axis { size: inner.size / run, strides: inner.strides.map(|stride| stride * run as isize) };
    }

    /// Counts an operand's offsets in units of `unit` elements, which must divide them.
    pub fn coarsen(&mut self, operand: usize, unit: usize) {
        self.starts[operand] /= unit as isize;
        self.axes.iter_mut().for_each(|axis| axis.strides[operand] /= unit as isize);
    }

    /// The part with `len` entries of `axis` from `start` on.
    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        let sized = |(i, &other)| if i == axis { Axis { size: len, ..other } } else { other };
        let starts = std::array::from_fn(|k| self.starts[k] + start as isize * self.axes[axis].strides[k]);
        Self { starts, ..Self::new(self.axes.iter().enumerate().map(sized)) }
    }

    /// Calls `each` with the walk, or, if that is one long line, with its whole runs and then with what is left.
    pub fn with_ragged_end_apart(self, mut each: impl FnMut(Self) -> Result<()>) -> Result<()> {
        let size = self.axes[0].size;
        let rest = size % PIECE_BYTES;
        if self.axes.len() > 1 || size < WORTH_TWO_LAUNCHES || rest == 0 {
            return each(self);
        }
        each(self.narrow(0, 0, size - rest))?;
        each(self.narrow(0, size - rest, rest))
    }

    /// Divides the walk into pieces that kernels can take, of at most `limit` steps. An empty walk has none.
    pub fn pieces(&self, limit: usize, each: &mut dyn FnMut(WalkArgs<K>) -> Result<()>) -> Result<()> {
        let (count, rank, limit) = (self.count(), self.axes.len(), limit.max(1));
        let (axis, len) = if count == 0 {
            return Ok(());
        } else if rank > MAX_RANK {
            ((0..rank).rev().min_by_key(|&axis| self.axes[axis].size).unwrap_or(0), 1)
        } else if count > limit {
            (rank - 1, (limit / (count / self.axes[rank - 1].size)).max(1))
        } else {
            return each(self.args());
        };
        let size = self.axes[axis].size;
        (0..size).step_by(len).try_for_each(|start| self.narrow(axis, start, len.min(size - start)).pieces(limit, each))
    }

    fn args(&self) -> WalkArgs<K> {
        let (count, rank) = (self.count() as u32, self.axes.len() as u32);
        let mut args = WalkArgs { count, rank, starts: self.starts.map(|start| start as i64), ..Zeroable::zeroed() };
        for (i, axis) in self.axes.iter().enumerate() {
            let Divisor { value, reciprocal, shift } = Divisor::new(axis.size);
            (args.sizes[i], args.reciprocals[i], args.shifts[i]) = (value, reciprocal, shift);
            args.strides[i] = axis.strides.map(|stride| stride as i64);
        }
        args
    }
}

impl Device {
    /// Launches a kernel that has a thread for each step of a walk.
    pub(crate) fn launch_walk<const K: usize, A: Pod>(
        &self,
        program: &Program,
        kernel: &'static str,
        walk: &Walk<K>,
        limit: usize,
        args: impl Fn(WalkArgs<K>) -> A,
    ) -> Result<()> {
        walk.pieces(limit, &mut |piece| {
            self.launch(program, kernel, [piece.count.div_ceil(THREADS), 1, 1], THREADS, &args(piece))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `locate` of `walk.h`.
    fn locate(args: &WalkArgs<1>, mut index: u32) -> i64 {
        let mut offset = args.starts[0];
        for axis in 0..args.rank as usize {
            let high = ((u64::from(index) * u64::from(args.reciprocals[axis])) >> 32) as u32;
            let outer = (high + index) >> args.shifts[axis];
            offset += i64::from(index - outer * args.sizes[axis]) * args.strides[axis][0];
            index = outer;
        }
        offset
    }

    #[test]
    fn pieces_visit_every_element_once_whatever_the_rank_and_the_limit() {
        let sizes = [3, 2, 5, 1, 2, 3, 2, 2, 7];
        // Row-major strides, given outermost first, so that nothing merges.
        let axes =
            (0..9).map(|i| Axis { size: sizes[i], strides: [sizes[i + 1..].iter().product::<usize>() as isize] });
        let walk = Walk::new(axes);
        for limit in [1, 2, 29, 1000, MAX_STEPS] {
            let mut seen = Vec::new();
            let mut visit = |piece: WalkArgs<1>| {
                assert!(piece.count as usize <= limit);
                seen.extend((0..piece.count).map(|index| locate(&piece, index)));
                Ok(())
            };
            walk.pieces(limit, &mut visit).unwrap();
            seen.sort_unstable();
            assert_eq!(seen, (0..walk.count() as i64).collect::<Vec<_>>());
        }
    }

    #[test]
    fn the_reciprocal_divides_exactly_up_to_the_largest_count() {
        for size in [3, 7, 641, 65_535, 65_537, (1 << 30) - 1] {
            let rows = i32::MAX as usize / size;
            let args = Walk::new([Axis { size, strides: [1] }, Axis { size: rows, strides: [1 << 32] }]).args();
            for index in [0, size - 1, size, (rows - 1) * size - 1, (rows - 1) * size, rows * size - 1] {
                assert_eq!(locate(&args, index as u32), (index % size + ((index / size) << 32)) as i64);
            }
        }
    }
}
