//! The kernels that one device has loaded.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::Program;
use super::builder::Builder;
use super::cache::DiskCache;
use super::generated::{Generated, Generation};
use crate::driver::{Failure, Gpu, Handle, Module};
use crate::sync::{cores, lock, share};
use crate::{Chip, Decision, Error, Result};

pub(crate) struct Kernels {
    generated: Generated,
    gpu: Arc<Gpu>,
    chip: Chip,
    cache_dir: Option<PathBuf>,
    /// Made at the first launch, so that a program that only moves data needs no compiler.
    builder: OnceLock<Arc<Builder>>,
    /// A program's lock is held while it compiles, so it compiles once and holds up no other.
    programs: Mutex<FxHashMap<Program, Arc<Mutex<Option<Loaded>>>>>,
}

struct Loaded {
    module: Module,
    kernels: Vec<(&'static str, Handle)>,
}

impl Kernels {
    pub fn new(gpu: &Arc<Gpu>, chip: &Chip, cache_dir: Option<PathBuf>) -> Self {
        Self {
            generated: Generated::new(),
            gpu: Arc::clone(gpu),
            chip: chip.clone(),
            cache_dir,
            builder: OnceLock::new(),
            programs: Mutex::default(),
        }
    }

    pub fn compilations(&self) -> usize {
        self.builder.get().map_or(0, |builder| builder.compilations())
    }

    pub fn decision(&self) -> Decision {
        const SUBJECT: &str = "kernel cache";
        match DiskCache::new(self.cache_dir.as_deref()).folder().map(|folder| folder.display()) {
            Some(folder) => Decision::unless_set(self.cache_dir.is_some(), SUBJECT, folder, "it is the user's cache"),
            None => Decision::new(SUBJECT, "none", "the user has no cache folder; set ROCTANE_CACHE_DIR"),
        }
    }

    /// A handle that lives as long as `self`. The program is compiled and loaded on first use.
    pub fn kernel(&self, program: &Program, name: &'static str) -> Result<Handle> {
        self.with_loaded(program, |loaded| {
            if let Some(&(_, handle)) = loaded.kernels.iter().find(|(known, _)| *known == name) {
                return Ok(handle);
            }
            let missing = |error| match error {
                Error::Driver { code: Failure::NOT_FOUND, .. } => {
                    let source = program.source.name;
                    Error::invalid(name, format!("{source} has no `extern \"C\"` kernel of that name"))
                }
                other => other,
            };
            loaded.module.kernel(name).map_err(missing).inspect(|&handle| loaded.kernels.push((name, handle)))
        })
    }

    /// Compiles and loads those of the programs that are not loaded yet. Threads share them, though AMD's hiprtc holds
    /// one lock and so compiles one at a time.
    pub fn prepare(&self, programs: &[Program]) -> Result<()> {
        let mut missing: Vec<&Program> = Vec::new();
        for program in programs {
            if !self.slot(program).try_lock().is_ok_and(|slot| slot.is_some()) && !missing.contains(&program) {
                missing.push(program);
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        self.builder()?;
        let threads = missing.len().min(cores());
        share(missing.into_iter(), threads, |_, program| self.with_loaded(program, |_| Ok(())), || ())
    }

    /// The generated program that `key` stands for, if it can be launched with no compiling. `write` makes it.
    pub fn generated(
        &self,
        key: &[u8],
        write: impl Fn() -> Program,
        has_budget: impl FnOnce() -> bool,
    ) -> Result<Option<Arc<Program>>> {
        self.generated.program(key, write, || self.builder(), has_budget)
    }

    pub fn generation(&self) -> Generation {
        self.generated.generation()
    }

    pub fn set_generation(&self, generation: Generation) {
        self.generated.set_generation(generation);
    }

    pub fn finish_generation(&self) {
        self.builder.get().into_iter().for_each(|builder| self.generated.finish(builder));
    }

    fn slot(&self, program: &Program) -> Arc<Mutex<Option<Loaded>>> {
        let mut programs = lock(&self.programs);
        // Looked up before `entry`, which would clone the program at every launch.
        programs.get(program).cloned().unwrap_or_else(|| Arc::clone(programs.entry(program.clone()).or_default()))
    }

    fn with_loaded<T>(&self, program: &Program, work: impl FnOnce(&mut Loaded) -> Result<T>) -> Result<T> {
        let slot = self.slot(program);
        let mut slot = lock(&slot);
        if let Some(loaded) = &mut *slot {
            return work(loaded);
        }
        let code = match program.generated_code().get() {
            Some(Some(code)) => code.clone(),
            _ => self.builder()?.build(program)?,
        };
        // SAFETY: the code is the compiler's output, either fresh or with its checksum intact.
        let module = unsafe { Module::load(&self.gpu, code) }?;
        work(slot.insert(Loaded { module, kernels: Vec::new() }))
    }

    fn builder(&self) -> Result<&Arc<Builder>> {
        if let Some(builder) = self.builder.get() {
            return Ok(builder);
        }
        let compiler = self.gpu.compiler()?;
        Ok(self.builder.get_or_init(|| Builder::new(compiler, &self.chip, self.cache_dir.as_deref()).into()))
    }
}
