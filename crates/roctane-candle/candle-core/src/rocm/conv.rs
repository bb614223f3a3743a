//! Convolutions: their packed filters, and the waiting steps that they take over.

use parking_lot::Mutex;
use roctane::{Conv, Filter, FilterOptions, Slide, Tensor};

use super::storage::Contents;
use super::{RocmStorage, dtype};
use crate::{Layout, Result};

/// Candle's padding, stride, dilation and groups, each the same along every axis.
pub type Geometry = [usize; 4];

pub(super) type Operand<'a> = (&'a RocmStorage, &'a Layout);

/// A layer needs one filter, or two if it sometimes follows an upsample.
const MOST_FILTERS: usize = 2;

#[derive(PartialEq)]
struct Key {
    weight: Layout,
    /// Its storage's version, and its layout.
    bias: Option<(u64, Layout)>,
    options: FilterOptions,
}

/// The filters that were last made from a storage, the newest first.
#[derive(Default)]
pub(super) struct Filters(Mutex<Vec<(Key, Filter)>>);

fn filter((weight, layout): Operand, bias: Option<Operand>, options: FilterOptions) -> Result<Filter> {
    let key = Key { weight: layout.clone(), bias: bias.map(|(bias, layout)| (bias.version, layout.clone())), options };
    let mut filters = weight.filters.0.lock();
    if let Some((_, filter)) = filters.iter().find(|(known, _)| *known == key) {
        return Ok(filter.clone());
    }
    filters.truncate(MOST_FILTERS - 1);
    let (device, taps) = (weight.device.handle(weight.is_weight), as_images(weight.view(layout)?)?);
    let filter = device.filter(&taps, view(bias)?.as_ref(), options)?;
    filters.insert(0, (key, filter.clone()));
    Ok(filter)
}

fn view(operand: Option<Operand>) -> Result<Option<Tensor>> {
    operand.map(|(storage, layout)| storage.view(layout)).transpose()
}

/// A signal is an image of one row.
fn as_images(tensor: Tensor) -> roctane::Result<Tensor> {
    match *tensor.shape() {
        [batch, channels, length] => tensor.reshape(&[batch, channels, 1, length]),
        _ => Ok(tensor),
    }
}

fn slides([padding, stride, dilation, _]: Geometry, rank: usize) -> Vec<Slide> {
    vec![Slide::default().padding(padding, padding).stride(stride).dilation(dilation); rank - 2]
}

/// Along one axis or two, as the input has three or four.
pub(super) fn convolve(input: Operand, weight: Operand, bias: Option<Operand>, geometry: Geometry) -> Result<Tensor> {
    let ((input, layout), [padding, stride, dilation, groups]) = (input, geometry);
    let (device, rank) = (input.device.runtime(), layout.dims().len());
    if !dtype::has_matrix_kernels(input.dtype) {
        let (input, weight) = (input.view(layout)?, weight.0.view(weight.1)?);
        return Ok(device.conv(&input, &weight, view(bias)?.as_ref(), &slides(geometry, rank), groups)?);
    }
    let options = FilterOptions::default().groups(groups);
    if rank == 3 {
        let filter = filter(weight, bias, options.stride(1, stride).dilation(1, dilation))?;
        let conv = Conv::default().padding_sides(0, 0, padding, padding);
        let row = device.conv2d(&as_images(input.view(layout)?)?, &filter, conv)?;
        return Ok(row.reshape(&[0, 1, 3].map(|axis| row.shape()[axis]))?);
    }

    let (options, conv) =
        (options.stride(stride, stride).dilation(dilation, dilation), Conv::default().padding(padding));
    Ok(match input.whole(layout).filter(|contents| contents.shape() == layout.dims()) {
        Some(Contents::Normalized(images, norm, activation)) => {
            device.conv2d(&images, &filter(weight, bias, options)?, conv.norm(&norm, activation))?
        }
        Some(Contents::Doubled(images)) if geometry == [1; 4] && weight.1.dims()[2..] == [3, 3] => {
            device.conv2d(&images, &filter(weight, bias, options.upsample())?, conv)?
        }
        _ => device.conv2d(&input.view(layout)?, &filter(weight, bias, options)?, conv)?,
    })
}

pub(super) fn transpose(input: Operand, weight: Operand, geometry: Geometry, output_padding: usize) -> Result<Tensor> {
    let (device, slides) = (input.0.device.runtime(), slides(geometry, input.1.dims().len()));
    let (input, weight) = (input.0.view(input.1)?, weight.0.view(weight.1)?);
    Ok(device.conv_transpose(&input, &weight, None, &slides, &vec![output_padding; slides.len()], geometry[3])?)
}
