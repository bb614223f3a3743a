#!/usr/bin/env python3
"""Compiles every kernel with AMD's hiprtc, and checks the machine code. It needs LLVM's binary tools, and no GPU.

No kernel may spill, use scratch or pass the chip's LDS. The main loop of each matrix kernel must multiply with the
chip's matrix instruction and load in wide pieces. The registers and occupancy of the hot kernels are printed.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LDS_LIMIT = 64 << 10
SIMDS = 4  # share one LDS: those of a compute unit, or on RDNA of a pair
DTYPES = ("f32", "f16", "bf16")
MATRIX_KERNELS = ("conv", "gemm", "attention")
FMA = r"v_(dual_|pk_)?fma"
# A main loop may also read a few scalars, such as a norm's scale, so the rule is a share of its bytes.
WIDE_SHARE = 0.75
WIDE_BYTES = {"memory": 16, "LDS": 8}


@dataclass(frozen=True)
class Chip:
    """What one SIMD holds, and the instruction that multiplies each of DTYPES."""

    registers: int
    granule: int
    most_waves: int
    lds_pool: int
    multiplies: tuple[str, str, str]


RDNA2 = Chip(1024, 16, 16, 128 << 10, (FMA, "v_dot2", FMA))
RDNA3_AND_4 = Chip(1536, 24, 16, 128 << 10, (FMA, "v_wmma", "v_wmma"))
CDNA = Chip(512, 8, 8, 64 << 10, (FMA, "v_mfma", "v_mfma"))
# A chip with no entry must only compile.
CHIPS: dict[str, Chip | None] = {
    "gfx1030": RDNA2,
    "gfx1031": None,
    "gfx906": None,
    "gfx1100": RDNA3_AND_4,
    "gfx1150": None,
    "gfx1151": RDNA3_AND_4,
    "gfx1201": RDNA3_AND_4,
    "gfx90a": CDNA,
    "gfx942": CDNA,
}


@dataclass(frozen=True)
class Instruction:
    address: int
    name: str
    target: int | None


@dataclass(frozen=True)
class Kernel:
    """One entry point of a code object, with its program's defines and the compiler's notes on it."""

    name: str
    program: str
    defines: dict[str, int]
    notes: dict[str, int]
    code: list[Instruction]


def run(*command: str | Path) -> str:
    """A command's output. A failure ends the check with the command's own words."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"error: `{' '.join(map(str, command))}` ended with {result.returncode}:\n{result.stderr}")
    return result.stdout


def llvm(tool: str) -> str:
    """LLVM 19 is the first that knows gfx1201."""
    found = next(filter(None, (shutil.which(f"llvm-{tool}{suffix}") for suffix in ("-19", ""))), None)
    return found or sys.exit(f"error: llvm-{tool} was not found; install LLVM 19 or later")


def disassemble(path: Path) -> dict[str, list[Instruction]]:
    """Each function's instructions, with the targets of its branches."""
    parts = re.split(r"^([0-9a-f]+) <(\w+)>:$", run(llvm("objdump"), "-d", path), flags=re.MULTILINE)
    functions = {}
    for start, function, body in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
        lines = re.findall(r"^\t(\w+).*// ([0-9A-F]+):[^<\n]*(?:<\w+\+0x([0-9a-f]+)>)?", body, re.MULTILINE)
        functions[function] = [
            Instruction(int(address, 16), name, int(start, 16) + int(offset, 16) if offset else None)
            for name, address, offset in lines
        ]
    return functions


def kernels_in(path: Path, arch: str) -> Iterator[Kernel]:
    """The kernels of one code object, which must be for `arch`."""
    text = run(llvm("readelf"), "--notes", path)
    entries = re.split(r"^  - (?=\.)", text, flags=re.MULTILINE)[1:]
    if not entries or f"amdgcn-amd-amdhsa--{arch}\n" not in text:
        sys.exit(f"error: {path.name} holds no kernel for {arch}")
    functions = disassemble(path) if CHIPS[arch] else defaultdict(list)
    defines = {name: int(value) for name, value in re.findall(r"-(\w+)=(-?\d+)", path.stem)}
    for entry in entries:
        name = re.findall(r"^    \.name: +(\w+)$", entry, re.MULTILINE)[0]
        numbers = re.findall(r"^(?: {4})?\.(\w+): +(\d+)$", entry.replace("true", "1"), re.MULTILINE)
        yield Kernel(name, path.stem, defines, {key: int(value) for key, value in numbers}, functions[name])


def reachable(start: int, edges: dict[int, list[int]]) -> set[int]:
    """Where one step or more can lead."""
    seen: set[int] = set()
    pending = [start]
    while pending:
        new = [step for step in edges[pending.pop()] if step not in seen]
        seen.update(new)
        pending += new
    return seen


def main_loops(code: list[Instruction], multiply: str) -> list[list[Instruction]]:
    """The loop with the most multiplies, then the same inside that one, and so on."""
    steps = set()
    for this, following in zip(code, code[1:], strict=False):
        falls = None if this.name in ("s_branch", "s_endpgm") else following.address
        steps |= {(this.address, step) for step in (falls, this.target) if step}
    multiplies = {this.address for this in code if re.match(multiply, this.name)}
    nest = []
    while (best := max(loops(steps), key=lambda loop: len(loop & multiplies), default=set())) & multiplies:
        nest.append([this for this in code if this.address in best])
        # With the steps to its entries cut, only the loops inside it are left.
        entries = {end for start, end in steps if start not in best and end in best} or {min(best)}
        steps = {(start, end) for start, end in steps if start in best and end in best and end not in entries}
    return nest


