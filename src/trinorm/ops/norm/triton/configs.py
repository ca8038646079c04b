"""How rows are divided among programs and threads: what the two passes have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trinorm.ops.norm.key import Key
from trinorm.ops.norm.layouts import LARGEST_SMALL_OFFSET, Layout
from trinorm.ops.norm.options import Options
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two

VECTOR = 8  # the 16-bit elements that one load instruction fetches
MOST_THREADS = 1024
MOST_SEGMENTS = 256
# With fewer blocks of rows than this, a program's partial sums would be as much traffic as its rows.
LEAST_BLOCKS = 4
_WIDEST_RESIDENT_TRANSPOSED = 1024

Settings = dict[str, Any]


@dataclass(frozen=True)
class Config:
    rows: int  # of a tile
    block: int  # a tile's columns
    warps: int
    streamed: bool = False  # a row passes through registers tile by tile, rather than staying there whole
    stages: int = 1  # how deep the backward's loads are pipelined
    programs_per_sm: int = 1  # sizes the grid of a kernel that loops
    reread: bool = False  # the backward keeps dw and db in registers, but not the row
    prefetch: bool = False  # the backward asks L2 for its next rows


def warps_of(threads: int, facts: DeviceFacts) -> int:
    return max(threads // facts.warp_size, 1)


def threads_of_row(width: int, held: int, most: int) -> int:
    """The fewest threads that share a row with at most `held` elements each. A short row takes part of a warp."""
    if width <= 384:
        return ceil_div(width & -width, VECTOR)
    return min(max(next_power_of_two(ceil_div(width, held)), 32), most)


def streaming(facts: DeviceFacts, block: int, threads: int, programs_per_sm: int = 1, stages: int = 1) -> Config:
    return Config(1, block, warps_of(threads, facts), streamed=True, stages=stages, programs_per_sm=programs_per_sm)


def transposing(key: Key, facts: DeviceFacts, elements: int, held: int = 64) -> Config:
    """About `elements` a tile, in rows enough for whole sectors. Pipelined loads would collide in shared memory."""
    if key.width > _WIDEST_RESIDENT_TRANSPOSED:
        return Config(32, elements // 64, warps_of(elements // held, facts), streamed=True, programs_per_sm=4)
    block = next_power_of_two(key.width)
    if key.size == "small":
        elements, held = elements // 4, held // 2
    rows = min(max(elements // block, 32 if block <= 512 and key.size == "large" else 16), 256)
    fitting = 512 if held <= 32 else 256  # threads, at 128 or 255 registers each
    threads = min(max(rows * block // held, 32), fitting)
    programs = max((fitting if key.size == "large" else 256) // threads, 1)
    return Config(rows, block, warps_of(threads, facts), programs_per_sm=programs)


def transposing_candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    # Short runs of rows can win a large trial and then lose badly at another stride, which the key does not hold.
    sizes = (8192, 16384) if key.size == "large" else (4096, 8192, 16384)
    return [transposing(key, facts, elements, held) for elements in sizes for held in (32, 64)]


def common_settings(layouts: Mapping[str, Layout], config: Config, options: Options) -> Settings:
    """Every value that the kernels of one pass have in common, by parameter name."""
    first = layouts["x_layout"]
    largest = max(2 * first.row_count, first.width, *(layout.last_offset for layout in layouts.values()))
    return {name: layout.argument for name, layout in layouts.items()} | {
        "row_count": first.row_count,
        "width": first.width,
        "weight_offset": options.weight_offset,
        "CENTER": options.center,
        "ROWS": config.rows,
        "BLOCK": config.block,
        "CHUNKS": ceil_div(first.width, config.block),
        "STAGES": config.stages,
        "SPREAD": 0 if any(layout.is_transposed for layout in layouts.values()) else config.rows,
        "X_CHANNEL_FIRST": first.is_transposed,
        "ALIGN": min(layout.alignment for layout in layouts.values()),
        "LARGE": largest > LARGEST_SMALL_OFFSET,
        "num_warps": config.warps,
    }


def launch(
    plan: Plan, kernel: Any, grid: Sequence[int], pointers: Sequence[Tensor | None], settings: Settings, **more: Any
) -> None:
    """With those of the settings that this kernel takes."""
    names = {*kernel.arg_names, "num_warps", "maxnreg"}
    plan.launch(kernel, grid, *pointers, **{name: value for name, value in (settings | more).items() if name in names})


def cut_rows(settings: Settings, config: Config, facts: DeviceFacts) -> tuple[tuple[int, int], int]:
    """The grid of row blocks by segments that fills the GPU, and the tiles in a segment."""
    row_blocks, tiles = ceil_div(settings["row_count"], config.rows), settings["CHUNKS"]
    fitting = facts.sm_count * config.programs_per_sm // row_blocks
    span = ceil_div(tiles, max(min(fitting, MOST_SEGMENTS), 1))
    return (row_blocks, ceil_div(tiles, span)), span
