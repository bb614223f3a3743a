//! Upscalers, against plain versions of their networks.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use roctane::{DType, Device, WeightFile};
use roctane_vae::{Error, Image, Options, Precision, Report, Upscaler, UpscalerModel};
use rstest::rstest;

use super::{assert_within, budgeted, least_budget};
use crate::ops::reference::{Array, Geometry, conv2d, upsample};
use crate::support::{self, Seeded, f32_bytes, relative_error, unpadded_file};

const WIDTH: usize = 16;
const GROWTH: usize = 8;

/// A network that makes up its weights as it runs.
struct Net {
    seeded: Seeded,
    tensors: BTreeMap<String, Array>,
}

impl Net {
    fn new(seed: u64) -> Self {
        Self { seeded: Seeded::new(seed), tensors: BTreeMap::new() }
    }

    fn tensor(&mut self, name: String, shape: &[usize], scale: f64) -> Array {
        let seeded = &mut self.seeded;
        self.tensors.entry(name).or_insert_with(|| Array::seeded(seeded, shape, DType::F32).map(|x| x * scale)).clone()
    }

    fn conv(&mut self, name: &str, x: &Array, outputs: usize) -> Array {
        let weight =
            self.tensor(format!("{name}.weight"), &[outputs, x.shape[1], 3, 3], 0.7 / (x.shape[1] as f64).sqrt());
        conv2d(x, &weight, Some(&self.tensor(format!("{name}.bias"), &[outputs], 0.2)), Geometry::SAME_3X3)
    }

    /// `names` are those of the first layer, a dense one, the trunk's last, the upsamples', and the last two.
    fn rrdb(&mut self, names: [&str; 6], [blocks, upsamples, square]: [usize; 3], image: &Array) -> Array {
        let leaky = |x: Array| x.map(|x| x.max(0.2 * x));
        let [batch, _, height, width] = image.extents();
        let mirror = |place: usize, size: usize| place.min(2 * size - 2 - place);
        let shape = [batch, 3 * square * square, height.div_ceil(square), width.div_ceil(square)];
        let packed = Array::from_fn(shape, |[n, c, y, x]| {
            let (y, x) = (y * square + c / square % square, x * square + c % square);
            image.at([n, c / (square * square), mirror(y, height), mirror(x, width)])
        });
        let features = self.conv(names[0], &packed, WIDTH);
        let mut x = features.clone();
        for block in 0..blocks {
            let start = x.clone();
            for part in 1..=3 {
                let name = |conv: usize| {
                    names[1]
                        .replace('#', &block.to_string())
                        .replace('@', &part.to_string())
                        .replace('%', &conv.to_string())
                };
                let joined =
                    (1..5).fold(x.clone(), |all, conv| join(&all, &leaky(self.conv(&name(conv), &all, GROWTH))));
                x = plus(&x, 0.2, &self.conv(&name(5), &joined, WIDTH));
            }
            x = plus(&start, 0.2, &x);
        }
        x = plus(&features, 1.0, &self.conv(names[2], &x, WIDTH));
        for name in names[3].split(' ').take(upsamples) {
            x = leaky(self.conv(name, &upsample(&x, 2), WIDTH));
        }
        x = leaky(self.conv(names[4], &x, WIDTH));
        let (whole, scale) = (self.conv(names[5], &x, 3), (1 << upsamples) / square);
        Array::from_fn([batch, 3, height * scale, width * scale], |index| whole.at(index))
    }

    fn srvgg(&mut self, scale: usize, image: &Array) -> Array {
        let mut x = image.clone();
        for layer in 0..3 {
            let sums = self.conv(&format!("body.{}", 2 * layer), &x, WIDTH);
            let slopes = self.tensor(format!("body.{}.weight", 2 * layer + 1), &[WIDTH], 0.5);
            x = Array::from_fn(sums.extents::<4>(), |at| {
                sums.at(at) * if sums.at(at) < 0.0 { slopes.at([at[1]]) } else { 1.0 }
            });
        }
        let (detail, base) = (self.conv("body.6", &x, 3 * scale * scale), upsample(image, scale));
        Array::from_fn(base.extents(), |[n, c, y, x]| {
            base.at([n, c, y, x]) + detail.at([n, (c * scale + y % scale) * scale + x % scale, y / scale, x / scale])
        })
    }
}

fn plus(a: &Array, scale: f64, b: &Array) -> Array {
    Array::from_fn(a.extents::<4>(), |index| a.at(index) + scale * b.at(index))
}

fn join(a: &Array, b: &Array) -> Array {
    let [batch, channels, height, width] = a.extents();
    Array::from_fn([batch, channels + b.shape[1], height, width], |[n, c, y, x]| {
        if c < channels { a.at([n, c, y, x]) } else { b.at([n, c - channels, y, x]) }
    })
}

