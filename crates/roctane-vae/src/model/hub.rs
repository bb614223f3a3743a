//! Models by their Hugging Face name, in the cache that Hugging Face's own tools use.
//!
//! `hf-hub` owns the cache's layout. The two kinds of request are made here, because its blocking client has no
//! timeouts and ignores the system's certificates, and its newer client needs an async runtime.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use hf_hub::Cache;
use serde::Deserialize;
use ureq::tls::{RootCerts, TlsConfig};

use super::locate::{self, CONFIG, Choice, SUBFOLDER};
use super::store;
use crate::formats::json;
use crate::formats::output::Pending;
use crate::{Error, Progress, Result};

const ENDPOINT: &str = "https://huggingface.co";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// Enough for the largest VAE at 50 kB/s.
const BODY_TIMEOUT: Duration = Duration::from_secs(2 * 3600);

/// An error is the rest of the sentence in [`Error::Hub`].
type Fetched<T> = std::result::Result<T, String>;

/// `source` itself if it is meant as a path, or else the local folder of the repository that it names.
pub(super) fn resolve(source: &Path, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
    // A folder of the owner's name shows that this is a path with a slip in its last part.
    let is_local = || source.symlink_metadata().is_ok() || source.parent().is_some_and(Path::exists);
    match source.to_str().filter(|name| is_repository_name(name) && !is_local()) {
        Some(name) => fetch(name, progress).map_err(|problem| Error::Hub { name: name.into(), problem }),
        None => Ok(source.to_owned()),
    }
}

fn is_repository_name(name: &str) -> bool {
    let is_part = |part: &str| {
        let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
        part.starts_with(|first: char| first.is_ascii_alphanumeric()) && part.chars().all(is_allowed)
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model) && !locate::is_model_file(model))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().and_then(trimmed)
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|text| !text.is_empty())
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A complete copy in the cache is used as it is, with no request.
fn fetch(name: &str, progress: &mut dyn FnMut(Progress)) -> Fetched<PathBuf> {
    let user_cache = || path_variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = path_variable("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")));
    let folder = path_variable("HF_HUB_CACHE").or_else(|| Some(home.as_ref()?.join("hub")));
    let cache = Cache::new(folder.ok_or("it has nowhere to be kept; set HF_HOME")?).model(name.to_owned());
    let is_complete = |snapshot: &PathBuf| matches!(store::open(snapshot), Ok((_, Some(_))));
    let cached = cache.get("");
    if let Some(snapshot) = cached.clone().filter(is_complete) {
        return Ok(snapshot);
    }
    // A copy with no config may be all that the repository has, which only the Hub can confirm.
    let usable = cached.filter(|snapshot| store::open(snapshot).is_ok());
    if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())) {
        return usable.ok_or_else(|| "it is not in the cache, and HF_HUB_OFFLINE is set".into());
    }

    let token_file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
    let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file?).ok().and_then(trimmed));
    let client = Client::new(name, token);
    let listing = match (client.listing(), usable) {
        (Err(_), Some(snapshot)) => return Ok(snapshot),
        (listing, _) => listing?,
    };
    let snapshot = cache.pointer_path(&listing.sha);
    let (subfolder, names) = listing.vae_files();
    let mut download = |name: &str| {
        let path = snapshot.join(subfolder).join(name);
        if !path.exists() {
            client.download(&format!("{}/{subfolder}/{name}", listing.sha).replace("//", "/"), &path, progress)?;
        }
        Fetched::Ok(path)
    };
    let choice = locate::choose(&names)?;
    if names.iter().any(|name| name == CONFIG) {
        // Before gigabytes of something that is no VAE.
        let config = super::Config::read(&download(CONFIG)?).map_err(|error| format!("it is damaged: {error}"))?;
        config.check_class().map_err(|problem| format!("its {problem}"))?;
        if !config.is_of_a_vae() && !config.states("_class_name") {
            return Err(format!("it is no VAE, by its {CONFIG}"));
        }
    }
    let weights = match choice {
        Choice::File(name) => vec![name],
        Choice::Halves { decoder, encoder } => vec![decoder, encoder],
        Choice::Index(name) => {
            let index = json::read(&download(&name)?).map_err(|error| error.to_string());
            let shards = index.and_then(locate::parse_index).map_err(|problem| format!("it is damaged: {problem}"))?;
            shards.into_values().collect()
        }
    };
    weights.iter().try_for_each(|name| download(name).map(drop))?;
    cache.create_ref(&listing.sha).map_err(|error| format!("it cannot be recorded in the cache: {error}"))?;
    Ok(snapshot)
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    /// The folder that holds the VAE, and the names in it.
    fn vae_files(&self) -> (&'static str, Vec<String>) {
        let under = |prefix: &str| -> Vec<String> {
            let names = self.siblings.iter().filter_map(|file| file.rfilename.strip_prefix(prefix));
            names.filter(|name| locate::is_plain_name(name)).map(String::from).collect()
        };
        match under(&format!("{SUBFOLDER}/")) {
            names if names.is_empty() => ("", under("")),
            names => (SUBFOLDER, names),
        }
    }
}

