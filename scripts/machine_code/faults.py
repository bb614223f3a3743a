"""What no kernel's machine code may do."""

import re
from collections.abc import Iterator

from .chips import LDS_LIMIT, Chip
from .loops import Flow
from .objects import Code, Kernel

MATRIX_KERNELS = ("conv", "gemm", "attention", "dense", "heads", "widened")
SCATTERED = 2  # in panel.h
# A main loop may also read a few scalars, such as a norm's scale, so the rule is a share of its bytes.
WIDE_SHARE = 0.75
WIDE_BYTES = {"memory": 16, "LDS": 8}


def loads(loop: Code, space: str) -> list[int]:
    """The bytes that a lane gets from each load of one space."""
    prefix = r"ds_(load|read)" if space == "LDS" else r"(global|flat|buffer)_load"
    return [this.lane_bytes for this in loop if re.match(prefix, this.name)]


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
    nest = Flow(kernel.code).main_loops(multiply)
    if not nest:
        yield f"has no loop with {multiply}"
        return
    # The outer loop feeds LDS, and the inner one the multiplies. The unaligned variants exist to gather elements,
    # as the scattered ones do, and the masked ones gather those of a bias.
    defines = kernel.defines
    scattered = defines.get("LEFT_LIE") == SCATTERED
    gathers = not defines.get("ALIGNED", 1) or scattered or defines.get("MASKED") or defines.get("BIASED")
    feeds = {"LDS": nest[-1]} | ({} if gathers else {"memory": nest[0]})
    if not loads(nest[0], "memory"):
        yield "has a main loop with no load that this script knows"
    for space, loop in feeds.items():
        sizes = loads(loop, space)
        wide = sum(size for size in sizes if size >= WIDE_BYTES[space])
        if wide < WIDE_SHARE * sum(sizes):
            yield f"reads only {wide} of its main loop's {sum(sizes)} bytes of {space} in wide loads"
