//! Convolution with taps in time, borders, slopes and per-pixel norms, and with its depth divided.

use proptest::prelude::*;
use roctane::{Activation, Border, Conv, ConvAlgorithm, DType, Device, FilterOptions, Frames, PixelNorm, Tensor};
use rstest::rstest;

use super::reference::{self, Array, Geometry, assert_close};
use crate::support::{Seeded, device, property_config, sim};

const EPSILON: f64 = 0.125;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Slopes {
    None,
    One,
    PerChannel,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Normed {
    No,
    InPlace,
    Beside,
}

/// One convolution of frames with all that can be fused into it.
#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    /// In and out, of one group.
    pub channels: [usize; 2],
    pub groups: usize,
    pub size: [usize; 2],
    /// In time, and on each side.
    pub taps: [usize; 2],
    /// The frames of each run.
    pub runs: Vec<usize>,
    pub zeros: [usize; 2],
    pub stride: usize,
    pub padding: [usize; 4],
    pub border: Border,
    pub upsample: bool,
    pub scale: f64,
    pub residual: bool,
    pub slopes: Slopes,
    pub normed: Normed,
}

/// Pads the way PyTorch does.
fn pad(images: &Array, [top, bottom, left, right]: [usize; 4], border: Border) -> Array {
    let [count, channels, height, width] = images.extents();
    let source = |place: usize, before: usize, size: usize| match (place.checked_sub(before), border) {
        (Some(inner), _) if inner < size => Some(inner),
        (_, Border::Zeros) => None,
        _ if size == 1 => Some(0),
        (None, Border::Replicate) => Some(0),
        (None, Border::Reflect) => Some(before - place),
        (Some(_), Border::Replicate) => Some(size - 1),
        (Some(beyond), Border::Reflect) => Some(2 * size - 2 - beyond),
    };
    Array::from_fn([count, channels, top + height + bottom, left + width + right], |[n, c, y, x]| {
        source(y, top, height).zip(source(x, left, width)).map_or(0.0, |(y, x)| images.at([n, c, y, x]))
    })
}

fn pixel_norm(images: &Array, weight: Option<&Array>, silu: bool) -> Array {
    let [count, channels, height, width] = images.extents();
    let roots = Array::from_fn([count, height, width], |[n, y, x]| {
        ((0..channels).map(|c| images.at([n, c, y, x]).powi(2)).sum::<f64>() / channels as f64 + EPSILON).sqrt()
    });
    Array::from_fn(images.extents(), |[n, c, y, x]| {
        let value = images.at([n, c, y, x]) / roots.at([n, y, x]) * weight.map_or(1.0, |weight| weight.at([c]));
        if silu { reference::activate(Activation::Silu, value) } else { value }
    })
}

impl Case {
    /// The end of a causal residual block, with two frames of history.
    pub fn causal(dtype: DType, channels: [usize; 2], size: [usize; 2]) -> Self {
        Self {
            dtype,
            channels,
            groups: 1,
            size,
            taps: [3, 3],
            runs: vec![1, 1],
            zeros: [2, 0],
            stride: 1,
            padding: [1; 4],
            border: Border::Reflect,
            upsample: false,
            scale: 0.5,
            residual: true,
            slopes: Slopes::PerChannel,
            normed: Normed::Beside,
        }
    }

    /// The sum over time of 2-D convolutions of padded frames.
    fn sums(&self, runs: &[Array], weight: &Array, bias: &Array) -> Array {
        let [outputs, inputs, time_taps, side, _] = weight.extents();
        let frames: Vec<_> = runs.iter().flat_map(|run| (0..run.shape[0]).map(move |index| (run, index))).collect();
        let count = (self.zeros[0] + frames.len() + self.zeros[1] - time_taps) / self.stride + 1;
        let geometry = Geometry { padding: [0; 4], groups: self.groups, ..Geometry::SAME_3X3 };
        let term = |tap: usize| {
            let images = Array::from_fn([count, inputs * self.groups, self.size[0], self.size[1]], |[t, c, y, x]| {
                let frame = (t * self.stride + tap).checked_sub(self.zeros[0]).and_then(|frame| frames.get(frame));
                frame.map_or(0.0, |&(run, index)| run.at([index, c, y, x]))
            });
            let images = reference::upsample(&images, 1 + usize::from(self.upsample));
            let slice = Array::from_fn([outputs, inputs, side, side], |[o, i, y, x]| weight.at([o, i, tap, y, x]));
            reference::conv2d(&pad(&images, self.padding, self.border), &slice, (tap == 0).then_some(bias), geometry)
        };
        let add = |a: Array, b: Array| Array::from_fn(a.extents::<4>(), |index| a.at(index) + b.at(index));
        (0..time_taps).map(term).reduce(add).unwrap()
    }

