//! Which GPU to open, and what to say when there is none. Nothing here touches a driver.

use crate::driver::Absence;
use crate::{ByteSize, Chip, Error, Result, Selector, Vendor};

/// The variables that hide devices from each vendor. HIP honours CUDA's when its own is unset.
const HIDING_AMD: &[&str] = &["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];
const HIDING_NVIDIA: &[&str] = &["CUDA_VISIBLE_DEVICES"];

/// What the machine can tell of why a GPU is missing.
#[derive(Debug, Clone, Default)]
pub(super) struct Clues {
    /// Those of the hiding variables that are set.
    variables: Vec<(&'static str, String)>,
    /// Why the kernel driver's device file cannot be opened.
    kfd: Option<std::io::ErrorKind>,
}

impl Clues {
    pub fn gather() -> Self {
        let value = |&name| Some((name, std::env::var_os(name)?.to_string_lossy().into_owned()));
        // Under WSL the GPU is behind /dev/dxg instead.
        let has_kfd = cfg!(target_os = "linux") && !std::path::Path::new("/dev/dxg").exists();
        let open_kfd = || std::fs::File::options().read(true).write(true).open("/dev/kfd").err();
        Self {
            variables: HIDING_AMD.iter().filter_map(value).collect(),
            kfd: has_kfd.then(open_kfd).flatten().map(|error| error.kind()),
        }
    }

    fn hiding(&self, vendor: Vendor) -> Option<String> {
        let names = if vendor == Vendor::Amd { HIDING_AMD } else { HIDING_NVIDIA };
        let set = self.variables.iter().filter(|(name, _)| names.contains(name));
        let set: Vec<_> = set.map(|(name, value)| format!("{name}={value}")).collect();
        (!set.is_empty()).then(|| set.join(" and "))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Choice {
    pub index: usize,
    pub chip: Chip,
    pub reason: &'static str,
}

/// Picks a device, and returns it with the library that `survey` found it in.
///
/// A vendor is surveyed only if its devices could be chosen, and clues are gathered only for an error.
pub(super) fn choose<L>(
    selector: &Selector,
    survey: impl Fn(Vendor) -> Result<(Vec<Chip>, L), Absence>,
    clues: impl Fn() -> Clues,
) -> Result<(Choice, L)> {
    let best_of = |vendor| survey(vendor).and_then(|(chips, library)| Ok((best(chips).ok_or_else(none)?, library)));
    let (vendor, index) = match *selector {
        Selector::Rocm(index) => (Vendor::Amd, index),
        Selector::Cuda(index) => (Vendor::Nvidia, index),
        Selector::Sim { index, .. } => (Vendor::Amd, index),
        Selector::Auto => {
            return best_of(Vendor::Amd).or_else(|amd| {
                best_of(Vendor::Nvidia).map_err(|nvidia| match (&amd, &nvidia) {
                    // A machine with NVIDIA's driver and no ROCm is better served by NVIDIA's reason.
                    (Absence::Library(_), Absence::Devices(_)) => missing(Vendor::Nvidia, nvidia, &clues()),
                    _ => missing(Vendor::Amd, amd, &clues()),
                })
            });
        }
    };
    let (chips, library) = present(vendor, survey(vendor), &clues)?;
    match chips.get(index) {
        Some(chip) => Ok((Choice { index, chip: chip.clone(), reason: "it was asked for" }, library)),
        None => {
            let describe = |(index, chip): (usize, &Chip)| {
                format!("{} ({chip}, {})", Selector::of(vendor, index), ByteSize(chip.memory_bytes))
            };
            let hidden = clues().hiding(vendor).map(|variables| format!(" with {variables}")).unwrap_or_default();
            let found = chips.iter().enumerate().map(describe).collect();
            Err(Error::NoSuchDevice { requested: format!("{selector}{hidden}"), found })
        }
    }
}

/// A survey that found a device, or else why it did not.
pub(super) fn present<L>(
    vendor: Vendor,
    survey: Result<(Vec<Chip>, L), Absence>,
    clues: impl Fn() -> Clues,
) -> Result<(Vec<Chip>, L)> {
    let found = survey.and_then(|found| if found.0.is_empty() { Err(none()) } else { Ok(found) });
    found.map_err(|absence| missing(vendor, absence, &clues()))
}

fn none() -> Absence {
    Absence::Devices("the driver lists none".into())
}

/// An integrated GPU often reports more memory than the card beside it, so being discrete counts first.
fn best(chips: Vec<Chip>) -> Option<Choice> {
    let rank = |chip: &Chip| (chip.integrated, std::cmp::Reverse(chip.memory_bytes));
    let (index, chip) = chips.into_iter().enumerate().min_by_key(|(_, chip)| rank(chip))?;
    let reason = match (chip.vendor, chip.integrated) {
        (Vendor::Amd, false) => "it is the largest discrete AMD GPU",
        (Vendor::Amd, true) => "there is no discrete AMD GPU",
        (Vendor::Nvidia, _) => "there is no AMD GPU",
    };
    Some(Choice { index, chip, reason })
}

fn missing(vendor: Vendor, absence: Absence, clues: &Clues) -> Error {
    use std::io::ErrorKind::{NotFound, PermissionDenied};

    let name = if vendor == Vendor::Amd { "AMD" } else { "NVIDIA" };
    let (cause, remedy) = match absence {
        Absence::Library(advice) => (format!("no {name} GPU can be used"), advice),
        Absence::Devices(said) => {
            let remedy = match (clues.hiding(vendor), clues.kfd.filter(|_| vendor == Vendor::Amd)) {
                (Some(variables), _) => format!("{variables} may be hiding it, so unset that or list the GPU in it"),
                (None, Some(PermissionDenied)) => {
                    "/dev/kfd cannot be opened, so add your user to the `render` and `video` groups and log in again"
                        .into()
                }
                (None, Some(NotFound)) => "/dev/kfd does not exist, so load the amdgpu driver, or start the container \
                                           with --device /dev/kfd --device /dev/dri"
                    .into(),
                (None, _) => "check that the GPU's driver is installed and supports the card".into(),
            };
            (format!("no {name} GPU device was found ({said})"), remedy)
        }
    };
    Error::NoGpu { cause, remedy: format!("{remedy}; to run with no GPU, slowly, choose the device sim:gfx1100") }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind;

    use super::*;
    use crate::size::GIB;

    type Survey = Result<Vec<Chip>, Absence>;

    fn chips(list: &[(&str, usize)]) -> Survey {
        Ok(list.iter().map(|&(arch, gib)| Chip { memory_bytes: gib * GIB, ..Chip::from_arch(arch).unwrap() }).collect())
    }

    fn no_library() -> Survey {
        Err(Absence::Library("the library was not found; install it".into()))
    }

    fn no_device() -> Survey {
        Err(Absence::Devices("code 100".into()))
    }

    fn pick(selector: &str, amd: Survey, nvidia: Survey, clues: Clues) -> Result<(usize, String)> {
        let survey = |vendor| if vendor == Vendor::Amd { amd.clone() } else { nvidia.clone() }.map(|chips| (chips, ()));
        choose(&selector.parse()?, survey, || clues.clone()).map(|(choice, ())| (choice.index, choice.chip.arch))
    }

    #[test]
    fn auto_takes_the_largest_discrete_amd_gpu_then_an_integrated_one_then_nvidia() {
        let auto = |amd| pick("auto", amd, chips(&[("sm_90", 80)]), Clues::default()).unwrap();
        let mixed = chips(&[("gfx1036", 64), ("gfx1030", 16), ("gfx1100", 24), ("gfx1100", 24)]);
        assert_eq!(auto(mixed), (2, "gfx1100".into()));
        assert_eq!(auto(chips(&[("gfx1036", 2)])), (0, "gfx1036".into()));
        assert_eq!(auto(no_device()), (0, "sm_90".into()));
    }

    #[test]
    fn a_named_vendor_is_never_swapped_for_the_other() {
        assert!(pick("rocm:0", no_device(), chips(&[("sm_90", 80)]), Clues::default()).unwrap_err().is_no_gpu());
        assert!(pick("cuda:0", chips(&[("gfx1100", 24)]), no_library(), Clues::default()).unwrap_err().is_no_gpu());
    }

    #[test]
    fn the_no_device_error_names_the_likeliest_cause() {
        let message = |amd, clues| pick("auto", amd, no_library(), clues).unwrap_err().to_string();
        let hidden = Clues { variables: vec![("HIP_VISIBLE_DEVICES", "-1".into())], kfd: None };
        let kfd = |kind| Clues { variables: vec![], kfd: Some(kind) };
        assert!(message(no_device(), hidden).contains("HIP_VISIBLE_DEVICES=-1"));
        assert!(message(no_device(), kfd(ErrorKind::PermissionDenied)).contains("`render`"));
        assert!(message(no_device(), kfd(ErrorKind::NotFound)).contains("amdgpu"));
        assert!(message(no_library(), kfd(ErrorKind::NotFound)).contains("install it"));
    }

    #[test]
    fn an_index_out_of_range_lists_the_devices() {
        let error = pick("rocm:1", chips(&[("gfx1100", 24)]), no_library(), Clues::default()).unwrap_err();
        assert_eq!(error.to_string(), "there is no device rocm:1; choose one of: rocm:0 (gfx1100, 24 GiB)");
    }
}
