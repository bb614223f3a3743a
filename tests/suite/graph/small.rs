//! Weights in blocks and in fp8: their products, the attention that those feed, and every other op that reads them.

use roctane::lazy::{Blocks, Generation, Graph, RowKind, Scoring, Value, WeightScope};
use roctane::{Binary, BlockFormat, DType, Result, Unary, bf16, f16};
use roctane_sim::Machine;
use rstest::rstest;

use super::{affine, binary, cast, counted, host, launches, open, seeded, unary};
use crate::support::{self, Seeded, relative_error};

const DEPTH: usize = 64;

pub(super) fn weight(graph: &Graph, seed: u64, shape: &[usize], dtype: DType) -> Value {
    let _scope = WeightScope::enter();
    seeded(graph, seed, shape, dtype)
}

/// `[lines, DEPTH]` in Q8_0, and its values.
pub(super) struct Matrix {
    bytes: Value,
    shape: [usize; 2],
    pub values: Vec<f32>,
}

impl Matrix {
    pub fn new(graph: &Graph, seed: u64, lines: usize, scale: f32) -> Self {
        let codes = Seeded::new(seed).bytes(lines * DEPTH);
        let block = |codes: &[u8]| [&f16::from_f32(scale).to_le_bytes(), codes].concat();
        let bytes: Vec<u8> = codes.chunks(32).flat_map(block).collect();
        let _scope = WeightScope::enter();
        let bytes = graph.upload(&bytes, &[bytes.len()], DType::U8).unwrap();
        Self { bytes, shape: [lines, DEPTH], values: codes.iter().map(|&code| f32::from(code as i8) * scale).collect() }
    }

    pub fn blocks(&self) -> Blocks<'_> {
        Blocks { bytes: &self.bytes, format: BlockFormat::Q8_0, shape: &self.shape, side: None }
    }
}

/// Rows times the transpose of lines, both `depth` long.
pub(super) fn product(rows: &[f32], lines: &[f32], depth: usize) -> Vec<f32> {
    let dot = |row: &[f32], line: &[f32]| row.iter().zip(line).map(|(&a, &b)| f64::from(a * b)).sum::<f64>() as f32;
    rows.chunks(depth).flat_map(|row| lines.chunks(depth).map(move |line| dot(row, line))).collect()
}

fn launches_of(machine: &Machine, graph: &Graph, work: impl Fn() -> Result<Value>) -> u64 {
    host(graph, &work().unwrap()).unwrap();
    let (before, _result) = (launches(machine), work().unwrap());
    graph.synchronize().unwrap();
    launches(machine) - before
}

#[rstest]
#[case::few_rows_of_f32(2, DType::F32, 1e-5)]
#[case::many_rows_of_bf16(40, DType::BF16, 1e-2)]
#[case::many_rows_of_f32(40, DType::F32, 1e-2)]
fn a_product_with_blocks_takes_its_ending(
    #[case] rows: usize,
    #[case] dtype: DType,
    #[case] tolerance: f64,
) -> Result<()> {
    let (machine, graph) = counted();
    graph.device().set_generation(Generation::Wait);
    let (matrix, x) = (Matrix::new(&graph, 1, 16, 1.0 / 256.0), seeded(&graph, 2, &[1, rows, DEPTH], dtype));
    let (bias, gate) = (weight(&graph, 3, &[16], dtype), seeded(&graph, 4, &[1, 1, 16], dtype));
    let residual = seeded(&graph, 5, &[1, rows, 16], dtype);
    let layer = || {
        let biased = binary(&graph, Binary::Add, &graph.quantized_matmul(&x, matrix.blocks())?, &bias)?;
        let gated = binary(&graph, Binary::Mul, &gate, &unary(&graph, Unary::Relu, &biased)?)?;
        binary(&graph, Binary::Add, &residual, &gated)
    };
    let [rows, bias, gate, residual] = [&x, &bias, &gate, &residual].map(|value| host(&graph, value).unwrap());
    let ended = |(at, sum): (usize, f32)| residual[at] + gate[at % 16] * (sum + bias[at % 16]).max(0.0);
    let expected: Vec<_> = product(&rows, &matrix.values, DEPTH).into_iter().enumerate().map(ended).collect();
    let error = relative_error(&host(&graph, &layer()?)?, &expected);
    assert!(error < tolerance, "the error is {error}");

    // Alone, a product of f32 rows ends in a cast, which the gate and the residual then share.
    let alone = launches_of(&machine, &graph, || graph.quantized_matmul(&x, matrix.blocks()));
    assert_eq!(launches_of(&machine, &graph, layer), alone);
    Ok(())
}

