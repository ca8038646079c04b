"""The forward pass for rows of any width, which pass through registers a tile at a time, twice.

Where there are too few rows to fill the GPU, each row is cut into segments of `span` tiles, one a program.
"""

import torch
import triton
import triton.language as tl

from trinorm.ops.norm.triton.configs import (
    MOST_SEGMENTS,
    Config,
    ForwardPointers,
    Settings,
    cut_rows,
    launch,
)
from trinorm.ops.norm.triton.tiles import (
    aligned,
    first_index,
    index_range,
    load_gate,
    load_statistics,
    load_sum,
    load_tile,
    per_element,
    refine,
    row_sum,
    scale_and_shift,
    segment_tiles,
    store_segment,
    store_statistics,
    store_tile,
)
from trinorm.runtime.plan.record import Plan


def normalize_streamed(plan: Plan, pointers: ForwardPointers, config: Config, settings: Settings) -> None:
    x, residual, gate, _, _, _, total, statistics = pointers
    (grid, span), row_count = cut_rows(settings, config, plan.facts), settings["row_count"]
    if grid[1] > 1:
        moments = plan.new((grid[1], 2, row_count), torch.float32)
        statistics = plan.new((2, row_count), torch.float32) if statistics is None else statistics
        segments = {"segment_count": grid[1], "segment_width": span * config.block, "SEGMENTS": MOST_SEGMENTS}
        launch(plan, norm_segment_moments, grid, (x, residual, gate, total, moments), settings, span=span)
        launch(plan, norm_merge_moments, (row_count,), (moments, statistics), settings, num_warps=1, **segments)
    pointers = pointers._replace(statistics=statistics)
    launch(plan, norm_streamed_forward, grid, pointers, settings, span=span, CUT=grid[1] > 1)


@triton.jit
def store_sum(S, s_layout, rows, cols, inside, x, ALIGN: tl.constexpr):
    if S is not None:
        # In place, S is R: no thread may write it while another has yet to read it.
        tl.debug_barrier()
        store_tile(S, s_layout, rows, cols, inside, x, ALIGN)


@triton.jit
def scan_segment(
    X, R, G, S, x_layout, r_layout, g_layout, s_layout, rows, in_rows, width, span,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REFINE: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr, WRITE_SUM: tl.constexpr,
):  # fmt: skip
    """The segment's mean and sum of squared deviations, merged tile by tile (Chan's formula)."""
    first, end = segment_tiles(width, span, BLOCK)
    mean = tl.zeros((ROWS, 1), tl.float32)
    square = tl.zeros((ROWS, 1), tl.float32)
    count = 0.0
    for tile in range(first, end):
        cols = index_range(tile, BLOCK, LARGE)
        inside = in_rows & (cols < width)
        x = load_sum(X, R, S, x_layout, r_layout, rows, cols, inside, ALIGN, "evict_last")
        if GATE == "first":
            x *= load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN, "evict_last")[0]
        if WRITE_SUM:
            store_sum(S, s_layout, rows, cols, inside, x, ALIGN)
        if CENTER:
            tile_count = tl.minimum(width - first_index(tile, BLOCK, LARGE), BLOCK).to(tl.float32)
            tile_mean = per_element(row_sum(x), tile_count)
            deviations = tl.where(cols < width, x - tile_mean, 0.0)
            step = tile_mean - mean
            if REFINE:
                drift, tile_square = refine(deviations, deviations * deviations, tile_count)
                step += drift
            else:
                tile_square = row_sum(deviations * deviations)
            share = per_element(tile_count, count + tile_count)
            mean += step * share
            square += tile_square + step * (count * share) * step
            count += tile_count
        else:
            square += row_sum(x * x)
    return mean, square


