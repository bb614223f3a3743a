//! MiniMax H3's decoder, against diffusers.

use std::ops::ControlFlow;

use roctane::{AllocatorKind, Device, MatmulPolicy};
use roctane_vae::{Error, LatentRange, Options, Precision, Progress, VideoDecoder, VideoEncoder, VideoLatent};
use rstest::rstest;
use serde_json::json;

use super::{Case, Stored, assert_says, decoder};
use crate::support::{self, MIB, device};

#[test]
fn tiles_and_windows_blend_as_in_diffusers_whatever_the_budget() {
    let case = Case::named("h3");
    let model = case.open().unwrap();
    assert_eq!(case.check(&decoder(&device(), &model, Precision::BF16), &case.latent()).tiles, 2);
    case.check_in_least_budget(&model);
}

#[test]
fn a_batch_of_stills_stays_on_the_device_and_runs_on_the_vendors_products() {
    let (case, device) = (Case::named("h3-column"), device().with_matmul_policy(MatmulPolicy::Vendor));
    let latent = device.tensor_from_slice(&case.input, &case.shape()).unwrap();
    let decoder = decoder(&device, &case.open().unwrap(), Precision::F32);
    let (frames, report) = decoder.decode_tensor(&latent, LatentRange::Sampler, |_| ControlFlow::Continue(())).unwrap();
    assert_eq!((frames.shape(), report.tiles), (&[2, 3, 1, 464, 16][..], 3));
    case.check_values(&frames.to_vec::<f32>().unwrap(), &report);
}

#[test]
fn comfys_file_decodes_comfys_latent_which_is_in_the_samplers_range() {
    let case = Case::named("h3-comfy");
    for precision in [Precision::F32, Precision::F16] {
        case.check(&decoder(&device(), &case.open().unwrap(), precision), &case.comfy_latent(&case.input));
    }
}

#[test]
fn the_int8_file_gives_what_comfy_kitchen_widens_it_to() {
    let mut case = Case::named("h3-int8");
    case.check(&decoder(&device(), &case.open().unwrap(), Precision::F32), &case.latent());

    // The same descriptions, in the metadata.
    case.tensors.retain(|tensor| !tensor.name.ends_with("comfy_quant"));
    let texts = case.facts["texts"].as_object().unwrap().iter();
    let layers: serde_json::Map<_, _> =
        texts.map(|(name, text)| (name.replace(".comfy_quant", ""), text.clone())).collect();
    case.facts["metadata"] = json!({ "_quantization_metadata": json!({ "layers": layers }).to_string() });
    case.check(&decoder(&device(), &case.open().unwrap(), Precision::F32), &case.latent());
}