#[test]
fn products_with_blocks_write_into_a_join() -> Result<()> {
    let (machine, graph) = counted();
    let (matrix, x) = (Matrix::new(&graph, 1, 16, 1.0 / 256.0), seeded(&graph, 2, &[40, DEPTH], DType::BF16));
    let one = || graph.quantized_matmul(&x, matrix.blocks());
    let both = || graph.join(&[&one()?, &one()?], 1);
    assert_eq!(host(&graph, &both()?.narrow(1, 16, 16)?)?, host(&graph, &one()?)?);
    assert_eq!(launches_of(&machine, &graph, both), 2 * launches_of(&machine, &graph, one));
    Ok(())
}

#[test]
fn rows_of_f32_that_several_products_read_are_rounded_once_and_their_results_are_joined_in_bf16() -> Result<()> {
    let (machine, graph) = counted();
    let (matrix, x) = (Matrix::new(&graph, 1, 16, 1.0 / 256.0), seeded(&graph, 2, &[40, DEPTH], DType::F32));
    let both = |x: &Value| {
        graph.join(&[&graph.quantized_matmul(x, matrix.blocks())?, &graph.quantized_matmul(x, matrix.blocks())?], 1)
    };
    let by_hand = || cast(&graph, &both(&cast(&graph, &x, DType::BF16)?)?, DType::F32);
    assert_eq!(host(&graph, &both(&x)?)?, host(&graph, &by_hand()?)?);
    assert_eq!(launches_of(&machine, &graph, || both(&x)), launches_of(&machine, &graph, by_hand));
    Ok(())
}

/// Two heads of 32, whose keys and values follow those of a stored cache.
fn attention(graph: &Graph, qkv: &Value, cache: &Value, is_one_op: bool) -> Result<Value> {
    let tokens = qkv.shape()[0];
    let heads = |at: usize| graph.reshape(&qkv.narrow(1, 64 * at, 64)?, &[tokens, 2, 32])?.permute(&[1, 0, 2]);
    let normed = |at| graph.rows(RowKind::RmsNorm, 1e-6, &heads(at)?, None, None);
    let (keys, values) = (graph.join(&[cache, &normed(1)?], 1)?, graph.join(&[cache, &heads(2)?], 1)?);
    if is_one_op {
        let [q, k, v] = [normed(0)?, keys, values].map(|x| graph.reshape(&x, &[&[1], x.shape()].concat()));
        let scoring = Scoring { scale: 0.2, cap: None, causal: false, nan_if_hidden: false };
        return graph.attention([&q?, &k?, &v?], None, None, scoring);
    }
    let scores = affine(graph, &graph.matmul(&normed(0)?, &keys.permute(&[0, 2, 1])?)?, 0.2, 0.0)?;
    graph.matmul(&graph.rows(RowKind::Softmax, 0.0, &scores, None, None)?, &values)
}

#[rstest]
#[case::many_queries(40, true)]
#[case::few_queries(2, false)]
fn attention_that_blocks_feed_is_in_bf16_and_cannot_overflow(
    #[case] tokens: usize,
    #[case] narrows: bool,
    #[values(false, true)] is_one_op: bool,
) -> Result<()> {
    let graph = open(support::options().device("sim:gfx1100".parse()?));
    let (matrix, x) = (Matrix::new(&graph, 1, 192, 4096.0), seeded(&graph, 2, &[tokens, DEPTH], DType::F32));
    let cache = seeded(&graph, 3, &[2, 5, 32], DType::F32);
    let actual = host(&graph, &attention(&graph, &graph.quantized_matmul(&x, matrix.blocks())?, &cache, is_one_op)?)?;

    let exact = product(&host(&graph, &x)?, &matrix.values, DEPTH);
    let exact = graph.eager(|device| device.tensor_from_slice(&exact, &[tokens, 192]))?;
    let expected = host(&graph, &attention(&graph, &exact, &cache, false)?)?;
    let is_bf16 = |values: &[f32]| values.iter().all(|&value| bf16::from_f32(value).to_f32() == value);
    assert_eq!((is_bf16(&actual), is_bf16(&expected)), (narrows, false));
    assert!(expected.iter().any(|&value| value > f16::MAX.to_f32()));
    let error = relative_error(&actual, &expected);
    assert!(error < if narrows { 1e-2 } else { 1e-5 }, "the error is {error}");
    Ok(())
}

