//! What a device is opened with, and how `ROCTANE_*` variables fill the gaps.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::memory::{AllocatorFactory, MemoryOptions};
use crate::transfer::{CHUNK_SIZES, TransferOptions};
use crate::{Allocator, AllocatorKind, ByteSize, ConvPolicy, Error, MatmulPolicy, Result, Selector};

/// How to open a [`Device`](crate::Device). What is not set here comes from a variable, or else from a default.
///
/// ```
/// use roctane::{AllocatorKind, DeviceOptions};
///
/// let options = DeviceOptions::new().device("rocm:1".parse()?).allocator(AllocatorKind::Arena).memory_budget(2 << 30);
/// # Ok::<(), roctane::Error>(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) selector: Option<Selector>,
    ordinal: Option<usize>,
    pub(super) group_timeout: Option<Duration>,
    pub(crate) allocator: Option<AllocatorKind>,
    pub(crate) custom_allocator: Option<AllocatorFactory>,
    pub(crate) memory_budget: Option<usize>,
    memory_limit: Option<usize>,
    pub(super) pinned_weights: Option<usize>,
    pub(crate) pinned_budget: Option<usize>,
    pub(crate) transfer_chunk: Option<usize>,
    pub(crate) transfer_threads: Option<usize>,
    pub(crate) one_stream: Option<bool>,
    pub(crate) conv_policy: Option<ConvPolicy>,
    pub(crate) matmul_policy: Option<MatmulPolicy>,
    pub(crate) fp8_activations: Option<bool>,
    pub(crate) fusion: Option<bool>,
    pub(crate) tuning_file: Option<PathBuf>,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) rocm_path: Option<PathBuf>,
    pub(crate) machine: Option<roctane_sim::Machine>,
}

