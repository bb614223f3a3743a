//! Keeping a process from ending under a compilation or a launch in the background.
//!
//! On Unix, `exit` destroys the globals of the compiler and the driver while other threads still run, and one that is
//! using them would crash or hang. Frameworks keep their devices in statics, so no `Drop` can be relied on to wait.
//! Windows stops the other threads first.
//!
//! Exit handlers run newest first, so ours must be newer than the library's. A compiler makes its globals during its
//! first compilation, which no handler can therefore guard. A thread's locals go before every handler, so they guard
//! that one, on the threads that opened a device or asked for a program. An `exit` from another thread, during the
//! first compilation of the process, is not guarded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

pub(crate) static COMPILING: Gate = Gate(RwLock::new(false));
pub(crate) static LAUNCHING: Gate = Gate(RwLock::new(false));
static HAS_COMPILED: AtomicBool = AtomicBool::new(false);

/// Whether the process has begun to end. Each piece of work holds it for reading.
pub(crate) struct Gate(RwLock<bool>);

impl Gate {
    /// Runs `work`, unless the process has begun to end. If it begins meanwhile, it waits.
    pub fn unless_exiting(&self, work: impl FnOnce()) {
        let exiting = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if !*exiting {
            work();
        }
    }

    fn wait(&self, exits: bool) {
        if cfg!(unix) {
            *self.0.write().unwrap_or_else(PoisonError::into_inner) |= exits;
        }
    }
}

extern "C" fn close_gates() {
    LAUNCHING.wait(true);
    COMPILING.wait(true);
}

/// Makes `exit` wait before it destroys the globals that there are now.
pub(crate) fn guard_globals() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    atexit(close_gates);
}

/// Follows every run of a compiler, which may have added globals.
pub(crate) fn after_compilation() {
    guard_globals();
    HAS_COMPILED.store(true, Relaxed);
}

pub(crate) fn watch_this_thread() {
    struct Watch {
        is_main: bool,
    }
    impl Drop for Watch {
        fn drop(&mut self) {
            if self.is_main {
                close_gates();
            } else if !HAS_COMPILED.load(Relaxed) {
                COMPILING.wait(false);
            }
        }
    }
    thread_local!(static WATCH: Watch = Watch { is_main: std::thread::current().name() == Some("main") });
    _ = WATCH.try_with(|_| ());
}
