//! A part of a value on the device, and the views and copies of it that a step reads.

use roctane::{Device, Tensor};

use super::ends::crop;
use crate::tiling::{Area, Span, runs};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Piece {
    pub tensor: Tensor,
    /// Its rows and columns in the value.
    pub area: Area,
    /// Of the whole value.
    pub size: [usize; 2],
}

impl Piece {
    /// An area of the value. It is a view, unless it wraps.
    pub fn part(&self, device: &Device, area: Area) -> Result<Tensor> {
        let along = |axis: usize| scheduled(runs(self.area[axis], self.size[axis], area[axis]));
        let (rows, columns) = (along(0)?, along(1)?);
        if let (&[rows], &[columns]) = (&rows[..], &columns[..]) {
            return crop(&self.tensor, [rows, columns]);
        }
        let [height, width] = [&rows, &columns].map(|runs| runs.iter().map(|run| run.len()).sum());
        let shape = [self.tensor.shape()[0], self.tensor.shape()[1], height, width];
        let copy = device.empty_channels_last(&shape, self.tensor.dtype())?;
        for (from_rows, to_rows) in end_to_end(&rows) {
            for (from_columns, to_columns) in end_to_end(&columns) {
                device.copy(&crop(&self.tensor, [from_rows, from_columns])?, &crop(&copy, [to_rows, to_columns])?)?;
            }
        }
        Ok(copy)
    }

    /// Some of its images or frames.
    pub fn narrow(&self, start: usize, len: usize) -> Result<Self> {
        Ok(Self { tensor: self.tensor.narrow(0, start, len)?, ..*self })
    }
}

/// Each span, and its place when they are laid end to end.
pub(super) fn end_to_end(spans: &[Span]) -> impl Iterator<Item = (Span, Span)> {
    spans.iter().scan(0, |end, &span| {
        *end += span.len();
        Some((span, Span { start: *end - span.len(), end: *end }))
    })
}

/// A schedule makes each thing before the pass that needs it.
pub(super) fn scheduled<T>(thing: Option<T>) -> Result<T> {
    thing.ok_or_else(|| Error::Input("the tiles were scheduled out of order, which is a fault in roctane-vae".into()))
}
