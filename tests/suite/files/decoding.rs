//! The same weights and latents, stored in other ways, give the same picture.

use roctane::f16;
use roctane_vae::{Decoder, Image, Latent, LatentRange, Model, Options, Precision, Scaling};
use rstest::rstest;
use safetensors::Dtype;
use serde_json::json;
use tempfile::tempdir;

use super::{Tensors, assert_same_picture, config, decode, small_latent};
use crate::support::{data, device};
use crate::vae::encoder;

fn picture(model: &Model) -> Image {
    decode(model, &small_latent(model.latent_channels(), LatentRange::Vae))
}

fn encoding(model: &Model) -> Latent {
    let image = Image::new((0..3 * 8 * 16).map(|index| (index as f32).cos()).collect(), [1, 3, 8, 16]).unwrap();
    encoder(&device(), model, Precision::F32).encode(&image).unwrap().0
}

#[rstest]
fn every_naming_gives_the_same_picture(#[values("ldm.safetensors", "checkpoint.safetensors", "sharded")] path: &str) {
    let [found, expected] = [path, "sd"].map(|path| picture(&Model::open(data(path)).unwrap()));
    assert_eq!(found.values(), expected.values());
}

#[test]
fn only_the_decoder_of_a_checkpoint_is_loaded() {
    let weights = |tensors: &Tensors| {
        let mut total = 0;
        let options = Options::new().precision(Precision::F32).progress(|progress| total = progress.total);
        Decoder::load(&device(), &tensors.model(None).unwrap(), options).unwrap();
        total
    };
    let decoder = Tensors::of("sd");
    let mut whole = decoder.clone();
    whole.0.extend(Tensors::of("sd-encoder").0);
    let mut whole = whole.renamed(|name| format!("first_stage_model.{name}"));
    whole.0.insert("model.diffusion_model.weight".into(), (Dtype::F8_E8M0, vec![4096], vec![1; 4096]));
    assert_eq!(weights(&whole), decoder.0.values().map(|(_, _, bytes)| bytes.len()).sum::<usize>());
}

