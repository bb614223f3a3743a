//! Trains on every GPU at once, with Burn's own distributed data parallelism. Only `Device::rocm` is Roctane's.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100,count=2` if there are no GPUs:
//! `cargo run --release --manifest-path crates/roctane-burn/Cargo.toml --example data_parallel -- 2`

#[path = "models/regression.rs"]
mod regression;

use burn::prelude::*;
use burn::tensor::distributed::{DistributedConfig, ReduceOperation};
use burn::train::ExecutionStrategy;
use regression::{Network, POINTS};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let count: usize = std::env::args().nth(1).map_or(Ok(2), |count| count.parse())?;
    if !POINTS.is_multiple_of(count) {
        return Err(format!("{POINTS} points do not divide among {count} GPUs").into());
    }
    let devices: Vec<_> = (0..count).map(Device::rocm).collect();
    let network = Network::new(&devices[0].clone().autodiff());
    let before = network.error(&devices[0].clone().autodiff());

    let strategy = ExecutionStrategy::ddp(devices.clone(), DistributedConfig { all_reduce_op: ReduceOperation::Mean });
    let network = network.fit(strategy, POINTS / count, 20, "target/data-parallel".as_ref());
    println!("on {count} GPUs, the loss fell from {before:.4} to {:.4}", network.error(&devices[0]));
    Ok(())
}
