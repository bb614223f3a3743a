//! The tensors that a model's files hold, and the bookkeeping of a network that claims them.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::list;
use crate::graph::{Conv, Norm, Param, Stored, Time, Weight};

/// The widest real VAE has 2,048 channels.
const MAX_CHANNELS: usize = 1 << 14;

/// Names of a quantised weight's multiplier, after its module's.
const SCALES: [&str; 3] = ["weight_scale", "scale_weight", "weight_scale_inv"];

/// Tensors that only say how to quantise activations, which we never do.
const HINTS: [&str; 3] = [".input_scale", ".scale_input", ".comfy_quant"];

pub(super) struct Entry {
    pub file: usize,
    pub shape: Vec<usize>,
    /// Or quantized in blocks that widen to floats.
    pub is_float: bool,
    pub dtype_name: String,
}

#[derive(Default)]
pub(super) struct Catalog(pub BTreeMap<String, Entry>);

impl Catalog {
    pub fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = (&'a String, &'a Entry)> {
        self.0.range(prefix.to_owned()..).take_while(move |(name, _)| name.starts_with(prefix))
    }

    /// Whether `module` has any tensor.
    pub fn has(&self, module: &str) -> bool {
        self.under(&format!("{module}.")).next().is_some()
    }

    /// What stands before any of `marks` in the tensors' names, each once.
    pub fn prefixes(&self, marks: &[String]) -> Vec<&str> {
        let found = self.0.keys().filter_map(|name| marks.iter().find_map(|mark| name.strip_suffix(mark)));
        let found: BTreeSet<_> = found.filter(|prefix| prefix.is_empty() || prefix.ends_with('.')).collect();
        found.into_iter().collect()
    }

    /// One more than the last index below `limit` whose module exists, so that a gap shows as missing tensors.
    pub fn count(&self, limit: usize, module: impl Fn(usize) -> String) -> usize {
        (0..limit).rfind(|&index| self.has(&module(index))).map_or(0, |last| last + 1)
    }

    /// The output channels of `modules`. Their tensors vote, so that a misshapen one is blamed and not the others.
    pub fn width(&self, modules: impl IntoIterator<Item = String>) -> Option<usize> {
        let mut votes = BTreeMap::<usize, usize>::new();
        for prefix in modules.into_iter().map(|module| module + ".") {
            let tensors = self.under(&prefix).filter(|(name, _)| name.ends_with(".weight") || name.ends_with(".bias"));
            for &length in tensors.filter_map(|(_, entry)| entry.shape.first()) {
                *votes.entry(length).or_default() += 1;
            }
        }
        votes.into_iter().max_by_key(|&(_, votes)| votes).map(|(width, _)| width.clamp(1, MAX_CHANNELS))
    }

    /// The input channels of the convolution `module`.
    pub fn inputs(&self, module: &str) -> Option<usize> {
        Some((*self.0.get(&format!("{module}.weight"))?.shape.get(1)?).clamp(1, MAX_CHANNELS))
    }
}

/// Hands out checked tensors. It goes on after a fault, so that one message can name them all.
pub(super) struct Claims<'a> {
    catalog: &'a Catalog,
    params: Vec<Stored>,
    claimed: BTreeSet<String>,
    problems: Vec<String>,
}

