//! Which pixels of each value a tile needs. The two axes never mix, so each rule is for one axis.

use crate::Padding;
use crate::graph::{Network, Op, Step, Value};

/// Pixels along one axis, from `start` up to but without `end`.
///
/// With circular padding a span may *wrap*: it starts inside the axis, and its pixels past the end are the first again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    pub fn len(self) -> usize {
        self.end - self.start
    }

    /// The pixels that this span touches in an axis of `size`, each once.
    fn once(self, size: usize) -> Self {
        if self.len() < size { self } else { Self { start: 0, end: size } }
    }

    /// The least span that holds both. Where one wraps, the other is a skip's and lies inside it, or the reverse.
    fn hull(self, other: Self, size: usize) -> Self {
        if self.end.max(other.end) > size {
            return std::cmp::max_by_key(self, other, |span| span.len());
        }
        Self { start: self.start.min(other.start), end: self.end.max(other.end) }
    }

    /// Its parts before and after it wraps in an axis of `size`.
    pub fn unwrapped(self, size: usize) -> Vec<Self> {
        let parts = [Self { end: self.end.min(size), ..self }, Self { start: 0, end: self.end.saturating_sub(size) }];
        parts.into_iter().filter(|part| part.len() > 0).collect()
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

/// Where the pixels of `wanted` lie among those `held` of an axis of `size`, in the fewest runs, if all are held.
pub(crate) fn runs(held: Span, size: usize, wanted: Span) -> Option<Vec<Span>> {
    let (mut runs, mut next) = (Vec::<Span>::new(), wanted.start);
    while next < wanted.end {
        let start = (next + size - held.start) % size;
        let count = held.len().checked_sub(start).filter(|&left| left > 0)?.min(wanted.end - next);
        match runs.last_mut() {
            Some(last) if last.end == start => last.end += count,
            _ => runs.push(Span { start, end: start + count }),
        }
        next += count;
    }
    Some(runs)
}

/// What one step reads and writes to make some pixels of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    /// The pixels of its input, as the op takes them. One that wraps may come round to its start again.
    pub reads: Span,
    /// Pixels that the kernel supplies before and after. They stand only where the image ends: anywhere else, the real
    /// neighbours are read.
    pub padding: [usize; 2],
    /// What was wanted, or a little more on either side, since an upsample or a shuffle makes its pixels in blocks.
    pub writes: Span,
}

/// What it takes to make a tile of one value from an earlier one.
pub(crate) struct Footprint {
    /// The area of the earlier value.
    pub source: Area,
    /// By step, from the one that follows that value.
    pub reaches: Vec<[Reach; 2]>,
}

/// A network, and the size of each of its values for one input.
#[derive(Clone, Debug)]
pub(crate) struct Geometry<'a> {
    pub network: &'a Network,
    pub sizes: Vec<[usize; 2]>,
}

impl<'a> Geometry<'a> {
    pub fn new(network: &'a Network, input: [usize; 2]) -> Self {
        let mut sizes = vec![input];
        for step in &network.steps {
            let ([zoom, stride], (kernel, [before, after])) = (step.zoom(), window(step));
            sizes.push(sizes[step.input].map(|size| ((size + before + after - kernel) / stride + 1) * zoom));
        }
        Self { network, sizes }
    }

    /// The sides of a value's tiles are multiples of this, so that its step makes each pixel once.
    pub fn grain(&self, value: Value) -> usize {
        let [zoom, _] = self.network.steps[value.saturating_sub(1)].zoom();
        if zoom.is_multiple_of(2) { zoom } else { 2 * zoom }
    }

    /// The reach of step `index` for an area of its result.
    pub fn reach(&self, index: usize, area: Area) -> [Reach; 2] {
        let step = &self.network.steps[index];
        [0, 1].map(|axis| reach(step, self.sizes[step.input][axis], area[axis]))
    }

    /// From value `from` and those pending there, to `area` of value `to`.
    pub fn footprint(&self, from: Value, to: Value, area: Area) -> Footprint {
        let mut wanted: Vec<Option<Area>> = vec![None; to - from + 1];
        let mut reaches = Vec::with_capacity(to - from);
        for index in (from..to).rev() {
            let step = &self.network.steps[index];
            let reach = self.reach(index, wanted[index + 1 - from].unwrap_or(area));
            let aligned = step.aligned_sources().map(|source| (source, reach.map(|reach| reach.writes)));
            for (source, area) in aligned.chain([(step.input, reach.map(|reach| reach.reads))]) {
                let (Some(place), size) = (source.checked_sub(from), self.sizes[source]) else { continue };
                let area = [0, 1].map(|axis| area[axis].once(size[axis]));
                let hull = |other: Area| [0, 1].map(|axis| area[axis].hull(other[axis], size[axis]));
                wanted[place] = Some(wanted[place].map_or(area, hull));
            }
            reaches.push(reach);
        }
        reaches.reverse();
        for index in (from + 1..to.saturating_sub(1)).filter(|&index| self.network.rides(index)) {
            reaches[index - from] = self.reach(index, reaches[index - 1 - from].map(|reach| reach.writes));
        }
        Footprint { source: wanted[0].unwrap_or(area), reaches }
    }

    /// Whether step `index` must make the parts of an area that wraps one by one, since it does not wrap itself.
    pub fn stops_at_border(&self, index: usize) -> bool {
        let step = &self.network.steps[index];
        step.op == Op::Enter || step.conv().is_some() && step.padding() != Padding::Circular
    }
}

/// The side of a step's window over its input, and its padding.
fn window(step: &Step) -> (usize, [usize; 2]) {
    step.conv().map_or((1, [0, 0]), |conv| (conv.kernel, conv.padding))
}

fn reach(step: &Step, input_size: usize, wanted: Span) -> Reach {
    let ([zoom, stride], (kernel, [before, _])) = (step.zoom(), window(step));
    let (first, end) = (wanted.start / zoom, wanted.end.div_ceil(zoom));
    let writes = Span { start: first * zoom, end: end * zoom };
    // Both count from the start of the padding.
    let (low, high) = (first * stride, (end - 1) * stride + kernel);
    if step.padding() == Padding::Circular || end * stride > input_size.next_multiple_of(stride) {
        let start = (low + input_size - before) % input_size;
        return Reach { reads: Span { start, end: start + high - low }, padding: [0, 0], writes };
    }
    let reads = Span { start: low.saturating_sub(before), end: (high - before).min(input_size) };
    Reach { reads, padding: [before.saturating_sub(low), (high - before).saturating_sub(input_size)], writes }
}
