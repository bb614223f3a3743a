//! Each pattern gives the values of its separate ops, with the kernels that it should. What only resembles one is left.

use std::collections::BTreeMap;

use roctane::lazy::{Generation, Graph, Pointwise, RowKind, Scoring, Value};
use roctane::{Binary, DType, Device, FilterOptions, Fold, Result, Unary};
use rstest::rstest;

use super::{affine, binary, cast, counted, host, seeded, unary};
use crate::support;

/// Compares `model` with its separate ops, and gives the kernels of a later run. Its inputs are stored and seeded.
#[track_caller]
pub(super) fn kernels<const N: usize>(
    dtype: DType,
    shapes: [&[usize]; N],
    model: impl Fn(&Graph, &[Value; N]) -> Result<Value>,
) -> BTreeMap<String, u64> {
    let (machine, graph) = counted();
    graph.device().set_generation(Generation::Wait);
    let eager = Graph::new(Device::open(support::options_on(&machine, 0).fusion(false)).unwrap());
    let inputs = |graph| std::array::from_fn(|at| seeded(graph, at as u64, shapes[at], dtype));
    let (own, others) = (inputs(&graph), inputs(&eager));
    let actual = host(&graph, &model(&graph, &own).unwrap()).unwrap();
    let expected = host(&eager, &model(&eager, &others).unwrap()).unwrap();

    assert!(actual.iter().zip(&expected).all(|(a, e)| a.is_nan() == e.is_nan()), "{actual:?} is not {expected:?}");
    let numbers = |values: Vec<f32>| values.into_iter().filter(|value| !value.is_nan()).collect::<Vec<_>>();
    let error = support::relative_error(&numbers(actual), &numbers(expected));
    assert!(error < if dtype == DType::F32 { 1e-5 } else { 2e-3 }, "the error is {error}");

    let before = machine.counts();
    let _result = model(&graph, &own).unwrap();
    graph.synchronize().unwrap();
    let more = |(name, counts): (String, roctane_sim::KernelCounts)| {
        Some(counts.launches - before.kernel(&name).launches).filter(|&count| count > 0).map(|count| (name, count))
    };
    machine.counts().kernels.into_iter().filter_map(more).collect()
}

pub(super) fn total(kernels: &BTreeMap<String, u64>) -> u64 {
    kernels.values().sum()
}

pub(super) fn has(kernels: &BTreeMap<String, u64>, part: &str) -> bool {
    kernels.keys().any(|name| name.contains(part))
}

/// `sum(x) / count` along `axis`.
fn mean(graph: &Graph, x: &Value, axis: usize, count: usize) -> Result<Value> {
    affine(graph, &graph.reduce(Fold::Sum, x, &[axis])?, 1.0 / count as f64, 0.0)
}

/// A norm of `axis` as Candle writes it. The variance is divided by `count`.
fn norm(graph: &Graph, x: &Value, axis: usize, centres: bool, count: usize) -> Result<Value> {
    let wide = if x.dtype() == DType::F32 { x.clone() } else { cast(graph, x, DType::F32)? };
    let y =
        if centres { binary(graph, Binary::Sub, &wide, &mean(graph, &wide, axis, x.shape()[axis])?)? } else { wide };
    let variance = mean(graph, &unary(graph, Unary::Square, &y)?, axis, count)?;
    let normed = binary(graph, Binary::Div, &y, &unary(graph, Unary::Sqrt, &affine(graph, &variance, 1.0, 1e-2)?)?)?;
    if x.dtype() == DType::F32 { Ok(normed) } else { cast(graph, &normed, x.dtype()) }
}

fn softmax(graph: &Graph, x: &Value, axis: usize) -> Result<Value> {
    let powers = unary(graph, Unary::Exp, &binary(graph, Binary::Sub, x, &graph.reduce(Fold::Max, x, &[axis])?)?)?;
    binary(graph, Binary::Div, &powers, &graph.reduce(Fold::Sum, &powers, &[axis])?)
}

