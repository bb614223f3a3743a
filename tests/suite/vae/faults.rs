//! A failure of any one driver call (field report 2).

use std::ops::ControlFlow;

use roctane::Device;
use roctane_sim::Machine;
use roctane_vae::{Decoder, Image, Latent, Model, Options, Precision};

use super::{model, seeded_latent};
use crate::support::{self, relative_error};

fn load_and_decode(device: &Device, model: &Model, latent: &Latent) -> roctane_vae::Result<Image> {
    let decoder = Decoder::load(device, model, Options::new().precision(Precision::F32))?;
    Ok(decoder.decode_with_progress(latent, |_| ControlFlow::Continue(()))?.0)
}

#[test]
fn failing_any_driver_call_gives_a_clean_error_or_the_right_picture() {
    let (model, latent) = (model("sd"), seeded_latent([1, 4, 1, 1]));
    let machine: Machine = support::machine(&["gfx1100"]);
    let device = support::device_on(&machine);
    let right = load_and_decode(&device, &model, &latent).unwrap();
    let (mut errors, mut pictures) = (0, 0);
    for nth in 1.. {
        device.release_cache();
        machine.fail_call(nth);
        let outcome = load_and_decode(&device, &model, &latent);
        if machine.cancel_failures() > 0 {
            outcome.unwrap();
            break;
        }
        match outcome {
            Ok(image) => {
                assert!(relative_error(image.values(), right.values()) < 1e-5, "call {nth}");
                pictures += 1;
            }
            Err(error) => {
                assert!(matches!(error, roctane_vae::Error::Runtime(_)), "call {nth}: {error}");
                errors += 1;
            }
        }
        let memory = device.memory();
        assert_eq!((memory.in_use, memory.weights), (0, 0), "call {nth}");
    }
    assert!(errors > 50 && pictures > 50, "{errors} errors and {pictures} pictures");
    drop(device);
    support::assert_clean(&machine);
}
