//! What differs between a caller's image and the network's: alpha, and the pixels that fill a side up to a multiple.

use roctane::{Device, Interpolation, Resize, Tensor};

use crate::formats::host;
use crate::{Error, Image, Result};

/// The pixel that stands at `place` of a side of `size` that is mirrored at its end. A short side ends in its first pixel.
fn mirrored(place: usize, size: usize) -> usize {
    if place < size { place } else { (2 * size - 2).saturating_sub(place) }
}

/// The colours of `image`, filled up to `shape`.
pub(super) fn input_of_image(image: &Image, shape: [usize; 4]) -> Result<Vec<f32>> {
    let [_, channels, height, width] = image.shape();
    let images = image.values().chunks_exact(channels * height * width);
    let planes = images.flat_map(|image| image.chunks_exact(height * width).take(shape[1]));
    let rows = planes.flat_map(|plane| (0..shape[2]).map(move |y| &plane[mirrored(y, height) * width..][..width]));
    let values = rows.flat_map(|row| (0..shape[3]).map(move |x| row[mirrored(x, width)]));
    host::collect(shape.iter().product(), values).map_err(Error::Input)
}

/// The same on the device. It is a view if nothing is added.
pub(super) fn input_of_tensor(device: &Device, image: &Tensor, shape: [usize; 4]) -> Result<Tensor> {
    let mut input = image.narrow(1, 0, shape[1])?;
    for axis in [2, 3].into_iter().filter(|&axis| image.shape()[axis] < shape[axis]) {
        let (size, mut longer) = (image.shape()[axis], input.shape().to_vec());
        longer[axis] = shape[axis];
        let filled = device.empty(&longer, image.dtype())?;
        device.copy(&input, &filled.narrow(axis, 0, size)?)?;
        for place in size..shape[axis] {
            device.copy(&input.narrow(axis, mirrored(place, size), 1)?, &filled.narrow(axis, place, 1)?)?;
        }
        input = filled;
    }
    Ok(input)
}

/// The network's `colours`, cut to `shape`, and after each image's those of `image`'s alpha if `shape` has room for it.
pub(super) fn finish_image(image: &Image, colours: (&[f32], [usize; 4]), shape: [usize; 4]) -> Result<Vec<f32>> {
    let ((colours, [_, count, rows, columns]), [_, channels, height, width]) = (colours, image.shape());
    let mut values = host::reserve(shape.iter().product()).map_err(Error::Input)?;
    let given = image.values().chunks_exact(channels * height * width);
    for (colours, given) in colours.chunks_exact(count * rows * columns).zip(given) {
        let lines = colours.chunks_exact(rows * columns).flat_map(|plane| plane.chunks_exact(columns).take(shape[2]));
        lines.for_each(|line| values.extend_from_slice(&line[..shape[3]]));
        if shape[1] > count {
            let (alpha, across) = (&given[count * height * width..], Vec::from_iter(taps(width, shape[3])));
            for (above, below, down) in taps(height, shape[2]) {
                let along =
                    |y: usize, (left, right, share)| mix(alpha[y * width + left], alpha[y * width + right], share);
                values.extend(across.iter().map(|&tap| mix(along(above, tap), along(below, tap), down)));
            }
        }
    }
    Ok(values)
}

/// For each of `outputs`, the two of `inputs` around it and the second one's share, as [`Interpolation::Linear`] has them.
fn taps(inputs: usize, outputs: usize) -> impl Iterator<Item = (usize, usize, f32)> {
    (0..outputs).map(move |output| {
        let place = ((output as f64 + 0.5) * inputs as f64 / outputs as f64 - 0.5).max(0.0);
        (place as usize, (place as usize + 1).min(inputs - 1), place.fract() as f32)
    })
}

/// In f64, so that equal values come back as they were and no finite ones overflow.
fn mix(first: f32, second: f32, share: f32) -> f32 {
    (f64::from(first) + (f64::from(second) - f64::from(first)) * f64::from(share)) as f32
}

/// A result of `shape` whose colours are still to come. It holds `image`'s alpha, if the network's `input` lacks a channel.
pub(super) fn result_with_alpha(
    device: &Device,
    image: &Tensor,
    input: [usize; 4],
    shape: [usize; 4],
) -> Result<Tensor> {
    let result = device.empty(&shape, image.dtype())?;
    if image.shape()[1] > input[1] {
        let sizes = [shape[2], shape[3]].map(|side| Resize::new(side, Interpolation::Linear));
        device.copy(&device.interpolate(&image.narrow(1, input[1], 1)?, &sizes)?, &result.narrow(1, input[1], 1)?)?;
    }
    Ok(result)
}