    pub fn check(&self, device: &Device) {
        let &Self { dtype, groups, size: [height, width], taps: [time_taps, side], padding, .. } = self;
        let [inputs, outputs] = self.channels.map(|channels| channels * groups);
        let mut seeded = Seeded::new((height * width * outputs) as u64);
        let mut array = |shape: &[usize]| Array::seeded(&mut seeded, shape, dtype);
        let runs: Vec<_> = self.runs.iter().map(|&frames| array(&[frames, inputs, height, width])).collect();
        let weight = array(&[outputs, inputs / groups, time_taps, side, side]);
        let [bias, slopes, gains] = [(); 3].map(|()| array(&[outputs]));
        let sums = self.sums(&runs, &weight, &bias);
        let residual = array(&sums.shape);
        let expected = Array::from_fn(sums.extents::<4>(), |index| {
            let value = self.scale * sums.at(index) + if self.residual { residual.at(index) } else { 0.0 };
            match self.slopes {
                Slopes::One if value < 0.0 => value * 0.25,
                Slopes::PerChannel if value < 0.0 => value * slopes.at([index[1]]),
                _ => value,
            }
        });

        let runs: Vec<_> = runs.iter().map(|run| run.upload_images(device, dtype, true)).collect();
        let options = FilterOptions::default().groups(groups);
        let options = if self.upsample { options.upsample() } else { options };
        let filter = device.filter_in_time(&weight.upload(device, dtype), Some(&bias.upload(device, dtype)), options);
        let (residual, slopes) = (residual.upload_images(device, dtype, true), slopes.upload(device, DType::F32));
        let (second, weights) = (device.empty_like(&residual, dtype).unwrap(), gains.upload(device, DType::F32));
        let norm = PixelNorm { weight: Some(&weights), epsilon: EPSILON as f32, silu: true };
        let mut conv = Conv::default().padding_sides(padding[0], padding[1], padding[2], padding[3]);
        conv = conv.border(self.border).scale(self.scale as f32);
        conv = if self.residual { conv.residual(&residual) } else { conv };
        conv = match self.slopes {
            Slopes::None => conv,
            Slopes::One => conv.leaky_relu(0.25),
            Slopes::PerChannel => conv.prelu(&slopes),
        };
        conv = match self.normed {
            Normed::No => conv,
            Normed::InPlace => conv.then_norm(norm),
            Normed::Beside => conv.also_norm(norm, &second),
        };
        let frames = Frames { runs: &runs, zeros: self.zeros, stride: self.stride };
        let output = device.conv_frames(frames, &filter.unwrap(), conv).unwrap();
        let normed = pixel_norm(&expected, Some(&gains), true);
        assert_close(&output, if self.normed == Normed::InPlace { &normed } else { &expected });
        if self.normed == Normed::Beside {
            assert_close(&second, &normed);
        }
    }
}

prop_compose! {
    /// Half of them are dense 3x3 layers with whole pieces of channels, which the fast kernel takes.
    fn cases()(
        dense in any::<bool>(),
        (pieces, outputs) in (1..6usize, prop::sample::select(&[3, 12, 32, 56, 88, 144][..])),
        (groups, side, ragged) in (1..3usize, 1..4usize, 0..2usize),
        size in [3..14usize, 3..19],
        (time_taps, stride, zeros) in (1..4usize, 1..3usize, [0..4usize, 0..2]),
        runs in prop::collection::vec(1..3usize, 1..3),
        padding in [0..2usize, 0..2, 0..2, 0..3],
        border in prop::sample::select(&[Border::Zeros, Border::Reflect, Border::Replicate][..]),
        slopes in prop::sample::select(&[Slopes::None, Slopes::One, Slopes::PerChannel][..]),
        normed in prop::sample::select(&[Normed::No, Normed::InPlace, Normed::Beside][..]),
        (upsample, scaled, residual) in (prop::bool::weighted(0.3), any::<bool>(), any::<bool>()),
    ) -> Case {
        let zeros = [zeros[0].max(time_taps.saturating_sub(runs.iter().sum())), zeros[1]];
        let scale = if scaled { 0.25 } else { 1.0 };
        let plain = Case::causal(DType::F16, [8 * pieces, outputs], size);
        let case = Case { taps: [time_taps, 3], runs, zeros, stride, padding, border, scale, residual, slopes, normed, ..plain };
        match (dense, upsample) {
            (true, true) => Case { upsample, padding: [1; 4], size: size.map(|side| side / 3), ..case },
            (true, false) => Case { padding: padding.map(|side| side.min(1)), channels: [8 * pieces.min(5 - outputs / 40), outputs], ..case },
            (false, _) => Case { groups, taps: [time_taps, side], channels: [8 * pieces.min(2) - ragged, outputs.min(32)], ..case },
        }
    }
}

