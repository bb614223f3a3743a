//! Weights that code with no graph keeps and borrows.

use roctane::{LoadOptions, Weight};
use roctane_vae::Precision;
use rstest::rstest;

use super::*;
use crate::vae::{Case, seeded_latent};

#[rstest]
fn a_planned_job_borrows_weights_outside_its_peak(
    #[values((CARD, "offload"), ("gfx1100", "caching"))] card: (&str, &str),
    #[values(false, true)] on_disk: bool,
) {
    let (machine, path, expected) = (support::machine(&[card.0]), saved(0..LAYERS), resident(0..LAYERS));
    let device = Device::open(offloading(&machine).allocator(card.1.parse().unwrap())).unwrap();
    let file = if on_disk { WeightFile::open(&path) } else { WeightFile::from_memory("memory", file_bytes(0..LAYERS)) };
    let (file, mut last) = (file.unwrap(), (0, 1));
    let options = LoadOptions::new().progress(|now| last = (now.done, now.total));
    let weights = device.load_kept(&file, file.names(), options).unwrap();
    assert_eq!(last, (LAYERS * LAYER, LAYERS * LAYER));

    let layers: Vec<Weight> = (0..LAYERS).map(|seed| weights[&seed.to_string()].clone()).collect();
    let job = |device: &Device| {
        let output = layers.iter().try_fold(device.tensor_from_slice(&input(), &[1, WIDTH])?, |x, layer| {
            device.unary(Unary::Tanh, &device.matmul(&x, &device.lend(layer)?.permute(&[1, 0])?)?)
        });
        device.to_vec::<f32>(&output?)
    };
    let plan = device.plan(job).unwrap();
    assert!(plan.peak_bytes() < LAYER && device.memory().streamed == 0);
    (0..3).for_each(|_| assert_eq!(device.run(&plan, job).unwrap(), expected));
    assert_eq!(device.memory().streamed > 0, card.1 == "offload");
}

#[test]
fn a_decode_counts_on_the_room_of_a_model_that_fills_the_card() {
    let (case, (_, graph)) = (Case::named("tiny"), small_card());
    let decoder = case.decoder(graph.device(), Precision::F32);
    let plan = || decoder.plan([1, 4, 6, 6], None).unwrap().planned_bytes;
    let (alone, layers) = (plan(), uploaded(&graph, 0..LAYERS).unwrap());
    (0..3).for_each(|_| drop(pass(&graph, &layers).unwrap()));
    let before = graph.device().memory().offloaded;
    assert!(alone > LAYER && plan() == alone, "{alone}");
    assert_eq!(decoder.decode(&seeded_latent([1, 4, 6, 6])).unwrap().1.planned_bytes, alone);
    assert!(graph.device().memory().offloaded > before);
    case.check(&decoder);
    assert_eq!(pass(&graph, &layers).unwrap(), resident(0..LAYERS));
}

#[test]
fn a_weight_that_came_from_a_bad_index_still_fails_its_readers_after_it_has_left_the_card() {
    let device = Device::open(offloading(&support::machine(&[CARD]))).unwrap();
    let table = device.tensor_from_slice(&matrix(0), &[1, WIDTH * WIDTH]).unwrap();
    let index = device.tensor_from_slice(&[1u32], &[1]).unwrap();
    let weight = device.keep(device.for_weights().index_select(&table, 0, &index).unwrap());
    drop(device.empty(&[device.available().unwrap().bytes + LAYER], DType::U8).unwrap());
    assert_eq!(device.memory().offloaded, LAYER);
    let read = || device.lend(&weight).unwrap().to_vec::<f32>();
    let outcome = std::thread::scope(|scope| scope.spawn(read).join().unwrap());
    assert!(matches!(outcome, Err(roctane::Error::IndexOutOfRange { index: 1, .. })));
}
