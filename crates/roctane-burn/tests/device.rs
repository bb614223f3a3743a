//! The device itself: its options, its transfers and its failures.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::prelude::*;
use burn::tensor::module::conv2d;
use burn::tensor::ops::{ConvOptions, GridSampleOptions, InterpolateMode};
use burn::tensor::quantization::{QuantMode, QuantScheme, QuantizationParameters, ScaleDtype};
use burn::tensor::{DType, Transaction};
use roctane::{AllocatorKind, ConvAlgorithm, ConvPolicy};
use roctane_burn::{Error, runtime};

use crate::support::{device, open, options, simulated, values};

fn assert_fails<T>(result: Result<T, impl ToString>, cause: &str) {
    let text = result.err().map(|error| error.to_string());
    assert!(text.as_ref().is_some_and(|text| text.contains(cause)), "{text:?} does not say `{cause}`");
}

#[test]
fn running_out_of_memory_is_reported_by_all_that_depends_on_it_and_the_device_goes_on() {
    let device = open(options().memory_budget(4 << 20));
    let huge = Tensor::<2>::ones([2048, 1024], &device);
    let sums = (huge.clone() * 2).matmul(Tensor::ones([1024, 3], &device)).sum_dim(0);
    assert_eq!(sums.dims(), [1, 3]);
    assert_fails(sums.try_to_data(), "memory budget");
    assert_fails(sums.argmax(1).equal_elem(0).argwhere().try_into_data(), "memory budget");
    assert_fails(huge.quantize_dynamic(&QuantScheme::default()).try_into_data(), "memory budget");
    assert_fails(Tensor::<1>::ones([1 << 21], &device).try_into_data(), "out of memory");
    device.sync().unwrap();
    assert_eq!(values(Tensor::<1>::ones([2], &device)), [1.0, 1.0]);
}

#[test]
fn a_result_with_no_room_overwrites_its_operand_only_if_that_was_handed_over() {
    let device = open(options().memory_budget(4 << 20));
    let x = Tensor::<2>::from_data(TensorData::new(vec![1.0f32; 3 << 18], [768, 1024]), &device);
    let x = (x * 2).neg() + Tensor::ones([1, 1024], &device);
    assert_fails((x.clone() * 2).try_into_data(), "memory budget");
    assert_eq!(values(x.sum()), [-f64::from(3 << 18)]);
}

#[test]
fn a_failure_that_nothing_reads_comes_out_at_the_next_sync_or_read_and_only_there() {
    let device = open(options().memory_budget(4 << 20));
    let healthy = Tensor::<1>::ones([2], &device);
    drop(Tensor::<1>::ones([1 << 21], &device));
    assert_fails(device.sync(), "memory budget");
    device.sync().unwrap();
    drop(Tensor::<1>::ones([1 << 21], &device));
    drop(healthy.clone().select(0, Tensor::from_ints([5], &device)));
    let both = healthy.try_to_data();
    assert_fails(both.clone(), "memory budget");
    assert_fails(both, "5");
    assert_eq!(values(healthy), [1.0, 1.0]);
}

#[test]
fn a_failure_reaches_another_thread_only_through_its_result() {
    let device = open(options().memory_budget(4 << 20));
    let healthy = Tensor::<1>::ones([2], &device);
    let huge = Tensor::<1>::ones([1 << 21], &device);
    let picked = healthy.clone().select(0, Tensor::from_ints([5], &device));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(values(healthy + 1), [2.0, 2.0]);
            assert_fails(huge.sum().try_into_data(), "memory budget");
            assert_fails((picked + 1).try_into_data(), "index 5");
            device.sync().unwrap();
        });
    });
    let both = device.sync().map_err(|error| error.to_string());
    assert_fails(both.clone(), "memory budget");
    assert_fails(both, "index 5");
}

#[test]
fn a_step_of_zero_and_the_extremes_of_nothing_panic_at_once_as_on_the_cpu() {
    let calls: [fn(&Device); 5] = [
        |device| drop(Tensor::<1, Int>::arange_step(0..3, 0, device)),
        |device| drop(Tensor::<2>::zeros([0, 0], device).max_dim(1)),
        |device| drop(Tensor::<2>::zeros([0, 0], device).min_dim(0)),
        |device| drop(Tensor::<2>::zeros([0, 0], device).argmax(1)),
        |device| drop(Tensor::<2, Int>::zeros([0, 0], device).max_dim(1)),
    ];
    for device in [Device::flex(), device()] {
        for (index, call) in calls.iter().enumerate() {
            assert!(catch_unwind(AssertUnwindSafe(|| call(&device))).is_err(), "call {index} on {device:?}");
        }
        assert_eq!(Tensor::<2>::zeros([0, 3], &device).max_dim(1).dims(), [0, 1]);
        assert_eq!(values(Tensor::<1>::ones([2], &device)), [1.0, 1.0]);
    }
}

#[test]
fn a_fault_of_the_gpu_is_reported_with_its_cause() {
    let (device, machine) = simulated();
    let x = Tensor::<1>::ones([4], &device);
    machine.fault_device(0);
    assert_fails((x + 1).try_into_data(), "hip");
    assert!(device.sync().is_err());
}

