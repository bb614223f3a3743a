#!/usr/bin/env python3
"""Times the `generate` example beside diffusers, from a prompt to a FLUX.1 picture, on one AMD or NVIDIA GPU.

It first writes a full-size pipeline with seeded weights, 34 GB, which both sides then load. It needs PyTorch,
diffusers, transformers and accelerate.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parent.parent
MANIFEST = ROOT / "crates/roctane-candle/examples/generate/Cargo.toml"
# Its tokenizers, scheduler and index serve the full size too.
SMALL = ROOT / "tests/data/pipelines/flux"
PROMPT = "A lighthouse's lamp at dusk"
# diffusers rounds the guidance to bf16, which holds this one exactly.
GUIDANCE = 4.0
SHARDS = 12


def models(small: bool) -> dict[str, Any]:
    """Each folder's model, with no weights."""
    if small:
        vae = diffusers.AutoencoderKL.load_config(ROOT / "tests/data/flux")
        transformer = diffusers.FluxTransformer2DModel.load_config(SMALL / "transformer")
        clip, t5 = (
            json.loads((SMALL / name / "config.json").read_text()) for name in ("text_encoder", "text_encoder_2")
        )
    else:
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = blocks | {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
        vae |= {"scaling_factor": 0.3611, "shift_factor": 0.1159, "use_quant_conv": False, "use_post_quant_conv": False}
        transformer = {"guidance_embeds": True}
        clip = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "eos_token_id": 2}
        t5 = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    with torch.device("meta"):
        return {
            "vae": diffusers.AutoencoderKL.from_config(vae),
            "transformer": diffusers.FluxTransformer2DModel.from_config(transformer),
            "text_encoder": transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)),
            "text_encoder_2": transformers.T5EncoderModel(transformers.T5Config(**t5)),
        }


