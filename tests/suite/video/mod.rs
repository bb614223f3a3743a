//! Wan's and Qwen-Image's VAEs, and the streaming of clips.

mod agreement;
mod budgets;
mod full_size;
mod refusals;
mod running;

use std::ops::ControlFlow;

use roctane::{DType, Device, WeightFile};
use roctane_vae::{
    Image, LatentRange, Model, Options, Precision, Progress, Report, Result, VideoDecoder, VideoEncoder, VideoLatent,
};
use serde_json::Value;

use crate::support::{self, Seeded, f32_bytes, relative_error, unpadded_file};

/// Tiles differ from the whole only in the order of some sums.
const ROUNDING: f64 = 1e-5;

/// A tensor's name, shape and values.
type Named = (String, Vec<usize>, Vec<f32>);

/// A small model, and what diffusers made of its seeded inputs. `scripts/make_video_data.py` draws the same values.
struct Case {
    list: Value,
    results: WeightFile,
}

impl Case {
    fn named(name: &str) -> Self {
        let list = std::fs::read(support::data(&format!("video/{name}.json"))).unwrap();
        let results = WeightFile::open(support::data(&format!("video/{name}.safetensors"))).unwrap();
        Self { list: serde_json::from_slice(&list).unwrap(), results }
    }

    fn tensors(&self, is_original: bool) -> Vec<Named> {
        let listed: Vec<(String, String, Vec<usize>)> = serde_json::from_value(self.list["tensors"].clone()).unwrap();
        let drawn = |(seed, (name, original, shape)): (u64, (String, String, Vec<usize>))| {
            let (scale, shift) = match shape[1..].iter().product::<usize>() {
                1 => (0.25, f32::from(name.ends_with("gamma"))),
                inputs => (if name.contains("conv_out") { 0.25 } else { 1.5 } / (inputs as f32).sqrt(), 0.0),
            };
            let values = Seeded::new(seed).values(shape.iter().product()).iter().map(|x| x * scale + shift).collect();
            (if is_original { original } else { name }, shape, values)
        };
        (0..).zip(listed).map(drawn).collect()
    }

    /// Under diffusers' names, with its config.
    fn model(&self) -> Model {
        open(&self.tensors(false), Some(&self.list["config"].to_string())).unwrap()
    }

    fn shape(&self, key: &str) -> [usize; 5] {
        serde_json::from_value(self.list[key].clone()).unwrap()
    }

    fn latent(&self) -> VideoLatent {
        seeded_latent(self.shape("latent"))
    }

    fn clip(&self) -> Clips {
        Clips::seeded(self.shape("clip"))
    }

    fn expected(&self, name: &str) -> Clips {
        let shape = self.results.info(name).unwrap().shape().try_into().unwrap();
        Clips { shape, values: bytemuck::pod_collect_to_vec(&self.results.read(name).unwrap()) }
    }
}

fn open(tensors: &[Named], config: Option<&str>) -> Result<Model> {
    let bytes: Vec<_> = tensors.iter().map(|(_, _, values)| f32_bytes(values)).collect();
    let stored =
        tensors.iter().zip(&bytes).map(|((name, shape, _), bytes)| (name.as_str(), "F32", &shape[..], &bytes[..]));
    let file = WeightFile::from_memory("vae.safetensors", unpadded_file(&stored.collect::<Vec<_>>())).unwrap();
    Model::from_weights(file, config)
}

fn seeded_latent(shape: [usize; 5]) -> VideoLatent {
    VideoLatent::new(Seeded::new(1001).values(shape.iter().product()), shape, LatentRange::Vae).unwrap()
}

/// Row-major values by batch, channel, frame, row and column.
#[derive(Clone, Debug, PartialEq)]
struct Clips {
    shape: [usize; 5],
    values: Vec<f32>,
}

impl Clips {
    fn seeded(shape: [usize; 5]) -> Self {
        Self { shape, values: Seeded::new(1002).values(shape.iter().product()) }
    }

    /// Where each channel of a frame lies.
    fn planes(&self, clip: usize, frame: usize) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
        let [_, channels, frames, height, width] = self.shape;
        let start = move |channel| ((clip * channels + channel) * frames + frame) * height * width;
        (0..channels).map(move |channel| start(channel)..start(channel) + height * width)
    }

    fn frames(&self, clip: usize, frames: std::ops::Range<usize>) -> Result<Image> {
        let shape = [frames.len(), self.shape[1], self.shape[3], self.shape[4]];
        let planes = frames.flat_map(|frame| self.planes(clip, frame));
        Image::new(planes.flat_map(|plane| self.values[plane].to_vec()).collect(), shape)
    }

    /// The first frame of the first clip.
    fn still(&self) -> Self {
        let shape = [1, self.shape[1], 1, self.shape[3], self.shape[4]];
        Self { shape, values: self.frames(0, 0..1).unwrap().values().to_vec() }
    }

    /// From all the frames that a sink was given.
    fn gathered(shape: [usize; 5], images: &[Image]) -> Self {
        let mut clips = Self { shape, values: vec![f32::NAN; shape.iter().product()] };
        let given: Vec<_> = images.iter().flat_map(|image| image.values().chunks(shape[3] * shape[4])).collect();
        let places: Vec<_> =
            (0..shape[0] * shape[2]).flat_map(|index| clips.planes(index / shape[2], index % shape[2])).collect();
        assert_eq!(given.len(), places.len(), "frames are missing, or came twice");
        places.into_iter().zip(given).for_each(|(place, plane)| clips.values[place].copy_from_slice(plane));
        clips
    }

    #[track_caller]
    fn assert_near(&self, expected: &Self, tolerance: f64) {
        let error = relative_error(&self.values, &expected.values);
        assert!(self.shape == expected.shape && error <= tolerance, "{:?} is off by {error:.2e}", self.shape);
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => 1e-2,
        DType::BF16 => 5e-2,
        _ => 1e-4,
    }
}

fn go_on(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn budgeted(bytes: usize) -> Device {
    Device::open(support::options().memory_budget(bytes)).unwrap()
}

fn single() -> Options<'static> {
    Options::new().precision(Precision::F32)
}

fn decode(device: &Device, model: &Model, options: Options, latent: &VideoLatent) -> Result<(Clips, Report)> {
    let mut images = Vec::new();
    let sink = |image| {
        images.push(image);
        Ok(())
    };
    let report = VideoDecoder::load(device, model, options)?.decode(latent, sink, go_on)?;
    Ok((Clips::gathered(model.decoded_clip_shape(latent)?, &images), report))
}

fn encode(device: &Device, model: &Model, options: Options, clips: &Clips) -> Result<(Clips, Report)> {
    let encoder = VideoEncoder::load(device, model, options)?;
    let (latent, report) = encoder.encode(clips.shape, |clip, frames| clips.frames(clip, frames), go_on)?;
    Ok((Clips { shape: latent.shape(), values: latent.values().to_vec() }, report))
}

/// The least budget that an error asks for.
#[track_caller]
fn least_budget<T: std::fmt::Debug>(refusal: Result<T>) -> usize {
    match refusal {
        Err(roctane_vae::Error::NoRoom { least, .. }) => least,
        other => panic!("expected a lack of room, but got {other:?}"),
    }
}
