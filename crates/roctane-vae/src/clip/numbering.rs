//! The names of numbered files.

use std::fs;
use std::path::{Path, PathBuf};

use crate::formats::{self, MAX_FRAMES};
use crate::{Error, Result};

pub(super) const PICTURES: [&str; 4] = ["png", "jpg", "jpeg", "webp"];

/// A file's name with a place for a number, as ffmpeg writes it: `%d`, or `%05d` for five digits. No letter
/// follows it, since `50%denoise` is a plain name.
pub(super) struct Pattern<'a> {
    before: &'a str,
    digits: usize,
    after: &'a str,
}

impl<'a> Pattern<'a> {
    pub fn of(path: &'a Path) -> Option<Self> {
        let (before, rest) = path.file_name()?.to_str()?.rsplit_once('%')?;
        let (digits, after) = rest.split_once('d').filter(|(_, after)| !after.starts_with(char::is_alphabetic))?;
        let digits = if digits.is_empty() { 0 } else { digits.parse::<u8>().ok().filter(|&digits| digits <= 9)? };
        Some(Self { before, digits: digits.into(), after })
    }

    fn number(&self, name: &str) -> Option<u64> {
        let digits = name.strip_prefix(self.before)?.strip_suffix(self.after)?;
        digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
    }

    /// The pattern of a name whose last run of digits is its number.
    fn like(name: &'a str) -> Option<Self> {
        let end = name.rfind(|c: char| c.is_ascii_digit())? + 1;
        let before = name[..end].trim_end_matches(|c: char| c.is_ascii_digit());
        Some(Self { before, digits: end - before.len(), after: &name[end..] })
    }
}

fn with_suffix(path: &Path, suffix: String) -> PathBuf {
    let mut name = path.file_stem().unwrap_or_default().to_owned();
    name.push(suffix + ".");
    name.push(path.extension().unwrap_or_default());
    path.with_file_name(name)
}

/// The name of one of a `batch`: `out-0.png`, or `out.png` if it is alone.
pub(super) fn of_batch(path: &Path, index: usize, batch: usize) -> PathBuf {
    if batch == 1 { path.to_owned() } else { with_suffix(path, format!("-{index}")) }
}

/// The name of a frame: by the pattern in `path`, or else `out-00000.png`.
pub(super) fn of_frame(path: &Path, frame: usize) -> PathBuf {
    match Pattern::of(path) {
        Some(Pattern { before, digits, after }) => path.with_file_name(format!("{before}{frame:0digits$}{after}")),
        None => with_suffix(path, format!("-{frame:05}")),
    }
}

/// The pictures of a folder, or those that a pattern names, by their numbers. These must follow one another.
pub(super) fn find_frames(path: &Path) -> Result<Vec<PathBuf>> {
    let refuse = |problem: String| Err(Error::file(path, problem));
    let given = Pattern::of(path).filter(|_| !path.is_dir());
    let folder = if given.is_some() { path.parent().unwrap_or(path) } else { path };
    let entries = fs::read_dir(Path::new(".").join(folder)).map_err(Error::reading(path))?;
    let mut names = Vec::new();
    for entry in entries {
        let name = entry.map_err(Error::reading(path))?.file_name();
        let text = name.to_string_lossy().into_owned();
        let is_picture = !text.starts_with('.') && PICTURES.contains(&formats::extension(name.as_ref()).as_str());
        if given.as_ref().map_or(is_picture, |pattern| pattern.number(&text).is_some()) {
            names.push((text, name));
        }
        if names.len() > MAX_FRAMES {
            return refuse(format!("the clip is past the limit of {MAX_FRAMES} frames"));
        }
    }
    names.sort();
    let first = match &names[..] {
        [] => return refuse("there are no such frames; give numbered PNG, JPEG or WebP pictures".into()),
        [(_, only)] => return Ok(vec![folder.join(only)]),
        [(first, _), ..] => first,
    };
    let pattern = given.or_else(|| Pattern::like(first));
    let mut frames = Vec::new();
    for (text, name) in &names {
        let Some(number) = pattern.as_ref().and_then(|pattern| pattern.number(text)) else {
            let other = if text == first { &names[1].0 } else { text };
            return refuse(format!(
                "{first} and {other} are not frames of one clip; name its frames by a pattern, such as frame-%05d.png"
            ));
        };
        frames.push((number, text, name));
    }
    frames.sort();
    if let Some(pair) = frames.windows(2).find(|pair| pair[1].0 - pair[0].0 != 1) {
        let (before, after) = (pair[0].1, pair[1].1);
        return refuse(format!("{after} comes after {before}, so a frame is missing or is there twice"));
    }
    Ok(frames.iter().map(|(_, _, name)| folder.join(name)).collect())
}
