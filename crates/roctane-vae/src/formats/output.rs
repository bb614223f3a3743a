//! Output files that appear whole or not at all.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::Builder;

use crate::{Error, Result};

/// The most symbolic links in a row, as on Linux.
const MOST_LINKS: usize = 40;

/// Every temporary file that exists. Each is made, renamed and removed under this lock.
static UNFINISHED: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn unfinished() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Deletes the temporary files of all outputs and downloads that are under way, and then calls `end`, which should end
/// the process. Until it returns, no such file is begun or finished.
///
/// It is for a program that has been interrupted. Call it from a thread, and not from a signal handler itself.
pub fn discard_unfinished_files(end: impl FnOnce()) {
    let mut paths = unfinished();
    std::mem::take(&mut *paths).iter().for_each(|path| drop(fs::remove_file(path)));
    end();
}

/// A temporary file beside its destination. Dropping it leaves the destination as it was.
pub(crate) struct Pending {
    file: File,
    names: Filled,
}

/// Renaming would replace a symbolic link, not the file that it names. That file need not exist yet.
fn follow_links(path: &Path) -> PathBuf {
    let target = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), target).take(MOST_LINKS + 1).last().unwrap_or_default()
}

pub(crate) fn check_name(path: &Path) -> Result<()> {
    if path.to_string_lossy().ends_with(is_separator) {
        return Err(Error::file(path, "this names a folder; give the name of a file"));
    }
    Ok(())
}

impl Pending {
    /// Fails if `path` could not be written, so this is also the check that runs before long work.
    pub fn create(path: &Path) -> Result<Self> {
        check_name(path)?;
        let destination = follow_links(path);
        let permissions = match fs::metadata(&destination) {
            Ok(old) if !old.is_file() => return Err(Error::file(path, "the output exists and is not a regular file")),
            Ok(old) if old.permissions().readonly() => return Err(Error::file(path, "the output is read-only")),
            Ok(old) => Some(old.permissions()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(Error::writing(path)(error)),
        };
        let folder = destination.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        if !folder.is_dir() {
            return Err(Error::file(path, format!("the folder {} does not exist; create it", folder.display())));
        }
        let mut paths = unfinished();
        // Opened by hand, because the crate's own files are private to their owner, whatever the umask says.
        let file = Builder::new().prefix(".roctane-").make_in(folder, |name| File::create_new(name));
        let (file, temporary) = file.and_then(|file| Ok(file.keep()?)).map_err(Error::writing(path))?;
        paths.insert(temporary.clone());
        if let Some(permissions) = permissions {
            // Some file systems have no permissions, which is no reason to lose the picture.
            let _ = file.set_permissions(permissions);
        }
        Ok(Self { file, names: Filled { temporary, destination } })
    }

    /// For contents that come in parts. [`close`](Self::close) ends them.
    pub fn write(&mut self, part: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        part(&mut self.file).map_err(Error::writing(&self.names.destination))
    }

    pub fn close(self) -> Result<Filled> {
        self.fill(|_| Ok(()))
    }

    pub fn fill(self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Filled> {
        let mut stream = BufWriter::new(&self.file);
        let written = contents(&mut stream).and_then(|()| stream.flush()).and_then(|()| self.file.sync_all());
        drop(stream);
        written.map_err(Error::writing(&self.names.destination))?;
        Ok(self.names)
    }
}

/// A complete, closed temporary file: a large batch holds many at once.
pub(crate) struct Filled {
    pub temporary: PathBuf,
    destination: PathBuf,
}

impl Filled {
    pub fn commit(self) -> Result<()> {
        commit_all(vec![self])
    }
}

impl Drop for Filled {
    fn drop(&mut self) {
        let mut paths = unfinished();
        if paths.remove(&self.temporary) {
            let _ = fs::remove_file(&self.temporary);
        }
    }
}

/// An interruption comes before all of them or after all of them.
pub(crate) fn commit_all(files: Vec<Filled>) -> Result<()> {
    let mut paths = unfinished();
    for Filled { temporary, destination } in &files {
        fs::rename(temporary, destination).map_err(Error::writing(destination))?;
        paths.remove(temporary);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out.png");
        fs::write(&path, "old").unwrap();
        let failed = Pending::create(&path).unwrap().fill(|stream| {
            stream.write_all(&[0; 100_000])?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failed.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn a_link_is_written_through_and_permissions_are_kept() {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = tempfile::tempdir().unwrap();
        let (real, link) = (folder.path().join("real"), folder.path().join("link"));
        fs::write(&real, "old").unwrap();
        fs::set_permissions(&real, fs::Permissions::from_mode(0o640)).unwrap();
        symlink(&real, &link).unwrap();
        Pending::create(&link).unwrap().fill(|stream| stream.write_all(b"new")).unwrap().commit().unwrap();
        assert_eq!(fs::read(&real).unwrap(), b"new");
        assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o640);
    }

    #[cfg(unix)]
    #[test]
    fn a_dangling_link_gets_its_target_and_a_loop_is_refused() {
        use std::os::unix::fs::symlink;
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        fs::create_dir(path("inner")).unwrap();
        for (target, link) in [("inner/second", "first"), ("../real", "inner/second"), ("loop", "loop")] {
            symlink(target, path(link)).unwrap();
        }
        Pending::create(&path("first")).unwrap().fill(|stream| stream.write_all(b"new")).unwrap().commit().unwrap();
        assert_eq!(fs::read(path("real")).unwrap(), b"new");
        assert!(path("first").is_symlink() && path("inner/second").is_symlink());
        assert!(matches!(Pending::create(&path("loop")), Err(Error::Io { action: "write", .. })));
    }
}
