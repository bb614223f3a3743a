//! A failure of any one driver call (field report 2).

use std::ops::ControlFlow;

use roctane::{Device, WeightFile};
use roctane_sim::Machine;
use roctane_vae::{Decoder, Error, Image, Latent, Model, Options, Precision};
use safetensors::SafeTensors;

use super::seeded_latent;
use crate::support::{self, relative_error};

fn load_and_decode(device: &Device, model: &Model, latent: &Latent) -> roctane_vae::Result<Image> {
    let decoder = Decoder::load(device, model, Options::new().precision(Precision::F32))?;
    Ok(decoder.decode_with_progress(latent, |_| ControlFlow::Continue(()))?.0)
}

/// Runs with the failure that `sabotage` plans. `None` if the run ended before it, and else whether it recovered.
fn survive(machine: &Machine, device: &Device, sample: &Sample, sabotage: impl FnOnce()) -> Option<bool> {
    device.release_cache();
    sabotage();
    let outcome = load_and_decode(device, &sample.model, &sample.latent);
    if machine.cancel_failures() > 0 {
        outcome.unwrap();
        return None;
    }
    let memory = device.memory();
    assert_eq!((memory.in_use, memory.weights), (0, 0));
    match &outcome {
        Ok(image) => assert!(relative_error(image.values(), sample.right.values()) < 1e-5),
        Err(error) => assert!(matches!(error, Error::Runtime(_)), "{error}"),
    }
    Some(outcome.is_ok())
}

struct Sample {
    model: Model,
    latent: Latent,
    right: Image,
}

impl Sample {
    /// The `sd` model with one block in place of its levels, since the time goes with the square of the calls.
    fn new(device: &Device) -> Self {
        let bytes = std::fs::read(support::data("sd/diffusion_pytorch_model.safetensors")).unwrap();
        let mut kept = SafeTensors::deserialize(&bytes).unwrap().tensors();
        kept.retain(|(name, _)| !name.contains("up_blocks") || name.contains("up_blocks.0.resnets.0"));
        // The last layers must have that block's width, so they borrow its weights.
        kept.retain(|(name, _)| !name.contains("conv_norm_out") && !name.contains("conv_out"));
        for (name, view) in kept.clone() {
            let Some(part) = name.strip_prefix("decoder.up_blocks.0.resnets.0.").filter(|part| part.contains('1'))
            else {
                continue;
            };
            kept.push((
                format!("decoder.{}", part.replace("norm1", "conv_norm_out").replace("conv1", "conv_out")),
                view,
            ));
        }
        let file = WeightFile::from_memory("a short VAE", safetensors::serialize(kept, None).unwrap()).unwrap();
        let (model, latent) = (Model::from_weights(file, None).unwrap(), seeded_latent([1, 4, 2, 1]));
        Self { right: load_and_decode(device, &model, &latent).unwrap(), model, latent }
    }
}

#[test]
fn failing_any_driver_call_gives_a_clean_error_or_the_right_picture() {
    let machine = support::machine(&["gfx1100"]);
    let device = support::device_on(&machine);
    let sample = Sample::new(&device);
    let outcomes: Vec<_> =
        (1..).map_while(|nth| survive(&machine, &device, &sample, || machine.fail_call(nth))).collect();
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
    drop(device);
    support::assert_clean(&machine);
}

/// A device makes these calls only once, so each needs a new one.
#[test]
fn a_failure_while_kernels_load_leaves_the_device_able_to_decode() {
    let sample = Sample::new(&support::sim("gfx1100"));
    for call in ["hipModuleLoadData", "hipModuleGetFunction"] {
        let attempt = |nth| {
            let machine = support::machine(&["gfx1100"]);
            let device = support::device_on(&machine);
            let outcome = survive(&machine, &device, &sample, || machine.fail_call_to(call, nth));
            assert_eq!(load_and_decode(&device, &sample.model, &sample.latent).unwrap(), sample.right);
            drop(device);
            support::assert_clean(&machine);
            outcome
        };
        assert!((1..).map_while(attempt).count() > 3, "{call}");
    }
}
