//! fp8 files, GGUF files and LoRAs through Candle's own loaders and models, against torch and diffusers.

use std::collections::HashMap;
use std::path::PathBuf;

use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Module, Result, Tensor, safetensors};
use candle_nn::VarBuilder;
use candle_transformers::models::flux::{self, WithForward};
use candle_transformers::models::stable_diffusion::unet_2d::{
    BlockConfig, UNet2DConditionModel, UNet2DConditionModelConfig,
};
use candle_transformers::quantized_var_builder::VarBuilder as Gguf;
use roctane::{LoraTarget, Loras, WeightFile};

use crate::support::{assert_close, device, open, options, path, runtime, seeded, tolerance};

fn data(name: &str) -> PathBuf {
    path("tests/data/weights").join(name)
}

fn mapped(file: PathBuf, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
    // SAFETY: nothing writes to the file meanwhile.
    unsafe { VarBuilder::from_mmaped_safetensors(&[file], dtype, device) }
}

/// A file's bytes with `new` in the place of the first `old`.
fn edited(name: &str, old: &[u8], new: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = std::fs::read(data(name))?;
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..at + new.len()].copy_from_slice(new);
    Ok(bytes)
}

fn written(name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let file = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()));
    Ok(std::fs::write(&file, bytes).map(|()| file)?)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.err().expect("it is refused").to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn fp8_in_every_layout_has_the_values_that_torch_gives_it() -> Result<()> {
    let (file, device) = (data("fp8.safetensors"), &device());
    for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
        let buffered = VarBuilder::from_buffered_safetensors(std::fs::read(&file)?, dtype, device)?;
        for weights in [mapped(file.clone(), dtype, device)?, buffered] {
            for (name, widened) in safetensors::load(data("fp8-widened.safetensors"), &Device::Cpu)? {
                assert_close(&weights.get(widened.shape(), &name)?, &widened.to_dtype(dtype)?, 0.0);
            }
        }
    }
    Ok(())
}

#[test]
fn a_model_that_applies_the_scale_itself_gets_it_once() -> Result<()> {
    let widened = &safetensors::load(data("fp8-widened.safetensors"), &Device::Cpu)?["old.layer.weight"];
    for (dtype, scale_is_first) in [(DType::F32, false), (DType::F32, true), (DType::F8E4M3, false)] {
        let layer = mapped(data("fp8.safetensors"), DType::F32, &device())?.pp("old.layer");
        let early = scale_is_first.then(|| layer.get((), "scale_weight"));
        let weight = layer.to_dtype(dtype).get((16, 32), "weight")?.to_dtype(DType::F32)?;
        assert_close(&weight.broadcast_mul(&early.unwrap_or_else(|| layer.get((), "scale_weight"))?)?, widened, 0.0);
    }
    Ok(())
}

#[test]
fn a_layer_from_an_fp8_file_holds_one_byte_a_value() -> Result<()> {
    const SIDE: usize = 256;
    let (device, codes) = (open(options()), seeded(1, (SIDE, SIDE), &Device::Cpu)?.to_dtype(DType::F8E4M3)?);
    let file = written("layer.safetensors", &[])?;
    safetensors::save(&HashMap::from([("weight", codes.clone())]), &file)?;
    let x = seeded(2, (1, 40, SIDE), &device)?.to_dtype(DType::BF16)?;
    let expected = candle_nn::Linear::new(codes.to_device(&device)?.to_dtype(DType::BF16)?, None).forward(&x)?;
    let expected = expected.to_device(&Device::Cpu)?;

    let before = runtime(&device).memory().weights;
    let layer = candle_nn::linear_no_bias(SIDE, SIDE, mapped(file.clone(), DType::BF16, &device)?)?;
    assert_close(&layer.forward(&x)?, &expected, 0.0);
    assert_eq!(runtime(&device).memory().weights - before, SIDE * SIDE);
    Ok(std::fs::remove_file(file)?)
}

