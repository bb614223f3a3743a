//! `vendor` and `im2col` against the reference that `builtin` is held to.

use proptest::prelude::*;
use roctane::ConvAlgorithm::{self, Im2col, Vendor};
use roctane::{Conv, DType, Device, FilterOptions};
use roctane_sim::Machine;
use rstest::rstest;

use super::{OTHERS, has, radeon, ran};
use crate::ops::conv::{Case, check_in_place, dense_cases, general_cases};
use crate::ops::reference::Geometry;
use crate::support::{self, property_config};

/// Checks a case on a machine, and returns the launches of one kernel. The builtin kernels must not have run.
fn launches(machine: &Machine, device: Device, algorithm: ConvAlgorithm, case: &Case, kernel: &str) -> u64 {
    device.matrix_path(case.dtype).unwrap();
    let before = machine.counts();
    case.check(&device.with_conv_policy(algorithm));
    drop(device);
    support::assert_clean(machine);
    let since = |kernel: &str| machine.counts().kernel(kernel).launches - before.kernel(kernel).launches;
    for other in ["conv", "gemm", "naive_conv"].into_iter().filter(|&other| other != kernel) {
        assert_eq!(since(other), 0, "{other} ran");
    }
    since(kernel)
}

proptest! {
    #![proptest_config(property_config(48))]

    #[test]
    fn every_algorithm_matches_the_reference(case in prop_oneof![dense_cases(), general_cases()]) {
        let device = support::device();
        for algorithm in OTHERS.into_iter().filter(|&algorithm| has(&device, algorithm)) {
            case.check(&device.with_conv_policy(algorithm));
        }
    }
}

proptest! {
    #![proptest_config(property_config(16))]

    #[test]
    fn the_engine_that_was_chosen_is_the_one_that_runs(case in prop_oneof![dense_cases(), general_cases()]) {
        let case = Case { dtype: DType::F32, ..case };
        for (machine, algorithm, kernel) in [
            (support::machine(&["gfx942"]), Vendor, "miopen_igemm"),
            (radeon().build(), Im2col, "rocblas_gemm"),
            (radeon().without_rocblas().build(), Im2col, "gemm"),
        ] {
            prop_assert_eq!(launches(&machine, support::device_on(&machine), algorithm, &case, kernel), 1);
        }
    }
}

/// Odd sizes, so that the last piece overhangs, over each axis that is ever cut.
fn large_cases() -> [Case; 5] {
    let fused = |images, size| Case { images, ..Case::fused(DType::BF16, [16, 16], size) };
    let geometry = Geometry { stride: [2, 1], dilation: [1, 2], padding: [0, 1, 2, 0], groups: 2 };
    [
        fused(1, [61, 67]),
        fused(37, [10, 11]),
        Case { upsample: true, norm: None, relu: true, ..fused(1, [29, 35]) },
        Case { geometry, channels: [5, 3], channels_last: false, ..fused(3, [59, 47]) },
        Case {
            kernel: [1, 3],
            geometry: Geometry { padding: [0, 0, 1, 1], ..Geometry::SAME_3X3 },
            ..fused(1, [1, 4099])
        },
    ]
}

#[rstest]
fn short_memory_cuts_the_work_into_pieces_and_changes_nothing(
    #[values((Vendor, "miopen_gemm"), (Im2col, "rocblas_gemm"), (Im2col, "gemm"))] (algorithm, kernel): (
        ConvAlgorithm,
        &str,
    ),
) {
    for case in large_cases() {
        let machine = if kernel == "gemm" { radeon().without_rocblas() } else { radeon() }.build();
        let device = Device::open(support::options_on(&machine, 0).memory_budget(900 << 10)).unwrap();
        assert!(launches(&machine, device, algorithm, &case, kernel) > 1, "{case:?}");
    }
}

#[test]
fn pieces_match_the_reference_on_the_device_under_test() {
    let device = Device::open(support::options().memory_budget(900 << 10)).unwrap();
    for algorithm in OTHERS.into_iter().filter(|&algorithm| has(&device, algorithm)) {
        large_cases().iter().for_each(|case| case.check(&device.with_conv_policy(algorithm)));
    }
}

#[rstest]
fn each_lane_layout_is_unpacked_correctly(
    #[values(("gfx1201", DType::BF16), ("gfx942", DType::F16), ("gfx1030", DType::F16))] (chip, dtype): (&str, DType),
) {
    let machine = support::machine(&[chip]);
    Case::fused(dtype, [40, 72], [3, 4]).check(&support::device_on(&machine).with_conv_policy(Vendor));
    assert_eq!(ran(&machine), [1, 0, 0]);
}

#[rstest]
fn a_view_is_written_over_its_residual_and_nowhere_else(
    #[values(Vendor, Im2col)] algorithm: ConvAlgorithm,
    #[values(9, 20)] canvas_width: usize,
) {
    let device = support::device();
    if has(&device, algorithm) {
        check_in_place(&device, Conv::default().algorithm(algorithm), 2, canvas_width, 0);
    }
}

#[rstest]
fn an_image_with_no_pixels_is_all_padding(#[values(Vendor, Im2col)] algorithm: ConvAlgorithm) {
    let device = support::device().with_conv_policy(algorithm);
    if !has(&device, algorithm) {
        return;
    }
    let ones = |shape: &[usize]| device.ones(shape, DType::F32).unwrap();
    let filter = device.filter(&ones(&[2, 4, 1, 1]), Some(&ones(&[2])), FilterOptions::default()).unwrap();
    let convolve =
        |shape| device.conv2d(&ones(shape), &filter, Conv::default().padding(1)).unwrap().to_vec::<f32>().unwrap();
    assert_eq!(convolve(&[1, 4, 0, 3]), [1.0; 20]);
    assert_eq!(convolve(&[0, 4, 3, 3]), [0.0; 0]);
}
