#!/usr/bin/env python3
"""Writes tests/data/families.*: small LTX-2, MiniMax H3 and TAEHV models, and their results.

No weights are stored. Each tensor is a recipe, which tests/suite/families draws from the same random numbers. The
results are those of diffusers and benches/taehv.py in f64, and comfy-kitchen widens the int8 weights. Only evenly
spaced samples of each are kept.

    PYTHONPATH=benches scripts/make_family_cases.py        needs torch, diffusers 0.43, comfy-kitchen
"""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import taehv
import torch
from comfy_kitchen.backends.eager.quantization import dequantize_int8_convrot_weight
from safetensors.torch import save_file
from torch import Tensor, nn

DATA = Path(__file__).resolve().parent.parent / "tests/data"
MOST_VALUES = 6000
Tensors = dict[str, Tensor]
Shapes = dict[str, list[int]]
Json = dict[str, Any]


def uniform(seed: int, shape: list[int]) -> Tensor:
    """`Seeded::values` of tests/suite/support."""
    z = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy(((z ^ (z >> np.uint64(31))) >> np.uint64(40)) / 2**23 - 1).view(shape)


class Case:
    """A tensor is `centre + spread * uniform(its place in the list)`, and a spread of 127 makes it int8."""

    def __init__(self, shapes: Shapes, source: list[int], coded: str = "$^", **facts: object) -> None:
        self.recipes = [[name, shape, *self.spread(name, shape, coded)] for name, shape in shapes.items()]
        self.facts = {"input": source, **facts}
        self.input = uniform(len(shapes), source) * 2
        self.tensors: Tensors = {}
        for seed, (name, shape) in enumerate(shapes.items()):
            centre, spread = self.spread(name, shape, coded)
            values = centre + spread * uniform(seed, shape)
            self.tensors[name] = values.trunc() if spread == 127 else values

    @staticmethod
    def spread(name: str, shape: list[int], coded: str) -> tuple[float, float]:
        if name.endswith("weight_scale"):
            return 0.001, 0.0005
        if re.search(coded, name):
            return 0, 127
        if len(shape) > 1:
            return 0, round(math.sqrt(3 / math.prod(shape[1:])), 3)
        return (1, 0.4) if re.search("weight$|std|scale", name) else (0, 0.2)


CASES: dict[str, tuple[Case, Tensor]] = {}


def shapes_of(model: nn.Module, keep: str, rename: Callable[[str], str] = str) -> Shapes:
    return {rename(name): list(value.shape) for name, value in model.state_dict().items() if re.match(keep, name)}


