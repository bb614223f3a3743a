//! Roctane's own networks on Candle's tensors, as an app's window uses them.

use std::ops::ControlFlow;

use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use roctane_candle::{
    Decoder, Encoder, LatentRange, Model, Options, Precision, Progress, Upscaler, UpscalerModel, is_cancelled,
};

use crate::support::{assert_close, device, path};

fn data(name: &str, device: &Device) -> Result<Tensor> {
    Ok(safetensors::load(path(&format!("tests/data/{name}.safetensors")), device)?.into_values().next().unwrap())
}

fn model(name: &str) -> Model {
    Model::open(path(&format!("tests/data/{name}"))).unwrap()
}

fn in_f32() -> Options<'static> {
    Options::new().precision(Precision::F32)
}

#[test]
fn a_decode_is_planned_cancelled_and_followed_to_its_end() -> Result<()> {
    let device = device();
    let (decoder, latents) = (Decoder::load(&device, &model("sd"), in_f32())?, data("odd-batch.latent", &device)?);
    let midway = |step: Progress| if step.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(is_cancelled(&decoder.decode_with_progress(&latents, LatentRange::Vae, midway).unwrap_err()));

    let mut steps = Vec::new();
    let (images, report) = decoder.decode_with_progress(&latents, LatentRange::Vae, |step| {
        steps.push(step.done as f64 / step.total as f64);
        ControlFlow::Continue(())
    })?;
    assert!(steps.len() > 3 && steps.is_sorted() && steps.last() == Some(&1.0), "{steps:?}");
    assert_close(&images, &data("odd-batch.expected", &Device::Cpu)?, 1e-4);

    let plan = decoder.plan(latents.dims(), None)?;
    assert_eq!((plan.tiles, plan.flop), (report.tiles, report.flop));
    let refusal = decoder.plan(latents.dims(), Some(1024)).unwrap_err();
    assert!(refusal.to_string().contains("smallest tiles") && !is_cancelled(&refusal), "{refusal}");
    Ok(())
}

#[test]
fn an_encoder_gives_either_range() -> Result<()> {
    let device = device();
    let encoder = Encoder::load(&device, &model("flux-encoder"), in_f32())?;
    let (images, expected) = (data("encode-flux.image", &device)?, data("encode-flux.expected", &Device::Cpu)?);
    assert_close(&encoder.forward(&images)?, &expected, 1e-4);
    let (latents, report) = encoder.encode(&images, LatentRange::Sampler)?;
    assert_close(&latents, &((expected - 0.1159)? * 0.3611)?, 1e-4);
    assert_eq!(encoder.plan(images.dims(), None)?.flop, report.flop);
    assert!(is_cancelled(
        &encoder.encode_with_progress(&images, LatentRange::Vae, |_| ControlFlow::Break(())).unwrap_err()
    ));
    Ok(())
}

#[test]
fn a_preview_is_rounded_bytes_with_their_channels_last() -> Result<()> {
    let device = device();
    let preview = Decoder::load(&device, &model("tiny"), in_f32())?.preview(&data("tiny.latent", &device)?)?;
    let expected =
        data("tiny.expected", &Device::Cpu)?.clamp(-1.0, 1.0)?.affine(127.5, 127.5)?.permute((0, 2, 3, 1))?;
    assert!(preview.dtype() == DType::U8 && preview.device().same_device(&device));
    let levels = (preview.to_device(&Device::Cpu)?.to_dtype(DType::F32)? - expected)?.abs()?.max_all()?;
    assert!(levels.to_scalar::<f32>()? < 0.52);
    Ok(())
}

#[test]
fn a_video_vae_takes_clips_and_stills_and_streams_frames() -> Result<()> {
    let (device, model) = (device(), model("video/small"));
    let (decoder, encoder) = (Decoder::load(&device, &model, in_f32())?, Encoder::load(&device, &model, in_f32())?);
    let (latents, clip) = (data("video/small.latent", &device)?, data("video/small.image", &device)?);
    assert_close(&decoder.forward(&latents)?, &clip, 1e-4);
    assert_close(&encoder.forward(&clip)?, &data("video/small.encoded", &device)?, 1e-4);
    let first = |clips: &Tensor| clips.narrow(2, 0, 1)?.squeeze(2);
    assert_close(&decoder.forward(&first(&latents)?)?, &first(&clip)?, 1e-4);
    let (scaled, _) = encoder.encode(&clip, LatentRange::Sampler)?;
    assert_close(&decoder.decode(&scaled, LatentRange::Sampler)?.0, &decoder.forward(&encoder.forward(&clip)?)?, 1e-4);

    let mut values = Vec::new();
    let sink = |frames: roctane_candle::Image| {
        values.extend_from_slice(frames.values());
        Ok(())
    };
    let report = decoder.decode_frames(&latents, LatentRange::Vae, sink, |_| ControlFlow::Continue(()))?;
    assert_close(&Tensor::from_vec(values, (1, 5, 3, 8, 16), &Device::Cpu)?, &clip.transpose(1, 2)?, 1e-4);
    assert_eq!(decoder.plan(latents.dims(), None)?.flop, report.flop);
    Ok(())
}

#[test]
fn an_upscaler_enlarges_a_tensor_as_spandrel_does() -> Result<()> {
    let (device, model) = (device(), UpscalerModel::open(path("tests/data/srvgg/model.safetensors")).unwrap());
    let (upscaler, images) = (Upscaler::load(&device, &model, in_f32())?, data("srvgg/input", &device)?);
    assert_close(&upscaler.forward(&images)?.clamp(-1.0, 1.0)?, &data("srvgg/expected", &device)?, 1e-4);
    assert!(is_cancelled(&upscaler.upscale(&images, |_| ControlFlow::Break(())).unwrap_err()));
    assert_eq!(upscaler.plan(images.dims4()?.into(), None)?.tiles, 1);
    Ok(())
}
