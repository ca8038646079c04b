"""The backward pass for rows of any width. Each program walks down one tile's columns.

The input's gradient needs two sums along each row. A *team*, the programs that have the same rows, adds them up as it
goes, and so reads memory once. Where a row has too many tiles for that, an earlier kernel takes them.
"""

from functools import partial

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
    registers_of,
)
from trinorm.ops.norm.triton.tiles import (
    aligned,
    block_count,
    fold_rows,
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
from trinorm.runtime.sizes import ceil_div, next_power_of_two

# About a millisecond's worth of looks at the team's sums.
_PATIENCE = 2000
# The bits of a sum that is still to come.
MISSING = tl.constexpr(-1)


def start_streamed(
    plan: Plan, pointers: BackwardPointers, config: Config, settings: Settings
) -> tuple[tuple[int, ...], tuple[Tensor | None, ...]]:
    """Takes the sums along the rows. Returns the grid of `norm_streamed_backward`, and its last pointer."""
    x, gate, weight, _, statistics, dy, _, dx, _, _ = pointers
    (grid, span), tiles, sums = cut_rows(settings, config, plan.facts), settings["CHUNKS"], None
    settings |= {"TEAM": 0, "PATIENCE": _PATIENCE if plan.facts.is_gpu else 0}
    if config.reread:
        # With fewer sums than threads, several warps would load each, at different times, and might disagree.
        team = max(next_power_of_two(tiles), config.warps * plan.facts.warp_size // (2 * config.rows))
        sums = plan.new((settings["row_count"], 2, team), torch.int32)
        plan.call(partial(Tensor.fill_, value=MISSING.value), sums)
        settings |= {"TEAM": team, "maxnreg": registers_of(config, plan.facts)}
    elif dx is not None:
        sums = shares = plan.new((grid[1], 2 * settings["row_count"]), torch.float32)
        launch(plan, norm_segment_sums, grid, (x, gate, weight, statistics, dy, shares), settings, span=span)
        if grid[1] > 1:
            add_shares(plan, [(shares, sums := plan.new(shares.shape[1:], torch.float32))])
    fitting = plan.facts.sm_count * config.programs_per_sm // tiles
    programs = keeping_to_groups(min(ceil_div(grid[0], LEAST_BLOCKS), fitting), config, settings["groups"])
    plan.require(programs < 1 << 16, "it has too many groups")
    return (tiles, programs), (sums,)


@triton.jit
def tile_terms(
    X, G, W, DY, x_layout, g_layout, dy_layout, rows, in_rows, tile, groups, width, weight_offset, mean, rstd,
    GATE: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr, SPREAD: tl.constexpr, ALIGN: tl.constexpr,
    LARGE: tl.constexpr,
):  # fmt: skip
    """Of the two sums."""
    cols = index_range(tile, BLOCK, LARGE)
    inside = in_rows & (cols < width)
    x = load_tile(X, x_layout, rows, cols, inside, ALIGN)
    dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN)
    gate, slope = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN)
    x_hat, dy, _ = standardize(x, dy, gate, slope, mean, rstd, GATE)
    gradient = dy * load_scale(W, rows, groups, cols, width, cols < width, weight_offset, SPREAD)
    return gradient * x_hat, gradient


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
        terms = tile_terms(
            X, G, W, DY, x_layout, g_layout, dy_layout, rows, in_rows, tile, groups, width, weight_offset, mean, rstd,
            GATE, SILU, BLOCK, SPREAD, ALIGN, LARGE,
        )  # fmt: skip
        along += terms[0]
        if CENTER:
            total += terms[1]
    along_sum, gradient_sum = row_sums(along, total)
    store_segment(SUMS, rows, row_count, along_sum, gradient_sum)


