//! Hugging Face names, against a mock of the Hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use rstest::rstest;
use serde_json::json;

use crate::{Folder, Run, data};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "test-token";

/// It serves `test/plain`, `test/sharded`, `test/pipeline`, `test/gated` (with a token) and `test/flaky`, whose
/// weights break off halfway.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
    folder: Folder,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&requests);
        std::thread::spawn(move || listener.incoming().for_each(|stream| answer(stream.unwrap(), &log)));
        Self { endpoint, requests, folder: Folder::new() }
    }

    fn decode(&self, model: &str) -> Command {
        let line =
            format!("decode --model {model} --latent @one-pixel.latent.safetensors --scaled --dtype f32 --out o.png");
        let mut command = self.folder.roctane(&line);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint);
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut stream: TcpStream, log: &Mutex<Vec<String>>) {
    let head: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let path = head[0].split(' ').nth(1).unwrap();
    log.lock().unwrap().push(path.to_owned());
    let has_token = head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let source = |repository: &str| data(if repository == "sharded" { "sharded" } else { "sd" });
    let (status, body) = match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        _ if path.contains("/gated/") && !has_token => (401, Vec::new()),
        ["api", "models", "test", repository, ..] => {
            let prefix = if repository == "pipeline" { "vae/" } else { "" };
            let names = fs::read_dir(source(repository)).unwrap().map(|entry| entry.unwrap().file_name());
            let names = names.map(|name| format!("{prefix}{}", name.display()));
            let others = ["unet/diffusion_pytorch_model.safetensors", "whole.safetensors"].map(String::from);
            let siblings: Vec<_> = names.chain(others).map(|name| json!({ "rfilename": name })).collect();
            (200, json!({ "sha": COMMIT, "siblings": siblings }).to_string().into_bytes())
        }
        ["test", repository, "resolve", COMMIT, .., name] => (200, fs::read(source(repository).join(name)).unwrap()),
        _ => (404, Vec::new()),
    };
    let sent = if path.contains("/flaky/") && path.ends_with(".safetensors") { body.len() / 2 } else { body.len() };
    write!(stream, "HTTP/1.1 {status} Status\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len()).unwrap();
    stream.write_all(&body[..sent]).unwrap();
}

#[rstest]
#[case("plain", "config.json", 3)]
#[case("pipeline", "vae/diffusion_pytorch_model.safetensors", 3)]
#[case("sharded", "diffusion_pytorch_model-00002-of-00002.safetensors", 5)]
fn only_the_vae_is_fetched_and_only_once(#[case] name: &str, #[case] file: &str, #[case] requests: usize) {
    let hub = Hub::start();
    hub.decode(&format!("test/{name}")).succeeds();
    assert_eq!(hub.take_requests().len(), requests);
    let cache = hub.folder.path("hub home/hub").join(format!("models--test--{name}"));
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    assert!(cache.join("snapshots").join(COMMIT).join(file).is_file());
    hub.decode(&format!("test/{name}")).succeeds();
    hub.decode(&format!("test/{name}")).env("HF_HUB_OFFLINE", "1").succeeds();
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_gated_repository_takes_a_token_from_the_variable_or_the_file() {
    let hub = Hub::start();
    hub.decode("test/gated").fails_with(&["test/gated", "HF_TOKEN"]);
    hub.decode("test/gated").env("HF_TOKEN", TOKEN).env("HF_HUB_CACHE", "elsewhere").succeeds();
    assert!(hub.folder.path("elsewhere/models--test--gated").is_dir());
    fs::create_dir(hub.folder.path("hub home")).unwrap();
    fs::write(hub.folder.path("hub home/token"), format!("{TOKEN}\n")).unwrap();
    hub.decode("test/gated").env("HF_TOKEN_PATH", "absent").fails_with(&["HF_TOKEN"]);
    hub.decode("test/gated").succeeds();
}

#[test]
fn a_broken_download_is_not_kept() {
    let hub = Hub::start();
    hub.decode("test/flaky").fails_with(&["download failed", "try again"]);
    let snapshot = hub.folder.path("hub home/hub/models--test--flaky/snapshots").join(COMMIT);
    assert_eq!(
        fs::read_dir(snapshot).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(),
        ["config.json"]
    );
}

#[test]
fn a_mistyped_path_makes_no_request() {
    let hub = Hub::start();
    fs::create_dir(hub.folder.path("models")).unwrap();
    for path in ["models/sdxl", "./test/plain", "modles/vae.safetensors", "sdxl"] {
        hub.decode(path).fails_with(&[&format!("cannot read {path}")]);
    }
    hub.decode("test/plain").env("HF_HUB_OFFLINE", "true").fails_with(&["no file or folder", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_name_that_is_neither_says_both() {
    Hub::start().decode("modles/sdxl").fails_with(&["there is no file or folder modles/sdxl", "HTTP 404"]);
}
