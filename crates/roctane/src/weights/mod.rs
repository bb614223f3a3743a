//! Files of weights (safetensors, GGUF and `torch.save`), and loading them onto a device.

mod cursor;
mod file;
mod gguf;
mod header;
mod layout;
mod load;
mod lora;
mod origin;
mod safetensors;
mod scales;
mod strided;
mod torch;

pub use file::WeightFile;
pub use header::WeightInfo;
pub use load::{LoadOptions, LoadProgress};
pub use lora::{LoraTarget, Loras};
pub(crate) use lora::{Update, updates};
pub(crate) use origin::Origin;
pub use safetensors::explain_safetensors;
pub use scales::{Asked, Scales, Scaling};
