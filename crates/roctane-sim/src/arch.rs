//! What an architecture's name implies.

/// A processor and its features, as in `gfx90a:sramecc+:xnack-`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Arch {
    pub processor: String,
    features: Vec<String>,
}

impl Arch {
    /// Made-up processors are welcome, since software must cope with chips newer than itself.
    pub fn parse(name: &str) -> Option<Self> {
        let mut parts = name.split(':');
        let processor = parts.next()?.to_owned();
        let features: Vec<_> = parts.map(str::to_owned).collect();
        let is_word = |text: &str| (1..32).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric());
        let valid = processor.strip_prefix("gfx").is_some_and(is_word)
            && features.len() <= 4
            && features.iter().all(|feature| feature.strip_suffix(['+', '-']).is_some_and(is_word));
        valid.then_some(Self { processor, features })
    }

    /// The generation: 9 for gfx90a, 11 for gfx1100.
    pub fn major(&self) -> Option<u32> {
        let number = &self.processor[3..];
        number[..number.len().saturating_sub(2)].parse().ok()
    }

    pub fn wave_size(&self) -> u32 {
        if self.major().is_some_and(|major| major < 10) { 64 } else { 32 }
    }

    pub fn lds_bytes(&self) -> usize {
        if self.processor == "gfx950" { 160 << 10 } else { 64 << 10 }
    }

    pub fn is_apu(&self) -> bool {
        matches!(&self.processor[3..], "902" | "909" | "90c" | "1033" | "1035" | "1036" | "1103")
            || self.processor.starts_with("gfx115")
    }

    pub fn xnack(&self) -> Option<bool> {
        self.features.iter().find_map(|feature| feature.strip_prefix("xnack")).map(|sign| sign == "+")
    }

    pub fn set_xnack(&mut self, on: bool) {
        self.features.retain(|feature| !feature.starts_with("xnack"));
        self.features.push(if on { "xnack+" } else { "xnack-" }.into());
    }

    /// Code runs on its own processor, under any setting of the features that it leaves unnamed.
    pub fn runs_on(&self, chip: &Self) -> bool {
        self.processor == chip.processor && self.features.iter().all(|feature| chip.features.contains(feature))
    }

    /// What AMD's compiler predefines, and the switches of `prelude/matrix.h`.
    pub fn macros(&self) -> Vec<String> {
        let always = ["__HIP__", "__HIPCC__", "__HIPCC_RTC__", "__HIP_DEVICE_COMPILE__", "__AMDGCN__", "__AMDGPU__"];
        let builtins: &[&str] = match &self.processor[3..] {
            "1100" | "1101" | "1102" | "1103" | "1150" | "1151" | "1152" | "1153" => &["DOT2", "WMMA_RDNA3"],
            "1200" | "1201" => &["DOT2", "WMMA_RDNA4"],
            "908" => &["DOT2", "MFMA", "MFMA_BF16_K8"],
            "90a" => &["DOT2", "MFMA", "MFMA_BF16_K8", "MFMA_BF16_K16"],
            "940" | "941" | "942" => &["DOT2", "MFMA", "MFMA_BF16_K16", "MFMA_FP8", "FNUZ"],
            "950" => &["DOT2", "MFMA", "MFMA_BF16_K16", "MFMA_FP8"],
            "906" | "1011" | "1012" | "1030" | "1031" | "1032" | "1033" | "1034" | "1035" | "1036" => &["DOT2"],
            _ => &[],
        };
        (always.into_iter().map(String::from))
            .chain([format!("__{}__", self.processor)])
            .chain(self.major().map(|major| format!("__GFX{major}__")))
            .chain(builtins.iter().map(|builtin| format!("SIM_HAS_{builtin}")))
            .collect()
    }
}

impl std::fmt::Display for Arch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.processor)?;
        self.features.iter().try_for_each(|feature| write!(f, ":{feature}"))
    }
}
