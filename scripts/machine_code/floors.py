"""The least static bound (model.py) that each hot kernel may have. Raise a floor when its kernel gets better."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .chips import Chip
from .model import Work, cost
from .objects import Kernel

Defines = dict[str, int]
F16, BF16 = 1, 2
MFMA = 4
# The order of a row's figures. gfx1151 runs gfx1100's instructions.
COLUMNS = {"gfx1100": 0, "gfx1151": 0, "gfx1201": 1, "gfx942": 2}


@dataclass(frozen=True)
class Floor:
    """It holds for every kernel of this name whose program has these defines."""

    label: str
    kernel: str
    defines: Defines
    work: Callable[[Defines], Work]
    # For RDNA3, RDNA4 and gfx942, and for gfx942 with no overlap, which shows a loss that its 100 would hide.
    percents: tuple[int, int, int, int]
    most_stalls: tuple[int, int, int] | None = None


def convolution(dtype: int, channels: int, percents: tuple[int, int, int, int], stalls: tuple[int, int, int]) -> Floor:
    """The whole kernel, with its norm, residual and moments."""
    label = f"{'f16' if dtype == F16 else 'bf16'} convolution, {channels}"
    defines = {"DTYPE": dtype, "KERNEL": 3, "NORM": 2, "ALIGNED": 1, "WAVES_ACROSS": 4}
    return Floor(label, "conv", defines, lambda _: Work(trips=[3], turns=channels // 32), percents, stalls)


def wide_attention(defines: Defines) -> Work:
    """A round of a head 512 wide: its loop over the head, then that over the round's keys. None is past the end."""
    depth = (32 if defines["MATRIX"] == MFMA else 16) * defines["AHEAD"]
    return Work(trips=[512 // depth, 32 * defines["WAVES_ACROSS"] // depth], lean=True)


def dense(weights: str, lie: int, percents: tuple[int, int, int, int], stalls: tuple[int, int, int]) -> Floor:
    """The large block of a layer."""
    defines = {"DTYPE": BF16, "LEFT_LIE": 0, "RIGHT_LIE": lie, "ROWS": 4, "COLUMNS": 2}
    return Floor(f"bf16 dense, {weights}", "dense", defines, lambda _: Work(), percents, stalls)


def widened(label: str, code: int, percents: tuple[int, int, int, int]) -> Floor:
    """The large block of a layer with small weights, whose format has this code."""
    defines = {"DTYPE": BF16, "FORMAT": code, "WAVES_DEEP": 1}
    return Floor(f"bf16 widened, {label}", "widened", defines, lambda _: Work(lean=True), percents)


def heads(width: int, percents: tuple[int, int, int, int]) -> Floor:
    """A round that masks no key and moves no peak."""
    defines = {"DTYPE": BF16, "HEAD_WIDTH": width, "BIASED": 0}
    return Floor(f"bf16 attention, {width}", "heads", defines, lambda _: Work(lean=True), percents, (0, 0, 0))


FLOORS = [
    convolution(BF16, 128, (91, 83, 100, 58), (0, 0, 0)),
    convolution(BF16, 512, (93, 88, 100, 62), (0, 0, 0)),
    convolution(F16, 128, (92, 86, 100, 62), (0, 0, 0)),
    convolution(F16, 512, (95, 91, 100, 66), (0, 0, 0)),
    Floor(
        "bf16 gemm",
        "gemm",
        {"DTYPE": BF16, "ALIGNED": 1, "WAVES_ACROSS": 4},
        lambda _: Work(lean=True),
        (95, 90, 100, 78),
        (0, 0, 0),
    ),
    dense("[out, in]", 0, (98, 96, 100, 97), (0, 0, 0)),
    dense("[in, out]", 1, (96, 92, 100, 89), (0, 1, 0)),
    widened("Q4_K", 12, (86, 85, 100, 58)),
    widened("E4M3", 64, (79, 78, 78, 49)),
    heads(64, (81, 68, 74, 47)),
    heads(128, (90, 81, 100, 61)),
    Floor(
        "bf16 attention, 512",
        "attention",
        {"DTYPE": BF16, "MASKED": 0, "COLUMNS": 2},
        wide_attention,
        (94, 91, 100, 82),
        (49, 3, 3),
    ),
]


def check_floors(arch: str, chip: Chip, kernels: list[Kernel], complete: bool) -> Iterator[tuple[str, list[str]]]:
    """A line of the report for each bound, with its faults. If the kernels are `complete`, each floor must find one."""
    if arch not in COLUMNS or not chip.rates:
        return
    column = COLUMNS[arch]
    for floor in FLOORS:
        name = f"{arch}: {floor.label}"
        matches = [k for k in kernels if k.name == floor.kernel and floor.defines.items() <= k.defines.items()]
        if complete and not matches:
            yield f"  {floor.label:<24} no kernel", [f"{name} has a floor and no kernel"]
        for kernel in matches:
            found = cost(kernel.code, floor.work(kernel.defines))
            bounds = [(found.bound(chip.rates), floor.percents[column], "")]
            if chip.rates.blocking < chip.rates.matrix:
                bounds.append((found.bound(chip.rates, overlap=False), floor.percents[-1], " with no overlap"))
            faults = [
                f"{name} can reach {bound}% of the matrix peak{how}, under its floor of {least}% ({kernel.program})"
                for bound, least, how in bounds
                if bound < least
            ]
            if floor.most_stalls and (stalls := found.loop["stalls"]) > (most := floor.most_stalls[column]):
                faults.append(f"{name} waits for a fresh load {stalls} times a turn, over its limit of {most}")
            shares = ", ".join(f"{bound}%{how}" for bound, _, how in bounds)
            yield f"  {floor.label:<24} at most {shares}: {found}", faults