def loops(steps: set[tuple[int, int]]) -> list[set[int]]:
    """The addresses of each outermost loop."""
    forward, backward = defaultdict(list), defaultdict(list)
    for start, end in steps:
        forward[start].append(end)
        backward[end].append(start)
    found: list[set[int]] = []
    for head in sorted(end for start, end in steps if end <= start):
        if not any(head in loop for loop in found):
            found.append(reachable(head, forward) & reachable(head, backward))
    return found


def loads(loop: list[Instruction], space: str) -> list[int]:
    """The bytes that a lane gets from each load of one space."""
    prefix = r"ds_(?:load|read)" if space == "LDS" else r"(?:global|flat|buffer)_load"
    sizes = []
    for rest in (found[1] for this in loop if (found := re.fullmatch(prefix + "(.*)", this.name))):
        if words := re.search(r"dword(?:x(\d))?", rest):
            size = 4 * int(words[1] or 1)
        elif bits := re.search(r"_[bui](\d+)", rest):
            size = int(bits[1]) // 8
        else:
            size = 1 if "byte" in rest else 2
        sizes.append(size * 2 if re.match(r"2|_2addr", rest) else size)
    return sizes


def faults(kernel: Kernel, chip: Chip) -> Iterator[str]:
    """All that is wrong with one kernel."""
    notes = kernel.notes
    for kind in ("vgpr", "sgpr"):
        if spilled := notes[f"{kind}_spill_count"]:
            yield f"spills {spilled} {kind.upper()}s"
    if notes["private_segment_fixed_size"] or notes.get("uses_dynamic_stack"):
        yield f"uses {notes['private_segment_fixed_size']} bytes of scratch"
    if notes["group_segment_fixed_size"] > LDS_LIMIT:
        yield f"uses {notes['group_segment_fixed_size']} bytes of LDS"
    if kernel.name not in MATRIX_KERNELS:
        return
    multiply = chip.multiplies[kernel.defines["DTYPE"]]
    nest = main_loops(kernel.code, multiply)
    if not nest:
        yield f"has no loop with {multiply}"
        return
    # The outer loop feeds LDS, and the inner one the multiplies. The unaligned variants exist to gather elements,
    # and the masked ones gather those of a bias.
    gathers = not kernel.defines.get("ALIGNED", 1) or kernel.defines.get("MASKED")
    feeds = {"LDS": nest[-1]} | ({} if gathers else {"memory": nest[0]})
    if not loads(nest[0], "memory"):
        yield "has a main loop with no load that this script knows"
    for space, loop in feeds.items():
        sizes = loads(loop, space)
        wide = sum(size for size in sizes if size >= WIDE_BYTES[space])
        if wide < WIDE_SHARE * sum(sizes):
            yield f"reads only {wide} of its main loop's {sum(sizes)} bytes of {space} in wide loads"


def occupancy(kernel: Kernel, chip: Chip) -> int:
    """The waves on one SIMD, as its registers and the LDS allow."""
    notes = kernel.notes
    granules = -(-notes["vgpr_count"] // chip.granule)
    by_registers = min(chip.most_waves, chip.registers // (granules * chip.granule))
    waves = notes["max_flat_workgroup_size"] // notes["wavefront_size"]
    workgroups = min(by_registers * SIMDS // waves, chip.lds_pool // max(1, notes["group_segment_fixed_size"]))
    return workgroups * waves // SIMDS


def hot_table(arch: str, chip: Chip, kernels: list[Kernel]) -> Iterator[str]:
    """A line for the widest aligned variant of each matrix kernel, which is where a decode spends its time."""
    hot: dict[str, Kernel] = {}
    candidates = [kernel for kernel in kernels if kernel.name in MATRIX_KERNELS and kernel.defines.get("ALIGNED", 1)]
    for kernel in sorted(candidates, key=lambda kernel: kernel.defines["WAVES_ACROSS"] * kernel.defines["COLUMNS"]):
        defines = kernel.defines
        fused = " after norm" if defines.get("NORM", -1) >= 0 else " upsampling" if defines.get("KERNEL") == 2 else ""
        hot[f"{DTYPES[defines['DTYPE']]:<5} {kernel.name}{fused}"] = kernel
    yield f"{arch:<26} VGPRs SGPRs    LDS waves/SIMD"
    for label, kernel in sorted(hot.items()):
        vector, scalar, lds = (kernel.notes[key] for key in ("vgpr_count", "sgpr_count", "group_segment_fixed_size"))
        yield f"  {label:<24} {vector:>5} {scalar:>5} {lds:>6} {occupancy(kernel, chip):>10}"


def check(arch: str, arguments: argparse.Namespace) -> tuple[list[str], list[str]]:
    """One chip's report, and its faults."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        only = ["--only", arguments.only] if arguments.only else []
        run(arguments.roctane, "kernels", "--arch", arch, "--out", folder, *only)
        kernels = [kernel for path in sorted(Path(folder).glob("*.co")) for kernel in kernels_in(path, arch)]
    report, found = [], []
    if chip := CHIPS[arch]:
        report = list(hot_table(arch, chip, kernels))
        found = [f"{arch}: {k.name} of {k.program} {fault}" for k in kernels for fault in faults(k, chip)]
    absent = set() if arguments.only else set(MATRIX_KERNELS) - {kernel.name for kernel in kernels}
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
    rocm = os.environ.get("ROCTANE_TEST_ROCM") or run(ROOT / "scripts/fetch-rocm").strip()
    os.environ["ROCM_PATH"] = rocm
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
