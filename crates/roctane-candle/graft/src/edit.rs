//! The kinds of edit. Each fails if what it looks for is missing.

use crate::syntax;

/// One change to some of a crate's files.
#[derive(Debug)]
pub struct Edit {
    /// What it is for.
    pub name: &'static str,
    /// Paths from the crate's root. The change must fit each.
    pub files: &'static [&'static str],
    /// What is done to them.
    pub change: Change,
}

/// What an edit does to a file.
#[derive(Debug)]
pub enum Change {
    /// Gives each `Metal` variant, match arm and `metal_fwd` method a `Rocm` twin, unless it has a `cfg` or is inside
    /// one of these functions.
    TwinMetal(&'static [&'static str]),
    /// Puts the second text at the start of a function, which is named as `function` or `Type::method`.
    Prologue(&'static str, &'static str),
    /// Puts the second text after the first, which must occur once.
    After(&'static str, &'static str),
    /// Puts the second text in the place of each occurrence of the first.
    ReplaceAll(&'static str, &'static str),
    /// Adds items to the file.
    Append(&'static str),
}

impl Change {
    pub(crate) fn apply(&self, text: &str) -> Result<String, String> {
        let mut insertions = match *self {
            Self::TwinMetal(except) => syntax::metal_twins(text, except)?,
            Self::Prologue(function, code) => vec![(only(function, syntax::bodies(text, function)?)?, code.into())],
            Self::After(anchor, code) => {
                let ends = text.match_indices(anchor).map(|(start, _)| start + anchor.len());
                vec![(only(anchor, ends.collect())?, code.into())]
            }
            Self::ReplaceAll(old, new) if text.contains(old) => return Ok(text.replace(old, new)),
            Self::ReplaceAll(old, _) => return Err(format!("`{old}` does not occur")),
            Self::Append(code) => vec![(text.len(), code.into())],
        };
        if insertions.is_empty() {
            return Err("there is nothing of Metal's to copy".into());
        }
        insertions.sort();
        let mut edited = text.to_owned();
        for (place, code) in insertions.iter().rev() {
            edited.insert_str(*place, &format!("\n{code}\n"));
        }
        Ok(edited)
    }
}

fn only(anchor: &str, places: Vec<usize>) -> Result<usize, String> {
    match places[..] {
        [place] => Ok(place),
        _ => Err(format!("`{anchor}` must occur once, but occurs {} times", places.len())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"
        enum Device { Cpu, Metal(MetalDevice) }
        impl Device {
            fn name(&self) -> &str { match self { Self::Cpu | Self::Metal(_) => "é metal" } }
            fn as_metal(&self) { match self { Self::Metal(_) => (), _ => panic!() } }
            fn gated(&self) { match self { #[cfg(feature = "metal")] Self::Metal(_) => (), _ => () } }
        }
        fn name() {}"#;

    fn squeezed(change: Change) -> String {
        change.apply(FILE).unwrap().split_whitespace().collect()
    }

    #[test]
    fn metal_gets_a_twin_except_where_it_is_gated_or_excepted() {
        let edited = squeezed(Change::TwinMetal(&["as_metal"]));
        assert!(edited.contains("Cpu,Rocm(RocmDevice),Metal(MetalDevice)"), "{edited}");
        assert!(edited.contains(r#"{Self::Rocm(_)=>"érocm",Self::Cpu|"#), "{edited}");
        assert_eq!(edited.matches("Self::Rocm").count(), 1, "{edited}");
    }

    #[test]
    fn a_prologue_tells_a_method_from_a_function_of_its_name() {
        assert!(squeezed(Change::Prologue("Device::name", "x();")).contains("&str{x();match"));
        assert!(squeezed(Change::Prologue("name", "x();")).ends_with("fnname(){x();}"));
    }

    #[test]
    fn an_edit_whose_anchor_is_missing_or_ambiguous_fails() {
        let misfits = [
            Change::Prologue("Device::gone", ""),
            Change::After("gone", ""),
            Change::After("match self", ""),
            Change::ReplaceAll("gone", ""),
        ];
        for change in misfits {
            assert!(change.apply(FILE).is_err(), "{change:?}");
        }
        assert!(Change::TwinMetal(&[]).apply("fn f() {}").is_err());
    }
}
