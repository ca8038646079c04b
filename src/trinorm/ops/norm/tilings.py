"""How a norm's rows are divided among programs and threads: the choices, and the rules that pick one."""

from dataclasses import dataclass, replace

import torch

from trinorm.ops.norm.layouts import Layout
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up

# The elements of a typical call in each size bucket. A small call is bound by latency, a large one by bandwidth.
SIZES = {"small": 1 << 20, "large": 1 << 26}
_LARGEST_SMALL = 1 << 22

_VECTOR = 8  # the 16-bit elements that one load instruction fetches
_MOST_THREADS = 1024
REGISTERS = 1 << 16  # a multiprocessor's
_WIDEST_RESIDENT = 32768
_WIDEST_PIPELINED = 8192
_WIDEST_RESIDENT_TRANSPOSED = 1024


@dataclass(frozen=True)
class NormKey:
    width: int  # the widest in its bucket
    dtype: str
    center: bool
    residual: bool
    channel_first: str  # "input", "output" or "neither"
    size: str

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)


@dataclass(frozen=True)
class Tiling:
    rows: int  # of a tile
    block: int  # a tile's columns
    warps: int
    streamed: bool = False  # a row passes through registers tile by tile, rather than staying there whole
    stages: int = 1  # how deep the backward's loads are pipelined
    programs_per_sm: int = 1  # sizes the grid of a kernel that loops
    reread: bool = False  # the backward keeps dw and db in registers, but not the row
    prefetch: bool = False  # the backward asks L2 for its next rows


def width_bucket(width: int) -> int:
    if width <= 128 or width > _WIDEST_RESIDENT:
        return min(next_power_of_two(width), 4 * _WIDEST_RESIDENT)
    return round_up(width, 128 if width <= 8192 else 2048)


def norm_key(input: Layout, output: Layout, dtype: torch.dtype, center: bool, residual: bool) -> NormKey:
    channel_first = "output" if output.is_transposed else "input" if input.is_transposed else "neither"
    size = "small" if input.row_count * input.width <= _LARGEST_SMALL else "large"
    return NormKey(width_bucket(input.width), str(dtype).removeprefix("torch."), center, residual, channel_first, size)


def forward_tiling(key: NormKey, facts: DeviceFacts) -> Tiling:
    if key.channel_first != "neither":
        # Channel-first rows are read well in runs of 64, and written well in runs of 128.
        return _transposing(key, facts, 16384 if key.channel_first == "output" else 8192)
    if key.width <= _WIDEST_RESIDENT:
        # LayerNorm's two reductions across 16 warps cost up to six points on rows that 8 warps can hold.
        held = 32 if key.center and 256 * 24 < key.width <= 256 * 32 else 24
        return _resident_forward(key, facts, 16 if key.size == "small" else held)
    if key.size == "small":
        return _streamed(facts, 4096, 256, programs_per_sm=4)
    # One row a multiprocessor is few enough that the second pass finds it in L2.
    return _streamed(facts, 16384 if key.residual or key.itemsize == 4 else 32768, _MOST_THREADS)


def backward_tiling(key: NormKey, facts: DeviceFacts) -> Tiling:
    if key.channel_first != "neither":
        # Triton computes in the upstream gradient's arrangement, and the row-major one takes more registers.
        # Runs of 32 rows fell from 87% of a copy to 65% once the channels were 2 MB apart.
        elements, held = (8192, 64) if key.channel_first == "output" else (16384, 32)
        return replace(_transposing(key, facts, elements, held), prefetch=True)
    if key.width <= _WIDEST_PIPELINED:
        return _pipelined_backward(key, facts, 24)
    if key.width > _WIDEST_RESIDENT // 2:
        return _streamed(facts, 1024, 128, programs_per_sm=4, stages=3)
    # A column takes a register each for dw and db, and two more if the row stays.
    is_crowded = key.width * (3 + key.center) > REGISTERS * 3 // 4
    return Tiling(1, 2048, _warps(256, facts), reread=is_crowded, prefetch=is_crowded)


