//! Libraries that are absent, slow, broken or about to abort.

use roctane::ConvAlgorithm::{self, Builtin, Im2col, Vendor};
use roctane::{Conv, ConvPolicy, DType, Device, Error, FilterOptions, Selector};
use roctane_sim::{DeviceSpec, Machine};
use rstest::rstest;

use super::{Layer, OTHERS, radeon, ran};
use crate::ops::reference::assert_close;
use crate::support;

/// A policy that prefers an algorithm, and falls back.
fn preferring(algorithm: ConvAlgorithm) -> ConvPolicy {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("version = 1\n[[rule]]\nalgorithm = '{algorithm}'\nfallback = true")).unwrap();
    ConvPolicy::from_file(&file).unwrap()
}

#[track_caller]
fn refusal(layer: &Layer, device: &Device) -> String {
    let error = layer.convolve(&device.with_conv_policy(Vendor)).unwrap_err();
    assert!(matches!(error, Error::ConvUnavailable { algorithm: Vendor, .. }), "{error}");
    error.to_string()
}

#[test]
fn no_library_is_touched_until_something_needs_it() {
    let machine = radeon().build();
    let device = support::device_on(&machine);
    let calls = |prefix| machine.counts().calls.keys().filter(|name| name.starts_with(prefix)).count();
    let layer = Layer::new(&device, DType::F32, 5);
    assert_eq!((layer.check(&device).algorithm, calls("miopen"), calls("rocblas")), (Builtin, 0, 0));
    assert!(layer.check(&device.with_conv_policy(Im2col)).reason.contains("rocBLAS 4.4.1"));
    assert!(calls("miopen") == 0 && calls("rocblas") > 0);
}

#[test]
fn a_rehearsal_asks_the_libraries_but_runs_nothing() {
    let machine = radeon().build();
    let device = support::device_on(&machine);
    let layer = Layer::new(&device, DType::F32, 5);
    for algorithm in OTHERS {
        let plan = device.with_conv_policy(algorithm).plan(|device| layer.convolve(device)).unwrap();
        assert_eq!((plan.convolutions()[0].algorithm, ran(&machine)), (algorithm, [0; 3]));
    }
}

#[test]
fn a_missing_miopen_is_named_when_it_is_forced_and_passed_over_when_it_is_preferred() {
    let device = support::device_on(&radeon().without_miopen().build());
    let layer = Layer::new(&device, DType::F32, 5);
    assert!(refusal(&layer, &device).contains("f32 3x3 8-8 on 1x5x5, padding 1: MIOpen was not found"));
    assert!(device.conv_engine(Vendor).is_err());
    let used = layer.check(&device.with_conv_policy(preferring(Vendor)));
    assert!(used.algorithm == Builtin && used.reason.contains("MIOpen was not found"), "{used:?}");
}

/// The first decode at each size took half an hour while MIOpen timed its naive kernel.
#[test]
fn the_naive_solver_never_runs_and_a_new_size_compiles_nothing() {
    let (machine, cache) = (radeon().naive_miopen().build(), tempfile::tempdir().unwrap());
    let device = Device::open(support::options_on(&machine, 0).cache_dir(cache.path())).unwrap();
    let compilations = [3, 8, 13, 21, 34].map(|side| {
        let layer = Layer::new(&device, DType::F32, side);
        assert!(refusal(&layer, &device).contains("only its naive solver"));
        for policy in [ConvPolicy::default(), preferring(Vendor)] {
            assert_eq!(layer.check(&device.with_conv_policy(policy)).algorithm, Builtin);
        }
        device.compilations()
    });
    assert!(compilations[0] > 0 && compilations == [compilations[0]; 5], "{compilations:?}");
    assert_eq!(ran(&machine), [0, 0, 10]);
}

/// A 7900 XTX's owner got a fatal rocBLAS error about the processor's own gfx1036.
#[test]
fn a_chip_with_no_tensile_file_runs_every_algorithm_without_rocblas() {
    let specs = [DeviceSpec::new("gfx1036").unwrap().without_tensile_file(), DeviceSpec::new("gfx1100").unwrap()];
    let machine = Machine::new(specs);
    let chosen = Device::open(support::options_on(&machine, 0).device(Selector::Auto)).unwrap();
    assert_eq!((chosen.chip().arch(), chosen.conv_engine(Im2col).unwrap().as_str()), ("gfx1100", "rocBLAS 4.4.1"));

    let device = support::device_on(&machine);
    let layer = Layer::new(&device, DType::F32, 5);
    let reasons = [Builtin, Vendor, Im2col].map(|algorithm| layer.check(&device.with_conv_policy(algorithm)).reason);
    assert!(reasons[2].contains("own GEMM, since rocBLAS has no Tensile file for gfx1036"), "{reasons:?}");
    // For a strided filter, MIOpen has only its GEMM solver.
    let weight = device.ones(&[8, 8, 3, 3], DType::F32).unwrap();
    let strided =
        Layer { filter: device.filter(&weight, None, FilterOptions::default().stride(2, 2)).unwrap(), ..layer };
    assert!(refusal(&strided, &device).contains("calls rocBLAS, and rocBLAS has no Tensile file for gfx1036"));
    assert_eq!(ran(&machine), [1, 0, 1]);
    drop((strided, weight, device, chosen, layer.filter));
    support::assert_clean(&machine);
}

