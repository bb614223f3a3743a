//! A short run of the transfers and of each kernel family, on inputs whose results are known without computing them.

use std::num::NonZeroUsize;

use roctane::{Activation, Binary, ByteSize, Conv, DType, Device, Error, FilterOptions, Tensor};
use serde_json::json;

use super::{Finding, Status};
use crate::Result;
use crate::bench::timing::median;

const TRANSFER_BYTES: usize = 64 << 20;
const RUNS: NonZeroUsize = NonZeroUsize::new(3).unwrap();
const FLOATS: &[DType] = &[DType::F32, DType::F16, DType::BF16];
/// Wide enough to get the tile shapes of a real model's layers.
const CHANNELS: usize = 128;
/// Ragged, so that edges are tested too.
const HEIGHT: usize = 9;
const WIDTH: usize = 20;
const PIXELS: usize = HEIGHT * WIDTH;
/// Every result is a small integer, which all three types hold exactly, and so is wrong by at least 1 if misplaced.
const TOLERANCE: f32 = 0.05;

/// Gives the result, and what it should be.
type Test = fn(&Device, DType) -> roctane::Result<(Tensor, Vec<f32>)>;

const FAMILIES: [(&str, &[DType], Test); 7] = [
    ("constructors", &[DType::F32], constructors),
    ("elementwise", FLOATS, elementwise),
    ("sum", &[DType::F32], sum),
    ("group norm", FLOATS, group_norm),
    ("matrix product", FLOATS, matrix_product),
    ("convolution", FLOATS, convolution),
    ("attention", FLOATS, attention),
];

pub fn transfer(device: &Device) -> Result<Vec<Finding>> {
    let len = TRANSFER_BYTES.min(device.available()?.bytes / 2).max(1);
    let link = device.measure_link(len)?;
    let period: Vec<u8> = (0..251).collect();
    let (sent, mut received) = (&period.repeat(len.div_ceil(period.len()))[..len], vec![0; len]);
    let send = || device.tensor_from_slice(sent, &[len]);
    let (upload, tensor) = (median(device, RUNS, send)?, send()?);
    let download = median(device, RUNS, || device.read_bytes(&tensor, &mut received))?;
    if received != sent {
        return Err(
            format!("{} came back from the device changed; check its memory and its slot", ByteSize(len)).into()
        );
    }
    let rates = |name, upload: f64, download: f64| Finding {
        figures: json!({ "upload": upload, "download": download }),
        ..Status::Ok.of(name, format_args!("{:.1} GB/s up, {:.1} GB/s down", upload / 1e9, download / 1e9))
    };
    Ok(vec![
        rates("pinned memory", link.upload, link.download),
        rates("ordinary memory", len as f64 / upload, len as f64 / download),
    ])
}

/// Each test runs when its finding is asked for. They end at a failure that all the rest would repeat.
pub fn kernels(device: &Device) -> impl Iterator<Item = Finding> {
    let families = FAMILIES.into_iter().flat_map(move |(family, dtypes, test)| {
        dtypes.iter().map(move |&dtype| (format!("{family}, {dtype}"), run(device, dtype, test)))
    });
    let units = FLOATS.iter().map(move |&dtype| (format!("matrix unit, {dtype}"), matrix_unit(device, dtype)));
    let (mut all, mut hopeless) = (families.chain(units), false);
    std::iter::from_fn(move || {
        let (name, outcome) = if hopeless { None } else { all.next() }?;
        hopeless = matches!(outcome, Err(Error::NoCompiler { .. } | Error::DeviceLost { .. }));
        let (status, detail) = outcome.unwrap_or_else(|error| (Status::Problem, error.to_string()));
        Some(status.of(name, detail))
    })
}

fn run(device: &Device, dtype: DType, test: Test) -> roctane::Result<(Status, String)> {
    let (result, expected) = test(device, dtype)?;
    Ok(judge(&device.cast(&result, DType::F32)?.to_vec()?, &expected))
}

fn judge(found: &[f32], expected: &[f32]) -> (Status, String) {
    let right = found.iter().zip(expected).filter(|&(found, expected)| (found - expected).abs() <= TOLERANCE).count();
    match expected.len().max(found.len()) - right {
        0 => (Status::Ok, format!("{right} of {right} values are right")),
        wrong => (Status::Problem, format!("{wrong} of {} values are wrong; please report it", right + wrong)),
    }
}

fn matrix_unit(device: &Device, dtype: DType) -> roctane::Result<(Status, String)> {
    let (nominal, used) = (device.chip().matrix_path(dtype), device.matrix_path(dtype)?);
    Ok(match nominal == used {
        true => (Status::Ok, used.to_string()),
        false => (
            Status::Problem,
            format!("{nominal} gives wrong products, so the slower {used} runs; unset HSA_OVERRIDE_GFX_VERSION"),
        ),
    })
}

/// Integers from -30 to 30 with no short period.
fn value(index: usize) -> f32 {
    ((index * 37 + index / 61 * 11) % 61) as f32 - 30.0
}

/// A permutation of the channels.
fn pick(channel: usize) -> usize {
    (channel * 5 + 3) % CHANNELS
}

fn table(count: usize, entry: impl Fn(usize) -> f32) -> Vec<f32> {
    (0..count).map(entry).collect()
}

