//! Tuning, and the file that it keeps.

use std::path::Path;

use roctane::ConvAlgorithm::{Builtin, Im2col, Vendor};
use roctane::{DType, Device, Error, Result, Tuned};
use roctane_sim::Machine;
use serde_json::{Value, json};

use super::{Layer, radeon, ran};
use crate::files::mutations;
use crate::support;

fn open(machine: &Machine, file: &Path) -> (Device, Layer) {
    let device = Device::open(support::options_on(machine, 0).tuning_file(file)).unwrap();
    let layer = Layer::new(&device, DType::F32, 4);
    (device, layer)
}

fn tune((device, layer): &(Device, Layer)) -> Result<Vec<Tuned>> {
    let mut all = Vec::new();
    device.tune(|| layer.convolve(device).and(layer.convolve(device)), |tuned| all.push(tuned.clone())).map(|_| all)
}

fn read(file: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

/// Which algorithm is fastest on the simulator is chance, so the winner is written by hand.
fn crown(file: &Path, winner: Value) {
    let mut contents = read(file);
    let chips = contents["chips"].as_object_mut().unwrap().values_mut();
    chips.flat_map(|table| table.as_object_mut().unwrap().values_mut()).for_each(|winners| *winners = json!([winner]));
    std::fs::write(file, contents.to_string()).unwrap();
}

#[test]
fn every_candidate_is_timed_and_auto_then_takes_the_winner_here_and_in_a_later_process() {
    let (machine, folder) = (radeon().build(), tempfile::tempdir().unwrap());
    let file = folder.path().join("new/tuning.json");
    let tuner = open(&machine, &file);
    let plan = tuner.0.plan(|device| tuner.1.convolve(device)).unwrap();
    let [tuned] = &tune(&tuner).unwrap()[..] else { panic!("one shape ran twice") };
    assert!(!plan.is_current(&tuner.0));

    let time = |algorithm| tuned.seconds[&algorithm].clone().unwrap();
    assert!([Builtin, Vendor, Im2col].iter().all(|&other| time(tuned.winner) * 0.95 <= time(other)), "{tuned:?}");
    let launches =
        ["miopen_winograd", "miopen_gemm", "rocblas_gemm", "naive_conv"].map(|k| machine.counts().kernel(k).launches);
    assert_eq!(launches.map(|count| count > 0), [true, true, true, false]);
    for (device, layer) in [tuner, open(&machine, &file)] {
        let used = layer.check(&device);
        assert!(used.algorithm == tuned.winner && used.reason.starts_with("tuning"), "{used:?}");
        assert!(!Layer::new(&device, DType::F32, 5).check(&device).reason.starts_with("tuning"));
    }
}

#[test]
fn a_winner_counts_only_on_its_chip_and_with_its_version_of_the_library() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tuning.json");
    tune(&open(&radeon().build(), &file)).unwrap();
    crown(&file, json!({ "algorithm": "vendor", "engine": "MIOpen 3.4.0", "solution": 91 }));
    let auto = |machine: &Machine| {
        let (device, layer) = open(machine, &file);
        layer.check(&device)
    };

    let upgraded = radeon().miopen_version([3, 5, 0]).build();
    for machine in [&upgraded, &radeon().without_miopen().build(), &radeon().naive_miopen().build()] {
        let used = auto(machine);
        assert!(used.algorithm == Builtin && used.reason.contains("MIOpen"), "{used:?}");
    }
    assert_eq!(auto(&support::machine(&["gfx1101"])).algorithm, Builtin);

    // Tuning for another chip or library keeps what was there.
    tune(&open(&support::machine(&["gfx1101"]), &file)).unwrap();
    tune(&open(&radeon().without_rocblas().build(), &file)).unwrap();
    assert_eq!(read(&file)["chips"].as_object().unwrap().len(), 2);
    let machine = radeon().build();
    assert_eq!((auto(&machine).algorithm, ran(&machine)), (Vendor, [1, 0, 0]));
    assert_eq!(machine.counts().kernel("miopen_gemm").launches, 1);
}

#[test]
fn an_algorithm_that_cannot_run_loses_with_its_reason() {
    let folder = tempfile::tempdir().unwrap();
    let tuned = tune(&open(&radeon().naive_miopen().build(), &folder.path().join("tuning.json"))).unwrap();
    assert!(tuned[0].winner != Vendor && tuned[0].seconds[&Vendor].as_ref().is_err_and(|why| why.contains("naive")));
}

#[test]
fn a_file_that_is_damaged_newer_or_another_s_is_ignored_by_auto_and_never_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("tuning.json");
    for (text, expected) in
        [(r#"{"version": 1, "chi"#, "damaged"), (r#"{"version": 2}"#, "version 2"), ("notes", "no tuning file")]
    {
        std::fs::write(&file, text).unwrap();
        let machine = radeon().build();
        let tuner = open(&machine, &file);
        let error = tune(&tuner).unwrap_err();
        assert!(matches!(error, Error::InvalidFile { .. }) && error.to_string().contains(expected), "{error}");
        assert_eq!((ran(&machine), std::fs::read_to_string(&file).unwrap().as_str()), ([0; 3], text));
        assert_eq!(tuner.1.check(&tuner.0).algorithm, Builtin);
    }
    assert!(
        tune(&open(&radeon().build(), &file.join("inside"))).unwrap_err().to_string().contains("cannot be written")
    );
}

#[test]
fn whatever_a_mutated_file_holds_auto_convolves_rightly() {
    let (machine, folder) = (radeon().build(), tempfile::tempdir().unwrap());
    let file = folder.path().join("tuning.json");
    tune(&open(&machine, &file)).unwrap();
    crown(&file, json!({ "algorithm": "vendor", "engine": "MIOpen 3.4.0", "solution": 91 }));
    mutations::feed(&file, usize::MAX, 60, || {
        let (device, layer) = open(&machine, &file);
        layer.check(&device);
        // Only tuning reports a fault in the file, which it reads before it finds that there is nothing to tune.
        match device.tune(|| device.synchronize(), |_| {}) {
            Err(error @ Error::InvalidFile { .. }) => Err(error),
            _ => Ok(()),
        }
    });
}

#[test]
fn a_job_with_no_convolution_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (device, _) = open(&radeon().build(), &folder.path().join("tuning.json"));
    assert!(device.tune(|| device.synchronize(), |_| {}).unwrap_err().to_string().contains("no convolution"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