#[rstest]
fn a_norm_and_its_modulation_are_one_kernel(#[values(true, false)] centres: bool) {
    let launched = kernels(DType::F16, [&[2, 5, 16], &[2, 1, 16], &[2, 1, 16]], |graph, [x, scale, shift]| {
        let scaled = binary(graph, Binary::Mul, &norm(graph, x, 2, centres, 16)?, &affine(graph, scale, 1.0, 1.0)?)?;
        binary(graph, Binary::Add, &scaled, shift)
    });
    assert_eq!(total(&launched), 1, "{launched:?}");
}

#[test]
fn a_norm_or_a_softmax_of_any_axis_is_one_kernel() {
    assert_eq!(total(&kernels(DType::F32, [&[4, 4, 4]], |graph, [x]| norm(graph, x, 1, true, 4))), 1);
    assert_eq!(total(&kernels(DType::F32, [&[4, 4, 4]], |graph, [x]| softmax(graph, x, 0))), 1);
}

#[test]
fn what_only_resembles_a_norm_keeps_its_own_values() {
    let models: [fn(&Graph, &Value) -> Result<Value>; 3] = [
        |graph, x| norm(graph, x, 1, true, 3),
        |graph, x| {
            let roots = unary(graph, Unary::Sqrt, &mean(graph, &unary(graph, Unary::Square, x)?, 1, 4)?)?;
            binary(graph, Binary::Div, x, &roots.permute(&[1, 0])?)
        },
        |graph, x| {
            let powers = unary(graph, Unary::Exp, &binary(graph, Binary::Sub, x, &graph.reduce(Fold::Max, x, &[0])?)?)?;
            binary(graph, Binary::Div, &powers, &graph.reduce(Fold::Sum, &powers, &[1])?)
        },
    ];
    for model in models {
        assert!(has(&kernels(DType::F32, [&[4, 4]], |graph, [x]| model(graph, x)), "reduce"));
    }
}

#[test]
fn a_layer_with_its_bias_activation_gate_and_residual_takes_the_launches_of_its_product() {
    let shapes: [&[usize]; 5] = [&[80, 32], &[48, 32], &[48], &[2, 1, 48], &[2, 40, 48]];
    let product = |graph: &Graph, [x, weight, ..]: &[Value; 5]| {
        graph.reshape(&graph.matmul(x, &weight.permute(&[1, 0])?)?, &[2, 40, 48])
    };
    let layer = kernels(DType::F16, shapes, |graph, inputs @ [_, _, bias, gate, residual]| {
        let activated = unary(graph, Unary::GeluTanh, &binary(graph, Binary::Add, &product(graph, inputs)?, bias)?)?;
        binary(graph, Binary::Add, residual, &binary(graph, Binary::Mul, gate, &activated)?)
    });
    assert_eq!(total(&layer), total(&kernels(DType::F16, shapes, product)), "{layer:?}");
}

#[test]
fn a_rotary_step_and_a_gated_activation_are_one_kernel_each() {
    let rotary = kernels(DType::F16, [&[5, 2, 8], &[1, 5, 4, 2, 2]], |graph, [x, turns]| {
        let pairs = graph.reshape(&graph.copy(&x.permute(&[1, 0, 2])?)?, &[2, 5, 4, 2])?;
        let term = |at| {
            let turn = graph.reshape(&turns.narrow(4, at, 1)?, &[1, 5, 4, 2])?;
            binary(graph, Binary::Mul, &turn, &pairs.narrow(3, at, 1)?)
        };
        binary(graph, Binary::Add, &term(0)?, &term(1)?)
    });
    let gated = kernels(DType::F16, [&[5, 16]], |graph, [x]| {
        binary(graph, Binary::Mul, &x.narrow(1, 0, 8)?, &unary(graph, Unary::GeluTanh, &x.narrow(1, 8, 8)?)?)
    });
    assert_eq!([total(&rotary), total(&gated)], [1, 1], "{rotary:?} {gated:?}");
}

