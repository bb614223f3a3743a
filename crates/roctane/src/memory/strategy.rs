//! The built-in allocation strategies by name, and the choice among them.

use std::fmt;
use std::str::FromStr;

use crate::{Chip, Error, MemoryKind, Result, Vendor};

/// A built-in allocation strategy. It parses from, and prints as, its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AllocatorKind {
    /// `caching`: keeps freed memory for reuse, and gives it back before it reports that there is none.
    Caching,
    /// `direct`: one driver call for each buffer.
    Direct,
    /// `arena`: reserves the whole budget when the device opens, or else what a job announces.
    Arena,
    /// `managed`: caches memory whose pages migrate. It is refused on a chip where they cannot.
    Managed,
    /// `managed:force`: the same, even where every access would cross the bus.
    ForcedManaged,
    /// `spill`: caches device memory, and goes on in mapped host memory when the device is full.
    Spill,
    /// `offload`: caches device memory, and streams the weights that do not fit from the host as they are used.
    Offload,
}

impl AllocatorKind {
    const ALL: [Self; 7] =
        [Self::Caching, Self::Direct, Self::Arena, Self::Managed, Self::ForcedManaged, Self::Spill, Self::Offload];

    /// The name that options and variables take.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Caching => "caching",
            Self::Direct => "direct",
            Self::Arena => "arena",
            Self::Managed => "managed",
            Self::ForcedManaged => "managed:force",
            Self::Spill => "spill",
            Self::Offload => "offload",
        }
    }

    /// The memory that it reserves first.
    pub(super) fn memory(self) -> MemoryKind {
        if matches!(self, Self::Managed | Self::ForcedManaged) { MemoryKind::Managed } else { MemoryKind::Device }
    }
}

impl FromStr for AllocatorKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let kind = Self::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(text.trim()));
        kind.ok_or_else(|| Error::option("allocator", text, "use caching, direct, arena, managed, spill or offload"))
    }
}

impl fmt::Display for AllocatorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Picks the strategy for a chip, and says why. It touches no device.
pub(crate) fn choose(requested: Option<AllocatorKind>, chip: &Chip) -> Result<(AllocatorKind, &'static str)> {
    Ok(match (requested, chip.integrated, chip.xnack) {
        (Some(kind), _, _) if kind.memory() == MemoryKind::Managed && chip.vendor != Vendor::Amd => {
            let problem = "is offered on AMD GPUs only; use `spill` to run past the device's memory".into();
            return Err(Error::Allocator { allocator: kind.to_string(), problem });
        }
        (Some(AllocatorKind::Managed), false, false) => {
            return Err(Error::Allocator {
                allocator: AllocatorKind::Managed.to_string(),
                problem: format!(
                    "is refused on {}: without xnack its pages cannot migrate, so they would stay in host memory and \
                     every access would cross the bus; set HSA_XNACK=1 if the chip has xnack (Vega and CDNA), use \
                     `spill` to run past the device's memory, or insist with `managed:force`",
                    chip.arch
                ),
            });
        }
        (Some(AllocatorKind::Offload), true, _) => {
            (choose(None, chip)?.0, "an integrated GPU's memory is the host's, so `offload` has nothing to stream")
        }
        (Some(kind), _, _) => (kind, "it was asked for"),
        (None, false, _) => (AllocatorKind::Caching, "a discrete GPU is fastest in its own memory"),
        (None, true, true) => (AllocatorKind::Managed, "an integrated GPU with xnack pages system memory in as needed"),
        (None, true, false) => (AllocatorKind::Spill, "an integrated GPU's host memory is the same RAM as its own"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(requested: Option<AllocatorKind>, arch: &str) -> Result<AllocatorKind> {
        choose(requested, &Chip::from_arch(arch).unwrap()).map(|(kind, _)| kind)
    }

    #[test]
    fn the_default_follows_from_what_the_chip_is() {
        assert_eq!(chosen(None, "gfx1100").unwrap(), AllocatorKind::Caching);
        assert_eq!(chosen(None, "gfx90a:xnack+").unwrap(), AllocatorKind::Caching);
        assert_eq!(chosen(None, "gfx1151").unwrap(), AllocatorKind::Spill);
        assert_eq!(chosen(None, "gfx90c:xnack+").unwrap(), AllocatorKind::Managed);
    }

    #[test]
    fn managed_memory_is_refused_where_pages_cannot_migrate_unless_the_caller_insists() {
        let message = chosen(Some(AllocatorKind::Managed), "gfx906:xnack-").unwrap_err().to_string();
        assert!(message.contains("HSA_XNACK=1") && message.contains("managed:force"), "{message}");
        assert!(chosen(Some(AllocatorKind::ForcedManaged), "gfx906:xnack-").is_ok());
        assert!(chosen(Some(AllocatorKind::Managed), "gfx906:xnack+").is_ok());
        assert!(chosen(Some(AllocatorKind::Managed), "gfx1151").is_ok());
        assert!(chosen(Some(AllocatorKind::ForcedManaged), "sm_90").is_err());
    }

    #[test]
    fn every_name_parses_back() {
        for kind in AllocatorKind::ALL {
            assert_eq!(kind.name().to_uppercase().parse::<AllocatorKind>().unwrap(), kind);
        }
        assert!("pool".parse::<AllocatorKind>().unwrap_err().to_string().contains("caching"));
    }
}
