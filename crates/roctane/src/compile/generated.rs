//! Generated programs: which of them a device has, and their compilation in the background.
//!
//! They only ever save time. Whoever asks for one that is not ready, or that failed, has another way to its result.

use std::collections::HashMap;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use super::Program;
use super::builder::Builder;
use crate::sync::lock;
use crate::{Result, exit};

/// The most generated programs of one device.
const MOST_PROGRAMS: usize = 256;
/// The most keys that are remembered as seen once. Past that they are all forgotten.
const MOST_SIGHTINGS: usize = 4096;

/// When a device compiles the kernel of an expression.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Generation {
    /// In the background, once it has been seen twice. Under a memory budget this is [`Self::Wait`], so that peaks repeat.
    #[default]
    Background,
    /// At first sight, and before it runs.
    Wait,
    /// Never: it runs step by step.
    Never,
}

pub(super) struct Generated {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    generation: Generation,
    /// A key has no program until it is seen again.
    keys: HashMap<Box<[u8]>, Option<Arc<Program>>>,
    programs: usize,
    worker: Option<(Sender<Weak<Program>>, JoinHandle<()>)>,
}

impl Generated {
    pub fn new() -> Self {
        exit::watch_this_thread();
        Self { state: Mutex::default() }
    }

    pub fn generation(&self) -> Generation {
        lock(&self.state).generation
    }

    pub fn set_generation(&self, generation: Generation) {
        lock(&self.state).generation = generation;
    }

    /// The program that `key` stands for, if its code is ready. `write` makes it, the first time that it is wanted.
    pub fn program<'a>(
        &self,
        key: &[u8],
        write: impl Fn() -> Program,
        builder: impl FnOnce() -> Result<&'a Arc<Builder>>,
        has_budget: impl FnOnce() -> bool,
    ) -> Result<Option<Arc<Program>>> {
        let state = lock(&self.state);
        let (known, generation) = (state.keys.get(key).cloned(), state.generation);
        drop(state);
        if let Some(Some(program)) = &known {
            debug_assert_eq!(**program, write(), "two programs share a key");
            if let Some(code) = program.generated_code().get() {
                return Ok(code.is_some().then(|| Arc::clone(program)));
            }
        }
        let waits = generation == Generation::Wait || has_budget();
        if known.is_none() && !waits {
            lock(&self.state).sight(key);
            return Ok(None);
        }
        let builder = builder()?;
        let program = lock(&self.state).admit(key, write, (!waits).then_some(builder));
        Ok(program.filter(|program| waits && build(builder, program)))
    }

    /// Waits for the programs that have been asked for, and helps with them.
    pub fn finish(&self, builder: &Builder) {
        let programs: Vec<_> = lock(&self.state).keys.values().flatten().cloned().collect();
        for program in programs {
            build(builder, &program);
        }
    }
}

impl State {
    fn sight(&mut self, key: &[u8]) {
        if self.keys.len() - self.programs >= MOST_SIGHTINGS {
            self.keys.retain(|_, program| program.is_some());
        }
        self.keys.entry(key.into()).or_default();
    }

    /// The key's program. A new one is queued for `background`, if there is one.
    fn admit(
        &mut self,
        key: &[u8],
        write: impl Fn() -> Program,
        background: Option<&Arc<Builder>>,
    ) -> Option<Arc<Program>> {
        if let Some(Some(program)) = self.keys.get(key) {
            return Some(Arc::clone(program));
        } else if self.programs == MOST_PROGRAMS {
            return None;
        }
        let program = Arc::new(write());
        self.keys.insert(key.into(), Some(Arc::clone(&program)));
        self.programs += 1;
        if self.programs == MOST_PROGRAMS {
            tracing::warn!("{MOST_PROGRAMS} expressions have kernels, which is the limit; new ones run step by step");
        }
        if let Some(builder) = background {
            exit::watch_this_thread();
            self.worker = self.worker.take().or_else(|| start_worker(Arc::clone(builder)));
            self.worker.iter().for_each(|(queue, _)| drop(queue.send(Arc::downgrade(&program))));
        }
        Some(program)
    }
}

fn start_worker(builder: Arc<Builder>) -> Option<(Sender<Weak<Program>>, JoinHandle<()>)> {
    let (queue, jobs) = channel::<Weak<Program>>();
    let work = move || {
        for program in jobs.iter().filter_map(|job| job.upgrade()) {
            exit::COMPILING.unless_exiting(|| _ = build(&builder, &program));
        }
    };
    let thread = thread::Builder::new().name("roctane-compile".into()).spawn(work);
    Some((queue, thread.inspect_err(|error| tracing::warn!(%error, "no thread can compile expressions")).ok()?))
}

/// Whether the program has code. Of all who ask at once, one compiles it.
fn build(builder: &Builder, program: &Program) -> bool {
    let failed = |error: &_| tracing::warn!(%error, "an expression has no kernel, and runs step by step");
    program.generated_code().get_or_init(|| builder.build(program).inspect_err(failed).ok()).is_some()
}

impl Drop for Generated {
    /// Abandons the queue, and waits for the one program that is in the compiler.
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.keys.clear();
        if let Some((queue, thread)) = state.worker.take() {
            drop(queue);
            _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_and_sightings_are_bounded_and_no_program_is_forgotten() {
        let mut state = State::default();
        let write = || Program::new(&roctane_kernels::FUSED, vec![]);
        let admitted = (0..300usize).filter(|key| state.admit(&key.to_le_bytes(), write, None).is_some()).count();
        assert_eq!(admitted, MOST_PROGRAMS);
        (300..20_000usize).for_each(|key| state.sight(&key.to_le_bytes()));
        assert!(state.keys.len() <= MOST_PROGRAMS + MOST_SIGHTINGS);
        assert!(state.admit(&0usize.to_le_bytes(), write, None).is_some());
    }
}
