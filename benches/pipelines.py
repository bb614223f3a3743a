#!/usr/bin/env python3
"""Runs unmodified Candle code on Roctane beside PyTorch, on one AMD or NVIDIA GPU: single ops and whole models.

The peer needs PyTorch, diffusers, transformers and gguf. It fails if any job does.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import offload

OPS = ["products", "rows", "quantized", "fp8", "attention", "pointwise", "tiny", "load"]
FLUX = ["flux", "flux_fp8", "flux_q4k", "flux_lora", "flux_lora_kohya"]
MODELS = [*FLUX, "sdxl", "sd15", "t5", "llama", "esrgan", "vae"]
BUILTIN, EIGHT_BITS = "ROCTANE_MATMUL=builtin", "ROCTANE_FP8_ACTIVATIONS=1"
# The variables with which a job always runs again.
AGAIN = {"products": [BUILTIN], "rows": [BUILTIN], "fp8": [BUILTIN, EIGHT_BITS], "flux_fp8": [EIGHT_BITS]}
SIZES = {"peak_bytes": "at the peak", "weight_bytes": "of weights"}
HERE = Path(__file__).resolve().parent
MANIFEST = HERE.parent / "crates/roctane-candle/Cargo.toml"

# The figures of one piece of work on one side, as candle-bench and the peer print them.
Record = dict[str, Any]


class Run:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.records: list[Record] = []
        self.failed: list[str] = []

    def add(self, record: Record) -> None:
        """Shows it at once, so that a run that is cut short has lost nothing. The peer gives a model's row twice."""
        others = [other for other in self.records if any(other[key] != record[key] for key in ("job", "work", "side"))]
        if len(others) == len(self.records):
            sizes = [f", {record[key] / 2**30:.2f} GiB {what}" for key, what in SIZES.items() if key in record]
            print(f"{record['work']}, {record['side']}: {duration(record['seconds'])}{''.join(sizes)}", flush=True)
        self.records = [*others, record]

    def roctane(self, job: str, settings: str) -> None:
        """Each job has a process of its own, so that its first run and its memory owe nothing to another."""
        side = settings.replace("ROCTANE_", "") or "Roctane"
        variables = dict(setting.split("=", 1) for setting in settings.split())
        with subprocess.Popen([*self.command, job], env=os.environ | variables, stdout=subprocess.PIPE) as process:
            for line in process.stdout or []:
                self.add(json.loads(line) | {"job": job, "side": side})
        if process.returncode:
            self.failed.append(f"{job} on {side}")

    def peer(self, process: "subprocess.Popen[str]") -> None:
        cases = {json.dumps(record["case"]): record["case"] for record in self.records if record["case"]}
        works = {record["work"]: record for record in self.records}.values()
        assert process.stdin and process.stdout
        # A peer that could not import its libraries has gone, and its status says so.
        with contextlib.suppress(BrokenPipeError), process.stdin:
            json.dump(list(cases.values()), process.stdin)
        for answer in map(json.loads, process.stdout):
            for ours in (work for work in works if work["case"] == answer["case"]):
                shared = {key: ours[key] for key in ("job", "work", "flop", "bytes") if key in ours}
                self.add(shared | answer | {"peer": True})
        if process.wait():
            self.failed.append("the peer")


