"""The `offload` job of pipelines.py: bf16 FLUX.1 under memory limits, its load, and a whole picture.

Pinning takes seconds, so each limit has a process that prepares beside the others and is then timed alone. In all they
need 70 GiB of the GPU, 70 GiB of RAM, and 32 GiB in the temporary folder.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Table = Callable[[list[str], Iterable[list[str]]], None]


class Job:
    """A process that prints `ready`, waits for a line, and then prints its figures."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True)

    def line(self) -> str:
        assert self.process.stdout
        return self.process.stdout.readline() or sys.exit(f"error: {self.process.args!r} failed")

    def turn(self) -> Record:
        print(file=self.process.stdin, flush=True)
        record: Record = json.loads(self.line())
        self.process.wait()
        print(json.dumps(record), file=sys.stderr, flush=True)
        return record


def in_turns(jobs: dict[str, Job]) -> dict[str, Record]:
    for job in jobs.values():
        job.line()
    return {name: job.turn() for name, job in jobs.items()}


def limited(limit: str, **more: str) -> dict[str, str]:
    return {"ROCTANE_ALLOCATOR": "offload", "ROCTANE_MEMORY_LIMIT": limit, **more}


def gib(size: float) -> str:
    return f"{size / 2**30:.2f}"


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def step_row(name: str, record: Record, resident: Record) -> list[str]:
    floor = max(resident["seconds"], record["streamed_bytes"] / record["link"])
    times = [ms(record["seconds"]), ms(floor), f"{record['seconds'] / floor:.2f}", ms(record["waited_seconds"])]
    sizes = [gib(record[f"{kind}_bytes"]) for kind in ("resident", "streamed", "pinned", "peak")]
    return [name, *times, *sizes, f"{record['link'] / 1e9:.1f} GB/s"]


def run(command: list[str], small: bool, with_peer: bool, table: Table) -> None:
    """It fails unless every result has the bits of the resident run's."""
    limits = ["5MiB"] if small else ["16GiB", "12GiB", "6GiB"]
    usual = limits[len(limits) // 2]
    settings: dict[str, dict[str, str]] = {"resident": {}} | {limit: limited(limit) for limit in limits}
    settings[f"{usual}, nothing pinned"] = limited(usual, ROCTANE_PINNED_WEIGHTS="0")

    def start(job: str, variables: dict[str, str]) -> Job:
        return Job([*command, f"offload_{job}"], variables)

    subprocess.run([*command, "offload_files"], check=True)
    steps = in_turns({name: start("flux", variables) for name, variables in settings.items()})
    later = {"load": start("load", {})} | {name: start("pipeline", settings[name]) for name in ("resident", usual)}
    pictures = in_turns(later)
    load = pictures.pop("load")

    titles = [
        "FLUX step",
        "Time",
        "Floor",
        "Of the floor",
        "Waited",
        "Resident GiB",
        "Streamed",
        "Pinned",
        "Peak",
        "Link",
    ]
    table(titles, [step_row(name, record, steps["resident"]) for name, record in steps.items()])
    rates = [f"{load['bytes'] / load[key] / 1e9:.1f} GB/s" for key in ("seconds", "runtime_seconds")]
    row = [*rates, f"{load['runtime_seconds'] / load['seconds']:.2f}", gib(load["bytes"]), gib(load["peak_bytes"])]
    table(["VarBuilder", "load_weights", "Share", "File GiB", "Peak"], [row])
    rows = [
        [f"{name}, picture {number}", *map(ms, parts), gib(record["peak_bytes"])]
        for name, record in pictures.items()
        for number, parts in enumerate(record["pictures"], 1)
    ]
    table(["Pipeline", "T5", "4 steps", "Decode", "Peak GiB"], rows)
    for records in (steps, pictures):
        if len({digest for record in records.values() for digest in record["digest"].split()}) > 1:
            sys.exit("error: a result differs from the resident run's")
    print("\nEvery result has the bits of the resident run's.")
    if with_peer:
        peer = in_turns({"peer": Job([sys.executable, str(Path(__file__).with_name("torch_offload.py"))], {})})["peer"]
        row = [ms(peer["seconds"]), f"{steps[usual]['seconds'] / peer['seconds']:.2f}"]
        table(["diffusers, every block streamed", f"Roctane at {usual}, as a share"], [row])
