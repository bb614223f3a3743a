//! FLUX.1 and its text encoder from files, on a card that may not hold them. No code here moves a weight.
//!
//! `benches/offload.py` sets the variables. It prepares several jobs at once, and gives each its turn on the GPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{IsTerminal, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use candle_core::{DType, Result, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::flux::autoencoder::{self, AutoEncoder};
use candle_transformers::models::flux::model::Flux;
use candle_transformers::models::flux::{WithForward, sampling};
use candle_transformers::models::t5::T5EncoderModel;
use roctane::{LoadOptions, WeightFile};
use serde_json::{Value, json};

use crate::files::header;
use crate::measure::Bench;
use crate::models::{flux_config, t5_config};
use crate::weights::{Entry, drawn, entries_of};

const FLUX: &str = "flux.safetensors";
const T5: &str = "t5.safetensors";
const WRITERS: usize = 8;

fn runtime(bench: &Bench) -> Result<&roctane::Device> {
    Ok(bench.device.as_rocm_device()?.runtime())
}

fn mapped(bench: &Bench, path: &Path) -> Result<VarBuilder<'static>> {
    // SAFETY: the files are this benchmark's own, and stay as they are.
    unsafe { VarBuilder::from_mmaped_safetensors(&[path], DType::BF16, &bench.device) }
}

