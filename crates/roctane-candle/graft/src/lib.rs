//! Unpacks a published crate into `OUT_DIR` and edits the copy, for the build scripts of Roctane's shims.
//!
//! This crate knows how to apply an [`Edit`]. Which edits there are, each shim says in its own `edits.rs`.

mod edit;
mod release;
mod syntax;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs, io};

pub use edit::{Change, Edit};
pub use release::{BURN_STORE, CANDLE_CORE, CANDLE_NN, Release};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(
        "cannot get {file}: {cause}; to build offline, put that file in a folder and name the folder in {}",
        release::FOLDER_VARIABLE
    )]
    Unavailable { file: String, cause: String },
    #[error("{} has the SHA-256 {found}, but the published crate has {expected}; delete it and fetch it again", .path.display())]
    Checksum { path: PathBuf, found: String, expected: &'static str },
    #[error("the edit \"{name}\" does not fit {file}: {problem}")]
    Misfit { name: &'static str, file: &'static str, problem: String },
    #[error("{}: {error}", .path.display())]
    Io { path: PathBuf, error: io::Error },
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Io { path: path.to_owned(), error }
}

/// The whole of a build script: leaves each release, edited, in `$OUT_DIR/NAME`, or says why it cannot.
pub fn graft(releases: &[(&Release, &[Edit])]) -> ExitCode {
    println!("cargo::rerun-if-env-changed={}", release::FOLDER_VARIABLE);
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    match releases.iter().try_for_each(|(release, edits)| graft_one(release, edits, &out)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn graft_one(release: &Release, edits: &[Edit], out: &Path) -> Result<(), Error> {
    let root = release.unpack(out)?;
    for edit in edits {
        for &file in edit.files {
            let path = root.join(file);
            let text = fs::read_to_string(&path).map_err(at(&path))?;
            let edited =
                edit.change.apply(&text).map_err(|problem| Error::Misfit { name: edit.name, file, problem })?;
            fs::write(&path, edited).map_err(at(&path))?;
        }
    }
    Ok(())
}
