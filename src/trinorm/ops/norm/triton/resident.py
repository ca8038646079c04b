"""Kernels for rows that fit in registers.

A program holds ROWS rows as CHUNKS tiles of BLOCK columns. CHUNKS need not be a power of two, so a width of 5120
wastes no lanes, and the tiles are added lane by lane before the one reduction across threads.
"""

import triton
import triton.language as tl

from trinorm.ops.norm.triton.tiles import (
    aligned,
    block_count,
    first_index,
    index_range,
    load_scale,
    load_statistics,
    load_sum,
    load_tile,
    per_element,
    prefetch,
    refine,
    row_sum,
    row_sums,
    scale_and_shift,
    store_column_sums,
    store_input_gradient,
    store_statistics,
    store_tile,
)


@triton.jit
def chunk_columns(chunk: tl.constexpr, width, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, LARGE: tl.constexpr):
    """A chunk's columns, and which of them exist. Only the last chunk can pass the width."""
    cols = index_range(chunk, BLOCK, LARGE)
    if chunk == CHUNKS - 1:
        in_width = cols < width
    else:
        in_width = tl.full((BLOCK,), 1, tl.int1)
    return cols, in_width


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


@triton.jit
def fold_rows(tile, KEPT: tl.constexpr, CHANNEL_FIRST: tl.constexpr):
    """Adds rows together until KEPT remain, choosing those that one thread holds: neighbours if channel-first."""
    FOLDED: tl.constexpr = tile.shape[0] // KEPT
    if FOLDED > 1:
        if CHANNEL_FIRST:
            tile = tl.sum(tl.reshape(tile, (KEPT, FOLDED, tile.shape[1])), 1)
        else:
            tile = tl.sum(tl.reshape(tile, (FOLDED, KEPT, tile.shape[1])), 0)
    return tile


@triton.jit
def norm_backward(
    X, W, STATS, DY, DS, DX, DR, DW_PARTS, DB_PARTS,
    x_layout, dy_layout, ds_layout, dx_layout, row_count, width, weight_offset,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr,
    KEPT: tl.constexpr, REREAD: tl.constexpr, PREFETCH: tl.constexpr, DX_LIKE_X: tl.constexpr,
    X_CHANNEL_FIRST: tl.constexpr, DY_CHANNEL_FIRST: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
):  # fmt: skip
    """The programs take blocks of rows in turn, and each keeps its share of dw and db in KEPT rows of registers.

    With REREAD those sums leave no room for the row, which comes again from the cache once it has been reduced.
    PREFETCH is how many columns of its next block a program asks L2 for.
    """
    width = aligned(width, ALIGN)
    if DX_LIKE_X:
        # One set of offsets instead of two saves the registers that the transposing kernel lacks.
        dx_layout = x_layout
    scales, dws, dbs = (), (), ()
    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        scales = scales + (load_scale(W, cols, in_width, weight_offset),)
        dws = dws + (tl.zeros((KEPT, BLOCK), tl.float32),)
        dbs = dbs + (tl.zeros((KEPT, BLOCK), tl.float32),)

    for block in tl.range(tl.program_id(0), block_count(row_count, ROWS), tl.num_programs(0), num_stages=STAGES):
        rows = index_range(block, ROWS, LARGE)[:, None]
        in_rows = rows < row_count
        mean, rstd = load_statistics(STATS, rows, row_count, CENTER)

        x_hats, gradients, next_dws, next_dbs = (), (), (), ()
        along = tl.zeros((ROWS, BLOCK), tl.float32)
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for chunk in tl.static_range(CHUNKS):
            cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
            x_hat = (load_tile(X, x_layout, rows, cols, in_rows & in_width, ALIGN) - mean) * rstd
            dy = load_tile(DY, dy_layout, rows, cols, in_rows & in_width, ALIGN)
            if REREAD:
                gradient = dy * load_scale(W, cols, in_width, weight_offset, ROWS)
            else:
                gradient = dy * scales[chunk]
            x_hats = x_hats + (x_hat,)
            gradients = gradients + (gradient,)
            next_dws = next_dws + (dws[chunk] + fold_rows(dy * x_hat, KEPT, DY_CHANNEL_FIRST),)
            next_dbs = next_dbs + (dbs[chunk] + fold_rows(dy, KEPT, DY_CHANNEL_FIRST),)
            along += gradient * x_hat
            total += gradient
        dws, dbs = next_dws, next_dbs

        if PREFETCH > 0:
            ahead = first_index(block + tl.num_programs(0), ROWS, LARGE)
            prefetch(X, x_layout, ahead, row_count, width, ROWS, PREFETCH, X_CHANNEL_FIRST)
            prefetch(DY, dy_layout, ahead, row_count, width, ROWS, PREFETCH, DY_CHANNEL_FIRST)
            prefetch(STATS, (row_count, 1), ahead, row_count, 1 + CENTER, ROWS, 2, True)
            if DS is not None:
                prefetch(DS, ds_layout, ahead, row_count, width, ROWS, PREFETCH, False)

        if DX is not None:
            if CENTER:
                along_mean, gradient_mean = row_sums(along, total)
            else:
                along_mean, gradient_mean = row_sum(along), tl.zeros((ROWS, 1), tl.float32)
            along_mean /= width
            gradient_mean /= width
            for chunk in tl.static_range(CHUNKS):
                cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
                inside = in_rows & in_width
                x_hat, gradient = x_hats[chunk], gradients[chunk]
                if REREAD:
                    # The other eviction policies also keep the compiler from merging these loads with the first.
                    x_hat = (load_tile(X, x_layout, rows, cols, inside, ALIGN, "evict_first") - mean) * rstd
                    dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN, "evict_first")
                    gradient = dy * load_scale(W, cols, in_width, weight_offset, ROWS, "evict_last")
                dx = (gradient - x_hat * along_mean - gradient_mean) * rstd
                store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN)

    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        store_column_sums(DW_PARTS, tl.program_id(0), cols, width, dws[chunk])
        store_column_sums(DB_PARTS, tl.program_id(0), cols, width, dbs[chunk])
