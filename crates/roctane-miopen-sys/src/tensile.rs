//! Whether rocBLAS has kernels for a chip.

use std::ffi::{CStr, OsString};
use std::path::{Path, PathBuf};

use crate::Rocblas;

/// The folders that rocBLAS tries, in its own order, from the one that holds it. Debian's build uses the last.
const FOLDERS: [&str; 6] = [
    "../../Tensile/library",
    "library",
    "../rocblas/library",
    "../Tensile/library",
    "rocblas/library",
    "rocblas/VERSION/library",
];

/// The folder from which rocBLAS would load its kernels, and what is in it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensileFiles {
    /// `None` if the install has none of the known layouts.
    pub folder: Option<PathBuf>,
    /// The names of its files.
    pub names: Vec<String>,
}

impl TensileFiles {
    /// Looks where `rocblas` would for the architecture `arch`, honouring `ROCBLAS_TENSILE_LIBPATH`.
    pub fn find(rocblas: &Rocblas, arch: &str) -> Self {
        Self::search(std::env::var_os("ROCBLAS_TENSILE_LIBPATH"), rocblas.path(), &rocblas.version(), arch)
    }

    /// Whether rocBLAS can be called on `arch`. One file for all chips does not tell which it holds, so it counts as no.
    pub fn cover(&self, arch: &str) -> bool {
        [format!("TensileLibrary_lazy_{arch}.dat"), format!("TensileLibrary_{arch}.dat")]
            .iter()
            .any(|name| self.names.contains(name))
    }

    fn search(chosen: Option<OsString>, library: Option<&Path>, version: &str, arch: &str) -> Self {
        let beside = |home: &Path| {
            FOLDERS.iter().map(|folder| home.join(folder.replace("VERSION", version))).find(|folder| folder.exists())
        };
        let base = chosen.map(PathBuf::from).or_else(|| beside(library?.parent()?));
        let folder = base.map(|base| if base.join(arch).exists() { base.join(arch) } else { base });
        let entries = folder.iter().flat_map(std::fs::read_dir).flatten().flatten();
        // A link whose target is gone would abort as surely as no file.
        let present = entries.filter(|entry| entry.path().exists());
        Self { names: present.filter_map(|entry| entry.file_name().into_string().ok()).collect(), folder }
    }
}

impl Rocblas {
    /// The version's three numbers, such as `4.4.1`. It is empty if the library does not tell.
    pub fn version(&self) -> String {
        let mut text = [0u8; 256];
        // SAFETY: the buffer's length is given, less one byte for a terminator.
        unsafe { self.rocblas_get_version_string(text.as_mut_ptr().cast(), text.len() - 1) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        text.split('.').take(3).collect::<Vec<_>>().join(".")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(files: &[&str], chosen: Option<&str>, arch: &str) -> bool {
        let root = tempfile::tempdir().unwrap();
        let home = root.path().join("opt/rocm/lib");
        for file in files.iter().map(|file| home.join(file)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "").unwrap();
        }
        let chosen = chosen.map(|folder| home.join(folder).into());
        TensileFiles::search(chosen, Some(&home.join("librocblas.so.4")), "4.4.1", arch).cover(arch)
    }

    #[test]
    fn each_known_layout_covers_its_own_chip_and_no_other() {
        for file in [
            "rocblas/library/TensileLibrary_lazy_gfx1100.dat",
            "rocblas/library/gfx1100/TensileLibrary_lazy_gfx1100.dat",
            "rocblas/4.4.1/library/TensileLibrary_lazy_gfx1100.dat",
            "library/TensileLibrary_gfx1100.dat",
        ] {
            assert!(covers(&[file], None, "gfx1100"), "{file}");
            assert!(!covers(&[file], None, "gfx1036") && !covers(&[file], None, "gfx110"), "{file}");
        }
    }

    #[test]
    fn only_the_folder_that_rocblas_would_take_counts() {
        let stock = "rocblas/library/TensileLibrary_lazy_gfx1100.dat";
        assert!(!covers(&[stock], Some("mine"), "gfx1100"));
        assert!(!covers(&[stock, "library/other"], None, "gfx1100"));
        assert!(covers(&[stock, "mine/TensileLibrary_lazy_gfx1036.dat"], Some("mine"), "gfx1036"));
        assert!(!covers(&["rocblas/4.3.0/library/TensileLibrary_lazy_gfx1100.dat"], None, "gfx1100"));
        assert!(!covers(&["rocblas/library/TensileLibrary.dat"], None, "gfx1100"));
    }
}
