//! `roctane bench decode`. The times themselves are not tested.

use crate::{Folder, Run};

#[test]
fn each_size_gets_its_own_figures() {
    let report =
        Folder::new().roctane("bench decode --model @sd --size 32x16,8 --batch 2 --runs 1 --dtype f32 --json").json(0);
    let [large, small] = &report["sizes"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_eq!([&large["width"], &large["height"], &small["width"], &report["batch"]], [32, 16, 8, 2]);
    assert!(small["peak_bytes"].as_u64().unwrap() <= large["peak_bytes"].as_u64().unwrap());
    for time in [&report["load_seconds"], &small["first_seconds"], &small["host_to_host_seconds"]] {
        assert!(time.as_f64().unwrap() > 0.0);
    }
}

#[test]
fn the_seeded_stable_diffusion_decoder_runs() {
    let table = Folder::new().roctane("bench decode --size 8 --runs 1 --dtype f32").succeeds().out;
    assert!(table.lines().last().unwrap().starts_with("8x8 "), "{table}");
}

#[test]
fn a_size_that_the_model_cannot_make_is_refused() {
    Folder::new().roctane("bench decode --model @tiny --size 100").fails_with(&["multiples of 8", "100x100"]);
    Folder::new().roctane("bench decode --model @tiny --size 8000000000").fails_with(&["limit"]);
}
