//! A language model's next token: a cache of keys that grows, and heads that share their keys.

use roctane::lazy::{Graph, RowKind, Value};
use roctane::{DType, Pairing, Result};
use rstest::rstest;

use super::patterns::{kernels, total};
use super::{affine, counted, host, launches, open, seeded};
use crate::support::{self, Seeded};

const HEADS: usize = 2;
const WIDTH: usize = 8;

/// A cache, beside the seeds of its entries.
#[derive(Clone)]
struct Cache {
    value: Value,
    seeds: Vec<u64>,
}

impl Cache {
    fn new(graph: &Graph) -> Self {
        Self { value: seeded(graph, 0, &[1, HEADS, 1, WIDTH], DType::F32), seeds: vec![0] }
    }

    fn with(&self, graph: &Graph, seed: u64) -> Self {
        let entry = seeded(graph, seed, &[1, HEADS, 1, WIDTH], DType::F32);
        Self { value: graph.join(&[&self.value, &entry], 2).unwrap(), seeds: [&self.seeds[..], &[seed]].concat() }
    }

    #[track_caller]
    fn check(&self, graph: &Graph) {
        let entries: Vec<_> = self.seeds.iter().map(|&seed| Seeded::new(seed).values(HEADS * WIDTH)).collect();
        let head = |head: usize| entries.iter().flat_map(move |entry| entry[head * WIDTH..][..WIDTH].to_vec());
        assert_eq!(host(graph, &self.value).unwrap(), (0..HEADS).flat_map(head).collect::<Vec<_>>());
    }
}

#[test]
fn a_growing_cache_is_not_copied_and_asks_the_driver_for_nothing() {
    let (machine, graph) = counted();
    let mut cache = Cache::new(&graph);
    let mut step = |seed| {
        cache = cache.with(&graph, seed);
        graph.synchronize().unwrap();
    };
    (1..4).for_each(&mut step);
    let (launched, reserved) = (launches(&machine), graph.device().memory().reserved);
    (4..40).for_each(&mut step);
    assert_eq!((launches(&machine) - launched, graph.device().memory().reserved), (36, reserved));
    cache.check(&graph);
}

#[test]
fn branches_rollbacks_and_writes_leave_every_other_cache_as_it_was() {
    let (graph, mut random) = (open(support::options()), Seeded::new(7));
    let mut caches = vec![Cache::new(&graph)];
    for seed in 1..120 {
        let mut below = |count: usize| ((random.values(1)[0] + 1.0) / 2.0 * count as f32) as usize % count;
        let at = if below(3) == 0 { below(caches.len()) } else { caches.len() - 1 };
        let (mut cache, len) = (caches[at].clone(), caches[at].seeds.len());
        match below(10) {
            0 if len > 1 => {
                cache.seeds.pop();
                cache.value = cache.value.narrow(2, 0, len - 1).unwrap();
            }
            way @ (1 | 2) => {
                drop(caches.remove(at));
                graph.make_exclusive(&mut cache.value).unwrap();
                let memory = if way == 1 { graph.read(&cache.value) } else { graph.expose(&cache.value) }.unwrap();
                let entry = graph.read(&seeded(&graph, seed, &[1, HEADS, 1, WIDTH], DType::F32)).unwrap();
                graph.device().copy(&entry, &memory.narrow(2, 0, 1).unwrap()).unwrap();
                cache.seeds[0] = seed;
            }
            _ => cache = cache.with(&graph, seed),
        }
        caches.push(cache);
        if below(4) > 0 {
            graph.synchronize().unwrap();
        }
    }
    caches.iter().for_each(|cache| cache.check(&graph));
}

#[test]
fn a_cache_with_no_room_to_spare_still_grows() {
    let graph = open(support::options().memory_budget(64 << 10));
    let mut cache = Cache::new(&graph);
    for seed in 1..6 {
        cache = cache.with(&graph, seed);
        cache.check(&graph);
    }
}

fn attend(graph: &Graph, queries: &Value, keys: &Value, values: &Value) -> Result<Value> {
    let scores = affine(graph, &graph.matmul(queries, &keys.permute(&[0, 1, 3, 2])?)?, 0.3, 0.0)?;
    graph.matmul(&graph.rows(RowKind::Softmax, 0.0, &scores, None, None)?, values)
}

type Repeat = fn(&Graph, &Value) -> Result<Value>;

const JOINED: Repeat = |graph, x| graph.reshape(&graph.join(&[x, x, x], 2)?, &[2, 6, 5, 8]);
const SPREAD: Repeat =
    |graph, x| graph.reshape(&graph.reshape(x, &[2, 2, 1, 5, 8])?.broadcast_to(&[2, 2, 3, 5, 8])?, &[2, 6, 5, 8]);
/// All the heads and then all again, which is not how attention shares them.
const CYCLED: Repeat = |graph, x| graph.join(&[x, x, x], 1);

#[rstest]
#[case(JOINED, JOINED, true)]
#[case(SPREAD, JOINED, true)]
#[case(CYCLED, CYCLED, false)]
#[case(JOINED, CYCLED, false)]
fn repeated_heads_are_not_copied(#[case] keys: Repeat, #[case] values: Repeat, #[case] is_shared: bool) {
    for tokens in [1, 3] {
        let launched = kernels(DType::F32, [&[2, 6, tokens, 8], &[2, 2, 5, 8], &[2, 2, 5, 8]], |graph, [q, k, v]| {
            attend(graph, q, &keys(graph, k)?, &values(graph, v)?)
        });
        assert_eq!(total(&launched) == 1, is_shared, "{launched:?}");
    }
}

#[rstest]
fn a_rotated_key_is_written_straight_into_its_cache(#[values(Pairing::Halves, Pairing::Neighbours)] pairing: Pairing) {
    let shapes: [&[usize]; 4] = [&[1, 2, 5, 8], &[1, 3, 2, 8], &[3, 4], &[3, 4]];
    let launched = kernels(DType::F32, shapes, |graph, [cache, keys, cosines, sines]| {
        let turned = graph.rotate([&keys.permute(&[0, 2, 1, 3])?, cosines, sines], pairing)?;
        graph.join(&[cache, &turned], 2)
    });
    assert_eq!(total(&launched), 2, "{launched:?}");
}

#[test]
fn so_is_the_product_that_makes_a_value() {
    let launched = kernels(DType::F32, [&[1, 2, 5, 8], &[1, 4], &[4, 16]], |graph, [cache, x, weight]| {
        let heads = graph.reshape(&graph.matmul(x, weight)?, &[1, 1, 2, 8])?.permute(&[0, 2, 1, 3])?;
        graph.join(&[cache, &heads], 2)
    });
    assert_eq!(total(&launched), 2, "{launched:?}");
}
