"""The backward pass for rows of any width: first the sums along each row, then the gradients, column by column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.norm.triton.configs import (
    LEAST_BLOCKS,
    BackwardPointers,
    Config,
    Settings,
    cut_rows,
    keeping_to_groups,
    launch,
)
from trinorm.ops.norm.triton.tiles import (
    aligned,
    block_count,
    index_range,
    load_gate,
    load_scale,
    load_statistics,
    load_tile,
    load_vector,
    row_sums,
    segment_tiles,
    standardize,
    store_column_sums,
    store_input_gradient,
    store_segment,
    store_tile,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div


def start_streamed(
    plan: Plan, pointers: BackwardPointers, config: Config, settings: Settings
) -> tuple[tuple[int, ...], tuple[Tensor | None, ...]]:
    """Takes the sums along the rows. Returns the grid of `norm_streamed_backward`, and its last pointer."""
    x, gate, weight, _, statistics, dy, _, dx, _, _ = pointers
    (grid, span), tiles, sums = cut_rows(settings, config, plan.facts), settings["CHUNKS"], None
    if dx is not None:
        sums = shares = plan.new((grid[1], 2 * settings["row_count"]), torch.float32)
        launch(plan, norm_segment_sums, grid, (x, gate, weight, statistics, dy, shares), settings, span=span)
        if grid[1] > 1:
            add_shares(plan, [(shares, sums := plan.new(shares.shape[1:], torch.float32))])
    fitting = plan.facts.sm_count * config.programs_per_sm // tiles
    programs = keeping_to_groups(min(ceil_div(grid[0], LEAST_BLOCKS), fitting), config, settings["groups"])
    plan.require(programs < 1 << 16, "it has too many groups")
    return (tiles, programs), (sums,)


@triton.jit(do_not_specialize=["span"])
def norm_segment_sums(
    X, G, W, STATS, DY, SUMS,
    x_layout, g_layout, dy_layout, row_count, groups, width, span, weight_offset,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """The two sums along a row that its input gradient needs."""
    width = aligned(width, ALIGN)
    # From the last row to the first, which leaves in L2 the rows that the next kernel starts with.
    rows = index_range(tl.num_programs(0) - 1 - tl.program_id(0), ROWS, LARGE)[:, None]
    in_rows = rows < row_count
    mean, rstd = load_statistics(STATS, rows, row_count, CENTER)
    along = tl.zeros((ROWS, BLOCK), tl.float32)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    first, end = segment_tiles(width, span, BLOCK)
    for tile in tl.range(first, end, num_stages=STAGES):
        cols = index_range(tile, BLOCK, LARGE)
        inside = in_rows & (cols < width)
        x = load_tile(X, x_layout, rows, cols, inside, ALIGN)
        dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN)
        gate, slope = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN)
        x_hat, dy, _ = standardize(x, dy, gate, slope, mean, rstd, GATE)
        gradient = dy * load_scale(W, rows, groups, cols, width, cols < width, weight_offset, SPREAD)
        along += gradient * x_hat
        if CENTER:
            total += gradient
    along_sum, gradient_sum = row_sums(along, total)
    store_segment(SUMS, rows, row_count, along_sum, gradient_sum)


@triton.jit
def norm_streamed_backward(
    X, G, W, B, STATS, DY, DS, DX, DR, DG, DW_PARTS, DB_PARTS, SUMS,
    x_layout, g_layout, dy_layout, ds_layout, dx_layout, row_count, groups, width, weight_offset,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """Each program walks down one tile's columns, and keeps its share of their dw and db in registers."""
    width = aligned(width, ALIGN)
    cols = index_range(tl.program_id(0), BLOCK, LARGE)
    first_rows = index_range(tl.program_id(1), ROWS, LARGE)[:, None]
    scale = load_scale(W, first_rows, groups, cols, width, cols < width, weight_offset)
    shift = load_vector(B, first_rows, groups, cols, width, cols < width)
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    db = tl.zeros((ROWS, BLOCK), tl.float32)
    for block in tl.range(tl.program_id(1), block_count(row_count, ROWS), tl.num_programs(1), num_stages=STAGES):
        rows = index_range(block, ROWS, LARGE)[:, None]
        inside = (rows < row_count) & (cols < width)
        mean, rstd = load_statistics(STATS, rows, row_count, CENTER)
        x = load_tile(X, x_layout, rows, cols, inside, ALIGN)
        dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN)
        gate, slope = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN)
        x_hat, dy, slope = standardize(x, dy, gate, slope, mean, rstd, GATE)
        if GATE == "last" and DG is not None:
            store_tile(DG, dx_layout, rows, cols, inside, slope * (x_hat * scale + shift), ALIGN)
        dw += dy * x_hat
        db += dy
        if DX is not None:
            along = tl.load(SUMS + rows, rows < row_count, 0.0)
            total = tl.load(SUMS + row_count + rows, rows < row_count, 0.0)
            dx = (dy * scale - x_hat * (along / width) - total / width) * rstd
            if GATE == "first":
                if DG is not None:
                    store_tile(DG, dx_layout, rows, cols, inside, dx * slope, ALIGN)
                dx *= gate
            store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN)
    store_column_sums(DW_PARTS, tl.program_id(1), groups, cols, width, cols < width, dw)
    store_column_sums(DB_PARTS, tl.program_id(1), groups, cols, width, cols < width, db)
