//! Results on standard output; messages, logs and progress on standard error. A closed pipe is no failure.

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{env, fmt};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use roctane_vae::Progress;
use tracing::Subscriber;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::Result;

/// Prints a line of the result.
pub fn print(line: impl fmt::Display) -> Result {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Prints a message. If that fails, there is nowhere left to say so.
pub fn say(line: impl fmt::Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Shows the libraries' warnings, or their events down to the level in `ROCTANE_LOG`.
pub fn show_logs() -> Result {
    let level = match env::var("ROCTANE_LOG").ok().filter(|level| !level.is_empty()) {
        Some(level) => {
            level.parse().map_err(|_| format!("ROCTANE_LOG is {level:?}; give off, warn, info, debug or trace"))?
        }
        None => LevelFilter::WARN,
    };
    let logs = tracing_subscriber::fmt::layer().with_target(false).without_time();
    let logs = logs.with_writer(io::stderr).log_internal_errors(false).with_filter(level);
    let compilations = filter_fn(|span| span.name() == "compile_kernel").with_max_level_hint(LevelFilter::INFO);
    tracing_subscriber::registry().with(logs).with(ColdStart::default().with_filter(compilations)).init();
    Ok(())
}

/// Shows a line while kernels compile, which takes most of a first run.
#[derive(Default)]
struct ColdStart(Mutex<Compilations>);

#[derive(Default)]
struct Compilations {
    running: usize,
    done: usize,
    bar: Option<Bar>,
}

impl ColdStart {
    fn update(&self, change: impl FnOnce(&mut Compilations)) {
        let state = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        change(state);
        if state.running == 0 {
            state.bar = None;
            return;
        }
        let bar = || Bar::new("compiling", "{msg:11} kernels for this GPU, which later runs reuse: {pos} done");
        state.bar.get_or_insert_with(bar).0.update(|bar| bar.set_pos(state.done as u64));
    }
}

impl<S: Subscriber> Layer<S> for ColdStart {
    fn on_new_span(&self, _: &Attributes<'_>, _: &Id, _: Context<'_, S>) {
        self.update(|state| state.running += 1);
    }

    fn on_close(&self, _: Id, _: Context<'_, S>) {
        self.update(|state| (state.running, state.done) = (state.running - 1, state.done + 1));
    }
}

/// A progress bar that appears with the first progress, only on a terminal, and goes when it is dropped.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn bytes(label: &'static str) -> Self {
        Self::new(label, "{msg:11} {bar:30} {bytes}/{total_bytes} {bytes_per_sec}")
    }

    pub fn steps(label: &'static str) -> Self {
        Self::new(label, "{msg:11} {bar:30} {percent}% {elapsed}")
    }

    fn new(label: &'static str, template: &str) -> Self {
        /// It draws on standard error if that is a terminal, and gives each bar a line.
        static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::hidden().with_style(style).with_message(label);
        Self(BARS.add(bar.with_finish(ProgressFinish::AndClear)))
    }

    pub fn show(&self, progress: Progress) {
        self.0.update(|state| {
            state.set_len(progress.total as u64);
            state.set_pos(progress.done as u64);
        });
    }

    /// The callback of one among `count` equal parts of the work.
    pub fn follow_part(&self, index: usize, count: usize) -> impl FnMut(Progress) -> ControlFlow<()> {
        move |mut progress| {
            (progress.done, progress.total) = (index * progress.total + progress.done, count * progress.total);
            self.show(progress);
            ControlFlow::Continue(())
        }
    }

    /// The callback of a decode or an encode that is never cancelled.
    pub fn follow(self) -> impl FnMut(Progress) -> ControlFlow<()> {
        move |progress| {
            self.show(progress);
            ControlFlow::Continue(())
        }
    }
}
