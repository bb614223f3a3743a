//! Kernel compilation.

mod program;

pub(crate) use program::Program;

/// One compiled kernel program.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CodeObject {
    /// A name that is unique among the chip's programs and safe as a file name, with no extension.
    pub name: String,
    /// The ELF code object.
    pub bytes: Vec<u8>,
}

/// Compiles every kernel for an architecture such as `gfx1100`. It needs the compiler, but no GPU.
///
/// Of the options, only the cache folder and the ROCm path matter.
pub fn compile_kernels(arch: &str, options: crate::DeviceOptions) -> crate::Result<Vec<CodeObject>> {
    let _ = (crate::Chip::from_arch(arch)?, options);
    Err(crate::Error::NoCompiler { cause: "this build has no compiler".into(), remedy: "use a later one".into() })
}