@triton.jit(do_not_specialize=["span"])
def norm_segment_moments(
    X, R, G, S, MOMENTS,
    x_layout, r_layout, g_layout, s_layout, row_count, width, span,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REFINE: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    rows = index_range(tl.program_id(0), ROWS, LARGE)[:, None]
    in_rows = rows < row_count
    mean, square = scan_segment(
        X, R, G, S, x_layout, r_layout, g_layout, s_layout, rows, in_rows, aligned(width, ALIGN), span,
        CENTER, GATE, SILU, ROWS, BLOCK, REFINE, ALIGN, LARGE, False,
    )  # fmt: skip
    store_segment(MOMENTS, rows, row_count, mean, square)


@triton.jit(do_not_specialize=["row_count", "width", "segment_count", "segment_width"])
def norm_merge_moments(
    MOMENTS, STATS, row_count, width, segment_count, segment_width, eps, CENTER: tl.constexpr, SEGMENTS: tl.constexpr
):
    """One row's statistics from its segments' moments."""
    row = tl.full((1, 1), tl.program_id(0), tl.int64)
    segments = tl.arange(0, SEGMENTS).to(tl.int64)[None, :]
    inside = segments < segment_count
    pairs = MOMENTS + segments * 2 * row_count + row
    squares = tl.load(pairs + row_count, inside, 0.0)
    mean = tl.zeros((1, 1), tl.float32)
    if CENTER:
        counts = tl.where(inside, tl.minimum(width - segments * segment_width, segment_width), 0).to(tl.float32)
        means = tl.load(pairs, inside, 0.0)
        mean = per_element(row_sum(counts * means), width)
        deviations = tl.where(inside, means - mean, 0.0)
        drift, square = refine(counts * deviations, squares + counts * deviations * deviations, width)
        mean += drift
    else:
        square = row_sum(squares)
    store_statistics(STATS, row, row_count, row < row_count, mean, tl.rsqrt(square / width + eps), CENTER)


@triton.jit(do_not_specialize=["span"])
def norm_streamed_forward(
    X, R, G, W, B, Y, S, STATS,
    x_layout, r_layout, g_layout, y_layout, s_layout, row_count, groups, width, span, eps, weight_offset,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    REFINE: tl.constexpr, CUT: tl.constexpr,
    SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """Rows that are CUT come with their STATS. A whole row is scanned here, so that its second pass finds it in L2."""
    width = aligned(width, ALIGN)
    rows = index_range(tl.program_id(0), ROWS, LARGE)[:, None]
    in_rows = rows < row_count
    if CUT:
        mean, rstd = load_statistics(STATS, rows, row_count, CENTER)
    else:
        mean, square = scan_segment(
            X, R, G, S, x_layout, r_layout, g_layout, s_layout, rows, in_rows, width, span,
            CENTER, GATE, SILU, ROWS, BLOCK, REFINE, ALIGN, LARGE, True,
        )  # fmt: skip
        rstd = tl.rsqrt(square / width + eps)
        if STATS is not None:
            store_statistics(STATS, rows, row_count, in_rows, mean, rstd, CENTER)
        # The second pass may read a part of the sum that another thread wrote.
        tl.debug_barrier()

    first, end = segment_tiles(width, span, BLOCK)
    for step in range(end - first):
        # Backwards, because the tiles that were read last are the likeliest to be cached.
        cols = index_range(end - 1 - step, BLOCK, LARGE)
        inside = in_rows & (cols < width)
        if S is not None and not CUT:
            x = load_tile(S, s_layout, rows, cols, inside, ALIGN, "evict_first")
        else:
            x = load_sum(X, R, S, x_layout, r_layout, rows, cols, inside, ALIGN, "evict_first")
            store_sum(S, s_layout, rows, cols, inside, x, ALIGN)
        gate, _ = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN, "evict_first")
        if GATE == "first":
            x *= gate
        y = scale_and_shift((x - mean) * rstd, W, B, rows, groups, cols, width, cols < width, weight_offset, SPREAD)
        if GATE == "last":
            y *= gate
        store_tile(Y, y_layout, rows, cols, inside, y, ALIGN, "evict_first")
