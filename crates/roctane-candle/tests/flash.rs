//! candle-flash-attn's functions, against attention written out in f64.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_flash_attn::*;
use proptest::option;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::support::{assert_close, counted, device, host, runtime, seeded};

const HEADS: usize = 4;
const WIDTH: usize = 32;
const SCALE: f32 = 0.9;
const SLOPES: [f32; HEADS] = [0.5, 0.25, 0.125, 0.0625];
const TOLERANCE: f64 = 3e-3;

#[derive(Debug, Default, Clone)]
struct Rule {
    left: Option<usize>,
    right: Option<usize>,
    slopes: bool,
    cap: Option<f32>,
    open: Range<i64>,
}

impl Rule {
    /// Of one sequence: `[tokens, heads, width]`.
    fn expected(&self, [q, k, v]: [&Tensor; 3]) -> Result<Tensor> {
        let ((queries, heads, _), (keys, key_heads, _)) = (q.dims3()?, k.dims3()?);
        let [q, k, v] = [q, k, v].map(host);
        let mut result = vec![0.0; q.len()];
        for (row, out) in result.chunks_mut(WIDTH).enumerate() {
            let (head, place) = (row % heads, (row / heads + keys) as i64 - queries as i64);
            let mut total = 0.0;
            for key in 0..keys {
                let (ahead, at) = (key as i64 - place, (key * key_heads + head * key_heads / heads) * WIDTH);
                let near = self.left.is_none_or(|n| -ahead <= n as i64) && self.right.is_none_or(|n| ahead <= n as i64);
                if near || self.open.contains(&place) && self.open.contains(&(key as i64)) {
                    let score = f64::from(SCALE) * (0..WIDTH).map(|i| q[row * WIDTH + i] * k[at + i]).sum::<f64>();
                    let score = self.cap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
                    let slope = if self.slopes { f64::from(SLOPES[head]) } else { 0.0 };
                    let weight = (score - slope * ahead.abs() as f64).exp();
                    total += weight;
                    out.iter_mut().zip(&v[at..]).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            out.iter_mut().filter(|_| total > 0.0).for_each(|sum| *sum /= total);
        }
        Tensor::from_vec(result, (queries, heads, WIDTH), &Device::Cpu)
    }

    fn expected_packed(&self, [q, k, v]: &[Tensor; 3], queries: &[u32], keys: &[u32]) -> Result<Tensor> {
        let part = |all: &Tensor, ends: &[u32]| all.narrow(0, ends[0] as usize, (ends[1] - ends[0]) as usize);
        let parts = queries.windows(2).zip(keys.windows(2));
        let parts = parts.map(|(own, seen)| self.expected([&part(q, own)?, &part(k, seen)?, &part(v, seen)?]));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
    }
}

/// Two heads of queries share each head of keys.
fn operands(device: &Device, queries: usize, keys: usize) -> [Tensor; 3] {
    [(1, queries, HEADS), (2, keys, HEADS / 2), (3, keys, HEADS / 2)].map(|(seed, tokens, heads)| {
        seeded(seed, (tokens, heads, WIDTH), device).unwrap().to_dtype(DType::F16).unwrap()
    })
}

fn batched(operands: &[Tensor; 3], batch: usize) -> [Tensor; 3] {
    operands.each_ref().map(|all| all.reshape((batch, (), all.dims()[1], WIDTH)).unwrap())
}

fn integers(values: &[u32]) -> Tensor {
    Tensor::new(values, &device()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_window_slopes_and_cap_are_as_written_out(
        (queries, keys) in (1u32..20, 1u32..20),
        (left, right) in (option::of(0usize..22), option::of(prop_oneof![Just(0), 0usize..22])),
        (slopes, cap) in (any::<bool>(), option::of(Just(2f32))),
    ) {
        let all = operands(&device(), 2 * queries as usize, 2 * keys as usize);
        let [q, k, v] = batched(&all, 2);
        let given = slopes.then(|| Tensor::new(&SLOPES, &device()).unwrap());
        let actual = flash_attn_alibi_windowed_softcap(&q, &k, &v, given.as_ref(), SCALE, left, right, cap.unwrap_or(0.0))?;
        let rule = Rule { left, right, slopes, cap, open: 0..0 };
        let expected = rule.expected_packed(&all, &[0, queries, 2 * queries], &[0, keys, 2 * keys])?;
        assert!(actual.is_contiguous());
        assert_close(&actual.flatten_to(1)?, &expected, TOLERANCE);
    }
}

#[test]
fn bf16_and_f32_are_taken_too() -> Result<()> {
    for (dtype, tolerance) in [(DType::BF16, 8.0 * TOLERANCE), (DType::F32, 1e-5)] {
        // Values that were only widened would run in f16.
        let all = operands(&device(), 9, 14).map(|operand| (operand.to_dtype(dtype).unwrap() * 0.9).unwrap());
        let [q, k, v] = &batched(&all, 1);
        let actual = flash_attn(q, k, v, SCALE, true)?.squeeze(0)?;
        assert_eq!(actual.dtype(), dtype);
        assert_close(&actual, &Rule { right: Some(0), ..Rule::default() }.expected(all.each_ref())?, tolerance);
    }
    Ok(())
}

#[test]
fn each_function_passes_on_its_arguments() -> Result<()> {
    let (all, a) = (operands(&device(), 9, 14), &Tensor::new(&SLOPES, &device())?);
    let (causal, window) =
        (Rule { right: Some(0), ..Rule::default() }, Rule { left: Some(3), right: Some(1), ..Rule::default() });
    let sloped = |rule: &Rule, cap| Rule { slopes: true, cap, ..rule.clone() };
    let (l, r) = (window.left, window.right);

    let [q, k, v] = &batched(&all, 1);
    for (actual, rule) in [
        (flash_attn(q, k, v, SCALE, false), Rule::default()),
        (flash_attn(q, k, v, SCALE, true), causal.clone()),
        (flash_attn_windowed(q, k, v, SCALE, l, r), window.clone()),
        (flash_attn_alibi(q, k, v, a, SCALE, true), sloped(&causal, None)),
        (flash_attn_alibi_windowed(q, k, v, a, SCALE, l, r), sloped(&window, None)),
    ] {
        assert_close(&actual?.squeeze(0)?, &rule.expected(all.each_ref())?, TOLERANCE);
    }

    // One sequence has no queries, and one no keys.
    let ([q, k, v], queries, keys) = (&all, [0, 4, 4, 7, 9], [0, 8, 12, 12, 14]);
    let (m, n) = (&integers(&queries), &integers(&keys));
    for (actual, rule) in [
        (flash_attn_varlen(q, k, v, m, n, 4, 8, SCALE, false), Rule::default()),
        (flash_attn_varlen(q, k, v, m, n, 4, 8, SCALE, true), causal.clone()),
        (flash_attn_varlen_windowed(q, k, v, m, n, 4, 8, SCALE, l, r), window.clone()),
        (flash_attn_varlen_alibi(q, k, v, a, m, n, 4, 8, SCALE, true), sloped(&causal, None)),
        (flash_attn_varlen_alibi_windowed(q, k, v, a, m, n, 4, 8, SCALE, l, r), sloped(&window, None)),
        (
            flash_attn_varlen_alibi_windowed_softcap(q, k, v, Some(a), m, n, 4, 8, SCALE, l, r, 2.0),
            sloped(&window, Some(2.0)),
        ),
    ] {
        assert_close(&actual?, &rule.expected_packed(&all, &queries, &keys)?, TOLERANCE);
    }

    let padded = flash_attn_varlen(q, k, v, &integers(&[0, 4]), &integers(&[0, 8]), 4, 8, SCALE, true)?;
    assert_close(&padded, &causal.expected_packed(&all, &[0, 4], &[0, 8])?.pad_with_zeros(0, 0, 5)?, TOLERANCE);
    Ok(())
}

#[test]
fn pages_are_read_in_the_order_of_their_table_and_a_prefix_sees_itself() -> Result<()> {
    let (all, queries, keys) = (operands(&device(), 13, 16), [0, 10, 13], [0, 10, 13]);
    let pages = |x: &Tensor| x.reshape((4, 4, HEADS / 2, WIDTH));
    let (table, ranges) =
        (Tensor::new(&[[2u32, 0, 3], [1, 9, 9]], &device())?, Tensor::new(&[[[1i32, 7]]; 2], &device())?);
    let (m, n, k, v) = (integers(&queries), integers(&keys), pages(&all[1])?, pages(&all[2])?);
    let actual = flash_attn_varlen_paged_windowed(
        &all[0],
        &k,
        &v,
        &m,
        &n,
        &table,
        Some(&ranges),
        10,
        10,
        SCALE,
        None,
        Some(0),
        4,
        None,
    )?;

    let order = integers(&[8, 9, 10, 11, 0, 1, 2, 3, 12, 13, 4, 5, 6]);
    let in_order = [all[0].clone(), all[1].index_select(&order, 0)?, all[2].index_select(&order, 0)?];
    let rule = Rule { right: Some(0), open: 1..7, ..Rule::default() };
    assert_close(&actual, &rule.expected_packed(&in_order, &queries, &keys)?, TOLERANCE);
    Ok(())
}

#[test]
fn a_long_window_is_right_across_blocks_and_stores_no_square() -> Result<()> {
    const TOKENS: usize = 1600;
    let (_machine, device) = counted();
    let all = operands(&device, TOKENS, TOKENS).map(|x| x.narrow(1, 0, 1).unwrap().contiguous().unwrap());
    device.synchronize()?;
    runtime(&device).reset_peak();
    let [q, k, v] = batched(&all, 1);
    let actual = flash_attn_windowed(&q, &k, &v, SCALE, Some(9), Some(2))?.squeeze(0)?;
    assert_close(
        &actual,
        &Rule { left: Some(9), right: Some(2), ..Rule::default() }.expected(all.each_ref())?,
        TOLERANCE,
    );
    let peak = runtime(&device).memory().peak;
    assert!(peak < 2 * TOKENS * TOKENS, "{peak}");
    Ok(())
}

#[test]
fn bad_operands_are_refused_by_name() -> Result<()> {
    let all = operands(&device(), 6, 8);
    let ([q, k, v], on_cpu) = (&batched(&all, 1), batched(&operands(&Device::Cpu, 6, 8), 1));
    let packed = |queries: &[u32], keys: &[u32]| {
        flash_attn_varlen(&all[0], &all[1], &all[2], &integers(queries), &integers(keys), 7, 7, SCALE, false)
    };
    let trained = flash_attn(Var::from_tensor(q)?.as_tensor(), k, v, SCALE, false)?;
    for (result, words) in [
        (flash_attn(&all[0], k, v, SCALE, false), "but got [6, 4, 32], [1, 8, 2, 32]"),
        (flash_attn(k, q, q, SCALE, false), "whose heads divide"),
        (flash_attn(q, &k.to_dtype(DType::F32)?, v, SCALE, false), "[F16, F32, F16]"),
        (flash_attn(&on_cpu[0], &on_cpu[1], &on_cpu[2], SCALE, false), "does not run on the CPU"),
        (flash_attn(q, &on_cpu[1], v, SCALE, false), "device mismatch in flash-attn"),
        (flash_attn_alibi(q, k, v, &integers(&[1]), SCALE, false), "a slope for each of 4 heads"),
        (packed(&[0, 4, 2], &[0, 4, 8]), "but got [0, 4, 2]"),
        (packed(&[0, 7], &[0, 4]), "seqlens_q reaches to token 7, but there are 6"),
        (packed(&[0, 6], &[0, 8]), "seqlens_k has a sequence of 8 tokens"),
        (packed(&[0, 6], &[0, 4, 8]), "1 sequences of queries, but 2 of keys"),
        (trained.backward().map(|_| q.clone()), "backward is not supported for flash-attn"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    Ok(())
}
