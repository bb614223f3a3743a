//! The example as a user runs it, on small seeded pipelines, against diffusers' pictures from the same noise.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use candle_core::{Device, Tensor, safetensors};
use serde_json::{Value, json};
use tempfile::TempDir;
use tiny_http::{Header, Response, Server};

const PROMPT: &str = "A  lighthouse's lamp at DUSK, 35mm! Café";
/// Candle's UNet blocks take GELU by its tanh form, where diffusers takes the exact one.
const UNET: f32 = 5e-4;
const EXACT: f32 = 1e-4;
/// That of a decode in bf16, which the decoder takes wherever the matrix unit does, whatever the denoiser's type.
const NARROW: f32 = 5e-2;

fn data(name: &str) -> PathBuf {
    env::current_dir().unwrap().join("../../../../tests/data").join(name)
}

fn stored(name: &str) -> String {
    data("pipelines").join(name).display().to_string()
}

/// Each file of a family's pipeline, and where it is stored.
fn files(family: &str) -> Vec<(String, PathBuf)> {
    fn walk(name: &Path, path: PathBuf) -> Vec<(String, PathBuf)> {
        match fs::read_dir(&path) {
            Ok(entries) => {
                entries.flatten().flat_map(|entry| walk(&name.join(entry.file_name()), entry.path())).collect()
            }
            Err(_) => vec![(name.display().to_string(), path)],
        }
    }
    let vae = data(if family == "flux" { "flux" } else { "sd" });
    [walk(Path::new(""), stored(family).into()), walk(Path::new("vae"), vae)].concat()
}

/// A folder to work in, with a family's pipeline as `model`.
struct Studio {
    folder: TempDir,
    family: &'static str,
    variables: Vec<(&'static str, String)>,
}

impl Studio {
    fn new(family: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, path) in files(family) {
            let copy = folder.path().join("model").join(name);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(path, copy).unwrap();
        }
        let device = env::var("ROCTANE_TEST_DEVICE").ok().filter(|name| !name.is_empty());
        Self { folder, family, variables: vec![("ROCTANE_DEVICE", device.unwrap_or("sim:gfx1100".into()))] }
    }

    fn set(&self, file: &str, key: &str, value: Value) {
        let path = self.folder.path().join("model").join(file);
        let mut settings: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        settings[key] = value;
        fs::write(path, settings.to_string()).unwrap();
    }

    /// What it wrote to its standard error. Arguments that are left out take small values.
    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        let usual = [
            ["-m", "model"],
            ["-o", "out.safetensors"],
            ["--height", "24"],
            ["--width", "40"],
            ["--steps", "3"],
            ["--dtype", "f32"],
        ];
        let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
        command.args(arguments).args(usual.iter().filter(|[flag, _]| !arguments.contains(flag)).flatten());
        command.env("ROCTANE_CACHE_DIR", data("../../target/test-kernels")).envs(self.variables.clone());
        let done = command.current_dir(&self.folder).output().unwrap();
        let said = String::from_utf8(done.stderr).unwrap();
        assert!(matches!(done.status.code(), Some(0 | 1)), "{said}");
        if done.status.success() { Ok(said) } else { Err(said) }
    }

    #[track_caller]
    fn assert_draws(&self, case: &str, tolerance: f32, arguments: &[&str]) -> String {
        let noise = stored(&format!("{}.noise.safetensors", self.family));
        let said = self.run(&[arguments, &["--noise", &noise]].concat()).unwrap();
        let read = |path: PathBuf, name: &str| safetensors::load(path, &Device::Cpu).unwrap()[name].clone();
        let actual = read(self.folder.path().join("out.safetensors"), "image").clamp(-1.0, 1.0).unwrap();
        let expected = read(stored("pictures.safetensors").into(), case);
        let norm = |x: &Tensor| x.norm().unwrap().to_scalar::<f32>().unwrap();
        let error = norm(&(actual - &expected).unwrap()) / norm(&expected);
        println!("{case}: {error:.1e}");
        assert!(error <= tolerance, "{case} is off by {error:e}");
        said
    }
}

#[test]
fn sd15_draws_what_diffusers_does() {
    let studio = Studio::new("sd15");
    let said = studio.assert_draws("sd15", UNET, &[PROMPT]);
    assert!(said.contains("step 1/3\nstep 2/3\nstep 3/3\ndecode 100%\n"), "{said}");
    studio.assert_draws("sd15-negative", UNET, &[PROMPT, "--negative", "fog", "--guidance", "3"]);

    studio.set("scheduler/scheduler_config.json", "prediction_type", json!("v_prediction"));
    studio.set("scheduler/scheduler_config.json", "timestep_spacing", json!("trailing"));
    let said = studio.assert_draws("sd15-velocity", UNET, &[&PROMPT.repeat(4), "--guidance", "1"]);
    assert!(said.contains("CLIP reads only the first 75"), "{said}");
}

#[test]
fn sdxl_draws_what_diffusers_does() {
    let studio = Studio::new("sdxl");
    studio.assert_draws("sdxl", UNET, &[PROMPT]);
    studio.assert_draws("sdxl", NARROW, &[PROMPT, "--dtype", "f16"]);
    studio.assert_draws("sdxl-lora", UNET, &[PROMPT, "--lora", &stored("sdxl.lora.safetensors:0.75")]);
}

