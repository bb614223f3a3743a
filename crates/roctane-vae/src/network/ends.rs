//! Where a network's input comes from and where its result goes, a tile at a time.

use std::ops::Range;

use roctane::{Binary, DType, Device, Tensor, Unary};

use super::frames::Callers;
use crate::formats::host;
use crate::graph::Input;
use crate::tiling::Area;
use crate::{Error, Result, Scaling};

/// The shapes of a run's two ends. Their first axis is a clip's frames, and a batch of stills is one clip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shapes {
    pub clips: usize,
    pub input: [usize; 4],
    pub output: [usize; 4],
}

impl From<[[usize; 4]; 2]> for Shapes {
    fn from([input, output]: [[usize; 4]; 2]) -> Self {
        Self { clips: 1, input, output }
    }
}

impl From<[[usize; 5]; 2]> for Shapes {
    fn from(shapes: [[usize; 5]; 2]) -> Self {
        let [input, output] = shapes.map(|[_, channels, frames, height, width]| [frames, channels, height, width]);
        Self { clips: shapes[0][0], input, output }
    }
}

/// A tile of some images of a batch, or of some frames of a clip.
#[derive(Clone, Debug)]
pub(crate) struct Region {
    pub clip: usize,
    pub images: Range<usize>,
    pub area: Area,
}

impl Region {
    pub(super) fn shape(&self, channels: usize) -> [usize; 4] {
        [self.images.len(), channels, self.area[0].len(), self.area[1].len()]
    }

    fn of(&self, batch: &Tensor) -> Result<Tensor> {
        let images = match *batch.shape() {
            [_, channels, frames, height, width] => {
                batch.narrow(0, self.clip, 1)?.reshape(&[channels, frames, height, width])?.permute(&[1, 0, 2, 3])?
            }
            _ => batch.clone(),
        };
        crop(&images.narrow(0, self.images.start, self.images.len())?, self.area)
    }

    /// Where its rows lie in a row-major batch of `shape`.
    pub(super) fn rows(&self, [_, channels, height, width]: [usize; 4]) -> impl Iterator<Item = Range<usize>> {
        let [rows, columns] = self.area;
        let planes = self.images.start * channels..self.images.end * channels;
        let starts =
            planes.flat_map(move |plane| (rows.start..rows.end).map(move |row| (plane * height + row) * width));
        starts.map(move |start| start + columns.start..start + columns.end)
    }

    /// Writes its row-major `values` into a row-major batch of `shape`.
    pub(super) fn fill(&self, batch: &mut [f32], shape: [usize; 4], values: &[f32]) {
        for (row, values) in self.rows(shape).zip(values.chunks_exact(self.area[1].len())) {
            batch[row].copy_from_slice(values);
        }
    }

    /// Where it lies in a row-major batch of `shape`, if it is whole images.
    fn run(&self, [_, channels, height, width]: [usize; 4]) -> Option<Range<usize>> {
        let image = channels * height * width;
        (self.area.map(|span| span.len()) == [height, width])
            .then(|| self.images.start * image..self.images.end * image)
    }
}

pub(super) fn crop(images: &Tensor, [rows, columns]: Area) -> Result<Tensor> {
    Ok(images.narrow(2, rows.start, rows.len())?.narrow(3, columns.start, columns.len())?)
}

/// The caller's two batches. A job allocates the same whatever their strides, so one plan serves them all.
pub(crate) enum Ends<'a> {
    Host {
        input: &'a [f32],
        output: &'a mut [f32],
    },
    Frames(Callers<'a>),
    /// Of four axes or of five. `scalings` are undone first: none, one for all channels, or one for each.
    Device {
        input: &'a Tensor,
        scalings: &'a [Scaling],
        /// It has the input's type. A rehearsal can do without it.
        output: Option<&'a Tensor>,
    },
}

/// The ends, as a job uses them.
pub(crate) struct Port<'a, 'e> {
    ends: &'a mut Ends<'e>,
    pub shapes: Shapes,
    /// Host memory is left alone.
    pub is_rehearsing: bool,
    /// Whether a result on the device is checked as it comes.
    checks: bool,
}

impl<'a, 'e> Port<'a, 'e> {
    pub fn new(ends: &'a mut Ends<'e>, shapes: Shapes, is_rehearsing: bool) -> Self {
        if let Ends::Frames(callers) = ends {
            callers.restart(0);
        }
        Self { ends, shapes, is_rehearsing, checks: true }
    }