def renaming(*rules: tuple[str, Any]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return rename


def loaded(model: nn.Module, tensors: Tensors) -> nn.Module:
    assert not model.double().load_state_dict(tensors, strict=False).unexpected_keys
    return model.eval()


def unscaled(latent: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return latent * std.view(-1, 1, 1, 1) + mean.view(-1, 1, 1, 1)


def ltx() -> None:
    """Every input of a decoder is in the sampler's range. An encoder's result is in the VAE's."""
    common = dict(
        block_out_channels=(8, 16, 16, 16), layers_per_block=(1, 0, 0, 0, 1), latent_channels=8, decoder_causal=False
    )
    first = diffusers.AutoencoderKLLTX2Video(
        **common, decoder_block_out_channels=(16, 32, 64), decoder_layers_per_block=(1,) * 4
    )
    later = diffusers.AutoencoderKLLTX2Video(
        **common,
        decoder_block_out_channels=(16, 32, 32, 64),
        decoder_layers_per_block=(1, 2, 1, 1, 1),
        decoder_spatio_temporal_scaling=True,
        decoder_inject_noise=False,
        upsample_factor=(2, 2, 1, 2),
        upsample_residual=False,
        upsample_type=("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        decoder_spatial_padding_mode="zeros",
    )
    original = renaming(
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"up_blocks.#{2 * int(m[1]) + 1}"),
        (r"up_blocks\.(\d)", lambda m: f"up_blocks.{2 * int(m[1]) + 2}"),
        ("decoder.mid_block", "decoder.up_blocks.0"),
        (r"down_blocks\.(\d)\.downsamplers\.0", lambda m: f"down_blocks.#{2 * int(m[1]) + 1}"),
        (r"down_blocks\.(\d)", lambda m: f"down_blocks.{2 * int(m[1])}"),
        ("encoder.mid_block", "encoder.down_blocks.8"),
        ("#", ""),
        ("resnets", "res_blocks"),
        (r"latents_(\w+)", r"per_channel_statistics.\1-of-means"),
        ("^", "vae."),
    )

    def blocks(*items: tuple[str, int]) -> list[Any]:
        return [[name, {"num_layers" if name == "res_x" else "multiplier": count}] for name, count in items]

    vae = dict(
        dims=3,
        latent_channels=8,
        norm_layer="pixel_norm",
        patch_size=4,
        latent_log_var="uniform",
        spatial_padding_mode="zeros",
        causal_decoder=False,
        timestep_conditioning=False,
        encoder_blocks=blocks(
            ("res_x", 1),
            ("compress_space_res", 1),
            ("res_x", 0),
            ("compress_time_res", 2),
            ("res_x", 0),
            ("compress_all_res", 1),
            ("res_x", 0),
            ("compress_all_res", 1),
            ("res_x", 1),
        ),
        decoder_blocks=blocks(
            ("res_x", 1),
            ("compress_space", 2),
            ("res_x", 2),
            ("compress_time", 2),
            ("res_x", 1),
            ("compress_all", 1),
            ("res_x", 1),
            ("compress_all", 2),
            ("res_x", 1),
        ),
    )
    single = {"metadata": {"config": json.dumps({"vae": vae})}}
    for name, model, rename, facts, source in (
        ("ltx20", first, str, {"config": json.loads(first.to_json_string())}, [1, 8, 2, 2, 3]),
        ("ltx23", later, original, single, [1, 8, 3, 1, 2]),
        ("ltx20-encoder", first, str, {"config": json.loads(first.to_json_string())}, [1, 3, 9, 32, 64]),
        ("ltx23-encoder", later, original, single, [1, 3, 17, 32, 32]),
    ):
        keep = "encoder|latents" if source[1] == 3 else "decoder|latents"
        case = Case(shapes_of(model, keep, rename), source, **facts)
        model = loaded(model, {own: case.tensors[rename(own)] for own in shapes_of(model, keep)})
        if source[1] == 3:
            CASES[name] = case, model.encode(case.input).latent_dist.mode()
        else:
            CASES[name] = case, model.decode(unscaled(case.input, model.latents_mean, model.latents_std)).sample


def h3_pixels(model: Any, latent: Tensor) -> Tensor:
    """diffusers takes neither one latent frame nor two. ComfyUI repeats the last, and cuts the frames."""
    frames = latent.shape[2]
    latent = latent[:, :, torch.arange(max(frames, {1: 5, 2: 7}.get(frames, 0))).clamp(max=frames - 1)]
    pixels = (
        model._decode_clip(latent)[:, :, 3:4]
        if frames == 1
        else model.decode(latent).sample[:, :, : 5 if frames == 2 else None]
    )
    return unscaled(pixels, torch.tensor((0.485, 0.456, 0.406)), torch.tensor((0.229, 0.224, 0.225))) * 2 - 1


def h3() -> None:
    def model_of(width: int, **config: object) -> nn.Module:
        return diffusers.AutoencoderKLMiniMaxH3(
            block_out_channels=(4,) * 6,
            norm_num_groups=4,
            decoder_num_layers=2,
            decoder_num_attention_heads=2,
            decoder_attention_head_dim=width,
            **config,
        )

    mean, std = torch.arange(24) / 32 - 0.25, 1 + torch.arange(24) / 16
    model = model_of(16, latents_mean=mean.tolist(), latents_std=std.tolist())
    for name, source in ("h3", [1, 24, 9, 1, 18]), ("h3-column", [2, 24, 1, 29, 1]):
        case = Case(shapes_of(model, "decoder|post"), source, config=json.loads(model.to_json_string()))
        CASES[name] = case, h3_pixels(loaded(model, case.tensors), unscaled(case.input, mean, std))

    model = model_of(64)
    comfy = renaming(
        ("proj_in", "x_embedder"), ("to_[qkv]", "to_qkv"), ("to_out.0", "to_out"), ("net.0.proj", "w1"), ("net.2", "w2")
    )
    shapes = {
        name: [3 * shape[0], *shape[1:]] if "qkv" in name else shape
        for name, shape in shapes_of(model, "decoder|post", comfy).items()
    }
    shapes |= {"decoder.mask_token": [1, 1, 128], "latents_mean": [24], "latents_std": [24]}
    coded = [name.removesuffix("weight") for name, shape in shapes.items() if "blocks" in name and len(shape) == 2]
    marks = {
        module + "comfy_quant": {"format": "int8_tensorwise", "convrot": True}
        | ({} if "w2" in module else {"convrot_groupsize": 64})
        for module in coded
    }
    scales = {module + "weight_scale": [shapes[module + "weight"][0], 1] for module in coded}
    for name, case in (
        ("h3-comfy", Case(shapes, [1, 24, 2, 2, 3])),
        ("h3-int8", Case(shapes | scales, [1, 24, 3, 2, 1], r"blocks.*(qkv|out|w\d)\.weight$", texts=marks)),
    ):
        tensors = dict(case.tensors)
        for module in coded if name == "h3-int8" else []:
            codes, scale = tensors[module + "weight"].to(torch.int8), tensors[module + "weight_scale"].float()
            tensors[module + "weight"] = dequantize_int8_convrot_weight(
                codes, scale, 256 if "w2" in module else 64
            ).double()
        own = {key: tensors[comfy(key)] for key in shapes_of(model, "decoder|post")}
        for key, value in own.items():
            if part := re.search(r"to_([qkv])\.", key):
                own[key] = value.unflatten(0, (2, 3, 64))[:, "qkv".index(part[1])].flatten(0, 1)
            elif "net.0" in key:
                own[key] = value.roll(len(value) // 2, 0)
        CASES[name] = (
            case,
            h3_pixels(loaded(model, own), unscaled(case.input, tensors["latents_mean"], tensors["latents_std"])),
        )


def previews() -> None:
    variants = ("taew21", 16, (1, 2, 2), 1), ("taew22", 48, (1, 2, 2), 2), ("taeltx", 128, (2, 2, 2), 4)
    for name, channels, growths, patch in variants:
        case = Case(taehv.shapes(channels, patch, (16, 8, 8, 8)), [1, channels, 3, 2, 3])
        CASES[name] = case, taehv.decode(case.tensors, case.input, growths, patch)


def main() -> None:
    torch.set_grad_enabled(False)
    for family in ltx, h3, previews:
        family()
    lines, samples = [], {}
    for name, (case, result) in CASES.items():
        # It shares no factor with any axis, so the samples fall on every channel, frame, row and column.
        stride = next(n for n in range(result.numel() // MOST_VALUES + 1, 10**6) if math.gcd(n, result.numel()) == 1)
        samples[name] = result.flatten()[::stride].float().contiguous()
        entry: Json = {**case.facts, "output": list(result.shape), "stride": stride, "tensors": case.recipes}
        lines.append(f'"{name}":{json.dumps(entry, separators=(",", ":"))}')
        print(f"{name}: {list(result.shape)}, deviation {result.std():.2f}")
    (DATA / "families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_file(samples, DATA / "families.safetensors")


if __name__ == "__main__":
    main()
