//! What stays on the card, and what happens to a streamed weight.

use std::time::Duration;

use rstest::rstest;

use super::*;

#[rstest]
fn a_model_half_again_as_large_as_the_card_gives_the_resident_bits_and_settles(
    #[values(false, true)] from_file: bool,
    #[values(|options| options, |options: DeviceOptions| options.fusion(false), |options: DeviceOptions| options.one_stream(true))]
    setting: fn(DeviceOptions) -> DeviceOptions,
) {
    let (machine, file, expected) = (support::machine(&[CARD]), saved(0..LAYERS), resident(0..LAYERS));
    let graph = graph_of(setting(offloading(&machine)));
    let layers = if from_file { loaded(&graph, &file, 0..LAYERS) } else { uploaded(&graph, 0..LAYERS) }.unwrap();
    let stats = graph.device().memory();
    assert!(stats.resident >= 12 * LAYER && stats.resident + stats.offloaded < (LAYERS + 1) * LAYER, "{stats:?}");
    assert_eq!(stats.pinned_weights, if from_file { 0 } else { stats.offloaded }, "no weight is held twice");

    let run = || assert_eq!(pass(&graph, &layers).unwrap(), expected);
    run();
    assert!(uploads(&machine, run) <= 16 * LAYER);
    let (before, calls, downloads) = (graph.device().memory(), allocations(&machine), machine.counts().downloads.bytes);
    let uploaded = uploads(&machine, || (0..3).for_each(|_| run()));
    let after = graph.device().memory();
    assert_eq!((allocations(&machine), after.offloaded, after.spilled), (calls, before.offloaded, 0));
    assert!(after.offloaded <= 12 * LAYER && after.pinned_weights >= after.offloaded, "{after:?}");
    assert_eq!(after.streamed - before.streamed, 3 * after.offloaded as u64);
    assert_eq!((uploaded / LAYER * LAYER, after.weights - after.resident), (3 * after.offloaded, 2 * LAYER));
    assert!(machine.counts().downloads.bytes - downloads < LAYER as u64, "a streamed weight was copied back");
    assert!(after.waited > before.waited);
    drop((layers, graph));
    support::assert_clean(&machine);
}

#[test]
fn a_long_run_of_uploads_counts_as_weights_and_the_input_of_each_step_does_not() {
    let machine = support::machine(&["gfx1100,memory=4MiB"]);
    let graph = graph_of(offloading(&machine));
    let upload = |seed| graph.upload(&f32_bytes(&matrix(seed)), &[WIDTH, WIDTH], DType::F32).unwrap();
    let layers: Vec<_> = (0..45).map(upload).collect();
    assert_eq!(layers.iter().filter(|layer| layer.is_weight()).count(), 43);
    assert_eq!(pass(&graph, &layers[..LAYERS]).unwrap(), resident(0..LAYERS));
    for seed in 0..3 {
        let input = upload(seed);
        assert!(!input.is_weight());
        pass(&graph, [&input]).unwrap();
    }
}

#[test]
fn a_model_that_fits_streams_nothing() {
    let ((_, graph), file) = (small_card(), saved(0..12));
    assert_eq!(pass(&graph, &loaded(&graph, &file, 0..12).unwrap()).unwrap(), resident(0..12));
    let stats = graph.device().memory();
    assert_eq!((stats.streamed, stats.pinned_weights, stats.waited), (0, 0, Duration::ZERO));
}

#[test]
fn warm_passes_are_queued_with_no_wait_so_their_copies_run_beside_earlier_kernels() {
    let ((machine, graph), expected) = (small_card(), resident(0..LAYERS));
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    let queue = || [(); 3].map(|()| forward(&graph, &layers).inspect(|_| graph.flush().unwrap()).unwrap());
    for _ in 0..2 {
        queue().iter().for_each(|result| drop(host(&graph, result).unwrap()));
    }
    let waits = || ["hipStreamSynchronize", "hipEventSynchronize"].map(|call| machine.counts().calls_to(call));
    let before = waits();
    let results = queue();
    assert_eq!(waits(), before);
    results.iter().for_each(|result| assert_eq!(host(&graph, result).unwrap(), expected));
}

