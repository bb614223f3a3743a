//! How `ROCTANE_*` variables fill the gaps in a device's options.

use std::ffi::OsString;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::transfer::CHUNK_SIZES;
use crate::{ByteSize, DeviceOptions, Error, Result, Selector};

impl DeviceOptions {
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
    use crate::{AllocatorKind, MatmulPolicy};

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
            ("ROCTANE_GROUP_TIMEOUT", "30"),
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
        assert_eq!(options.group_timeout, Some(std::time::Duration::from_secs(30)));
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
