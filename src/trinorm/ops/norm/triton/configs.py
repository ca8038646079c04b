"""How rows are divided among programs and threads: what the two passes have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict, cast

from torch import Tensor

from trinorm.ops.norm.key import Key
from trinorm.ops.norm.layouts import LARGEST_SMALL_OFFSET, Layout
from trinorm.ops.norm.options import Options
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two

VECTOR = 8  # the 16-bit elements that one load instruction fetches
MOST_THREADS = 1024
MOST_SEGMENTS = 256
REGISTERS = 1 << 16  # a multiprocessor's
# With fewer blocks of rows than this, a program's partial sums would be as much traffic as its rows.
LEAST_BLOCKS = 4
_WIDEST_RESIDENT_TRANSPOSED = 1024
_MOST_CHUNKS = 32
# Even widths are loaded in pairs at least, which is faster than shifting them.
_SHIFTED_WIDTHS = range(385, 8192, 2)
_SHORTEST_RUN = 16  # of columns, which is a sector in 16 bits


class ForwardPointers(NamedTuple):
    """In the kernels' order."""

    x: Tensor
    residual: Tensor | None
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    y: Tensor
    total: Tensor | None
    statistics: Tensor | None


class BackwardPointers(NamedTuple):
    """In the kernels' order, up to the shares of the weight's and the bias's gradients."""

    x: Tensor
    gate: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    statistics: Tensor | None
    dy: Tensor
    ds: Tensor | None
    dx: Tensor | None
    dr: Tensor | None
    dg: Tensor | None


class Settings(TypedDict, total=False):
    """The values that the kernels of one pass choose from, by parameter name, and Triton's options."""

    x_layout: tuple[int, ...]
    x_like: tuple[int, ...] | None
    r_layout: tuple[int, ...]
    s_layout: tuple[int, ...]
    y_layout: tuple[int, ...]
    g_layout: tuple[int, ...] | None
    dx_layout: tuple[int, ...]
    dy_layout: tuple[int, ...]
    dy_like: tuple[int, ...] | None
    ds_layout: tuple[int, ...]
    row_blocks: int
    row_count: int
    groups: int | None
    width: int
    eps: float
    weight_offset: float | None
    ahead: int
    whole_rows: bool  # whether no row may be cut into segments
    CENTER: bool
    GATE: str
    SILU: bool
    REFINE: bool
    ROWS: int
    BLOCK: int
    CHUNKS: int
    SHIFTED: bool
    FULL: bool  # whether the chunks end where the row does
    PACKED: bool
    IS_NVIDIA: bool
    TEAM: int
    PATIENCE: int
    STAGES: int
    SPREAD: int
    X_CHANNEL_FIRST: bool
    DY_CHANNEL_FIRST: bool
    ALIGN: int
    LARGE: bool
    KEPT: int
    COLUMNWISE: bool
    REREAD: bool
    DX_LIKE_X: bool
    PREFETCH: int
    AHEAD: int
    num_warps: int
    maxnreg: int
    enable_fp_fusion: bool


@dataclass(frozen=True)
class Config:
    rows: int  # of a tile
    block: int  # a tile's columns
    warps: int
    streamed: bool = False  # a row passes through registers tile by tile, rather than staying there whole
    stages: int = 1  # how deep the backward's loads are pipelined
    programs_per_sm: int = 1  # sizes the grid of a kernel that loops, and else how far ahead it prefetches
    # The row is not kept in fp32. The forward keeps its 16 bits. The backward reads it again from the cache, and if
    # streamed, works in teams.
    reread: bool = False
    prefetch: bool = False  # a program asks L2 for the rows that come next


