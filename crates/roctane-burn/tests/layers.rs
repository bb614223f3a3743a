//! The ops of layers, each forwards and backwards.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::log_softmax;
use burn::tensor::module::*;
use burn::tensor::ops::*;

use crate::support::{FLOATS, agree, device, error, values};

/// A bias, from an operand that has the others' rank.
fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.reshape([-1])
}

#[test]
fn convolutions_agree() {
    agree(&FLOATS, |c| {
        let options = ConvOptions::new_with_padding([2], [(2, 1)], [2], 2);
        let operands = [c.floats([2, 4, 11]), c.floats([6, 2, 3]), c.floats([1, 1, 6])];
        c.differentiate("conv1d", operands, |[x, w, b]| conv1d(x, w, Some(flat(b)), options));
        for (channels, kernel, options) in [
            (8, [8, 8, 3, 3], ConvOptions::new([1, 1], [1, 1], [1, 1], 1)),
            (4, [6, 2, 3, 2], ConvOptions::new_with_padding([2, 1], [(0, 1), (2, 0)], [1, 2], 2)),
            (3, [3, 1, 2, 2], ConvOptions::new([3, 3], [0, 0], [1, 1], 3)),
        ] {
            c.label = format!("{options:?}");
            let operands = [c.floats([2, channels, 6, 7]), c.floats(kernel), c.floats([1, 1, 1, kernel[0]])];
            c.differentiate("conv2d", operands, |[x, w, b]| conv2d(x, w, Some(flat(b)), options));
        }
        let options = ConvOptions::new([2, 1, 2], [1, 0, 1], [1, 2, 1], 2);
        let operands = [c.floats([2, 4, 4, 5, 4]), c.floats([2, 2, 3, 2, 2]), c.floats([1, 1, 1, 1, 2])];
        c.differentiate("conv3d", operands, |[x, w, b]| conv3d(x, w, Some(flat(b)), options));
        let (none, weight) = (c.floats([0, 2, 4, 4]), c.floats([3, 2, 3, 3]));
        check!(c: conv2d(none, weight, None, ConvOptions::new([1, 1], [0, 0], [1, 1], 1)));
    });
}

#[test]
fn transposed_convolutions_agree() {
    agree(&FLOATS, |c| {
        let options = ConvTransposeOptions::new([3], [1], [2], [2], 2);
        let operands = [c.floats([2, 4, 5]), c.floats([4, 3, 3]), c.floats([1, 1, 6])];
        c.differentiate("1d", operands, |[x, w, b]| conv_transpose1d(x, w, Some(flat(b)), options));
        let options = ConvTransposeOptions::new([2, 1], [1, 0], [1, 0], [1, 2], 1);
        let operands = [c.floats([2, 3, 4, 3]), c.floats([3, 2, 3, 2]), c.floats([1, 1, 1, 2])];
        c.differentiate("2d", operands, |[x, w, b]| conv_transpose2d(x, w, Some(flat(b)), options));
        let options = ConvTransposeOptions::new([1, 2, 2], [0, 1, 0], [0, 0, 1], [1, 1, 1], 1);
        let operands = [c.floats([1, 2, 3, 3, 2]), c.floats([2, 2, 2, 3, 2]), c.floats([1, 1, 1, 1, 2])];
        c.differentiate("3d", operands, |[x, w, b]| conv_transpose3d(x, w, Some(flat(b)), options));
    });
}

#[test]
fn deformable_convolutions_agree() {
    agree(&FLOATS, |c| {
        let options = DeformConvOptions::new([2, 1], [1, 0], [1, 2], 2, 2);
        let operands = [[2, 4, 5, 6], [2, 24, 3, 4], [6, 2, 3, 2], [2, 12, 3, 4], [1, 1, 1, 6]].map(|s| c.floats(s));
        c.differentiate("masked", operands, |[x, offsets, w, mask, b]| {
            deform_conv2d(x, offsets, w, Some(mask), Some(flat(b)), options)
        });
        // A network starts with no offsets, so that its taps lie exactly on pixels and on the padding.
        let options = DeformConvOptions::new([1, 1], [1, 1], [1, 1], 1, 1);
        let operands = [c.floats([1, 3, 4, 4]), c.floats([1, 18, 4, 4]).zeros_like(), c.floats([2, 3, 3, 3])];
        c.differentiate("unmoved", operands, |[x, offsets, w]| deform_conv2d(x, offsets, w, None, None, options));
    });
}

