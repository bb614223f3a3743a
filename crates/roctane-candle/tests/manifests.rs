//! The shims offer what the published crates do.

use std::collections::BTreeSet;

use toml::{Table, Value};

/// A line for each feature and dependency, in one form however the manifest writes it.
fn offers(manifest: &Table) -> BTreeSet<String> {
    let list = |values: Option<&Value>| -> BTreeSet<String> {
        values.and_then(Value::as_array).into_iter().flatten().map(|value| value.as_str().unwrap().into()).collect()
    };
    let entries = |name| manifest.get(name).and_then(Value::as_table).into_iter().flatten();
    let features = entries("features").map(|(name, enables)| format!("feature {name} {:?}", list(Some(enables))));
    let dependencies = entries("dependencies").map(|(name, entry)| {
        let version = entry.as_str().or_else(|| entry.get("version")?.as_str());
        let flags = ["optional", "default-features"].map(|flag| entry.get(flag).and_then(Value::as_bool));
        format!("dependency {name} {version:?} {flags:?} {:?}", list(entry.get("features")))
    });
    let targets = entries("target").flat_map(|(target, table)| {
        offers(table.as_table().unwrap()).into_iter().map(move |line| format!("{target} {line}"))
    });
    features.chain(dependencies).chain(targets).collect()
}

#[test]
fn the_shims_have_every_feature_and_dependency_of_the_published_crates() {
    let pairs = [
        [include_str!("../candle-core/Cargo.toml"), include_str!(concat!(env!("OUT_DIR"), "/candle-core/Cargo.toml"))],
        [include_str!("../candle-nn/Cargo.toml"), include_str!(concat!(env!("OUT_DIR"), "/candle-nn/Cargo.toml"))],
    ];
    for pair in pairs {
        let [shim, published] = pair.map(|text| text.parse::<Table>().unwrap());
        assert_eq!(shim["package"]["version"], published["package"]["version"]);
        let (shim, published) = (offers(&shim), offers(&published));
        assert!(published.len() > 10);
        assert_eq!(Vec::from_iter(published.difference(&shim)), [""; 0]);
    }
}
