#!/usr/bin/env python3
"""Compiles every kernel with AMD's hiprtc, and checks the machine code. It needs LLVM's binary tools, and no GPU.

No kernel may spill, use scratch or pass the chip's LDS. The main loop of each matrix kernel must multiply with the
chip's matrix instruction and load in wide pieces. The hot kernels' registers, occupancy and static bounds are printed,
and no bound may fall below its floor in machine_code/floors.py. Every source must make do with kernels/prelude.h.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine_code.chips import CHIPS, DTYPES, FMA, Chip
from machine_code.faults import MATRIX_KERNELS, faults
from machine_code.floors import BF16, check_floors
from machine_code.hiprtc import compile_file
from machine_code.objects import Kernel, kernels_in
from machine_code.tools import ROOT, rocm, run

DECODE_KERNELS = ("conv", "gemm", "attention")


def hot_table(arch: str, chip: Chip, kernels: list[Kernel]) -> Iterator[str]:
    """A line for the widest aligned variant of each kernel in which a decode spends its time."""
    hot: dict[str, Kernel] = {}
    candidates = [kernel for kernel in kernels if kernel.name in DECODE_KERNELS and kernel.defines.get("ALIGNED", 1)]
    for kernel in sorted(candidates, key=lambda kernel: kernel.defines["WAVES_ACROSS"] * kernel.defines["COLUMNS"]):
        defines = kernel.defines
        fused = " after norm" if defines.get("NORM", -1) >= 0 else " upsampling" if defines.get("KERNEL") == 2 else ""
        hot[f"{DTYPES[defines['DTYPE']]:<5} {kernel.name}{fused}"] = kernel
    yield f"{arch:<26} VGPRs SGPRs    LDS waves/SIMD"
    for label, kernel in sorted(hot.items()):
        vector, scalar, lds = (kernel.notes[key] for key in ("vgpr_count", "sgpr_count", "group_segment_fixed_size"))
        yield f"  {label:<24} {vector:>5} {scalar:>5} {lds:>6} {kernel.occupancy(chip):>10}"


def check_prelude(arch: str, kernels: list[Kernel]) -> None:
    """Compiles a program of each source and class again. The runtime passes over a gap in the prelude, slowly."""
    programs = {(k.program.split("-")[0], k.defines.get("CLASS"), k.defines.get("FUNCTIONS")): k for k in kernels}
    for (source, *_), kernel in programs.items():
        # A generated program's header is no file. The rest of it is that of elementwise.hip and rows.hip.
        if "EXPRESSION" not in kernel.defines:
            compile_file(ROOT / f"kernels/{source}.hip", arch, kernel.defines)


def check(arch: str, arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """One chip's report, and its faults."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        only = ["--only", arguments.only] if arguments.only else []
        run(arguments.roctane, "kernels", "--arch", arch, "--out", folder, *only)
        kernels = [kernel for path in sorted(Path(folder).glob("*.co")) for kernel in kernels_in(path, arch)]
    if arch == "gfx1100":
        check_prelude(arch, kernels)
    report, found = [], []
    if chip := CHIPS[arch]:
        report = list(hot_table(arch, chip, kernels))
        found = [f"{arch}: {k.name} of {k.program} {fault}" for k in kernels for fault in faults(k, chip)]
        for line, losses in check_floors(arch, chip, kernels, complete=not arguments.only):
            report.append(line)
            found += losses
    # Only a matrix unit has small weights widened for it.
    wanted = set(MATRIX_KERNELS) - (set() if chip and chip.multiplies[BF16] != FMA else {"widened"})
    absent = set() if arguments.only else wanted - {kernel.name for kernel in kernels}
    found += [f"{arch}: there is no kernel named {name}" for name in sorted(absent)]
    done = "compiled and checked" if chip else "compiled"
    return [*report, f"{arch}: {done} {len(kernels)} kernels in {time.monotonic() - start:.0f} s"], found


def main() -> None:
    """Checks the chips, in a process each because hiprtc compiles one program at a time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", action="append", choices=list(CHIPS), help="a chip to check (default: all)")
    parser.add_argument("--only", metavar="TEXT", help="check only the programs whose names contain this")
    parser.add_argument("--roctane", default=ROOT / "target/debug/roctane", help="the command (default: %(default)s)")
    arguments = parser.parse_args()
    if not shutil.which(arguments.roctane):
        sys.exit(f"error: there is no {arguments.roctane}; run `cargo build` first")
    os.environ["ROCM_PATH"] = rocm()
    os.environ.setdefault("ROCTANE_CACHE_DIR", str(ROOT / "target/test-kernels"))

    all_faults = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for report, found in pool.map(lambda arch: check(arch, arguments), arguments.arch or CHIPS):
            print(*report, *found, sep="\n", flush=True)
            all_faults += found
    if all_faults:
        sys.exit(f"error: the machine code has {len(all_faults)} faults")


if __name__ == "__main__":
    main()
