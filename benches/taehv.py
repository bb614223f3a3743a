"""TAEHV's decoder in PyTorch, which diffusers lacks. It is the benchmark's peer, and the reference of the tests."""

import math
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

# The position of each level's first block.
LEVELS = 3, 9, 15


def shapes(channels: int, patch: int, widths: tuple[int, ...] = (256, 128, 64, 64)) -> dict[str, list[int]]:
    """Every stored 1x1 doubles time, so the first has too many outputs for Wan."""
    convs = {"1": (widths[0], channels), "22": (3 * patch**2, widths[3])}
    tensors = {}
    for first, width, after in zip(LEVELS, widths, widths[1:]):
        for block in range(first, first + 3):
            convs |= {f"{block}.conv.{place}": (width, width if place else 2 * width) for place in (0, 2, 4)}
        tensors[f"decoder.{first + 4}.conv.weight"] = [2 * width, width, 1, 1]
        tensors[f"decoder.{first + 5}.weight"] = [after, width, 3, 3]
    for module, (outputs, inputs) in convs.items():
        tensors |= {f"decoder.{module}.weight": [outputs, inputs, 3, 3], f"decoder.{module}.bias": [outputs]}
    return tensors


def decode(tensors: dict[str, Tensor], latent: Tensor, growths: tuple[int, ...] = (1, 2, 2), patch: int = 1) -> Tensor:
    """One clip from -1 to 1. All its frames go through together, as a batch."""

    def conv(x: Tensor, module: str) -> Tensor:
        weight, bias = tensors[f"decoder.{module}.weight"], tensors.get(f"decoder.{module}.bias")
        return functional.conv2d(x, weight, bias, padding=1)

    x = conv(torch.tanh(latent[0].transpose(0, 1) / 3) * 3, "1").relu()
    for first, growth in zip(LEVELS, growths):
        for block in range(first, first + 3):
            hidden = torch.cat([x, torch.cat([torch.zeros_like(x[:1]), x[:-1]])], 1)
            for place in 0, 2:
                hidden = conv(hidden, f"{block}.conv.{place}").relu()
            x = (x + conv(hidden, f"{block}.conv.4")).relu()
        x = functional.interpolate(x, scale_factor=2)
        grow = tensors[f"decoder.{first + 4}.conv.weight"][-growth * x.shape[1] :]
        x = conv(functional.conv2d(x, grow).reshape(-1, *x.shape[1:]), str(first + 5))
    frames = functional.pixel_shuffle(conv(x.relu(), "22"), patch)[math.prod(growths) - 1 :]
    return frames.transpose(0, 1)[None] * 2 - 1


class Decoder(nn.Module):
    """The one for Wan 2.1, with the methods of diffusers that the benchmark calls. Its values are not set."""

    def __init__(self) -> None:
        super().__init__()
        self.names = shapes(16, 1)
        self.values = nn.ParameterList(torch.empty(shape) for shape in self.names.values())

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.values))

    def decode(self, latent: Tensor) -> SimpleNamespace:
        return SimpleNamespace(sample=decode(self.tensors(), latent))

    def save_pretrained(self, folder: Path) -> None:
        folder.mkdir()
        save_file(self.tensors(), folder / "taew2_1.safetensors")