def warps_of(threads: int, facts: DeviceFacts) -> int:
    return max(threads // facts.warp_size, 1)


def registers_of(config: Config, facts: DeviceFacts) -> int:
    """The most that a thread may have. Programs that do not all fit at once would run in two waves."""
    return min(REGISTERS // (config.programs_per_sm * config.warps * facts.warp_size) // 8 * 8, 255)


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


def narrowed(config: Config, key: Key, width: int, facts: DeviceFacts) -> Config:
    """Keys hold rounded widths. Where the real one forces short loads, a thread keeps to one load a chunk.

    A row then stays with the same threads, and its last chunk wastes few lanes.
    """
    if config.streamed or key.channel_first != "neither" or not facts.is_gpu:
        return config
    shortest = max(config.block * math.gcd(VECTOR, width) // VECTOR, next_power_of_two(ceil_div(width, _MOST_CHUNKS)))
    return replace(config, block=min(max(shortest, _SHORTEST_RUN), config.block))


def can_shift(tensors: Sequence[Tensor | None], config: Config, options: Options) -> bool:
    """Whether these rows need the shifted loads that `tiles` describes, and allow them."""
    x, *others = (tensor for tensor in tensors if tensor is not None)
    width, last = math.prod(options.normalized_shape(x.shape)), x.dim() - options.dims
    return (
        width in _SHIFTED_WIDTHS
        and config.block >= 2 * VECTOR * VECTOR
        and options.input_axis == options.output_axis == last
        and not (options.grouped or config.streamed)
        and all(each.itemsize == 2 and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (x, *others))
    )


def is_in_words(tensors: Sequence[Tensor], layouts: Mapping[str, Layout]) -> bool:
    """Whether loads are 16 bytes wide. Shorter ones take more registers than the widest rows leave."""
    is_aligned = all(tensor.data_ptr() % 16 == 0 for tensor in tensors)
    return is_aligned and all(layout.alignment == VECTOR for layout in layouts.values())


def common_settings(
    layouts: Mapping[str, Layout], config: Config, options: Options, groups: int | None, shifted: bool
) -> Settings:
    """Every value that the kernels of one pass have in common, by parameter name."""
    first = layouts["x_layout"]
    largest = max(2 * first.row_count, first.width, *(layout.last_offset for layout in layouts.values()))
    turn = VECTOR if shifted else 1
    arguments = {name: (first.width,) if shifted else layout.argument for name, layout in layouts.items()}
    return {
        "g_layout": None,
        **cast(Settings, arguments),
        "row_blocks": ceil_div(first.row_count, config.rows * turn) * turn,
        "groups": groups,
        "row_count": first.row_count,
        "width": first.width,
        "weight_offset": options.weight_offset or None,
        "CENTER": options.center,
        "GATE": options.gating,
        "SILU": options.gate_activation == "silu",
        "ROWS": config.rows,
        "BLOCK": config.block,
        "CHUNKS": ceil_div(first.width // turn * turn, config.block),
        "SHIFTED": shifted,
        "FULL": first.width % config.block == 0,
        "STAGES": config.stages,
        # A shifted weight takes a load for each element, so neighbouring threads should take neighbouring ones.
        "SPREAD": 0 if shifted or any(layout.is_transposed for layout in layouts.values()) else config.rows,
        "X_CHANNEL_FIRST": first.is_transposed,
        "ALIGN": min(layout.alignment for layout in layouts.values()),
        "LARGE": largest > LARGEST_SMALL_OFFSET,
        "num_warps": config.warps,
    }


def group_count(x: Tensor, options: Options) -> int | None:
    return x.shape[options.input_axis - 1] if options.grouped else None


def keeping_to_groups(programs: int, config: Config, groups: int | None) -> int:
    """About as many programs, so that each row of a program's tile meets one group only as they take turns."""
    step = (groups or 1) // math.gcd(groups or 1, config.rows)
    return max(programs // step, 1) * step


def launch(
    plan: Plan, kernel: Any, grid: Sequence[int], pointers: Sequence[Tensor | None], settings: Settings, **more: Any
) -> None:
    """With those of the settings that this kernel takes."""
    names = {*kernel.arg_names, "num_warps", "maxnreg", "enable_fp_fusion"}
    plan.launch(
        kernel, grid, *pointers, **{name: value for name, value in {**settings, **more}.items() if name in names}
    )


def cut_rows(settings: Settings, config: Config, facts: DeviceFacts) -> tuple[tuple[int, int], int]:
    """The grid of row blocks by segments that fills the GPU, and the tiles in a segment."""
    row_blocks, tiles = settings["row_blocks"], settings["CHUNKS"]
    fitting = facts.sm_count * config.programs_per_sm // row_blocks
    span = tiles if settings.get("whole_rows") else ceil_div(tiles, max(min(fitting, MOST_SEGMENTS), 1))
    return (row_blocks, ceil_div(tiles, span)), span
