//! The files that latents of any number of axes are kept in.

use std::io::BufReader;
use std::path::Path;

use roctane::WeightFile;

use super::LatentRange;
use crate::formats::output::Pending;
use crate::formats::{self, Array, npy, tensors};
use crate::{Error, Result, Scaling};

const COMFY_TENSOR: &str = "latent_tensor";

/// An empty tensor. ComfyUI files without it hold their values times Stable Diffusion 1.5's scale.
const COMFY_MARKER: &str = "latent_format_version_0";

/// The keys of a ComfyUI file's metadata from which it rebuilds a graph.
const COMFY_TEXT: [&str; 2] = ["prompt", "workflow"];

pub(super) type Text = Vec<(String, String)>;

/// What a file holds. Its shape and values are still to be checked.
pub(super) struct Stored {
    pub array: Array,
    pub from_comfy: bool,
    pub text: Text,
}

impl From<Array> for Stored {
    fn from(array: Array) -> Self {
        Self { array, from_comfy: false, text: Text::new() }
    }
}

pub(super) fn read(path: &Path, range: LatentRange) -> Result<Stored> {
    let start = formats::read_start(path, 64)?;
    if start.starts_with(npy::MAGIC) {
        let (file, length) = formats::open(path)?;
        npy::read(BufReader::new(file), length).map(Stored::from).map_err(|problem| Error::file(path, problem))
    } else if tensors::may_start_with(&start) {
        read_safetensors(&WeightFile::open(path)?, range)
    } else if let [b'P', b'K', ..] | [0x80, ..] = start[..] {
        read_only_tensor(&WeightFile::open(path)?)
    } else {
        let other = "this is no latent, or is truncated; give a .safetensors file, a ComfyUI .latent, a .npy or a file \
                     of torch.save";
        Err(Error::file(path, formats::failed_download(&start).unwrap_or(other)))
    }
}

pub(super) fn read_safetensors(file: &WeightFile, range: LatentRange) -> Result<Stored> {
    if file.info(COMFY_TENSOR).is_none() {
        return read_only_tensor(file);
    }
    if range == LatentRange::Sampler {
        return Err(Error::file(file.path(), "a ComfyUI latent states its own range; read it without --scaled"));
    }
    let mut array = tensors::read(file, COMFY_TENSOR)?;
    if file.info(COMFY_MARKER).is_none() {
        array.values.iter_mut().for_each(|value| *value = Scaling::SD15.undo(*value));
    }
    let text = file.metadata().iter().filter(|(key, text)| COMFY_TEXT.contains(&key.as_str()) && !text.is_empty());
    Ok(Stored { array, from_comfy: true, text: text.map(|(key, text)| (key.clone(), text.clone())).collect() })
}

fn read_only_tensor(file: &WeightFile) -> Result<Stored> {
    Ok(tensors::read(file, tensors::only_name(file, "a latent")?)?.into())
}

/// `suits_comfy` says whether the values are in the range in which ComfyUI would read them.
pub(super) fn write(path: &Path, shape: &[usize], values: &[f32], suits_comfy: bool) -> Result<()> {
    let format = Format::of(path)?;
    if format == Format::Comfy && !suits_comfy {
        return Err(Error::file(path, "ComfyUI would misread a latent in the sampler's range; use .safetensors"));
    }
    let file = Pending::create(path)?.fill(|stream| match format {
        Format::Safetensors => tensors::write(stream, &[("latent", shape, values)]),
        Format::Comfy => tensors::write(stream, &[(COMFY_MARKER, &[0], &[]), (COMFY_TENSOR, shape, values)]),
        Format::Npy => npy::write(stream, shape, values),
    });
    file?.commit()
}

pub(super) fn check_writable(path: &Path) -> Result<()> {
    Format::of(path)?;
    Pending::create(path).map(drop)
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Safetensors,
    Comfy,
    Npy,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        match formats::extension(path).as_str() {
            "safetensors" => Ok(Self::Safetensors),
            "latent" => Ok(Self::Comfy),
            "npy" => Ok(Self::Npy),
            _ => Err(Error::file(path, "the name of a latent must end in .safetensors, .latent or .npy")),
        }
    }
}