def table(titles: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def by(key: str, records: list[Record]) -> dict[str, list[Record]]:
    return {record[key]: [other for other in records if other[key] == record[key]] for record in records}


def op_table(job: str, records: list[Record]) -> None:
    """A column for each side. In brackets is the speed as a share of the first peer's."""

    def cell(record: Record, peers: list[Record]) -> str:
        seconds = record["seconds"]
        text = duration(seconds)
        if "flop" in record and job != "rows":
            text = f"{record['flop'] / seconds / 1e12:.1f} TFLOP/s"
        elif "bytes" in record:
            text += f", {record['bytes'] / seconds / 1e9:,.0f} GB/s"
        if "error" in record:
            text += f", off by {record['error']:.2%}"
        return f"{text} ({peers[0]['seconds'] / seconds:.2f})" if peers and not record.get("peer") else text

    sides, rows = list(by("side", records)), []
    for work, all_sides in by("work", records).items():
        peers = [record for record in all_sides if record.get("peer")]
        cells = {record["side"]: cell(record, peers) for record in all_sides}
        rows.append([work, *(cells.get(side, "") for side in sides)])
    table([job, *sides], rows)


def model_table(records: list[Record]) -> None:
    rows = []
    for work, all_sides in by("work", records).items():
        times = {record["side"]: record["seconds"] for record in all_sides}
        for record in all_sides:
            kernels, seconds = record["kernels"], record["seconds"]
            shares = [f"{seconds / times[peer]:.2f}" if peer in times else "" for peer in ("eager", "compiled")]
            spans = [record["queued_seconds"], sum(kernel[2] for kernel in kernels), record["first_seconds"]]
            memory = [f"{record[key] / 2**30:.2f}" for key in SIZES]
            launches = f"{sum(kernel[1] for kernel in kernels):,}"
            rows.append([work, record["side"], duration(seconds), *shares, *memory, launches])
            rows[-1] += map(duration, spans)
    titles = ["Model", "Side", "Time", "Of eager's", "Of compiled's", "Peak GiB", "Weights GiB", "Launches"]
    table([*titles, "Host", "Kernels", "First run"], rows)


def kernel_table(record: Record, most: int) -> None:
    kernels, rest = record["kernels"][:most], record["kernels"][most:]
    if rest:
        kernels.append([f"{len(rest)} others", *(sum(kernel[column] for kernel in rest) for column in (1, 2))])
    rows = [[duration(seconds), f"{launches:,}", name[:90]] for name, launches, seconds in kernels]
    table(["Time", "Launches", f"{record['work']}, {record['side']}"], rows)


def parse_arguments() -> argparse.Namespace:
    def settings(text: str) -> str:
        if not all("=" in setting for setting in text.split()):
            raise argparse.ArgumentTypeError(f"give NAME=VALUE, with spaces between several, not `{text}`")
        return text

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(OPS + MODELS)} (default: all), or offload alone")
    add("--binary", help="a candle-bench that is built already (default: cargo builds it)")
    add("--also", action="append", default=[], type=settings, metavar="NAME=VALUE", help="rerun with these variables")
    add("--peer", choices=["none", "eager", "compiled"], default="compiled", help="compiled runs eager too")
    add("--kernels", type=int, default=8, metavar="N", help="the kernels to list for a model (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every figure and every kernel there")
    add("--small", action="store_true", help="sizes for the simulator, with no peer")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(OPS + MODELS) - ({"offload"} if len(args.jobs) == 1 else set()):
        parser.error(f"there is no job {unknown.pop()}")
    return args


def main() -> None:
    args = parse_arguments()
    cargo = ["cargo", "run", "--quiet", "--release", f"--manifest-path={MANIFEST}", "--package=candle-bench", "--"]
    files, peer = tempfile.TemporaryDirectory(), None
    run = Run([*([args.binary] if args.binary else cargo), f"--files={files.name}", *["--small"] * args.small])
    has_peer = args.peer != "none" and not args.small
    if args.jobs == ["offload"]:
        with files:
            return offload.run(run.command, args.small, has_peer, table)
    if has_peer:
        # It imports its libraries meanwhile, and leaves the GPU alone until it is sent the cases.
        command = [sys.executable, str(HERE / "torch_pipelines.py"), args.peer]
        peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with files:
        for job in args.jobs or OPS + MODELS:
            for settings in dict.fromkeys(["", *AGAIN.get(job, []), *args.also]):
                run.roctane(job, settings)
    if peer:
        run.peer(peer)
    if args.json:
        args.json.write_text(json.dumps(run.records))

    models = [record for record in run.records if record["job"] in MODELS]
    for record in models if args.kernels else []:
        kernel_table(record, args.kernels)
    for job, records in by("job", run.records).items():
        if job in OPS:
            op_table(job, records)
    if models:
        model_table(models)
    print("", *by("device", run.records), sep="\n")
    if run.failed:
        sys.exit(f"error: these failed: {', '.join(run.failed)}")


if __name__ == "__main__":
    main()
