"""RRDBNet x4 in PyTorch, and its comparison with Roctane's upscaler."""

import json
import subprocess
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_baseline as baseline
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch_baseline import Timing

SIDE = 512


class Esrgan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        dense = [(64, 32), (96, 32), (128, 32), (160, 32), (192, 64)]
        self.body = nn.ModuleList(conv(*channels) for channels in dense * 3 * 23)
        self.first, self.last, self.tail = conv(3, 64), conv(64, 3), nn.ModuleList(conv(64, 64) for _ in range(4))

    def dense_block(self, x: Tensor, convs: list[nn.Module]) -> Tensor:
        parts = [x]
        for conv in convs[:4]:
            parts.append(F.leaky_relu(conv(torch.cat(parts, 1) if len(parts) > 1 else x), 0.2, inplace=True))
        return convs[4](torch.cat(parts, 1)) * 0.2 + x

    def forward(self, image: Tensor) -> Tensor:
        x = features = self.first(image)
        body = list(self.body)
        for block in range(0, len(body), 15):
            y = x
            for start in range(block, block + 15, 5):
                y = self.dense_block(y, body[start : start + 5])
            x = y * 0.2 + x
        x = features + self.tail[0](x)
        for conv in self.tail[1:3]:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2)), 0.2, inplace=True)
        return self.last(F.leaky_relu(self.tail[3](x), 0.2, inplace=True))


def saved(path: Path) -> Esrgan:
    """A seeded model in f16, whose weights are also written under Real-ESRGAN's names."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Esrgan().requires_grad_(False)
    dense = [f"body.{block}.rdb{part}.conv{conv}" for block in range(23) for part in (1, 2, 3) for conv in range(1, 6)]
    names = ["conv_first", *dense, "conv_body", "conv_up1", "conv_up2", "conv_hr", "conv_last"]
    tensors: dict[str, torch.Tensor] = {}
    for name, conv in zip(names, [model.first, *model.body, *model.tail, model.last], strict=True):
        # Each block makes its input 1.2 times larger, which the trunk's last layer takes back.
        gain = 1.2**-23 if name == "conv_body" else 1.0
        weight, bias = conv.parameters()
        weight.normal_(std=gain * weight[0].numel() ** -0.5)
        tensors |= {f"{name}.weight": weight.half().cpu(), f"{name}.bias": bias.half().cpu()}
    save_file(tensors, path)
    return model.half()


def compare(command: str, folder: Path, runs: int) -> tuple[Timing, int, Timing | None, float]:
    """Roctane's timing and tiles, eager PyTorch's timing, and the relative error between their results."""
    model, image = saved(folder / "esrgan.safetensors"), torch.rand(1, 3, SIDE, SIDE, device="cuda").half()
    save_file({"image": image.float().cpu() * 2 - 1}, folder / "small.safetensors")
    flags = [f"--model={folder}/esrgan.safetensors", "--dtype=f16", "--json"]
    files = [f"--image={folder}/small.safetensors", f"--out={folder}/large.safetensors"]
    subprocess.check_output([command, "upscale", *files, *flags])
    expected = model(image).float() * 2 - 1
    result = load_file(folder / "large.safetensors", device="cuda")["image"]
    error = float((result.clamp(-1, 1) - expected.clamp(-1, 1)).norm() / expected.clamp(-1, 1).norm())
    timed = [command, "bench", "upscale", f"--size={SIDE}", f"--runs={runs}", "--only=device", *flags]
    figures = json.loads(subprocess.check_output(timed))["sizes"][0]
    ours = Timing(figures["first_seconds"], figures["on_device_seconds"], figures["peak_bytes"])
    return ours, figures["tiles"], baseline.measure(model, [1, 3, SIDE, SIDE], torch.float16, runs), error