    /// For a clip, whose tiles each read the latest `remembered` frames. A result on the device is no longer checked,
    /// since a wait for each frame would leave the GPU idle.
    pub(super) fn stream(&mut self, remembered: usize) {
        self.checks = false;
        if let Ends::Frames(callers) = self.ends {
            callers.restart(remembered);
        }
    }

    /// Writes a region of the input to `tile`, in the range that the first layer takes.
    pub fn fetch(&mut self, device: &Device, region: &Region, range: Input, tile: &Tensor) -> Result<()> {
        let shape = region.shape(self.shapes.input[1]);
        let mut values = match *self.ends {
            Ends::Host { .. } | Ends::Frames(_) if self.is_rehearsing => device.empty(&shape, DType::F32)?,
            Ends::Frames(ref mut callers) => {
                device.tensor_from_slice(&callers.read(region, self.shapes.input)?, &shape)?
            }
            Ends::Host { input, .. } => match region.run(self.shapes.input) {
                Some(run) => device.tensor_from_slice(&input[run], &shape)?,
                None => {
                    let mut values = host::reserve(shape.iter().product()).map_err(Error::Input)?;
                    region.rows(self.shapes.input).for_each(|row| values.extend_from_slice(&input[row]));
                    device.tensor_from_slice(&values, &shape)?
                }
            },
            Ends::Device { input, scalings: [], .. } if range == Input::Unchanged => region.of(input)?,
            Ends::Device { input, scalings, .. } => unscale(device, widen(device, &region.of(input)?)?, scalings)?,
        };
        match range {
            Input::Unchanged => {}
            Input::ToUnitRange => values = device.affine(&values, 0.5, 0.5)?,
            Input::SoftClamp => {
                values = device.affine(&values, 1.0 / 3.0, 0.0)?;
                // The clamp would hide an infinity. Times zero, it is NaN.
                let zeros = device.affine(&values, 0.0, 0.0)?;
                values = device.unary(Unary::Tanh, &values)?;
                values = device.affine(&values, 3.0, 0.0)?;
                values = device.binary(Binary::Add, &values, &zeros)?;
            }
        }
        Ok(device.copy(&values, tile)?)
    }

    /// Takes a region of the result, and waits to see that it is finite.
    pub fn deliver(&mut self, device: &Device, region: &Region, tile: &Tensor) -> Result<()> {
        if let Ends::Device { input, output, .. } = self.ends {
            let place = output.map(|output| region.of(output)).transpose()?;
            device.copy(tile, place.as_ref().unwrap_or(tile))?;
            if !self.checks {
                return Ok(());
            }
            // Only f16 can lose the range of what was computed.
            let stored = if input.dtype() == DType::F16 { &device.cast(tile, DType::F16)? } else { tile };
            return check_finite(device, stored, tile.dtype());
        }
        let (wide, shape) = (widen(device, tile)?, self.shapes.output);
        check_finite(device, &wide, tile.dtype())?;
        match (&mut *self.ends, region.run(shape)) {
            (Ends::Frames(callers), _) if !self.is_rehearsing => callers.write(region, shape, device.to_vec(&wide)?)?,
            (Ends::Host { output, .. }, Some(run)) if !self.is_rehearsing => {
                device.read_bytes(&wide, bytemuck::cast_slice_mut(&mut output[run]))?;
            }
            (Ends::Host { output, .. }, None) if !self.is_rehearsing => {
                region.fill(output, shape, &device.to_vec(&wide)?)
            }
            _ => {}
        }
        Ok(())
    }
}

/// An overflow anywhere reaches the result: sums, norms and ReLU all pass on what is not finite.
pub(super) fn check_finite(device: &Device, result: &Tensor, dtype: DType) -> Result<()> {
    if device.sum(result)?.is_finite() { Ok(()) } else { Err(Error::Overflow { dtype, retry: None }) }
}

/// A row-major f32 copy.
fn widen(device: &Device, tensor: &Tensor) -> Result<Tensor> {
    let wide = device.empty(tensor.shape(), DType::F32)?;
    device.copy(tensor, &wide)?;
    Ok(wide)
}

fn unscale(device: &Device, mut values: Tensor, scalings: &[Scaling]) -> Result<Tensor> {
    if scalings.is_empty() {
        return Ok(values);
    }
    let (factors, terms): (Vec<_>, Vec<_>) = scalings.iter().map(|scaling| scaling.inverse()).unzip();
    let shape = [scalings.len(), 1, 1];
    values = device.binary(Binary::Mul, &values, &device.tensor_from_slice(&factors, &shape)?)?;
    Ok(device.binary(Binary::Add, &values, &device.tensor_from_slice(&terms, &shape)?)?)
}
