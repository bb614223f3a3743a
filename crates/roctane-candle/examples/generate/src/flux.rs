//! FLUX.1: Candle's transformer on diffusers' files, its prompts, and Euler's method along its flow.

use anyhow::{Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use candle_transformers::models::flux::sampling::State;
use candle_transformers::models::flux::{WithForward, model};
use candle_transformers::models::t5;
use roctane::LoraTarget;
use serde::Deserialize;
use tokenizers::Tokenizer;

use crate::clip::{self, Clip};
use crate::{Loader, Pipeline, Request, Step};

/// A latent's channels, its usual side, and the side of the patches that must divide it.
pub const LATENTS: (usize, usize, usize) = (16, 128, 2);
/// T5's tokens, which the transformer sees with their padding.
const TOKENS: usize = 512;

#[derive(Deserialize)]
struct Config {
    in_channels: usize,
    num_layers: usize,
    num_single_layers: usize,
    num_attention_heads: usize,
    attention_head_dim: usize,
    joint_attention_dim: usize,
    pooled_projection_dim: usize,
    guidance_embeds: bool,
    axes_dims_rope: Option<[usize; 3]>,
}

/// `scheduler_config.json`.
#[derive(Deserialize)]
struct Schedule {
    shift: f64,
    use_dynamic_shifting: bool,
    base_shift: f64,
    max_shift: f64,
    base_image_seq_len: f64,
    max_image_seq_len: f64,
}

impl Schedule {
    /// The share of noise before each step and after the last. A larger picture stays noisy for longer.
    fn times(&self, steps: usize, patches: usize) -> Vec<f64> {
        let size = (patches as f64 - self.base_image_seq_len) / (self.max_image_seq_len - self.base_image_seq_len);
        let grown = (self.base_shift + size * (self.max_shift - self.base_shift)).exp();
        let shift = if self.use_dynamic_shifting { grown } else { self.shift };
        let even = (0..=steps).rev().map(|left| left as f64 / steps as f64);
        even.map(|time| shift * time / (1.0 + (shift - 1.0) * time)).collect()
    }
}

/// Each layer of Candle's model, which has Black Forest Labs' names, and the layers of diffusers' that it joins.
const NAMES: &[(&str, &[&str])] = &[
    ("img_in", &["x_embedder"]),
    ("txt_in", &["context_embedder"]),
    ("time_in.in_layer", &["time_text_embed.timestep_embedder.linear_1"]),
    ("time_in.out_layer", &["time_text_embed.timestep_embedder.linear_2"]),
    ("vector_in.in_layer", &["time_text_embed.text_embedder.linear_1"]),
    ("vector_in.out_layer", &["time_text_embed.text_embedder.linear_2"]),
    ("guidance_in.in_layer", &["time_text_embed.guidance_embedder.linear_1"]),
    ("guidance_in.out_layer", &["time_text_embed.guidance_embedder.linear_2"]),
    ("final_layer.linear", &["proj_out"]),
    (SWAPPED, &["norm_out.linear"]),
    // In a block of two streams.
    ("img_mod.lin", &["norm1.linear"]),
    ("txt_mod.lin", &["norm1_context.linear"]),
    ("img_attn.qkv", &["attn.to_q", "attn.to_k", "attn.to_v"]),
    ("txt_attn.qkv", &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]),
    ("img_attn.norm.query_norm", &["attn.norm_q"]),
    ("img_attn.norm.key_norm", &["attn.norm_k"]),
    ("txt_attn.norm.query_norm", &["attn.norm_added_q"]),
    ("txt_attn.norm.key_norm", &["attn.norm_added_k"]),
    ("img_attn.proj", &["attn.to_out.0"]),
    ("txt_attn.proj", &["attn.to_add_out"]),
    ("img_mlp.0", &["ff.net.0.proj"]),
    ("img_mlp.2", &["ff.net.2"]),
    ("txt_mlp.0", &["ff_context.net.0.proj"]),
    ("txt_mlp.2", &["ff_context.net.2"]),
    // In a block of one.
    ("modulation.lin", &["norm.linear"]),
    ("linear1", &["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
    ("linear2", &["proj_out"]),
    ("norm.query_norm", &["attn.norm_q"]),
    ("norm.key_norm", &["attn.norm_k"]),
];
/// diffusers has this layer's scale before its shift.
const SWAPPED: &str = "final_layer.adaLN_modulation.1";

/// diffusers' files, under the names that Candle asks for.
struct Renamed(MmapedSafetensors);

fn stored_names(name: &str) -> Option<Vec<String>> {
    let (layer, kind) = name.rsplit_once('.')?;
    let (block, layer) = match Vec::from_iter(layer.splitn(3, '.'))[..] {
        ["double_blocks", index, layer] => (format!("transformer_blocks.{index}."), layer),
        ["single_blocks", index, layer] => (format!("single_transformer_blocks.{index}."), layer),
        _ => (String::new(), layer),
    };
    let (_, parts) = NAMES.iter().find(|(known, _)| *known == layer)?;
    Some(parts.iter().map(|part| format!("{block}{part}.{}", kind.replace("scale", "weight"))).collect())
}

impl SimpleBackend for Renamed {
    fn get(&self, shape: Shape, name: &str, _: Init, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        match self.get_unchecked(name, dtype, device)? {
            tensor if *tensor.shape() == shape => Ok(tensor),
            tensor => candle_core::bail!("`{name}` is {:?}, but the config makes it {shape:?}", tensor.shape()),
        }
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> candle_core::Result<Tensor> {
        let Some(names) = stored_names(name) else { candle_core::bail!("diffusers has no name for `{name}`") };
        let parts = names.iter().map(|name| self.0.load(name, device)?.to_dtype(dtype));
        let joined = Tensor::cat(&parts.collect::<candle_core::Result<Vec<_>>>()?, 0)?;
        if name.starts_with(SWAPPED) { joined.roll(joined.dim(0)? as i32 / 2, 0) } else { Ok(joined) }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        stored_names(name).is_some_and(|names| names.iter().all(|name| self.0.get(name).is_ok()))
    }
}

pub struct Flux {
    clip: Clip,
    tokenizer: Tokenizer,
    t5: t5::T5EncoderModel,
    /// The tokens that end and pad T5's prompt.
    marks: [u32; 2],
    transformer: model::Flux,
    schedule: Schedule,
    /// dev takes a guidance, and schnell none.
    is_guided: bool,
}

impl Flux {
    pub fn load(loader: &Loader) -> Result<Self> {
        let source = &loader.source;
        let (stored, text): (Config, t5::Config) =
            (source.json("transformer/config.json")?, source.json("text_encoder_2/config.json")?);
        let dev = model::Config::dev();
        ensure!(
            stored.in_channels == dev.in_channels,
            "the transformer is for filling or control, and not for a prompt alone"
        );
        ensure!(stored.num_attention_heads > 0, "the transformer's config has no heads");
        let config = model::Config {
            vec_in_dim: stored.pooled_projection_dim,
            context_in_dim: stored.joint_attention_dim,
            hidden_size: stored.num_attention_heads * stored.attention_head_dim,
            num_heads: stored.num_attention_heads,
            depth: stored.num_layers,
            depth_single_blocks: stored.num_single_layers,
            axes_dim: stored.axes_dims_rope.map_or(dev.axes_dim, Vec::from),
            guidance_embed: stored.guidance_embeds,
            ..dev
        };
        Ok(Self {
            schedule: source.json("scheduler/scheduler_config.json")?,
            tokenizer: clip::read_tokenizer(&source.file("tokenizer_2", &["tokenizer.json"])?)?,
            marks: [text.eos_token_id as u32, text.pad_token_id as u32],
            is_guided: stored.guidance_embeds,
            clip: Clip::load(loader, false)?,
            t5: loader.load("text_encoder_2", LoraTarget::SecondTextEncoder, |files| {
                Ok(t5::T5EncoderModel::load(loader.weights(files)?, &text)?)
            })?,
            transformer: loader.load("transformer", LoraTarget::Denoiser, |files| {
                // SAFETY: nothing changes the files while they are mapped.
                let renamed = Renamed(unsafe { MmapedSafetensors::multi(files) }?);
                Ok(model::Flux::new(
                    &config,
                    VarBuilder::from_backend(Box::new(renamed), loader.dtype, loader.device.clone()),
                )?)
            })?,
        })
    }
}

impl Pipeline for Flux {
    fn sample(&mut self, request: &Request, noise: &Tensor, step: &Step) -> Result<Tensor> {
        let ([end, pad], device) = (self.marks, noise.device());
        let mut ids = [clip::tokens("T5", &self.tokenizer, request.prompt, TOKENS - 1)?, vec![end]].concat();
        ids.resize(TOKENS, pad);
        let text = self.t5.forward(&Tensor::from_vec(ids, (1, TOKENS), device)?)?;
        let dtype = text.dtype();
        // It cuts the latent into patches, and gives each its place.
        let State { img: mut x, img_ids, txt, txt_ids, vec } =
            State::new(&text, &self.clip.encode(request.prompt)?.pooled, noise)?;
        let (img_ids, txt_ids) = (img_ids.to_dtype(dtype)?, txt_ids.to_dtype(dtype)?);

        let guidance = Tensor::new(&[request.guidance.unwrap_or(3.5) as f32], device)?;
        let steps = request.steps.unwrap_or(if self.is_guided { 28 } else { 4 });
        for (index, times) in self.schedule.times(steps, x.dim(1)?).windows(2).enumerate() {
            let time = Tensor::new(&[times[0] as f32], device)?;
            let velocity = self.transformer.forward(
                &x.to_dtype(dtype)?,
                &img_ids,
                &txt,
                &txt_ids,
                &time,
                &vec,
                Some(&guidance),
            )?;
            x = (x + (velocity.to_dtype(DType::F32)? * (times[1] - times[0]))?)?;
            step(index + 1, steps)?;
        }
        let (_, channels, height, width) = noise.dims4()?;
        Ok(x.reshape((height / 2, width / 2, channels, 2, 2))?.permute((2, 0, 3, 1, 4))?.reshape(noise.shape())?)
    }
}
