#!/usr/bin/env python3
"""Runs Roctane and PyTorch side by side on one AMD or NVIDIA GPU, and prints the tables of docs/benchmarks.md.

It needs PyTorch, diffusers, and a release build of the command. It fails if Roctane's pictures are out of tolerance.
"""

import argparse
import copy
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch_baseline as baseline
from safetensors.torch import load_file, save_file
from torch_baseline import DTYPES, Timing, Vae

TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
NAMES = {"sd": "Stable Diffusion", "flux": "FLUX", "tiny": "Tiny autoencoder"}
Table = Iterator[list[str]]


@dataclass(frozen=True)
class Job:
    model: str = "sd"
    side: int = 1024
    dtype: str = "bf16"
    batch: int = 1
    direction: str = "decode"

    def __str__(self) -> str:
        batch = f", batch of {self.batch}" if self.batch > 1 else ""
        return f"{NAMES[self.model]} {self.direction}, {self.side} px, {self.dtype}{batch}"

    @property
    def runs(self) -> int:
        return 1 if self.side > 2048 else 3 if self.side > 1024 or self.batch > 1 or self.dtype == "f32" else 9


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"


def cells(timing: Timing | None) -> list[str]:
    return [ms(timing.warm), f"{timing.peak / 2**30:.2f} GiB"] if timing else ["out of memory", ""]


