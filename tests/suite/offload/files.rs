//! Loading in batches, the cap on pinned memory, and files that change.

use std::time::{Duration, SystemTime};

use roctane::Error;
use rstest::rstest;

use super::*;

/// Rewrites a file with other values of the same length.
fn overwrite(file: &NamedTempFile) {
    let mut bytes = std::fs::read(file).unwrap();
    let start = bytes.len() - LAYERS * LAYER;
    bytes[start..].fill(0);
    std::fs::write(file, bytes).unwrap();
    file.as_file().set_modified(SystemTime::now() + Duration::from_secs(5)).unwrap();
}

#[track_caller]
fn assert_changed<T: std::fmt::Debug>(outcome: Result<T>) {
    assert!(matches!(&outcome, Err(Error::InvalidFile { problem, .. }) if problem.contains("changed")), "{outcome:?}");
}

#[rstest]
fn beyond_the_cap_weights_come_through_the_staging_pool(
    #[values(0, 4 * LAYER)] cap: usize,
    #[values(false, true)] from_file: bool,
) {
    let (machine, file, expected) = (support::machine(&[CARD]), saved(0..LAYERS), resident(0..LAYERS));
    let graph = graph_of(offloading(&machine).pinned_weights(cap).pinned_budget(128 * KIB));
    let layers = if from_file { loaded(&graph, &file, 0..LAYERS) } else { uploaded(&graph, 0..LAYERS) }.unwrap();
    let run = |passes| (0..passes).for_each(|_| assert_eq!(pass(&graph, &layers).unwrap(), expected));
    run(2);
    let calls = allocations(&machine);
    run(2);
    assert_eq!((graph.device().memory().pinned_weights, allocations(&machine)), (cap, calls));
    assert_eq!(machine.counts().pinned_memory.peak, cap + 128 * KIB);
}

#[test]
fn a_driver_that_pins_little_is_not_asked_again_at_each_pass() {
    let machine = Machine::builder().device(CARD.parse().unwrap()).pinned_limit(128 * KIB + 3 * LAYER).build();
    let (graph, expected) = (graph_of(offloading(&machine).pinned_budget(128 * KIB)), resident(0..LAYERS));
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    let run = || (0..2).for_each(|_| assert_eq!(pass(&graph, &layers).unwrap(), expected));
    run();
    let calls = allocations(&machine);
    run();
    assert_eq!((graph.device().memory().pinned_weights, allocations(&machine)), (3 * LAYER, calls));
}

#[test]
fn the_model_that_repeats_takes_the_pinned_memory_of_an_idle_one() {
    let machine = support::machine(&[CARD]);
    let (graph, file) = (graph_of(offloading(&machine).pinned_weights(12 * LAYER)), saved(0..LAYERS));
    let (idle, layers) = (uploaded(&graph, 30..60).unwrap(), loaded(&graph, &file, 0..LAYERS).unwrap());
    (0..2).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    // Only weights that are pinned or resident can do without their file.
    overwrite(&file);
    assert_eq!(pass(&graph, &layers).unwrap(), resident(0..LAYERS));
    assert_eq!(pass(&graph, &idle).unwrap(), resident(30..60));
}

#[test]
fn a_file_that_changes_fails_the_weights_that_are_in_it_and_no_others() {
    let (machine, file) = (support::machine(&[CARD]), saved(0..LAYERS));
    let graph = graph_of(offloading(&machine).pinned_weights(0));
    let layers = loaded(&graph, &file, 0..LAYERS).unwrap();
    (0..2).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    let on_card = graph.device().memory().resident / LAYER;
    overwrite(&file);
    assert_changed(pass(&graph, &layers));

    let (others, expected) = (uploaded(&graph, 30..50).unwrap(), resident(30..50));
    (0..3).for_each(|_| assert_eq!(pass(&graph, &others).unwrap(), expected));
    let mut saved = 0;
    for (seed, layer) in layers.iter().enumerate() {
        match host(&graph, layer) {
            Ok(values) if values == matrix(seed) => saved += 1,
            failure => assert_changed(failure),
        }
    }
    assert_eq!(saved, on_card, "those that were on the card left it for the host");
}

#[test]
fn a_file_may_be_deleted_and_one_in_memory_is_not_relied_on() {
    let ((_, graph), expected) = (small_card(), resident(0..LAYERS));
    let layers = loaded(&graph, &saved(0..LAYERS), 0..LAYERS).unwrap();
    assert_eq!(pass(&graph, &layers).unwrap(), expected);

    let bytes = std::sync::Arc::new(file_bytes(0..LAYERS));
    let file = WeightFile::from_shared("memory", bytes.clone()).unwrap();
    let layers: Vec<_> = (0..LAYERS).map(|seed| graph.load(&file, &seed.to_string()).unwrap()).collect();
    drop(file);
    assert_eq!(std::sync::Arc::strong_count(&bytes), 1);
    assert_eq!(pass(&graph, &layers).unwrap(), expected);
}

#[test]
fn tensors_that_are_asked_for_one_by_one_are_read_together_and_once() {
    let (machine, path) = (support::machine(&["gfx1100"]), saved(0..LAYERS));
    let (graph, file) = (graph_of(support::options_on(&machine, 0)), WeightFile::open(&path).unwrap());
    let mut layers = Vec::new();
    let ask = || layers.extend((0..LAYERS).map(|seed| graph.load(&file, &seed.to_string()).unwrap()));
    assert_eq!(uploads(&machine, ask), 0);
    assert!(matches!(graph.load(&file, "absent"), Err(Error::MissingTensor { .. })));
    assert_eq!(uploads(&machine, || assert!(host(&graph, &layers[3]).unwrap() == matrix(3))), LAYERS * LAYER);
    assert_eq!(uploads(&machine, || graph.finish_loading().unwrap()), 0);
    assert_eq!(machine.counts().device_memory.peak, LAYERS * LAYER);
    overwrite(&path);
    assert_eq!(pass(&graph, &layers).unwrap(), resident(0..LAYERS));
    assert_changed(graph.load(&file, "0"));
}

#[test]
fn a_batch_that_fails_spoils_only_the_tensors_of_the_file_that_changed() {
    let (graph, paths) = (large_card(), [saved(0..LAYERS), saved(0..1)]);
    let [spoilt, sound] = paths.each_ref().map(|path| graph.load(&WeightFile::open(path).unwrap(), "0").unwrap());
    overwrite(&paths[0]);
    assert_changed(graph.synchronize());
    assert_changed(host(&graph, &spoilt));
    assert!(host(&graph, &sound).unwrap() == matrix(0));
}
