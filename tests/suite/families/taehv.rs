//! TAEHV's decoder, against its description in PyTorch.

use roctane_vae::{LatentRange, Precision, VideoLatent};
use rstest::rstest;

use super::{Case, Stored, assert_says, decoder};
use crate::support::device;

/// Wan 2.1's statistics, from diffusers.
const MEANS: [f32; 16] = [
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632, -0.1922,
    -0.9497, 0.2503, -0.2921,
];
const DEVIATIONS: [f32; 16] = [
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253,
    2.8251, 1.9160,
];

#[rstest]
#[case("taew21", "wan2.1")]
#[case("taew22", "wan2.2")]
#[case("taeltx", "ltx2")]
fn a_samplers_latent_decodes_as_it_is(#[case] name: &str, #[case] family: &str) {
    let case = Case::named(name);
    let model = case.open().unwrap().with_family(family).unwrap();
    case.check(&decoder(&device(), &model, Precision::F32), &case.latent());
}

#[test]
fn the_least_budget_and_16_bits_give_the_same_frames() {
    let case = Case::named("taew21");
    let model = case.open().unwrap().with_family("wan2.1").unwrap();
    case.check(&decoder(&device(), &model, Precision::BF16), &case.latent());
    case.check_in_least_budget(&model);
}

#[test]
fn comfys_latent_is_read_in_its_familys_range() {
    let case = Case::named("taew21");
    let each = case.input.len() / 16;
    let of_wan = case.input.iter().enumerate().map(|(at, value)| value * DEVIATIONS[at / each] + MEANS[at / each]);
    let of_hunyuan = case.input.iter().map(|value| value / 0.476_986);
    for (family, values) in
        [("wan2.1", of_wan.collect()), ("hunyuan-video", of_hunyuan.collect()), ("lighttae-wan2.1", case.input.clone())]
    {
        let model = case.open().unwrap().with_family(family).unwrap();
        case.check(&decoder(&device(), &model, Precision::F32), &case.comfy_latent(&values));
    }
    let case = Case::named("taeltx");
    case.check(&decoder(&device(), &case.open().unwrap(), Precision::F32), &case.comfy_latent(&case.input));
}

#[test]
fn the_family_is_never_guessed() {
    for (name, choices) in
        [("taew21", "wan2.1, hunyuan-video or lighttae-wan2.1"), ("taew22", "wan2.2 or lighttae-wan2.2")]
    {
        let case = Case::named(name);
        assert_says(case.open().unwrap().decoded_clip_shape(&case.latent()), &format!("--family {choices}"));
        assert_says(case.open().unwrap().with_family("ltx2"), choices);
    }
    assert_says(Case::named("ltx20").open().unwrap().with_family("ltx2"), "only TAEHV");

    // Its file lacks LTX's statistics.
    let case = Case::named("taeltx");
    let plain = VideoLatent::new(case.input.clone(), case.shape(), LatentRange::Vae).unwrap();
    assert_says(case.open().unwrap().decoded_clip_shape(&plain), "--scaled");
}

#[test]
fn the_variants_that_differ_are_named() {
    for (channels, words) in [(24, "taeh3"), (32, "HunyuanVideo 1.5")] {
        let mut case = Case::named("taew22");
        case.tensors.retain(|tensor| tensor.name != "decoder.1.weight");
        case.tensors.push(Stored::zeros("decoder.1.weight", &[16, channels, 3, 3]));
        case.assert_refused(words);
    }
}
