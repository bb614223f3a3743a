//! A small convolutional network that learns whether a noisy bar lies across, down or along the diagonal.

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;
use burn::tensor::module::{adaptive_avg_pool2d, max_pool2d};
use burn::tensor::ops::MaxPoolOptions;

const SIDE: usize = 8;
const BATCH: usize = 12;

#[derive(Module, Debug)]
pub struct Network {
    first: Conv2d,
    norm: BatchNorm,
    second: Conv2d,
    head: Linear,
}

impl Network {
    pub fn new(device: &Device) -> Self {
        let conv = |channels| Conv2dConfig::new(channels, [3, 3]).with_padding(PaddingConfig2d::Same);
        Self {
            first: conv([1, 8]).with_bias(false).init(device),
            norm: BatchNormConfig::new(8).init(device),
            second: conv([8, 8]).init(device),
            head: LinearConfig::new(8, 3).init(device),
        }
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        let x = max_pool2d(relu(self.norm.forward(self.first.forward(images))), MaxPoolOptions::new([2, 2]));
        self.head.forward(adaptive_avg_pool2d(relu(self.second.forward(x)), [1, 1]).flatten(1, 3))
    }

    /// Takes `steps` of Adam on one batch, on the images' device, and returns the loss before each.
    pub fn train_on(mut self, (images, labels): (Tensor<4>, Tensor<1, Int>), steps: usize) -> Vec<f32> {
        let (mut adam, entropy) = (AdamConfig::new().init(), CrossEntropyLossConfig::new().init(&images.device()));
        let mut losses = Vec::new();
        for _ in 0..steps {
            let loss = entropy.forward(self.forward(images.clone()), labels.clone());
            losses.push(loss.clone().into_scalar());
            let gradients = GradientsParams::from_grads(loss.backward(), &self);
            self = adam.step(0.03, self, gradients);
        }
        losses
    }
}

/// Images of bars, and the direction of each.
pub fn batch(device: &Device) -> (Tensor<4>, Tensor<1, Int>) {
    let lit = |index: usize| {
        let (image, row, column) = (index / (SIDE * SIDE), index / SIDE % SIDE, index % SIDE);
        f32::from([row, column, (row + SIDE - column) % SIDE][image % 3] == 1 + image / 3)
    };
    let shape = [BATCH, 1, SIDE, SIDE];
    let bars = Tensor::from_data(TensorData::new((0..BATCH * SIDE * SIDE).map(lit).collect(), shape), device);
    let noise = Tensor::random(shape, Distribution::Normal(0.0, 0.1), device);
    (bars + noise, Tensor::arange(0..BATCH as i64, device).remainder_scalar(3))
}