fn tensor(device: &Device, dtype: DType, shape: &[usize], entry: impl Fn(usize) -> f32) -> roctane::Result<Tensor> {
    device.cast(&device.tensor_from_slice(&table(shape.iter().product(), entry), shape)?, dtype)
}

fn constructors(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    Ok((device.arange(0.0, 1000.0, 1.0, dtype)?, table(1000, |index| index as f32)))
}

fn elementwise(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    let input = tensor(device, dtype, &[1000], value)?;
    Ok((device.binary(Binary::Add, &input, &input)?, table(1000, |index| 2.0 * value(index))))
}

fn sum(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    let total = device.sum(&tensor(device, dtype, &[1000], |index| index as f32)?)?;
    Ok((device.full(&[1], total, dtype)?, vec![499_500.0]))
}

/// Each group alternates about its own mean, so it becomes -1 and 1 before the weight and the bias.
fn group_norm(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    const GROUPS: usize = 32;
    let sign = |index: usize| (index % 2) as f32 * 2.0 - 1.0;
    let mean = |index| value(index / (PIXELS * CHANNELS / GROUPS));
    let input = tensor(device, dtype, &[1, CHANNELS, HEIGHT, WIDTH], |index| mean(index) + 4.0 * sign(index))?;
    let (weight, bias) = (tensor(device, dtype, &[CHANNELS], |_| 2.0)?, tensor(device, dtype, &[CHANNELS], value)?);
    let output = device.group_norm(&input, GROUPS, &weight, &bias, 1e-6, Activation::Identity)?;
    Ok((output, table(CHANNELS * PIXELS, |index| 2.0 * sign(index) + value(index / PIXELS))))
}

/// The right operand permutes the columns of the left.
fn matrix_product(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    let left = tensor(device, dtype, &[PIXELS, CHANNELS], value)?;
    let right = tensor(device, dtype, &[CHANNELS; 2], |index| f32::from(index / CHANNELS == pick(index % CHANNELS)))?;
    let expected = table(PIXELS * CHANNELS, |index| value(index - index % CHANNELS + pick(index % CHANNELS)));
    Ok((device.matmul(&left, &right)?, expected))
}

/// Each output channel has one tap, and so is one input channel moved by up to a pixel.
fn convolution(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    // The tuned kernel takes channels last.
    let input = tensor(device, dtype, &[1, HEIGHT, WIDTH, CHANNELS], value)?.permute(&[0, 3, 1, 2])?;
    let weight = tensor(device, dtype, &[CHANNELS, CHANNELS, 3, 3], |index| {
        let channel = index / (CHANNELS * 9);
        f32::from(index % (CHANNELS * 9) == pick(channel) * 9 + channel % 9)
    })?;
    let filter = device.filter(&weight, None, FilterOptions::default())?;
    let expected = table(CHANNELS * PIXELS, |index| {
        let (channel, y, x) = (index / PIXELS, index % PIXELS / WIDTH, index % WIDTH);
        let (y, x) = ((y + channel % 9 / 3).wrapping_sub(1), (x + channel % 3).wrapping_sub(1));
        if y < HEIGHT && x < WIDTH { value((y * WIDTH + x) * CHANNELS + pick(channel)) } else { 0.0 }
    });
    Ok((device.conv2d(&input, &filter, Conv::default().padding(1))?, expected))
}

/// Each query matches one key so well that it gets that key's value alone.
fn attention(device: &Device, dtype: DType) -> roctane::Result<(Tensor, Vec<f32>)> {
    let queries = |index: usize| f32::from(index % CHANNELS == pick(index / CHANNELS));
    let queries = tensor(device, dtype, &[1, PIXELS, CHANNELS], queries)?;
    let keys =
        tensor(device, dtype, &[1, CHANNELS, CHANNELS], |index| f32::from(index % CHANNELS == index / CHANNELS))?;
    let values = tensor(device, dtype, &[1, CHANNELS, CHANNELS], value)?;
    let expected = table(PIXELS * CHANNELS, |index| value(pick(index / CHANNELS) * CHANNELS + index % CHANNELS));
    Ok((device.attention(queries, keys, values, 30.0)?, expected))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_missing_or_nan_value_is_a_problem() {
        assert_eq!(judge(&[1.0, 2.01], &[1.0, 2.0]).0, Status::Ok);
        for found in [&[1.0, 3.0][..], &[1.0, f32::NAN], &[1.0]] {
            assert!(matches!(judge(found, &[1.0, 2.0]), (Status::Problem, text) if text.starts_with("1 of 2")));
        }
    }

    #[test]
    fn a_matrix_unit_that_is_not_what_the_chip_claims_is_a_problem() {
        let machine =
            roctane_sim::Machine::new([roctane_sim::DeviceSpec::new("gfx1100").unwrap().foreign_matrix_layout()]);
        let cache = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/test-kernels");
        let device = Device::open(roctane::DeviceOptions::new().machine(&machine).cache_dir(cache)).unwrap();
        let (status, detail) = matrix_unit(&device, DType::F16).unwrap();
        assert!(status == Status::Problem && detail.contains("wmma gives wrong products"), "{detail}");
    }
}
