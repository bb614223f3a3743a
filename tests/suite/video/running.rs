//! Frames as they finish, progress, cancelling and overflow.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;

use roctane::{DType, Device};
use roctane_vae::{Error, Image, LatentRange, Options, Precision, Progress, VideoDecoder, VideoLatent};

use super::{Case, Clips, ROUNDING, decode, go_on, seeded_latent, single};
use crate::support;

#[test]
fn frames_come_while_the_run_goes_on_and_progress_rises_to_its_total() {
    let (model, machine) = (Case::named("wan21").model(), support::machine(&["gfx1100"]));
    let decoder = VideoDecoder::load(&support::device_on(&machine), &model, single()).unwrap();
    let (mut launches, mut shares) = (Vec::new(), Vec::new());
    let sink = |_| {
        launches.push(machine.counts().kernel("conv").launches);
        Ok(())
    };
    let progress = |progress: Progress| {
        shares.push(progress.done as f64 / progress.total as f64);
        ControlFlow::Continue(())
    };
    decoder.decode(&seeded_latent([1, 16, 17, 1, 1]), sink, progress).unwrap();
    assert!(launches.is_sorted() && launches[0] * 4 < launches[launches.len() - 1], "{launches:?}");
    assert!(
        shares.len() > 3 && shares.is_sorted() && (shares[0], shares[shares.len() - 1]) == (0.0, 1.0),
        "{shares:?}"
    );
}

#[test]
fn a_break_or_the_sinks_error_ends_the_run_and_frees_its_memory() {
    let (case, machine) = (Case::named("wan21"), support::machine(&["gfx1100"]));
    let device = support::device_on(&machine);
    let (decoder, latent) =
        (VideoDecoder::load(&device, &case.model(), single()).unwrap(), seeded_latent([1, 16, 40, 1, 1]));
    let frames = Cell::new(0);
    let count = |image: Image| {
        frames.set(frames.get() + image.shape()[0]);
        Ok(())
    };
    let stop = |progress: Progress| if progress.done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(matches!(decoder.decode(&latent, count, stop), Err(Error::Cancelled)));
    assert!((1..60).contains(&frames.get()) && device.memory().in_use == 0, "{frames:?}");
    let full = decoder.decode(&latent, |_| Err(Error::Input("the disk is full".into())), go_on);
    assert_eq!((full.unwrap_err().to_string().as_str(), device.memory().in_use), ("the disk is full", 0));
    drop((decoder, device));
    support::assert_clean(&machine);
}

#[test]
fn an_overflow_late_in_a_clip_is_mended_in_f32_and_no_frame_comes_twice() {
    let (model, device, shape) = (Case::named("wan21").model(), support::sim("gfx1030"), [1, 16, 3, 1, 2]);
    let loud = |(index, value): (usize, &f32)| if index % 6 >= 4 { value * 1e6 } else { *value };
    let latent =
        VideoLatent::new(seeded_latent(shape).values().iter().enumerate().map(loud).collect(), shape, LatentRange::Vae);
    let (latent, images) = (latent.unwrap(), RefCell::new(Vec::new()));
    let sink = |image| {
        images.borrow_mut().push(image);
        Ok(())
    };
    let half = VideoDecoder::load(&device, &model, Options::new().precision(Precision::F16)).unwrap();
    assert!(matches!(half.decode(&latent, sink, go_on), Err(Error::Overflow { dtype: DType::F16, .. })));
    assert!(!images.take().is_empty(), "the first frame does not overflow");

    let expected = decode(&device, &model, single(), &latent).unwrap().0;
    let (mended, report) = decode(&device, &model, Options::new(), &latent).unwrap();
    assert_eq!(report.dtype, DType::F32);
    mended.assert_near(&expected, 1e-2);
    let on_device = |device: &Device, values: &[f32]| {
        let tensor = device.tensor_from_slice(values, &shape).unwrap();
        VideoDecoder::load(device, &model, Options::new()).unwrap().decode_tensor(&tensor, LatentRange::Vae, go_on)
    };
    let values = on_device(&device, latent.values()).unwrap().0.to_vec().unwrap();
    Clips { values, ..mended }.assert_near(&expected, ROUNDING);
    let error = on_device(&device, &[f32::NAN; 96]).unwrap_err();
    assert!(error.to_string().contains("the latent holds NaN"), "{error}");
}
