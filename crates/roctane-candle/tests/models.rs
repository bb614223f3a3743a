//! Unmodified candle-transformers models against Candle's CPU device.

use std::io::Cursor;

use candle_core::quantized::{GgmlDType, QTensor, gguf_file};
use candle_core::{D, DType, Device, Module, Result, Tensor, safetensors};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, loss};
use candle_transformers::models::clip::text_model::{Activation, ClipTextConfig};
use candle_transformers::models::clip::vision_model::ClipVisionConfig;
use candle_transformers::models::clip::{ClipConfig, ClipModel};
use candle_transformers::models::quantized_llama::ModelWeights;
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::models::stable_diffusion::vae::{AutoEncoderKL, AutoEncoderKLConfig};
use roctane_candle::{Decoder, LatentRange, Model, Options, Precision};

use crate::support::{self, assert_agrees, assert_close, device, path, seeded, seeded_weights, tolerance};

const MINI_KL: &str = "crates/roctane-cli/demo/mini-kl";

fn mini_kl(dtype: DType, device: &Device) -> Result<AutoEncoderKL> {
    let file = path(MINI_KL).join("diffusion_pytorch_model.safetensors");
    // SAFETY: nothing writes to the repository's files.
    let weights = unsafe { VarBuilder::from_mmaped_safetensors(&[file], dtype, device) }?;
    let blocks = vec![32, 64, 64, 64];
    AutoEncoderKL::new(
        weights,
        3,
        3,
        AutoEncoderKLConfig { block_out_channels: blocks, norm_num_groups: 8, ..Default::default() },
    )
}

fn only_tensor(file: &str, device: &Device) -> Result<Tensor> {
    Ok(safetensors::load(path(file), device)?.into_values().next().unwrap())
}

fn photo(device: &Device) -> Result<Tensor> {
    only_tensor("crates/roctane-cli/demo/photo.latent.safetensors", device)
}

#[test]
fn the_vae_decodes_the_photo_as_the_cpu_and_diffusers_do() -> Result<()> {
    let decode = |dtype, device: &Device| mini_kl(dtype, device)?.decode(&photo(device)?.to_dtype(dtype)?);
    let on_cpu = decode(DType::F32, &Device::Cpu)?;
    let of_diffusers = only_tensor("tests/data/photo.expected.safetensors", &Device::Cpu)?;
    for dtype in [DType::F32, DType::BF16] {
        let image = decode(dtype, &device())?;
        assert_close(&image, &on_cpu, tolerance(dtype));
        assert_close(&image, &of_diffusers, tolerance(dtype));
    }
    Ok(())
}

#[test]
fn roctanes_decoder_tiles_candle_tensors_exactly_with_no_copy_through_the_host() -> Result<()> {
    let machine = roctane_sim::Machine::new(["gfx1100".parse().unwrap()]);
    let device = support::open(support::options().machine(&machine).device("rocm:0".parse()?).memory_budget(3 << 20));
    let latent = photo(&device)?.narrow(2, 8, 12)?.narrow(3, 8, 12)?;
    let decoder =
        Decoder::load(&device, &Model::open(path(MINI_KL)).unwrap(), Options::new().precision(Precision::F32))?;

    device.synchronize()?;
    let before = machine.counts();
    let (image, report) = decoder.decode(&latent, LatentRange::Vae)?;
    let after = machine.counts();
    assert!(report.tiles > 1 && report.peak_bytes <= 3 << 20, "{report:?}");
    let copied = after.downloads.bytes + after.uploads.bytes - before.downloads.bytes - before.uploads.bytes;
    assert!(copied < 4 * latent.elem_count() as u64, "{copied} bytes were copied");
    assert_close(&image, &mini_kl(DType::F32, &Device::Cpu)?.decode(&latent.to_device(&Device::Cpu)?)?, 1e-4);

    let error = decoder.forward(&latent.narrow(1, 0, 3)?).unwrap_err();
    assert!(error.to_string().contains("3 channels"), "{error}");
    Ok(())
}

#[test]
fn a_unet_denoises_as_on_the_cpu() {
    let block = |out_channels, use_cross_attn| BlockConfig { out_channels, use_cross_attn, attention_head_dim: 2 };
    let config = UNet2DConditionModelConfig {
        blocks: vec![block(32, Some(1)), block(64, None)],
        layers_per_block: 1,
        cross_attention_dim: 24,
        ..Default::default()
    };
    for dtype in [DType::F32, DType::BF16] {
        assert_agrees(tolerance(dtype), |device| {
            let dtype = if device.is_cpu() { DType::F32 } else { dtype };
            let unet = UNet2DConditionModel::new(seeded_weights(dtype, device), 4, 4, false, config.clone())?;
            let (latents, text) = (seeded(1, (2, 4, 10, 12), device)?, seeded(2, (2, 7, 24), device)?);
            unet.forward(&latents.to_dtype(dtype)?, 3.0, &text.to_dtype(dtype)?)
        });
    }
}

#[test]
fn clip_embeds_images_and_text_as_on_the_cpu() {
    let (embed_dim, intermediate_size, num_hidden_layers, num_attention_heads, projection_dim) = (32, 48, 2, 4, 24);
    let text_config = ClipTextConfig {
        vocab_size: 50,
        embed_dim,
        activation: Activation::QuickGelu,
        intermediate_size,
        max_position_embeddings: 16,
        pad_with: None,
        num_hidden_layers,
        num_attention_heads,
        projection_dim,
    };
    let vision_config = ClipVisionConfig {
        embed_dim,
        activation: Activation::QuickGelu,
        intermediate_size,
        num_hidden_layers,
        num_attention_heads,
        projection_dim,
        num_channels: 3,
        image_size: 32,
        patch_size: 8,
    };
    let config = ClipConfig { text_config, vision_config, logit_scale_init_value: 2.0, image_size: 32 };
    assert_agrees(1e-4, |device| {
        let clip = ClipModel::new(seeded_weights(DType::F32, device), &config)?;
        let ids = Tensor::new(&[[3u32, 7, 11, 49, 0, 0], [5, 1, 20, 21, 8, 49]], device)?;
        Tensor::cat(&[clip.get_image_features(&seeded(1, (2, 3, 32, 32), device)?)?, clip.get_text_features(&ids)?], 0)
    });
}

