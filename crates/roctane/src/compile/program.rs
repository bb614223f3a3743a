//! One variant of one kernel source.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock, OnceLock};

use roctane_kernels::Source;
use sha2::{Digest, Sha256};

/// A kernel source with the `-D` values that specialise it. It is the unit of compilation and of caching.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Program {
    pub source: &'static Source,
    pub defines: Vec<(&'static str, i64)>,
    /// Whether the compiler may fuse a product with the sum that reads it, and so drop a rounding.
    pub contracts: bool,
    /// A user's kernel, which may use anything that the vendor's compiler offers.
    pub foreign: bool,
    pub expression: Option<Arc<Written>>,
}

/// The generated header of a program, and what came of compiling the two, which is `None` if that failed.
pub(crate) struct Written {
    text: String,
    code: OnceLock<Option<Vec<u8>>>,
}

impl PartialEq for Written {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Written {}

/// It is looked up at every launch. A source's defines mostly have the same names, and hold a digest of any expression.
impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.source.hash(state);
        self.defines.iter().for_each(|(_, value)| value.hash(state));
    }
}

impl Program {
    pub fn new(source: &'static Source, defines: Vec<(&'static str, i64)>) -> Self {
        Self { source, defines, contracts: true, foreign: false, expression: None }
    }

    /// The program with `text` as its `expression.h`.
    pub fn with_expression(mut self, text: String) -> Self {
        let digest = Sha256::digest(&text)[..6].iter().fold(0, |digest, &byte| digest << 8 | i64::from(byte));
        self.defines.push(("EXPRESSION", digest));
        Self { expression: Some(Arc::new(Written { text, code: OnceLock::new() })), ..self }
    }

    /// The name and the text of its generated header.
    pub fn header(&self) -> Option<[&str; 2]> {
        self.expression.as_ref().map(|written| ["expression.h", &written.text])
    }

    /// Where a generated program's code waits to be loaded. Any other program has none.
    pub(super) fn generated_code(&self) -> &OnceLock<Option<Vec<u8>>> {
        static NONE: LazyLock<OnceLock<Option<Vec<u8>>>> = LazyLock::new(|| None.into());
        self.expression.as_ref().map_or(&NONE, |written| &written.code)
    }

    /// Such as `conv-TYPE=1-WAVE=32`.
    pub fn file_stem(&self) -> String {
        let stem = self.source.name.rsplit_once('.').map_or(self.source.name, |(stem, _)| stem).replace('/', "-");
        self.defines.iter().fold(stem, |stem, (name, value)| format!("{stem}-{name}={value}"))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.source.name)?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " -D{name}={value}"))
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