#[test]
fn pooling_agrees() {
    agree(&FLOATS, |c| {
        let (x, line, volume) = (c.floats([2, 4, 7, 6]), c.floats([2, 3, 9]), c.floats([1, 2, 5, 4, 7]));
        for (ceil, padded) in [(false, false), (true, false), (true, true)] {
            c.label = format!("ceil {ceil}, padded {padded}");
            let most = MaxPoolOptions::new([3, 2]).with_stride([2, 3]).with_padding([1, 1]).with_ceil_mode(ceil);
            let most = most.with_dilation([1, 1 + usize::from(padded)]);
            check!(c: max_pool2d(x.clone(), most.clone()), max_pool2d_with_indices(x.clone(), most.clone()).1);
            c.differentiate("max_pool2d", [x.clone()], |[x]| max_pool2d(x, most));
            let mean = AvgPoolOptions::new([2, 3]).with_stride([2, 2]).with_padding([1, 1]).with_ceil_mode(ceil);
            c.differentiate("avg_pool2d", [x.clone()], |[x]| avg_pool2d(x, mean.with_count_include_pad(padded)));
        }
        c.differentiate("max_pool1d", [line.clone()], |[x]| max_pool1d(x, MaxPoolOptions::new([3]).with_stride([2])));
        c.differentiate("avg_pool1d", [line.clone()], |[x]| avg_pool1d(x, AvgPoolOptions::new([2])));
        c.differentiate("adaptive 1d", [line], |[x]| adaptive_avg_pool1d(x, 4));
        c.differentiate("adaptive 3d", [volume], |[x]| adaptive_avg_pool3d(x, [2, 3, 3]));
        for size in [[1, 1], [3, 4], [9, 6]] {
            c.differentiate("adaptive 2d", [x.clone()], |[x]| adaptive_avg_pool2d(x, size));
        }
        let special = c.specials([1, 4, 6, 6]);
        check!(c: max_pool2d(special, MaxPoolOptions::new([2, 2])));
    });
}

#[test]
fn interpolation_agrees() {
    use InterpolateMode::*;
    agree(&FLOATS, |c| {
        let x = c.floats([2, 4, 5, 4]);
        for (size, corners) in [([10, 8], false), ([7, 9], true), ([3, 1], false), ([1, 3], true)] {
            for mode in [Nearest, Bilinear, Bicubic] {
                let options = InterpolateOptions::new(mode).with_output_size(size).with_align_corners(corners);
                c.label = format!("{options:?}");
                c.differentiate("interpolate", [x.clone()], |[x]| interpolate(x, options));
            }
            // The CPU backend has no gradient for it.
            let options = InterpolateOptions::new(Lanczos3).with_output_size(size).with_align_corners(corners);
            check!(c: interpolate(x.clone(), options));
        }
    });
}

/// The CPU backend has no such mode.
#[test]
fn exact_nearest_takes_the_pixel_under_each_centre() {
    let x = Tensor::<4>::from_floats([[[[0.0, 1.0, 2.0, 3.0, 4.0]]]], &device());
    let options = InterpolateOptions::new(InterpolateMode::NearestExact).with_output_size([1, 3]);
    assert_eq!(values(interpolate(x, options)), [0.0, 2.0, 4.0]);
}

#[test]
fn grid_sampling_and_unfolding_agree() {
    use GridSamplePaddingMode::*;
    agree(&FLOATS, |c| {
        let (x, grid) = (c.floats([2, 3, 5, 4]), c.floats([2, 4, 6, 2]));
        for (padding, corners) in [Zeros, Border, Reflection].into_iter().flat_map(|mode| [(mode, false), (mode, true)])
        {
            for mode in [InterpolateMode::Bilinear, InterpolateMode::Nearest] {
                let options = GridSampleOptions::new(mode).with_padding_mode(padding).with_align_corners(corners);
                c.label = format!("{options:?}");
                each!(c, x: grid_sample_2d(grid, options));
            }
        }
        for options in [UnfoldOptions::new([1, 2], [0, 0], [1, 1]), UnfoldOptions::new([2, 1], [1, 2], [2, 1])] {
            let columns = unfold4d(x.clone(), [2, 3], options.clone());
            check!(c: columns.clone(), fold4d(columns, [5, 4], [2, 3], options));
        }
    });
}

