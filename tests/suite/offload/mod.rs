//! Weights that do not fit, and the memory limit. The simulator runs copies and kernels as late and as far out of order
//! as their events allow, so a missing event gives a wrong result.

mod eager;
mod faults;
mod files;
mod kinds;
mod limit;
mod streaming;

use roctane::lazy::{Generation, Graph, Pointwise, Value, WeightScope};
use roctane::{AllocatorKind, DType, Device, DeviceOptions, Result, Unary, WeightFile};
use roctane_sim::Machine;
use tempfile::NamedTempFile;

use crate::support::{self, KIB, Seeded, f32_bytes, unpadded_file};

const WIDTH: usize = 160;
/// The bytes of a layer, which is just long enough to be streamed.
const LAYER: usize = 100 * KIB;
/// It holds 15 layers beside its margin, and the ring takes two of those.
const CARD: &str = "gfx1100,memory=1600KiB";
const LAYERS: usize = 24;

fn graph_of(options: DeviceOptions) -> Graph {
    let device = Device::open(options.transfer_chunk(64 * KIB)).unwrap();
    device.set_generation(Generation::Never);
    Graph::new(device)
}

fn offloading(machine: &Machine) -> DeviceOptions {
    support::options_on(machine, 0).allocator(AllocatorKind::Offload).pinned_weights(usize::MAX)
}

fn small_card() -> (Machine, Graph) {
    let machine = support::machine(&[CARD]);
    let graph = graph_of(offloading(&machine));
    (machine, graph)
}

fn large_card() -> Graph {
    graph_of(support::options_on(&support::machine(&["gfx1100"]), 0))
}

fn matrix(seed: usize) -> Vec<f32> {
    Seeded::new(seed as u64 + 100).values(WIDTH * WIDTH).iter().map(|value| value * 0.2).collect()
}

fn weight(graph: &Graph, values: &[f32], shape: &[usize]) -> Result<Value> {
    let _scope = WeightScope::enter();
    graph.upload(&f32_bytes(values), shape, DType::F32)
}

/// Layers with these seeds, which have no file behind them.
fn uploaded(graph: &Graph, seeds: impl IntoIterator<Item = usize>) -> Result<Vec<Value>> {
    seeds.into_iter().map(|seed| weight(graph, &matrix(seed), &[WIDTH, WIDTH])).collect()
}

/// A file of the layers with these seeds, each named by its seed.
fn file_bytes(seeds: impl IntoIterator<Item = usize>) -> Vec<u8> {
    let layers: Vec<_> = seeds.into_iter().map(|seed| (seed.to_string(), f32_bytes(&matrix(seed)))).collect();
    let stored = layers.iter().map(|(name, bytes)| (&name[..], "F32", &[WIDTH, WIDTH][..], &bytes[..]));
    unpadded_file(&stored.collect::<Vec<_>>())
}

fn saved(seeds: impl IntoIterator<Item = usize>) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, file_bytes(seeds)).unwrap();
    file
}

fn loaded(graph: &Graph, file: &NamedTempFile, seeds: impl IntoIterator<Item = usize>) -> Result<Vec<Value>> {
    let file = WeightFile::open(file)?;
    let layers = seeds.into_iter().map(|seed| graph.load(&file, &seed.to_string())).collect::<Result<_>>()?;
    graph.finish_loading().map(|()| layers)
}

fn input() -> Vec<f32> {
    Seeded::new(1).values(WIDTH)
}

/// Records each layer and a `tanh`, and waits for nothing.
fn forward<'a>(graph: &Graph, layers: impl IntoIterator<Item = &'a Value>) -> Result<Value> {
    layers.into_iter().try_fold(graph.upload(&f32_bytes(&input()), &[1, WIDTH], DType::F32)?, |x, layer| {
        let product = graph.matmul(&x, &layer.permute(&[1, 0])?)?;
        graph.pointwise(Pointwise::Unary(Unary::Tanh), &[(&product).into()])
    })
}

fn host(graph: &Graph, value: &Value) -> Result<Vec<f32>> {
    graph.read(&graph.pointwise(Pointwise::Cast(DType::F32), &[value.into()])?)?.to_vec()
}

fn pass<'a>(graph: &Graph, layers: impl IntoIterator<Item = &'a Value>) -> Result<Vec<f32>> {
    host(graph, &forward(graph, layers)?)
}

/// What a card that holds every layer gives, which is checked against the host's arithmetic.
fn resident(seeds: impl IntoIterator<Item = usize> + Clone) -> Vec<f32> {
    let graph = large_card();
    let result = pass(&graph, &uploaded(&graph, seeds.clone()).unwrap()).unwrap();
    let layer = |x: Vec<f64>, seed| {
        let output = |line: &[f32]| line.iter().zip(&x).map(|(&w, x)| f64::from(w) * x).sum::<f64>().tanh();
        matrix(seed).chunks(WIDTH).map(output).collect()
    };
    let expected = seeds.into_iter().fold(input().into_iter().map(f64::from).collect(), layer);
    assert!(support::relative_error(&result, &expected) < 1e-4);
    result
}

fn allocations(machine: &Machine) -> u64 {
    ["hipMalloc", "hipHostMalloc", "hipFree", "hipHostFree"].map(|call| machine.counts().calls_to(call)).iter().sum()
}

/// The bytes that `work` uploads.
fn uploads(machine: &Machine, work: impl FnOnce()) -> usize {
    let before = machine.counts().uploads.bytes;
    work();
    (machine.counts().uploads.bytes - before) as usize
}
