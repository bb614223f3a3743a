#!/usr/bin/env python3
"""Write small seeded pipelines, LoRAs for them, and diffusers' pictures from fixed noise into tests/data/pipelines.

Needs torch, diffusers, transformers and peft, and no GPU. Weights are rounded to f16, as they are stored, and every
picture is then computed in f32. The VAEs are those of tests/data.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from make_test_data import DATA, seed_weights
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

FOLDER = DATA / "pipelines"
PROMPT = "A  lighthouse's lamp at DUSK, 35mm! Café"
WORDS = ["light", "lamp", "at", "dusk", "fog"]
HEIGHT, WIDTH, STEPS = 24, 40, 3
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def seeded(model: nn.Module, seed: int) -> Any:
    seed_weights(model, seed)
    return model.float().eval()


def vae(name: str) -> diffusers.AutoencoderKL:
    model = diffusers.AutoencoderKL.from_config(diffusers.AutoencoderKL.load_config(DATA / name))
    model.load_state_dict(load_file(DATA / name / "diffusion_pytorch_model.safetensors"), strict=False)
    return model


def clip_vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Every byte, within a word and at its end, and merges that make a few words."""
    letters = sorted(ByteLevel.alphabet())
    spelt = [[*word[:-1], word[-1] + "</w>"] for word in WORDS]
    merges = list(dict.fromkeys(("".join(word[:end]), word[end]) for word in spelt for end in range(1, len(word))))
    tokens = [*letters, *(letter + "</w>" for letter in letters), *map("".join, merges)]
    return {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}, merges


def clip_tokenizer(pad: str = "<|endoftext|>") -> transformers.CLIPTokenizer:
    vocabulary, merges = clip_vocabulary()
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad, model_max_length=77)


def t5_tokenizer() -> transformers.T5Tokenizer:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *sorted(set(PROMPT) - {" ", "é"})]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512)


def save_as_published(folder: Path, pad: str) -> None:
    """The Hub's pipelines have a vocabulary and merges, where transformers now saves a tokenizer.json."""
    vocabulary, merges = clip_vocabulary()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(vocabulary, ensure_ascii=False), encoding="utf-8")
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": pad}))


def clip(seed: int, projected: bool = False) -> Any:
    config = transformers.CLIPTextConfig(
        vocab_size=len(clip_vocabulary()[0]),
        hidden_size=16,
        intermediate_size=32,
        projection_dim=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        hidden_act="gelu" if projected else "quick_gelu",
        bos_token_id=0,
        eos_token_id=2,
    )
    return seeded((transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config), seed)


def unet(seed: int, attends: list[bool], **settings: Any) -> diffusers.UNet2DConditionModel:
    kinds = ["CrossAttn" * attention + "{}Block2D" for attention in attends]
    model = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=[kind.format("Down") for kind in kinds],
        up_block_types=[kind.format("Up") for kind in reversed(kinds)],
        layers_per_block=1,
        norm_num_groups=2,
        **settings,
    )
    return seeded(model, seed)