#[test]
fn flux_draws_what_diffusers_does() {
    let studio = Studio::new("flux");
    studio.assert_draws("flux", EXACT, &[PROMPT]);
    studio.assert_draws("flux", NARROW, &[PROMPT, "--dtype", "bf16"]);
    studio.assert_draws("flux-lora", EXACT, &[PROMPT, "--lora", &stored("flux.lora.safetensors:0.75"), "--offload"]);
}

#[test]
fn so_does_schnell_with_no_guidance_and_an_even_schedule() {
    let studio = Studio::new("flux");
    studio.set("transformer/config.json", "guidance_embeds", json!(false));
    studio.set("scheduler/scheduler_config.json", "use_dynamic_shifting", json!(false));
    studio.set("scheduler/scheduler_config.json", "shift", json!(1.0));
    studio.assert_draws("schnell", EXACT, &[PROMPT, "--steps", "4"]);
}

#[test]
fn a_seed_repeats_its_picture_and_each_prompt_takes_the_next() {
    let studio = Studio::new("sd15");
    studio.run(&["fog", "fog", "--seed", "7", "--steps", "1", "-o", "two.png"]).unwrap();
    studio.run(&["fog", "--seed", "8", "--steps", "1", "-o", "one.png"]).unwrap();
    let [first, second, alone] =
        ["two-1.png", "two-2.png", "one.png"].map(|name| fs::read(studio.folder.path().join(name)).unwrap());
    assert!(first != second && second == alone);
}

#[test]
fn a_hub_name_is_downloaded_with_its_token_and_then_needs_no_network() {
    let (mut studio, server) = (Studio::new("sdxl"), Server::http("127.0.0.1:0").unwrap());
    let (endpoint, home) = (format!("http://{}", server.server_addr()), studio.folder.path().display().to_string());
    studio.variables.extend([("HF_ENDPOINT", endpoint), ("HF_HUB_CACHE", home), ("HF_TOKEN", "secret".into())]);
    studio.variables.push(("NO_PROXY", "127.0.0.1".into()));
    let arguments = [PROMPT, "-m", "owner/tiny"];
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            assert!(
                studio
                    .run(&[PROMPT, "-m", "owner/other"])
                    .unwrap_err()
                    .contains("cannot fetch model_index.json of owner/other")
            );
            studio.assert_draws("sdxl", UNET, &arguments);
        });
        while !client.is_finished() {
            if let Some(request) = server.recv_timeout(std::time::Duration::from_millis(50)).unwrap() {
                let response = answer(&request).unwrap_or_else(|| Response::from_data([]).with_status_code(404));
                request.respond(response).unwrap();
            }
        }
    });
    drop(server);
    studio.assert_draws("sdxl", UNET, &arguments);
}

/// The Hub's answer, for one gated repository.
fn answer(request: &tiny_http::Request) -> Option<Response<std::io::Cursor<Vec<u8>>>> {
    request.headers().iter().find(|header| header.field.equiv("Authorization") && header.value == "Bearer secret")?;
    let files = files("sdxl");
    if request.url() == "/api/models/owner/tiny/revision/main" {
        let siblings = Vec::from_iter(files.iter().map(|(name, _)| json!({"rfilename": name})));
        return Some(Response::from_string(json!({"sha": "c0ffee", "siblings": siblings}).to_string()));
    }
    let wanted = request.url().strip_prefix("/owner/tiny/resolve/main/")?;
    let index = files.iter().position(|(name, _)| name == wanted)?;
    let bytes = fs::read(&files[index].1).unwrap();
    let range = format!("bytes 0-{}/{}", bytes.len() - 1, bytes.len());
    let headers = [("X-Repo-Commit", "c0ffee".into()), ("ETag", index.to_string()), ("Content-Range", range)];
    let headers = headers.map(|(name, value)| Header::from_bytes(name, value).unwrap());
    Some(headers.into_iter().fold(Response::from_data(bytes), Response::with_header))
}

#[test]
fn what_cannot_be_drawn_is_refused_with_its_cause_and_leaves_no_file() {
    let studio = Studio::new("sd15");
    let refuses = |arguments: &[&str], words: &str| {
        let said = studio.run(&[arguments, &[PROMPT]].concat()).unwrap_err();
        assert!(said.contains(words) && !said.contains("step 1"), "{said}");
        assert_eq!(fs::read_dir(&studio.folder).unwrap().count(), 1);
    };
    refuses(&["-m", "model/gone"], "there is no folder model/gone");
    refuses(&["-m", "model/model_index.json"], "is one file");
    refuses(&["--width", "42"], "multiples of 4");
    refuses(&["--guidance", "NaN"], "finite");
    refuses(&["--guidance", "1", "--negative", "fog"], "needs a guidance over 1");
    refuses(&["--vae", &data("flux").display().to_string()], "the VAE takes 16 channels, but the model makes 4");
    refuses(&["--noise", &stored("flux.noise.safetensors")], "`noise` of [1, 4, 6, 10]");
    refuses(&["--lora", &stored("flux.lora.safetensors")], "are not in this model");
    refuses(&["-o", "out.tiff"], "out.tiff");
    fs::write(studio.folder.path().join("model/unet/diffusion_pytorch_model.safetensors"), "cut").unwrap();
    refuses(&[], "cannot load unet");
    studio.set("unet/config.json", "time_cond_proj_dim", json!(256));
    refuses(&[], "`time_cond_proj_dim`");
    studio.set("model_index.json", "_class_name", json!("WanPipeline"));
    refuses(&[], "is a WanPipeline");
}
