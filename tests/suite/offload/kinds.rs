//! Each form that a weight can take.

use roctane::lazy::Blocks;
use roctane::{BlockFormat, FilterOptions, LoraTarget, Loras};
use rstest::rstest;

use super::*;

fn cast(graph: &Graph, x: &Value, dtype: DType) -> Result<Value> {
    graph.pointwise(Pointwise::Cast(dtype), &[x.into()])
}

fn seeded(graph: &Graph, seed: usize, shape: &[usize], dtype: DType) -> Result<Value> {
    let values = Seeded::new(seed as u64).values(shape.iter().product());
    cast(graph, &graph.upload(&f32_bytes(&values), shape, DType::F32)?, dtype)
}

/// Applies weights of one kind, each to the same input, on a card that they overflow and on one that they do not.
fn assert_streams(
    count: usize,
    make: impl Fn(&Graph, usize) -> Result<Value>,
    apply: impl Fn(&Graph, &Value) -> Result<Value>,
) {
    let (machine, graph) = small_card();
    let load = |graph: &Graph| {
        let _scope = WeightScope::enter();
        (0..count).map(|seed| make(graph, seed).unwrap()).collect::<Vec<_>>()
    };
    let run = |graph: &Graph, weights: &[Value]| {
        let results: Vec<_> = weights.iter().map(|weight| apply(graph, weight).unwrap()).collect();
        graph.flush().unwrap();
        results.iter().map(|result| host(graph, result).unwrap()).collect::<Vec<_>>()
    };
    let (large, weights) = (large_card(), load(&graph));
    let expected = run(&large, &load(&large));
    assert!(expected[0] != expected[1] && expected[0].iter().all(|value| value.is_finite()));
    // Filters are packed in the first pass, so they settle a pass later than the others.
    (0..3).for_each(|_| assert!(run(&graph, &weights) == expected));
    let (calls, before) = (allocations(&machine), graph.device().memory().streamed);
    assert!(run(&graph, &weights) == expected);
    assert!(allocations(&machine) == calls && graph.device().memory().streamed > before);
    drop((weights, graph));
    support::assert_clean(&machine);
}

fn linear(graph: &Graph, weight: &Value) -> Result<Value> {
    graph.matmul(&seeded(graph, 99, &[1, weight.shape()[1]], weight.dtype())?, &weight.permute(&[1, 0])?)
}

#[rstest]
#[case::merged(DType::BF16, 96)]
#[case::beside_fp8(DType::F8E4M3, 192)]
fn weights_with_a_lora_stream(#[case] stored: DType, #[case] lines: usize) {
    let [down, up] = [4 * 512, lines * 4].map(|count| f32_bytes(&Seeded::new(1).values(count)));
    let file = unpadded_file(&[("a.lora_A", "F32", &[4, 512], &down), ("a.lora_B", "F32", &[lines, 4], &up)]);
    let mut loras = Loras::new();
    loras.add(WeightFile::from_memory("lora", file).unwrap(), 1.0).unwrap();
    let adapted = |graph: &Graph, seed| {
        let base = cast(graph, &seeded(graph, seed, &[lines, 512], stored)?, DType::BF16)?;
        Ok(loras.apply(LoraTarget::Denoiser, || graph.adapted("a.weight", &base, false))?.unwrap())
    };
    assert_streams(18, adapted, linear);
}

#[test]
fn fp8_weights_stream_as_their_codes() {
    let codes = |graph: &Graph, seed| {
        let finite: Vec<_> = Seeded::new(seed as u64).bytes(192 * 512).iter().map(|code| code & 0xbf).collect();
        cast(graph, &graph.upload(&finite, &[192, 512], DType::F8E4M3)?, DType::BF16)
    };
    assert_streams(18, codes, linear);
}

#[test]
fn gguf_blocks_stream() {
    let (format, shape) = (BlockFormat::Q8_0, &[192, 512]);
    let blocks = |graph: &Graph, seed| {
        let mut bytes = Seeded::new(seed as u64).bytes(192 * 512 / format.values() * format.bytes());
        // The high byte of each block's scale.
        bytes.chunks_mut(format.bytes()).for_each(|block| block[1] = 0x20);
        graph.upload(&bytes, &[bytes.len()], DType::U8)
    };
    assert_streams(18, blocks, |graph, bytes| {
        graph.quantized_matmul(&seeded(graph, 99, &[1, 512], DType::F32)?, Blocks { bytes, format, shape, side: None })
    });
}

#[test]
fn filters_stream_in_their_packed_form() {
    let filter = |graph: &Graph, seed| seeded(graph, seed, &[64, 64, 3, 3], DType::F32);
    assert_streams(12, filter, |graph, filter| {
        graph.conv2d(
            &seeded(graph, 99, &[1, 64, 3, 3], DType::F32)?,
            filter,
            None,
            FilterOptions::default(),
            [[0; 2]; 2],
        )
    });
}