#[test]
fn a_quantisation_that_is_unknown_or_unstated_is_refused() {
    const NAME: &str = "decoder.transformer_blocks.1.ff.w1.comfy_quant";
    for (description, words) in [
        (None, "whether it is rotated (convrot) cannot be told"),
        (Some(json!({ "convrot": true, "per_row": true })), "no comfy_quant gives its format"),
        (Some(json!({ "format": "convrot_w4a4" })), "quantised as \"convrot_w4a4\""),
        (Some(json!({ "format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 32 })), "no power of 4"),
        (Some(json!({ "format": "int8_tensorwise", "params": { "convrot": true } })), "that divides 128"),
    ] {
        let mut case = Case::named("h3-int8");
        case.tensors.retain(|tensor| tensor.name != NAME);
        case.tensors.extend(description.map(|text| Stored::text(NAME, &text)));
        case.assert_refused(words);
    }
}

#[test]
fn files_that_are_not_the_published_kind_are_refused() {
    let sound = Case::named("h3");
    for (key, value, words) in [
        ("clip_length", json!(33), "clip_length of 33, but only 17"),
        ("decoder_num_layers", json!(3), "decoder_num_layers is 3"),
        ("decoder_attention_head_dim", json!(0), "cannot be heads of 0"),
        ("decoder_rope_dim_ratio", json!(0.5), "of which 8 turn"),
    ] {
        let mut case = sound.clone();
        case.facts["config"][key] = value;
        case.assert_refused(words);
    }
    let mut case = sound.clone();
    case.tensors.retain(|tensor| !tensor.name.contains("proj_out"));
    case.assert_refused("decoder.proj_out.weight is missing");
    case.tensors.push(Stored::zeros("decoder.proj_out.weight", &[768, 32]));
    case.assert_refused("a decoder of MiniMax H3's stills");

    let model = sound.open().unwrap();
    assert_says(VideoEncoder::load(&device(), &model, Options::new()), "MiniMax H3's encoder is not supported");
    assert_says(model.decoded_clip_shape(&Case::named("taew21").latent()), "has 16 channels");
    assert_eq!(model.latent_frames(124).unwrap(), 37);
    assert_says(model.latent_frames(125), "124 or 128");
}

#[test]
fn progress_rises_to_its_end_and_a_cancelled_decode_frees_its_memory() {
    let (case, device) = (Case::named("h3-comfy"), device());
    let decoder = decoder(&device, &case.open().unwrap(), Precision::F32);
    let mut steps: Vec<Progress> = Vec::new();
    let record = |step| {
        steps.push(step);
        ControlFlow::Continue(())
    };
    decoder.decode(&case.latent(), |_| Ok(()), record).unwrap();
    assert!(steps.is_sorted_by_key(|step| step.done) && steps.last().is_some_and(|step| step.done == step.total));

    let long = VideoLatent::new(vec![0.5; 24 * 17], [1, 24, 17, 1, 1], LatentRange::Vae).unwrap();
    let stop = |step: Progress| if step.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    let mut frames = 0;
    let count = |image: roctane_vae::Image| {
        frames += image.shape()[0];
        Ok(())
    };
    assert!(matches!(decoder.decode(&long, count, stop), Err(Error::Cancelled)));
    assert!(frames < 56 && device.memory().in_use == 0);
}

#[test]
fn an_overflow_of_f16_is_an_error_and_no_frame() {
    let mut case = Case::named("h3-comfy");
    let bias = case.tensors.iter_mut().find(|tensor| tensor.name.ends_with("0.ff.w1.bias")).unwrap();
    bias.bytes = support::f32_bytes(&vec![300.0; bias.shape[0]]);
    let decoder = decoder(&device(), &case.open().unwrap(), Precision::F16);
    let outcome = decoder.decode(&case.latent(), |_| panic!("a frame came"), |_| ControlFlow::Continue(()));
    assert_says(outcome, "overflowed f16");
}

#[test]
fn a_longer_clip_takes_the_same_memory() {
    let decoder = decoder(&device(), &Case::named("h3").open().unwrap(), Precision::F32);
    let [short, long] = [12, 102].map(|frames| decoder.plan([1, 24, frames, 30, 54], None).unwrap());
    assert_eq!((long.planned_bytes, long.tiles), (short.planned_bytes, 15));
    assert!((long.flop / short.flop - 10.0).abs() < 1e-6);
}

#[rstest]
fn weights_that_do_not_fit_are_streamed_to_the_same_bits(#[values("h3-comfy", "h3-int8")] name: &str) {
    let mut case = Case::named(name);
    let block: Vec<_> = case.tensors.iter().filter(|tensor| tensor.name.contains("blocks.1.")).cloned().collect();
    for (copy, tensor) in (2..12).flat_map(|copy| block.iter().map(move |tensor| (copy, tensor))) {
        case.tensors
            .push(Stored { name: tensor.name.replace("blocks.1.", &format!("blocks.{copy}.")), ..tensor.clone() });
    }
    // A limit counts all that the process holds of a card, so the card is this test's alone.
    let (model, machine) = (case.open().unwrap(), support::machine(&["gfx1100"]));
    let limited = || support::options_on(&machine, 0).memory_limit(12 * MIB);
    let latent = VideoLatent::new(case.input[..24].to_vec(), [1, 24, 1, 1, 1], LatentRange::Vae).unwrap();
    let still = |device: &Device| {
        let mut values = Vec::new();
        let keep = |image: roctane_vae::Image| {
            values.extend_from_slice(image.values());
            Ok(())
        };
        let decoder = VideoDecoder::load(device, &model, Options::new().precision(Precision::F32))?;
        decoder.decode(&latent, keep, |_| ControlFlow::Continue(())).map(|_| values)
    };
    assert_says(still(&Device::open(limited()).unwrap()), "--allocator offload");
    let streaming = Device::open(limited().allocator(AllocatorKind::Offload)).unwrap();
    assert_eq!(still(&streaming).unwrap(), still(&support::sim("gfx1100")).unwrap());
    assert!(streaming.memory().streamed > 2 << 20, "{:?}", streaming.memory());
}