#[test]
fn a_device_that_does_not_open_says_why() {
    if std::env::var("ROCTANE_DEVICE").is_ok_and(|name| name.starts_with("sim")) {
        return eprintln!("skipped: ROCTANE_DEVICE makes every index a simulator");
    }
    let device = Device::rocm(60_000);
    let cause = runtime(&device).unwrap_err().to_string();
    assert_fails((Tensor::<1>::ones([2], &device) + 1).try_into_data(), &cause);
    assert_fails(device.sync(), &cause);
}

#[test]
fn what_is_unsupported_or_undefined_says_so() {
    let device = open(options());
    let x = Tensor::<4>::ones([1, 1, 3, 2], &device);
    let lanczos = x.clone().grid_sample_2d(x.clone(), GridSampleOptions::new(InterpolateMode::Lanczos3));
    assert_fails(lanczos.try_into_data(), "no Lanczos3 mode");
    assert_fails(Tensor::<1>::zeros([0], &device).max().try_into_data(), "no extreme");
    let lookup = QuantScheme::default().with_mode(QuantMode::Lookup);
    assert!(!device.supports_dtype(DType::QFloat(lookup)));
    assert_fails(x.clone().quantize_dynamic(&lookup).dequantize().try_into_data(), "a lookup takes values of 4 bits");
    let ragged = QuantScheme::default().per_block([4], ScaleDtype::F32);
    let parameters = QuantizationParameters { scales: Tensor::ones([3], &device), global: None };
    assert_fails(x.quantize(&ragged, parameters).dequantize().try_into_data(), "whole number of blocks");
    let short = TensorData::from_bytes_vec(vec![0; 2], [8], DType::QFloat(QuantScheme::default()));
    assert_fails(Tensor::<1>::from_data(short, &device).try_into_data(), "no quantized tensor");
}

#[test]
fn options_hold_and_cannot_come_late() {
    let opened = open(options().allocator(AllocatorKind::Direct).memory_budget(1 << 20));
    let runtime = runtime(&opened).unwrap();
    assert_eq!((runtime.allocator_name().as_str(), runtime.memory().budget), ("direct", Some(1 << 20)));
    assert_eq!(opened.identity().unwrap().fingerprint, runtime.chip().arch());
    // A layer's weights are outside the budget.
    let layer = burn::nn::LinearConfig::new(1024, 512).init(&opened);
    drop(layer.weight.val());
    opened.sync().unwrap();
    assert!(runtime.memory().weights >= 2 << 20 && opened.memory_pool_usage().unwrap().bytes_in_use >= 2 << 20);

    let _ = device();
    assert!(matches!(roctane_burn::open(0, options()), Err(Error::AlreadyOpen(0))));
    assert!(matches!(roctane_burn::runtime(&Device::flex()), Err(Error::NotRocm(_))));
}

#[test]
fn a_scoped_policy_holds_inside_its_closure_alone() {
    let (device, machine) = simulated();
    let convolve = || {
        let [x, weight] = [[1, 8, 4, 4], [8, 8, 3, 3]].map(|shape| Tensor::ones(shape, &device));
        assert_eq!(values(conv2d(x, weight, None, ConvOptions::new([1; 2], [0; 2], [1; 2], 1))), [72.0; 32]);
        machine
            .counts()
            .calls
            .iter()
            .filter(|(name, _)| name.starts_with("miopen"))
            .map(|(_, calls)| calls)
            .sum::<u64>()
    };
    assert_eq!(convolve(), 0);
    let calls = ConvPolicy::from(ConvAlgorithm::Vendor).scope(convolve);
    assert!(calls > 0 && convolve() == calls);
}

#[test]
fn constructors_upload_nothing_and_sorting_reads_nothing_back() {
    let (device, machine) = simulated();
    device.sync().unwrap();
    let before = machine.counts();
    let x =
        Tensor::<1>::random([5000], Default::default(), &device) + Tensor::<1, Int>::arange(0..5000, &device).float();
    let top = (x + Tensor::full([5000], 2, &device)).sort(0).max();
    assert_eq!(machine.counts().downloads.bytes, before.downloads.bytes);
    assert!(top.into_scalar::<f32>() >= 5001.0);
    assert!(machine.counts().uploads.bytes - before.uploads.bytes < 1000);
}

#[test]
fn tensors_move_between_devices_and_backends_and_are_read_together() {
    let (first, second) = (device(), open(options()));
    let x = Tensor::<2>::from_floats([[1.0, 2.0], [3.0, 4.0]], &Device::flex()).to_device(&first).transpose();
    let moved = x.clone().to_device(&second);
    assert_eq!(moved.device(), second);
    assert_eq!(values((moved * 2).to_device(&Device::flex())), [2.0, 6.0, 4.0, 8.0]);
    let read =
        Transaction::default().register(x.clone().sum()).register(x.clone().argmax(1)).register(x.greater_elem(2));
    let read: Vec<Vec<i64>> = read.execute().iter().map(|data| data.iter().collect()).collect();
    assert_eq!(read, [vec![10], vec![1, 1], vec![0, 1, 0, 1]]);
}

#[test]
fn threads_share_a_device() {
    let x = Tensor::<1, Int>::arange(0..100, &device());
    std::thread::scope(|scope| {
        for factor in 1..5 {
            let x = x.clone();
            scope.spawn(move || assert_eq!((x * factor).sum().into_scalar::<i32>(), 4950 * factor));
        }
    });
}
