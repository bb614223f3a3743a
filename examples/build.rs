//! Lists the manual's pages for `manual.rs`, so that a new page is tested as soon as it exists.

use std::path::PathBuf;
use std::{env, fs, io};

/// Their code needs a `[patch]` table, so their adapters' workspaces test them.
const ELSEWHERE: [&str; 3] = ["candle", "weights", "burn"];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=../docs");
    println!("cargo::rerun-if-changed=../README.md");
    let mut modules = String::new();
    for entry in fs::read_dir("..")?.chain(fs::read_dir("../docs")?) {
        let path = std::path::absolute(entry?.path())?;
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase().replace('-', "_");
        if path.extension() == Some("md".as_ref()) && !ELSEWHERE.contains(&name.as_str()) {
            modules += &format!("#[doc = include_str!({path:?})]\nmod {name} {{}}\n");
        }
    }
    let folder: PathBuf = env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?.into();
    fs::write(folder.join("pages.rs"), modules)
}
