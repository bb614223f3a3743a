//! Results agree with diffusers.

use roctane::{ConvAlgorithm, DType};
use roctane_vae::{Decoder, Latent, LatentRange, Options, Precision, VideoDecoder, VideoEncoder, VideoLatent};
use rstest::rstest;

use super::{Case, Clips, ROUNDING, decode, encode, go_on, open, single, tolerance};
use crate::support;

#[rstest]
fn both_halves_agree_under_both_namings(#[values("wan21", "wan22", "qwen21")] name: &str) {
    let (case, device) = (Case::named(name), support::device());
    let model = case.model();
    decode(&device, &model, single(), &case.latent()).unwrap().0.assert_near(&case.expected("decoded"), 1e-4);
    encode(&device, &model, single(), &case.clip()).unwrap().0.assert_near(&case.expected("encoded"), 1e-4);

    // ComfyUI's Qwen-Image 2.1 has an axis of one tap in time, and its checkpoints have a prefix.
    let mut tensors = case.tensors(true);
    for (tensor, shape, _) in &mut tensors {
        tensor.insert_str(0, "vae.");
        if name == "qwen21" && shape.len() == 4 && !tensor.ends_with("gamma") {
            shape.insert(2, 1);
        }
    }
    let original = open(&tensors, None).unwrap();
    assert_eq!((original.family(), original.spatial_factor()), (model.family(), model.spatial_factor()));
    decode(&device, &original, single(), &case.latent()).unwrap().0.assert_near(&case.expected("decoded"), 1e-4);
    encode(&device, &original, single(), &case.clip()).unwrap().0.assert_near(&case.expected("encoded"), 1e-4);
}

#[rstest]
#[case("gfx1100", Precision::BF16)]
#[case("gfx1201", Precision::BF16)]
#[case("gfx942", Precision::F16)]
#[case("gfx1030", Precision::F16)]
fn each_matrix_unit_agrees_in_16_bits(#[case] arch: &str, #[case] precision: Precision) {
    let case = Case::named("wan21");
    let (clips, report) =
        decode(&support::sim(arch), &case.model(), Options::new().precision(precision), &case.latent()).unwrap();
    clips.assert_near(&case.expected("decoded"), tolerance(report.dtype));
}

#[rstest]
fn a_still_is_a_clips_first_frame_for_a_third_of_the_arithmetic(#[values("wan21", "wan22")] name: &str) {
    let (case, device) = (Case::named(name), support::device());
    let (model, latent) =
        (case.model(), Clips { shape: case.shape("latent"), values: case.latent().values().to_vec() });
    let (latent, expected) = (latent.still(), case.expected("decoded").still());
    let still = VideoLatent::new(latent.values.clone(), latent.shape, LatentRange::Vae).unwrap();
    let (image, report) = decode(&device, &model, single(), &still).unwrap();
    image.assert_near(&expected, 1e-4);
    encode(&device, &model, single(), &case.clip().still())
        .unwrap()
        .0
        .assert_near(&case.expected("encoded").still(), 1e-4);

    let [_, channels, _, height, width] = latent.shape;
    let plain = Latent::new(latent.values, [1, channels, height, width], LatentRange::Vae).unwrap();
    let (picture, plain_report) = Decoder::load(&device, &model, single()).unwrap().decode(&plain).unwrap();
    assert_eq!((picture.values(), plain_report.flop), (&image.values[..], report.flop));
}

#[test]
fn the_samplers_range_is_undone_by_the_configs_statistics_or_else_the_published_ones() {
    let (case, device) = (Case::named("wan21"), support::device());
    let (tensors, shape) = (case.tensors(false), [1, 16, 2, 1, 1]);
    let mut config = case.list["config"].clone();
    (config["latents_mean"], config["latents_std"]) = (vec![0.5; 16].into(), vec![2.0; 16].into());
    let ones = VideoLatent::new(vec![1.0; 32], shape, LatentRange::Sampler).unwrap();
    for (config, first, last) in [(Some(config.to_string()), 2.5, 2.5), (None, 2.8184 - 0.7571, 1.916 - 0.2921)] {
        let model = open(&tensors, config.as_deref()).unwrap();
        let plain = model.to_comfy(ones.clone()).unwrap();
        assert!(support::relative_error(&[plain.values()[1], plain.values()[30]], &[first, last]) < 1e-6);
        let [scaled, plain] = [&ones, &plain].map(|latent| decode(&device, &model, single(), latent).unwrap().0);
        scaled.assert_near(&plain, ROUNDING);
    }
}

#[rstest]
fn tensors_of_any_strides_agree(#[values("wan21", "qwen21")] name: &str) {
    let (case, device) = (Case::named(name), support::device());
    let (model, order, back) = (case.model(), [2, 0, 3, 4, 1], [1, 4, 0, 2, 3]);
    let upload = |values: &[f32], shape: [usize; 5]| {
        let turned = device.tensor_from_slice(values, &shape).unwrap().permute(&order).unwrap();
        device.contiguous(&turned).unwrap().permute(&back).unwrap()
    };
    let (latent, clip) =
        (upload(case.latent().values(), case.shape("latent")), upload(&case.clip().values, case.shape("clip")));
    let decoded =
        VideoDecoder::load(&device, &model, single()).unwrap().decode_tensor(&latent, LatentRange::Vae, go_on);
    let encoded = VideoEncoder::load(&device, &model, single()).unwrap().encode_tensor(&clip, go_on);
    for (result, name) in [(decoded, "decoded"), (encoded, "encoded")] {
        let tensor = result.unwrap().0;
        assert!(tensor.is_contiguous() && tensor.dtype() == DType::F32);
        let clips = Clips { shape: tensor.shape().try_into().unwrap(), values: tensor.to_vec().unwrap() };
        clips.assert_near(&case.expected(name), 1e-4);
    }
}

#[test]
fn rgb_is_opaque_to_a_model_with_alpha_and_odd_sides_are_cropped_about_their_centre() {
    let (model, device, rgb) = (Case::named("qwen21").model(), support::device(), Clips::seeded([1, 3, 1, 18, 19]));
    let rows = rgb.values.chunks(18 * 19).flat_map(|plane| plane.chunks(19).skip(1).take(16));
    let values = rows.flat_map(|row| row[1..17].to_vec()).chain([1.0; 256]).collect();
    let expected = encode(&device, &model, single(), &Clips { shape: [1, 4, 1, 16, 16], values }).unwrap().0;
    assert_eq!(encode(&device, &model, single(), &rgb).unwrap().0, expected);
    let tensor = device.tensor_from_slice(&rgb.values, &rgb.shape).unwrap();
    let latent = VideoEncoder::load(&device, &model, single()).unwrap().encode_tensor(&tensor, go_on).unwrap().0;
    assert_eq!(latent.to_vec::<f32>().unwrap(), expected.values);
}

#[test]
fn a_forced_algorithm_runs_every_convolution_of_a_clip() {
    let case = Case::named("wan22");
    for algorithm in [ConvAlgorithm::Vendor, ConvAlgorithm::Im2col] {
        if crate::policy::has(&support::device(), algorithm) {
            let device = support::device().with_conv_policy(algorithm);
            let (clips, report) = decode(&device, &case.model(), single(), &case.latent()).unwrap();
            clips.assert_near(&case.expected("decoded"), 1e-4);
            assert!(report.convolutions.keys().eq([&algorithm]), "{report:?}");
        }
    }
}