@triton.jit
def norm_streamed_backward(
    X, G, W, B, STATS, DY, DS, DX, DR, DG, DW_PARTS, DB_PARTS, SUMS,
    x_layout, g_layout, dy_layout, ds_layout, dx_layout, row_count, groups, width, weight_offset,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    TEAM: tl.constexpr, PATIENCE: tl.constexpr,
    STAGES: tl.constexpr, SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """A program keeps its share of dw and db in registers.

    In a team it leaves its tile's sums in SUMS a turn early, so that it seldom waits for the others', and then finds
    the tile again in L2. Nothing promises that the others are running at all. So once its PATIENCE is spent it makes
    their sums itself, with the same instructions and so to the same bits.
    """
    width = aligned(width, ALIGN)
    cols = index_range(tl.program_id(0), BLOCK, LARGE)
    first_rows = index_range(tl.program_id(1), ROWS, LARGE)[:, None]
    scale = load_scale(W, first_rows, groups, cols, width, cols < width, weight_offset)
    shift = load_vector(B, first_rows, groups, cols, width, cols < width)
    EVICT: tl.constexpr = "evict_first" if TEAM > 0 else None
    KEPT: tl.constexpr = 1 if TEAM > 0 else ROWS
    dw = tl.zeros((KEPT, BLOCK), tl.float32)
    db = tl.zeros((KEPT, BLOCK), tl.float32)
    lead = tl.num_programs(1) if TEAM > 0 else 0
    for block in tl.range(tl.program_id(1) - lead, block_count(row_count, ROWS), tl.num_programs(1), num_stages=STAGES):
        rows = index_range(block, ROWS, LARGE)[:, None]
        if TEAM > 0:
            rows = tl.where(block < 0, row_count, rows)
        inside = (rows < row_count) & (cols < width)
        mean, rstd = load_statistics(STATS, rows, row_count, CENTER)
        if TEAM > 0:
            pair, tiles = tl.arange(0, 2)[None, :], tl.arange(0, TEAM)[None, None, :]
            places = SUMS + ((rows * 2 + pair) * TEAM)[:, :, None] + tiles
            wanted = (rows < row_count)[:, :, None] & (tiles < tl.num_programs(0))
            tile, looks, seen = tl.program_id(0), 0, tl.zeros((ROWS, 2, TEAM), tl.int32)
            while tile < TEAM:
                if (looks == 0) | (looks > PATIENCE):
                    due = index_range(block + tl.where(looks == 0, lead, 0), ROWS, LARGE)[:, None]
                    statistics = load_statistics(STATS, due, row_count, CENTER)
                    terms = tile_terms(
                        X, G, W, DY, x_layout, g_layout, dy_layout, due, due < row_count, tile, groups, width,
                        weight_offset, statistics[0], statistics[1], GATE, SILU, BLOCK, SPREAD, ALIGN, LARGE,
                    )  # fmt: skip
                    bits = tl.sum(tl.join(terms[0], terms[1]), 1).to(tl.int32, bitcast=True)
                    # Both are NaNs.
                    bits = tl.where(bits == MISSING, MISSING - 1, bits)
                    tl.store(SUMS + (due * 2 + pair) * TEAM + tile, bits, due < row_count, cache_modifier=".cg")
                seen = tl.load(places, wanted, 0, volatile=True)
                tile = tl.min(tl.where(seen == MISSING, tiles, TEAM))
                looks += 1
            along, total = tl.split(tl.sum(seen.to(tl.float32, bitcast=True), 2)[:, None, :])
        elif DX is not None:
            along = tl.load(SUMS + rows, rows < row_count, 0.0)
            total = tl.load(SUMS + row_count + rows, rows < row_count, 0.0)
        x = load_tile(X, x_layout, rows, cols, inside, ALIGN, EVICT)
        dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN, EVICT)
        gate, slope = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN)
        x_hat, dy, slope = standardize(x, dy, gate, slope, mean, rstd, GATE)
        if GATE == "last" and DG is not None:
            store_tile(DG, dx_layout, rows, cols, inside, slope * (x_hat * scale + shift), ALIGN)
        dw += fold_rows(dy * x_hat, KEPT)
        db += fold_rows(dy, KEPT)
        if DX is not None:
            dx = dy * scale - x_hat * (along * (1 / width))
            if CENTER:
                dx -= total * (1 / width)
            dx *= rstd
            if GATE == "first":
                if DG is not None:
                    store_tile(DG, dx_layout, rows, cols, inside, dx * slope, ALIGN)
                dx *= gate
            store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN)
    store_column_sums(DW_PARTS, tl.program_id(1), groups, cols, width, cols < width, dw)
    store_column_sums(DB_PARTS, tl.program_id(1), groups, cols, width, cols < width, db)
