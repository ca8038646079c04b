"""The forward pass for rows that fit in registers, and the choice between it and the streamed one.

A program holds ROWS rows as CHUNKS tiles of BLOCK columns. CHUNKS need not be a power of two, so a width of 5120
wastes no lanes, and the tiles are added lane by lane before the one reduction across threads.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from trinorm.ops.norm.key import WIDEST_RESIDENT, Key, key_of
from trinorm.ops.norm.layouts import kernel_layout
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.configs import (
    MOST_THREADS,
    VECTOR,
    Config,
    common_settings,
    launch,
    streaming,
    threads_of_row,
    transposing,
    transposing_candidates,
    warps_of,
)
from trinorm.ops.norm.triton.streamed_forward import normalize_streamed
from trinorm.ops.norm.triton.tiles import (
    aligned,
    chunk_columns,
    index_range,
    load_sum,
    per_element,
    refine,
    row_sum,
    scale_and_shift,
    store_statistics,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if key.channel_first != "neither":
        others = transposing_candidates(key, facts)
    elif key.width <= WIDEST_RESIDENT:
        others = [_resident_forward(key, facts, held) for held in (8, 16, 24, 48)]
    else:
        others = [
            streaming(facts, block, threads, programs_per_sm=MOST_THREADS // threads)
            for block, threads in ((2048, 128), (4096, 256), (8192, 512), (16384, 512), (16384, 1024))
        ]
    return list(dict.fromkeys([_usual(key, facts), *others]))


def _usual(key: Key, facts: DeviceFacts) -> Config:
    if key.channel_first != "neither":
        # Channel-first rows are read well in runs of 64, and written well in runs of 128.
        return transposing(key, facts, 16384 if key.channel_first == "output" else 8192)
    if key.width <= WIDEST_RESIDENT:
        # LayerNorm's two reductions across 16 warps cost up to six points on rows that 8 warps can hold.
        held = 32 if key.center and 256 * 24 < key.width <= 256 * 32 else 24
        return _resident_forward(key, facts, 16 if key.size == "small" else held)
    if key.size == "small":
        return streaming(facts, 4096, 256, programs_per_sm=4)
    # One row a multiprocessor is few enough that the second pass finds it in L2.
    return streaming(facts, 16384 if key.residual or key.itemsize == 4 else 32768, MOST_THREADS)


def _resident_forward(key: Key, facts: DeviceFacts, held: int) -> Config:
    # Two programs of 512 threads fit a multiprocessor, and one loads while the other computes.
    row_threads = threads_of_row(key.width, held, 512 if key.width <= 512 * 32 else MOST_THREADS)
    block, threads = min(row_threads * VECTOR, key.width), max(row_threads, 128)
    rows = threads // row_threads * (next_power_of_two(held // VECTOR) if key.width <= 256 else 1)
    return Config(rows, block, warps_of(threads, facts))


TUNABLE = Tunable("norm.forward", Key, candidates)


def normalize(plan: Plan, pointers: Sequence[Any], options: Options) -> None:
    """`pointers` are the kernel's."""
    x, residual, _, _, y, total, _ = pointers
    config = configure(plan, TUNABLE, key_of(x, y, residual, options, is_backward=False))
    layouts = {
        name: kernel_layout(x if tensor is None else tensor, options.input_axis, options.dims)
        for name, tensor in (("x_layout", x), ("r_layout", residual), ("s_layout", total))
    }
    layouts["y_layout"] = kernel_layout(y, options.output_axis, options.dims)
    settings = common_settings(layouts, config, options)
    settings |= {"eps": options.eps, "REFINE": (options.sum_dtype or x.dtype) == torch.float32}
    if config.streamed:
        normalize_streamed(plan, pointers, config, settings)
    else:
        launch(plan, norm_forward, (ceil_div(settings["row_count"], config.rows),), pointers, settings)


@triton.jit
def norm_forward(
    X, R, W, B, Y, S, STATS,
    x_layout, r_layout, y_layout, s_layout, row_count, width, eps, weight_offset,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr,
    REFINE: tl.constexpr, SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    width = aligned(width, ALIGN)
    rows = index_range(tl.program_id(0), ROWS, LARGE)[:, None]
    in_rows = rows < row_count

    xs = ()
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        x = load_sum(X, R, S, x_layout, r_layout, rows, cols, in_rows & in_width, ALIGN)
        xs = xs + (x,)
        total += x

    if S is not None:
        # In place, S is R: no thread may write it while another has yet to read it.
        tl.debug_barrier()
        for chunk in tl.static_range(CHUNKS):
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
            store_tile(S, s_layout, rows, cols, in_rows & in_width, xs[chunk], ALIGN)

    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTER:
        mean = per_element(row_sum(total), width)
    deviations = ()
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for chunk in tl.static_range(CHUNKS):
        deviation = xs[chunk]
        if CENTER:
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
            deviation = tl.where(in_width, deviation - mean, 0.0)
        deviations = deviations + (deviation,)
        total += deviation
        squares += deviation * deviation

    drift = tl.zeros((ROWS, 1), tl.float32)
    if CENTER and REFINE:
        drift, square = refine(total, squares, width)
    else:
        square = row_sum(squares)
    rstd = tl.rsqrt(square / width + eps)

    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        y = scale_and_shift((deviations[chunk] - drift) * rstd, W, B, cols, in_width, weight_offset, SPREAD)
        store_tile(Y, y_layout, rows, cols, in_rows & in_width, y, ALIGN)
    if STATS is not None:
        store_statistics(STATS, rows, row_count, in_rows, mean + drift, rstd, CENTER)
