//! Results on standard output; messages, logs and progress on standard error. A closed pipe is no failure.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::{env, fmt};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use roctane_vae::Progress;
use tracing::level_filters::LevelFilter;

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
    let logs = tracing_subscriber::fmt().with_max_level(level).with_target(false).without_time();
    logs.with_writer(io::stderr).log_internal_errors(false).init();
    Ok(())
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
        let target =
            if io::stderr().is_terminal() { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::with_draw_target(None, target).with_style(style).with_message(label);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, progress: Progress) {
        self.0.update(|state| {
            state.set_len(progress.total as u64);
            state.set_pos(progress.done as u64);
        });
    }

    /// The callback of a decode or an encode that is never cancelled.
    pub fn follow(self) -> impl FnMut(Progress) -> ControlFlow<()> {
        move |progress| {
            self.show(progress);
            ControlFlow::Continue(())
        }
    }
}
