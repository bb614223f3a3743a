//! Attention over heads.

use proptest::prelude::*;
use roctane::{DType, Device, Scores};

use super::reference::{Array, assert_close, floats};
use crate::support::{Seeded, device, property_config, sim};

fn check(device: &Device, dtype: DType, sizes: [usize; 5], [causal, biased, capped]: [bool; 3]) {
    let ([key_heads, group, tokens, keys, width], mut seeded) = (sizes, Seeded::new(sizes[3] as u64));
    let (heads, depth) = (key_heads * group, 12);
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
        sizes in [1..3usize, 1..3, 1..50, 1..150, 1..20],
        steps: [bool; 3],
    ) {
        check(&device(), dtype, sizes, steps);
    }
}

#[test]
fn a_long_causal_head_skips_only_keys_that_it_cannot_see() {
    check(&device(), DType::BF16, [1, 1, 200, 210, 8], [true, false, false]);
}

#[test]
fn a_wide_masked_head_attends_correctly_on_a_wave_of_64() {
    check(&sim("gfx942"), DType::F16, [1, 2, 9, 140, 130], [true; 3]);
}

#[test]
fn heads_that_do_not_divide_are_refused() {
    let device = device();
    let [three, two] = [3, 2].map(|heads| device.empty(&[1, heads, 4, 8], DType::F32).unwrap());
    let error = device.attention_heads(&three, &two, &two, Scores::scaled(1.0)).unwrap_err();
    assert!(error.to_string().contains("do not go together"), "{error}");
}