proptest! {
    #![proptest_config(property_config(32))]

    #[test]
    fn frames_match_the_reference(case in cases()) {
        case.check(&device());
    }

    #[test]
    fn frames_match_the_reference_by_the_other_algorithms(case in cases(), vendor in any::<bool>()) {
        let algorithm = if vendor { ConvAlgorithm::Vendor } else { ConvAlgorithm::Im2col };
        Case { size: case.size.map(|side| side.min(5)), ..case }.check(&sim("gfx1100").with_conv_policy(algorithm));
    }
}

#[rstest]
fn each_lane_layout_convolves_frames(
    #[values(("gfx1201", DType::BF16), ("gfx942", DType::F16), ("gfx1030", DType::F16), ("gfx906", DType::F32))]
    (chip, dtype): (&str, DType),
    #[values([8, 96], [40, 3])] channels: [usize; 2],
) {
    Case::causal(dtype, channels, [13, 17]).check(&sim(chip));
}

#[rstest]
fn a_side_of_one_pixel_is_repeated_while_the_other_is_reflected(#[values([1, 3], [3, 1])] size: [usize; 2]) {
    for inputs in [8, 7] {
        Case::causal(DType::F16, [inputs, 32], size).check(&device());
    }
}

#[test]
fn a_convolution_is_divided_only_where_memory_is_to_spare() {
    let device = device();
    let input = device.ones(&[1, 2, 2, 256], DType::F16).unwrap().permute(&[0, 3, 1, 2]).unwrap();
    let weight = device.full(&[32, 256, 3, 3], 0.125, DType::F16).unwrap();
    let filter = device.filter(&weight, None, FilterOptions::default()).unwrap();
    let job =
        |device: &Device| device.to_vec::<roctane::f16>(&device.conv2d(&input, &filter, Conv::default().padding(1))?);
    let [tight, roomy] = [4096, 1 << 20].map(|room| device.plan_within(room, job).unwrap());
    assert!(tight.peak_bytes() <= 1024 && roomy.peak_bytes() > 2048, "{tight:?} and {roomy:?}");
    for plan in [tight, roomy] {
        assert_eq!(device.run(&plan, job).unwrap(), [roctane::f16::from_f32(128.0); 128]);
    }
}

#[test]
fn more_frames_than_a_launch_can_list_are_all_convolved() {
    let case = Case { runs: vec![1, 30, 22], zeros: [4, 4], ..Case::causal(DType::F16, [8, 32], [2, 3]) };
    case.check(&device());
    Case { stride: 3, ..case }.check(&device());
}

/// The first frames have fewer taps than the rest, and the first of all has none.
#[rstest]
#[case::dense(3, 104, false)]
#[case::upsampling(3, 168, true)]
#[case::pointwise(1, 520, false)]
fn a_small_deep_convolution_is_divided_and_matches(#[case] side: usize, #[case] inputs: usize, #[case] upsample: bool) {
    let (plain, padding) = (Case::causal(DType::F16, [inputs, 40], [3, 2]), [side / 2; 4]);
    let case = Case {
        runs: vec![1; 3 - 2 * usize::from(upsample)],
        zeros: [3, 0],
        taps: [3, side],
        padding,
        upsample,
        ..plain
    };
    let device = device();
    let kernels = device.profile(|| device.synchronize().map(|()| case.check(&device))).unwrap();
    assert!(kernels.iter().any(|kernel| kernel.name.contains("join_parts")), "{kernels:?}");
}

#[test]
fn so_is_one_with_a_block_more_than_the_chip_has_compute_units() {
    let device = device();
    let images = device.chip().compute_units() as usize + 1;
    let case = super::conv::Case { images, ..super::conv::Case::fused(DType::F16, [1280, 32], [1, 2]) };
    let kernels = device.profile(|| device.synchronize().map(|()| case.check(&device))).unwrap();
    assert!(kernels.iter().any(|kernel| kernel.name.contains("join_parts")), "{kernels:?}");
}

#[test]
fn a_divided_convolution_keeps_its_group_norms() {
    let case = super::conv::Case { images: 2, ..super::conv::Case::fused(DType::F16, [200, 40], [3, 5]) };
    case.check(&device());
    super::conv::Case { geometry: Geometry { stride: [2, 2], ..Geometry::SAME_3X3 }, ..case }.check(&device());
}