/// The result of `work`, and the seconds until the GPU has done it.
fn timed<T>(bench: &Bench, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    let result = work()?;
    bench.device.synchronize().map(|()| (result, start.elapsed().as_secs_f64()))
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

/// Says that it is prepared, and waits for a line.
fn await_turn() -> Result<()> {
    println!("ready");
    if !std::io::stdin().is_terminal() {
        std::io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}

/// A hash of a result's bits, which must be finite and not all zero.
fn digest(result: &Tensor) -> Result<String> {
    let values = result.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    if !values.iter().map(|&value| f64::from(value).abs()).sum::<f64>().is_normal() {
        candle_core::bail!("the result is zero or not finite");
    }
    let mut hasher = DefaultHasher::new();
    values.iter().for_each(|value| value.to_bits().hash(&mut hasher));
    Ok(format!("{:016x}", hasher.finish()))
}

fn print(bench: &Bench, mut figures: Value) -> Result<()> {
    let (device, memory) = (runtime(bench)?, runtime(bench)?.memory());
    figures["device"] = device.to_string().into();
    (figures["peak_bytes"], figures["pinned_bytes"]) = (memory.peak_on_card.into(), memory.pinned_weights.into());
    println!("{figures}");
    Ok(())
}

/// Writes the two files, with random weights in bf16.
pub fn files(bench: &Bench, folder: &Path) -> Result<()> {
    save(bench, &folder.join(FLUX), entries_of(|weights| Flux::new(&flux_config(bench), weights).map(drop))?)?;
    save(bench, &folder.join(T5), entries_of(|weights| T5EncoderModel::load(weights, &t5_config(bench)).map(drop))?)
}

/// No two tensors are alike, so that one in the place of another shows in the result.
fn save(bench: &Bench, path: &Path, mut entries: Vec<Entry>) -> Result<()> {
    entries.sort();
    entries.dedup();
    let len = |shape: &[usize]| 2 * shape.iter().product::<usize>();
    let header = header(entries.iter().map(|(name, shape)| (name, "BF16", shape, len(shape))));
    let mut file = std::fs::File::create(path)?;
    file.write_all(&header)?;
    let places = entries.iter().scan(header.len(), |end, (name, shape)| {
        *end += len(shape);
        Some((name, shape, *end - len(shape)..*end))
    });

    let (places, rocm) = (Mutex::new(places), bench.device.as_rocm_device()?);
    let write = || {
        let (weights, mut bytes) = (drawn(DType::BF16, &bench.device), Vec::new());
        while let Some((name, shape, place)) = places.lock().ok().and_then(|mut places| places.next()) {
            if bytes.len() < place.len() {
                bytes = vec![0; place.len()];
            }
            rocm.runtime().read_bytes(&rocm.view(&weights.get(&shape[..], name)?)?, &mut bytes[..place.len()])?;
            file.write_all_at(&bytes[..place.len()], place.start as u64)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let writers = [(); WRITERS].map(|()| scope.spawn(write));
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })
}

/// `VarBuilder` and the runtime's loader, in turns, on the warm file.
pub fn load(bench: &Bench, folder: &Path) -> Result<()> {
    let (path, device) = (folder.join(FLUX), runtime(bench)?);
    let (mut ours, mut candles) = (Vec::new(), Vec::new());
    await_turn()?;
    for _ in 0..3 {
        let all = || {
            let file = WeightFile::open(&path)?;
            Ok(device.load_weights(&file, file.names(), LoadOptions::new())?)
        };
        ours.push(timed(bench, all)?.1);
        candles.push(timed(bench, || Flux::new(&flux_config(bench), mapped(bench, &path)?))?.1);
    }
    let bytes = path.metadata()?.len();
    print(bench, json!({ "bytes": bytes, "runtime_seconds": median(ours), "seconds": median(candles) }))
}

/// The inputs of FLUX at 1024 px, beside the encoded `text`.
fn state(bench: &Bench, text: &Tensor) -> Result<sampling::State> {
    let side = bench.size(128, 4);
    bench.device.set_seed(2)?;
    let (pooled, latent) = (bench.random(&[1, 768], DType::BF16)?, bench.random(&[1, 16, side, side], DType::BF16)?);
    sampling::State::new(text, &pooled, &latent)
}

/// A warm step.
pub fn flux(bench: &Bench, folder: &Path) -> Result<()> {
    let (config, device) = (flux_config(bench), runtime(bench)?);
    let model = Flux::new(&config, mapped(bench, &folder.join(FLUX))?)?;
    let text = bench.random(&[1, bench.size(512, 4), config.context_in_dim], DType::BF16)?;
    let sampling::State { img, img_ids, txt, txt_ids, vec } = state(bench, &text)?;
    let (time, guidance) = (Tensor::new(&[0.5f32], &bench.device)?, Tensor::new(&[4f32], &bench.device)?);
    let mut step = || model.forward(&img, &img_ids, &txt, &txt_ids, &time, &vec, Some(&guidance));
    bench.warm_up(&mut step)?;

    await_turn()?;
    let (_, before, runs) = (timed(bench, step)?, device.memory(), bench.size(5, 1));
    let all = (0..runs).map(|_| Ok(timed(bench, step)?.1)).collect::<Result<Vec<_>>>()?;
    let after = device.memory();
    let figures = json!({
        "seconds": median(all.clone()), "all_seconds": all, "resident_bytes": after.resident,
        "streamed_bytes": (after.streamed - before.streamed) / runs as u64,
        "waited_seconds": (after.waited - before.waited).as_secs_f64() / runs as f64,
        "digest": digest(&step()?)?, "link": device.measure_link(bench.size(2 << 30, 1))?.upload,
    });
    print(bench, figures)
}

/// Three pictures, each T5, four steps and a decode. All the models are loaded first, and none is dropped.
pub fn pipeline(bench: &Bench, folder: &Path) -> Result<()> {
    let (ch, num_res_blocks) = (bench.size(128, 32), bench.size(2, 1));
    let vae = autoencoder::Config { ch, num_res_blocks, ..autoencoder::Config::dev() };
    await_turn()?;
    let ((mut encoder, denoiser, vae), load) = timed(bench, || {
        let encoder = T5EncoderModel::load(mapped(bench, &folder.join(T5))?, &t5_config(bench))?;
        let denoiser = Flux::new(&flux_config(bench), mapped(bench, &folder.join(FLUX))?)?;
        Ok((encoder, denoiser, AutoEncoder::new(&vae, drawn(DType::BF16, &bench.device))?))
    })?;
    let (ids, side) =
        (Tensor::arange(0, bench.size(512, 8) as u32, &bench.device)?.unsqueeze(0)?, bench.size(1024, 32));
    let (mut pictures, mut digests) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let (text, encode) = timed(bench, || encoder.forward(&ids))?;
        let (sampling::State { img, img_ids, txt, txt_ids, vec }, times) =
            (state(bench, &text)?, [1.0, 0.75, 0.5, 0.25, 0.0]);
        let (latent, denoise) =
            timed(bench, || sampling::denoise(&denoiser, &img, &img_ids, &txt, &txt_ids, &vec, &times, 4.0))?;
        let (picture, decode) = timed(bench, || vae.decode(&sampling::unpack(&latent, side, side)?))?;
        pictures.push([encode, denoise, decode]);
        digests.push(digest(&picture)?);
    }
    print(bench, json!({ "load_seconds": load, "pictures": pictures, "digest": digests.join(" ") }))
}