#[test]
fn an_encoder_under_ldm_names_gives_the_same_latent() {
    let replacements = [
        ("mid_block.resnets.0", "mid.block_1"),
        ("mid_block.resnets.1", "mid.block_2"),
        ("mid_block.attentions.0", "mid.attn_1"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        ("downsamplers.0", "downsample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        ("to_out.0", "proj_out"),
        (".to_", "."),
    ];
    let rename = |name: &str| replacements.iter().fold(name.to_owned(), |name, (old, new)| name.replace(old, new));
    let [found, expected] = [Tensors::of("sd-encoder").renamed(rename), Tensors::of("sd-encoder")];
    assert_eq!(encoding(&found.model(None).unwrap()).values(), encoding(&expected.model(None).unwrap()).values());
}

/// The tiny autoencoder with its positions counted as its author does, after a prefix for each half.
fn authors_tiny(decoder: &str, encoder: &str) -> Tensors {
    Tensors::of("tiny").renamed(|name| match name.splitn(4, '.').collect::<Vec<_>>()[..] {
        ["decoder", _, position, rest] => format!("{decoder}{}.{rest}", position.parse::<usize>().unwrap() + 1),
        [_, _, position, rest] => format!("{encoder}{position}.{rest}"),
        _ => panic!("{name} has no position"),
    })
}

#[test]
fn every_naming_of_the_tiny_autoencoder_gives_the_same_results() {
    let folder = tempdir().unwrap();
    authors_tiny("", "other.").without("other.").save(folder.path().join("taesd_decoder.safetensors"));
    authors_tiny("other.", "").without("other.").save(folder.path().join("taesd_encoder.safetensors"));
    let tiny = Model::open(data("tiny")).unwrap();
    let (image, latent) = (picture(&tiny), encoding(&tiny));
    let whole = [("taesd_decoder.", "taesd_encoder."), ("decoder.", "encoder."), ("vae.decoder.", "vae.encoder.")];
    let whole = whole.map(|(decoder, encoder)| authors_tiny(decoder, encoder).model(None));
    for model in whole.into_iter().chain([Model::open(&folder)]).map(Result::unwrap) {
        assert_eq!(picture(&model).values(), image.values());
        assert_eq!(encoding(&model).values(), latent.values());
    }
}

#[rstest]
#[case::no_scale(None, &[1.0])]
#[case::one_scale(Some("decoder.conv_out.scale_weight"), &[0.3])]
#[case::a_scale_for_each_output(Some("decoder.conv_out.weight_scale"), &[0.3, 1.7, 0.01])]
fn an_fp8_weight_is_widened_and_its_scale_applied(#[case] scale_name: Option<&str>, #[case] scales: &[f32]) {
    let name = "decoder.conv_out.weight";
    let (_, shape, bytes) = &Tensors::of("sd").0[name];
    // An E5M2 number is the upper byte of an f16.
    let codes: Vec<u8> = bytes.iter().skip(1).step_by(2).copied().collect();
    let value = |(index, &code)| f16::from_le_bytes([0, code]).to_f32() * scales[index * scales.len() / codes.len()];
    let wide = Tensors::of("sd").with(name, shape, &codes.iter().enumerate().map(value).collect::<Vec<_>>());
    let mut narrow = Tensors::of("sd");
    narrow.0.insert(name.into(), (Dtype::F8_E5M2, shape.clone(), codes.clone()));
    if let Some(scale_name) = scale_name {
        narrow = narrow.with(scale_name, &[scales.len()], scales);
    }
    assert_eq!(picture(&narrow.model(None).unwrap()).values(), picture(&wide.model(None).unwrap()).values());
}

fn sd3_numbers() -> Scaling {
    Scaling::new(1.5305, 0.0609).unwrap()
}

#[test]
fn a_samplers_latent_is_unscaled_by_the_flag_or_by_the_configs_statistics() {
    let sampled = small_latent(4, LatentRange::Sampler);
    let check = |model: Model, undo: &dyn Fn(usize, f32) -> f32| {
        let values = sampled.values().iter().enumerate().map(|(index, &value)| undo(index / 6, value));
        let expected = decode(&model, &Latent::new(values.collect(), sampled.shape(), LatentRange::Vae).unwrap());
        assert_same_picture(&decode(&model, &sampled), &expected);
    };
    check(Model::open(data("sd")).unwrap().with_scaling(sd3_numbers()), &|_, value| value / 1.5305 + 0.0609);
    let (mean, deviation) = ([1.0, -2.0, 0.5, 0.0], [3.0, 0.5, 1.0, 2.0]);
    let statistics = config("sd", json!({ "latents_mean": mean, "latents_std": deviation, "scaling_factor": 0.5 }));
    let model = Tensors::of("sd").model(Some(&statistics)).unwrap();
    check(model, &|channel, value| value * deviation[channel] / 0.5 + mean[channel]);
}

#[test]
fn a_config_from_before_scales_were_stated_is_stable_diffusions() {
    let mut old = config("sd", json!({}));
    old.as_object_mut().unwrap().remove("scaling_factor").unwrap();
    let models = [Tensors::of("sd").model(Some(&old)), Tensors::of("sd").model(None)].map(Result::unwrap);
    let latent = small_latent(4, LatentRange::Sampler);
    assert_eq!(decode(&models[0], &latent), decode(&models[1].clone().with_scaling(Scaling::SD15), &latent));
}

#[test]
fn a_tiny_decoder_scales_a_full_vaes_latent_and_never_a_samplers() {
    let (plain, sampled) = (Model::open(data("tiny")).unwrap(), small_latent(4, LatentRange::Sampler));
    let (expected, told) = (decode(&plain, &sampled), plain.with_scaling(sd3_numbers()));
    assert_eq!(decode(&told, &sampled).values(), expected.values());
    let full = sampled.values().iter().map(|value| value / 1.5305 + 0.0609).collect();
    assert_same_picture(&decode(&told, &Latent::new(full, sampled.shape(), LatentRange::Vae).unwrap()), &expected);
}

#[test]
fn a_tiny_encoders_latent_is_the_samplers_and_so_is_never_scaled_again() {
    let plain = Model::open(data("tiny")).unwrap();
    let told = plain.clone().with_scaling(Scaling::SDXL);
    let latent = encoding(&told);
    assert_eq!(latent.range(), LatentRange::Sampler);
    assert_eq!(decode(&told, &latent), decode(&plain, &latent));
}