#[test]
fn a_changed_order_costs_only_time() {
    let ((_, graph), large) = (small_card(), large_card());
    let [layers, whole] = [&graph, &large].map(|graph| uploaded(graph, 0..LAYERS).unwrap());
    let (mut random, mut orders) = (Seeded::new(7), vec![Vec::from_iter(0..LAYERS); 2]);
    orders.extend([(0..LAYERS).rev().collect(), (0..LAYERS).flat_map(|index| [index, index]).collect()]);
    orders.extend((0..4).map(|_| (0..LAYERS).map(|_| random.below(LAYERS)).collect()));
    for order in orders {
        let run = |graph, layers: &[Value]| pass(graph, order.iter().map(|&index| &layers[index])).unwrap();
        assert_eq!(run(&graph, &layers), run(&large, &whole), "{order:?}");
    }
}

#[rstest]
fn a_write_reaches_its_own_weight_only_and_survives_streaming(#[values(false, true)] from_outside: bool) {
    let ((_, graph), file) = (small_card(), saved(0..LAYERS));
    let mut layers = loaded(&graph, &file, 0..LAYERS).unwrap();
    (0..2).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    let (copies, earlier) = (layers.iter().map(|layer| graph.copy(layer).unwrap()), forward(&graph, &layers).unwrap());
    let copies: Vec<_> = copies.collect();
    for (index, layer) in layers.iter_mut().enumerate() {
        let new = graph.device().tensor_from_slice(&matrix(50 + index), &[WIDTH, WIDTH]).unwrap();
        let tensor =
            if from_outside { graph.expose(layer) } else { graph.make_exclusive(layer).and(graph.read(layer)) };
        graph.device().copy(&new, &tensor.unwrap()).unwrap();
    }
    let (old, new) = (resident(0..LAYERS), resident(50..50 + LAYERS));
    (0..3).for_each(|_| assert_eq!(pass(&graph, &layers).unwrap(), new));
    assert_eq!([host(&graph, &earlier).unwrap(), pass(&graph, &copies).unwrap()], [&old[..]; 2]);
}

#[test]
fn outside_code_gets_a_resident_weight_with_no_copy() {
    let (machine, graph) = small_card();
    let mut layers = uploaded(&graph, 0..3).unwrap();
    let before = allocations(&machine);
    for (seed, layer) in layers.iter_mut().enumerate() {
        assert!(graph.expose(layer).unwrap().to_vec::<f32>().unwrap() == matrix(seed));
        graph.flush().unwrap();
        graph.make_exclusive(layer).and(graph.read(layer)).unwrap();
    }
    assert_eq!(allocations(&machine), before);
    let _others = uploaded(&graph, 0..LAYERS).unwrap();
    assert_eq!(pass(&graph, &layers).unwrap(), resident(0..3));
}

/// Other tensors leave room for the ring or for the result, but not for both.
#[test]
fn the_ring_gives_way_to_an_op_that_has_no_room_beside_it() {
    let (_, graph) = small_card();
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    let x = graph.upload(&f32_bytes(&input()), &[1, WIDTH], DType::F32).unwrap().broadcast_to(&[WIDTH, WIDTH]).unwrap();
    let filler = || graph.device().empty(&[LAYER], DType::U8).ok();
    let mut others: Vec<_> = std::iter::from_fn(filler).collect();
    others.truncate(others.len() - 2);
    let product = graph.matmul(&x, &layers[0].permute(&[1, 0]).unwrap()).unwrap();
    let first = graph.read(&product.narrow(0, 0, 1).unwrap()).unwrap().to_vec::<f32>().unwrap();
    let expected: Vec<f32> =
        matrix(0).chunks(WIDTH).map(|line| line.iter().zip(input()).map(|(w, x)| w * x).sum()).collect();
    assert!(support::relative_error(&first, &expected) < 1e-5);
}

#[test]
fn a_tensor_that_is_held_keeps_its_values_while_the_ring_goes_round() {
    let ((_, graph), expected) = (small_card(), resident(0..LAYERS));
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    (0..2).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    let held: Vec<_> = layers[..7].iter().map(|layer| graph.read(layer).unwrap()).collect();
    (0..2).for_each(|_| assert_eq!(pass(&graph, &layers).unwrap(), expected));
    held.iter().enumerate().for_each(|(seed, tensor)| assert!(tensor.to_vec::<f32>().unwrap() == matrix(seed)));
}

#[test]
fn a_weight_that_is_longer_than_the_ring_is_streamed_too() {
    let run = |graph: &Graph| {
        let long = |seed| weight(graph, &Seeded::new(seed).values(3 * WIDTH * WIDTH), &[3 * WIDTH, WIDTH]).unwrap();
        let (long, layers) = (Vec::from_iter((0..7).map(long)), uploaded(graph, 0..LAYERS).unwrap());
        let queue = |_| long.iter().map(|long| forward(graph, [long]).unwrap()).chain(forward(graph, &layers));
        let results: Vec<_> = (0..3).flat_map(queue).collect();
        graph.flush().unwrap();
        results.iter().map(|result| host(graph, result).unwrap()).collect::<Vec<_>>()
    };
    assert!(run(&small_card().1) == run(&large_card()));
}