fn floats(array: &Array) -> Vec<f32> {
    array.values.iter().map(|&value| value as f32).collect()
}

/// The networks' tensors in one file, each under its prefix.
fn open(nets: &[(&str, &Net)]) -> roctane_vae::Result<UpscalerModel> {
    let all = nets.iter().flat_map(|(prefix, net)| net.tensors.iter().map(move |(name, array)| (prefix, name, array)));
    let all: Vec<_> =
        all.map(|(prefix, name, array)| (format!("{prefix}{name}"), array, f32_bytes(&floats(array)))).collect();
    let stored: Vec<_> =
        all.iter().map(|(name, array, bytes)| (name.as_str(), "F32", &array.shape[..], &bytes[..])).collect();
    UpscalerModel::from_weights(WeightFile::from_memory("upscaler.safetensors", unpadded_file(&stored)).unwrap())
}

/// A model, an image, and what the plain network makes of it.
struct Case {
    net: Net,
    image: Array,
    expected: Array,
}

const ESRGAN: [&str; 6] =
    ["model.0", "model.1.sub.#.RDB@.conv%.0", "model.1.sub.1", "model.3 model.6", "model.8", "model.10"];
const ESRGAN_1X: [&str; 6] = [ESRGAN[0], ESRGAN[1], ESRGAN[2], "", "model.2", "model.4"];
const BSRGAN: [&str; 6] =
    ["conv_first", "RRDB_trunk.#.RDB@.conv%", "trunk_conv", "upconv1 upconv2", "HRconv", "conv_last"];
const REAL: [&str; 6] = ["conv_first", "body.#.rdb@.conv%", "conv_body", "conv_up1 conv_up2", "conv_hr", "conv_last"];

impl Case {
    fn new(shape: [usize; 4], network: impl Fn(&mut Net, &Array) -> Array) -> Self {
        let (mut net, image) = (Net::new(1), Array::seeded(&mut Seeded::new(2), &shape, DType::F16));
        let expected = network(&mut net, &image.clone().map(|x| (x + 1.0) / 2.0)).map(|x| 2.0 * x - 1.0);
        Self { net, image, expected }
    }

    fn srvgg(scale: usize, size: [usize; 2]) -> Self {
        Self::new([1, 3, size[0], size[1]], |net, image| net.srvgg(scale, image))
    }

    fn load(&self, device: &Device, precision: Precision) -> Upscaler {
        Upscaler::load(device, &open(&[("", &self.net)]).unwrap(), Options::new().precision(precision)).unwrap()
    }

    fn run(&self, upscaler: &Upscaler) -> roctane_vae::Result<(Image, Report)> {
        upscaler.upscale(&Image::new(floats(&self.image), self.image.extents()).unwrap(), |_| ControlFlow::Continue(()))
    }

    #[track_caller]
    fn check(&self, upscaler: &Upscaler) -> Report {
        let (image, report) = self.run(upscaler).unwrap();
        assert_eq!(image.shape(), self.expected.extents());
        assert_within(image.values(), &floats(&self.expected), report.dtype);
        report
    }
}

#[rstest]
#[case::esrgan_4x(ESRGAN, [1, 2, 1])]
#[case::esrgan_1x(ESRGAN_1X, [1, 0, 1])]
#[case::bsrgan_2x(BSRGAN, [2, 1, 1])]
#[case::real_esrgan_2x(REAL, [1, 2, 2])]
#[case::real_esrgan_1x(REAL, [1, 2, 4])]
fn each_naming_and_scale_of_rrdbnet_matches_the_plain_network(#[case] names: [&str; 6], #[case] form: [usize; 3]) {
    let case = Case::new([1, 3, 5, 7], |net, image| net.rrdb(names, form, image));
    let model = open(&[("", &case.net)]).unwrap();
    assert_eq!((model.family(), model.scale()), ("RRDBNet", (1 << form[1]) / form[2]));
    case.check(&case.load(&support::device(), Precision::F32));
}

#[rstest]
fn each_scale_of_srvgg_matches_the_plain_network(#[values(1, 2, 3, 4)] scale: usize) {
    let case = Case::srvgg(scale, [5, 7]);
    case.check(&case.load(&support::device(), Precision::F32));
}

#[rstest]
fn each_matrix_unit_upscales_in_f16(#[values("gfx1100", "gfx1201", "gfx942", "gfx1030")] chip: &str) {
    for case in [Case::new([1, 3, 4, 5], |net, image| net.rrdb(REAL, [1, 1, 1], image)), Case::srvgg(2, [4, 5])] {
        assert_eq!(case.check(&case.load(&support::sim(chip), Precision::Auto)).dtype, DType::F16);
    }
}