#[test]
fn a_preferred_solution_that_fails_gives_way_to_builtin_and_is_not_offered_again() {
    let machine = radeon().build();
    let device = support::device_on(&machine).with_conv_policy(preferring(Vendor));
    let layer = Layer::new(&device, DType::F32, 5);
    machine.fail_call_to("miopenConvolutionForwardImmediate", 1);
    let kept = device.plan(|device| layer.convolve(device)).unwrap();
    let used = layer.check(&device);
    assert!(used.algorithm == Builtin && used.reason.contains("fails in miopenConvolutionForwardImm"), "{used:?}");
    assert_eq!((ran(&machine), kept.is_current(&device)), ([1, 0, 1], false));
    assert_eq!(layer.check(&device).algorithm, Vendor);
    assert_eq!(["miopen_winograd", "miopen_gemm"].map(|name| machine.counts().kernel(name).launches), [0, 1]);
}

#[test]
fn a_solution_that_does_not_compile_gives_way_to_the_next_before_anything_runs() {
    let machine = radeon().build();
    let device = support::device_on(&machine).with_conv_policy(Vendor);
    let fail = |calls| (1..=calls).for_each(|nth| machine.fail_call_to("miopenConvolutionForwardCompileSolution", nth));
    fail(1);
    Layer::new(&device, DType::F32, 5).check(&device);
    assert_eq!(["miopen_winograd", "miopen_gemm"].map(|name| machine.counts().kernel(name).launches), [0, 1]);
    fail(2);
    assert!(refusal(&Layer::new(&device, DType::F32, 6), &device).contains("solution 91 fails in miopenConv"));
}

/// On the second of two devices, so that a call that forgets to bind it is caught.
#[rstest]
fn whichever_call_fails_the_result_is_right_or_an_error_and_nothing_leaks(
    #[values(Vendor, Im2col)] algorithm: ConvAlgorithm,
) {
    let mut errors = 0;
    for nth in 1.. {
        let machine = support::machine(&["gfx1100"; 2]);
        let device = Device::open(support::options_on(&machine, 1).conv_policy(algorithm)).unwrap();
        let layer = Layer::new(&device, DType::F32, 3);
        machine.fail_call(nth);
        let outcome = layer.convolve(&device);
        let finished = machine.cancel_failures() == 1;
        errors += u64::from(outcome.is_err());
        assert_close(&outcome.or_else(|_| layer.convolve(&device)).unwrap(), &layer.expected);
        drop((layer, device));
        support::assert_clean(&machine);
        if finished {
            return assert!(errors > 5, "{errors} errors in {nth} calls");
        }
    }
}

#[test]
fn a_lost_device_is_reported_as_lost_and_not_as_a_missing_library() {
    let machine = radeon().build();
    let device = support::device_on(&machine).with_conv_policy(Vendor);
    let layer = Layer::new(&device, DType::F32, 3);
    machine.fault_device(0);
    assert!(matches!(layer.convolve(&device), Err(Error::DeviceLost { .. })));
}

#[rstest]
fn workspace_counts_against_the_budget_and_no_weights_are_kept(#[values(Vendor, Im2col)] algorithm: ConvAlgorithm) {
    let (machine, budget) = (radeon().build(), 400 << 10);
    let device = Device::open(support::options_on(&machine, 0).memory_budget(budget).conv_policy(algorithm)).unwrap();
    // One im2col matrix of the whole image would take 1.1 MiB.
    let layer = Layer::new(&device.for_weights(), DType::BF16, 90);
    let weights = machine.counts().device_memory.live;
    machine.reset_peaks();
    assert_close(&layer.convolve(&device).unwrap(), &layer.expected);
    assert!(machine.counts().device_memory.peak - weights <= budget);
    device.release_cache();
    assert_eq!(machine.counts().device_memory.live, weights);

    let output = device.empty(&[1, 90, 90, 8], DType::BF16).unwrap().permute(&[0, 3, 1, 2]).unwrap();
    let _rest = device.empty(&[device.available().unwrap().bytes], DType::U8).unwrap();
    let conv = Conv::default().padding(1).output(&output);
    assert!(device.conv2d(&layer.input, &layer.filter, conv).unwrap_err().is_out_of_memory());
    device.with_conv_policy(preferring(algorithm)).conv2d(&layer.input, &layer.filter, conv).unwrap();
}

#[test]
fn a_run_repeats_its_rehearsal_s_choice_whatever_memory_is_left_by_then() {
    let machine = radeon().build();
    let device = Device::open(support::options_on(&machine, 0).memory_budget(2 << 20).conv_policy(Im2col)).unwrap();
    let layer = Layer::new(&device.for_weights(), DType::F32, 48);
    let plan = device.plan(|device| layer.convolve(device)).unwrap();
    let _rest = device.empty(&[(2 << 20) - plan.peak_bytes()], DType::U8).unwrap();
    assert!(device.plan(|device| layer.convolve(device)).unwrap().peak_bytes() < plan.peak_bytes());
    let output = device.run(&plan, |device| layer.convolve(device)).unwrap();
    drop(_rest);
    assert_close(&output, &layer.expected);
}

#[test]
fn a_plan_reports_the_algorithm_of_its_latest_run() {
    let machine = radeon().build();
    let device = support::device_on(&machine).with_conv_policy(preferring(Im2col));
    let layer = Layer::new(&device, DType::F32, 5);
    let plan = device.plan(|device| layer.convolve(device)).unwrap();
    machine.fail_call_to("rocblas_gemm_strided_batched_ex", 1);
    for expected in [Builtin, Im2col] {
        assert_close(&device.run(&plan, |device| layer.convolve(device)).unwrap(), &layer.expected);
        assert_eq!(plan.convolutions()[0].algorithm, expected);
    }
}

#[test]
fn a_plan_made_for_another_chip_is_refused() {
    let plan = support::sim("gfx1100").plan(|device| device.empty(&[1], DType::U8)).unwrap();
    let other = support::sim("gfx1036");
    let error = other.run(&plan, |device| device.empty(&[1], DType::U8)).unwrap_err();
    assert!(!plan.is_current(&other) && error.to_string().contains("plan again"), "{error}");
}
