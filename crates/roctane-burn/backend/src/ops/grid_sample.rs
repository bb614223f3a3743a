//! Images at the points of a grid.

use burn_backend::ops::{GridSampleOptions, GridSamplePaddingMode, InterpolateMode};
use roctane::{Binary, Device, Result, Tensor, Unary};

use super::resample::resized;
use crate::Primitive;
use crate::dtype::wide;
use crate::failure::Failure;

/// The slope of the cubic kernel at a distance of one, which is PyTorch's.
const SHARPNESS: f64 = -0.75;

/// One axis of the images.
struct Axis<'a> {
    device: &'a Device,
    extent: usize,
    options: &'a GridSampleOptions,
}

impl Axis<'_> {
    fn last(&self) -> f64 {
        self.extent.saturating_sub(1) as f64
    }

    /// Where the coordinate -1 lies, and how far it is to 1, in pixels.
    fn range(&self) -> (f64, f64) {
        if self.options.align_corners { (0.0, self.last()) } else { (-0.5, self.extent as f64) }
    }

    fn pixels(&self, coordinates: &Tensor) -> Result<Tensor> {
        let (start, span) = self.range();
        self.device.affine(&self.device.binary(Binary::Add, coordinates, 1)?, span / 2.0, start)
    }

    /// Moves positions outside the image to those that the padding repeats there.
    fn padded(&self, mut pixels: Tensor) -> Result<Tensor> {
        let (device, (start, span)) = (self.device, self.range());
        if self.options.padding_mode == GridSamplePaddingMode::Reflection && span > 0.0 {
            let phase = device.binary(Binary::Remainder, &device.binary(Binary::Sub, &pixels, start)?, 2.0 * span)?;
            let from_the_end = device.unary(Unary::Abs, &device.binary(Binary::Sub, &phase, span)?)?;
            pixels = device.affine(&from_the_end, -1, span + start)?;
        }
        match self.options.padding_mode {
            GridSamplePaddingMode::Zeros => Ok(pixels),
            _ => device.clamp(&pixels, 0, self.last()),
        }
    }

    /// The four pixels around each position, with their weights.
    fn taps(&self, pixels: &Tensor) -> Result<Vec<[Tensor; 2]>> {
        const A: f64 = SHARPNESS;
        let (device, before) = (self.device, self.device.unary(Unary::Floor, pixels)?);
        let tap = |step: i32| {
            let place = device.binary(Binary::Add, &before, step)?;
            let distance = device.unary(Unary::Abs, &device.binary(Binary::Sub, pixels, &place)?)?;
            let [cubic, square, rest @ ..] =
                if matches!(step, 0 | 1) { [A + 2.0, -A - 3.0, 0.0, 1.0] } else { [A, -5.0 * A, 8.0 * A, -4.0 * A] };
            let start = device.affine(&distance, cubic, square)?;
            let weight = rest.into_iter().try_fold(start, |sum, term| device.affine(&sum, &distance, term))?;
            Ok([self.padded(place)?, weight.reshape(&[pixels.shape()[0], 1, pixels.shape()[1]])?])
        };
        (-1..3).map(tap).collect()
    }
}

fn bicubic(device: &Device, images: &Tensor, [rows, columns]: [Vec<[Tensor; 2]>; 2]) -> Result<Tensor> {
    let nothing = device.zeros(&[], images.dtype())?;
    rows.iter().try_fold(nothing.clone(), |sum, [row, share]| {
        let add =
            |line, [column, share]: &[Tensor; 2]| device.affine(&device.sample(images, row, column)?, share, &line);
        device.affine(&columns.iter().try_fold(nothing.clone(), add)?, share, &sum)
    })
}

impl Primitive {
    pub(super) fn grid_sample(self, grid: Self, options: GridSampleOptions) -> Self {
        let ([batch, down, across, _], dtype) = (grid.shape.dims(), wide(self.dtype));
        let shape = resized(&self.shape, &[down, across]);
        self.reshaping(&shape, |device, images| {
            let pairs = device.reshaped(&device.cast(&grid.tensor()?, dtype)?, &[batch, down * across, 2])?;
            let [y, x] = [2, 3].map(|axis| Axis { device, extent: images.shape()[axis], options: &options });
            // Each pair is x and then y.
            let part = |at| pairs.narrow(2, at, 1)?.reshape(&[batch, down * across]);
            let (rows, columns) = (y.pixels(&part(1)?)?, x.pixels(&part(0)?)?);
            let nearest = |pixels| device.unary(Unary::RoundEven, &pixels);
            let values = match &options.mode {
                InterpolateMode::Bilinear => device.sample(&images, &y.padded(rows)?, &x.padded(columns)?),
                InterpolateMode::Nearest => {
                    device.sample(&images, &nearest(y.padded(rows)?)?, &nearest(x.padded(columns)?)?)
                }
                InterpolateMode::Bicubic => {
                    bicubic(device, &device.cast(&images, dtype)?, [y.taps(&rows)?, x.taps(&columns)?])
                }
                other => {
                    let problem = format!("grid_sample_2d has no {other:?} mode; use Bicubic, Bilinear or Nearest");
                    return Err(Failure::new(problem));
                }
            };
            Ok(device.reshaped(&values?, &shape)?)
        })
    }
}