class Bench:
    def __init__(self, command: str, folder: Path) -> None:
        self.command, self.folder = command, folder
        self.accurate = True
        self.vae = cache(self.make_vae)

    def make_vae(self, model: str) -> Vae:
        vae = baseline.seeded_vae(model)
        vae.save_pretrained(self.folder / model)
        return vae

    def model_flag(self, model: str) -> str:
        self.vae(model)
        return f"--model={self.folder / model}"

    def roctane(self, *arguments: str, **variables: str) -> Any:
        environment = os.environ | variables
        done = subprocess.run([self.command, *arguments, "--json"], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return json.loads(done.stdout)

    def ours(self, job: Job, *flags: str, **variables: str) -> tuple[Timing, Any]:
        shape = [f"--size={job.side}", f"--dtype={job.dtype}", f"--batch={job.batch}", f"--runs={job.runs}"]
        figures = self.roctane("bench", job.direction, self.model_flag(job.model), *shape, *flags, **variables)
        row = figures["sizes"][0] | {"load_seconds": figures["load_seconds"]}
        return Timing(row["first_seconds"], row["on_device_seconds"], row["peak_bytes"]), row

    def theirs(self, job: Job, way: str = "eager") -> Timing | None:
        vae = copy.deepcopy(self.vae(job.model)).to(DTYPES[job.dtype])
        run, shape = vae.decode, [job.batch, vae.config.latent_channels, job.side // 8, job.side // 8]
        if job.direction == "encode":
            run, shape = vae.encode, [job.batch, 3, job.side, job.side]
        elif way == "compiled":
            run = torch.compile(vae.to(memory_format=torch.channels_last).decode)
        elif way == "tiled":
            vae.tile_sample_min_size, vae.tile_latent_min_size = 512, 64
            run = vae.tiled_decode
        return baseline.measure(run, shape, DTYPES[job.dtype], job.runs)

    def headline(self) -> Table:
        job, cache_folder = Job(), str(self.folder / "kernels")
        yield [str(job), "Warm", "Peak", "First run"]
        for name in ("Roctane, empty kernel cache", "Roctane, warm kernel cache"):
            # The driver's own cache of compiled kernels is off, so that empty means empty.
            timing, row = self.ours(job, "--conv=builtin", ROCTANE_CACHE_DIR=cache_folder, CUDA_CACHE_DISABLE="1")
            yield [name, *cells(timing), f"{ms(timing.first)}, after a load of {ms(row['load_seconds'])}"]
        for name, way in (("PyTorch eager", "eager"), ("`torch.compile`, channels last", "compiled")):
            theirs = self.theirs(job, way)
            yield [name, *cells(theirs), ms(theirs.first) if theirs else ""]

    def jobs(self) -> Table:
        yield ["Job", "Roctane", "Peak", "PyTorch eager", "Peak", "Speed-up"]
        sizes = [Job(side=512), Job(), Job(side=2048), Job(batch=4)]
        for job in [*sizes, Job(dtype="f16"), Job(dtype="f32"), Job("flux"), Job("tiny"), Job(direction="encode")]:
            ours, theirs = self.ours(job)[0], self.theirs(job)
            yield [str(job), *cells(ours), *cells(theirs), f"{theirs.warm / ours.warm:.1f}x" if theirs else ""]

    def budgets(self) -> Table:
        yield ["Stable Diffusion decode, bf16", "Warm", "Peak", "Tiles", "TFLOP"]
        for side, budget in ((2048, "2GiB"), (2048, "1GiB"), (2048, "512MiB"), (4096, "2GiB")):
            timing, row = self.ours(Job(side=side), f"--memory-budget={budget}")
            yield [f"{side} px in {budget}, exact", *cells(timing), str(row["tiles"]), f"{row['flop'] / 1e12:.0f}"]
        yield ["2048 px, diffusers' 512 px tiles, approximate", *cells(self.theirs(Job(side=2048), "tiled")), "", ""]

    def algorithms(self) -> Table:
        yield [str(Job()), "Warm", "Peak"]
        for algorithm in ("builtin", "vendor", "im2col"):
            try:
                yield [f"`{algorithm}`", *cells(self.ours(Job(), f"--conv={algorithm}")[0])]
            except RuntimeError as error:
                yield [f"`{algorithm}`", str(error), ""]
        tuning = {"ROCTANE_TUNING": str(self.folder / "tuning.json")}
        self.roctane("tune", self.model_flag("sd"), "--size=1024x1024", "--dtype=bf16", **tuning)
        timing, row = self.ours(Job(), **tuning)
        counts = ", ".join(f"{count} {name}" for name, count in row["convolutions"].items())
        yield [f"`auto`, after `roctane tune`: {counts}", *cells(timing)]

    def layers(self) -> Table:
        figures = self.roctane("bench", "conv", "--conv=builtin,vendor", "--runs=20")
        yield ["TFLOP/s, bf16", "Count", "`builtin`", "`vendor`", "`builtin`, fused", "`vendor`, fused", "PyTorch"]
        for ours, vendor in zip(figures["layers"][::2], figures["layers"][1::2], strict=True):
            rows = [row.get(form) for form in ("plain", "fused") for row in (ours, vendor)]
            rates = [row["tflops"] if row else None for row in rows]
            # PyTorch has no folded upsample to compare with.
            sizes = re.fullmatch(r"(\d)x\d (\d+)-(\d+) @(\d+)", ours["layer"])
            rates.append(baseline.convolution_tflops(*map(int, sizes.groups())) if sizes else None)
            yield [ours["layer"], str(ours["count"]), *(f"{rate:.0f}" if rate else "" for rate in rates)]

    def transfer(self) -> Table:
        ours = self.roctane("bench", "transfer")
        row = ours["settings"][0]
        yield ["Host to device", "Roctane", "PyTorch"]
        yield ["Pinned memory, the link's limit", f"{ours['link']['upload'] / 1e9:.1f} GB/s", ""]
        warm = f"{row['load'] / 1e9:.1f} GB/s, {row['pinned_bytes'] >> 20} MiB pinned"
        yield ["A warm 4 GiB file", warm, f"{baseline.load_rate() / 1e9:.1f} GB/s"]
        doubt = "" if ours["cold_load"]["evicted"] else " (eviction not confirmed)"
        yield ["A cold one", f"{ours['cold_load']['rate'] / 1e9:.1f} GB/s{doubt}", ""]
        for name, key in (
            ("4 KiB, queued, with one final wait", "queued_upload_seconds"),
            ("The same, where no two can be joined", "unjoined_upload_seconds"),
            ("4 KiB, waited for", "blocking_upload_seconds"),
            ("4 KiB, there and back", "round_trip_seconds"),
            ("4 KiB, the first of a process", "first_copy_seconds"),
        ):
            theirs = f"{baseline.blocking_copy_seconds() * 1e6:.1f} us" if key.startswith("blocking") else ""
            yield [name, f"{ours[key] * 1e6:.1f} us", theirs]

    @torch.inference_mode()
    def accuracy(self) -> Table:
        yield ["Error against diffusers in f32", "Roctane", "PyTorch in the same type", "Tolerance"]
        latent_file, image_file = self.folder / "latent.safetensors", self.folder / "image.safetensors"
        whole = [(Job(dtype=dtype), "") for dtype in DTYPES] + [(Job("flux"), ""), (Job("tiny"), "")]
        for job, budget in [*whole, (Job(dtype="f32"), "512MiB"), (Job(side=2048), "1GiB")]:
            vae = self.vae(job.model)
            latent = torch.randn(1, vae.config.latent_channels, job.side // 8, job.side // 8, device="cuda")
            save_file({"latent": latent.cpu()}, latent_file)
            expected = vae.decode(latent).sample
            theirs = copy.deepcopy(vae).to(DTYPES[job.dtype]).decode(latent.to(DTYPES[job.dtype])).sample
            torch.cuda.empty_cache()
            flags = [f"--latent={latent_file}", f"--out={image_file}", f"--dtype={job.dtype}"]
            self.roctane("decode", self.model_flag(job.model), *flags, *[f"--memory-budget={budget}"] * bool(budget))
            images = load_file(image_file)["image"].cuda(), theirs.float()
            errors = [float((image - expected).norm() / expected.norm()) for image in images]
            self.accurate &= errors[0] <= TOLERANCES[job.dtype]
            name = f"{job}, in {budget}" if budget else str(job)
            yield [name, *(f"{error:.1e}" for error in errors), f"{TOLERANCES[job.dtype]:.0e}"]


def main() -> None:
    tables = ["headline", "jobs", "budgets", "algorithms", "layers", "transfer", "accuracy"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)} (default: all)")
    parser.add_argument("--roctane", default="target/release/roctane", help="the command (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(tables):
        parser.error(f"there is no table {unknown.pop()}")
    diffusers.utils.logging.set_verbosity_error()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, diffusers {diffusers.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(folder, "inductor"))
        bench = Bench(args.roctane, Path(folder))
        for name in args.tables or tables:
            for index, row in enumerate(getattr(bench, name)()):
                line = f"| {' | '.join(row)} |"
                print(f"\n{line}\n{'|---' * len(row)}|" if index == 0 else line, flush=True)
    if not bench.accurate:
        sys.exit("error: a picture is out of tolerance")


if __name__ == "__main__":
    main()
