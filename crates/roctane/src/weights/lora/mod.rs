//! LoRA files, and which of their factors belong to a model's weight. Nothing here touches a device.

mod alpha;
mod file;
mod keys;
mod layouts;

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use file::Lora;
pub(crate) use file::Update;

use crate::{Error, Result, WeightFile};

/// The model of a pipeline that is being loaded. One file may hold LoRAs for several, under the same layers' names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum LoraTarget {
    /// The UNet or the transformer, or a model that is part of no pipeline.
    Denoiser,
    /// The first text encoder, such as CLIP-L.
    TextEncoder,
    /// Any further one, such as SDXL's CLIP-G or FLUX's T5.
    SecondTextEncoder,
}

/// LoRA files, each with a strength, for a framework's model to take as it loads.
///
/// ```no_run
/// use roctane::{LoraTarget, Loras, WeightFile};
///
/// let mut loras = Loras::new();
/// loras.add(WeightFile::open("watercolor.safetensors")?, 0.8)?;
/// let model = loras.apply(LoraTarget::Denoiser, || { /* Build the model from its files. */ });
/// assert_eq!(loras.unmatched(), [""; 0]);
/// # Ok::<(), roctane::Error>(())
/// ```
///
/// If it is applied, and dropped with no call of [`unmatched`](Self::unmatched), it prints such keys to standard error.
#[derive(Debug, Default)]
pub struct Loras {
    files: Vec<Arc<Lora>>,
    owes_report: AtomicBool,
}

/// The LoRAs of the model that a thread is loading.
struct Scope {
    files: Vec<Arc<Lora>>,
    target: LoraTarget,
    /// The layers of GGUF files that have theirs, and that a program may pass through a `VarBuilder` afterwards.
    done: HashSet<String>,
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

fn within<T>(scope: Option<Scope>, work: impl FnOnce() -> T) -> T {
    struct Outer(Option<Scope>);
    impl Drop for Outer {
        fn drop(&mut self) {
            SCOPE.set(self.0.take());
        }
    }
    let _outer = Outer(SCOPE.replace(scope));
    work()
}

impl Loras {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a file in the naming of PEFT, diffusers, kohya or XLabs. A strength of 1 applies it as it was trained.
    ///
    /// Other kinds of adapter, such as DoRA and LoHa, are refused.
    pub fn add(&mut self, file: WeightFile, strength: f32) -> Result<()> {
        if !strength.is_finite() {
            return Err(Error::option("LoRA strength", &strength.to_string(), "give a finite number, such as 0.8"));
        }
        self.files.push(Lora::read(file, strength)?.into());
        Ok(())
    }

    /// Calls `load`. The weights that it takes from their files, on this thread and onto a `rocm` device, get the LoRAs.
    ///
    /// A LoRA that does not fit its weight fails that weight's loading.
    pub fn apply<T>(&self, target: LoraTarget, load: impl FnOnce() -> T) -> T {
        self.owes_report.store(true, Relaxed);
        within(Some(Scope { files: self.files.clone(), target, done: HashSet::new() }), load)
    }

    /// The keys that have reached no weight so far, file by file. Ask once every model is loaded.
    pub fn unmatched(&self) -> Vec<String> {
        self.owes_report.store(false, Relaxed);
        self.files.iter().flat_map(|lora| lora.unmatched()).map(str::to_owned).collect()
    }

    /// Calls `load` with no LoRAs, for a loader that may wrap another and applies them itself.
    #[doc(hidden)]
    pub fn suspended<T>(load: impl FnOnce() -> T) -> T {
        within(None, load)
    }
}

impl Drop for Loras {
    fn drop(&mut self) {
        for lora in self.files.iter().filter(|_| self.owes_report.load(Relaxed)) {
            if let keys @ [first, ..] = &lora.unmatched()[..] {
                let (count, path) = (keys.len(), lora.file.path().display());
                let _ =
                    writeln!(std::io::stderr(), "roctane: {count} keys of {path} reached no weight, such as {first:?}");
            }
        }
    }
}

/// What the LoRAs of this thread add to the tensor `name`.
pub(crate) fn updates(name: &str, shape: &[usize], is_gguf: bool) -> Result<Vec<Update>> {
    SCOPE.with_borrow_mut(|scope| {
        let (Some(scope), Some(layer)) = (scope, name.strip_suffix(".weight")) else { return Ok(Vec::new()) };
        let layer = keys::layer(layer).1;
        if is_gguf {
            scope.done.insert(layer.clone());
        } else if scope.done.contains(&layer) {
            return Ok(Vec::new());
        }
        let (aliases, mut updates) = (layouts::aliases(&layer), Vec::new());
        for lora in &scope.files {
            updates.extend(lora.updates(scope.target, &aliases, name, shape)?);
        }
        Ok(updates)
    })
}