impl<'a> Claims<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, params: Vec::new(), claimed: BTreeSet::new(), problems: Vec::new() }
    }

    /// A convolution with a bias, that keeps the image's size.
    pub fn conv(&mut self, module: &str, inputs: usize, outputs: usize, kernel: usize) -> Conv {
        let conv = self.conv_without_bias(module, inputs, outputs, kernel);
        Conv { bias: Some(self.tensor(module, "bias", &[outputs])), ..conv }
    }

    pub fn conv_without_bias(&mut self, module: &str, inputs: usize, outputs: usize, kernel: usize) -> Conv {
        let weight = self.tensor(module, "weight", &[outputs, inputs, kernel, kernel]);
        Conv::new(Weight::Stored(weight), inputs, outputs, kernel)
    }

    /// As [`conv`](Self::conv), with causal taps in time.
    pub fn conv3d(&mut self, module: &str, inputs: usize, outputs: usize, taps: usize, kernel: usize) -> Conv {
        let weight = Weight::Stored(self.tensor(module, "weight", &[outputs, inputs, taps, kernel, kernel]));
        let bias = Some(self.tensor(module, "bias", &[outputs]));
        Conv { bias, time: Time::causal(taps), ..Conv::new(weight, inputs, outputs, kernel) }
    }

    /// The tensor `name`, which has a value for each of `channels`.
    pub fn vector(&mut self, name: &str, channels: usize) -> Param {
        let (module, part) = name.rsplit_once('.').unwrap_or(("", name));
        self.tensor(module, part, &[channels])
    }

    /// Passes over the tensors of a module that never runs.
    pub fn ignore(&mut self, module: &str) {
        self.claimed.extend(self.catalog.under(&format!("{module}.")).map(|(name, _)| name.clone()));
    }

    pub fn norm(&mut self, module: &str, channels: usize, groups: usize, eps: f32) -> Norm {
        let [weight, bias] = ["weight", "bias"].map(|part| self.tensor(module, part, &[channels]));
        Norm { weight, bias, channels, groups, eps }
    }

    /// Lets a module's weight be integers, for a caller that knows how they widen.
    pub fn allow_codes(&mut self, module: &str) {
        self.claimed.insert(format!("{module}.weight"));
    }

    pub fn tensor(&mut self, module: &str, part: &str, shape: &[usize]) -> Param {
        let name = format!("{module}.{part}");
        let entry = self.claim(&name);
        match entry {
            None => self.problems.push(format!("{name} is missing")),
            Some(entry) if !holds_the_same(&entry.shape, shape) => {
                self.problems.push(format!("{name} has the shape {:?} instead of {shape:?}", entry.shape));
            }
            Some(_) => {}
        }
        let scale = if part == "weight" { self.scale(module, shape[0]) } else { None };
        self.params.push(Stored { file: entry.map_or(0, |entry| entry.file), name, shape: shape.to_vec(), scale });
        Param(self.params.len() - 1)
    }

    fn scale(&mut self, module: &str, outputs: usize) -> Option<(usize, String)> {
        let mut names = SCALES.iter().map(|suffix| format!("{module}.{suffix}"));
        let (entry, name) = names.find_map(|name| Some((self.claim(&name)?, name)))?;
        let fits = match entry.shape.split_first() {
            Some((&first, rest)) => (first == 1 || first == outputs) && rest.iter().all(|&length| length == 1),
            None => true,
        };
        if !fits {
            let shape = &entry.shape;
            self.problems.push(format!("{name} has the shape {shape:?}, but only 1 or {outputs} scales are supported"));
        }
        Some((entry.file, name))
    }

    /// A tensor's type is checked when it is first claimed.
    pub fn claim(&mut self, name: &str) -> Option<&'a Entry> {
        let entry = self.catalog.0.get(name)?;
        if self.claimed.insert(name.to_owned()) && !entry.is_float {
            self.problems
                .push(format!("{name} has the type {}, not a floating-point one that we read", entry.dtype_name));
        }
        Some(entry)
    }

    /// The claimed tensors, or every fault. A tensor under one of `prefixes` that nothing claimed is a fault too:
    /// it belongs to a layer that we would leave out of the picture.
    pub fn finish(mut self, prefixes: &[String]) -> Result<Vec<Stored>, String> {
        for (name, _) in prefixes.iter().flat_map(|prefix| self.catalog.under(prefix)) {
            if !self.claimed.contains(name) && !HINTS.iter().any(|hint| name.ends_with(hint)) {
                self.problems.push(format!("{name} belongs to no known layer"));
            }
        }
        if self.problems.is_empty() {
            return Ok(self.params);
        }
        Err(format!("the weights are incomplete or of an unsupported architecture: {}", list(&self.problems, "; ")))
    }
}

/// Whether two shapes differ only by axes of one entry after the channels, as a linear layer's and a 1x1 convolution's do.
fn holds_the_same(found: &[usize], wanted: &[usize]) -> bool {
    let channels = wanted.len().min(2);
    let longer = |shape: &[usize]| shape.iter().skip(channels).copied().filter(|&side| side != 1).collect::<Vec<_>>();
    found.starts_with(&wanted[..channels]) && longer(found) == longer(wanted)
}
