//! The test suite of the runtime and the VAE crate: one binary, one module a topic.

mod devices;
mod families;
mod faults;
mod files;
mod general;
mod graph;
mod groups;
mod growth;
mod loading;
mod memory;
mod offload;
mod ops;
mod policy;
mod products;
mod support;
mod transfer;
mod vae;
mod video;
