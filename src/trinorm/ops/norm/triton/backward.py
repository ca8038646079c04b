"""The backward pass for rows that fit in registers, and the choice between it and the streamed one."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.norm.key import WIDEST_RESIDENT, Key, key_of
from trinorm.ops.norm.layouts import kernel_layout
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.configs import (
    LEAST_BLOCKS,
    REGISTERS,
    VECTOR,
    BackwardPointers,
    Config,
    Settings,
    can_shift,
    common_settings,
    group_count,
    is_in_words,
    keeping_to_groups,
    launch,
    narrowed,
    registers_of,
    streaming,
    threads_of_row,
    transposing,
    transposing_candidates,
    warps_of,
)
from trinorm.ops.norm.triton.streamed_backward import norm_streamed_backward, start_streamed
from trinorm.ops.norm.triton.tiles import (
    add_chunk,
    aligned,
    block_count,
    block_rows,
    chunk_columns,
    first_index,
    fold_rows,
    head_of,
    load_gate,
    load_scale,
    load_statistics,
    load_tile,
    load_vector,
    prefetch,
    row_sum,
    row_sums,
    standardize,
    store_column_sums,
    store_input_gradient,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_WIDEST_PIPELINED = 8192
# A team of 64 waits so long for its last member that two passes are as fast.
_LARGEST_TEAM = 32


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    usual = _usual(key, facts)
    if key.channel_first != "neither":
        others = [replace(config, prefetch=True) for config in transposing_candidates(key, facts)]
    elif key.width <= _WIDEST_PIPELINED:
        # The size of the grid costs no compilation.
        others = [
            replace(config, programs_per_sm=max(round(config.programs_per_sm * factor), 1))
            for config in (usual, _pipelined_backward(key, facts, 16), _pipelined_backward(key, facts, 8))
            for factor in (0.6, 1, 1.5)
        ]
    else:
        others = [_two_passes(facts, threads) for threads in (128, 256)]
        if not usual.streamed:
            others += [
                replace(usual, prefetch=not usual.prefetch),
                replace(usual, block=4096, warps=warps_of(512, facts)),
            ]
    return list(dict.fromkeys([usual, *others]))


def _usual(key: Key, facts: DeviceFacts) -> Config:
    if key.channel_first != "neither":
        # Runs of 32 rows fell from 87% of a copy to 65% once the channels were 2 MB apart.
        return replace(transposing(key, facts, 8192), prefetch=True)
    if key.width <= _WIDEST_PIPELINED:
        return _pipelined_backward(key, facts, 24)
    if key.width > WIDEST_RESIDENT // 2:
        is_plain = key.size == "large" and key.itemsize == 2 and not key.residual
        return (
            _teams(facts, 128 if key.width <= _LARGEST_TEAM * 2048 else 256)
            if is_plain and facts.capability
            else _two_passes(facts, 128)
        )
    # A column takes a register each for dw and db, and two more if the row stays.
    is_crowded = key.width * (3 + key.center) > REGISTERS * 3 // 4
    return Config(1, 2048, warps_of(256, facts), reread=is_crowded, prefetch=is_crowded)


def _two_passes(facts: DeviceFacts, threads: int) -> Config:
    return streaming(facts, 8 * threads, threads, 512 // threads, stages=3)


def _teams(facts: DeviceFacts, threads: int) -> Config:
    """With more rows at once, L2 would lose them before their second reading."""
    return replace(streaming(facts, 16 * threads, threads, 512 // threads), rows=2, reread=True)


def _pipelined_backward(key: Key, facts: DeviceFacts, held: int) -> Config:
    """Sized by the bytes in flight: too few leave the memory idle, and too many scatter its accesses."""
    row_threads = threads_of_row(key.width, held, 512)
    block = min(row_threads * VECTOR, next_power_of_two(key.width))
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
    return Config(rows, block, warps_of(threads, facts), stages=ahead + 1 if ahead > 1 else 1, programs_per_sm=programs)


def gated_candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """A gate leaves no registers for a row that is too wide to be pipelined."""
    return [config for config in candidates(key, facts) if key.width <= _WIDEST_PIPELINED or config.streamed]


TUNABLE = Tunable("norm.backward", Key, candidates)
GATED = Tunable("norm.gated_backward", Key, gated_candidates)


def differentiate(
    plan: Plan, pointers: BackwardPointers, dw: Tensor | None, db: Tensor | None, options: Options
) -> None:
    x, gate, _, _, _, dy, ds, *gradients = pointers
    key, groups = key_of(x, dy, gate if options.gating else ds, options, is_backward=True), group_count(x, options)
    dense = torch.empty(x.shape, device="meta")
    rows = {"x_layout": x, "ds_layout": dense if ds is None else ds, "dx_layout": dense, "g_layout": gate}
    layouts = {
        name: kernel_layout(tensor, options.input_axis, options.dims)
        for name, tensor in rows.items()
        if tensor is not None
    }
    layouts["dy_layout"] = kernel_layout(dy, options.output_axis, options.dims)
    config = configure(plan, GATED if options.gating else TUNABLE, key)
    if config.streamed and config.reread:
        has_registers = key.width <= _WIDEST_PIPELINED or is_in_words((x, dy), layouts)
        is_narrow = layouts["x_layout"].width <= _LARGEST_TEAM * config.block
        if pointers.dx is None or groups or not (has_registers and is_narrow):
            config = _two_passes(plan.facts, 128)
    shifted = can_shift((x, gate, dy, ds, *gradients), config, options)
    config = config if shifted else narrowed(config, key, layouts["x_layout"].width, plan.facts)
    settings = common_settings(layouts, config, options, groups, shifted)
    settings["DY_CHANNEL_FIRST"] = layouts["dy_layout"].is_transposed
    if config.streamed:
        kernel, (grid, row_sums) = norm_streamed_backward, start_streamed(plan, pointers, config, settings)
    else:
        programs = min(ceil_div(settings["row_blocks"], LEAST_BLOCKS), plan.facts.sm_count * config.programs_per_sm)
        programs = max(programs // VECTOR, 1) * VECTOR if shifted else keeping_to_groups(programs, config, groups)
        kernel, grid, row_sums = norm_backward, (programs,), ()
        settings |= _resident_settings(settings, dy.dtype, config, plan.facts)
    if grid[-1] == 1 and groups is None:
        # A single program's share is the whole gradient.
        launch(plan, kernel, grid, (*pointers, dw, db, *row_sums), settings)
        return
    count = grid[-1] if groups is None else grid[-1] * config.rows // groups
    shares: list[Any] = [
        None if total is None else plan.new((count, total.numel()), torch.float32) for total in (dw, db)
    ]
    launch(plan, kernel, grid, (*pointers, *shares, *row_sums), settings)
    add_shares(
        plan, [(each, total.view(-1)) for each, total in zip(shares, (dw, db), strict=True) if total is not None]
    )


def _resident_settings(settings: Settings, dtype: torch.dtype, config: Config, facts: DeviceFacts) -> Settings:
    # The rows of dw that remain once each thread has added up its own. A thread holds 16 bytes side by side.
    side_by_side, run = 16 // dtype.itemsize, VECTOR if settings["SHIFTED"] else settings["ALIGN"]
    # A channel-first x saves one of two transpositions by staying so. With longer runs, its sums cross too many warps.
    is_columnwise = settings["X_CHANNEL_FIRST"] and config.rows == 64
    if settings["groups"]:
        kept = config.rows
    elif is_columnwise:
        kept = config.rows // side_by_side
    else:
        loaded = side_by_side if settings["X_CHANNEL_FIRST"] or settings["DY_CHANNEL_FIRST"] else min(side_by_side, run)
        kept = config.warps * facts.warp_size * loaded // config.block
    # Triton pipelines only loads of four bytes or more.
    prefetches = facts.capability > 0 and (config.prefetch or settings["ALIGN"] * dtype.itemsize < 4)
    more: Settings = {
        "KEPT": min(max(kept, 1), config.rows),
        "COLUMNWISE": is_columnwise,
        "dy_like": settings["x_layout"]
        if is_columnwise
        else (1, config.block)
        if settings["DY_CHANNEL_FIRST"]
        else None,
        "REREAD": config.reread,
        "DX_LIKE_X": settings["dx_layout"] == settings["x_layout"],
        "PREFETCH": next_power_of_two(settings["width"]) if prefetches else 0,
        "AHEAD": max(config.stages - 1, 1),
    }
    if config.prefetch and facts.capability:
        more["maxnreg"] = registers_of(config, facts)
    return more


@triton.jit
def load_ends(X, DY, layout, rows, row_count, cols, in_width):
    inside = (rows < row_count) & in_width
    return load_tile(X, layout, rows, cols, inside, 1), load_tile(DY, layout, rows, cols, inside, 1)


@triton.jit
def norm_backward(
    X, G, W, B, STATS, DY, DS, DX, DR, DG, DW_PARTS, DB_PARTS,
    x_layout, g_layout, dy_layout, dy_like, ds_layout, dx_layout, row_count, groups, width, weight_offset,
    CENTER: tl.constexpr, GATE: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, SHIFTED: tl.constexpr,
    STAGES: tl.constexpr, KEPT: tl.constexpr, REREAD: tl.constexpr, PREFETCH: tl.constexpr, AHEAD: tl.constexpr,
    DX_LIKE_X: tl.constexpr, X_CHANNEL_FIRST: tl.constexpr, DY_CHANNEL_FIRST: tl.constexpr,
    COLUMNWISE: tl.constexpr, FULL: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """The programs take blocks of rows in turn, and each keeps its share of dw and db in KEPT rows of registers.

    With REREAD those sums leave no room for the row, which comes again from the cache once it has been reduced.
    PREFETCH is how many columns a program asks L2 for, of the block that it will take AHEAD turns later.
    """
    width = BLOCK * CHUNKS if FULL else aligned(width, ALIGN)
    if DX_LIKE_X:
        # One set of offsets instead of two saves the registers that the transposing kernel lacks.
        dx_layout = x_layout
    if SHIFTED:
        if W is not None:
            W += head_of(width)
        if B is not None:
            B += head_of(width)
        if DW_PARTS is not None:
            DW_PARTS += head_of(width)
        if DB_PARTS is not None:
            DB_PARTS += head_of(width)
    first_rows = block_rows(tl.program_id(0), ROWS, SHIFTED, LARGE)
    scales, shifts, dws, dbs = (), (), (), ()
    for chunk in tl.static_range(CHUNKS + SHIFTED):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
        scales = scales + (load_scale(W, first_rows, groups, cols, width, in_width, weight_offset),)
        shifts = shifts + (load_vector(B, first_rows, groups, cols, width, in_width),)
        dws = dws + (tl.zeros((KEPT, cols.shape[0]), tl.float32),)
        dbs = dbs + (tl.zeros((KEPT, cols.shape[0]), tl.float32),)

    TURN: tl.constexpr = 8 if SHIFTED else 1
    blocks = block_count(row_count, ROWS * TURN) * TURN
    if SHIFTED:
        # Triton cannot pipeline the loads of a row's ends, which are too short. So they are made a turn ahead.
        end_cols, in_ends = chunk_columns(CHUNKS, width, BLOCK, CHUNKS, SHIFTED, LARGE)
        x_ends, dy_ends = load_ends(X, DY, x_layout, first_rows, row_count, end_cols, in_ends)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), num_stages=STAGES):
        rows = block_rows(block, ROWS, SHIFTED, LARGE)
        in_rows = rows < row_count
        mean, rstd = load_statistics(STATS, rows, row_count, CENTER)

        x_hats, gradients, gates, slopes, next_dws, next_dbs = (), (), (), (), (), ()
        along, total = 0.0, 0.0
        for chunk in tl.static_range(CHUNKS + SHIFTED):
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
            inside = in_rows & in_width
            if chunk == CHUNKS:
                x, dy, next_rows = x_ends, dy_ends, block_rows(block + tl.num_programs(0), ROWS, SHIFTED, LARGE)
                x_ends, dy_ends = load_ends(X, DY, x_layout, next_rows, row_count, cols, in_width)
            else:
                x = load_tile(X, x_layout, rows, cols, inside, ALIGN)
                dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN, None, dy_like)
            gate, slope = load_gate(G, g_layout, rows, cols, inside, SILU, ALIGN)
            x_hat, dy, slope = standardize(x, dy, gate, slope, mean, rstd, GATE)
            if GATE == "last" and DG is not None:
                store_tile(DG, dx_layout, rows, cols, inside, slope * (x_hat * scales[chunk] + shifts[chunk]), ALIGN)
            if REREAD:
                gradient = dy * load_scale(W, rows, groups, cols, width, in_width, weight_offset, ROWS)
            else:
                gradient = dy * scales[chunk]
            x_hats, gradients = x_hats + (x_hat,), gradients + (gradient,)
            gates, slopes = gates + (gate,), slopes + (slope,)
            next_dws = next_dws + (dws[chunk] + fold_rows(dy * x_hat, KEPT, COLUMNWISE),)
            next_dbs = next_dbs + (dbs[chunk] + fold_rows(dy, KEPT, COLUMNWISE),)
            along = add_chunk(along, gradient * x_hat) if chunk else gradient * x_hat
            total = add_chunk(total, gradient) if chunk else gradient
        dws, dbs = next_dws, next_dbs

        if PREFETCH > 0:
            ahead = first_index(block + AHEAD * tl.num_programs(0), ROWS, LARGE)
            prefetch(X, x_layout, ahead, row_count, width, ROWS, PREFETCH, X_CHANNEL_FIRST)
            prefetch(DY, dy_layout, ahead, row_count, width, ROWS, PREFETCH, DY_CHANNEL_FIRST)
            prefetch(STATS, (row_count, 1), ahead, row_count, 1 + CENTER, ROWS, 2, True)
            if DS is not None:
                prefetch(DS, ds_layout, ahead, row_count, width, ROWS, PREFETCH, False)
            if G is not None:
                prefetch(G, g_layout, ahead, row_count, width, ROWS, PREFETCH, False)

        if DX is not None:
            if CENTER:
                along_mean, gradient_mean = row_sums(along, total)
            else:
                along_mean, gradient_mean = row_sum(along), tl.zeros((ROWS, 1), tl.float32)
            along_mean *= 1 / width
            gradient_mean *= 1 / width
            for chunk in tl.static_range(CHUNKS + SHIFTED):
                cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
                inside = in_rows & in_width
                x_hat, gradient = x_hats[chunk], gradients[chunk]
                if REREAD:
                    # The other eviction policies also keep the compiler from merging these loads with the first.
                    x_hat = (load_tile(X, x_layout, rows, cols, inside, ALIGN, "evict_first") - mean) * rstd
                    dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN, "evict_first")
                    gradient = dy * load_scale(
                        W, rows, groups, cols, width, in_width, weight_offset, ROWS, "evict_last"
                    )
                dx = (gradient - x_hat * along_mean - gradient_mean) * rstd
                if GATE == "first":
                    if DG is not None:
                        store_tile(DG, dx_layout, rows, cols, inside, dx * slopes[chunk], ALIGN)
                    dx *= gates[chunk]
                store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN)

    for chunk in tl.static_range(CHUNKS + SHIFTED):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, SHIFTED, LARGE)
        store_column_sums(DW_PARTS, tl.program_id(0), groups, cols, width, in_width, dws[chunk])
        store_column_sums(DB_PARTS, tl.program_id(0), groups, cols, width, in_width, dbs[chunk])
