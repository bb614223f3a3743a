//! Bad clips, latents and files get errors with their numbers.

use roctane_vae::{Latent, LatentRange, Model, Result, Scaling, VideoEncoder, VideoLatent};

use super::{Case, Clips, go_on, open, seeded_latent, single};
use crate::support;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn frame_counts_and_latents_that_a_model_cannot_take_are_refused() {
    let [wan, qwen] = ["wan21", "qwen21"].map(|name| Case::named(name).model());
    assert_eq!((wan.temporal_factor(), wan.latent_frames(81).unwrap(), wan.image_channels()), (4, 21, 3));
    assert_eq!((qwen.temporal_factor(), qwen.spatial_factor(), qwen.image_channels()), (1, 16, 4));
    assert_refused(wan.encoded_clip_shape([1, 3, 80, 16, 16]), &["80 frames", "4n + 1", "77", "81"]);
    assert_refused(wan.encoded_clip_shape([1, 3, 0, 16, 16]), &["empty axis"]);
    assert_refused(wan.encoded_clip_shape([1, 3, 5, 4, 16]), &["16x4", "8x8"]);
    assert_refused(wan.encoded_clip_shape([1, 3, usize::MAX, 16, 16]), &["limits"]);
    assert_refused(wan.decoded_clip_shape(&seeded_latent([1, 48, 2, 2, 2])), &["48 channels", "Wan 2.1", "takes 16"]);
    let scaled = VideoLatent::new(vec![0.0; 16], [1, 16, 1, 1, 1], LatentRange::Sampler).unwrap();
    assert_refused(wan.clone().with_scaling(Scaling::FLUX1).decoded_clip_shape(&scaled), &["an image model's", "Wan"]);
    let (folder, stills) =
        (tempfile::tempdir().unwrap(), Latent::new(vec![0.0; 256], [16, 16, 1, 1], LatentRange::Vae));
    let file = folder.path().join("four axes.safetensors");
    stills.unwrap().write(&file).unwrap();
    assert_refused(wan.decoded_clip_shape(&VideoLatent::read(file, LatentRange::Vae).unwrap()), &["all five axes"]);
    assert_refused(qwen.decoded_clip_shape(&seeded_latent([1, 64, 2, 1, 1])), &["2 frames", "only stills"]);
    let still = Model::open(support::data("flux")).unwrap();
    assert_refused(still.decoded_clip_shape(&seeded_latent([1, 16, 1, 2, 2])), &["four axes"]);

    let (encoder, other) =
        (VideoEncoder::load(&support::device(), &wan, single()).unwrap(), Clips::seeded([1, 3, 5, 8, 16]));
    let outcome = encoder.encode([1, 3, 5, 8, 8], |clip, frames| other.frames(clip, frames), go_on);
    assert_refused(outcome, &["the source gave", "[1, 3, 8, 16]"]);
}

#[test]
fn incomplete_weights_and_a_config_that_disagrees_are_refused() {
    let case = Case::named("wan21");
    let without = |part: &str, config: Option<&str>| {
        open(&case.tensors(false).into_iter().filter(|(name, ..)| !name.contains(part)).collect::<Vec<_>>(), config)
    };
    let config = case.list["config"].to_string();
    assert_refused(without("up_blocks.1.resnets.0.norm2", None), &["up_blocks.1.resnets.0.norm2.gamma is missing"]);
    assert_refused(without("up_blocks.3.resnets.2", None), &["[3, 3, 3, 2] resnets"]);
    assert_refused(without("up_blocks.0.upsamplers", None), &["incomplete"]);
    assert_refused(
        without("time_conv", Some(r#"{"temperal_downsample": [false, true, true]}"#)),
        &["temperal_downsample"],
    );
    for (class, named) in [("AutoencoderDC", "DC-AE"), ("VQModel", "VQModel")] {
        assert_refused(without("?", Some(&config.replace("AutoencoderKLWan", class))), &[named]);
    }
    assert_refused(without("up_blocks.0.upsamplers.0.time_conv", None), &["`time_conv`", "by 2, not 4"]);
    assert_refused(without("?", Some(r#"{"patch_size": 2}"#)), &["3 channels", "2x2"]);
    assert_refused(without("?", Some(r#"{"latents_mean": [0], "latents_std": [1]}"#)), &["16 values"]);
}
