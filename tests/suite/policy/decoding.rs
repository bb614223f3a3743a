//! Whole VAEs under a forced algorithm.

use roctane::ConvAlgorithm::{self, Builtin, Im2col, Vendor};
use roctane::{ConvPolicy, Device};
use roctane_vae::{Error, Model, Precision, Report};
use rstest::rstest;

use super::has;
use crate::support;
use crate::vae::{Case, EncodeCase, decoder, seeded_latent};

#[track_caller]
fn assert_only(report: &Report, algorithm: ConvAlgorithm) {
    assert_eq!(report.convolutions.keys().collect::<Vec<_>>(), [&algorithm]);
}

#[rstest]
fn a_forced_algorithm_decodes_and_encodes(#[values(Vendor, Im2col)] algorithm: ConvAlgorithm) {
    let device = support::device().with_conv_policy(algorithm);
    if !has(&device, algorithm) {
        return;
    }
    for (name, precision) in [("odd-batch", Precision::F32), ("tiny", Precision::F16), ("one-pixel", Precision::BF16)] {
        let case = Case::named(name);
        assert_only(&case.check(&case.decoder(&device, precision)), algorithm);
    }
    let case = EncodeCase::named("sd");
    assert_only(&case.check(&case.encoder(&device, Precision::F32)), algorithm);
}

#[rstest]
fn a_forced_algorithm_decodes_within_the_least_budget_that_is_named(
    #[values(Vendor, Im2col)] algorithm: ConvAlgorithm,
) {
    let open = |budget| Device::open(support::options().memory_budget(budget).conv_policy(algorithm)).unwrap();
    let (case, starved) = (Case::named("odd-batch"), open(4096));
    if !has(&starved, algorithm) {
        return;
    }
    let Err(Error::NoRoom { least, .. }) = case.decoder(&starved, Precision::F32).decode(&case.latent) else {
        panic!("4 KiB is no room");
    };
    let report = case.check(&case.decoder(&open(least), Precision::F32));
    assert!(report.peak_bytes <= least, "{report:?}");
    assert_only(&report, algorithm);
}

#[rstest]
fn a_forced_algorithm_decodes_in_exact_tiles(#[values(Vendor, Im2col)] algorithm: ConvAlgorithm) {
    let budget = 900 << 10;
    let device = Device::open(support::options().memory_budget(budget).conv_policy(algorithm)).unwrap();
    if has(&device, algorithm) {
        let (model, latent) = (Model::open(support::data("sd")).unwrap(), seeded_latent([1, 4, 19, 14]));
        let (expected, _) = decoder(&support::device(), &model, Precision::F32).decode(&latent).unwrap();
        let case = Case { model, latent, expected };
        let report = case.check(&case.decoder(&device, Precision::F32));
        assert!(report.tiles > 1 && report.peak_bytes <= budget, "{report:?}");
        assert_only(&report, algorithm);
    }
}

#[test]
fn one_decoder_follows_the_scope_of_each_call() {
    let case = Case::named("one-pixel");
    let decoder = case.decoder(&support::sim("gfx1100"), Precision::F32);
    for algorithm in [Builtin, Vendor, Builtin, Im2col] {
        assert_only(&ConvPolicy::from(algorithm).scope(|| case.check(&decoder)), algorithm);
    }
}
