//! Burn's `rocm` device, mostly against its CPU backend. `ROCTANE_TEST_DEVICE` names the device under test.

#[macro_use]
mod support;

#[path = "../examples/models/bars.rs"]
mod bars;
mod device;
mod distributed;
#[path = "../examples/models/flux.rs"]
mod flux;
mod fusion;
mod gradients;
mod indexing;
mod layers;
mod models;
mod networks;
mod offload;
mod patterns;
mod pointwise;
mod pretrained;
mod quantized;
mod reductions;
#[path = "../examples/models/regression.rs"]
mod regression;
#[path = "../examples/models/vae.rs"]
mod vae;