#[test]
fn a_lookup_widens_only_its_lines_and_any_other_op_all_of_them() -> Result<()> {
    let (_machine, graph) = counted();
    let matrix = Matrix::new(&graph, 1, 64, 0.5);
    let ids = graph.device().tensor_from_slice(&[63u32, 2], &[2])?;
    // The first lookup makes the device's records of bad indices.
    graph.index_select(&matrix.bytes, 0, (&ids).into())?;
    let (held, table) = (graph.device().memory().weights, graph.dequantize(matrix.blocks())?);
    let expected = [63, 2].map(|line| &matrix.values[line * DEPTH..][..DEPTH]).concat();
    assert_eq!(host(&graph, &graph.index_select(&table, 0, (&ids).into())?)?, expected);
    assert_eq!(graph.device().memory().weights, held);
    assert_eq!(host(&graph, &table)?, matrix.values);
    assert_eq!(graph.device().memory().weights, held + 4 * matrix.values.len());
    Ok(())
}

#[rstest]
#[case(DType::F8E4M3, DType::BF16)]
#[case(DType::F8E5M2, DType::F16)]
fn an_fp8_weight_stays_one_byte_and_gives_the_values_of_its_widening(#[case] stored: DType, #[case] dtype: DType) {
    let (_machine, graph) = counted();
    let (graph, x) = (&graph, seeded(&graph, 2, &[2, 40, DEPTH], dtype));
    let codes = weight(graph, 1, &[DEPTH, DEPTH], stored);
    let wide = graph.eager(|device| device.cast(&graph.read(&codes)?, dtype)).unwrap();
    let ids = graph.device().tensor_from_slice(&[5u32, 0], &[2]).unwrap();
    let turned = |matrix: Value| matrix.permute(&[1, 0]);
    type Reader<'a> = &'a dyn Fn(&Value) -> Result<Value>;
    let readers: [Reader; 7] = [
        &|weight| graph.matmul(&x, &turned(weight.clone())?.broadcast_to(&[2, DEPTH, DEPTH])?),
        &|weight| graph.matmul(&x, &turned(weight.narrow(0, 16, 32)?)?),
        &|weight| graph.matmul(&x.narrow(2, 0, 32)?, &turned(weight.narrow(1, 32, 32)?)?),
        &|weight| graph.matmul(&x, weight),
        &|weight| graph.index_select(weight, 0, (&ids).into()),
        &|weight| graph.index_select(weight, 1, (&ids).into()),
        &|weight| affine(graph, weight, 3.0, 1.0),
    ];
    let expected = readers.map(|reader| host(graph, &reader(&wide).unwrap()).unwrap());
    let (held, small) = (graph.device().memory().weights, cast(graph, &codes, dtype).unwrap());
    for (at, (reader, expected)) in readers.iter().zip(expected).enumerate() {
        // The first two multiply by the codes, in a kernel that sums in another order. A rare last bit then differs.
        let error = relative_error(&host(graph, &reader(&small).unwrap()).unwrap(), &expected);
        assert!(error <= if at < 2 { 1e-3 } else { 0.0 }, "reader {at}: {error}");
    }
    assert!(small.is_fp8());
    assert_eq!(graph.device().memory().weights, held);
}

#[test]
fn a_write_to_the_codes_leaves_what_was_widened_from_them() -> Result<()> {
    let (_machine, graph) = counted();
    for is_lent in [false, true] {
        let mut codes = weight(&graph, 1, &[4, 8], DType::F8E4M3);
        let (expected, small) = (host(&graph, &codes)?, cast(&graph, &codes, DType::BF16)?);
        let memory = if is_lent {
            graph.expose(&codes)?
        } else {
            graph.make_exclusive(&mut codes).and_then(|()| graph.read(&codes))?
        };
        graph.device().copy(&graph.device().zeros(&[4, 8], DType::F8E4M3)?, &memory)?;
        assert_eq!((host(&graph, &codes)?, host(&graph, &small)?), (vec![0.0; 32], expected));
    }
    Ok(())
}
