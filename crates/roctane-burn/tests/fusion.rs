//! The steps that wait for a convolution: their values, whoever reads them, and the passes that they save.

use burn::nn::GroupNormConfig;
use burn::nn::conv::Conv2dConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::{sigmoid, silu};
use burn::tensor::module::{conv2d, interpolate};
use burn::tensor::ops::{ConvOptions, InterpolateMode, InterpolateOptions};
use roctane_burn::group_norm_silu;

use crate::support::{Case, FLOATS, agree, fusing, launches, values};

fn channels_last(c: &mut Case) -> Tensor<4> {
    let data = (c.floats([2, 5, 6, 16]) + 1).into_data();
    Tensor::<4>::from_data(data, (&c.device, c.dtype)).permute([0, 3, 1, 2])
}

fn same() -> ConvOptions<2> {
    ConvOptions::new([1; 2], [1; 2], [1; 2], 1)
}

fn doubled(x: Tensor<4>) -> Tensor<4> {
    interpolate(x, InterpolateOptions::new(InterpolateMode::Nearest).with_scale_factor([2.0; 2]))
}

fn stock_norm(x: Tensor<4>, weight: Tensor<1>, bias: Tensor<1>) -> Tensor<4> {
    let mut norm = GroupNormConfig::new(4, 16).init(&x.device());
    norm.gamma = norm.gamma.map(|gamma| gamma.map(|_| weight));
    norm.beta = norm.beta.map(|beta| beta.map(|_| bias));
    norm.forward(x)
}

#[test]
fn every_step_of_a_group_norm_has_its_value_whatever_reads_it() {
    agree(&FLOATS, |c| {
        let (x, by_group, by_channel) = (channels_last(c), c.floats([2, 4, 1]).abs() + 0.5, c.floats([1, 16, 1, 1]));
        let grouped = x.clone().reshape([2, 4, 120]);
        let moved = (grouped.clone() * by_group.clone() - by_group.clone().narrow(0, 0, 1)) / by_group.clone();
        for y in
            [grouped.clone(), moved.clone(), grouped.clone().cast(DType::F32).cast(c.dtype), moved.clone().square()]
        {
            each!(c, y: abs(), mean_dim(2), mean_dim(1), square(), add(grouped), mul(by_group), reshape([2, 16, 30]));
            check!(c: y.clone().square().mean_dim(2), y.reshape([2, 16, 5, 6]) * by_channel.clone());
        }
        let images = moved.reshape([2, 16, 5, 6]) + by_channel;
        check!(c: silu(images.clone()), sigmoid(images.clone()), (images.clone() + x.clone()) * sigmoid(images.clone()));
        check!(c: x.clone().reshape([2, 2, 240]).reshape([2, 16, 5, 6]) * sigmoid(images.clone()));
        check!(c: images.reshape([2, 8, 60]).mean_dim(2), x.clone().reshape([2, 1, 480]).mean_dim(2));
        // A step that waits has its own hold on the images, so writing to them must not reach it.
        check!(c: x.neg(), grouped);
    });
}

#[test]
fn a_narrowing_cast_rounds_though_the_step_before_it_waits() {
    agree(&[DType::F32], |c| {
        let grouped = (channels_last(c) / 3).reshape([2, 4, 120]);
        check!(c: grouped.cast(DType::BF16).cast(DType::F32));
    });
}

#[test]
fn norms_and_upsamples_agree_when_a_convolution_takes_them_over() {
    agree(&FLOATS, |c| {
        let (x, weight, bias, kernel) = (channels_last(c), c.floats([16]), c.floats([16]), c.floats([8, 16, 3, 3]));
        let stock = silu(stock_norm(x.clone(), weight.clone(), bias.clone()));
        let fused = group_norm_silu(c.floats([2, 16, 5, 6]), 4, weight, bias, 1e-5);
        for y in [stock, fused, doubled(x)] {
            let strided = ConvOptions::new([2, 1], [0, 2], [1, 2], 1);
            check!(c: conv2d(y.clone(), kernel.clone(), None, same()), conv2d(y.clone(), kernel.clone(), None, strided), y);
        }
    });
}

#[test]
fn gradients_flow_through_steps_that_wait() {
    agree(&[DType::F32], |c| {
        let operands = [channels_last(c), c.floats([1, 1, 1, 16]), c.floats([1, 1, 1, 16]), c.floats([8, 16, 3, 3])];
        c.differentiate("block", operands, |[x, weight, bias, kernel]| {
            conv2d(doubled(group_norm_silu(x, 4, weight.reshape([16]), bias.reshape([16]), 1e-5)), kernel, None, same())
        });
    });
}

#[test]
fn burns_own_norm_silu_and_upsample_make_no_image_between_two_convolutions() {
    let (device, runtime) = fusing();
    let random = |shape: [usize; 4]| Tensor::<4>::random(shape, Default::default(), &device);
    let (kernel, norm) = (random([16, 16, 3, 3]), GroupNormConfig::new(4, 16).init(&device));
    let x = conv2d(random([1, 16, 32, 32]), kernel.clone(), None, same());
    device.sync().unwrap();
    let (before, image) = (runtime.memory().in_use, 16 * 32 * 32 * 4);
    let waiting = [silu(norm.forward(x.clone())), doubled(x.clone())];
    // The tensors are still held, so a value that had been computed for them would be too.
    let outputs = waiting.clone().map(|y| conv2d(y, kernel.clone(), None, same()));
    outputs.iter().for_each(|output| drop(output.to_data()));
    assert!(runtime.memory().in_use < before + 5 * image + image / 2);
    drop((waiting, outputs));
}

#[test]
fn a_convolutions_weight_is_packed_once_held_once_and_can_still_be_read() {
    let (device, runtime) = fusing();
    let layer = Conv2dConfig::new([64, 64], [3, 3]).init(&device);
    let x = Tensor::ones([1, 4, 4, 64], &device).permute([0, 3, 1, 2]);
    let (taps, plain) = (values(layer.weight.val()), runtime.memory().weights);
    let kernels = launches(&device, || layer.forward(x.clone()));
    // So small an image has its sums divided among blocks.
    assert_eq!(kernels, [("conv".into(), 1), ("join_parts".into(), 1)].into());
    assert!(runtime.memory().weights < plain + plain / 8, "{:?}", runtime.memory());
    assert_eq!(values(layer.weight.val()), taps);
}

#[test]
fn groups_that_do_not_divide_the_channels_are_refused() {
    let device = fusing().0;
    let [weight, bias] = [(); 2].map(|()| Tensor::ones([6], &device));
    let error =
        group_norm_silu(Tensor::ones([1, 6, 2, 2], &device), 4, weight, bias, 1e-5).try_into_data().unwrap_err();
    assert!(error.to_string().contains("6 channels cannot take 4 groups"), "{error}");
}
