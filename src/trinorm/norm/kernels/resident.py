"""Kernels for rows that fit in registers.

A program holds ROWS rows as CHUNKS tiles of BLOCK columns. CHUNKS need not be a power of two, so a width of 5120
wastes no lanes, and the tiles are added lane by lane before the one reduction across threads.
"""

import triton
import triton.language as tl

from trinorm.norm.kernels.tiles import (
    aligned,
    index_range,
    load_scale,
    load_statistics,
    load_sum,
    load_tile,
    per_element,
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
    SPREAD: tl.constexpr, ALIGN: tl.constexpr, LARGE: tl.constexpr,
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
    if CENTER and X.dtype.element_ty == tl.float32:
        # The mean's own rounding error shows in fp32 rows that lie far from zero. The deviations' mean is that error.
        drift, variance = row_sums(total, squares)
        drift /= width
        variance = tl.maximum(variance / width - drift * drift, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        variance = row_sum(squares) / width
    rstd = tl.rsqrt(variance + eps)

    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        y = scale_and_shift((deviations[chunk] - drift) * rstd, W, B, cols, in_width, weight_offset, SPREAD)
        store_tile(Y, y_layout, rows, cols, in_rows & in_width, y, ALIGN)
    if STATS is not None:
        store_statistics(STATS, rows, row_count, in_rows, mean + drift, rstd, CENTER)


@triton.jit
def norm_backward(
    X, W, STATS, DY, DS, DX, DR, DW_PARTS, DB_PARTS,
    x_layout, dy_layout, ds_layout, dx_layout, row_count, width, weight_offset,
    CENTER: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, STAGES: tl.constexpr,
    ALIGN: tl.constexpr, LARGE: tl.constexpr, REREAD: tl.constexpr,
):  # fmt: skip
    """Each program takes every so-manieth block of rows, and keeps its share of dw and db in registers."""
    width = aligned(width, ALIGN)
    scales, dws, dbs = (), (), ()
    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        scales = scales + (load_scale(W, cols, in_width, weight_offset),)
        dws = dws + (tl.zeros((ROWS, BLOCK), tl.float32),)
        dbs = dbs + (tl.zeros((ROWS, BLOCK), tl.float32),)

    for block in tl.range(tl.program_id(0), tl.cdiv(row_count, ROWS), tl.num_programs(0), num_stages=STAGES):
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
            next_dws = next_dws + (dws[chunk] + dy * x_hat,)
            next_dbs = next_dbs + (dbs[chunk] + dy,)
            along += gradient * x_hat
            total += gradient
        dws, dbs = next_dws, next_dbs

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
                    x_hat = (load_tile(X, x_layout, rows, cols, inside, ALIGN, "evict_first") - mean) * rstd
                    dy = load_tile(DY, dy_layout, rows, cols, inside, ALIGN, "evict_first")
                    gradient = dy * load_scale(W, cols, in_width, weight_offset, ROWS, "evict_last")
                dx = (gradient - x_hat * along_mean - gradient_mean) * rstd
                store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN)

    for chunk in tl.static_range(CHUNKS):
        cols, in_width = chunk_columns(chunk, width, BLOCK, CHUNKS, LARGE)
        store_column_sums(DW_PARTS, tl.program_id(0), cols, width, dws[chunk])
        store_column_sums(DB_PARTS, tl.program_id(0), cols, width, dbs[chunk])
