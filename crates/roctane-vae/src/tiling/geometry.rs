//! Which pixels of each value a tile needs. The two axes never mix, so each rule is for one axis.

use crate::network::{Op, Step};

/// Pixels along one axis, from `start` up to but without `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// Part `index` of an axis of `size` that is cut every `side`.
    pub fn part(size: usize, side: usize, index: usize) -> Self {
        Self { start: index * side, end: size.min((index + 1) * side) }
    }
}

/// Rows and columns.
pub(crate) type Area = [Span; 2];

/// The tiles of an image of `size`, row by row.
pub(crate) fn tiles(size: [usize; 2], tile: [usize; 2]) -> impl Iterator<Item = Area> {
    let parts = move |axis: usize| {
        (0..size[axis].div_ceil(tile[axis])).map(move |index| Span::part(size[axis], tile[axis], index))
    };
    parts(0).flat_map(move |rows| parts(1).map(move |columns| [rows, columns]))
}

/// What one step reads and writes to make some pixels of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    pub reads: Span,
    /// Zeros before and after. They stand only where the image ends: anywhere else, the real neighbours are read.
    pub padding: [usize; 2],
    /// What was wanted, or a pixel more on either side, since an upsample makes its pixels in pairs.
    pub writes: Span,
}

/// A chain of steps, and the size of each of its values for one input.
#[derive(Clone, Debug)]
pub(crate) struct Geometry<'a> {
    pub steps: &'a [Step],
    pub sizes: Vec<[usize; 2]>,
}

impl<'a> Geometry<'a> {
    pub fn new(steps: &'a [Step], input: [usize; 2]) -> Self {
        let mut sizes = vec![input];
        for (index, step) in steps.iter().enumerate() {
            sizes.push(sizes[index].map(|size| match step.op {
                Op::Conv { upsample: true, .. } => 2 * size,
                Op::Conv { conv, .. } => (size + conv.padding[0] + conv.padding[1] - conv.kernel) / conv.stride + 1,
                Op::Enter { .. } | Op::Attention { .. } => size,
            }));
        }
        Self { steps, sizes }
    }

    pub fn channels(&self, value: usize) -> usize {
        self.steps[value.saturating_sub(1)].channels
    }

    /// The reach of each step from value `from` to value `to`, for `area` of the latter.
    pub fn reaches(&self, from: usize, to: usize, mut area: Area) -> Vec<[Reach; 2]> {
        let backwards = (from..to).rev().map(|step| {
            let reach = [0, 1].map(|axis| reach(self.steps[step].op, self.sizes[step][axis], area[axis]));
            area = reach.map(|reach| reach.reads);
            reach
        });
        let mut reaches: Vec<_> = backwards.collect();
        reaches.reverse();
        reaches
    }
}

fn reach(op: Op, input_size: usize, wanted: Span) -> Reach {
    let Op::Conv { conv, upsample, .. } = op else { return Reach { reads: wanted, padding: [0, 0], writes: wanted } };
    let pair = if upsample { 2 } else { 1 };
    let (first, end) = (wanted.start / pair, wanted.end.div_ceil(pair));
    // Both count from the start of the padding.
    let (low, high) = (first * conv.stride, (end - 1) * conv.stride + conv.kernel);
    let before = conv.padding[0];
    Reach {
        reads: Span { start: low.saturating_sub(before), end: (high - before).min(input_size) },
        padding: [before.saturating_sub(low), (high - before).saturating_sub(input_size)],
        writes: Span { start: first * pair, end: end * pair },
    }
}
