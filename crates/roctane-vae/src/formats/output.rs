//! Output files that appear whole or not at all.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf, is_separator};

use tempfile::{Builder, NamedTempFile};

use crate::{Error, Result};

/// A temporary file beside its destination. Dropping it leaves the destination as it was.
pub(crate) struct Pending {
    file: NamedTempFile,
    destination: PathBuf,
}

impl Pending {
    /// Fails if `path` could not be written, so this is also the check that runs before long work.
    pub fn create(path: &Path) -> Result<Self> {
        if path.to_string_lossy().ends_with(is_separator) {
            return Err(Error::file(path, "this names a folder; give the name of a file"));
        }
        // Renaming would replace a symbolic link, not the file that it names.
        let destination = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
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
        // Opened by hand, because the crate's own files are private to their owner, whatever the umask says.
        let file = Builder::new().prefix(".roctane-").make_in(folder, |name| fs::File::create_new(name));
        let file = file.map_err(Error::writing(path))?;
        if let Some(permissions) = permissions {
            // Some file systems have no permissions, which is no reason to lose the picture.
            let _ = file.as_file().set_permissions(permissions);
        }
        Ok(Self { file, destination })
    }

    pub fn fill(self, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Filled> {
        let mut stream = BufWriter::new(self.file.as_file());
        let written = contents(&mut stream).and_then(|()| stream.flush()).and_then(|()| self.file.as_file().sync_all());
        drop(stream);
        written.map_err(Error::writing(&self.destination))?;
        Ok(Filled { file: self.file.into_temp_path(), destination: self.destination })
    }
}

/// A complete, closed temporary file: a large batch holds many at once.
pub(crate) struct Filled {
    file: tempfile::TempPath,
    destination: PathBuf,
}

impl Filled {
    pub fn commit(self) -> Result<()> {
        self.file.persist(&self.destination).map_err(|failure| Error::writing(&self.destination)(failure.error))
    }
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
}