#[test]
fn a_lora_in_diffusers_names_gives_diffusers_step_of_flux_merged_or_beside_blocks() -> Result<()> {
    let config = flux::model::Config {
        in_channels: 32,
        vec_in_dim: 32,
        context_in_dim: 32,
        hidden_size: 32,
        num_heads: 2,
        depth: 1,
        depth_single_blocks: 1,
        axes_dim: vec![4, 6, 6],
        ..flux::model::Config::dev()
    };
    let (device, mut file) = (&device(), std::fs::File::open(data("flux.gguf"))?);
    let (content, mut floats) = (Content::read(&mut file)?, HashMap::new());
    for name in content.tensor_infos.keys() {
        floats.insert(name.clone(), content.tensor(&mut file, name, &Device::Cpu)?.dequantize(&Device::Cpu)?);
    }
    let step = safetensors::load(data("flux-step.safetensors"), device)?;
    let (time, guidance) = (Tensor::new(&[0.5f32], device)?, Tensor::new(&[0.25f32], device)?);
    let text_places = Tensor::zeros((1, 4, 3), DType::F32, device)?;

    for is_gguf in [false, true] {
        let mut loras = Loras::new();
        loras.add(WeightFile::open(data("flux-lora.safetensors"))?, 0.5)?;
        let model = loras.apply(LoraTarget::Denoiser, || -> Result<Box<dyn WithForward>> {
            Ok(match is_gguf {
                true => {
                    Box::new(flux::quantized_model::Flux::new(&config, Gguf::from_gguf(data("flux.gguf"), device)?)?)
                }
                false => Box::new(flux::model::Flux::new(
                    &config,
                    VarBuilder::from_tensors(floats.clone(), DType::F32, device),
                )?),
            })
        })?;
        assert_eq!(loras.unmatched(), [""; 0]);
        let [img, places, txt, pooled] = ["img", "places", "txt", "pooled"].map(|name| &step[name]);
        let result = model.forward(img, places, txt, &text_places, &time, pooled, Some(&guidance))?;
        assert_close(&result, &step["result"], if is_gguf { 1e-2 } else { tolerance(DType::F32) });
    }
    Ok(())
}

#[test]
fn kohyas_names_reach_the_unet_and_what_is_for_other_models_is_reported() -> Result<()> {
    let block = |(out_channels, use_cross_attn)| BlockConfig { out_channels, use_cross_attn, attention_head_dim: 1 };
    let config = UNet2DConditionModelConfig {
        blocks: [(32, None), (64, Some(1)), (64, Some(1))].map(block).into(),
        cross_attention_dim: 8,
        use_linear_projection: true,
        ..Default::default()
    };
    let unet = |config| UNet2DConditionModel::new(VarBuilder::zeros(DType::F16, &device()), 4, 4, false, config);
    let layers: [(_, &[usize], &[usize]); 5] = [
        ("unet_input_blocks_4_0_in_layers_2", &[2, 32, 3, 3], &[64, 2, 1, 1]),
        ("unet_input_blocks_5_1_transformer_blocks_0_attn2_to_k", &[2, 8], &[64, 2]),
        ("unet_mid_block_attentions_0_proj_in", &[2, 64, 1, 1], &[64, 2, 1, 1]),
        ("unet_output_blocks_2_2_conv", &[2, 64, 3, 3], &[64, 2, 1, 1]),
        ("te1_text_model_encoder_layers_0_mlp_fc1", &[2, 4], &[4, 2]),
    ];
    let (file, mut tensors, mut loras) = (written("kohya.safetensors", &[])?, HashMap::new(), Loras::new());
    for (layer, down, up) in layers {
        tensors.insert(format!("lora_{layer}.lora_down.weight"), seeded(1, down, &Device::Cpu)?);
        tensors.insert(format!("lora_{layer}.lora_up.weight"), seeded(2, up, &Device::Cpu)?);
    }
    safetensors::save(&tensors, &file)?;
    loras.add(WeightFile::open(&file)?, 1.0)?;
    std::fs::remove_file(file)?;
    loras.apply(LoraTarget::Denoiser, || unet(config.clone()))?;
    let left = loras.unmatched();
    assert!(left.len() == 2 && left.iter().all(|key| key.starts_with("lora_te")), "{left:?}");

    let other = UNet2DConditionModelConfig { cross_attention_dim: 16, ..config };
    let names = ["down_blocks.1.attentions.1.transformer_blocks.0.attn2.to_k.weight", "lora_unet_input_blocks_5_1"];
    assert_refused(loras.apply(LoraTarget::Denoiser, || unet(other)), &names);
    Ok(())
}

