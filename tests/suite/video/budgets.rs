//! Under any budget the result is the whole one's, and memory does not grow with a clip's length.

use roctane::Device;
use roctane_vae::{Padding, Report, Result, VideoDecoder, VideoEncoder};
use rstest::rstest;

use super::{Case, Clips, ROUNDING, budgeted, decode, encode, least_budget, seeded_latent, single};
use crate::support;

/// The driver's own count is the witness.
#[rstest]
#[case("wan21", [1, 16, 7, 3, 2], Padding::Zeros)]
#[case("wan21", [1, 3, 21, 24, 16], Padding::Zeros)]
#[case("wan21", [2, 16, 2, 2, 3], Padding::Circular)]
#[case("wan22", [1, 48, 3, 2, 2], Padding::Reflect)]
#[case("wan22", [1, 3, 9, 48, 32], Padding::Circular)]
#[case("wan21", [1, 16, 1, 10, 7], Padding::Zeros)]
#[case("qwen21", [1, 64, 1, 3, 5], Padding::Zeros)]
#[case("qwen21", [1, 4, 1, 64, 48], Padding::Zeros)]
fn tiles_equal_the_whole_and_the_real_peak_is_the_plan(
    #[case] name: &str,
    #[case] shape: [usize; 5],
    #[case] padding: Padding,
) {
    let model = Case::named(name).model();
    let within = |budget: usize| -> Result<(Clips, Report)> {
        let (machine, options) = (support::machine(&["gfx1100"]), single().padding(padding));
        let device = Device::open(support::options_on(&machine, 0).memory_budget(budget)).unwrap();
        let (result, report) = match shape[1] {
            ..=4 => encode(&device, &model, options, &Clips::seeded(shape))?,
            _ => decode(&device, &model, options, &seeded_latent(shape))?,
        };
        assert_eq!([machine.counts().device_memory.live, device.memory().peak], [report.planned_bytes; 2]);
        assert!(report.planned_bytes <= budget);
        Ok((result, report))
    };
    let (whole, report) = within(1 << 30).unwrap();
    let least = least_budget(within(0));
    assert!(report.tiles == 1 && least < report.planned_bytes / 2, "{least} for {report:?}");
    let tiles = [least, least * 3 / 2].map(|budget| {
        let (tiled, report) = within(budget).unwrap();
        tiled.assert_near(&whole, ROUNDING);
        report.tiles
    });
    assert!(tiles[0] > 1, "{tiles:?}");
}

/// The whole run repeats turns of its plan, and the other repeats windows.
#[test]
fn a_long_clip_is_the_same_in_windows() {
    let (model, latent) = (Case::named("wan21").model(), seeded_latent([1, 16, 22, 1, 1]));
    let (whole, report) = decode(&support::device(), &model, single(), &latent).unwrap();
    decode(&budgeted(report.planned_bytes / 4), &model, single(), &latent).unwrap().0.assert_near(&whole, ROUNDING);
}

#[test]
fn a_clip_ten_times_as_long_takes_the_same_peak_and_ten_times_the_arithmetic() {
    let (model, device) = (Case::named("wan21").model(), support::device());
    let decoder = VideoDecoder::load(&device, &model, single()).unwrap();
    let encoder = VideoEncoder::load(&device, &model, single()).unwrap();
    let decoding = |latents: usize, budget| decoder.plan([1, 16, latents, 6, 8], Some(budget));
    let encoding = |latents: usize, budget| encoder.plan([1, 3, 4 * latents - 3, 48, 64], Some(budget));
    for plan in [&decoding as &dyn Fn(usize, usize) -> Result<Report>, &encoding] {
        let [short, long] = [9, 81].map(|latents| plan(latents, 1 << 30).unwrap());
        assert_eq!(short.planned_bytes, long.planned_bytes);
        assert!((9.0..10.5).contains(&(long.flop / short.flop)), "{short:?} and {long:?}");
        assert_eq!(least_budget(plan(9, 0)), least_budget(plan(81, 0)));
    }
}
