//! Files of weights (safetensors, GGUF and `torch.save`), and loading them onto a device.

mod cursor;
mod file;
mod gguf;
mod header;
mod layout;
mod load;
mod origin;
mod safetensors;
mod strided;
mod torch;

pub use file::WeightFile;
pub use header::WeightInfo;
pub use load::{LoadOptions, LoadProgress};
pub(crate) use origin::Origin;
