//! Finding, recognising and refusing models, all without a device.

use std::fs;

use roctane_vae::{Error, Image, LatentRange, Model, Scaling};
use rstest::rstest;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{Tensors, WEIGHTS, assert_refused, config, save, small_latent};
use crate::support::data;

const INDEX: &str = "diffusion_pytorch_model.safetensors.index.json";

/// Whether the config was found: only it gives the scale.
fn knows_its_scale(model: &Model) -> bool {
    model.decoded_shape(&small_latent(model.latent_channels(), LatentRange::Sampler)).is_ok()
}

#[rstest]
#[case("sd", 4, 4, true)]
#[case("sd/config.json", 4, 4, true)]
#[case("sd/diffusion_pytorch_model.safetensors", 4, 4, true)]
#[case("flux", 16, 4, true)]
#[case("tiny", 4, 8, true)]
#[case("sharded", 4, 4, true)]
#[case("sharded/diffusion_pytorch_model.safetensors.index.json", 4, 4, true)]
#[case("ldm.safetensors", 4, 4, false)]
#[case("checkpoint.safetensors", 4, 4, false)]
fn the_structure_is_read(#[case] path: &str, #[case] channels: usize, #[case] factor: usize, #[case] scale: bool) {
    let model = Model::open(data(path)).unwrap();
    let shape = model.decoded_shape(&small_latent(channels, LatentRange::Vae)).unwrap();
    assert_eq!(shape, [1, 3, 2 * factor, 3 * factor]);
    assert_eq!((model.latent_channels(), model.spatial_factor(), knows_its_scale(&model)), (channels, factor, scale));
}

#[test]
fn a_pipeline_with_a_variant_name_accents_and_a_windows_config_opens() {
    let root = tempdir().unwrap();
    let pipeline = root.path().join("mes modèles");
    let text =
        format!("\u{feff}{:#}\n", config("sd", json!({ "new_key": [1], "act_fn": null, "layers_per_block": 1.0 })));
    save(pipeline.join("vae/config.json"), text.replace('\n', "\r\n"));
    Tensors::of("sd").save(pipeline.join("vae/diffusion_pytorch_model.fp16.SafeTensors"));
    Tensors::default().with_zeros("unet.weight", &[1]).save(pipeline.join("whole.safetensors"));
    assert!(knows_its_scale(&Model::open(pipeline).unwrap()));
}

#[test]
fn a_config_among_several_vaes_is_not_taken_for_any_of_them() {
    let folder = tempdir().unwrap();
    save(folder.path().join("config.json"), config("sd", json!({})).to_string());
    let first = Tensors::of("sd").save(folder.path().join("a.safetensors"));
    assert!(knows_its_scale(&Model::open(&first).unwrap()));
    Tensors::of("sd").save(folder.path().join("b.safetensors"));
    assert!(!knows_its_scale(&Model::open(&first).unwrap()));
    assert_refused(Model::open(&folder), &["several", "a.safetensors", "b.safetensors"]);
}

#[test]
fn a_lone_file_asks_for_its_scale_only_when_it_matters() {
    let model = Model::open(data("ldm.safetensors")).unwrap();
    assert_refused(model.decoded_shape(&small_latent(4, LatentRange::Sampler)), &["sd15", "sdxl", "--scaling"]);
    assert!(knows_its_scale(&model.with_scaling(Scaling::SDXL)));
}

#[rstest]
#[case("flux", Scaling::SDXL, LatentRange::Sampler)]
#[case("sd", Scaling::FLUX1, LatentRange::Sampler)]
#[case("tiny", Scaling::SD3, LatentRange::Vae)]
fn another_familys_scaling_is_refused(#[case] name: &str, #[case] scaling: Scaling, #[case] range: LatentRange) {
    let model = Model::open(data(name)).unwrap().with_scaling(scaling);
    assert_refused(model.decoded_shape(&small_latent(model.latent_channels(), range)), &["this model's family"]);
}

/// The `sd` model in three shards, of which the second holds the middle block.
fn three_shards() -> TempDir {
    let folder = tempdir().unwrap();
    let whole = Tensors::of("sd");
    let shard = |name: &str| 1 + usize::from(name.contains("mid_block")) + 2 * usize::from(name.contains("up_blocks"));
    let file = |number: usize| format!("model-0000{number}-of-00003.safetensors");
    for number in 1..=3 {
        let part = whole.0.clone().into_iter().filter(|(name, _)| shard(name) == number);
        Tensors(part.collect()).save(folder.path().join(file(number)));
    }
    let map: Value = whole.0.keys().map(|name| (name.clone(), file(shard(name)))).collect();
    save(folder.path().join(INDEX), json!({ "weight_map": map }).to_string());
    folder
}

