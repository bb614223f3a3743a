//! The arguments that several commands share.

use std::fs;
use std::path::Path;

use roctane::{AllocatorKind, ByteSize, Device, DeviceOptions};
use roctane_vae::{Model, Options, Precision};

use crate::Result;
use crate::terminal::Bar;

/// How a VAE runs on the device.
#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub struct Compute {
    /// The type to compute in: auto, f32, f16 or bf16
    #[arg(long, default_value = "auto")]
    dtype: Precision,

    /// The most device memory to use beyond the weights, such as 512MiB or 2G
    #[arg(long, value_name = "SIZE")]
    memory_budget: Option<ByteSize>,

    /// caching, direct, arena, managed or spill
    #[arg(long, value_name = "NAME")]
    allocator: Option<AllocatorKind>,
}

impl Compute {
    pub fn open(&self, mut options: DeviceOptions) -> Result<Device> {
        if let Some(ByteSize(bytes)) = self.memory_budget {
            options = options.memory_budget(bytes);
        }
        if let Some(kind) = self.allocator {
            options = options.allocator(kind);
        }
        Ok(Device::open(options)?)
    }

    /// Options that show a bar for as long as they live.
    pub fn load_options(&self) -> Options<'static> {
        let bar = Bar::bytes("loading");
        Options::new().precision(self.dtype).progress(move |progress| bar.show(progress))
    }
}

pub fn open_model(source: &Path) -> Result<Model> {
    let bar = Bar::bytes("downloading");
    Ok(Model::open_with_progress(source, |progress| bar.show(progress))?)
}

/// Inputs and outputs share an extension, so one slip could cost a model or a latent.
pub fn refuse_to_overwrite(out: &Path, inputs: [&Path; 2]) -> Result {
    let Ok(target) = fs::canonicalize(out) else { return Ok(()) };
    match inputs.iter().find(|input| fs::canonicalize(input).is_ok_and(|input| input == target)) {
        Some(input) => Err(format!("--out would overwrite the input {}; give another name", input.display()).into()),
        None => Ok(()),
    }
}
