//! Attention over heads.

use proptest::prelude::*;
use roctane::{DType, Device, Scores};
use rstest::rstest;

use super::reference::{Array, assert_close, floats};
use crate::support::{Seeded, device, property_config, sim};

fn check(device: &Device, dtype: DType, sizes: [usize; 6], [causal, biased, capped]: [bool; 3]) {
    let ([key_heads, group, tokens, keys, depth, width], mut seeded) = (sizes, Seeded::new(sizes[3] as u64));
    let heads = key_heads * group;
    let shapes = [[2, heads, tokens, depth], [2, key_heads, keys, depth], [2, key_heads, keys, width]];
    let [q, k, v] = shapes.map(|shape| Array::seeded(&mut seeded, &shape, dtype));
    let mut bias =
        Array::seeded(&mut seeded, &[heads, tokens, keys], dtype).map(|x| if x < -0.5 { -f64::INFINITY } else { x });
    // The first query sees none of the first block of keys.
    bias.values[..keys.min(130)].fill(-f64::INFINITY);

    let mut expected = Array { shape: vec![2, heads, tokens, width], values: Vec::new() };
    for [b, h, t] in (0..2 * heads * tokens).map(|row| [row / tokens / heads, row / tokens % heads, row % tokens]) {
        let weight = |key: usize| {
            let score = 0.7 * (0..depth).map(|i| q.at([b, h, t, i]) * k.at([b, h / group, key, i])).sum::<f64>();
            let score = if capped { 1.5 * (score / 1.5).tanh() } else { score };
            let hidden = causal && key + tokens > t + keys;
            if hidden { 0.0 } else { (score + if biased { bias.at([h, t, key]) } else { 0.0 }).exp() }
        };
        let weights: Vec<f64> = (0..keys).map(weight).collect();
        let total = weights.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        let values = v.values[(b * key_heads + h / group) * keys * width..].chunks(width);
        expected
            .values
            .extend((0..width).map(|i| weights.iter().zip(values.clone()).map(|(w, v)| w * v[i]).sum::<f64>() / total));
    }

    let bias = bias.upload(device, dtype);
    let mut scores = Scores::scaled(0.7);
    scores = if causal { scores.causal() } else { scores };
    scores = if biased { scores.biased(&bias) } else { scores };
    scores = if capped { scores.capped(1.5) } else { scores };
    let [q, k, v] = [q, k, v].map(|array| array.upload_in_order(device, dtype, [0, 2, 1, 3]));
    assert_close(&device.attention_heads(&q, &k, &v, scores).unwrap(), &expected);
}

proptest! {
    #![proptest_config(property_config(12))]

    #[test]
    fn shared_keys_masks_and_caps_match_the_reference(
        dtype in floats(),
        sizes in [1..3usize, 1..3, 1..50, 1..150, 12..13, 1..20],
        steps: [bool; 3],
    ) {
        check(&device(), dtype, sizes, steps);
    }

    #[test]
    fn so_do_heads_that_are_read_where_they_lie(
        dtype in floats(),
        [key_heads, group, tokens, keys] in [1..3usize, 1..4, 1..70, 1..200],
        [depth, width] in [prop::sample::select(&[8, 32, 40, 64, 80, 128, 160][..]), prop::sample::select(&[8, 40, 64][..])],
        aligned_bias: bool,
        steps: [bool; 3],
    ) {
        let keys = if aligned_bias { keys.next_multiple_of(8) } else { keys };
        check(&device(), dtype, [key_heads, group, tokens, keys, depth, width.max(depth / 64 * depth)], steps);
    }
}

#[rstest]
fn each_lane_layout_attends_over_narrow_heads(
    #[values(("gfx1201", DType::BF16), ("gfx942", DType::F16), ("gfx1030", DType::F16), ("gfx906", DType::F32))]
    (chip, dtype): (&str, DType),
) {
    let device = sim(chip);
    check(&device, dtype, [1, 2, 40, 77, 40, 40], [true; 3]);
    check(&device, dtype, [1, 1, 20, 77, 128, 128], [false; 3]);
    check(&device, dtype, [1, 1, 20, 40, 160, 160], [false; 3]);
}

