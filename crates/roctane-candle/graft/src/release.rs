//! The pinned releases, and where their source comes from.
//!
//! A shim cannot depend on the crate that it replaces, so it takes the archive from cargo's download cache.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

use crate::{Error, at};

/// Names a folder that holds the `.crate` files, for builds with no registry.
pub(crate) const FOLDER_VARIABLE: &str = "ROCTANE_CANDLE_CRATES";

/// One published crate.
#[derive(Debug)]
pub struct Release {
    name: &'static str,
    version: &'static str,
    /// Of the `.crate` file, as the registry's index gives it.
    sha256: &'static str,
}

/// The candle-core that the shim is made from.
pub const CANDLE_CORE: Release = Release {
    name: "candle-core",
    version: "0.11.1",
    sha256: "d11c8be87cfbaef9ebb62fb3f850d1fc8e00cc1d11d393fdbe55a4d5c2cdb325",
};

/// The candle-nn that the shim is made from.
pub const CANDLE_NN: Release = Release {
    name: "candle-nn",
    version: "0.11.1",
    sha256: "437fabe77547c2447c7bdf3cc946e19db29a2832440176b419f77c80b0a9a05e",
};

/// The burn-store that Burn's one edited shim is made from.
pub const BURN_STORE: Release = Release {
    name: "burn-store",
    version: "0.22.1",
    sha256: "7b57e5f7b3a007270fd677d70157dcf4a254235918bb92de13d956c6e1323a10",
};

impl Release {
    /// Unpacks it afresh as `out/NAME`, and returns that folder.
    pub(crate) fn unpack(&self, out: &Path) -> Result<PathBuf, Error> {
        let archive = self.read(&self.locate()?)?;
        let root = out.join(self.name);
        if root.exists() {
            fs::remove_dir_all(&root).map_err(at(&root))?;
        }
        tar::Archive::new(flate2::read::GzDecoder::new(&archive[..])).unpack(out).map_err(at(out))?;
        fs::rename(out.join(format!("{}-{}", self.name, self.version)), &root).map_err(at(&root))?;
        Ok(root)
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>, Error> {
        let archive = fs::read(path).map_err(at(path))?;
        let found: String = Sha256::digest(&archive).iter().map(|byte| format!("{byte:02x}")).collect();
        if found != self.sha256 {
            return Err(Error::Checksum { path: path.to_owned(), found, expected: self.sha256 });
        }
        Ok(archive)
    }

    fn locate(&self) -> Result<PathBuf, Error> {
        let file = format!("{}-{}.crate", self.name, self.version);
        if let Some(folder) = env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()) {
            return Ok(Path::new(&folder).join(file));
        }
        if let Some(path) = downloaded(&file) {
            return Ok(path);
        }
        // Outside the user's workspace, in which the name stands for the shim.
        let answer = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
            .args(["info", "--quiet", "--registry", "crates-io", &format!("{}@{}", self.name, self.version)])
            .current_dir(env::temp_dir())
            .output();
        downloaded(&file).ok_or_else(|| {
            let said = answer.map_or_else(|e| e.to_string(), |done| String::from_utf8_lossy(&done.stderr).into_owned());
            Error::Unavailable { file, cause: format!("`cargo info` did not download it ({})", said.trim()) }
        })
    }
}

fn downloaded(file: &str) -> Option<PathBuf> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cargo")))?;
    let registries = fs::read_dir(home.join("registry/cache")).ok()?;
    registries.flatten().map(|registry| registry.path().join(file)).find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_is_not_the_published_archive_is_refused() {
        let error = CANDLE_CORE.read(Path::new("Cargo.toml")).unwrap_err();
        assert!(error.to_string().contains(CANDLE_CORE.sha256), "{error}");
    }
}
