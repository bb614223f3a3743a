//! Whole decodes against the images of other implementations.

use roctane::DType;
use roctane_vae::Precision;
use rstest::rstest;

use super::Case;
use crate::support;

#[rstest]
fn a_case_decodes_whole_within_tolerance(
    #[values("photo", "two-tone", "one-pixel", "odd-batch", "flux", "tiny")] name: &str,
    #[values((Precision::F32, DType::F32), (Precision::F16, DType::F16), (Precision::BF16, DType::BF16))] types: (
        Precision,
        DType,
    ),
) {
    let case = Case::named(name);
    let report = case.check(&case.decoder(&support::device(), types.0));
    assert_eq!((report.dtype, report.tiles), (types.1, 1));
}

#[rstest]
fn the_trained_tiny_autoencoder_decodes_within_tolerance(
    #[values(Precision::F32, Precision::F16, Precision::BF16)] precision: Precision,
) {
    let Some(folder) = support::folder_or_skip("ROCTANE_TAEF2") else { return };
    let case = Case::listed(&folder.join("cases/cases.json"), "taef2");
    case.check(&case.decoder(&support::device(), precision));
}
