//! A pipeline's files, from a folder or from the Hugging Face Hub.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::api::sync::{ApiBuilder, ApiRepo};
use hf_hub::{Cache, CacheRepo};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub struct Source {
    name: String,
    hub: Option<Hub>,
}

struct Hub {
    cache: CacheRepo,
    repository: ApiRepo,
    listing: OnceCell<BTreeSet<String>>,
}

impl Hub {
    fn download(&self, names: &[String]) -> Result<Option<PathBuf>> {
        let listing = match self.listing.get() {
            Some(listing) => listing,
            None => {
                let files = self.repository.info()?.siblings;
                self.listing.get_or_init(|| files.into_iter().map(|file| file.rfilename).collect())
            }
        };
        Ok(names.iter().find(|name| listing.contains(*name)).map(|name| self.repository.get(name)).transpose()?)
    }
}

impl Source {
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            return Ok(Self { name: name.into(), hub: None });
        }
        ensure!(!path.exists(), "{name} is one file, and this example reads a folder in diffusers' layout");
        // A folder of the owner's name shows that this is a path with a slip in it.
        let is_hub_name =
            name.split('/').count() == 2 && !name.starts_with('~') && !path.parent().is_some_and(Path::exists);
        ensure!(is_hub_name, "there is no folder {name}, and it is no OWNER/NAME of the Hub");

        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let home = Cache::from_env();
        let token = variable("HF_TOKEN").or_else(|| home.token());
        let cache = variable("HF_HUB_CACHE").map_or(home, |folder| Cache::new(folder.into()));
        let api = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_token(token).build()?;
        let hub = Hub { cache: cache.model(name.into()), repository: api.model(name.into()), listing: OnceCell::new() };
        Ok(Self { name: name.into(), hub: Some(hub) })
    }

    /// The first of these files that the pipeline has. One that is in the Hub's cache is taken with no request.
    pub fn file(&self, folder: &str, names: &[impl AsRef<str>]) -> Result<PathBuf> {
        let names =
            Vec::from_iter(names.iter().map(|name| Path::new(folder).join(name.as_ref()).display().to_string()));
        let found = match &self.hub {
            None => names.iter().map(|name| Path::new(&self.name).join(name)).find(|path| path.is_file()),
            Some(hub) => match names.iter().find_map(|name| hub.cache.get(name)) {
                None => hub.download(&names).with_context(|| {
                    format!("cannot fetch {} of {}; check the name, the network and HF_TOKEN", names[0], self.name)
                })?,
                cached => cached,
            },
        };
        found.with_context(|| format!("{} has no {}", self.name, names.join(" or ")))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        read_json(&self.file("", &[name])?)
    }

    /// The safetensors files of one model, whole or in shards. A copy in f16 goes first, as it is half the size.
    pub fn weights(&self, folder: &str) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Shards {
            weight_map: BTreeMap<String, String>,
        }

        let stem = if folder.starts_with("text_encoder") { "model" } else { "diffusion_pytorch_model" };
        let endings = ["fp16.safetensors", "safetensors.index.fp16.json", "safetensors", "safetensors.index.json"];
        let path = self.file(folder, &endings.map(|ending| format!("{stem}.{ending}")))?;
        if path.extension().is_some_and(|extension| extension != "json") {
            return Ok(vec![path]);
        }
        let shards = BTreeSet::from_iter(read_json::<Shards>(&path)?.weight_map.into_values());
        if shards.is_empty() {
            bail!("{} lists no weights", path.display());
        }
        shards.iter().map(|shard| self.file(folder, &[shard])).collect()
    }

    /// The folder of the VAE, with its files in it.
    pub fn vae(&self) -> Result<PathBuf> {
        self.weights("vae")?;
        Ok(self.file("vae", &["config.json"])?.with_file_name(""))
    }
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || Ok(serde_json::from_str(fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?);
    Result::<T>::with_context(read(), || format!("cannot read {}", path.display()))
}
