//! Trains a small convolutional network. Only `Device::rocm` is Roctane's.
//!
//! From the root of the repository, with `ROCTANE_DEVICE=sim:gfx1100` if there is no GPU:
//! `cargo run --release --manifest-path crates/roctane-burn/Cargo.toml --example train`

#[path = "models/bars.rs"]
mod bars;

use burn::prelude::*;

fn main() {
    let device = Device::rocm(0).autodiff();
    device.seed(7);
    let losses = bars::Network::new(&device).train_on(bars::batch(&device), 25);
    for (step, loss) in losses.iter().enumerate().step_by(4) {
        println!("step {step:2}: loss {loss:.4}");
    }
}