#[test]
fn threads_share_the_ring_while_one_loads_and_drops_models() {
    let (machine, graph) = small_card();
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    std::thread::scope(|scope| {
        for seeds in [0..LAYERS, 0..LAYERS, 6..20] {
            let (expected, graph, layers) = (resident(seeds.clone()), &graph, &layers[seeds]);
            scope.spawn(move || (0..4).for_each(|_| assert_eq!(pass(graph, layers).unwrap(), expected)));
        }
        let expected = resident(30..34);
        (0..4).for_each(|_| assert_eq!(pass(&graph, &uploaded(&graph, 30..34).unwrap()).unwrap(), expected));
    });
    drop((layers, graph));
    support::assert_clean(&machine);
}

#[test]
fn a_model_may_be_dropped_while_its_copies_are_still_queued() {
    let (machine, graph) = small_card();
    let layers = uploaded(&graph, 0..LAYERS).unwrap();
    (0..2).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    let result = forward(&graph, &layers).inspect(|_| graph.flush().unwrap()).unwrap();
    drop(layers);
    let stats = graph.device().memory();
    assert!(stats.weights < LAYER && stats.offloaded + stats.pinned_weights == 0, "{stats:?}");
    assert_eq!(pass(&graph, &uploaded(&graph, 30..50).unwrap()).unwrap(), resident(30..50));
    assert_eq!(host(&graph, &result).unwrap(), resident(0..LAYERS));
    drop((result, graph));
    support::assert_clean(&machine);
}

#[test]
fn an_idle_model_gives_way_to_one_that_repeats_and_that_to_working_memory() {
    let ((machine, graph), file) = (small_card(), saved(0..22));
    let [encoder, denoiser] =
        [0..10, 10..22].map(|seeds| (loaded(&graph, &file, seeds.clone()).unwrap(), resident(seeds)));
    let run = |(layers, expected): &(Vec<Value>, Vec<f32>)| {
        uploads(&machine, || assert_eq!(pass(&graph, layers).unwrap(), *expected)) / LAYER
    };
    for picture in 0..2 {
        assert!(run(&encoder) >= 8 * picture);
        let steps = [(); 5].map(|()| run(&denoiser));
        assert!(steps[0] >= 8 && steps[3..] == [0, 0], "{steps:?}");
        let available = graph.device().available().unwrap().bytes;
        assert!(available > 12 * LAYER);
        drop(graph.device().empty(&[available], DType::U8).unwrap());
    }
    assert_eq!(graph.device().memory().spilled, 0);
}

#[test]
fn a_decode_between_the_loops_pins_nothing_more_once_they_have_settled() {
    let machine = support::machine(&["gfx1100,memory=4MiB"]);
    let (graph, file) = (graph_of(offloading(&machine)), saved(0..60));
    let layers = loaded(&graph, &file, 0..60).unwrap();
    let pictures = [(); 4].map(|()| {
        (0..3).for_each(|_| drop(pass(&graph, &layers).unwrap()));
        let stats = graph.device().memory();
        drop(graph.device().empty(&[8 * LAYER], DType::U8).unwrap());
        (stats.pinned_weights, stats.offloaded)
    });
    assert!(pictures[2] == pictures[3] && pictures[3].1 <= pictures[0].1 + LAYER, "{pictures:?}");
}

#[test]
fn a_request_that_cannot_fit_is_refused_and_moves_no_weight() {
    let (_, graph) = small_card();
    let _layers = uploaded(&graph, 0..8).unwrap();
    let error = graph.device().empty(&[20 * LAYER], DType::U8).unwrap_err();
    assert!(error.is_out_of_memory() && !error.to_string().contains("offload"), "{error}");
    assert_eq!(graph.device().memory().offloaded, 0);
}

#[test]
fn an_integrated_gpu_streams_nothing() {
    let graph = graph_of(offloading(&support::machine(&["gfx1151,memory=1600KiB"])));
    let _layers = uploaded(&graph, 0..LAYERS).unwrap();
    let (stats, decisions) = (graph.device().memory(), graph.device().decisions());
    assert!(stats.offloaded == 0 && stats.weights == LAYERS * LAYER, "{stats:?}");
    assert!(
        decisions.iter().any(|decision| decision.choice == "spill" && decision.reason.contains("nothing to stream"))
    );
}
