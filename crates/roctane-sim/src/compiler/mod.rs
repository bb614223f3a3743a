//! The simulator's hiprtc: HIP source in, a shared object for this CPU out.
//!
//! The source is preprocessed behind the prelude, given an entry for each kernel, compiled and linked.

mod code_object;
mod kernels;
mod lds;
mod options;
mod toolchain;

use std::collections::HashMap;
use std::fs;
use std::path::{Component, Path};
use std::sync::{Arc, LazyLock, Mutex};

pub(crate) use self::code_object::CodeObject;
pub(crate) use self::lds::ThreadBlock;
pub(crate) use self::options::Options;
use self::toolchain::Toolchain;
use crate::state::lock;

const PRELUDE: &str = concat!(
    "#line 1 \"<simulator>/lanes.h\"\n",
    include_str!("../../prelude/lanes.h"),
    "#line 1 \"<simulator>/dialect.h\"\n",
    include_str!("../../prelude/dialect.h"),
    "#line 1 \"<simulator>/matrix.h\"\n",
    include_str!("../../prelude/matrix.h"),
);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Sources {
    pub name: String,
    pub text: String,
    /// Each header's name and text.
    pub headers: Vec<(String, String)>,
}

pub(crate) struct Program {
    pub sources: Sources,
    pub log: String,
    pub code: Option<Arc<[u8]>>,
}

/// Names all that a code object depends on besides its source and options: the host's compiler, the CPU's features
/// and the simulator itself. A cache of code objects uses it as the compiler's version.
pub fn compiler_identity() -> String {
    let compiler = Toolchain::get().map_or("no C++ compiler", |toolchain| &toolchain.identity);
    format!("roctane-sim {} ({:016x}), {compiler}", env!("CARGO_PKG_VERSION"), code_object::host_fingerprint())
}

/// The code object, or the log of the failure. Successes are remembered, since tests build machine after machine.
pub(crate) fn compile(sources: Sources, options: Options) -> Result<Arc<[u8]>, String> {
    type Slot = Arc<Mutex<Option<Arc<[u8]>>>>;
    static BUILT: LazyLock<Mutex<HashMap<(Sources, Options), Slot>>> = LazyLock::new(Mutex::default);

    let slot = lock(&BUILT).entry((sources.clone(), options.clone())).or_default().clone();
    let mut slot = lock(&slot);
    match &*slot {
        Some(code) => Ok(code.clone()),
        None => Ok(slot.insert(build(&sources, &options)?.to_bytes().into()).clone()),
    }
}

fn build(sources: &Sources, options: &Options) -> Result<CodeObject, String> {
    let toolchain = Toolchain::get()?;
    let scratch = tempfile::Builder::new().prefix("roctane-sim-").tempdir().map_err(scratch_error)?;
    let folder = scratch.path();
    write_sources(folder, sources, &options.directives)?;

    let (text, names) = kernels::add_entries(&toolchain.preprocess(folder, "source.cc", options)?);
    fs::write(folder.join("kernels.ii"), text).map_err(scratch_error)?;
    toolchain.compile(folder, "kernels.ii", "kernels.o", options)?;
    toolchain.link(folder, "kernels.o", "kernels.so")?;

    let read = |name| fs::read(folder.join(name)).map_err(scratch_error);
    let unreadable = |error| format!("the host compiler's output can't be read: {error}");
    let library = read("kernels.so")?;
    let kernels = lds::by_kernel(&read("kernels.o")?, &names).map_err(unreadable)?;
    let (arch, limit) = (options.arch.clone(), options.arch.lds_bytes());
    if let Some((name, bytes)) = kernels.iter().find(|(_, bytes)| *bytes > limit) {
        return Err(format!("error: local memory ({bytes}) exceeds limit ({limit}) in '{name}'"));
    }
    Ok(CodeObject { arch, kernels, thread_block: lds::thread_block(&library).map_err(unreadable)?, library })
}

fn write_sources(folder: &Path, sources: &Sources, directives: &str) -> Result<(), String> {
    for (name, text) in &sources.headers {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(format!("error: the header name `{name}` must be a relative path with no `..`"));
        }
        let path = folder.join("include").join(name);
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| fs::write(&path, text))
            .map_err(scratch_error)?;
    }
    let text = format!(
        "{PRELUDE}{directives}#line 1 \"{}\"\n{}\n",
        sources.name.replace(['"', '\\', '\n'], "_"),
        sources.text
    );
    fs::write(folder.join("source.cc"), text).map_err(scratch_error)
}

pub(crate) fn scratch_error(error: std::io::Error) -> String {
    let folder = std::env::temp_dir();
    format!("the simulator can't work in {}: {error}; set TMPDIR to a writable folder", folder.display())
}