def write_shard(path: Path, shapes: dict[str, torch.Size], device: str) -> None:
    """A safetensors file of bf16, a tensor at a time, with values that keep activations near 1."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * shape.numel()]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    staging = torch.empty(
        max(shape.numel() for shape in shapes.values()), dtype=torch.bfloat16, pin_memory=device != "cpu"
    )
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            if len(shape) > 1:
                # T5 does not scale its scores, so its queries must be small.
                spread = (0.125 if name.endswith(".q.weight") else 1) * (3 / shape[1:].numel()) ** 0.5
                low, high = -spread, spread
            else:
                low, high = (0.8, 1.2) if name.endswith("weight") else (-0.1, 0.1)
            generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
            values = torch.empty(shape.numel(), device=device).uniform_(low, high, generator=generator)
            file.write(staging[: shape.numel()].copy_(values.bfloat16()).view(torch.uint8).numpy().data)


def write_pipeline(folder: Path, small: bool, device: str) -> None:
    shutil.copytree(SMALL, folder, ignore=shutil.ignore_patterns("text_encoder*", "transformer"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = []
        for name, model in models(small).items():
            is_text = name.startswith("text")
            (model.config.save_pretrained if is_text else model.save_config)(folder / name)
            stem, shapes = (
                "model" if is_text else "diffusion_pytorch_model",
                {k: v.shape for k, v in model.named_parameters()},
            )
            count = {"transformer": SHARDS, "text_encoder_2": SHARDS // 3}.get(name, 1)
            files = [f"{stem}-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
            # The largest first, so that the shards come out alike.
            order = sorted(shapes, key=lambda key: -shapes[key].numel())
            places = {key: files[index % count] for index, key in enumerate(order)}
            index = {"metadata": {}, "weight_map": places}
            (folder / name / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
            for file in files:
                own = {key: shape for key, shape in shapes.items() if places[key] == file}
                jobs.append(pool.submit(write_shard, folder / name / file, own, device))
        for job in jobs:
            job.result()


def roctane(command: list[str], scratch: Path, side: int, steps: int, runs: int) -> tuple[float, float]:
    """The seconds from its start to its first picture, with no kernel cached, and of its slowest later picture."""
    settings = {
        "model": scratch / "flux",
        "noise": scratch / "noise.safetensors",
        "output": scratch / "ours.safetensors",
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += [f"--width={side}", f"--height={side}", f"--steps={steps}", f"--guidance={GUIDANCE}"]
    caches = {"ROCTANE_CACHE_DIR": str(scratch / "kernels"), "CUDA_CACHE_PATH": str(scratch / "driver")}
    start, pictures = time.perf_counter(), []
    with subprocess.Popen(
        [*command, *flags, *[PROMPT] * (1 + runs)],
        env=os.environ | caches,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        for line in process.stdout or []:
            if made := re.match(r"made in (\S+) s", line):
                pictures.append((time.perf_counter() - start, float(made[1])))
            if not line.startswith(("step", "decode")):
                print(f"Roctane at {time.perf_counter() - start:.1f} s: {line}", end="", flush=True)
    if process.returncode:
        sys.exit("error: the example failed")
    return pictures[0][0], max(seconds for _, seconds in pictures[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", help="a `generate` that is built already (default: cargo builds it)")
    parser.add_argument("--folder", help="where the weights lie meanwhile (default: the temporary folder)")
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=2, help="warm pictures on each side")
    parser.add_argument("--small", action="store_true", help="sizes for the simulator, and the peer on the CPU")
    args = parser.parse_args()
    command = (
        [args.binary] if args.binary else ["cargo", "run", "--quiet", "--release", f"--manifest-path={MANIFEST}", "--"]
    )
    subprocess.run([*command, "--help"], check=True, stdout=subprocess.DEVNULL)
    device, side, steps, factor = ("cpu", 32, 2, 4) if args.small else ("cuda", 1024, 28, 8)
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()

    def timed(label: str, work: Any) -> tuple[Any, float]:
        start, result = time.perf_counter(), work()
        seconds = time.perf_counter() - start
        print(f"{label}: {seconds:.3f} s", flush=True)
        return result, seconds

    with tempfile.TemporaryDirectory(dir=args.folder) as name, tempfile.TemporaryDirectory() as caches:
        scratch = Path(name)
        os.environ |= {"TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor", "TRITON_CACHE_DIR": f"{caches}/triton"}
        timed("writing the weights", lambda: write_pipeline(scratch / "flux", args.small, device))
        noise = torch.randn(1, 16, side // factor, side // factor, generator=torch.Generator().manual_seed(0))
        save_file({"noise": noise}, scratch / "noise.safetensors")
        our_first, ours = roctane(command, scratch, side, steps, args.runs)

        kind = diffusers.FluxPipeline
        pipeline, load = timed(
            "diffusers' load", lambda: kind.from_pretrained(scratch / "flux", dtype=torch.bfloat16, device_map=device)
        )
        pipeline.set_progress_bar_config(disable=True)
        request = {"height": side, "width": side, "num_inference_steps": steps, "guidance_scale": GUIDANCE}
        request["latents"] = kind._pack_latents(noise, *noise.shape)

        def draw() -> torch.Tensor:
            return pipeline(PROMPT, output_type="pt", **request).images.cpu()

        picture, eager_first = timed("eager, first", draw)
        eager = min(timed("eager", draw)[1] for _ in range(args.runs))
        expected, actual = 2 * picture.float() - 1, load_file(scratch / "ours-1.safetensors")["image"].clamp(-1, 1)
        print(f"Roctane takes {ours / eager:.3f} of eager's time")
        print(f"The two pictures differ by {(actual - expected).norm() / expected.norm():.1e}", flush=True)
        pipeline.transformer.compile_repeated_blocks(dynamic=False, backend="eager" if args.small else "inductor")
        compiled_first, compiled = timed("compiled, first", draw)[1], timed("compiled", draw)[1]

    print(f"\n| FLUX.1, {steps} steps at {side} px | A warm picture | The first, loading included |\n|---|---|---|")
    rows = [("Roctane", ours, our_first), ("diffusers, eager", eager, load + eager_first)]
    for label, warm, first in [*rows, ("diffusers, compiled", compiled, load + compiled_first)]:
        print(f"| {label} | {warm:.2f} s | {first:.1f} s |")


if __name__ == "__main__":
    main()