impl DeviceOptions {
    pub(super) fn for_memory(&self) -> MemoryOptions<'_> {
        MemoryOptions {
            budget: self.memory_budget,
            limit: self.memory_limit,
            allocator: self.allocator,
            custom_allocator: self.custom_allocator.as_ref(),
        }
    }

    pub(super) fn for_transfers(&self) -> TransferOptions {
        TransferOptions {
            chunk: self.transfer_chunk,
            pinned_budget: self.pinned_budget,
            threads: self.transfer_threads,
        }
    }

    /// Options with nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The device to open. Otherwise `ROCTANE_DEVICE`, or `auto`.
    pub fn device(self, selector: Selector) -> Self {
        Self { selector: Some(selector), ..self }
    }

    /// Opens what a framework calls `rocm` device `ordinal`, unless a [`device`](Self::device) is set.
    ///
    /// That is `rocm:ordinal`. If `ROCTANE_DEVICE` is set, it names device 0, and the others count on from it.
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal: Some(ordinal), ..self }
    }

    /// The allocation strategy. Otherwise `ROCTANE_ALLOCATOR`, or the one that suits the chip.
    pub fn allocator(self, kind: AllocatorKind) -> Self {
        Self { allocator: Some(kind), custom_allocator: None, ..self }
    }

    /// An allocation strategy of your own. `make` is called once for each device that is opened.
    pub fn custom_allocator<A: Allocator + 'static>(self, make: impl Fn() -> A + Send + Sync + 'static) -> Self {
        Self { allocator: None, custom_allocator: Some(AllocatorFactory(Arc::new(move || Box::new(make())))), ..self }
    }

    /// The most bytes to reserve from the driver, weights aside. Otherwise `ROCTANE_MEMORY_BUDGET`, or no bound.
    pub fn memory_budget(self, bytes: usize) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// The most bytes that the process may reserve of the GPU, weights included. Otherwise `ROCTANE_MEMORY_LIMIT`, or
    /// no bound. What the driver takes for itself is not counted.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// The most host memory that [`AllocatorKind::Offload`] pins for weights. Otherwise `ROCTANE_PINNED_WEIGHTS`, or
    /// half of the RAM that is free when the device opens.
    pub fn pinned_weights(self, bytes: usize) -> Self {
        Self { pinned_weights: Some(bytes), ..self }
    }

    /// The most host memory to pin for transfers: 128 MiB unless set, and at least 128 KiB.
    pub fn pinned_budget(self, bytes: usize) -> Self {
        Self { pinned_budget: Some(bytes), ..self }
    }

    /// The bytes that a large transfer moves at a time: 1 MiB unless set, and from 64 KiB to 256 MiB.
    pub fn transfer_chunk(self, bytes: usize) -> Self {
        Self { transfer_chunk: Some(bytes), ..self }
    }

    /// The most threads that one large transfer or load uses: one for each core, up to 16, unless set.
    pub fn transfer_threads(self, threads: usize) -> Self {
        Self { transfer_threads: Some(threads), ..self }
    }

    /// Queues kernels and copies on one stream, so that they no longer overlap. Otherwise `ROCTANE_ONE_STREAM`, 1 or 0.
    ///
    /// With some firmware, a Radeon that has used several hardware queues stays busy, at high power, while it idles.
    pub fn one_stream(self, one_stream: bool) -> Self {
        Self { one_stream: Some(one_stream), ..self }
    }

    /// Which algorithm runs each convolution. Otherwise `ROCTANE_CONV`, or `auto`.
    pub fn conv_policy(self, policy: impl Into<ConvPolicy>) -> Self {
        Self { conv_policy: Some(policy.into()), ..self }
    }

    /// What runs each matrix product. Otherwise `ROCTANE_MATMUL`, or `auto`.
    pub fn matmul_policy(self, policy: MatmulPolicy) -> Self {
        Self { matmul_policy: Some(policy), ..self }
    }

    /// Whether products with E4M3 weights round their rows to fp8 too, on chips that multiply that faster. Otherwise
    /// `ROCTANE_FP8_ACTIVATIONS`, or they do not. Each such product is then off by about 2.7%.
    pub fn fp8_activations(self, rounds: bool) -> Self {
        Self { fp8_activations: Some(rounds), ..self }
    }

    /// Whether the ops of Candle and Burn wait and fuse, or each runs at once. Otherwise `ROCTANE_FUSION`, or they fuse.
    pub fn fusion(self, fuses: bool) -> Self {
        Self { fusion: Some(fuses), ..self }
    }

    /// The file that [`Device::tune`](crate::Device::tune) writes and `auto` reads. Otherwise `ROCTANE_TUNING`, or
    /// `tuning.json` in the folder for compiled kernels.
    pub fn tuning_file(self, file: impl Into<PathBuf>) -> Self {
        Self { tuning_file: Some(file.into()), ..self }
    }

    /// The folder for compiled kernels. Otherwise `ROCTANE_CACHE_DIR`, or `roctane` in the user's cache folder.
    pub fn cache_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(folder.into()), ..self }
    }

    /// The ROCm installation to use, and no other. Otherwise `ROCM_PATH` and the usual places are searched.
    pub fn rocm_path(self, prefix: impl Into<PathBuf>) -> Self {
        Self { rocm_path: Some(prefix.into()), ..self }
    }

    /// How long a [`Rank`](crate::Rank) on this device waits for the others before their group fails. Otherwise
    /// `ROCTANE_GROUP_TIMEOUT`, in whole seconds, or two minutes.
    pub fn group_timeout(self, timeout: Duration) -> Self {
        Self { group_timeout: Some(timeout), ..self }
    }

    /// Puts a simulated machine in the place of this one, so that `auto` and `rocm:N` choose among its devices.
    #[doc(hidden)]
    pub fn machine(self, machine: &roctane_sim::Machine) -> Self {
        Self { machine: Some(machine.clone()), selector: self.selector.or(Some(Selector::Auto)), ..self }
    }

    /// Fills what is unset from `variable`, and checks the result. A variable that code overrides is not even read.
    pub(crate) fn resolve(mut self, variable: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        if self.selector.is_none() {
            self.selector = parse("ROCTANE_DEVICE", variable)?;
            if let Some(ordinal) = self.ordinal {
                self.selector = Some(self.selector.unwrap_or(Selector::Rocm(0)).after(ordinal));
            }
        }
        if self.allocator.is_none() && self.custom_allocator.is_none() {
            self.allocator = parse("ROCTANE_ALLOCATOR", variable)?;
        }
        for (size, name) in [
            (&mut self.memory_budget, "ROCTANE_MEMORY_BUDGET"),
            (&mut self.memory_limit, "ROCTANE_MEMORY_LIMIT"),
            (&mut self.pinned_weights, "ROCTANE_PINNED_WEIGHTS"),
        ] {
            if size.is_none() {
                *size = parse::<ByteSize>(name, variable)?.map(|size| size.0);
            }
        }
        if self.one_stream.is_none() {
            self.one_stream = parse::<Switch>("ROCTANE_ONE_STREAM", variable)?.map(|switch| switch.0);
        }
        if self.conv_policy.is_none() {
            self.conv_policy = parse("ROCTANE_CONV", variable)?;
        }
        if self.matmul_policy.is_none() {
            self.matmul_policy = parse("ROCTANE_MATMUL", variable)?;
        }
        if self.fp8_activations.is_none() {
            self.fp8_activations = parse::<Switch>("ROCTANE_FP8_ACTIVATIONS", variable)?.map(|switch| switch.0);
        }
        if self.fusion.is_none() {
            self.fusion = parse::<Switch>("ROCTANE_FUSION", variable)?.map(|switch| switch.0);
        }
        if self.group_timeout.is_none() {
            self.group_timeout = parse::<Seconds>("ROCTANE_GROUP_TIMEOUT", variable)?.map(|seconds| seconds.0);
        }
        self.tuning_file = self.tuning_file.or_else(|| variable("ROCTANE_TUNING").map(PathBuf::from));
        self.cache_dir = self.cache_dir.or_else(|| variable("ROCTANE_CACHE_DIR").map(PathBuf::from));

        let refuse = |what, value: usize, expected| Err(Error::option(what, &value.to_string(), expected));
        match (self.transfer_chunk, self.pinned_budget, self.transfer_threads) {
            (Some(bytes), _, _) if !CHUNK_SIZES.contains(&bytes) => {
                refuse("transfer chunk", bytes, "give from 64 KiB to 256 MiB")
            }
            (_, Some(bytes), _) if bytes < 2 * CHUNK_SIZES.start() => {
                refuse("pinned budget", bytes, "give at least 128 KiB")
            }
            (_, _, Some(0)) => refuse("number of transfer threads", 0, "give at least 1"),
            _ => Ok(self),
        }
    }
}