#[rstest]
fn pixels_are_normalised_at_any_width(
    #[values(1, 7, 96, 1160)] channels: usize,
    #[values(false, true)] in_place: bool,
) {
    let (device, dtype, mut seeded) = (device(), DType::F16, Seeded::new(3));
    let [images, weight] =
        [&[2, channels, 3, 5][..], &[channels]].map(|shape| Array::seeded(&mut seeded, shape, dtype));
    let (input, weights) = (images.upload_images(&device, dtype, in_place), weight.upload(&device, DType::F32));
    let output = if in_place { input.clone() } else { device.empty_channels_last(input.shape(), dtype).unwrap() };
    let norm = PixelNorm { weight: in_place.then_some(&weights), epsilon: EPSILON as f32, silu: in_place };
    device.pixel_norm(&input, norm, &output).unwrap();
    assert_close(&output, &pixel_norm(&images, in_place.then_some(&weight), in_place));
}

#[test]
fn a_pixel_whose_squares_overflow_becomes_nan() {
    let device = device();
    let pixel = device.full(&[1, 8, 1, 1], 1e30, DType::F32).unwrap();
    device.pixel_norm(&pixel, PixelNorm { weight: None, epsilon: 0.0, silu: false }, &pixel).unwrap();
    assert!(pixel.to_vec::<f32>().unwrap().iter().all(|value| value.is_nan()));
}

#[test]
fn a_dense_block_writes_beside_the_channels_that_it_reads() {
    let (device, dtype, mut seeded) = (device(), DType::F16, Seeded::new(5));
    let [joined, weight] = [[2, 32, 5, 6], [8, 16, 3, 3]].map(|shape| Array::seeded(&mut seeded, &shape, dtype));
    let filter = device.filter(&weight.upload(&device, dtype), None, FilterOptions::default()).unwrap();
    let buffer = joined.upload_images(&device, dtype, true);
    let slice = |first, count| buffer.narrow(1, first, count).unwrap();
    let write = |from, to: Tensor| device.conv2d(&slice(from, 16), &filter, Conv::default().padding(1).output(&to));
    for (from, to) in [(0, 15), (0, 8), (8, 1), (16, 9), (16, 24)] {
        assert!(write(from, slice(to, 8)).unwrap_err().to_string().contains("overlaps"), "{from} and {to}");
    }
    write(0, slice(16, 8)).unwrap();

    let read = Array::from_fn([2, 16, 5, 6], |index| joined.at(index));
    let sums = reference::conv2d(&read, &weight, None, Geometry::SAME_3X3);
    let value =
        |[n, c, y, x]: [usize; 4]| if c / 8 == 2 { sums.at([n, c - 16, y, x]) } else { joined.at([n, c, y, x]) };
    assert_close(&buffer, &Array::from_fn(joined.extents(), value));
}

#[test]
fn frames_that_cannot_be_convolved_are_refused_with_their_numbers() {
    let device = device();
    let zeros = |shape: &[usize]| device.zeros(shape, DType::F32).unwrap();
    let filter = device.filter_in_time(&zeros(&[4, 4, 3, 3, 3]), None, FilterOptions::default()).unwrap();
    let frames = |count, height| zeros(&[count, height, 5, 4]).permute(&[0, 3, 1, 2]).unwrap();
    let refusal = |runs: &[Tensor], conv| {
        device.conv_frames(Frames { runs, zeros: [0, 0], stride: 1 }, &filter, conv).unwrap_err().to_string()
    };
    let (same, three, slopes) = (Conv::default().padding(1), frames(3, 5), zeros(&[3]));
    let last = three.narrow(0, 2, 1).unwrap();
    assert!(refusal(&[], same).contains("no frames"));
    assert!(refusal(&[frames(2, 5)], same).contains("3 taps with a stride of 1 over 2 frames"));
    assert!(refusal(&[frames(2, 5), frames(1, 6)], same).contains("[1, 4, 6, 5] differ"));
    assert!(refusal(&[frames(3, 2)], same.padding(2).border(Border::Reflect)).contains("2 pixels is too short"));
    assert!(refusal(&[frames(3, 5)], same.prelu(&slopes)).contains("slopes must be 4 consecutive f32"));
    assert!(refusal(std::slice::from_ref(&three), same.output(&last)).contains("overlaps"));
    assert!(device.conv2d(&three, &filter, same).unwrap_err().to_string().contains("3 taps in time"));
}
