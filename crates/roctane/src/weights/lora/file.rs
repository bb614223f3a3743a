//! One LoRA file: its layers, checked, and those of them that have reached a weight.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::LoraTarget;
use super::alpha::{self, Config};
use super::keys::{self, Role};
use super::layouts::Lines;
use crate::{DType, Result, WeightFile};

#[derive(Debug)]
pub(super) struct Lora {
    pub file: Arc<WeightFile>,
    /// By what `keys::layer` makes of their paths.
    layers: HashMap<(Option<LoraTarget>, String), Layer>,
}

#[derive(Debug)]
struct Layer {
    down: String,
    up: String,
    alpha: Option<String>,
    rank: usize,
    /// The strength, times alpha over the rank.
    factor: f64,
    is_matched: AtomicBool,
}

/// `factor * up * down`, which is to be added to some lines of a weight.
pub(crate) struct Update {
    pub file: Arc<WeightFile>,
    /// The names of the tensors, which hold `[rank, depth]` and `[lines, rank]` values.
    pub down: String,
    pub up: String,
    pub rank: usize,
    pub factor: f64,
    pub lines: Range<usize>,
    /// The second half of `up` is for the first half of the lines, and the first for the second.
    pub is_swapped: bool,
}

impl Lora {
    pub fn read(file: WeightFile, strength: f32) -> Result<Self> {
        let mut found = BTreeMap::<_, (&str, [Option<&str>; 3])>::new();
        for key in file.names() {
            if let Some(kind) = keys::other_kind(key) {
                return Err(
                    file.invalid(format!("is {kind}, as `{key}` shows; only plain LoRAs and LoCons are applied"))
                );
            }
            let Some((path, role)) = keys::split(key) else { continue };
            let (_, roles) = found.entry(keys::layer(path)).or_insert((path, [None; 3]));
            if let Some(other) = roles[role as usize].replace(key) {
                return Err(file.invalid(format!("has `{other}` and `{key}` for one layer")));
            }
        }
        let (config, mut layers) = (Config::of(&file)?, HashMap::new());
        for (layer, (path, roles)) in found {
            let (down, up) = match (roles[Role::Down as usize], roles[Role::Up as usize]) {
                (Some(down), Some(up)) => (down, up),
                (None, None) => continue,
                (Some(one), None) | (None, Some(one)) => {
                    return Err(file.invalid(format!("has `{one}`, but not the other factor of its layer")));
                }
            };
            let (rank, alpha) = (rank(&file, down, up)?, roles[Role::Alpha as usize]);
            let factor = match alpha {
                Some(alpha) => alpha::number(&file, alpha)? / rank as f64,
                None => config.factor(path, rank).map_err(|problem| file.invalid(problem))?,
            };
            let (down, up, alpha, factor) =
                (down.into(), up.into(), alpha.map(Into::into), factor * f64::from(strength));
            layers.insert(layer, Layer { down, up, alpha, rank, factor, is_matched: false.into() });
        }
        if layers.is_empty() {
            return Err(
                file.invalid("is no LoRA: it has no `lora_A` and `lora_B`, or `lora_down` and `lora_up`".into())
            );
        }
        Ok(Self { file: file.into(), layers })
    }

    pub fn unmatched(&self) -> Vec<&str> {
        let layers = self.layers.values().filter(|layer| layer.is_matched.load(Relaxed));
        let matched: HashSet<_> = layers
            .flat_map(|layer| [&layer.down, &layer.up].into_iter().chain(&layer.alpha))
            .map(String::as_str)
            .collect();
        self.file.names().filter(|key| !matched.contains(key)).collect()
    }

    /// What it adds to the weight `name`. A file that has the same lines under two names gives them once.
    pub fn updates(
        &self,
        target: LoraTarget,
        aliases: &[(String, Lines)],
        name: &str,
        shape: &[usize],
    ) -> Result<Vec<Update>> {
        let mut updates = Vec::<Update>::new();
        for (alias, part) in aliases {
            let named = |target| self.layers.get(&(target, alias.clone()));
            let Some(layer) = named(Some(target)).or_else(|| named(None)) else { continue };
            let [down, up] = [&layer.down, &layer.up].map(|key| self.file.require(key).map(|info| info.shape()));
            let (down, up) = (down?, up?);
            let Some(lines) = fitted(shape, *part, down, up) else {
                let factors = format!("`{}` is {down:?} and `{}` is {up:?}", layer.down, layer.up);
                let weight = format!("`{name}`, which is {shape:?}");
                return Err(self.file.invalid(format!("does not fit {weight}: {factors}; it is for another model")));
            };
            if updates.iter().all(|known| known.lines.end <= lines.start || lines.end <= known.lines.start) {
                layer.is_matched.store(true, Relaxed);
                updates.push(Update {
                    file: Arc::clone(&self.file),
                    down: layer.down.clone(),
                    up: layer.up.clone(),
                    rank: layer.rank,
                    factor: layer.factor,
                    lines,
                    is_swapped: *part == Lines::Swapped,
                });
            }
        }
        updates.retain(|update| update.factor != 0.0);
        Ok(updates)
    }
}

/// The rank of two factors, if they are floats that multiply.
fn rank(file: &WeightFile, down: &str, up: &str) -> Result<usize> {
    let infos = [file.require(down)?, file.require(up)?];
    for (name, info) in [down, up].into_iter().zip(infos) {
        if !info.dtype().is_some_and(DType::is_float) {
            return Err(file.invalid(format!("stores `{name}` as {}, and not as floats", info.dtype_name())));
        }
    }
    match infos.map(|info| info.shape()) {
        [[rank, _, ..], [_, own, taps @ ..]] if rank == own && *rank > 0 && taps.iter().all(|&tap| tap == 1) => {
            Ok(*rank)
        }
        [a, b] => Err(file.invalid(format!("has factors that do not multiply: `{down}` is {a:?} and `{up}` is {b:?}"))),
    }
}

/// The lines of a weight of `shape` that the factors are for, if they fit it.
///
/// A 1x1 convolution takes a linear layer's, since implementations of one model differ in that.
fn fitted(shape: &[usize], part: Lines, down: &[usize], up: &[usize]) -> Option<Range<usize>> {
    let (&count, line) = shape.split_first().filter(|(_, line)| !line.is_empty() && !shape.contains(&0))?;
    let (depth, long) = (line.iter().product(), |extent: &&usize| **extent > 1);
    let takes_line = down[1..] == [depth] || down[1..].iter().filter(long).eq(line.iter().filter(long));
    let lines = part.range(count, depth);
    let has_lines = lines.end <= count && !lines.is_empty() && lines.len() == up[0];
    (takes_line && has_lines && !down.contains(&0)).then_some(lines)
}
