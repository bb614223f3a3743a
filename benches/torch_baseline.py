"""PyTorch's and diffusers' side of the benchmarks. It needs a CUDA or ROCm GPU.

The models have the real architectures and seeded weights, so nothing is downloaded.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch
from diffusers import AutoencoderKL, AutoencoderTiny
from safetensors.torch import load_file, save_file

Vae: TypeAlias = AutoencoderKL | AutoencoderTiny
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

# f32 is compared with true f32.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cuda.matmul.allow_tf32 = False


@dataclass
class Timing:
    """Seconds, and bytes beyond the weights."""

    first: float
    warm: float
    peak: int


def seconds(work: Callable[[], object], runs: int) -> float:
    """The median of `runs`, each waited for."""
    times = []
    for _ in range(runs):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def seeded_vae(name: str) -> Vae:
    """`sd`, `flux` or `tiny`, in f32 on the GPU."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "tiny":
            return AutoencoderTiny().eval()
        return AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[128, 256, 512, 512],
            layers_per_block=2,
            latent_channels=4 if name == "sd" else 16,
            use_quant_conv=name == "sd",
            use_post_quant_conv=name == "sd",
        ).eval()


@torch.inference_mode()
def measure(run: Callable[[torch.Tensor], object], shape: list[int], dtype: torch.dtype, runs: int) -> Timing | None:
    """Times `run` on a random input. It is `None` if the GPU has too little memory."""
    work = partial(run, torch.randn(shape, device="cuda", dtype=dtype))
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    try:
        first, warm = seconds(work, 1), seconds(work, runs)
    except torch.OutOfMemoryError:
        return None
    finally:
        torch.cuda.empty_cache()
    return Timing(first, warm, torch.cuda.max_memory_allocated() - before)


def convolution_tflops(kernel: int, inputs: int, outputs: int, side: int) -> float:
    """The vendor library's bare rate, in bf16, channels last and with no bias."""
    images, weight = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
        for shape in ((1, inputs, side, side), (outputs, inputs, kernel, kernel))
    )

    def convolve() -> None:
        for _ in range(20):
            torch.nn.functional.conv2d(images, weight, padding=kernel // 2)

    return 20 * 2 * weight.numel() * side**2 / seconds(convolve, 3) / 1e12


def blocking_copy_seconds() -> float:
    """One copy of 4 KiB to the device, from pinned or pageable memory, whichever is faster."""
    target, host = torch.empty(4096, dtype=torch.uint8, device="cuda"), torch.ones(4096, dtype=torch.uint8)

    def copies(source: torch.Tensor) -> None:
        for _ in range(2000):
            target.copy_(source)

    return min(seconds(partial(copies, source), 5) for source in (host, host.pin_memory())) / 2000


def load_rate() -> float:
    """Bytes a second from a warm 4 GiB safetensors file, by the best of three ways."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "weights.safetensors")
        sizes = [8 << 20, 1 << 20, 2048, 2048] * 228
        save_file({f"t{i}": torch.randn(n, device="cuda").half().cpu() for i, n in enumerate(sizes)}, path)
        ways: list[Callable[[], object]] = [
            lambda: [tensor.to("cuda") for tensor in load_file(path).values()],
            lambda: [tensor.clone().to("cuda") for tensor in load_file(path).values()],
            lambda: load_file(path, device="cuda"),
        ]
        best = min(seconds(way, 3) for way in ways)
        torch.cuda.empty_cache()
        return path.stat().st_size / best
