//! Ctrl-C and its kin. The command removes its temporary files, and then dies of the signal as it would have.

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{fs, io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use tempfile::TempDir;

/// A flag is all that a handler can set on Windows too, so a thread looks at it this often.
const GLANCE: Duration = Duration::from_millis(50);

#[cfg(unix)]
const SIGNALS: [c_int; 3] = [SIGINT, SIGTERM, signal_hook::consts::SIGHUP];
#[cfg(not(unix))]
const SIGNALS: [c_int; 2] = [SIGINT, SIGTERM];

/// The temporary folders that have been made. It stays locked from an interruption to the end.
static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// The folder that was made for the results. It goes only if it is empty.
static MADE: OnceLock<PathBuf> = OnceLock::new();

pub fn note_made_folder(path: &Path) {
    MADE.get_or_init(|| path.to_owned());
}

fn folders() -> MutexGuard<'static, Vec<PathBuf>> {
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A folder in `parent` that is removed when it is dropped, or when the command is interrupted.
pub fn temporary_folder(parent: &Path, prefix: &str) -> io::Result<TempDir> {
    let mut folders = folders();
    let folder = tempfile::Builder::new().prefix(prefix).tempdir_in(parent)?;
    folders.push(folder.path().to_owned());
    Ok(folder)
}

/// Runs the command. If that is interrupted, it does not return, so a failure that the cleaning caused is not shown.
pub fn guard(command: impl FnOnce() -> crate::Result) -> crate::Result {
    let caught = Arc::new(AtomicUsize::new(0));
    for signal in SIGNALS.into_iter().filter(|&signal| !is_ignored(signal)) {
        signal_hook::flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
    }
    let watched = Arc::clone(&caught);
    thread::Builder::new().stack_size(256 << 10).spawn(move || {
        loop {
            thread::sleep(GLANCE);
            die_if_caught(&watched);
        }
    })?;
    let outcome = command();
    die_if_caught(&caught);
    outcome
}

fn die_if_caught(caught: &AtomicUsize) {
    let signal @ 1.. = caught.load(SeqCst) as c_int else { return };
    let folders = folders();
    for folder in folders.iter() {
        // The command goes on meanwhile, and may add a file to a folder that has just been emptied.
        let _ = (0..8).find(|_| fs::remove_dir_all(folder).is_ok() || !folder.exists());
    }
    roctane_vae::discard_unfinished_files(|| {
        let _ = MADE.get().map(fs::remove_dir);
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    });
}

/// As under `nohup`, or in the background of a script.
#[cfg(target_os = "linux")]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only writes the present one to it.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

#[cfg(not(target_os = "linux"))]
fn is_ignored(_: c_int) -> bool {
    false
}
