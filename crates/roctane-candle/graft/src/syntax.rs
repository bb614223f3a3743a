//! Finding places in a file by its syntax. Places are byte offsets.

use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, ImplItem, Item, Pat, Type};

fn parse(text: &str) -> Result<syn::File, String> {
    syn::parse_file(text).map_err(|error| format!("line {}: {error}", error.span().start().line))
}

/// Where the body of each top-level `function` or `Type::method` of this name starts.
pub(crate) fn bodies(text: &str, name: &str) -> Result<Vec<usize>, String> {
    let mut bodies = Vec::new();
    for item in parse(text)?.items {
        match item {
            Item::Fn(function) if function.sig.ident == name => bodies.push(*function.block),
            Item::Impl(block) => {
                let Type::Path(path) = *block.self_ty else { continue };
                let Some(owner) = path.path.segments.last() else { continue };
                bodies.extend(block.items.into_iter().filter_map(|item| match item {
                    ImplItem::Fn(method) if format!("{}::{}", owner.ident, method.sig.ident) == name => {
                        Some(method.block)
                    }
                    _ => None,
                }));
            }
            _ => {}
        }
    }
    Ok(bodies.iter().map(|body| body.brace_token.span.open().byte_range().end).collect())
}

/// Each twin, with the place of its original.
pub(crate) fn metal_twins(text: &str, except: &[&str]) -> Result<Vec<(usize, String)>, String> {
    let mut finder = Twins { text, except, found: Vec::new() };
    finder.visit_file(&parse(text)?);
    Ok(finder.found)
}

struct Twins<'a> {
    text: &'a str,
    except: &'a [&'a str],
    found: Vec<(usize, String)>,
}

impl<'a> Twins<'a> {
    fn source(&self, node: &impl Spanned) -> &'a str {
        &self.text[node.span().byte_range()]
    }

    fn add(&mut self, original: &impl Spanned, attributes: &[Attribute], code: &str) {
        if !attributes.iter().any(|attribute| attribute.path().is_ident("cfg")) {
            let twin = code.replace("Metal", "Rocm").replace("metal", "rocm");
            self.found.push((original.span().byte_range().start, twin));
        }
    }
}

const FORWARD: &str = "metal_fwd";

impl Visit<'_> for Twins<'_> {
    fn visit_variant(&mut self, variant: &syn::Variant) {
        if variant.ident == "Metal" {
            self.add(variant, &variant.attrs, &format!("{},", self.source(variant)));
        }
    }

    fn visit_arm(&mut self, arm: &syn::Arm) {
        let cases: Vec<&Pat> = if let Pat::Or(or) = &arm.pat { or.cases.iter().collect() } else { vec![&arm.pat] };
        match cases.into_iter().map(|case| self.source(case)).find(|case| case.contains("::Metal")) {
            Some(case) => {
                let guard = arm.guard.as_ref().map(|(_, condition)| format!("if {}", self.source(condition)));
                let code = format!("{case} {} => {},", guard.unwrap_or_default(), self.source(&arm.body));
                self.add(arm, &arm.attrs, &code);
            }
            None => visit::visit_arm(self, arm),
        }
    }

    fn visit_trait_item_fn(&mut self, method: &syn::TraitItemFn) {
        if method.sig.ident.to_string().starts_with(FORWARD) {
            self.add(method, &method.attrs, self.source(method));
        }
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        let name = method.sig.ident.to_string();
        if name.starts_with(FORWARD) {
            self.add(method, &method.attrs, self.source(method));
        } else if !self.except.contains(&name.as_str()) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_impl_item_macro(&mut self, call: &syn::ImplItemMacro) {
        if self.source(call).contains(FORWARD) {
            self.add(call, &call.attrs, self.source(call));
        }
    }
}
