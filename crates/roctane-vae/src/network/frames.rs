//! A caller's source and sink of frames. The host holds only the frames that tiles are still reading or filling.

use std::collections::VecDeque;
use std::ops::Range;

use super::ends::Region;
use crate::formats::host;
use crate::{Error, Image, Result};

/// Gives some frames of a clip, as a batch.
pub(crate) type Source<'a> = &'a mut dyn FnMut(usize, Range<usize>) -> Result<Image>;
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Image) -> Result<()>;

pub(crate) struct Callers<'a> {
    source: Source<'a>,
    sink: Sink<'a>,
    /// The frames that the sink has had, over all clips. A run that starts again does not repeat them.
    delivered: &'a mut usize,
    /// The latest frames of the source, by clip and frame, and how many to keep.
    read: VecDeque<([usize; 2], Image)>,
    remembered: usize,
    /// The frames after those delivered, which lack some tiles.
    unfinished: VecDeque<Vec<f32>>,
}

impl<'a> Callers<'a> {
    pub fn new(source: Source<'a>, sink: Sink<'a>, delivered: &'a mut usize) -> Self {
        Self { source, sink, delivered, read: VecDeque::new(), remembered: 0, unfinished: VecDeque::new() }
    }

    pub(super) fn restart(&mut self, remembered: usize) {
        (self.read, self.remembered, self.unfinished) = (VecDeque::new(), remembered, VecDeque::new());
    }

    /// A region of a clip of `shape`, in row-major order.
    pub(super) fn read(&mut self, region: &Region, [_, channels, height, width]: [usize; 4]) -> Result<Vec<f32>> {
        let mut values = host::reserve(region.shape(channels).iter().product()).map_err(Error::Input)?;
        for frame in region.images.clone() {
            let known = self.read.iter().position(|(place, _)| *place == [region.clip, frame]);
            if known.is_none() {
                self.read.push_back(([region.clip, frame], (self.source)(region.clip, frame..frame + 1)?));
            }
            let image = self.read[known.unwrap_or(self.read.len() - 1)].1.values();
            let single = Region { images: 0..1, ..*region };
            single.rows([1, channels, height, width]).for_each(|row| values.extend_from_slice(&image[row]));
            self.read.drain(..self.read.len().saturating_sub(self.remembered));
        }
        Ok(values)
    }

    /// Takes the row-major `values` of a region of a clip of `shape`. Tiles come row by row, and frames in order.
    pub(super) fn write(&mut self, region: &Region, shape: [usize; 4], values: Vec<f32>) -> Result<()> {
        let [frames, channels, height, width] = shape;
        let (first, tile) = (region.clip * frames + region.images.start, region.shape(channels));
        if tile[1..] == shape[1..] && first == *self.delivered {
            *self.delivered += tile[0];
            return (self.sink)(Image::from_finite(values, tile));
        }
        let (single, is_last) = ([1, channels, height, width], region.area.map(|span| span.end) == [height, width]);
        for (frame, values) in (first..).zip(values.chunks_exact(values.len() / tile[0])) {
            let Some(place) = frame.checked_sub(*self.delivered) else { continue };
            if place == self.unfinished.len() {
                let len = single.iter().product();
                self.unfinished.push_back(host::collect(len, std::iter::repeat_n(0.0, len)).map_err(Error::Input)?);
            }
            Region { images: 0..1, ..*region }.fill(&mut self.unfinished[place], single, values);
            if let Some(finished) = is_last.then(|| self.unfinished.pop_front()).flatten() {
                *self.delivered += 1;
                (self.sink)(Image::from_finite(finished, single))?;
            }
        }
        Ok(())
    }
}
