#!/usr/bin/env python3
"""Runs the cases of make_model_cases.py through the command, and compares each result with its reference.

Flags after `--` go to every run. The type is f32 unless they name another. For example:

    scripts/check_model_cases.py cases --tight -- --device sim:gfx942 --dtype bf16
"""

import argparse
import json
import math
import re
import subprocess
import sys
from array import array
from pathlib import Path
from typing import Any

# Of the error's norm over the reference's.
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}


class Failure(Exception):
    pass


def read_tensor(path: Path) -> tuple[str, list[int], list[float]]:
    """The name, shape and values of a file's one f32 tensor. Pixels are clamped, as the references clamp them."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    ((name, entry),) = json.loads(data[8:start]).items()
    values = array("f", data[start:]).tolist()
    if not all(map(math.isfinite, values)):
        raise Failure(f"{path.name} is not finite")
    return name, entry["shape"], [max(-1.0, min(1.0, value)) for value in values] if name == "image" else values


def run(roctane: Path, case: Path, flags: list[str]) -> dict[str, Any]:
    """Returns the report of the case's last run."""
    (case / "out.safetensors").unlink(missing_ok=True)
    for arguments in json.loads((case / "case.json").read_text())["runs"]:
        done = subprocess.run([roctane, *arguments, *flags, "--json"], cwd=case, capture_output=True, text=True)
        if done.returncode:
            raise Failure(done.stderr.strip() or f"exit status {done.returncode}")
    return json.loads(done.stdout)


def compare(case: Path, report: dict[str, Any]) -> str:
    *found, values = read_tensor(case / "out.safetensors")
    *expected, reference = read_tensor(case / "expected.safetensors")
    if found != expected:
        raise Failure(f"the result is {found}, and the reference {expected}")
    error, tolerance = math.dist(values, reference) / math.hypot(*reference), TOLERANCES[report["dtype"]]
    line = f"{error:.1e} in {report['dtype']} on {report['matrix']}, {report['tiles']} tiles, {report['peak_bytes']} B"
    if error > tolerance:
        raise Failure(f"{line}: past {tolerance}")
    return line


def least_budget(roctane: Path, case: Path, flags: list[str]) -> int:
    """The refusal of a budget names the least that would do."""
    try:
        run(roctane, case, [*flags, "--memory-budget", "1K"])
    except Failure as refusal:
        if least := re.search(r"need [^(]*\((\d+) bytes\)", str(refusal)):
            return int(least[1])
        raise
    raise Failure("a budget of 1 KiB was not refused")


def check(roctane: Path, case: Path, flags: list[str], tight: bool) -> None:
    whole = run(roctane, case, flags)
    print(f"{case.name:14} {compare(case, whole)}", flush=True)
    if tight:
        least = least_budget(roctane, case, flags)
        # The smallest tiles themselves are mostly halo, and slow on the simulator.
        budget = least + max(0, whole["planned_bytes"] - least) // 4
        report = run(roctane, case, [*flags, "--memory-budget", str(budget)])
        if report["peak_bytes"] > budget:
            raise Failure(f"the peak of {report['peak_bytes']} B is past the budget of {budget} B")
        print(f"{'':14} {compare(case, report)} of {budget} B", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--roctane", type=Path, default=Path(__file__).parent.parent / "target/debug/roctane")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the cases to run")
    parser.add_argument("--tight", action="store_true", help="run each again in a budget near its least")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if not any(flag.startswith("--dtype") for flag in flags):
        flags += ["--dtype", "f32"]
    names = arguments.only or sorted(path.parent.name for path in arguments.folder.glob("*/case.json"))
    if not names:
        sys.exit(f"{arguments.folder} holds no cases; make them with scripts/make_model_cases.py")
    failed = []
    for name in names:
        try:
            check(arguments.roctane.resolve(), arguments.folder / name, flags, arguments.tight)
        except (Failure, OSError) as failure:
            print(f"{name:14} FAILED: {failure}", flush=True)
            failed.append(name)
    if failed:
        sys.exit(f"{len(failed)} of {len(names)} cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
