//! Finds the kernels in preprocessed source, where macros and `#if` can no longer hide or invent one.

use std::ops::Range;

/// Rewrites `source` for the host's compiler, and lists its kernels.
///
/// `__global__` and `__launch_bounds__` go, and each kernel's body is followed by its description,
/// `__sim_kernel_NAME`. No line is added, so diagnostics keep their places.
pub(super) fn add_entries(source: &str) -> (String, Vec<String>) {
    let tokens = tokenize(source);
    let text = |index: usize| tokens.get(index).map_or("", |range| &source[range.clone()]);
    let closing = |open: usize, pair: [&str; 2]| {
        let mut depth = 0;
        let closes = |&index: &usize| {
            depth += i32::from(text(index) == pair[0]) - i32::from(text(index) == pair[1]);
            depth == 0
        };
        (open..tokens.len()).find(closes).unwrap_or(tokens.len() - 1)
    };

    let mut edits: Vec<(Range<usize>, String)> = Vec::new();
    let mut names = Vec::new();
    let mut declaration = Declaration::default();
    let mut index = 0;
    while index < tokens.len() {
        match text(index) {
            "template" => declaration.is_template = true,
            "__global__" => {
                declaration.is_kernel = true;
                edits.push((tokens[index].clone(), "__attribute__((noinline, used))".into()));
            }
            "__launch_bounds__" if text(index + 1) == "(" => {
                let end = closing(index + 1, ["(", ")"]);
                let inside = source.get(tokens[index + 1].end..tokens[end].start).unwrap_or_default();
                declaration.bounds = inside.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join(" ");
                edits.extend(tokens[index..=end].iter().map(|token| (token.clone(), String::new())));
                index = end;
            }
            "__attribute__" if text(index + 1) == "(" => index = closing(index + 1, ["(", ")"]),
            "(" if declaration.is_kernel => {
                declaration.name = declaration.name.or(Some(text(index - 1)));
                index = closing(index, ["(", ")"]);
            }
            "{" | "}" | ";" => {
                if let Declaration { name: Some(name), is_template: false, bounds, .. } =
                    std::mem::take(&mut declaration)
                    && text(index) == "{"
                {
                    index = closing(index, ["{", "}"]);
                    let entry = format!(
                        " extern \"C\" __attribute__((visibility(\"default\"))) const ::__sim::Kernel \
                         __sim_kernel_{name} = ::__sim::Entry<{name}>::describe({bounds});"
                    );
                    edits.push((tokens[index].end..tokens[index].end, entry));
                    names.push(name.to_owned());
                }
            }
            _ => {}
        }
        index += 1;
    }

    let (mut rewritten, mut copied) = (String::with_capacity(source.len()), 0);
    for (range, replacement) in edits {
        rewritten.extend([&source[copied..range.start], &replacement]);
        copied = range.end;
    }
    rewritten.push_str(&source[copied..]);
    (rewritten, names)
}

/// What has been seen since the last `;` or brace.
#[derive(Default)]
struct Declaration<'a> {
    is_kernel: bool,
    is_template: bool,
    name: Option<&'a str>,
    bounds: String,
}

/// Words, literals and single marks. Line markers and pragmas are skipped.
fn tokenize(source: &str) -> Vec<Range<usize>> {
    let bytes = source.as_bytes();
    let in_word = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii();
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(&first) = bytes.get(at) {
        let start = at;
        at += 1;
        match first {
            b'#' => at = source[at..].find('\n').map_or(bytes.len(), |length| at + length),
            b'"' | b'\'' => {
                while bytes.get(at).is_some_and(|&byte| byte != first) {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
                at = (at + 1).min(bytes.len());
            }
            _ if in_word(first) => {
                // An apostrophe in a number separates digits.
                while bytes.get(at).is_some_and(|&byte| in_word(byte) || (byte == b'\'' && first.is_ascii_digit())) {
                    at += 1;
                }
            }
            _ => {}
        }
        if first != b'#' && !first.is_ascii_whitespace() {
            tokens.push(start..at);
        }
    }
    tokens
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_definitions_of_plain_kernels_get_entries() {
        let source = r#"
            extern "C" __global__ void declared(int);
            template <class T> __global__ void generic(T x) {}
            const char* text = "__global__ void quoted() {";
            extern "C" __launch_bounds__((1 << 6) * 4, 2) __global__ __attribute__((cold)) void
            first(int (*f)(int)) { if (1'0) { char c = '}'; } }
            extern "C" { __global__ void __launch_bounds__(32) second() {} }
        "#;
        let (rewritten, names) = add_entries(source);
        assert_eq!(names, ["first", "second"]);
        assert!(rewritten.contains("'}'; } } extern") && rewritten.contains("<first>::describe((1 << 6) * 4, 2);"));
        assert!(rewritten.contains("<second>::describe(32); }"));
        assert_eq!(rewritten.lines().count(), source.lines().count());
    }

    #[test]
    fn source_cut_off_anywhere_is_left_for_the_compiler_to_refuse() {
        let source = r#"extern "C" __global__ __launch_bounds__(64) void é(int x) { '\''; "\""; }"#;
        for (end, _) in source.char_indices() {
            assert!(add_entries(&source[..end]).1.len() <= 1);
        }
    }
}
