//! From a program to a code object, through the disk cache. It needs no device.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use roctane_kernels::{HEADERS, Source};

use super::Program;
use super::cache::{DiskCache, Key};
use crate::driver::{Compiler, Unit};
use crate::{Chip, Result};

pub(super) struct Builder {
    compiler: Box<dyn Compiler>,
    cache: DiskCache,
    arch: String,
    options: Vec<String>,
    /// With `HSA_OVERRIDE_GFX_VERSION`, the architecture that a device reports may be false.
    arch_override: String,
    compilations: AtomicUsize,
}

impl Builder {
    pub fn new(compiler: Box<dyn Compiler>, chip: &Chip, cache_dir: Option<&Path>) -> Self {
        Self {
            options: compiler.options(chip),
            compiler,
            cache: DiskCache::new(cache_dir),
            arch: chip.arch.clone(),
            arch_override: std::env::var("HSA_OVERRIDE_GFX_VERSION").unwrap_or_default(),
            compilations: AtomicUsize::new(0),
        }
    }

    /// How often the compiler has run, which is how often the disk cache missed.
    pub fn compilations(&self) -> usize {
        self.compilations.load(Relaxed)
    }

    pub fn build(&self, program: &Program) -> Result<Vec<u8>> {
        let defines = program.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        let exact = (!program.contracts).then(|| self.compiler.no_contraction().to_owned());
        let options = self.options.iter().cloned().chain(exact).chain(defines).collect();
        let unit = Unit { program, headers: included(program.source, HEADERS), arch: &self.arch, options };
        self.cache.get_or_compile(&key(&unit, self.compiler.identity(), &self.arch_override), || {
            // Programs show their progress on a cold start by this span's name.
            let _span = tracing::info_span!("compile_kernel", %program).entered();
            let start = Instant::now();
            let code = self.compiler.compile(&unit)?;
            crate::exit::after_compilation();
            self.compilations.fetch_add(1, Relaxed);
            let (seconds, expression) = (start.elapsed().as_secs_f64(), program.header().map(|[_, text]| text));
            tracing::debug!(%program, arch = self.arch, seconds, expression, "compiled");
            Ok(code)
        })
    }
}

/// The headers that `source` names, itself or through another. Only they are hashed and handed to the compiler.
fn included<'a>(source: &Source, headers: &'a [Source]) -> Vec<&'a Source> {
    let (mut found, mut unread) = (Vec::new(), vec![source.text]);
    while let Some(text) = unread.pop() {
        for header in headers {
            let mut after = text.split(header.name).skip(1);
            if !found.contains(&header) && after.any(|rest| rest.starts_with(['"', '>'])) {
                found.push(header);
                unread.push(header.text);
            }
        }
    }
    found
}

fn key(unit: &Unit<'_>, compiler: &str, arch_override: &str) -> Key {
    let sources = std::iter::once(&unit.program.source).chain(&unit.headers).flat_map(|file| [file.name, file.text]);
    let sources = sources.chain(unit.program.header().into_iter().flatten());
    Key::new([compiler, unit.arch, arch_override].into_iter().chain(sources).chain(unit.options.iter().map(|o| &**o)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_gets_the_headers_that_it_reaches_and_no_others() {
        let headers = [("a.h", "#include <b.h>"), ("b.h", "#include \"a.h\" // not c.h"), ("c.h", "")];
        let headers = headers.map(|(name, text)| Source { name, text });
        let found = included(&Source { name: "k.hip", text: "#include \"./a.h\"" }, &headers);
        assert_eq!(found, [&headers[0], &headers[1]]);
    }

    #[test]
    fn everything_that_changes_the_code_changes_the_key() {
        static A: Source = Source { name: "k.hip", text: "a" };
        static B: Source = Source { name: "k.hip", text: "b" };
        let of = |source, header, arch, option: &str, compiler, arch_override| {
            let (program, header) = (Program::new(source, vec![]), Source { name: "h.h", text: header });
            let unit = Unit { program: &program, headers: vec![&header], arch, options: vec![option.into()] };
            key(&unit, compiler, arch_override)
        };
        let base = of(&A, "h", "gfx1100", "-DN=1", "6.3", "");
        assert_eq!(base, of(&A, "h", "gfx1100", "-DN=1", "6.3", ""));
        assert_ne!(base, of(&B, "h", "gfx1100", "-DN=1", "6.3", ""));
        assert_ne!(base, of(&A, "i", "gfx1100", "-DN=1", "6.3", ""));
        assert_ne!(base, of(&A, "h", "gfx1101", "-DN=1", "6.3", ""));
        assert_ne!(base, of(&A, "h", "gfx1100", "-DN=2", "6.3", ""));
        assert_ne!(base, of(&A, "h", "gfx1100", "-DN=1", "6.4", ""));
        assert_ne!(base, of(&A, "h", "gfx1100", "-DN=1", "6.3", "11.0.0"));
    }
}
