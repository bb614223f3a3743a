#!/usr/bin/env python3
"""Writes tests/data/video: what diffusers makes, in f64, of small Wan and Qwen-Image VAEs whose weights are drawn.

The tests draw the same weights and inputs, so only names, shapes and results are stored. The folder `small` is a whole
model with its inputs and results, for the tests of the command and the adapters.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file

FOLDER = Path(__file__).parent.parent / "tests/data/video"
WAN22 = {"z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
# A class, a config, and the shapes of a latent and of a clip.
MODELS: dict[str, tuple[str, dict[str, Any], list[int], list[int]]] = {
    "wan21": ("AutoencoderKLWan", {"num_res_blocks": 2}, [1, 16, 4, 2, 3], [1, 3, 13, 16, 24]),
    "wan22": ("AutoencoderKLWan", WAN22, [1, 48, 3, 1, 2], [1, 3, 9, 32, 48]),
    "qwen21": ("AutoencoderKLQwenImage21", {"base_dim": 4, "decoder_base_dim": 6}, [2, 64, 1, 2, 3], [2, 4, 1, 32, 48]),
}


def drawn(seed: int, shape: list[int]) -> torch.Tensor:
    """The values of the suite's `Seeded`."""
    z = np.uint64(seed) + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return torch.from_numpy(((z ^ (z >> np.uint64(31))) >> np.uint64(40)) / 2**23 - 1).reshape(shape)


def weight(seed: int, name: str, shape: list[int]) -> torch.Tensor:
    inputs = math.prod(shape[1:])
    if inputs > 1:
        return drawn(seed, shape) * (0.25 if "conv_out" in name else 1.5) / math.sqrt(inputs)
    return drawn(seed, shape) / 4 + name.endswith("gamma")


def original_name(name: str, nested: bool, blocks: int) -> str:
    """`blocks` is the number of resnets in a level of the encoder."""

    def block(match: re.Match[str]) -> str:
        way, level = match[1], int(match[2])
        index = int(match[3]) if match[3] else blocks + (way == "up")
        return f"{way}samples.{level}.{way}samples.{index}" if nested else f"upsamples.{(blocks + 2) * level + index}"

    name = re.sub(r"(up|down)_blocks\.(\d)\.(?:resnets\.(\d)|(?:up|down)sampler(?:s\.0)?)", block, name)
    name = re.sub(r"mid_block\.resnets\.(\d)", lambda match: f"middle.{2 * int(match[1])}", name)
    parts = {"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}
    parts |= {"quant_conv": "conv1", "post_quant_conv": "conv2", "conv_in": "conv1", "conv_shortcut": "shortcut"}
    parts |= {"norm_out": "head.0", "conv_out": "head.2", "down_blocks": "downsamples"}
    return ".".join(parts.get(part, part) for part in name.replace("mid_block.attentions.0", "middle.1").split("."))


def write(name: str, kind: str, config: dict[str, Any], latent: list[int], clip: list[int]) -> None:
    config = {"base_dim": 8, "num_res_blocks": 1} | config
    model = getattr(diffusers, kind)(**config).double().eval()
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    model.load_state_dict({key: weight(seed, key, shape) for seed, (key, shape) in enumerate(shapes.items())})
    originals = [original_name(key, model.config.is_residual, config["num_res_blocks"]) for key in shapes]
    if not model.config.is_residual:
        back = convert_wan_vae_to_diffusers(dict(zip(originals, shapes, strict=True)))
        assert all(key == value for key, value in back.items()), "diffusers reads these names otherwise"

    source, pixels = drawn(1001, latent), drawn(1002, clip)
    results = {"decoded": model.decode(source).sample, "encoded": model.encode(pixels).latent_dist.mode()}
    if latent[2] > 1:
        assert torch.allclose(model.decode(source[:, :, :1]).sample, results["decoded"][:, :, :1]), "it is not causal"
    assert results["decoded"].abs().max() < 1, "diffusers clamped it"
    save_file({key: value.float().contiguous() for key, value in results.items()}, FOLDER / f"{name}.safetensors")
    tensors = [[key, original, shape] for (key, shape), original in zip(shapes.items(), originals, strict=True)]
    case = {"config": config | {"_class_name": kind}, "latent": latent, "clip": clip, "tensors": tensors}
    (FOLDER / f"{name}.json").write_text(json.dumps(case, separators=(",", ":")) + "\n")


def write_small() -> None:
    model = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 2, 2, 2], num_res_blocks=1).double().eval()
    shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
    halves = {key: weight(seed, key, shape).half() for seed, (key, shape) in enumerate(shapes.items())}
    model.load_state_dict(halves)
    model.save_config(FOLDER / "small")
    save_file(halves, FOLDER / "small/diffusion_pytorch_model.safetensors")
    latent = drawn(1001, [1, 16, 2, 1, 2])
    clip = model.decode(latent).sample
    assert clip.abs().max() < 1, "diffusers clamped it"
    for name, value in {"latent": latent, "image": clip, "encoded": model.encode(clip).latent_dist.mode()}.items():
        save_file({name: value.float().contiguous()}, FOLDER / f"small.{name}.safetensors")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    FOLDER.mkdir(exist_ok=True)
    for entry in MODELS.items():
        write(entry[0], *entry[1])
    write_small()
