//! Which family a model's tensors belong to.

use super::catalog::Catalog;
use super::config::Config;
use super::store::Store;
use super::video::Traits;
use super::{Side, foreign, h3, kl, ltx, taehv, tiny, wan};
use crate::graph::Network;

/// One half's network and what else is known of it, or why it cannot be used. `None` if the files lack that half.
pub(super) type Found<T> = Option<Result<(Network, T), String>>;

type Describe = fn(&Store, Side, &Config) -> Found<Traits>;

/// These come first, since they share names with the families of stills.
const VIDEO: [Describe; 4] = [wan::describe, ltx::describe, h3::describe, taehv::describe];

pub(super) fn describe(store: &Store, side: Side, config: &Config) -> Found<Option<Traits>> {
    let found = supported(store, side, config);
    let has_failed = side == Side::Decoder && !matches!(found, Some(Ok(_)));
    has_failed.then(|| foreign::refusal(&store.catalog, config)).flatten().map(Err).or(found)
}

fn supported(store: &Store, side: Side, config: &Config) -> Found<Option<Traits>> {
    if let Some(found) = VIDEO.iter().find_map(|describe| describe(store, side, config)) {
        return Some(found.map(|(network, traits)| (network, Some(traits))));
    }
    let catalog = &store.catalog;
    let network = match kl::prefixes(catalog, side)[..] {
        [] => match &tiny::Sequence::find(catalog, side)[..] {
            [] => None,
            [sequence] => Some(tiny::describe(catalog, sequence, side, config)),
            all => Some(Err(several(&all.iter().map(|sequence| sequence.prefix.as_str()).collect::<Vec<_>>()))),
        },
        [prefix] => Some(kl::describe(catalog, prefix, side, config)),
        ref all => Some(Err(several(all))),
    };
    if let Some(name) = video_tensor(catalog, side).filter(|_| !matches!(network, Some(Ok(_)))) {
        return Some(Err(format!("this is a video VAE ({name:?} has five axes) of a family that is not supported")));
    }
    network.map(|network| config.check_class().and(network).map(|network| (network, None)))
}

/// The prefix of the one VAE of a family that the files hold, if they hold any.
pub(super) fn sole(prefixes: Vec<&str>) -> Option<Result<&str, String>> {
    prefixes.first().map(|&first| if prefixes.len() == 1 { Ok(first) } else { Err(several(&prefixes)) })
}

pub(super) fn several(prefixes: &[&str]) -> String {
    format!("it holds several VAEs, under {prefixes:?}; save the one you want alone")
}

fn video_tensor(catalog: &Catalog, side: Side) -> Option<&String> {
    let root = format!("{side}.");
    catalog.0.iter().find(|(name, entry)| entry.shape.len() == 5 && name.contains(&root)).map(|(name, _)| name)
}
