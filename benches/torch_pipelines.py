"""PyTorch's side of pipelines.py. It reads a JSON list of cases, and prints a line of JSON for each way to run one."""

import contextlib
import gc
import json
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_baseline import DTYPES
from torch_models import COMPILED, MODELS, Work, random

Record = dict[str, Any]
# As in candle-bench: an op is queued for about this many seconds before each wait.
BURST = 0.02


def burst(work: Work, calls: int = 1) -> tuple[float, float]:
    """The seconds of one call: until the GPU has done the work, and until the call returns."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    queued = time.perf_counter()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls, (queued - start) / calls


def median(work: Work, runs: int, calls: int = 1) -> Record:
    done, queued = statistics.median_low(burst(work, calls) for _ in range(runs))
    return {"seconds": done, "queued_seconds": queued}


def time_op(work: Work, side: str = "PyTorch") -> Record:
    return {"side": side} | median(work, 7, min(max(int(BURST / median(work, 3)["seconds"]), 1), 40))


def product(case: Record) -> Iterator[Record]:
    (m, k, n), dtype = case["shape"], DTYPES[case["dtype"]]
    weight = random(n, k, dtype=dtype).t() if case["layout"] == "out,in" else random(k, n, dtype=dtype)
    yield time_op(partial(torch.matmul, random(m, k, dtype=dtype), weight))


def attention(case: Record) -> Iterator[Record]:
    heads, queries, keys, width = case["shape"]
    work = partial(F.scaled_dot_product_attention, *(random(1, heads, count, width) for count in (queries, keys, keys)))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = time_op(work, "FlashAttention-2")
    yield from (flash, time_op(work, "PyTorch's choice"))


def pointwise(case: Record) -> Iterator[Record]:
    rows = case["rows"]
    x, wide, other, row = random(rows, 3072), random(rows, 12288), random(rows, 12288), random(3072)
    heads, pairs, table = x.view(rows, 24, 128), random(1, 24, rows, 64, 2), random(1, 1, rows, 64, 2, 2)
    ops: dict[str, Work] = {
        "add": lambda: wide + other,
        "broadcast add": lambda: wide + other[0],
        "cat": lambda: torch.cat([x, wide], 1),
        "transpose heads": lambda: heads.transpose(0, 1).contiguous(),
        "transpose matrix": lambda: wide.t().contiguous(),
        "gelu": lambda: F.gelu(wide, approximate="tanh"),
        "cast to f32": wide.float,
        "layer norm": lambda: F.layer_norm(x, (3072,), row, row),
        "rms norm of heads": lambda: F.rms_norm(heads, (128,), row[:128]),
        "rotary": lambda: table[..., 0] * pairs[..., :1] + table[..., 1] * pairs[..., 1:],
    }
    yield time_op(ops[case["name"]])


def tiny(case: Record) -> Iterator[Record]:
    x = random(16, dtype=torch.float32)
    work: Work = (lambda: (x + x).cpu()) if case["way"] == "read" else (lambda: x + x)
    yield {"side": "PyTorch"} | median(work, 9, 2000)


def time_model(name: str, side: str) -> Record:
    work = MODELS[name](side == "compiled")
    held = torch.cuda.memory_allocated()
    first = burst(work)[0]
    burst(work)
    torch.cuda.reset_peak_memory_stats()
    figures = median(work, 31 if name == "llama_token" else 7)
    peak = torch.cuda.max_memory_allocated() - held
    return figures | {"side": side, "first_seconds": first, "peak_bytes": peak, "weight_bytes": held}


def kernels(name: str, side: str) -> list[list[Any]]:
    work = MODELS[name](side == "compiled")
    burst(work)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        burst(work)
    spans = defaultdict(list)
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            spans[event.name()].append(event.duration_ns() / 1e9)
    return sorted(([kernel, len(times), sum(times)] for kernel, times in spans.items()), key=lambda row: -row[2])


class Peer:
    def __init__(self, compiles: bool) -> None:
        self.compiles, self.failed, self.answers = compiles, False, sys.stdout

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """A failure, such as a model too large for the card, spares the other cases."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except Exception:
            traceback.print_exc(limit=-3)
            self.failed = True
        if torch.cuda.memory_reserved() > 1 << 30:
            gc.collect()
            torch.cuda.empty_cache()

    def answer(self, case: Record, figures: Record) -> None:
        device = f"PyTorch {torch.__version__} ({torch.cuda.get_device_name()})"
        print(json.dumps(figures | {"case": case, "device": device}), file=self.answers, flush=True)

    def run(self, cases: list[Record]) -> None:
        ops: dict[str, Callable[[Record], Iterator[Record]]] = {
            op.__name__: op for op in (product, attention, pointwise, tiny)
        }
        timed = []
        for case in cases:
            if case["op"] in ops:
                with self.attempt():
                    for figures in ops[case["op"]](case):
                        self.answer(case, figures)
                continue
            for side in ["eager", *["compiled"] * (self.compiles and case["name"] in COMPILED)]:
                with self.attempt():
                    gc.collect()
                    timed.append((case, time_model(case["name"], side)))
                    self.answer(case, timed[-1][1] | {"kernels": []})
        # The profiler slows every later launch of the process, so the models are built again once all are timed.
        for case, figures in timed:
            with self.attempt():
                self.answer(case, figures | {"kernels": kernels(case["name"], figures["side"])})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    peer = Peer(compiles=sys.argv[1] == "compiled")
    peer.run(json.load(sys.stdin))
    sys.exit(peer.failed)
