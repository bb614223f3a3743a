//! A model's open weight files, and which of them holds each tensor.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use roctane::{DType, WeightFile};

use super::catalog::{Catalog, Entry};
use super::config::Config;
use super::locate::{self, CONFIG, Choice, PIPELINE_INDEX, STEM, SUBFOLDER};
use super::video::Statistics;
use crate::formats::{json, tensors};
use crate::{Error, Result};

/// The largest published checkpoints have a few hundred shards, and each shard takes a file handle.
const MAX_SHARDS: usize = 512;

pub(super) struct Store {
    /// The file, or the index of the shards.
    pub path: PathBuf,
    pub files: Arc<[WeightFile]>,
    pub catalog: Catalog,
}

impl Store {
    pub fn single(file: WeightFile) -> Self {
        let entries = file.names().filter_map(|name| Some((name.to_owned(), entry(&file, 0, name)?)));
        Self { path: file.path().to_owned(), catalog: Catalog(entries.collect()), files: Arc::new([file]) }
    }

    /// The `count` values of the one tensor that is called `name` under any prefix.
    pub fn constant(&self, name: &str, count: usize) -> std::result::Result<Option<Vec<f32>>, String> {
        let mut found = self.catalog.0.iter().filter(|(full, _)| full.rsplit('.').next() == Some(name));
        match (found.next(), found.next()) {
            (None, _) => Ok(None),
            (Some((first, _)), Some((second, _))) => Err(format!("it holds both {first} and {second}; keep one")),
            (Some((full, _)), None) => self.values(full, count),
        }
    }

    /// The means and the deviations of `count` channels, from the tensors of those two `names` under `prefix`.
    pub fn statistics(&self, prefix: &str, names: [&str; 2], count: usize) -> std::result::Result<Statistics, String> {
        let [means, deviations] = names.map(|name| self.values(&format!("{prefix}{name}"), count));
        match (means?, deviations?) {
            (Some(_), None) | (None, Some(_)) => Err(format!("it holds only one of {names:?}; download it again")),
            (means, deviations) => Ok(means.zip(deviations)),
        }
    }

    fn values(&self, name: &str, count: usize) -> std::result::Result<Option<Vec<f32>>, String> {
        let Some(entry) = self.catalog.0.get(name) else { return Ok(None) };
        if entry.shape.iter().product::<usize>() != count {
            return Err(format!("{name} has the shape {:?}, but needs {count} values", entry.shape));
        }
        match tensors::read(&self.files[entry.file], name) {
            Ok(array) => Ok(Some(array.values)),
            Err(Error::File { problem, .. }) => Err(problem),
            Err(error) => Err(error.to_string()),
        }
    }

    fn file(path: &Path) -> Result<Self> {
        Ok(Self::single(WeightFile::open(path)?))
    }

    /// Opens every shard that the index lists, and no other file.
    fn sharded(index: &Path) -> Result<Self> {
        let shards = locate::parse_index(json::read(index)?).map_err(|problem| Error::file(index, problem))?;
        let mut numbers = BTreeMap::new();
        let mut files = Vec::new();
        let mut catalog = Catalog::default();
        for (name, shard) in &shards {
            let number = *numbers.entry(shard).or_insert(files.len());
            if number == files.len() {
                let path = index.with_file_name(shard);
                if number == MAX_SHARDS {
                    return Err(Error::file(index, format!("the index is past the limit of {MAX_SHARDS} shards")));
                } else if !path.exists() {
                    return Err(Error::file(&path, "this shard is in the index but missing; finish the download"));
                }
                files.push(WeightFile::open(path)?);
            }
            let file = &files[number];
            let absent = || Error::file(file.path(), format!("the index puts {name:?} in this shard, which lacks it"));
            catalog.0.insert(name.clone(), entry(file, number, name).ok_or_else(absent)?);
        }
        Ok(Self { path: index.to_owned(), files: files.into(), catalog })
    }
}

fn entry(file: &WeightFile, number: usize, name: &str) -> Option<Entry> {
    let info = file.info(name)?;
    Some(Entry {
        file: number,
        shape: info.shape().to_vec(),
        is_float: info.dtype().is_some_and(DType::is_float) || info.block_format().is_some(),
        dtype_name: info.dtype_name().into(),
    })
}

/// Opens a file, an index, a config's folder or a folder. Gives one store, or one for each half.
pub(super) fn open(path: &Path) -> Result<(Vec<Store>, Option<Config>)> {
    if path.starts_with("https:") || path.starts_with("http:") {
        return Err(Error::file(path, "a URL is not fetched; download the file, or name its repository as owner/name"));
    }
    if fs::metadata(path).map_err(Error::reading(path))?.is_dir() {
        return open_folder(path);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.eq_ignore_ascii_case(CONFIG) || name.eq_ignore_ascii_case(PIPELINE_INDEX) {
        return open_folder(folder);
    }
    if locate::is_shard(&name) {
        return Err(Error::file(path, "this is one shard of a model; name its folder or its .index.json"));
    }
    let store = if locate::is_index(&name) { Store::sharded(path)? } else { Store::file(path)? };
    // In a folder of assorted VAEs, a config.json could be any one's.
    let names = file_names(folder).unwrap_or_default();
    let config = if name.to_lowercase().starts_with(STEM) {
        config(folder, &names)?
    } else if matches!(locate::choose(&names), Ok(Choice::File(only) | Choice::Index(only)) if only == name) {
        config(folder, &names)?.filter(Config::is_of_a_vae)
    } else {
        None
    };
    Ok((vec![store], config))
}

fn open_folder(folder: &Path) -> Result<(Vec<Store>, Option<Config>)> {
    let inner = folder.join(SUBFOLDER);
    let folder = if inner.is_dir() { &inner } else { folder };
    let names = file_names(folder).map_err(Error::reading(folder))?;
    let stores = match locate::choose(&names).map_err(|problem| Error::file(folder, problem))? {
        Choice::File(name) => vec![Store::file(&folder.join(name))?],
        Choice::Index(name) => vec![Store::sharded(&folder.join(name))?],
        Choice::Halves { decoder, encoder } => {
            vec![Store::file(&folder.join(decoder))?, Store::file(&folder.join(encoder))?]
        }
    };
    Ok((stores, config(folder, &names)?))
}

fn file_names(folder: &Path) -> std::io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn config(folder: &Path, names: &[String]) -> Result<Option<Config>> {
    let Some(name) = names.iter().find(|name| name.eq_ignore_ascii_case(CONFIG)) else { return Ok(None) };
    let mut config = Config::read(&folder.join(name))?;
    config.pipeline = pipeline_class(folder);
    Ok(Some(config))
}

/// The class of the pipeline whose VAE is in `folder`. Few latents need it, so a bad index is no error here.
fn pipeline_class(folder: &Path) -> Option<std::result::Result<String, String>> {
    let folder = std::path::absolute(folder).ok().filter(|folder| folder.ends_with(SUBFOLDER))?;
    let path = Some(folder.with_file_name(PIPELINE_INDEX)).filter(|path| path.exists())?;
    let class = json::read(&path).and_then(|index| match index.get("_class_name").and_then(|class| class.as_str()) {
        Some(class) => Ok(class.to_owned()),
        None => Err(Error::file(&path, "it has no _class_name")),
    });
    Some(class.map_err(|error| error.to_string()))
}
