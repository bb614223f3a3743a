//! LTX-2's decoder and encoder, against diffusers.

use std::ops::{ControlFlow, Range};

use roctane_vae::{Image, LatentRange, Options, Precision, VideoEncoder};
use rstest::rstest;
use serde_json::json;

use super::{Case, Stored, assert_says, decoder};
use crate::support::device;
use crate::vae::{assert_within, budgeted, least_budget};

#[rstest]
fn a_clip_decodes_as_in_diffusers_whatever_the_budget(#[values("ltx20", "ltx23")] name: &str) {
    let case = Case::named(name);
    let model = case.open().unwrap();
    case.check(&decoder(&device(), &model, Precision::BF16), &case.latent());
    case.check_in_least_budget(&model);
}

#[test]
fn comfys_latent_is_in_the_samplers_range_whatever_else_the_checkpoint_holds() {
    let mut case = Case::named("ltx23");
    case.tensors.push(Stored::zeros("audio_vae.per_channel_statistics.mean-of-means", &[8]));
    case.tensors.push(Stored::zeros("audio_vae.decoder.conv_in.conv.weight", &[8, 8, 3, 3]));
    case.check(&decoder(&device(), &case.open().unwrap(), Precision::F32), &case.comfy_latent(&case.input));
}

#[rstest]
fn a_clip_encodes_as_in_diffusers_whatever_the_budget(#[values("ltx20-encoder", "ltx23-encoder")] name: &str) {
    let (case, device) = (Case::named(name), device());
    let encoder = VideoEncoder::load(&device, &case.open().unwrap(), Options::new().precision(Precision::F32)).unwrap();
    let clip = device.tensor_from_slice(&case.input, &case.shape()).unwrap();
    let (latent, report) = encoder.encode_tensor(&clip, |_| ControlFlow::Continue(())).unwrap();
    case.check_values(&latent.to_vec::<f32>().unwrap(), &report);

    let tight = budgeted(least_budget(encoder.plan(case.shape(), Some(1))));
    let encoder = VideoEncoder::load(&tight, &case.open().unwrap(), Options::new().precision(Precision::F32)).unwrap();
    let [_, colours, length, height, width] = case.shape();
    let source = |_, frames: Range<usize>| {
        let planes = frames.clone().flat_map(|frame| (0..colours).map(move |colour| colour * length + frame));
        let values = planes.flat_map(|plane| &case.input[plane * height * width..][..height * width]);
        Image::new(values.copied().collect(), [frames.len(), colours, height, width])
    };
    let (latent, report) = encoder.encode(case.shape(), source, |_| ControlFlow::Continue(())).unwrap();
    case.check_values(latent.values(), &report);
}

#[test]
fn a_latent_for_comfy_is_brought_to_the_samplers_range() {
    let case = Case::named("ltx20");
    let statistic = |name: &str| {
        let bytes = &case.tensors.iter().find(|tensor| tensor.name == name).unwrap().bytes;
        bytes.chunks(4).map(|bytes| f32::from_le_bytes(bytes.try_into().unwrap())).collect::<Vec<_>>()
    };
    let (means, deviations, each) = (statistic("latents_mean"), statistic("latents_std"), case.input.len() / 8);
    let plain = case.input.iter().enumerate().map(|(at, value)| value * deviations[at / each] + means[at / each]);
    let plain = roctane_vae::VideoLatent::new(plain.collect(), case.shape(), LatentRange::Vae).unwrap();
    let for_comfy = case.open().unwrap().to_comfy(plain).unwrap();
    assert_within(for_comfy.values(), &case.input, roctane::DType::F32);
}

#[test]
fn a_structure_that_is_lost_or_contradicted_is_refused() {
    let mut case = Case::named("ltx23");
    let config = case.facts["metadata"]["config"].as_str().unwrap().to_owned();
    for (old, new, words) in [
        ("\"timestep_conditioning\": false", "\"timestep_conditioning\": true", "LTX-Video 0.9"),
        ("pixel_norm", "group_norm", "its metadata has the norm_layer"),
        ("\"compress_space\"", "\"compress_time\"", "has the shape"),
        ("\"num_layers\": 2", "\"num_layers\": 1", "belongs to no known layer"),
        ("\"num_layers\": 2", "\"num_layers\": 99999999999", "past the limits"),
        ("\"vae\"", "\"other\"", "has lost the `config` in its metadata"),
    ] {
        case.facts["metadata"]["config"] = config.replace(old, new).into();
        case.assert_refused(words);
    }
    let mut case = Case::named("ltx20");
    case.facts["config"]["upsample_residual"] = json!([true]);
    case.assert_refused("too few values in upsample_residual");
    case.facts["config"] = json!(null);
    case.assert_refused("name the folder that has its config.json");

    let encoder = Case::named("ltx20-encoder").open().unwrap();
    assert_says(encoder.encoded_clip_shape([1, 3, 12, 32, 32]), "cut it to 9, or extend it to 17");
}