/// A GGUF file of two layers in mixed block formats, or with the values of those blocks as f32.
fn llama_file(expanded: bool) -> Result<Vec<u8>> {
    use GgmlDType::*;
    let weights = seeded_weights(DType::F32, &Device::Cpu);
    let mut wanted = vec![("token_embd".into(), 64, Q8_0), ("output".into(), 64, Q6K), ("output_norm".into(), 0, F32)];
    for layer in 0..2 {
        let parts = [("attn_q", 256, Q4K), ("attn_k", 128, Q4_0), ("attn_v", 128, Q6K), ("attn_output", 256, Q5K)];
        let more = [
            ("ffn_gate", 256, Q4K),
            ("ffn_up", 256, Q3K),
            ("ffn_down", 256, Q5_1),
            ("attn_norm", 0, F32),
            ("ffn_norm", 0, F32),
        ];
        wanted.extend(
            parts.iter().chain(&more).map(|&(part, lines, dtype)| (format!("blk.{layer}.{part}"), lines, dtype)),
        );
    }
    let make = |(name, lines, dtype): (String, usize, GgmlDType)| {
        let (name, shape) = (name + ".weight", if lines == 0 { vec![256] } else { vec![lines, 256] });
        let blocks = QTensor::quantize(&weights.get(shape, &name)?, dtype)?;
        Ok((name, if expanded { QTensor::quantize(&blocks.dequantize(&Device::Cpu)?, F32)? } else { blocks }))
    };
    let tensors = wanted.into_iter().map(make).collect::<Result<Vec<_>>>()?;
    let count = gguf_file::Value::U32;
    let metadata = [
        ("llama.attention.head_count", &count(4)),
        ("llama.attention.head_count_kv", &count(2)),
        ("llama.attention.layer_norm_rms_epsilon", &gguf_file::Value::F32(1e-5)),
        ("llama.block_count", &count(2)),
        ("llama.embedding_length", &count(256)),
        ("llama.rope.dimension_count", &count(64)),
    ];
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(&mut file, &metadata, &Vec::from_iter(tensors.iter().map(|(name, blocks)| (&name[..], blocks))))?;
    Ok(file.into_inner())
}

#[test]
fn a_quantized_llama_predicts_as_on_the_cpu() -> Result<()> {
    let logits = |file: &[u8], device: &Device, prompt: u32| {
        let mut file = Cursor::new(file);
        let mut llama = ModelWeights::from_gguf(gguf_file::Content::read(&mut file)?, &mut file, device)?;
        let first = llama.forward(&Tensor::arange(0, prompt, device)?.unsqueeze(0)?, 0)?;
        Tensor::cat(&[first, llama.forward(&Tensor::new(&[[9u32]], device)?, prompt as usize)?], 0)
    };
    let (blocks, floats) = (llama_file(false)?, llama_file(true)?);
    // The CPU rounds rows to 8 bits before it multiplies blocks, so its product with their values is the exact one.
    for (prompt, exactness) in [(5, DType::F32), (40, DType::BF16)] {
        let actual = logits(&blocks, &device(), prompt)?;
        assert_close(&actual, &logits(&floats, &Device::Cpu, prompt)?, tolerance(exactness));
        assert_close(&actual, &logits(&blocks, &Device::Cpu, prompt)?, tolerance(DType::BF16));
    }
    Ok(())
}

/// The loss at each step of teaching a small network which half of an image is brighter.
fn train(device: &Device) -> Result<Tensor> {
    let mut variables = VarMap::new();
    let weights = VarBuilder::from_varmap(&variables, DType::F32, device);
    let padded = candle_nn::Conv2dConfig { padding: 1, ..Default::default() };
    let conv = candle_nn::conv2d(2, 8, 3, padded, weights.pp("conv"))?;
    let norm = candle_nn::group_norm(2, 8, 1e-5, weights.pp("norm"))?;
    let head = candle_nn::linear(8 * 3 * 3, 2, weights.pp("head"))?;
    let shapes: Vec<_> =
        variables.data().lock().unwrap().iter().map(|(name, v)| (name.clone(), v.shape().clone())).collect();
    for (name, shape) in shapes {
        variables.set_one(&name, seeded_weights(DType::F32, device).get(shape, &name)?)?;
    }

    let images = seeded(1, (16, 2, 6, 6), device)?;
    let labels = images.sum((1, 3))?.reshape((16, 2, 3))?.sum(2)?.argmax(D::Minus1)?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.01)?;
    let step = |_| {
        let logits = images.apply(&conv)?.apply(&norm)?.silu()?.avg_pool2d(2)?.flatten_from(1)?.apply(&head)?;
        let loss = loss::cross_entropy(&logits, &labels)?;
        optimizer.backward_step(&loss).map(|()| loss.detach())
    };
    Tensor::stack(&(0..20).map(step).collect::<Result<Vec<_>>>()?, 0)
}

#[test]
fn a_small_network_trains_as_on_the_cpu() -> Result<()> {
    let losses = train(&device())?;
    assert_close(&losses, &train(&Device::Cpu)?, 1e-3);
    let losses = losses.to_vec1::<f32>()?;
    assert!(losses[19] < losses[0] / 5.0, "{losses:?}");
    Ok(())
}