def forward_candidates(key: NormKey, facts: DeviceFacts) -> list[Tiling]:
    if key.channel_first != "neither":
        others = _transposing_candidates(key, facts)
    elif key.width <= _WIDEST_RESIDENT:
        others = [_resident_forward(key, facts, held) for held in (8, 16, 24, 48)]
    else:
        others = [
            _streamed(facts, block, threads, programs_per_sm=_MOST_THREADS // threads)
            for block, threads in ((2048, 128), (4096, 256), (8192, 512), (16384, 512), (16384, 1024))
        ]
    return list(dict.fromkeys([forward_tiling(key, facts), *others]))


def backward_candidates(key: NormKey, facts: DeviceFacts) -> list[Tiling]:
    usual = backward_tiling(key, facts)
    if key.channel_first != "neither":
        others = [replace(tiling, prefetch=True) for tiling in _transposing_candidates(key, facts)]
    elif key.width <= _WIDEST_PIPELINED:
        # The size of the grid costs no compilation.
        others = [
            replace(tiling, programs_per_sm=max(round(tiling.programs_per_sm * factor), 1))
            for tiling in (usual, _pipelined_backward(key, facts, 16), _pipelined_backward(key, facts, 8))
            for factor in (0.6, 1, 1.5)
        ]
    else:
        others = [_streamed(facts, 8 * threads, threads, 512 // threads, stages=3) for threads in (128, 256)]
        if not usual.streamed:
            others += [
                replace(usual, prefetch=not usual.prefetch),
                replace(usual, block=4096, warps=_warps(512, facts)),
            ]
    return list(dict.fromkeys([usual, *others]))


def _warps(threads: int, facts: DeviceFacts) -> int:
    return max(threads // facts.warp_size, 1)


def _row_threads(width: int, held: int, most: int) -> int:
    """The fewest threads that share a row with at most `held` elements each. A short row takes part of a warp."""
    if width <= 384:
        return ceil_div(width & -width, _VECTOR)
    return min(max(next_power_of_two(ceil_div(width, held)), 32), most)


def _resident_forward(key: NormKey, facts: DeviceFacts, held: int) -> Tiling:
    # Two programs of 512 threads fit a multiprocessor, and one loads while the other computes.
    row_threads = _row_threads(key.width, held, 512 if key.width <= 512 * 32 else _MOST_THREADS)
    block, threads = min(row_threads * _VECTOR, key.width), max(row_threads, 128)
    rows = threads // row_threads * (next_power_of_two(held // _VECTOR) if key.width <= 256 else 1)
    return Tiling(rows, block, _warps(threads, facts))


def _pipelined_backward(key: NormKey, facts: DeviceFacts, held: int) -> Tiling:
    """Sized by the bytes in flight: too few leave the memory idle, and too many scatter its accesses."""
    row_threads = _row_threads(key.width, held, 512)
    block = min(row_threads * _VECTOR, key.width)
    # A program with one row needs no reduction across threads for its dw, so only short rows share one.
    threads, rows = (row_threads, 1) if key.width > 384 else (128, 128 // row_threads * (2 if key.width <= 256 else 1))
    tensors = 3 if key.residual else 2
    tile_bytes = tensors * rows * key.width * key.itemsize
    # What the memory delivers to one multiprocessor in 1.75 µs, which was best on an H100 at every width.
    wanted_bytes = max(1750 * facts.bandwidth // facts.sm_count, 32768)

    stage_bytes = tensors * rows * round_up(key.width, block) * key.itemsize
    spare = facts.shared_memory - 8192
    registers = min(64 + 6 * rows * round_up(key.width, block) // threads, 256)
    fitting = min(REGISTERS // (registers * threads), spare // (2 * stage_bytes))
    programs = max(min(round(wanted_bytes / (2 * tile_bytes)), fitting), 1)
    if threads == 32:
        # An odd number of lone warps loads the schedulers unevenly, which cost two points.
        programs = max(programs // 2 * 2, 1)
    # A program that is alone has no other to load while it waits at a barrier.
    ahead = ceil_div(wanted_bytes, tile_bytes) if programs == 1 else round(wanted_bytes / (programs * tile_bytes))
    ahead = min(max(ahead, 2), 4, spare // (programs * stage_bytes))
    return Tiling(rows, block, _warps(threads, facts), stages=ahead + 1 if ahead > 1 else 1, programs_per_sm=programs)


def _streamed(facts: DeviceFacts, block: int, threads: int, programs_per_sm: int = 1, stages: int = 1) -> Tiling:
    return Tiling(1, block, _warps(threads, facts), streamed=True, stages=stages, programs_per_sm=programs_per_sm)


def _transposing(key: NormKey, facts: DeviceFacts, elements: int, held: int = 64) -> Tiling:
    """About `elements` a tile, in rows enough for whole sectors. Pipelined loads would collide in shared memory."""
    if key.width > _WIDEST_RESIDENT_TRANSPOSED:
        return Tiling(32, elements // 64, _warps(elements // held, facts), streamed=True, programs_per_sm=4)
    block = next_power_of_two(key.width)
    if key.size == "small":
        elements, held = elements // 4, held // 2
    rows = min(max(elements // block, 32 if block <= 512 and key.size == "large" else 16), 256)
    fitting = 512 if held <= 32 else 256  # threads, at 128 or 255 registers each
    threads = min(max(rows * block // held, 32), fitting)
    programs = max((fitting if key.size == "large" else 256) // threads, 1)
    return Tiling(rows, block, _warps(threads, facts), programs_per_sm=programs)


def _transposing_candidates(key: NormKey, facts: DeviceFacts) -> list[Tiling]:
    # Short runs of rows can win a large trial and then lose badly at another stride, which the key does not hold.
    sizes = (8192, 16384) if key.size == "large" else (4096, 8192, 16384)
    return [_transposing(key, facts, elements, held) for elements in sizes for held in (32, 64)]
