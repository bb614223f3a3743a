//! Safetensors files, and loading them onto a device.

mod file;
mod header;
mod layout;
mod load;

pub use file::WeightFile;
pub use header::WeightInfo;
pub use load::{LoadOptions, LoadProgress};
