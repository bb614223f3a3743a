//! Collectives. The simulator puts off every copy, kernel and collective, so a missing event gives wrong values.

mod failures;
mod results;

use std::time::Duration;

use roctane::{DType, Device, Pending, Rank, Result, Tensor};
use roctane_sim::Machine;

use crate::support;

/// Long enough for a busy machine, in a test that expects no timeout.
const PATIENT: Duration = Duration::from_secs(120);

fn devices(machine: &Machine, count: usize, timeout: Duration) -> Vec<Device> {
    (0..count).map(|index| Device::open(support::options_on(machine, index).group_timeout(timeout)).unwrap()).collect()
}

fn group(count: usize, timeout: Duration) -> (Machine, Vec<Rank>) {
    let machine = support::machine(&vec!["gfx1100"; count]);
    let ranks = Rank::of_devices(&devices(&machine, count, timeout)).unwrap();
    (machine, ranks)
}

fn upload(device: &Device, values: &[f64], shape: &[usize], dtype: DType) -> Tensor {
    device.cast(&device.tensor_from_slice(values, shape).unwrap(), dtype).unwrap()
}

fn host(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.device().cast(tensor, DType::F64)?.to_vec()
}

/// Begins a collective on every rank from this thread, and then finishes them all.
fn on_all(ranks: &[Rank], call: impl Fn(&Rank) -> Result<Pending>) -> Vec<Tensor> {
    let begun: Vec<_> = ranks.iter().map(|rank| call(rank).unwrap()).collect();
    begun.into_iter().map(|pending| pending.finish().unwrap()).collect()
}

/// Gives each item a thread.
fn in_threads<T: Sync, R: Send>(items: &[T], work: impl Fn(usize, &T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = items.iter().enumerate().map(|(at, item)| scope.spawn(move || work(at, item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