#[test]
fn a_missing_or_truncated_shard_is_named() {
    let folder = three_shards();
    let name = "model-00002-of-00003.safetensors";
    let shard = folder.path().join(name);
    assert_refused(Model::open(&shard), &[name, "one shard"]);
    let bytes = fs::read(&shard).unwrap();
    fs::write(&shard, &bytes[..bytes.len() - 1]).unwrap();
    assert_refused(Model::open(&folder), &[name, "truncated"]);
    Tensors::default().with_zeros("other", &[1]).save(shard.clone());
    assert_refused(Model::open(&folder), &[name, "lacks it"]);
    fs::remove_file(&shard).unwrap();
    assert_refused(Model::open(&folder), &[name, "missing"]);
}

#[test]
fn a_file_that_the_index_does_not_list_is_ignored() {
    let folder = three_shards();
    for stray in [WEIGHTS, "model-00001-of-00002.safetensors"] {
        Tensors::of("flux").save(folder.path().join(stray));
    }
    assert_eq!(Model::open(&folder).unwrap().latent_channels(), 4);
}

#[rstest]
fn a_shard_may_not_leave_its_folder(#[values("../a.safetensors", "/a", "..\\a", "C:a", "..", "")] shard: &str) {
    let folder = tempdir().unwrap();
    Tensors::of("sd").save(folder.path().join("a.safetensors"));
    let index = json!({ "weight_map": { "decoder.conv_in.weight": shard } });
    assert_refused(Model::open(save(folder.path().join("in").join(INDEX), index.to_string())), &[INDEX, "own folder"]);
}

#[rstest]
#[case::empty(b"", "empty")]
#[case::lfs(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 334643268\n", "git lfs pull")]
#[case::html(b"<!DOCTYPE html><html><title>404</title></html>", "HTML")]
#[case::zipped_pickle(b"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl", "truncated")]
#[case::pickle(b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "truncated")]
#[case::other_pickle(b"\x80\x04\x95\x02\0\0\0\0\0\0\0}\x94.", "torch.save did not write")]
#[case::absurd_header(b"\0\0\0\0\0\0\0\x7f{}", "limit")]
fn what_stands_in_for_weights_is_named(#[case] bytes: &[u8], #[case] cause: &str) {
    let folder = tempdir().unwrap();
    assert_refused(Model::open(save(folder.path().join("vae.safetensors"), bytes)), &["vae.safetensors", cause]);
}

#[test]
fn every_missing_and_misshapen_tensor_is_named() {
    let broken = Tensors::of("sd")
        .without("decoder.conv_in.weight")
        .without("decoder.up_blocks.2.resnets.1.norm2.bias")
        .with_zeros("decoder.up_blocks.0.resnets.0.conv1.weight", &[48, 64, 3, 3]);
    let message = broken.model(None).unwrap_err().to_string();
    let expected = "decoder.conv_in.weight is missing; decoder.up_blocks.0.resnets.0.conv1.weight has the shape \
                    [48, 64, 3, 3] instead of [64, 64, 3, 3]; decoder.up_blocks.2.resnets.1.norm2.bias is missing";
    assert!(message.ends_with(&format!(": {expected}")), "{message}");
}

#[rstest]
#[case::diffusers(Tensors::of("sd"))]
#[case::ldm(Tensors::read(&data("ldm.safetensors")))]
#[case::old_attention(Tensors::of("sd").renamed(|name| {
    name.replace("to_q", "query").replace("to_k", "key").replace("to_v", "value").replace("to_out.0", "proj_attn")
}))]
#[case::encoder(Tensors::of("sd-encoder"))]
#[case::tiny(Tensors::of("tiny").without("encoder"))]
#[case::tiny_encoder(Tensors::of("tiny").without("decoder"))]
fn any_one_missing_tensor_is_named_as_the_file_spells_it(#[case] whole: Tensors) {
    whole.model(None).unwrap();
    for name in whole.0.keys() {
        assert_refused(whole.clone().without(name).model(None), &[&format!("{name} is missing")]);
    }
}

#[rstest]
#[case("sd", "decoder.up_blocks.1.", "up_blocks.1.resnets.0.norm1.weight is missing")]
#[case("sd", "decoder.up_blocks.2.resnets.1.", "up_blocks.2.resnets.1.conv1.weight is missing")]
#[case("sd", "decoder.mid_block.attentions.", "mid_block_add_attention")]
#[case("sd", "post_quant_conv.", "use_post_quant_conv")]
#[case("tiny", "decoder.layers.8.", "decoder.layers.8.conv.0.weight is missing")]
#[case("tiny", "decoder.layers.9.", "decoder.layers.")]
fn a_missing_module_is_noticed(#[case] model: &str, #[case] module: &str, #[case] cause: &str) {
    assert_refused(Tensors::of(model).without(module).model(Some(&config(model, json!({})))), &[cause]);
}

