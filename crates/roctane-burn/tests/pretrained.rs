//! A network with real weights, which `scripts/burn-pretrained` downloads.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::store::{ModuleSnapshot, PyTorchToBurnAdapter, SafetensorsStore};
use burn::tensor::activation::relu;
use burn::tensor::module::{adaptive_avg_pool2d, max_pool2d};
use burn::tensor::ops::MaxPoolOptions;

use crate::support::{device, error, path, values};

#[derive(Module, Debug)]
struct Unit {
    conv: Conv2d,
    norm: BatchNorm,
}

impl Unit {
    fn new(channels: [usize; 2], side: usize, stride: usize, device: &Device) -> Self {
        let padding = PaddingConfig2d::Explicit(side / 2, side / 2, side / 2, side / 2);
        let conv = Conv2dConfig::new(channels, [side; 2]).with_stride([stride; 2]).with_padding(padding);
        Self { conv: conv.with_bias(false).init(device), norm: BatchNormConfig::new(channels[1]).init(device) }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

#[derive(Module, Debug)]
struct Block {
    unit1: Unit,
    unit2: Unit,
    downsample: Option<Unit>,
}

#[derive(Module, Debug)]
struct ResNet18 {
    unit1: Unit,
    layers: Vec<Vec<Block>>,
    fc: Linear,
}

impl ResNet18 {
    fn load(file: &str, device: &Device) -> Self {
        let block = |from: usize, to: usize| Block {
            unit1: Unit::new([from, to], 3, to / from, device),
            unit2: Unit::new([to, to], 3, 1, device),
            downsample: (from != to).then(|| Unit::new([from, to], 1, 2, device)),
        };
        let layers =
            [[64, 64], [64, 128], [128, 256], [256, 512]].map(|[from, to]| vec![block(from, to), block(to, to)]);
        let (unit1, fc) = (Unit::new([3, 64], 7, 2, device), LinearConfig::new(512, 1000).init(device));
        let mut store = SafetensorsStore::from_file(file)
            .with_from_adapter(PyTorchToBurnAdapter)
            .with_key_remapping(r"conv(\d)", "unit$1.conv")
            .with_key_remapping(r"bn(\d)", "unit$1.norm")
            .with_key_remapping(r"downsample\.0", "downsample.conv")
            .with_key_remapping(r"downsample\.1", "downsample.norm");
        for layer in 0..4 {
            store = store.with_key_remapping(format!("layer{}", layer + 1), format!("layers.{layer}"));
        }
        let mut network = Self { unit1, layers: layers.into(), fc };
        network.load_from(&mut store).unwrap();
        network
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let pool = MaxPoolOptions::new([3, 3]).with_stride([2, 2]).with_padding([1, 1]);
        let mut x = max_pool2d(relu(self.unit1.forward(images)), pool);
        for block in self.layers.iter().flatten() {
            let y = block.unit2.forward(relu(block.unit1.forward(x.clone())));
            x = relu(y + block.downsample.iter().fold(x, |x, unit| unit.forward(x)));
        }
        self.fc.forward(adaptive_avg_pool2d(x, [1, 1]).flatten(1, 3))
    }
}

#[test]
#[ignore = "it needs the weights that scripts/burn-pretrained downloads"]
fn resnet18_agrees_with_the_cpu_on_the_photo() {
    let weights = std::env::var("ROCTANE_RESNET18").expect("ROCTANE_RESNET18 names the weights");
    let file = roctane::WeightFile::open(path("tests/data/photo.expected.safetensors")).unwrap();
    let photo = TensorData::from_bytes_vec(
        file.read("image").unwrap(),
        file.info("image").unwrap().shape().to_vec(),
        burn::tensor::DType::F32,
    );
    let [expected, actual] = [Device::flex(), device()].map(|device| {
        // ImageNet's mean and deviation.
        let [mean, deviation] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]
            .map(|channels| Tensor::<1>::from_floats(channels, &device).reshape([1, 3, 1, 1]));
        let images = (Tensor::<4>::from_data(photo.clone(), &device) * 0.5 + 0.5 - mean) / deviation;
        let scores = ResNet18::load(&weights, &device).forward(images);
        (scores.clone().argtopk(5, 1).into_data().iter::<i64>().collect::<Vec<_>>(), values(scores))
    });
    let error = error(&actual.1, &expected.1);
    println!("classes {:?}, error {error:.1e}", actual.0);
    assert!(actual.0 == expected.0 && error <= 1e-4);
}
