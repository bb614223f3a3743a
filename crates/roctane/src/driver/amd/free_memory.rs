//! The memory that is really free. HIP's figure leaves out what other programs hold.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Chip;
use crate::size::{GIB, KIB, MIB};

/// HIP's total and the kernel's name the same pool if they are this close.
const SAME_POOL: usize = 64 * MIB;

/// How one device's figure is corrected.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum FreeMemory {
    AsReported,
    /// On Linux, HIP does not count graphics memory (ROCm/amdgpu, issue 223). The kernel's file does.
    Vram {
        total: usize,
        used: PathBuf,
    },
    /// An APU that allocates from the system's RAM, where HIP reports only what the GPU may still map.
    Ram {
        meminfo: PathBuf,
    },
    /// Windows shows a process no memory but its own (ROCm/librocdxg, issue 57), so some is left to the desktop.
    LessReserve(usize),
}

impl FreeMemory {
    /// `address` is the GPU's PCI domain, bus and device, and `root` is that of the file system.
    pub fn of(chip: &Chip, [domain, bus, device]: [i32; 3], root: &Path, on_windows: bool) -> Self {
        // Under WSL, Windows drives the GPU.
        if on_windows || root.join("dev/dxg").exists() {
            return Self::LessReserve((chip.memory_bytes / 8).min(2 * GIB));
        }
        let folder = root.join(format!("sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0"));
        match number_in(&folder.join("mem_info_vram_total")) {
            None => Self::AsReported,
            // An APU allocates either from the RAM that its firmware set aside, which the kernel calls VRAM, or from
            // the rest. HIP gives the size of the one in use.
            Some(total) if chip.integrated && total.abs_diff(chip.memory_bytes) > SAME_POOL => {
                Self::Ram { meminfo: root.join("proc/meminfo") }
            }
            Some(total) => Self::Vram { total, used: folder.join("mem_info_vram_used") },
        }
    }

    /// The free bytes, when HIP has `reported` these. It is never more.
    pub fn given(&self, reported: usize) -> usize {
        let bound = match self {
            Self::AsReported => None,
            Self::Vram { total, used } => number_in(used).map(|used| total.saturating_sub(used)),
            Self::Ram { meminfo } => available_ram(meminfo),
            // The reserve is a guess, so it never takes all: a card that is full of weights still decodes in tiles.
            Self::LessReserve(reserve) => Some(reported - (reported / 2).min(*reserve)),
        };
        bound.map_or(reported, |bound| bound.min(reported))
    }
}

pub(crate) fn number_in(file: &Path) -> Option<usize> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

pub(crate) fn available_ram(meminfo: &Path) -> Option<usize> {
    let text = fs::read_to_string(meminfo).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(KIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The free GiB of a chip for which HIP gives `[free, total]` and Linux gives `[used, total]`, beside 10 of RAM.
    fn free(arch: &str, hip: [usize; 2], vram: Option<[usize; 2]>, on_windows: bool) -> usize {
        let root = tempfile::tempdir().unwrap();
        let write = |name: &str, text: String| {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, text)).unwrap();
        };
        write("proc/meminfo", format!("MemFree:          1024 kB\nMemAvailable:   {} kB\n", 10 * MIB));
        for (name, gib) in ["used", "total"].into_iter().zip(vram.into_iter().flatten()) {
            write(&format!("sys/bus/pci/devices/0000:c6:00.0/mem_info_vram_{name}"), format!("{}\n", gib * GIB));
        }
        let chip = Chip { memory_bytes: hip[1] * GIB, ..Chip::from_arch(arch).unwrap() };
        FreeMemory::of(&chip, [0, 0xc6, 0], root.path(), on_windows).given(hip[0] * GIB) / GIB
    }

    #[test]
    fn a_card_leaves_other_programs_their_memory() {
        assert_eq!(free("gfx1100", [23, 24], Some([7, 24]), false), 17);
        assert_eq!(free("gfx1100", [5, 24], Some([7, 24]), false), 5);
        assert_eq!(free("gfx1100", [23, 24], None, false), 23);
    }

    #[test]
    fn an_apu_is_bounded_by_the_pool_that_it_allocates_from() {
        assert_eq!(free("gfx1151", [120, 124], Some([0, 1]), false), 10);
        assert_eq!(free("gfx1151", [15, 15], Some([2, 96]), false), 10);
        assert_eq!(free("gfx1151", [96, 96], Some([2, 96]), false), 94);
    }

    #[test]
    fn windows_and_wsl_keep_a_reserve_that_never_takes_all() {
        let on_windows = |hip| free("gfx1100", hip, None, true);
        assert_eq!([[24, 24], [8, 8], [2, 24]].map(on_windows), [22, 7, 1]);
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("dev/dxg")).unwrap();
        let chip = Chip::from_arch("gfx1100").unwrap();
        assert_eq!(FreeMemory::of(&chip, [0; 3], root.path(), false), FreeMemory::LessReserve(2 * GIB));
    }
}
