//! The names by which a user picks a device.

use std::fmt;
use std::str::FromStr;

use crate::{ByteSize, Chip, Error, Result, Vendor};

/// Which device to open. It parses from `auto`, `rocm:N`, `cuda:N` and `sim:ARCH`, which
/// may go on with `,memory=SIZE`, `,xnack=on`, `,count=N` and `,index=K`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Selector {
    /// The largest discrete AMD GPU, else an integrated one, else an NVIDIA GPU. Never the simulator.
    #[default]
    Auto,
    /// The AMD GPU with this HIP index.
    Rocm(usize),
    /// The NVIDIA GPU with this CUDA index. It needs the `cuda` feature.
    Cuda(usize),
    /// A simulated AMD GPU, which runs the real kernels on the CPU.
    #[non_exhaustive]
    Sim {
        /// The architecture to pose as.
        arch: String,
        /// The memory to pose with, in bytes.
        memory: Option<usize>,
        /// Whether managed pages can migrate.
        xnack: bool,
        /// The GPUs of a machine that the whole process shares. With none, each device that is opened is a machine.
        count: Option<usize>,
        /// Which of those it is.
        index: usize,
    },
}

impl Selector {
    pub(super) fn of(vendor: Vendor, index: usize) -> Self {
        match vendor {
            Vendor::Amd => Self::Rocm(index),
            Vendor::Nvidia => Self::Cuda(index),
        }
    }

    /// The device `count` places later. Each simulated device with no count is a new one.
    pub(super) fn after(self, count: usize) -> Self {
        match self {
            Self::Auto if count > 0 => Self::Rocm(count),
            Self::Rocm(index) => Self::Rocm(index.saturating_add(count)),
            Self::Cuda(index) => Self::Cuda(index.saturating_add(count)),
            Self::Sim { arch, memory, xnack, count: all @ Some(_), index } => {
                Self::Sim { arch, memory, xnack, count: all, index: index.saturating_add(count) }
            }
            same => same,
        }
    }
}

const FORMS: &str =
    "use auto, rocm:N, cuda:N or sim:ARCH[,memory=SIZE][,xnack=on][,count=1..64[,index=K]], such as sim:gfx1100";

const MOST_SIMULATED: usize = 64;

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || Error::option("device", text, FORMS);
        let lower = text.trim().to_ascii_lowercase();
        match lower.split_once(':').unwrap_or((&lower, "0")) {
            _ if lower == "auto" => Ok(Self::Auto),
            ("rocm", index) => index.parse().map(Self::Rocm).map_err(|_| invalid()),
            ("cuda", index) => index.parse().map(Self::Cuda).map_err(|_| invalid()),
            ("sim", settings) => {
                let mut settings = settings.split(',').map(str::trim);
                let chip = settings.next().and_then(|arch| Chip::from_arch(arch).ok());
                let chip = chip.filter(|chip| chip.vendor == Vendor::Amd).ok_or_else(invalid)?;
                let (mut memory, mut xnack, mut count, mut index) = (None, chip.xnack, None, 0);
                for setting in settings {
                    match setting.split_once('=').ok_or_else(invalid)? {
                        ("memory", size) => memory = Some(size.parse::<ByteSize>()?.0),
                        ("xnack", "on") => xnack = true,
                        ("xnack", "off") => xnack = false,
                        ("count", number) => count = Some(number.parse().map_err(|_| invalid())?),
                        ("index", number) => index = number.parse().map_err(|_| invalid())?,
                        _ => return Err(invalid()),
                    }
                }
                let is_valid = count.map_or(index == 0, |count| (1..=MOST_SIMULATED).contains(&count));
                is_valid.then_some(Self::Sim { arch: chip.arch, memory, xnack, count, index }).ok_or_else(invalid)
            }
            _ => Err(invalid()),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Rocm(index) => write!(f, "rocm:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Sim { arch, memory, xnack, count, index } => {
                write!(f, "sim:{arch}")?;
                if let Some(bytes) = *memory {
                    let short = ByteSize(bytes).to_string().replace(' ', "");
                    write!(f, ",memory={}", if short.contains('.') { bytes.to_string() } else { short })?;
                }
                f.write_str(if *xnack { ",xnack=on" } else { "" })?;
                count.iter().try_for_each(|count| write!(f, ",count={count},index={index}"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_prints_as_it_was_written() {
        for text in [
            "auto",
            "rocm:1",
            "cuda:0",
            "sim:gfx1100",
            "sim:gfx90a,memory=16MiB,xnack=on",
            "sim:gfx906,memory=1025",
            "sim:gfx942,count=4,index=3",
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().to_string(), text);
        }
        assert_eq!(" ROCm ".parse::<Selector>().unwrap(), Selector::Rocm(0));
    }

    #[test]
    fn a_malformed_selector_is_refused_with_the_valid_forms() {
        for text in [
            "",
            "gpu",
            "auto:1",
            "rocm:-1",
            "rocm:",
            "sim",
            "sim:sm_90",
            "sim:gfx1100,fast",
            "sim:gfx90a,xnack=2",
            "sim:gfx942,count=0",
            "sim:gfx942,count=65",
            "sim:gfx942,index=1",
        ] {
            assert!(text.parse::<Selector>().unwrap_err().to_string().contains("rocm:N"), "{text}");
        }
    }
}
