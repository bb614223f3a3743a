//! A code object, loaded into the process.

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use libloading::Library;

use super::abi::{Description, Group};
use crate::compiler::{CodeObject, ThreadBlock, scratch_error};

pub(crate) struct Module {
    library: Library,
    kernels: Vec<(String, usize)>,
    pub(super) thread_block: ThreadBlock,
    /// Gives the address of the calling thread's pointer to its workgroup.
    pub(super) locate: unsafe extern "C" fn() -> *mut *mut Group,
    /// Makes one pass along a chain of lanes.
    pub(super) resume: unsafe extern "C" fn(*mut Group),
}

pub(crate) struct Kernel {
    pub module: Arc<Module>,
    pub name: String,
    /// Where each parameter lies among the arguments' bytes.
    pub parameters: Vec<Range<usize>>,
    pub max_threads: u32,
    pub(super) uses_lds: bool,
    pub(super) start: unsafe extern "C" fn(),
}

impl Module {
    pub fn load(object: CodeObject) -> Result<Self, String> {
        // The loader takes two files of one name to be the same library, so the name must never recur.
        let prefix = format!("roctane-sim-{}-", crate::state::new_handle());
        let mut file = tempfile::Builder::new().prefix(&prefix).tempfile().map_err(scratch_error)?;
        file.write_all(&object.library).map_err(scratch_error)?;
        let refused = |error: libloading::Error| {
            let reason = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
            format!("a kernel can't be loaded: {reason}; set TMPDIR to a folder that is not mounted noexec")
        };
        // SAFETY: the checksum and fingerprint show that this prelude built the library, with these two functions.
        unsafe {
            let library = Library::new(file.path()).map_err(refused)?;
            let locate = *library.get("__sim_locate").map_err(refused)?;
            let resume = *library.get("__sim_resume").map_err(refused)?;
            Ok(Self { library, kernels: object.kernels, thread_block: object.thread_block, locate, resume })
        }
    }

    pub fn kernel(self: &Arc<Self>, name: &str) -> Option<Kernel> {
        let (name, lds_bytes) = self.kernels.iter().find(|(known, _)| known == name)?;
        // SAFETY: each listed kernel has a description, whose arrays hold an entry for each parameter.
        let (description, parameters) = unsafe {
            let description = &**self.library.get::<*const Description>(format!("__sim_kernel_{name}")).ok()?;
            let range = |index| {
                let offset = *description.offsets.add(index) as usize;
                offset..offset + *description.sizes.add(index) as usize
            };
            (description, (0..description.parameters as usize).map(range).collect())
        };
        Some(Kernel {
            module: self.clone(),
            name: name.clone(),
            parameters,
            max_threads: description.max_threads,
            uses_lds: *lds_bytes > 0,
            start: description.start,
        })
    }
}
