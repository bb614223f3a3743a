//! One variant of one kernel source.

use std::fmt;
use std::hash::{Hash, Hasher};

pub(crate) struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

/// A kernel source with the `-D` values that specialise it. It is the unit of compilation and of caching.
#[derive(Clone)]
pub(crate) struct Program {
    pub source: &'static Source,
    pub defines: Vec<(&'static str, i64)>,
}

// Every launch looks its program up, so neither of these reads the source's text: its name stands for it.
impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.source.name == other.source.name && self.defines == other.defines
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.source.name.hash(state);
        self.defines.iter().for_each(|(_, value)| value.hash(state));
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
