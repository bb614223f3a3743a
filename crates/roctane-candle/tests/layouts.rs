//! What a storage does behind Candle's layouts never shows: channels-last memory, sharing and waiting steps.

use candle_core::{Device, Module, Result, Tensor, Var};
use proptest::prelude::*;

use crate::support::{assert_agrees, assert_close, device, seeded, values::property_config};

/// Images that Candle sees as contiguous, and that lie channels last on ROCm.
fn images(shape: [usize; 4], device: &Device) -> Result<Tensor> {
    let [n, c, h, w] = shape;
    seeded(1, (n, h, w, c), device)?.permute((0, 3, 1, 2))?.force_contiguous()
}

/// One of Candle's ways to make a view, with numbers that are brought into range.
fn step(x: &Tensor, [kind, a, b, c]: [usize; 4]) -> Result<Tensor> {
    let (axis, other) = (a % x.rank(), b % x.rank());
    let extent = x.dim(axis)?;
    match kind % 6 {
        0 => x.transpose(axis, other),
        1 => x.narrow(axis, b % extent, 1 + c % (extent - b % extent)),
        2 => x.flatten(axis.min(other), axis.max(other)),
        3 if extent % 2 == 0 => x.reshape([&x.dims()[..axis], &[2, extent / 2], &x.dims()[axis + 1..]].concat()),
        4 if extent > 1 => x.unfold(axis, 2, 1 + c % 2),
        _ => x.broadcast_left(1 + c % 2),
    }
}

proptest! {
    #![proptest_config(property_config(300))]

    #[test]
    fn any_view_of_channels_last_images_reads_as_on_the_cpu(
        shape in [1..3usize, 1..7, 1..5, 1..7],
        steps in prop::collection::vec([0..6usize, 0..60, 0..60, 0..60], 0..5),
    ) {
        assert_agrees(0.0, |device| steps.iter().try_fold(images(shape, device)?, |x, &numbers| step(&x, numbers))?.neg());
    }

    #[test]
    fn a_write_through_any_view_changes_what_it_does_on_the_cpu(
        shape in [1..3usize, 1..7, 1..5, 1..7],
        steps in prop::collection::vec([0..4usize, 0..60, 0..60, 0..60], 0..3),
    ) {
        assert_agrees(0.0, |device| {
            let whole = images(shape, device)?;
            steps.iter().try_fold(whole.clone(), |x, &numbers| step(&x, numbers))?.one_set()?;
            Ok(whole)
        });
    }
}

#[test]
fn a_write_reaches_no_tensor_that_was_computed_before_it() {
    let derivations: [fn(&Tensor) -> Result<Tensor>; 5] = [
        |x| x.copy(),
        |x| x / 1.0,
        |x| x.transpose(2, 3)?.transpose(2, 3)?.force_contiguous(),
        |x| x.upsample_nearest2d(6, 10),
        |x| {
            candle_nn::group_norm(2, 4, 1e-5, crate::support::seeded_weights(x.dtype(), x.device()))?.forward(x)?.silu()
        },
    ];
    for derive in derivations {
        for writes_source in [true, false] {
            assert_agrees(1e-5, |device| {
                let source = images([2, 4, 3, 5], device)?;
                let derived = derive(&source)?;
                if writes_source { &source } else { &derived }.narrow(1, 1, 2)?.one_set()?;
                Tensor::cat(&[source.flatten_all()?, derived.flatten_all()?], 0)
            });
        }
    }
}

#[test]
fn a_convolution_sees_each_write_to_its_weight_and_its_bias() {
    assert_agrees(1e-5, |device| {
        let (weight, bias) =
            (Var::from_tensor(&seeded(2, (8, 8, 3, 3), device)?)?, Var::from_tensor(&seeded(3, 8, device)?)?);
        let conv =
            candle_nn::Conv2d::new(weight.as_detached_tensor(), Some(bias.as_detached_tensor()), Default::default());
        let x = images([1, 8, 5, 5], device)?;
        let first = conv.forward(&x)?;
        weight.set(&seeded(4, weight.shape(), device)?)?;
        let second = conv.forward(&x)?;
        bias.set(&seeded(5, 8, device)?)?;
        Tensor::cat(&[first, second, conv.forward(&x)?], 1)
    });
}

#[test]
fn a_runtime_tensor_that_repeats_elements_can_be_written_as_candles() -> Result<()> {
    let device = device();
    let rocm = device.as_rocm_device()?;
    let tensor = rocm.tensor(rocm.runtime().tensor_from_slice(&[5f32, 6.0], &[2])?.broadcast_to(&[2, 2])?)?;
    tensor.get(1)?.zero_set()?;
    assert_close(&tensor, &Tensor::new(&[[5f32, 6.0], [0.0, 0.0]], &Device::Cpu)?, 0.0);
    Ok(())
}
