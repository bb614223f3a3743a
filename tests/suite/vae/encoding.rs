//! Encodes against diffusers' latents.

use roctane_vae::Precision;
use rstest::rstest;

use super::EncodeCase;
use crate::support;

#[rstest]
fn an_encode_agrees_with_diffusers(
    #[values("mini-kl", "sd", "flux", "tiny")] name: &str,
    #[values(Precision::F32, Precision::BF16)] precision: Precision,
) {
    let case = EncodeCase::named(name);
    assert_eq!(case.check(&case.encoder(&support::device(), precision)).tiles, 1);
}
