//! The memory limit, the room that `spill` keeps, and what a full card says.

use roctane::{Error, MemoryLimit};
use rstest::rstest;

use super::*;

const LIMIT: usize = 16 * LAYER;

fn limited(machine: &Machine, allocator: &str) -> Graph {
    graph_of(offloading(machine).allocator(allocator.parse().unwrap()).memory_limit(LIMIT))
}

#[rstest]
fn a_large_card_poses_as_a_small_one(#[values("offload", "spill")] allocator: &str) {
    let (machine, expected) = (support::machine(&["gfx1100"]), resident(0..LAYERS));
    let graph = limited(&machine, allocator);
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    (0..3).for_each(|_| assert_eq!(pass(&graph, &layers).unwrap(), expected));
    let (stats, peak) = (graph.device().memory(), machine.counts().device_memory.peak);
    assert!((LIMIT * 3 / 4..=LIMIT).contains(&peak), "{peak}");
    assert_eq!((stats.limit, stats.peak_on_card), (Some(LIMIT), peak));
}

#[rstest]
fn the_limit_counts_weights_and_every_opening_of_the_gpu(#[values("caching", "direct", "arena")] allocator: &str) {
    let machine = support::machine(&["gfx1100"]);
    let [first, second] = [(); 2].map(|()| limited(&machine, allocator));
    let layers = uploaded(&first, 0..10).unwrap();
    let available = second.device().available().unwrap();
    assert_eq!((available.bytes, available.limit), (6 * LAYER, MemoryLimit::Process));
    let error = second.device().empty(&[6 * LAYER + 1], DType::U8).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { limit: MemoryLimit::Process, .. }), "{error}");
    assert!(error.to_string().contains("ROCTANE_MEMORY_LIMIT"), "{error}");
    second.device().empty(&[6 * LAYER], DType::U8).unwrap();
    drop(layers);
    second.device().empty(&[LIMIT], DType::U8).unwrap();
}

#[test]
fn the_tighter_of_a_budget_and_a_limit_is_the_one_that_is_reported() {
    let options = support::options_on(&support::machine(&["gfx1100"]), 0);
    let graph = graph_of(options.memory_limit(LIMIT).memory_budget(8 * LAYER));
    let available = || graph.device().available().map(|room| (room.bytes / LAYER, room.limit)).unwrap();
    assert_eq!(available(), (8, MemoryLimit::Budget));
    let _layers = uploaded(&graph, 0..10).unwrap();
    assert_eq!(available(), (6, MemoryLimit::Process));
}

#[test]
fn a_card_that_is_full_of_weights_says_how_much_they_hold_and_names_offload() {
    let graph = graph_of(support::options_on(&support::machine(&[CARD]), 0));
    let error = uploaded(&graph, 0..LAYERS).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { weights, .. } if weights == 16 * LAYER), "{error}");
    let message = error.to_string();
    assert!(message.contains("weights hold 1.") && message.contains("ROCTANE_ALLOCATOR=offload"), "{message}");
    let message = graph.device().empty(&[20 * LAYER], DType::U8).unwrap_err().to_string();
    assert!(!message.contains("offload"), "{message}");
}

#[rstest]
#[case(None, 4 * LAYER)]
#[case(Some(7 * LAYER), 7 * LAYER)]
fn spill_keeps_room_on_the_card_for_activations(#[case] budget: Option<usize>, #[case] kept: usize) {
    let options = support::options_on(&support::machine(&[CARD]), 0).allocator(AllocatorKind::Spill);
    let graph = graph_of(budget.into_iter().fold(options, DeviceOptions::memory_budget));
    let _layers = uploaded(&graph, 0..LAYERS).unwrap();
    let before = graph.device().memory();
    assert_eq!((before.resident, before.resident + before.spilled), (15 * LAYER - kept, LAYERS * LAYER));
    let _activations = graph.device().empty(&[kept], DType::U8).unwrap();
    assert_eq!(graph.device().memory().spilled, before.spilled);
}
