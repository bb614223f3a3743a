//! The lazy graph, through the interface that the adapters use.

mod burn;
mod loras;
mod patterns;
mod programs;
mod random;
mod relay;
mod small;
mod timing;
mod tokens;

use roctane::lazy::{Generation, Graph, Pointwise, Value};
use roctane::{Binary, DType, Device, DeviceOptions, Result, Unary};
use roctane_sim::Machine;

use crate::support::{self, Seeded};

/// A graph that fuses, and runs its expressions step by step, which spares a compilation for each.
fn open(options: DeviceOptions) -> Graph {
    let device = Device::open(options.fusion(true)).unwrap();
    device.set_generation(Generation::Never);
    Graph::new(device)
}

/// The same on a simulated machine, which counts its launches.
fn counted() -> (Machine, Graph) {
    let machine = support::machine(&["gfx1100"]);
    let graph = open(support::options_on(&machine, 0));
    (machine, graph)
}

fn launches(machine: &Machine) -> u64 {
    machine.counts().kernels.values().map(|kernel| kernel.launches).sum()
}

/// Stored values from -1 to 1.
fn seeded(graph: &Graph, seed: u64, shape: &[usize], dtype: DType) -> Value {
    let values = Seeded::new(seed).values(shape.iter().product());
    graph.eager(|device| device.cast(&device.tensor_from_slice(&values, shape)?, dtype)).unwrap()
}

fn host(graph: &Graph, value: &Value) -> Result<Vec<f32>> {
    graph.device().cast(&graph.read(value)?, DType::F32)?.to_vec()
}

fn unary(graph: &Graph, function: Unary, x: &Value) -> Result<Value> {
    graph.pointwise(Pointwise::Unary(function), &[x.into()])
}

fn binary(graph: &Graph, function: Binary, a: &Value, b: &Value) -> Result<Value> {
    graph.pointwise(Pointwise::Binary(function), &[a.into(), b.into()])
}

fn affine(graph: &Graph, x: &Value, scale: f64, shift: f64) -> Result<Value> {
    graph.pointwise(Pointwise::Affine, &[x.into(), scale.into(), shift.into()])
}

fn cast(graph: &Graph, x: &Value, dtype: DType) -> Result<Value> {
    graph.pointwise(Pointwise::Cast(dtype), &[x.into()])
}
