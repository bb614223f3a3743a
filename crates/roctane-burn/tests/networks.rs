//! Roctane's own networks on Burn's tensors, as an app's window uses them.

use std::ops::ControlFlow;

use burn::prelude::*;
use burn::tensor::DType;
use roctane_burn::{Decoder, Encoder, LatentRange, Model, Options, Precision, Progress, Upscaler, UpscalerModel};

use crate::support::{device, error, path, values};

fn data<const D: usize>(name: &str) -> Tensor<D> {
    let file = roctane::WeightFile::open(path(&format!("tests/data/{name}.safetensors"))).unwrap();
    let name = file.names().next().unwrap();
    let values: Vec<_> = file.read(name).unwrap().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    Tensor::from_data(TensorData::new(values, file.info(name).unwrap().shape().to_vec()), (&device(), DType::F32))
}

fn model(name: &str) -> Model {
    Model::open(path(&format!("tests/data/{name}"))).unwrap()
}

fn in_f32() -> Options<'static> {
    Options::new().precision(Precision::F32)
}

#[test]
fn a_decode_is_planned_cancelled_and_followed_to_its_end() {
    let (decoder, latents) = (Decoder::load(&device(), &model("sd"), in_f32()).unwrap(), data::<4>("odd-batch.latent"));
    let midway = |step: Progress| if step.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(decoder.decode_with_progress(latents.clone(), LatentRange::Vae, midway).unwrap_err().is_cancelled());

    let mut steps = Vec::new();
    let follow = |step: Progress| {
        steps.push(step.done as f64 / step.total as f64);
        ControlFlow::Continue(())
    };
    let (images, report) = decoder.decode_with_progress(latents.clone(), LatentRange::Vae, follow).unwrap();
    assert!(steps.len() > 3 && steps.is_sorted() && steps.last() == Some(&1.0), "{steps:?}");
    assert!(error(&values(images), &values(data::<4>("odd-batch.expected"))) <= 1e-4);

    assert_eq!(decoder.plan(&latents.dims(), None).unwrap().flop, report.flop);
    let refusal = decoder.plan(&latents.dims(), Some(1024)).unwrap_err();
    assert!(refusal.to_string().contains("smallest tiles") && !refusal.is_cancelled(), "{refusal}");
}

#[test]
fn an_encoder_gives_either_range() {
    let encoder = Encoder::load(&device(), &model("flux-encoder"), in_f32()).unwrap();
    let (images, expected) = (data::<4>("encode-flux.image"), values(data::<4>("encode-flux.expected")));
    let scaled: Vec<_> = expected.iter().map(|value| (value - 0.1159) * 0.3611).collect();
    for (range, expected) in [(LatentRange::Vae, expected), (LatentRange::Sampler, scaled)] {
        let (latents, report) = encoder.encode(images.clone(), range).unwrap();
        assert!(error(&values(latents), &expected) <= 1e-4);
        assert_eq!(encoder.plan(&images.dims(), None).unwrap().flop, report.flop);
    }
    assert!(
        encoder.encode_with_progress(images, LatentRange::Vae, |_| ControlFlow::Break(())).unwrap_err().is_cancelled()
    );
}

#[test]
fn a_preview_is_rounded_bytes_with_their_channels_last() {
    let preview =
        Decoder::load(&device(), &model("tiny"), in_f32()).unwrap().preview(data::<4>("tiny.latent")).unwrap();
    let expected = (data::<4>("tiny.expected").clamp(-1.0, 1.0) * 127.5 + 127.5).permute([0, 2, 3, 1]);
    assert_eq!((preview.dtype(), preview.dims()), (DType::U8, expected.dims()));
    let bytes = preview.into_data();
    assert!(bytes.as_bytes().iter().zip(values(expected)).all(|(&byte, level)| (f64::from(byte) - level).abs() < 0.52));
}

#[test]
fn a_video_vae_takes_clips_and_streams_frames() {
    let (model, go_on) = (model("video/small"), |_| ControlFlow::Continue(()));
    let decoder = Decoder::load(&device(), &model, in_f32()).unwrap();
    let (latents, clip) = (data::<5>("video/small.latent"), data::<5>("video/small.image"));
    let (decoded, _) = decoder.decode_with_progress(latents.clone(), LatentRange::Vae, go_on).unwrap();
    assert!(error(&values(decoded), &values(clip.clone())) <= 1e-4);
    let (encoded, _) =
        Encoder::load(&device(), &model, in_f32()).unwrap().encode(clip.clone(), LatentRange::Vae).unwrap();
    assert!(error(&values(encoded), &values(data::<5>("video/small.encoded"))) <= 1e-4);

    let mut streamed = Vec::new();
    let sink = |frames: roctane_burn::Image| {
        streamed.extend(frames.values().iter().copied().map(f64::from));
        Ok(())
    };
    decoder.decode_frames(latents, LatentRange::Vae, sink, go_on).unwrap();
    assert!(error(&streamed, &values(clip.swap_dims(1, 2))) <= 1e-4);
}

#[test]
fn an_upscaler_enlarges_a_tensor_as_spandrel_does() {
    let model = UpscalerModel::open(path("tests/data/srvgg/model.safetensors")).unwrap();
    let (upscaler, images) = (Upscaler::load(&device(), &model, in_f32()).unwrap(), data::<4>("srvgg/input"));
    let (large, report) = upscaler.upscale(images.clone(), |_| ControlFlow::Continue(())).unwrap();
    assert!(error(&values(large.clamp(-1.0, 1.0)), &values(data::<4>("srvgg/expected"))) <= 1e-4);
    assert_eq!(upscaler.plan(images.dims(), None).unwrap().flop, report.flop);
    assert!(upscaler.upscale(images, |_| ControlFlow::Break(())).unwrap_err().is_cancelled());
}