def sd15() -> Any:
    model = unet(2, [True, False, False], block_out_channels=[8, 16, 16], cross_attention_dim=16, attention_head_dim=1)
    scheduler = diffusers.EulerDiscreteScheduler(**BETAS)
    parts = (vae("sd"), clip(1), clip_tokenizer(), model, scheduler)
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def sdxl() -> Any:
    model = unet(
        5,
        [False, True],
        block_out_channels=[8, 16],
        cross_attention_dim=32,
        attention_head_dim=[1, 2],
        transformer_layers_per_block=[1, 2],
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    scheduler = diffusers.EulerDiscreteScheduler(**BETAS, timestep_spacing="leading")
    text = (clip(3), clip(4, projected=True), clip_tokenizer(), clip_tokenizer("!"))
    return diffusers.StableDiffusionXLPipeline(vae("sd"), *text, model, scheduler, add_watermarker=False)


def flux() -> Any:
    tokenizer = t5_tokenizer()
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": len(tokenizer)}
    t5 = seeded(transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")), 7)
    model = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return diffusers.FluxPipeline(scheduler, vae("flux"), clip(6), clip_tokenizer(), t5, tokenizer, seeded(model, 8))


def schnell() -> Any:
    """The same weights, with no guidance and an even schedule."""
    pipeline = flux()
    unguided = diffusers.FluxTransformer2DModel.from_config(pipeline.transformer.config, guidance_embeds=False)
    unguided.load_state_dict(pipeline.transformer.state_dict(), strict=False)
    pipeline.transformer, pipeline.scheduler = unguided.eval(), diffusers.FlowMatchEulerDiscreteScheduler(shift=1.0)
    return pipeline


def save_pipeline(pipeline: Any, name: str) -> None:
    """Each family has its weights in another of the ways in which they are published."""
    options = {"sd15": {}, "sdxl": {"variant": "fp16"}, "flux": {"max_shard_size": "120KB"}}[name]
    pipeline.to(dtype=torch.float16).save_pretrained(FOLDER / name, **options)
    pipeline.to(dtype=torch.float32)
    pipeline.vae = vae("flux" if name == "flux" else "sd")
    shutil.rmtree(FOLDER / name / "vae")
    if name != "flux":
        save_as_published(
            *{"sd15": (FOLDER / "sd15/tokenizer", "<|endoftext|>"), "sdxl": (FOLDER / "sdxl/tokenizer_2", "!")}[name]
        )


def lora(models: dict[str, nn.Module], kohya: bool) -> dict[str, torch.Tensor]:
    """Rank 2 on every linear layer of attention, under kohya's names or PEFT's."""
    tensors: dict[str, torch.Tensor] = {}
    for prefix, model in models.items():
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and "attn" in name:
                down, up = (
                    0.2 * torch.randn(shape).half() for shape in ((2, layer.in_features), (layer.out_features, 2))
                )
                if kohya:
                    key = f"{prefix}_{name.replace('.', '_')}"
                    tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
                    tensors[f"{key}.alpha"] = torch.tensor(3.0)
                else:
                    tensors |= {f"{prefix}.{name}.lora_A.weight": down, f"{prefix}.{name}.lora_B.weight": up}
    return tensors


@torch.no_grad()
def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    torch.manual_seed(0)
    pictures = {}
    for name, pipeline in {"sd15": sd15(), "sdxl": sdxl(), "flux": flux()}.items():
        save_pipeline(pipeline, name)
        noise = torch.randn(1, pipeline.vae.config.latent_channels, HEIGHT // 4, WIDTH // 4)
        save_file({"noise": noise}, FOLDER / f"{name}.noise.safetensors")
        start = pipeline._pack_latents(noise, *noise.shape) if name == "flux" else noise
        request = {
            "height": HEIGHT,
            "width": WIDTH,
            "num_inference_steps": STEPS,
            "latents": start,
            "output_type": "pt",
        }
        pictures[name] = pipeline(PROMPT, **request).images
        if name == "sd15":
            pictures["sd15-negative"] = pipeline(PROMPT, negative_prompt="fog", guidance_scale=3.0, **request).images
            settings = {"prediction_type": "v_prediction", "timestep_spacing": "trailing"}
            pipeline.scheduler = diffusers.EulerDiscreteScheduler(**BETAS, **settings)
            pictures["sd15-velocity"] = pipeline(PROMPT * 4, guidance_scale=1.0, **request).images
            continue
        if name == "sdxl":
            tensors = lora({"lora_unet": pipeline.unet, "lora_te2": pipeline.text_encoder_2}, kohya=True)
        else:
            tensors = lora({"transformer": pipeline.transformer}, kohya=False)
        save_file(tensors, FOLDER / f"{name}.lora.safetensors")
        pipeline.load_lora_weights(tensors, adapter_name="seeded")
        pipeline.set_adapters("seeded", 0.75)
        pictures[f"{name}-lora"] = pipeline(PROMPT, **request).images
        if name == "flux":
            pictures["schnell"] = schnell()(PROMPT, **request | {"num_inference_steps": 4}).images
    save_file(
        {key: (2 * picture - 1).contiguous() for key, picture in pictures.items()}, FOLDER / "pictures.safetensors"
    )


if __name__ == "__main__":
    main()
