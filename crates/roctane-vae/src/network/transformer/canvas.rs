//! The frames of one window, into which its tiles are blended.

use std::ops::Range;

use roctane::{Binary, DType, Device, Tensor};

use super::layout::{FINISHED, Layout};
use crate::Result;
use crate::graph::transformer::{COLOURS, PATCH, PATCH_FRAMES};

/// The model's pixels are normalised by ImageNet's statistics.
const MEANS: [f32; COLOURS] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; COLOURS] = [0.229, 0.224, 0.225];

pub(super) struct Canvas<'a> {
    device: &'a Device,
    layout: &'a Layout,
    /// `[frames, colours, height, width]`, in f32.
    frames: Tensor,
    /// The window's share in each of those frames.
    fade: Vec<f32>,
}

impl<'a> Canvas<'a> {
    pub fn new(device: &'a Device, layout: &'a Layout, [height, width]: [usize; 2]) -> Result<Self> {
        let count = layout.kept().iter().map(Range::len).sum();
        let frames = device.zeros(&[count, COLOURS, height, width], DType::F32)?;
        Ok(Self { device, layout, frames, fade: vec![1.0; count] })
    }

    /// Starts the next window, which fades in over what the last one left unfinished.
    pub fn turn(&mut self) -> Result<()> {
        let overlap = self.fade.len() - FINISHED;
        (0..overlap).for_each(|frame| self.fade[frame] = frame as f32 / overlap as f32);
        let rest: Vec<f32> = self.fade[..overlap].iter().map(|share| 1.0 - share).collect();
        let (left, first) = (self.frames.narrow(0, FINISHED, overlap)?, self.frames.narrow(0, 0, overlap)?);
        self.device.binary_into(Binary::Mul, &left, &self.along(0, &rest)?, &first)?;
        Ok(self.device.copy(&self.along(0, &[0.0])?, &self.frames.narrow(0, overlap, FINISHED)?)?)
    }

    /// Adds a tile's share of its `[voxels, patch]`.
    pub fn paint(&self, tile: [usize; 2], patches: &Tensor) -> Result<()> {
        let (device, [depth, rows, columns]) = (self.device, self.layout.grid());
        let [height, width] = [rows * PATCH, columns * PATCH];
        let patches = patches.reshape(&[depth, rows, columns, COLOURS, PATCH_FRAMES, PATCH, PATCH])?;
        let patches = patches.permute(&[0, 4, 3, 1, 5, 2, 6])?;
        let pixels = device.empty(patches.shape(), DType::F32)?;
        device.copy(&patches, &pixels)?;
        let pixels = pixels.reshape(&[depth * PATCH_FRAMES, COLOURS, height, width])?;

        let shares = device.binary(Binary::Mul, &self.shares(tile)?, &self.along(0, &self.fade)?)?;
        let [top, left] = self.layout.corner(tile).map(|start| start * PATCH);
        let area = self.frames.narrow(2, top, height)?.narrow(3, left, width)?;
        let mut first = 0;
        for kept in self.layout.kept() {
            let (part, place) = (pixels.narrow(0, kept.start, kept.len())?, area.narrow(0, first, kept.len())?);
            device.binary_into(Binary::Mul, &part, &shares.narrow(0, first, kept.len())?, &part)?;
            device.binary_into(Binary::Add, &place, &part, &place)?;
            first += kept.len();
        }
        Ok(())
    }

    /// The first frames, from -1 to 1. They take no more tiles.
    pub fn finish(&self, count: usize) -> Result<Tensor> {
        let frames = self.frames.narrow(0, 0, count)?;
        let (scales, shifts) = (DEVIATIONS.map(|deviation| 2.0 * deviation), MEANS.map(|mean| 2.0 * mean - 1.0));
        self.device.binary_into(Binary::Mul, &frames, &self.along(1, &scales)?, &frames)?;
        self.device.binary_into(Binary::Add, &frames, &self.along(1, &shifts)?, &frames)?;
        Ok(frames)
    }

    /// A tile is blended with the one above, and that with the one to the left. As in diffusers, both neighbours are
    /// taken as the transformer gave them, so a tile has no share in its diagonal neighbour.
    fn shares(&self, [row, column]: [usize; 2]) -> Result<Tensor> {
        let (down, across) = (self.layout.sides[0].shares(row), self.layout.sides[1].shares(column));
        let in_column: Vec<f32> = down.own.iter().zip(&down.next).map(|(own, next)| own + next).collect();
        let beside = self.device.binary(Binary::Mul, &self.along(2, &down.owned)?, &self.along(3, &across.next)?)?;
        Ok(self.device.affine(&self.along(2, &in_column)?, &self.along(3, &across.own)?, &beside)?)
    }

    /// Values that broadcast along all but one axis of the frames.
    fn along(&self, axis: usize, values: &[f32]) -> Result<Tensor> {
        let shape = [0, 1, 2, 3].map(|other| if other == axis { values.len() } else { 1 });
        Ok(self.device.tensor_from_slice(values, &shape)?)
    }
}
