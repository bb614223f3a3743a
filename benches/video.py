#!/usr/bin/env python3
"""Runs video VAEs in Roctane and in diffusers on one AMD or NVIDIA GPU, and prints their table of docs/benchmarks.md.

The models have the real architectures and seeded weights. It needs PyTorch, diffusers, and a release build of the
command. It fails if Roctane's result is out of tolerance of the peer's.
"""

import argparse
import copy
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import diffusers
import esrgan
import taehv
import torch
import torch_baseline as baseline
from safetensors.torch import load_file, save_file
from torch_baseline import DTYPES, Timing

TOLERANCES = {"f16": 1e-2, "bf16": 5e-2}
WAN22: dict[str, Any] = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
WAN22 |= {"in_channels": 12, "out_channels": 12, "latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
LTX23: dict[str, Any] = {
    "block_out_channels": (256, 512, 1024, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_causal": False,
    "decoder_inject_noise": False,
    "decoder_spatial_padding_mode": "zeros",
    "decoder_spatio_temporal_scaling": True,
    "upsample_factor": (2, 2, 1, 2),
    "upsample_residual": False,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
}
# MiniMax H3's pixels are normalised by these means and deviations.
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# A class of diffusers, and what its config changes.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen-Image": ("AutoencoderKLQwenImage", {}),
    "Qwen-Image 2.1": ("AutoencoderKLQwenImage21", {}),
    "Wan 2.1": ("AutoencoderKLWan", {}),
    "Wan 2.2": ("AutoencoderKLWan", WAN22),
    "LTX-2.3": ("AutoencoderKLLTX2Video", LTX23),
    "MiniMax H3": ("AutoencoderKLMiniMaxH3", {}),
}


@dataclass(frozen=True)
class Job:
    model: str
    # Of the input: channels, frames, height and width.
    shape: tuple[int, int, int, int]
    # How the peer runs: eager, compiled or tiled. Its tiles are approximate, so the reference is always its eager run.
    peer: str = "eager"
    budget: str = ""
    direction: str = "decode"
    dtype: str = "bf16"


JOBS = {
    "qwen": Job("Qwen-Image", (16, 1, 166, 166), peer="compiled"),
    "qwen21": Job("Qwen-Image 2.1", (64, 1, 128, 128)),
    "qwen21-2gib": Job("Qwen-Image 2.1", (64, 1, 128, 128), budget="2GiB"),
    "wan21": Job("Wan 2.1", (16, 21, 60, 104)),
    "wan21-1gib": Job("Wan 2.1", (16, 21, 60, 104), peer="tiled", budget="1GiB"),
    "wan21-encode": Job("Wan 2.1", (3, 81, 480, 832), direction="encode"),
    "wan22": Job("Wan 2.2", (48, 6, 44, 80)),
    "ltx23-3gib": Job("LTX-2.3", (128, 16, 22, 40), budget="3GiB"),
    "ltx23-1.5gib": Job("LTX-2.3", (128, 16, 22, 40), budget="1.5GiB"),
    "h3": Job("MiniMax H3", (24, 37, 30, 54)),
    "taehv": Job("TAEHV", (16, 21, 60, 104), budget="0.5GiB"),
}


def seeded(name: str) -> Any:
    """Every parameter has a value that matters, and few pixels are clamped."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = taehv.Decoder() if name == "TAEHV" else getattr(diffusers, MODELS[name][0])(**MODELS[name][1])
    model.eval().requires_grad_(False)
    for key, value in model.named_parameters():
        if value[0].numel() > 1:
            value.normal_(std=(0.4 if key.startswith("decoder.conv_out") else 1.0) * value[0].numel() ** -0.5)
        else:
            value.copy_(0.1 * torch.randn_like(value) + key.endswith(("weight", "gamma")))
    return model.to(torch.bfloat16)


def runner(model: Any, job: Job, way: str) -> Callable[[torch.Tensor], torch.Tensor]:
    model = copy.deepcopy(model).to(DTYPES[job.dtype])
    if way == "tiled":
        model.enable_tiling()
    if way == "compiled":
        for module in model.modules():
            if isinstance(module, torch.nn.Conv3d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last_3d)
        model.decoder.compile()
    if job.direction == "encode":
        return lambda clip: model.encode(clip).latent_dist.mode()
    return lambda latent: model.decode(latent).sample


def cells(timing: Timing | None) -> list[str]:
    return [f"{timing.warm * 1e3:,.1f} ms", f"{timing.peak / 2**30:.2f} GiB"] if timing else ["out of memory", ""]


def line(name: str, ours: Timing, tiles: int, peer: str, theirs: Timing | None, error: float) -> list[str]:
    share = f"{ours.warm / theirs.warm:.2f}" if theirs else ""
    return [name, *cells(ours), str(tiles), peer, *cells(theirs), share, f"{error:.1e}"]


class Bench:
    def __init__(self, command: str, folder: Path, runs: int) -> None:
        self.command, self.folder, self.runs = command, folder, runs
        self.accurate = True
        self.model = lru_cache(1)(self.save_model)
        self.reference = lru_cache(1)(self.save_reference)

    def save_model(self, name: str) -> Any:
        model = seeded(name)
        shutil.rmtree(self.folder / "model", ignore_errors=True)
        model.save_pretrained(self.folder / "model")
        return model

    def save_reference(self, job: Job) -> torch.Tensor:
        """Saves an input, and returns the peer's result."""
        source = torch.randn(1, *job.shape, device="cuda").to(DTYPES[job.dtype])
        source = source.tanh() if job.direction == "encode" else source
        save_file({"image" if job.direction == "encode" else "latent": source.cpu()}, self.folder / "in.safetensors")
        result = runner(self.model(job.model), job, "eager")(source).float()
        if job.model == "MiniMax H3":
            mean, deviation = (torch.tensor(values, device="cuda").view(3, 1, 1, 1) for values in IMAGENET)
            result = (result * deviation + mean) * 2 - 1
        return result.clamp(-1, 1) if job.direction == "decode" else result

    def roctane(self, job: Job, *arguments: str) -> Any:
        flags = [f"--model={self.folder / 'model'}", f"--dtype={job.dtype}", "--json"]
        flags += [f"--memory-budget={job.budget}"] * bool(job.budget)
        done = subprocess.run([self.command, *arguments, *flags], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return json.loads(done.stdout)

    def row(self, job: Job) -> list[str]:
        expected = self.reference(Job(job.model, job.shape, direction=job.direction, dtype=job.dtype))
        torch.cuda.empty_cache()
        flag = "--image" if job.direction == "encode" else "--latent"
        flags = [f"{flag}={self.folder}/in.safetensors", f"--out={self.folder}/out.safetensors"]
        self.roctane(job, job.direction, *flags, *["--family=wan2.1", "--scaled"] * (job.model == "TAEHV"))
        ((key, result),) = load_file(self.folder / "out.safetensors", device="cuda").items()
        error = float(((result.clamp(-1, 1) if key == "image" else result) - expected).norm() / expected.norm())
        self.accurate &= error <= TOLERANCES[job.dtype]

        frames, height, width = job.shape[1:] if job.direction == "encode" else expected.shape[2:]
        flags = [f"--size={width}x{height}", f"--frames={frames}", f"--runs={self.runs}", "--only=device"]
        figures = self.roctane(job, "bench", job.direction, *flags)["sizes"][0]
        ours = Timing(figures["first_seconds"], figures["on_device_seconds"], figures["peak_bytes"])
        run = runner(self.model(job.model), job, job.peer)
        theirs = baseline.measure(run, [1, *job.shape], DTYPES[job.dtype], self.runs if frames == 1 else 1)
        name = f"{job.model} {job.direction}, {width} x {height}" + f" x {frames}" * (frames > 1)
        name += f", in {job.budget}" * bool(job.budget)
        return line(name, ours, figures["tiles"], job.peer, theirs, error)

    def upscaler_row(self) -> list[str]:
        ours, tiles, theirs, error = esrgan.compare(self.command, self.folder, self.runs)
        self.accurate &= error <= TOLERANCES["f16"]
        return line(f"ESRGAN x4, {esrgan.SIDE} x {esrgan.SIDE}, f16", ours, tiles, "PyTorch, eager", theirs, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*JOBS, "esrgan"]
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--roctane", default="target/release/roctane", help="the command (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="timed runs; the peer has one of a clip (default: 3)")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(names):
        parser.error(f"there is no job {unknown.pop()}")
    diffusers.utils.logging.set_verbosity_error()
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, diffusers {diffusers.__version__}\n")
    titles = ["Job", "Roctane", "Peak", "Tiles", "diffusers", "Time", "Peak", "Share of its time", "Error"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.roctane, Path(folder), args.runs)
        for name in args.jobs or names:
            row = bench.row(JOBS[name]) if name in JOBS else bench.upscaler_row()
            print(f"| {' | '.join(row)} |", flush=True)
    if not bench.accurate:
        sys.exit("error: a result is out of tolerance")


if __name__ == "__main__":
    main()
