//! Safetensors files of random values: a model in scaled fp8, and LoRAs of FLUX.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::Result;
use roctane::bf16;
use serde_json::json;

use crate::weights::{Entry, is_norm_scale, noise};

/// They are written at once, which takes a fraction of the time of one file.
const SHARDS: usize = 8;
/// Values repeat after this many. It is prime, so that no two nearby lines are alike.
const DISTINCT: usize = 1_000_003;
/// The root mean square of the codes of E4M3 from 2^-3 to 2^3, which are those that are drawn.
const CODES_RMS: f32 = 2.7;
const RANK: usize = 32;

/// A tensor: its name, type and shape, the size of a value, and the bytes that it repeats.
struct Stored<'a>(String, &'static str, Vec<usize>, usize, &'a [u8]);

/// All that comes before the values of tensors with these names, types, shapes and lengths.
pub fn header<'a>(tensors: impl Iterator<Item = (&'a String, &'a str, &'a Vec<usize>, usize)>) -> Vec<u8> {
    let (mut header, mut end) = (json!({}), 0);
    for (name, dtype, shape, len) in tensors {
        header[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + len] });
        end += len;
    }
    let header = header.to_string();
    let header = format!("{header}{}", " ".repeat(header.len().next_multiple_of(8) - header.len()));
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

fn write(tensors: &[Stored], mut out: impl Write) -> std::io::Result<()> {
    let len = |Stored(_, _, shape, size, _): &Stored| shape.iter().product::<usize>() * size;
    out.write_all(&header(tensors.iter().map(|tensor| (&tensor.0, tensor.1, &tensor.2, len(tensor)))))?;
    for tensor @ Stored(.., bytes) in tensors {
        for start in (0..len(tensor)).step_by(bytes.len()) {
            out.write_all(&bytes[..bytes.len().min(len(tensor) - start)])?;
        }
    }
    out.flush()
}

/// Values of bf16 within `spread` of `mean`.
fn near(mean: f32, spread: f32) -> Vec<u8> {
    let values: Vec<_> =
        (0..=255u8).map(|byte| bf16::from_f32(mean + spread * (f32::from(byte) / 127.5 - 1.0))).collect();
    noise().take(DISTINCT / 100).flat_map(|byte| values[usize::from(byte)].to_le_bytes()).collect()
}

/// The shards of a model whose matrices are E4M3 with a scale each, as ComfyUI has them. Those in `folder` are reused.
pub fn fp8(folder: &Path, entries: &[Entry]) -> Result<Vec<PathBuf>> {
    let codes: Vec<_> = noise().take(DISTINCT).map(|byte| (byte & 0x80) | (32 + (byte & 0x7f) % 48)).collect();
    let vectors = [near(0.0, 0.1), near(1.0, 0.2)];
    let scale = |(_, dims): &Entry| (1.0 / CODES_RMS / (dims[dims.len() - 1] as f32).sqrt()).to_le_bytes();
    let scales: Vec<_> = entries.iter().map(scale).collect();
    let mut shards: [Vec<Stored>; SHARDS] = Default::default();
    for (index, (name, dims)) in entries.iter().enumerate() {
        let shard = &mut shards[index * SHARDS / entries.len()];
        match name.strip_suffix(".weight").filter(|_| dims.len() == 2) {
            Some(layer) => shard.extend([
                Stored(name.clone(), "F8_E4M3", dims.clone(), 1, &codes),
                Stored(format!("{layer}.scale_weight"), "F32", Vec::new(), 4, &scales[index]),
            ]),
            None => {
                let values = &vectors[usize::from(is_norm_scale(name, dims))];
                shard.push(Stored(name.clone(), "BF16", dims.clone(), 2, values));
            }
        }
    }
    let shard = |index: usize| -> Result<PathBuf> {
        let path = folder.join(format!("fp8-{}-{index}.safetensors", entries.len()));
        if !path.exists() {
            let file = tempfile::NamedTempFile::new_in(folder)?;
            write(&shards[index], BufWriter::new(&file))?;
            file.persist(&path).map_err(candle_core::Error::wrap)?;
        }
        Ok(path)
    };
    std::thread::scope(|scope| {
        let writers: Vec<_> = (0..SHARDS).map(|index| scope.spawn(move || shard(index))).collect();
        writers.into_iter().map(|writer| writer.join().expect("a writer does not panic")).collect()
    })
}

/// A LoRA of rank 32 for every matrix in FLUX's blocks.
///
/// kohya's has one pair of factors for a matrix. diffusers' has one for each of the queries, the keys, the values and
/// the rest, so that a fused matrix gets a rank of 96 or 128.
pub fn flux_lora(entries: &[Entry], is_split: bool) -> Result<Vec<u8>> {
    let (values, mut tensors) = (near(0.0, 0.02), Vec::new());
    for (name, dims) in entries {
        let (&[lines, depth], [blocks, index, layer]) = (&dims[..], &name.splitn(3, '.').collect::<Vec<_>>()[..])
        else {
            continue;
        };
        let heads = |names: [&str; 3]| Vec::from(names.map(|name| (format!("attn.{name}"), depth)));
        let own = ["to_q", "to_k", "to_v"];
        let (blocks, parts) = match *layer {
            _ if !blocks.ends_with("_blocks") => continue,
            "img_attn.qkv.weight" if is_split => ("transformer_blocks", heads(own)),
            "txt_attn.qkv.weight" if is_split => {
                ("transformer_blocks", heads(["add_q_proj", "add_k_proj", "add_v_proj"]))
            }
            "linear1.weight" if is_split => {
                ("single_transformer_blocks", [heads(own), vec![("proj_mlp".into(), lines - 3 * depth)]].concat())
            }
            _ => (*blocks, vec![(layer.replace(".weight", ""), lines)]),
        };
        for (part, lines) in parts {
            let factors = [("A", vec![RANK, depth]), ("B", vec![lines, RANK])];
            let name = |factor| format!("transformer.{blocks}.{index}.{part}.lora_{factor}.weight");
            tensors.extend(factors.map(|(factor, shape)| Stored(name(factor), "BF16", shape, 2, &values)));
        }
    }
    let mut file = Vec::new();
    Ok(write(&tensors, &mut file).map(|()| file)?)
}
