//! Collectives and data-parallel training, on simulated machines.

use std::time::Duration;

use burn::prelude::*;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation, all_reduce};
use burn::train::ExecutionStrategy;
use roctane::Selector;
use roctane_sim::Machine;

use crate::regression::{Network, POINTS};
use crate::support::{FLOATS, error, open, options, path, values};

fn machine(count: usize, timeout: u64) -> (Vec<Device>, Machine) {
    let machine = Machine::new(vec!["gfx1100".parse().unwrap(); count]);
    let options = options().fusion(true).machine(&machine).group_timeout(Duration::from_secs(timeout));
    ((0..count).map(|index| open(options.clone().device(Selector::Rocm(index)))).collect(), machine)
}

fn own(at: usize, device: &Device) -> Tensor<1> {
    Tensor::from_floats([1.0, -2.0, 0.5], device) * (at + 1) as f32
}

#[test]
fn one_thread_or_one_for_each_device_gets_sums_and_means() {
    let (devices, machine) = machine(3, 120);
    for dtype in FLOATS {
        let sum = |(at, device)| all_reduce(own(at, device).cast(dtype), ReduceOperation::Sum, devices.clone());
        for sum in devices.iter().enumerate().map(|each| sum(each).resolve()).collect::<Vec<_>>() {
            assert_eq!(values(sum + 1), [7.0, -11.0, 4.0]);
        }
    }
    std::thread::scope(|scope| {
        for (at, device) in devices.iter().enumerate() {
            let mut named = devices.clone();
            named.rotate_left(at);
            scope.spawn(move || {
                let mean = all_reduce(own(at, device), ReduceOperation::Mean, named).resolve();
                assert!(error(&values(mean), &[2.0, -4.0, 1.0]) < 1e-6);
            });
        }
    });
    assert_eq!((machine.counts().calls_to("ncclCommInitRankConfig"), machine.counts().misuses), (3, vec![]));
}

/// The steps before the sum outlast the graph's window, on their way back.
#[test]
fn one_thread_differentiates_through_a_sum_on_each_device_in_turn() {
    let devices: Vec<_> = machine(2, 120).0.into_iter().map(Device::autodiff).collect();
    let inputs: Vec<_> = devices.iter().enumerate().map(|(at, device)| own(at, device).require_grad()).collect();
    let sum = |x: &Tensor<1>| {
        let x = (0..300).fold(x.clone().square(), |x, _| -x);
        all_reduce(x, ReduceOperation::Sum, devices.clone()).resolve()
    };
    let sums: Vec<_> = inputs.iter().map(sum).collect();
    let gradients: Vec<_> = sums.into_iter().zip([1, 2]).map(|(sum, weight)| (sum * weight).sum().backward()).collect();
    assert_eq!(values(inputs[0].grad(&gradients[0]).unwrap()), [6.0, -12.0, 3.0]);
    assert_eq!(values(inputs[1].grad(&gradients[1]).unwrap()), [12.0, -24.0, 6.0]);
}

#[test]
fn a_device_that_comes_too_late_is_told_and_never_meets_the_next_step() {
    let (devices, _) = machine(2, 2);
    let sum = |at: usize, step: i32| {
        all_reduce(own(at, &devices[at]) * step, ReduceOperation::Sum, devices.clone()).resolve()
    };
    let assert_late = |sum: Tensor<1>| {
        let error = sum.try_into_data().unwrap_err().to_string();
        assert!(error.contains("did not make its call within 2s"), "{error}");
    };
    assert_late(sum(0, 1));
    let next = sum(0, 2);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_late(sum(1, 1));
            assert_eq!(values(sum(1, 2)), [6.0, -12.0, 3.0]);
        });
    });
    assert_eq!(values(next), [6.0, -12.0, 3.0]);
}

#[test]
fn a_failed_collective_fails_every_read_of_its_results_and_the_devices_go_on() {
    let (devices, _) = machine(2, 2);
    let sums = |tensors: Vec<Tensor<1>>, named: &[Device]| {
        let begun: Vec<_> = tensors.into_iter().map(|x| all_reduce(x, ReduceOperation::Sum, named.to_vec())).collect();
        begun.into_iter().map(|sum| sum.resolve()).collect::<Vec<_>>()
    };
    let [first, second] = [0, 1].map(|at| own(at, &devices[at]));
    let failed = Tensor::<1>::zeros([0], &devices[1]).max();
    let twice = [devices[0].clone(), devices[0].clone()];
    for (tensors, named, cause) in [
        (vec![first.clone(), failed], &devices[..], "no extreme"),
        (vec![first.clone(), second.clone().slice(..2)], &devices, "ranks disagree"),
        (vec![first.clone()], &devices, "did not make its call within 2s"),
        (vec![first.clone()], &twice, "named twice"),
        (vec![first.clone()], &devices[1..], "not on one of"),
    ] {
        for sum in sums(tensors, named).iter().flat_map(|sum| [sum, sum]) {
            let error = (sum.clone() * 2).try_into_data().unwrap_err().to_string();
            assert!(error.contains(cause), "{error} does not say `{cause}`");
        }
        for sum in sums(vec![first.clone(), second.clone()], &devices) {
            assert_eq!(values(sum), [3.0, -6.0, 1.5]);
        }
    }
}

/// Burn has one server of gradients for a process, which every backward pass calls. So this has a process of its own.
#[test]
fn training_on_two_devices_gives_the_weights_of_one_on_the_joined_batch() {
    const ALONE: &str = "ROCTANE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let output = command.args([&name, "--exact"]).env(ALONE, "1").output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        return assert!(said.contains("1 passed"), "{said}");
    }
    let ((devices, machine), folder) = (machine(2, 120), path("target/data-parallel"));
    let start = Network::new(&devices[0].clone().autodiff());
    let before = start.error(&devices[0].clone().autodiff());
    let alone = start.clone().fit(ExecutionStrategy::single(devices[0].clone()), POINTS, 5, &folder);

    let read = machine.counts().downloads.bytes;
    let config = DistributedConfig { all_reduce_op: ReduceOperation::Mean };
    let together = start.fit(ExecutionStrategy::ddp(devices.clone(), config), POINTS / 2, 5, &folder);
    assert_eq!((machine.counts().calls_to("ncclAllReduce"), machine.counts().misuses), (5 * 4 * 2, vec![]));
    // Nothing comes to the host but what says that the collectives ended well, and the copy for the second device.
    assert!(machine.counts().downloads.bytes - read <= 40 * 24 + 25 * 4);

    let weights = |network: &Network| {
        let layers = [&network.hidden, &network.output].into_iter();
        layers
            .flat_map(|it| [values(it.weight.val()), values(it.bias.as_ref().unwrap().val())])
            .flatten()
            .collect::<Vec<_>>()
    };
    assert!(error(&weights(&together), &weights(&alone)) < 1e-6);
    assert!(together.error(&devices[0]) < before);
}