#[test]
fn attention_agrees_with_masks_biases_caps_and_causality() {
    agree(&FLOATS, |c| {
        let (q, k, v) = (c.floats([2, 2, 5, 8]), c.floats([2, 2, 7, 8]), c.floats([2, 2, 7, 6]));
        let bias = c.floats([1, 2, 5, 7]);
        // The first query sees no key.
        let mask = c.truths([2, 1, 5, 7]).slice_fill(s![.., .., 0..1], true).expand([2, 2, 5, 7]);
        let plain = AttentionModuleOptions::default();
        let all = AttentionModuleOptions { scale: Some(0.25), softcap: Some(2.0), is_causal: true };
        for (mask, bias, options) in [
            (None, None, plain),
            (None, None, all),
            (Some(mask.clone()), None, plain),
            (None, Some(bias.clone()), plain),
            (Some(mask), Some(bias), all),
        ] {
            c.label = format!("{} {} {options:?}", mask.is_some(), bias.is_some());
            check!(c: attention(q.clone(), k.clone(), v.clone(), mask, bias, options));
        }
        c.differentiate("attention", [q, k, v], |[q, k, v]| attention(q, k, v, None, None, all));
    });
}

#[test]
fn norms_linear_layers_and_embeddings_agree() {
    agree(&FLOATS, |c| {
        let (x, variance) = (c.floats([3, 4, 8]), c.floats([4]).abs() + 0.5);
        let ([weight, bias, mean], [scale, shift]) = ([[4]; 3].map(|s| c.floats(s)), [[8]; 2].map(|s| c.floats(s)));
        check!(c: batch_norm(x.clone(), weight, bias, mean, variance, 1e-3));
        check!(c: layer_norm(x.clone(), scale.clone(), Some(shift), 1e-3), layer_norm(x.clone(), scale, None, 1e-3));
        let operands = [x, c.floats([1, 8, 5]), c.floats([1, 1, 5])];
        c.differentiate("linear", operands, |[x, w, b]| linear(x, w.reshape([8, 5]), Some(flat(b))));
        let (table, tokens) = (c.floats([5, 8]), c.indices([2, 6], 5));
        c.differentiate("embedding", [table], |[table]| embedding(table, tokens.autodiff()));
    });
    agree(&[DType::F32], |c| {
        let operands = [c.floats([3, 4, 2, 5]), c.floats([1, 1, 1, 4]), c.floats([1, 1, 1, 4])];
        c.differentiate("batch_norm_train", operands, |[x, w, b]| batch_norm_train(x, flat(w), flat(b), 1e-3).output);
        let integers = |values: [i32; 2]| Tensor::<1, Int>::from_ints(values, &c.device).autodiff();
        let (frames, lengths) = (integers([6, 5]), integers([2, 1]));
        let (scores, targets) = (c.floats([6, 2, 4]), (c.indices([2, 2], 3).cast(DType::I32) + 1).autodiff());
        c.differentiate("ctc_loss", [scores], |[x]| ctc_loss(log_softmax(x, 2), targets, frames, lengths, 0));
    });
}

/// Burn's CPU backend has no such mode. The values are those of PyTorch 2.13's `grid_sample` in f64.
#[test]
fn bicubic_grid_sampling_gives_pytorchs_values() {
    use GridSamplePaddingMode::*;
    let x = (Tensor::arange(0..12, &device()) * 7).remainder_scalar(5).float().reshape([1, 1, 3, 4]) - 2;
    let grid = Tensor::<4>::from_floats([[[[-0.3, 0.2], [0.95, -0.9], [1.4, 0.55], [-1.1, -1.7]]]], &device());
    for (padding, corners, expected) in [
        (Zeros, false, [-1.19043, -0.88788, -0.03968, 0.05450]),
        (Zeros, true, [-1.68967, -0.66435, 0.63040, -0.67496]),
        (Border, false, [-1.24344, -1.71661, 0.35993, -2.09450]),
        (Border, true, [-1.71238, -0.57650, 1.31229, -2.32352]),
        (Reflection, false, [-1.24344, -2.20544, -0.33046, 0.07615]),
        (Reflection, true, [-1.64104, -0.87972, -0.51097, 0.11606]),
    ] {
        let options = GridSampleOptions::new(InterpolateMode::Bicubic).with_padding_mode(padding);
        for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 1e-2)] {
            let x: Tensor<4> = x.clone();
            let actual = values(
                x.cast(dtype).grid_sample_2d(grid.clone().cast(dtype), options.clone().with_align_corners(corners)),
            );
            assert!(error(&actual, &expected) < tolerance, "{padding:?}, {corners}: {actual:?}");
        }
    }
}