#[test]
fn the_joins_of_a_dense_block_copy_only_its_input() {
    let shapes: [&[usize]; 4] = [&[1, 4, 4, 8], &[8, 8, 1, 1], &[8, 16, 1, 1], &[8, 24, 1, 1]];
    let launched = kernels(DType::F32, shapes, |graph, [x, weights @ ..]| {
        let mut parts = vec![x.permute(&[0, 3, 1, 2])?];
        let mut joined = parts[0].clone();
        for weight in weights {
            let sums = graph.conv2d(&joined, weight, None, FilterOptions::default(), [[0; 2]; 2])?;
            parts.push(unary(graph, Unary::Neg, &sums)?);
            joined = graph.join(&parts.iter().collect::<Vec<_>>(), 1)?;
        }
        Ok(joined)
    });
    assert_eq!((launched["copy"], total(&launched)), (1, 7), "{launched:?}");
}

#[test]
fn a_residual_block_is_its_convolutions_and_the_small_kernels_of_its_norms() {
    let shapes: [&[usize]; 5] = [&[2, 4, 4, 16], &[16, 16, 3, 3], &[1, 16, 1, 1], &[1, 16, 1, 1], &[2, 16, 1, 1]];
    let launched = kernels(DType::F32, shapes, |graph, [x, taps, weight, bias, time]| {
        let convolve = |x: &Value| {
            binary(graph, Binary::Add, &graph.conv2d(x, taps, None, FilterOptions::default(), [[1; 2]; 2])?, bias)
        };
        let layer = |x: &Value| {
            let normed = graph.reshape(&norm(graph, &graph.reshape(x, &[2, 2, 128])?, 2, true, 128)?, x.shape())?;
            let scaled = binary(graph, Binary::Add, &binary(graph, Binary::Mul, &normed, weight)?, bias)?;
            convolve(&unary(graph, Unary::Silu, &scaled)?)
        };
        let x = x.permute(&[0, 3, 1, 2])?;
        let inner = layer(&binary(graph, Binary::Add, time, &layer(&x)?)?)?;
        convolve(&graph.doubled(&affine(graph, &binary(graph, Binary::Add, &x, &inner)?, 1.0, 0.0)?)?)
    });
    let expected = [("conv", 3), ("gather_moments", 1), ("merge_moments", 2), ("norm_affine", 2)];
    assert_eq!(launched, expected.map(|(name, count)| (name.to_owned(), count)).into());
}

#[rstest]
fn the_steps_of_a_group_norm_need_no_room(#[values(DType::F32, DType::F16)] dtype: DType) -> Result<()> {
    let (shape, pixels) = ([1, 16, 48, 48], 48 * 48);
    let results = [false, true].map(|is_short| {
        let graph =
            &super::open(support::options().memory_budget(support::MIB).allocator(roctane::AllocatorKind::Direct));
        let [x, taps, vector] = [&shape, &[1, 16, 1, 1], &[1, 16, 1, 1]].map(|shape| seeded(graph, 1, shape, dtype));
        let ballast = graph.device().available()?.bytes - 8 * pixels * dtype.size();
        let _ballast = graph.device().empty(&[if is_short { ballast } else { 0 }], DType::U8)?;
        let normed = norm(graph, &graph.reshape(&x, &[1, 2, 8 * pixels])?, 2, true, 8 * pixels)?;
        let scaled = binary(graph, Binary::Mul, &graph.reshape(&normed, &shape)?, &vector)?;
        let activated = unary(graph, Unary::Silu, &binary(graph, Binary::Add, &scaled, &vector)?)?;
        host(graph, &graph.conv2d(&activated, &taps, None, FilterOptions::default(), [[0; 2]; 2])?)
    });
    let [ample, short] = results;
    assert!(ample? == short?);
    Ok(())
}

/// What a model does to its scores of `[4, 5, 7]`, with a seeded `[2, 1, 5, 7]` to make masks of.
type Masking = fn(&Graph, Value, &Value) -> Result<Value>;

fn by_heads(graph: &Graph, scores: &Value, step: impl Fn(&Value) -> Result<Value>) -> Result<Value> {
    graph.reshape(&step(&graph.reshape(scores, &[2, 2, 5, 7])?)?, &[4, 5, 7])
}