#[rstest]
#[case("sd", json!({ "act_fn": "gelu" }), "act_fn \"gelu\"")]
#[case("sd", json!({ "up_block_types": ["UpDecoderBlock2D", "AttnUpDecoderBlock2D"] }), "AttnUpDecoderBlock2D")]
#[case("sd", json!({ "_class_name": "VQModel" }), "VQModel")]
#[case("sd", json!({ "latent_channels": 16 }), "latent_channels is 16, but in the weights it is 4")]
#[case("sd", json!({ "block_out_channels": [32, 64] }), "block_out_channels")]
#[case("sd", json!({ "norm_num_groups": 5 }), "5 groups")]
#[case("sd", json!({ "norm_num_groups": 0 }), "0 groups")]
#[case("sd", json!({ "norm_num_groups": "many" }), "bad norm_num_groups")]
#[case("sd", json!({ "scaling_factor": 0 }), "scale must be above zero")]
#[case("sd", json!({ "latents_mean": [0], "latents_std": [1] }), "4 values")]
#[case("tiny", json!({ "upsample_fn": "bilinear" }), "bilinear")]
#[case("tiny", json!({ "act_fn": "silu" }), "only relu")]
fn a_config_that_we_would_get_wrong_is_refused(#[case] model: &str, #[case] changes: Value, #[case] cause: &str) {
    assert_refused(Tensors::of(model).model(Some(&config(model, changes))), &[cause]);
}

#[rstest]
fn a_layer_that_we_would_leave_out_is_refused(
    #[values("decoder.up_blocks.0.attentions.0.to_q.weight", "quantize.embedding.weight")] name: &str,
) {
    assert_refused(Tensors::of("sd").with_zeros(name, &[64, 64]).model(None), &[name, "no known layer"]);
}

#[test]
fn integer_weights_and_block_scales_are_refused() {
    let mut integers = Tensors::of("sd");
    integers.0.get_mut("decoder.conv_out.weight").unwrap().0 = Dtype::I16;
    assert_refused(integers.model(None), &["decoder.conv_out.weight", "I16"]);
    let name = "decoder.conv_in.weight_scale";
    assert_refused(Tensors::of("sd").with_zeros(name, &[2, 2]).model(None), &[name, "1 or 64 scales"]);
}

#[test]
fn a_fault_in_the_encoder_does_not_block_decoding() {
    let model = Tensors::of("tiny").without("encoder.layers.0.bias").model(None).unwrap();
    model.decoded_shape(&small_latent(4, LatentRange::Vae)).unwrap();
    let image = Image::new(vec![0.0; 192], [1, 3, 8, 8]).unwrap();
    assert_refused(model.encoded_shape(&image), &["encoder.layers.0.bias is missing"]);
    assert_refused(Model::open(data("sd")).unwrap().encoded_shape(&image), &["no encoder"]);
}

#[test]
fn an_image_is_encoded_in_whole_latent_pixels() {
    let model = Model::open(data("tiny")).unwrap();
    let shape = |shape: [usize; 4]| model.encoded_shape(&Image::new(vec![0.0; shape.iter().product()], shape)?);
    assert_eq!(shape([2, 3, 15, 33]).unwrap(), [2, 4, 1, 4]);
    assert_refused(shape([1, 3, 7, 33]), &["33x7", "at least 8x8"]);
    assert_refused(shape([1, 4, 8, 8]), &["4 channels", "takes 3"]);
}

#[rstest]
fn a_latent_of_another_family_gives_both_counts(#[values(4, 16, 32)] takes: usize, #[values(true, false)] quant: bool) {
    let mut weights = Tensors::of("flux").with_zeros("decoder.conv_in.weight", &[64, takes, 3, 3]);
    if quant {
        weights = weights.with_zeros("post_quant_conv.weight", &[takes, takes, 1, 1]);
        weights = weights.with_zeros("post_quant_conv.bias", &[takes]);
    }
    let model = weights.model(None).unwrap();
    for (channels, family) in [(4, "SDXL"), (16, "FLUX.1"), (32, "FLUX.2")] {
        let shape = model.decoded_shape(&small_latent(channels, LatentRange::Vae));
        if channels == takes {
            assert_eq!(shape.unwrap(), [1, 3, 8, 12]);
        } else {
            assert!(
                matches!(shape, Err(Error::Channels { latent, model, .. }) if (latent, model) == (channels, takes))
            );
            assert_refused(shape, &[&format!("has {channels} channels"), &format!("takes {takes}"), family]);
        }
    }
}

#[test]
fn a_video_vae_and_a_model_that_is_no_vae_are_refused() {
    let wan = Tensors::default().with_zeros("decoder.conv1.weight", &[8, 16, 3, 3, 3]);
    assert_refused(wan.model(None), &["video VAE", "not supported"]);
    let temporal = Tensors::of("sd").with_zeros("decoder.time_conv_out.weight", &[3, 3, 3, 1, 1]);
    assert_refused(temporal.model(None), &["Stable Video Diffusion", "not supported"]);
    let language = Tensors::default().with_zeros("decoder.layers.0.self_attn.q_proj.weight", &[8, 8]);
    assert_refused(language.model(None), &["no VAE", "q_proj"]);
    assert_refused(Model::open(data("flux.latent.safetensors")), &["no VAE"]);
}

#[test]
fn a_mistyped_path_is_a_missing_file() {
    let missing = Model::open(data("sdd"));
    assert!(matches!(missing, Err(Error::Io { .. })), "{missing:?}");
}