struct Seconds(Duration);

impl FromStr for Seconds {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let seconds =
            text.trim().parse::<NonZeroU32>().map_err(|_| Error::option("time", text, "give whole seconds"))?;
        Ok(Self(Duration::from_secs(seconds.get().into())))
    }
}

struct Switch(bool);

impl FromStr for Switch {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "1" | "on" | "true" => Ok(Self(true)),
            "0" | "off" | "false" => Ok(Self(false)),
            _ => Err(Error::option("switch", text, "give on or off, or 1 or 0")),
        }
    }
}

fn parse<T: FromStr<Err = Error>>(name: &str, variable: impl Fn(&str) -> Option<OsString>) -> Result<Option<T>> {
    variable(name).map(|value| value.to_string_lossy().parse()).transpose().map_err(|error| match error {
        Error::InvalidOption { what, value, expected } => {
            Error::InvalidOption { what: format!("{what} (from {name})"), value, expected }
        }
        other => other,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    fn variables(pairs: &[(&str, &str)]) -> impl Fn(&str) -> Option<OsString> {
        move |name| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }

    #[test]
    fn variables_fill_what_code_leaves_unset() {
        let set = [
            ("ROCTANE_DEVICE", "rocm:2"),
            ("ROCTANE_ALLOCATOR", "Arena"),
            ("ROCTANE_MEMORY_BUDGET", "3m"),
            ("ROCTANE_MEMORY_LIMIT", "12MiB"),
            ("ROCTANE_PINNED_WEIGHTS", "0"),
            ("ROCTANE_CACHE_DIR", "kernels"),
            ("ROCTANE_CONV", "Im2col"),
            ("ROCTANE_MATMUL", " Vendor"),
            ("ROCTANE_TUNING", "winners.json"),
            ("ROCTANE_ONE_STREAM", "1"),
            ("ROCTANE_FP8_ACTIVATIONS", "on"),
        ];
        let options = DeviceOptions::new().resolve(variables(&set)).unwrap();
        assert_eq!(options.selector, Some(Selector::Rocm(2)));
        assert_eq!(options.allocator, Some(AllocatorKind::Arena));
        assert_eq!(options.memory_budget, Some(3 * MIB));
        assert_eq!((options.memory_limit, options.pinned_weights), (Some(12 * MIB), Some(0)));
        assert_eq!(options.cache_dir, Some("kernels".into()));
        assert_eq!(options.conv_policy, Some(crate::ConvAlgorithm::Im2col.into()));
        assert_eq!(options.matmul_policy, Some(MatmulPolicy::Vendor));
        assert_eq!(options.tuning_file, Some("winners.json".into()));
        assert_eq!((options.one_stream, options.fp8_activations), (Some(true), Some(true)));
    }

    #[test]
    fn code_wins_over_a_variable_even_a_malformed_one() {
        let set = [("ROCTANE_DEVICE", "rocm:2"), ("ROCTANE_MEMORY_BUDGET", "lots"), ("ROCTANE_ALLOCATOR", "")];
        let options = DeviceOptions::new().device(Selector::Auto).memory_budget(7).resolve(variables(&set)).unwrap();
        assert_eq!((options.selector, options.memory_budget, options.allocator), (Some(Selector::Auto), Some(7), None));
    }

    #[test]
    fn a_frameworks_ordinal_counts_on_from_the_variable() {
        let cases = [("", 0, "rocm:0"), ("", 1, "rocm:1"), ("rocm:2", 1, "rocm:3"), ("auto", 0, "auto")];
        for (first, ordinal, expected) in cases {
            let options = DeviceOptions::new().ordinal(ordinal).resolve(variables(&[("ROCTANE_DEVICE", first)]));
            assert_eq!(options.unwrap().selector, expected.parse().ok());
        }
    }

    #[test]
    fn a_malformed_variable_is_named() {
        let error = DeviceOptions::new().resolve(variables(&[("ROCTANE_MEMORY_BUDGET", "lots")])).unwrap_err();
        assert!(error.to_string().starts_with("`lots` is not a valid size (from ROCTANE_MEMORY_BUDGET)"), "{error}");
        let error = DeviceOptions::new().resolve(variables(&[("ROCTANE_ONE_STREAM", "2")])).unwrap_err();
        assert!(error.to_string().contains("(from ROCTANE_ONE_STREAM)"), "{error}");
    }

    #[test]
    fn transfer_settings_that_could_not_work_are_refused() {
        let new = DeviceOptions::new;
        for options in [new().transfer_chunk(1), new().pinned_budget(4096), new().transfer_threads(0)] {
            assert!(matches!(options.resolve(|_| None), Err(Error::InvalidOption { .. })));
        }
    }
}
