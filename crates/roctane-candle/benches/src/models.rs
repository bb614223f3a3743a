//! candle-transformers' models, as its examples set them up.

use std::io::Cursor;
use std::path::Path;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::Activation;
use candle_transformers::models::flux::{self, WithForward};
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::models::stable_diffusion::vae::{AutoEncoderKL, AutoEncoderKLConfig};
use candle_transformers::models::{quantized_llama, t5};
use candle_transformers::quantized_var_builder::VarBuilder;
use roctane::{LoraTarget, Loras, WeightFile};

use crate::files;
use crate::measure::Bench;
use crate::weights::{drawn, entries_of, gguf};

pub fn flux_config(bench: &Bench) -> flux::model::Config {
    flux::model::Config {
        depth: bench.size(19, 1),
        depth_single_blocks: bench.size(38, 1),
        hidden_size: bench.size(3072, 256),
        num_heads: bench.size(24, 2),
        context_in_dim: bench.size(4096, 256),
        ..flux::model::Config::dev()
    }
}

pub fn t5_config(bench: &Bench) -> t5::Config {
    t5::Config {
        vocab_size: bench.size(32_128, 8),
        d_model: bench.size(4096, 256),
        d_ff: bench.size(10240, 64),
        num_layers: bench.size(24, 1),
        num_heads: bench.size(64, 2),
        feed_forward_proj: t5::ActivationWithOptionalGating { gated: true, activation: Activation::NewGelu },
        ..Default::default()
    }
}

pub fn vae(bench: &Bench) -> Result<()> {
    let config = AutoEncoderKLConfig {
        block_out_channels: [128, 256, 512, 512].map(|channels| bench.size(channels, 32)).into(),
        layers_per_block: bench.size(2, 1),
        ..Default::default()
    };
    let vae = AutoEncoderKL::new(drawn(DType::BF16, &bench.device), 3, 3, config)?;
    let side = bench.size(128, 2);
    let latent = bench.random(&[1, 4, side, side], DType::BF16)?;
    bench.model("vae", 7, || vae.decode(&latent))
}

pub fn unet(bench: &Bench, xl: bool) -> Result<()> {
    // Channels, transformer blocks and heads, which `StableDiffusionConfig` keeps private.
    let levels: &[_] = match xl {
        true => &[(320, None, 5), (640, Some(2), 10), (1280, Some(10), 20)],
        false => &[(320, Some(1), 8), (640, Some(1), 8), (1280, Some(1), 8), (1280, None, 8)],
    };
    let block = |&(channels, depth, heads): &(usize, Option<usize>, usize)| BlockConfig {
        out_channels: bench.size(channels, 32),
        use_cross_attn: depth.map(|depth| bench.size(depth, 1)),
        attention_head_dim: bench.size(heads, 1),
    };
    let context = bench.size(if xl { 2048 } else { 768 }, 32);
    let config = UNet2DConditionModelConfig {
        blocks: levels.iter().map(block).collect(),
        cross_attention_dim: context,
        use_linear_projection: xl,
        layers_per_block: bench.size(2, 1),
        norm_num_groups: bench.size(32, 8),
        ..Default::default()
    };
    let unet = UNet2DConditionModel::new(drawn(DType::F16, &bench.device), 4, 4, false, config)?;
    let side = bench.size(if xl { 128 } else { 64 }, 8);
    let (latents, text) =
        (bench.random(&[2, 4, side, side], DType::F16)?, bench.random(&[2, 77, context], DType::F16)?);
    bench.model(if xl { "sdxl" } else { "sd15" }, 7, || unet.forward(&latents, 500.0, &text))
}

/// What FLUX is loaded from.
#[derive(Clone, Copy)]
pub enum Flux<'a> {
    Bf16,
    /// Files in this folder.
    Fp8(&'a Path),
    Q4k,
    /// With a LoRA in diffusers' layers, or else in kohya's.
    Q4kLora {
        is_split: bool,
    },
}

