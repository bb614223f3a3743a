//! The device handle.

mod options;
mod selector;

use std::fmt;
use std::sync::Arc;

pub use options::DeviceOptions;
pub use selector::Selector;

use crate::compile::Program;
use crate::memory::Buffer;
use crate::{Available, Chip, Error, MemoryStats, Result, Tensor};

pub(crate) enum Context {}

/// A handle to one GPU.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    pub(crate) scope: Scope,
}

/// What one handle does differently from the others of its device.
#[derive(Clone, Default)]
pub(crate) struct Scope {
    /// Allocations count as weights.
    pub weights: bool,
}

#[allow(missing_docs, unused_variables)]
impl Device {
    pub fn open(options: DeviceOptions) -> Result<Self> {
        options.resolve(|name| std::env::var_os(name))?;
        Err(Error::NoGpu { cause: "this build has no driver".into(), remedy: "use a later one".into() })
    }
    pub fn chip(&self) -> &Chip {
        match *self.context {}
    }
    pub fn selector(&self) -> &Selector {
        match *self.context {}
    }
    pub fn synchronize(&self) -> Result<()> {
        match *self.context {}
    }
    pub fn memory(&self) -> MemoryStats {
        match *self.context {}
    }
    pub fn available(&self) -> Result<Available> {
        match *self.context {}
    }
    pub fn release_cache(&self) {
        match *self.context {}
    }
    pub fn reset_peak(&self) {
        match *self.context {}
    }
    pub fn compilations(&self) -> usize {
        match *self.context {}
    }
    pub fn for_weights(&self) -> Self {
        match *self.context {}
    }
    pub(crate) fn of(buffer: &Buffer) -> Self {
        match *buffer.context {}
    }
    pub(crate) fn owns(&self, tensor: &Tensor) -> bool {
        match *self.context {}
    }
    pub(crate) fn check_owns(&self, tensor: &Tensor) -> Result<()> {
        match *self.context {}
    }
    pub(crate) fn alloc(&self, bytes: usize) -> Result<Arc<Buffer>> {
        match *self.context {}
    }
    pub(crate) fn alloc_filled(&self, bytes: &[u8]) -> Result<Arc<Buffer>> {
        match *self.context {}
    }
    pub(crate) fn alloc_copy(&self, source: &Buffer) -> Result<Arc<Buffer>> {
        match *self.context {}
    }
    pub(crate) fn upload(&self, buffer: &Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        match *self.context {}
    }
    pub(crate) fn download(&self, buffer: &Buffer, offset: usize, out: &mut [u8]) -> Result<()> {
        match *self.context {}
    }
    pub(crate) fn launch(
        &self,
        program: &Program,
        kernel: &'static str,
        grid: [u32; 3],
        threads: u32,
        args: &impl bytemuck::Pod,
    ) -> Result<()> {
        match *self.context {}
    }
    pub(crate) fn compile(&self, programs: &[Program]) -> Result<()> {
        match *self.context {}
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.selector(), self.chip())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