struct Client<'a> {
    agent: ureq::Agent,
    endpoint: String,
    name: &'a str,
    token: Option<String>,
}

impl<'a> Client<'a> {
    fn new(name: &'a str, token: Option<String>) -> Self {
        let config = ureq::Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .user_agent(concat!("roctane/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(ANSWER_TIMEOUT))
            .timeout_connect(Some(ANSWER_TIMEOUT))
            .timeout_recv_response(Some(ANSWER_TIMEOUT))
            .timeout_recv_body(Some(BODY_TIMEOUT));
        let endpoint = variable("HF_ENDPOINT").as_deref().unwrap_or(ENDPOINT).trim_end_matches('/').to_owned();
        Self { agent: config.build().into(), endpoint, name, token }
    }

    fn get(&self, path: &str) -> Fetched<ureq::Body> {
        let mut request = self.agent.get(format!("{}/{path}", self.endpoint));
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        request.call().map(|response| response.into_body()).map_err(|error| match error {
            ureq::Error::StatusCode(code @ (401 | 403 | 404)) => format!(
                "it does not exist, or is private or gated (HTTP {code}); check the name, or accept its terms and set \
                 HF_TOKEN"
            ),
            _ => format!("it cannot be reached at {} ({error}); check the name and the network", self.endpoint),
        })
    }

    fn listing(&self) -> Fetched<Listing> {
        let bytes = self.get(&format!("api/models/{}/revision/main", self.name))?.read_to_vec();
        let listing = bytes.ok().and_then(|bytes| serde_json::from_slice::<Listing>(&bytes).ok());
        // The commit becomes the name of a folder.
        let is_commit = |sha: &str| !sha.is_empty() && sha.bytes().all(|digit| digit.is_ascii_hexdigit());
        listing.filter(|listing| is_commit(&listing.sha)).ok_or_else(|| {
            format!("it has no list of files at {}; a proxy or a login page may be in the way", self.endpoint)
        })
    }

    /// Fetches `file`, which starts with its commit. `path` appears whole or not at all.
    fn download(&self, file: &str, path: &Path, progress: &mut dyn FnMut(Progress)) -> Fetched<()> {
        let failed = |error: &dyn std::fmt::Display| format!("its download failed: {error}; try again");
        let escape = |byte: u8| match byte {
            b'/' | b'.' | b'-' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let body = self.get(&format!("{}/resolve/{}", self.name, file.bytes().map(escape).collect::<String>()))?;
        let total = body.content_length().unwrap_or(0) as usize;
        let mut reader = Counted { reader: body.into_reader(), count: Progress { done: 0, total }, progress };
        fs::create_dir_all(path.parent().unwrap_or(path)).map_err(|error| failed(&Error::writing(path)(error)))?;
        let file = Pending::create(path).and_then(|file| file.fill(|stream| io::copy(&mut reader, stream).map(drop)));
        file.and_then(|file| file.commit()).map_err(|error| failed(&error))
    }
}

struct Counted<'a, R> {
    reader: R,
    count: Progress,
    progress: &'a mut dyn FnMut(Progress),
}

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.reader.read(buffer)?;
        self.count.done += read;
        self.count.total = self.count.total.max(self.count.done);
        (self.progress)(self.count);
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_and_a_name_is_taken_for_a_repository() {
        for name in ["stabilityai/sdxl-vae", "black-forest-labs/FLUX.1-dev"] {
            assert!(is_repository_name(name), "{name}");
        }
        for path in ["vae", "./vae", "../vae", "/vae", "~/vae", "a/b/c", "vae/", "my models/vae", "vae/ae.SafeTensors"]
        {
            assert!(!is_repository_name(path), "{path}");
        }
    }
}