#[rstest]
#[case::rrdbnet(Case::new([1, 3, 8, 45], |net, image| net.rrdb(REAL, [1, 2, 1], image)))]
#[case::srvgg(Case::srvgg(2, [30, 37]))]
fn tiles_are_exact_and_a_budget_too_small_gives_the_least(#[case] case: Case) {
    let least = least_budget(case.run(&case.load(&budgeted(1024), Precision::F32)));
    let planner = case.load(&support::device(), Precision::F32);
    let budget = least.max(planner.plan(case.image.extents(), None).unwrap().planned_bytes / 2);
    let report = case.check(&case.load(&budgeted(budget), Precision::F32));
    assert!(report.tiles > 1 && report.peak_bytes <= budget, "{report:?}");
    assert_eq!(planner.plan(case.image.extents(), Some(budget)).unwrap().tiles, report.tiles);
}

/// The sides are odd, so the packing model pads and crops as well.
#[test]
fn alpha_is_enlarged_beside_the_colours_on_the_host_and_on_the_device() {
    let (device, case) = (support::device(), Case::new([2, 3, 3, 5], |net, image| net.rrdb(REAL, [1, 2, 2], image)));
    // A ramp across the first image and down the second, which goes on as a ramp between the outermost pixels' centres.
    let alpha = Array::from_fn([2, 1, 3, 5], |[n, _, y, x]| [x, y][n] as f64 / 2.0 - 1.0);
    let place = |at: usize, last: f64| (at as f64 / 2.0 - 0.25).clamp(0.0, last);
    let enlarged = Array::from_fn([2, 1, 6, 10], |[n, _, y, x]| [place(x, 4.0), place(y, 2.0)][n] / 2.0 - 1.0);
    let case = Case { image: join(&case.image, &alpha), expected: join(&case.expected, &enlarged), net: case.net };
    let upscaler = case.load(&device, Precision::F32);
    case.check(&upscaler);
    let tensor = case.image.upload_images(&device, DType::F32, true);
    let (result, _) = upscaler.upscale_tensor(&tensor, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!(result.shape(), [2, 4, 6, 10]);
    assert!(relative_error(&result.to_vec::<f32>().unwrap(), &case.expected.values) < 1e-4);
}

#[test]
fn the_averaged_weights_of_a_training_checkpoint_are_the_ones_used() {
    let (case, mut latest) = (Case::srvgg(2, [4, 4]), Net::new(9));
    latest.srvgg(2, &case.image);
    let model = open(&[("params.", &latest), ("params_ema.", &case.net)]).unwrap();
    case.check(&Upscaler::load(&support::device(), &model, Options::new().precision(Precision::F32)).unwrap());
    let refusal = open(&[("a.", &latest), ("b.", &case.net)]).unwrap_err().to_string();
    assert!(refusal.contains("several upscalers"), "{refusal}");
}

#[test]
fn a_cancelled_run_leaves_the_upscaler_usable() {
    let case = Case::srvgg(2, [4, 4]);
    let (upscaler, image) = (case.load(&support::device(), Precision::F32), Image::new(vec![0.0; 48], [1, 3, 4, 4]));
    assert!(matches!(upscaler.upscale(&image.unwrap(), |_| ControlFlow::Break(())), Err(Error::Cancelled)));
    case.check(&upscaler);
}

#[test]
fn what_is_no_supported_upscaler_is_refused_by_its_cause() {
    let refusal = |mut net: Net, change: &dyn Fn(&mut Net)| {
        change(&mut net);
        open(&[("", &net)]).unwrap_err().to_string()
    };
    let dense = || Case::new([1, 3, 2, 2], |net, image| net.rrdb(ESRGAN, [1, 2, 1], image)).net;
    let plus = "model.1.sub.0.RDB1.conv1x1.weight";
    let cases = [
        (refusal(dense(), &|net| drop(net.tensors.remove("model.6.bias"))), "model.6.bias is missing"),
        (
            refusal(dense(), &|net| drop(net.tensor(plus.into(), &[8, 16, 1, 1], 1.0))),
            "conv1x1.weight belongs to no known",
        ),
        (
            refusal(Case::srvgg(2, [2, 2]).net, &|net| net.tensors.retain(|name, _| name.as_bytes()[5] % 2 == 0)),
            "no PReLU",
        ),
        (
            refusal(Net::new(0), &|net| drop(net.tensor("layers.0.weight".into(), &[4], 1.0))),
            "no upscaler of a supported",
        ),
        (UpscalerModel::open(support::data("sd")).unwrap_err().to_string(), "this is a VAE"),
        (open(&[("", &dense())]).unwrap().upscaled_shape([1, 2, 4, 4]).unwrap_err().to_string(), "has 2 channels"),
    ];
    for (refusal, cause) in cases {
        assert!(refusal.contains(cause), "{refusal}");
    }
}