/// `number` where `noise` is below `bound`, and `x` elsewhere.
fn fill(graph: &Graph, x: &Value, noise: &Value, bound: f64, number: f32) -> Result<Value> {
    let mask = graph.pointwise(Pointwise::Binary(Binary::Less), &[noise.into(), bound.into()])?;
    let number = cast(graph, &graph.upload(&number.to_le_bytes(), &[], DType::F32)?, x.dtype())?;
    graph.pointwise(Pointwise::Select, &[&mask, &number, x].map(Into::into))
}

/// Attention as Stable Diffusion writes it: heads in the batch, all widened, and the keys scaled.
fn attention(dtype: DType, masking: Masking) -> BTreeMap<String, u64> {
    kernels(dtype, [&[2, 5, 2, 32], &[2, 7, 2, 32], &[2, 7, 2, 32], &[2, 1, 5, 7]], |graph, [q, k, v, noise]| {
        let split =
            |x: &Value| cast(graph, &graph.reshape(&x.permute(&[0, 2, 1, 3])?, &[4, x.shape()[1], 32])?, DType::F32);
        let scores = graph.matmul(&split(q)?, &affine(graph, &split(k)?.permute(&[0, 2, 1])?, 0.3, 0.0)?)?;
        let weights = softmax(graph, &masking(graph, scores, &cast(graph, noise, DType::F32)?)?, 2)?;
        let heads = graph.reshape(&cast(graph, &graph.matmul(&weights, &split(v)?)?, dtype)?, &[2, 2, 5, 32])?;
        graph.reshape(&heads.permute(&[0, 2, 1, 3])?, &[10, 64])
    })
}

fn stores_scores(kernels: &BTreeMap<String, u64>) -> bool {
    !has(kernels, "attention") && !has(kernels, "heads")
}

#[test]
fn widened_attention_is_one_launch_in_its_own_type() {
    let launched = attention(DType::F16, |_, scores, _| Ok(scores));
    assert!(total(&launched) == 1 && !stores_scores(&launched), "{launched:?}");
}

const PLAIN: Scoring = Scoring { scale: 0.25, cap: None, causal: false, nan_if_hidden: false };

#[rstest]
#[case::masked(true, None, true)]
#[case::with_a_bias_that_16_bits_would_lose(true, Some(4096.0), false)]
#[case::with_fusion_off(false, None, false)]
fn attention_as_one_op_is_unwidened_too(
    #[case] fuses: bool,
    #[case] bias: Option<f32>,
    #[case] narrows: bool,
) -> Result<()> {
    let graph = Graph::new(roctane::Device::open(support::options().fusion(fuses))?);
    let [q, k, v] =
        [1, 2, 3].map(|seed| cast(&graph, &seeded(&graph, seed, &[1, 1, 5, 16], DType::F16), DType::F32).unwrap());
    let mask = graph.hold(graph.device().tensor_from_slice(&[0u8, 0, 0, 0, 1], &[5])?)?;
    let terms = [0.0, 1.0, 2.0, 3.0, 4.0].map(|key| bias.map_or(0.0, |start| start + key / 2.0));
    let bias = bias.map(|_| graph.hold(graph.device().tensor_from_slice(&terms, &[5])?)).transpose()?;
    let actual = host(&graph, &graph.attention([&q, &k, &v], Some(&mask), bias.as_ref(), PLAIN)?)?;
    assert_eq!(actual.iter().all(|&value| roctane::f16::from_f32(value).to_f32() == value), narrows);

    let (q, k, v) = (host(&graph, &q)?, host(&graph, &k)?, host(&graph, &v)?);
    for (at, value) in actual.into_iter().enumerate() {
        let dot = |key: usize| (0..16).map(|e| q[at / 16 * 16 + e] * k[key * 16 + e]).sum::<f32>();
        let weights = [0, 1, 2, 3].map(|key| (0.25 * dot(key) + (terms[key] - terms[0])).exp());
        let mean = (0..4).map(|key| weights[key] * v[key * 16 + at % 16]).sum::<f32>() / weights.iter().sum::<f32>();
        assert!((value - mean).abs() < 2e-3, "{value} at {at} is not {mean}");
    }
    Ok(())
}

