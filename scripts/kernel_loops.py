#!/usr/bin/env python3
"""Compiles one kernel file with AMD's hiprtc, and prints its hot loops, bounds and registers. It needs no Rust build.

WAVE and MATRIX follow from the chip unless they are given, and DTYPE is bf16. For example:

    scripts/kernel_loops.py kernels/gemm.hip ALIGNED=1 ROWS=4 COLUMNS=1 WAVES_DOWN=1 WAVES_ACROSS=4 AHEAD=0 \\
        RESIDENT=1 --lean
"""

import argparse
import tempfile
from pathlib import Path

from machine_code.chips import CHIPS, DTYPES, Chip
from machine_code.faults import faults
from machine_code.hiprtc import compile_file
from machine_code.model import Work, cost, hot_loop
from machine_code.objects import Kernel, kernels_in

KNOWN = {arch: chip for arch, chip in CHIPS.items() if chip}


def define(text: str) -> tuple[str, int]:
    name, value = text.split("=")
    return name, int(value)


def describe(kernel: Kernel, chip: Chip, work: Work) -> str:
    found, notes = cost(kernel.code, work), kernel.notes
    parts = [
        str(found) if found.loop else "no loop",
        f"{notes['vgpr_count']} VGPRs, {notes['sgpr_count']} SGPRs, {notes['group_segment_fixed_size']} bytes of LDS, "
        f"{kernel.occupancy(chip)} waves a SIMD",
    ]
    if work.turns:
        parts.append(f"{found.total['vector']} vector in all")
    if chip.rates and found.loop["matrix"]:
        bound, alone = found.bound(chip.rates), found.bound(chip.rates, overlap=False)
        parts.append(f"at most {bound}% of the matrix peak" + (f", {alone}% with no overlap" if alone < bound else ""))
    return "; ".join([*parts, *faults(kernel, chip)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("defines", nargs="*", type=define, metavar="NAME=VALUE")
    parser.add_argument("--arch", action="append", choices=list(KNOWN), help="a chip (default: gfx1100)")
    parser.add_argument("--trips", nargs="+", type=int, default=[], help="the turns of each inner loop, in order")
    parser.add_argument("--turns", type=int, help="count the whole kernel, with this many turns of its hot loop")
    parser.add_argument("--lean", action="store_true", help="leave out the loop's long optional code")
    parser.add_argument("--listing", action="store_true", help="print the code, with each line's runs in one turn")
    arguments = parser.parse_args()
    work = Work(arguments.trips, arguments.turns, arguments.lean)
    for arch in arguments.arch or ["gfx1100"]:
        chip, given = KNOWN[arch], dict(arguments.defines)
        dtype = given.get("DTYPE", DTYPES.index("bf16"))
        defines = {"WAVE": chip.wave, "DTYPE": dtype, "MATRIX": chip.units[dtype], **given}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "".join([arguments.source.stem, *(f"-{n}={v}" for n, v in defines.items()), ".co"]))
            path.write_bytes(compile_file(arguments.source, arch, defines))
            kernels = list(kernels_in(path, arch))
        for kernel in kernels:
            if arguments.listing:
                times = hot_loop(kernel.code, work)
                for this in kernel.code:
                    target = f" -> {this.target:x}" if this.target else ""
                    print(f"{this.address:6x} {times.get(this, '-'):>3} {this.name} {this.operands}{target}")
            print(f"{arch} {kernel.name}: {describe(kernel, chip, work)}")


if __name__ == "__main__":
    main()