#[test]
fn every_width_of_head_attends_correctly_with_and_without_a_bias() {
    for (width, biased) in [64, 80, 128, 160].into_iter().flat_map(|width| [(width, false), (width, true)]) {
        check(&device(), DType::BF16, [1, 1, 35, 200, width, width], [false, biased, false]);
    }
}

#[test]
fn few_queries_against_a_long_cache_take_its_keys_in_parts() {
    let device = device();
    check(&device, DType::BF16, [1, 4, 1, 1500, 64, 64], [true, false, false]);
    check(&device, DType::F32, [1, 1, 200, 600, 32, 32], [true, true, false]);
    let cache = device.empty(&[1, 2, 1 << 16, 128], DType::BF16).unwrap();
    let query = device.empty(&[1, 8, 1, 128], DType::BF16).unwrap();
    let plan = device.plan(|device| device.attention_heads(&query, &cache, &cache, Scores::scaled(1.0))).unwrap();
    assert_eq!(plan.launches(), 2);
    assert!(plan.peak_bytes() < 1 << 20, "{}", plan.peak_bytes());
}

#[rstest]
fn one_query_a_head_attends_over_any_number_of_keys(#[values("gfx1100", "gfx942")] chip: &str) {
    let device = if chip == "gfx1100" { device() } else { sim(chip) };
    check(&device, DType::F32, [2, 2, 1, 1, 8, 8], [false; 3]);
    check(&device, DType::F32, [1, 2, 1, 140, 128, 40], [true; 3]);
    check(&device, DType::F32, [1, 1, 1, 1100, 24, 160], [false, true, false]);
    check(&device, DType::F16, [1, 1, 1, 100, 160, 64], [false, true, true]);
}

#[test]
fn strided_heads_need_one_launch_and_no_workspace() {
    let device = device();
    let joined = device.empty(&[1, 256, 3, 24, 128], DType::BF16).unwrap();
    let part = |index| joined.narrow(2, index, 1)?.reshape(&[1, 256, 24, 128])?.permute(&[0, 2, 1, 3]);
    let job = |device: &Device| device.attention_heads(&part(0)?, &part(1)?, &part(2)?, Scores::scaled(0.1).causal());
    let plan = device.plan(job).unwrap();
    assert_eq!((plan.launches(), plan.peak_bytes()), (1, 256 * 24 * 128 * 2));
}

#[test]
fn scores_that_rise_steeply_or_are_huge_give_the_last_keys_value() {
    let device = device();
    let ramp = device.arange(0.0, 200.0, 1.0, DType::F16).unwrap().reshape(&[1, 1, 200, 1]).unwrap();
    let ramp = ramp.broadcast_to(&[1, 1, 200, 8]).unwrap();
    for queries in [1, 2].map(|tokens| device.ones(&[1, 1, tokens, 8], DType::F16).unwrap()) {
        for (scale, expected) in [(3.0, 199.0), (1e15, 199.0), (1e25, 199.0), (-3.0, 0.0), (0.0, 99.5)] {
            let result = device.attention_heads(&queries, &ramp, &ramp, Scores::scaled(scale)).unwrap();
            let result = device.cast(&result, DType::F32).unwrap().to_vec::<f32>().unwrap();
            assert_eq!(result, vec![expected; queries.len()], "{scale}");
        }
    }
}

#[test]
fn a_long_causal_head_skips_only_keys_that_it_cannot_see() {
    check(&device(), DType::BF16, [1, 1, 200, 210, 8, 8], [true, false, false]);
}

#[test]
fn a_wide_masked_head_attends_correctly_on_a_wave_of_64() {
    check(&sim("gfx942"), DType::F16, [1, 2, 9, 140, 12, 170], [true; 3]);
}

#[test]
fn heads_that_do_not_divide_are_refused() {
    let device = device();
    let [three, two] = [3, 2].map(|heads| device.empty(&[1, heads, 4, 8], DType::F32).unwrap());
    let error = device.attention_heads(&three, &two, &two, Scores::scaled(1.0)).unwrap_err();
    assert!(error.to_string().contains("do not go together"), "{error}");
}