/// The quantized model takes f32, as Candle's example gives it.
pub fn flux(bench: &Bench, weights: Flux) -> Result<()> {
    let config = flux_config(bench);
    let (device, entries) = (&bench.device, entries_of(|weights| flux::model::Flux::new(&config, weights).map(drop))?);
    let (name, peer, dtype) = match weights {
        Flux::Bf16 => ("flux", "flux", DType::BF16),
        Flux::Fp8(_) => ("flux_fp8", "flux", DType::BF16),
        Flux::Q4k => ("flux_q4k", "flux_q4k", DType::F32),
        Flux::Q4kLora { is_split: true } => ("flux_lora", "flux_q4k", DType::F32),
        Flux::Q4kLora { is_split: false } => ("flux_lora_kohya", "flux_q4k", DType::F32),
    };
    let mut loras = Loras::new();
    if let Flux::Q4kLora { is_split } = weights {
        loras.add(WeightFile::from_memory("lora", files::flux_lora(&entries, is_split)?)?, 1.0)?;
    }
    let model = loras.apply(LoraTarget::Denoiser, || -> Result<Box<dyn WithForward>> {
        Ok(match weights {
            Flux::Bf16 => Box::new(flux::model::Flux::new(&config, drawn(dtype, device))?),
            Flux::Fp8(folder) => {
                let shards = files::fp8(folder, &entries)?;
                // SAFETY: the files are this program's own, and stay as they are.
                let weights = unsafe { candle_nn::VarBuilder::from_mmaped_safetensors(&shards, dtype, device) }?;
                Box::new(flux::model::Flux::new(&config, weights)?)
            }
            Flux::Q4k | Flux::Q4kLora { .. } => {
                let weights = VarBuilder::from_gguf_buffer(&gguf(&[], &entries), device)?;
                Box::new(flux::quantized_model::Flux::new(&config, weights)?)
            }
        })
    })?;
    if let Some(key) = loras.unmatched().first() {
        candle_core::bail!("`{key}` reached no weight");
    }
    let (side, text) = (bench.size(128, 4), bench.random(&[1, bench.size(512, 4), config.context_in_dim], dtype)?);
    let (pooled, latent) = (bench.random(&[1, 768], dtype)?, bench.random(&[1, 16, side, side], dtype)?);
    let flux::sampling::State { img, img_ids, txt, txt_ids, vec } =
        flux::sampling::State::new(&text, &pooled, &latent)?;
    let (time, guidance) = (Tensor::new(&[0.5f32], device)?, Tensor::new(&[4f32], device)?);
    let step = || model.forward(&img, &img_ids, &txt, &txt_ids, &time, &vec, Some(&guidance));
    bench.model_beside(name, peer, 5, step)
}

pub fn t5(bench: &Bench) -> Result<()> {
    let config = t5_config(bench);
    let mut encoder = t5::T5EncoderModel::load(drawn(DType::BF16, &bench.device), &config)?;
    let ids = Tensor::arange(0, bench.size(512, 8) as u32, &bench.device)?.unsqueeze(0)?;
    bench.model("t5", 7, || encoder.forward(&ids))
}

/// Each token follows those of the prompt, and its logits are read.
pub fn llama(bench: &Bench) -> Result<()> {
    let (width, inner) = (bench.size(4096, 512), bench.size(14336, 256));
    let (layers, words, device) = (bench.size(32, 1), bench.size(128_256, 64), &bench.device);
    let counts = [
        ("llama.attention.head_count", width / 128),
        ("llama.attention.head_count_kv", width / 512),
        ("llama.block_count", layers),
        ("llama.embedding_length", width),
        ("llama.rope.dimension_count", 128),
    ];
    let whole: [(_, &[usize]); 3] =
        [("token_embd", &[words, width]), ("output", &[words, width]), ("output_norm", &[width])];
    let in_layer: [(_, &[usize]); 9] = [
        ("attn_q", &[width, width]),
        ("attn_k", &[width / 4, width]),
        ("attn_v", &[width / 4, width]),
        ("attn_output", &[width, width]),
        ("attn_norm", &[width]),
        ("ffn_gate", &[inner, width]),
        ("ffn_up", &[inner, width]),
        ("ffn_down", &[width, inner]),
        ("ffn_norm", &[width]),
    ];
    let mut entries = Vec::from(whole.map(|(name, dims)| (format!("{name}.weight"), dims.to_vec())));
    for layer in 0..layers {
        entries.extend(in_layer.map(|(name, dims)| (format!("blk.{layer}.{name}.weight"), dims.to_vec())));
    }
    let mut file = Cursor::new(gguf(&counts, &entries));
    let mut model = quantized_llama::ModelWeights::from_gguf(Content::read(&mut file)?, &mut file, device)?;
    let mut position = bench.size(512, 8);
    let prompt = Tensor::arange(0, position as u32, device)?.unsqueeze(0)?;
    bench.model("llama_prompt", 7, || model.forward(&prompt, 0))?;
    bench.model("llama_token", 31, || {
        position += 1;
        model.forward(&Tensor::new(&[[7u32]], device)?, position - 1)?.to_device(&Device::Cpu)
    })
}