#[test]
fn a_lora_that_would_be_lost_or_scaled_is_refused() -> Result<()> {
    let (file, mut loras) = (written("lost.safetensors", &[])?, Loras::new());
    let [down, up] = [(2, 32), (16, 2)].map(|shape| seeded(1, shape, &Device::Cpu));
    safetensors::save(&HashMap::from([("old.layer.lora_A.weight", down?), ("old.layer.lora_B.weight", up?)]), &file)?;
    loras.add(WeightFile::open(&file)?, 1.0)?;
    std::fs::remove_file(file)?;
    let load = |weights: &VarBuilder| loras.apply(LoraTarget::Denoiser, || weights.get((16, 32), "old.layer.weight"));

    let variables = candle_nn::VarMap::new();
    assert_refused(
        load(&VarBuilder::from_varmap(&variables, DType::F32, &device())),
        &["`old.layer.weight`", "VarMap"],
    );
    let [first, second] = [(); 2].map(|()| mapped(data("fp8.safetensors"), DType::BF16, &device()).unwrap());
    first.get((), "old.layer.scale_weight")?;
    assert_refused(load(&first), &["`old.layer.weight`", "before its scale"]);
    load(&second)?;
    assert_eq!(loras.unmatched(), [""; 0]);
    Ok(())
}

#[test]
fn a_damaged_gguf_file_is_refused_with_the_tensors_name() -> Result<()> {
    let whole = std::fs::read(data("flux.gguf"))?;
    let cut = Gguf::from_gguf_buffer(&whole[..whole.len() - 40], &device());
    assert_refused(cut, &["`single_blocks.0.linear2.bias`", "remaining"]);

    let entry = |kind: u32| {
        [&b"txt_in.weight\x02\0\0\0"[..], &[32u64; 2].map(u64::to_le_bytes).concat(), &kind.to_le_bytes()].concat()
    };
    let unknown = Gguf::from_gguf_buffer(&edited("flux.gguf", &entry(2), &entry(77))?, &device());
    assert_refused(unknown, &["`txt_in.weight`", "77"]);
    Ok(())
}

#[test]
fn a_truncated_fp8_file_or_one_that_lacks_a_scale_is_refused_with_the_tensors_name() -> Result<()> {
    let buffered = |bytes| VarBuilder::from_buffered_safetensors(bytes, DType::BF16, &device());
    let whole = std::fs::read(data("fp8.safetensors"))?;
    let cut = written("cut.safetensors", &whole[..whole.len() - 1])?;
    for outcome in [buffered(whole[..whole.len() - 1].to_vec()), mapped(cut.clone(), DType::BF16, &device())] {
        assert_refused(outcome, &["is truncated at `", ".weight`"]);
    }
    let marked = buffered(edited("fp8.safetensors", b"old.layer.scale_weight", b"odd")?)?;
    assert_refused(marked.get((16, 32), "old.layer.weight"), &["`old.layer.weight`", "`old.scaled_fp8`"]);
    let listed = written("listed.safetensors", &edited("fp8.safetensors", b"new.weight_scale", b"odd")?)?;
    let outcome = mapped(listed.clone(), DType::BF16, &device())?.get((16, 32), "new.weight");
    assert_refused(outcome, &["`new.weight`", "its metadata"]);
    let bytes = std::fs::read(&listed)?;
    for outcome in [buffered(bytes.clone()), VarBuilder::from_slice_safetensors(&bytes, DType::BF16, &device())] {
        assert_refused(outcome, &["`new.weight`", "its metadata"]);
    }
    Ok([cut, listed].iter().try_for_each(std::fs::remove_file)?)
}