#[test]
fn attention_as_one_op_refuses_no_keys_at_once_and_does_not_copy_a_wide_result() -> Result<()> {
    let (machine, graph) = counted();
    let x = seeded(&graph, 1, &[1, 2, 3, 168], DType::F16);
    let none = x.narrow(2, 0, 0)?;
    let error = graph.attention([&x, &none, &none], None, None, PLAIN).unwrap_err();
    assert!(error.to_string().contains("do not go together"), "{error}");
    let _result = graph.attention([&x, &x, &x], None, None, PLAIN)?;
    graph.synchronize()?;
    assert!(!machine.counts().kernels.keys().any(|kernel| kernel.contains("copy")), "{:?}", machine.counts().kernels);
    Ok(())
}

#[rstest]
#[case::bias(|graph: &Graph, s, noise: &Value| by_heads(graph, &s, |s| binary(graph, Binary::Add, noise, s)))]
#[case::scaled_bias(|graph: &Graph, s, noise: &Value| affine(graph, &by_heads(graph, &s, |s| binary(graph, Binary::Add, s, noise))?, -2.0, 0.0))]
#[case::mask_and_bias(|graph: &Graph, s, noise: &Value| by_heads(graph, &s, |s| binary(graph, Binary::Add, &fill(graph, s, noise, -0.5, f32::NEG_INFINITY)?, noise)))]
#[case::some_rows_hidden(|graph: &Graph, s, noise: &Value| by_heads(graph, &s, |s| fill(graph, s, &noise.narrow(3, 0, 1)?, 0.0, f32::NEG_INFINITY)))]
#[case::least_float(|graph: &Graph, s, noise: &Value| by_heads(graph, &s, |s| binary(graph, Binary::Add, s, &fill(graph, noise, noise, -0.5, f32::MIN)?)))]
fn attention_is_found_through_masks_and_biases(
    #[case] masking: Masking,
    #[values(DType::F32, DType::F16)] dtype: DType,
) {
    let launched = attention(dtype, masking);
    assert!(!stores_scores(&launched), "{launched:?}");
}

#[rstest]
#[case::finite_fill(|graph: &Graph, s, noise: &Value| by_heads(graph, &s, |s| fill(graph, s, noise, 0.0, 1.0)))]
#[case::capped(|graph: &Graph, s, _: &Value| unary(graph, Unary::Tanh, &s))]
#[case::other_rows(|graph: &Graph, s, _: &Value| graph.reshape(&graph.reshape(&s, &[4, 7, 5])?.permute(&[0, 2, 1])?, &[4, 5, 7]))]
#[case::normed_twice(|graph: &Graph, s, _: &Value| graph.rows(RowKind::RmsNorm, 0.1, &s, None, None))]
fn what_only_resembles_attention_keeps_its_own_values(#[case] masking: Masking) {
    assert!(stores_scores(&attention(DType::F32, masking)));
}

#[rstest]
#[case::ample(64 * support::MIB, true)]
#[case::short(support::MIB, false)]
fn the_scores_of_a_wide_f32_head_are_stored_only_where_there_is_room(#[case] budget: usize, #[case] stored: bool) {
    let machine = support::machine(&["gfx1100"]);
    let graph =
        super::open(support::options_on(&machine, 0).memory_budget(budget).allocator(roctane::AllocatorKind::Direct));
    let (queries, keys) = (seeded(&graph, 1, &[1, 32, 512], DType::F32), seeded(&graph, 2, &[1, 512, 32], DType::F32));
    // While attention is recorded, less is free than four times its scores.
    let ballast = graph.device().available().unwrap().bytes - 8 * support::KIB;
    let ballast = graph.device().empty(&[if stored { 0 } else { ballast }], DType::U8).unwrap();
    let weights = graph.rows(RowKind::Softmax, 0.0, &graph.matmul(&queries, &keys).unwrap(), None, None).unwrap();
    let result = graph.matmul(&weights, &queries.narrow(2, 0, 8).unwrap()).unwrap();
    drop(ballast);
    host(&graph, &result).unwrap();
    let launched = machine.counts().kernels.into_iter().map(|(name, counts)| (name, counts.launches)).collect();
    assert_eq!(stores_scores(&launched), stored, "{launched:?}");
}
