"""The backward stages, portable.

Each program works through one tile in phases, and hands values from one phase to the next through its own rows of
*operand* buffers, `[pairs, padded width]`. So any width fits the registers, and `outer_products_kernel` finds there
what it needs for the weights' gradients. Each tile's sums for the biases and the norm go to its own row of `Sums`.
"""

import triton
import triton.language as tl

from trinorm.ops.triangle_multiply.triton.tiles import (
    centered,
    find_vectors,
    load_channels,
    normalize_chunk,
    sigmoid,
    start_sum,
    store_channels,
    to_operand,
    value_row,
)


@triton.jit
def locate_from(first_tile, rows, columns, BLOCK_PAIRS: tl.constexpr):
    """This program's batch, row and columns, and its rows in the operand buffers."""
    tile, tiles_per_row = first_tile + tl.program_id(0), tl.cdiv(columns, BLOCK_PAIRS)
    line, pair = tile // tiles_per_row, tl.arange(0, BLOCK_PAIRS)
    column = tile % tiles_per_row * BLOCK_PAIRS + pair
    slot = (tl.program_id(0) * BLOCK_PAIRS + pair)[:, None]
    return (line // rows).to(tl.int64), (line % rows).to(tl.int64), column.to(tl.int64), slot


@triton.jit
def store_operand(Operand, channel, values, PRECISION: tl.constexpr):
    tl.store(Operand + channel[None, :], to_operand(values, Operand.dtype.element_ty, PRECISION))


@triton.jit
def statistics(Pairs, step, inside, eps, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """Mean and reciprocal standard deviation. Where one span covers the width, the compiler reads it only once."""
    total = tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, SPAN):
        total += tl.sum(load_channels(Pairs, step, inside, start + tl.arange(0, SPAN), WIDTH), 1)
    mean, squares = total / WIDTH, tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, SPAN):
        channel = start + tl.arange(0, SPAN)
        x = centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH)
        squares += tl.sum(x * x, 1)
    return mean, tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def store_normalized(
    Operand, Pairs, step, inside, Norm, mean, rstd,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    for start in range(0, PADDED, SPAN):
        channel = start + tl.arange(0, SPAN)
        values = normalize_chunk(Pairs, step, inside, Norm, mean, rstd, channel, WIDTH, PADDED)
        store_operand(Operand, channel, values, PRECISION)


@triton.jit
def add_product(
    total, Operand, Columns, step, DEPTH: tl.constexpr, DEEPEST: tl.constexpr, PRECISION: tl.constexpr,
    GAP: tl.constexpr = 0,
):  # fmt: skip
    """`total + Operand @ matrix`.

    `Columns` points to each column of the matrix. Its rows are `step` apart, and GAP rows are skipped after each 64.
    """
    BLOCK_DEPTH: tl.constexpr = DEEPEST if DEPTH % DEEPEST == 0 else 64
    for start in range(0, DEPTH, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH)
        row = k if GAP == 0 else k + k // 64 * GAP
        operand, matrix = tl.load(Operand + k[None, :]), tl.load(Columns[None, :] + row[:, None] * step)
        total = tl.dot(operand, matrix, total, input_precision=PRECISION)
    return total


@triton.jit
def linear(
    Operand, Weights, Biases, row,
    DEPTH: tl.constexpr, DEEPEST: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    total = start_sum(Biases, row, Operand.shape[0], HAS_BIAS)
    return add_product(total, Operand, Weights + row * DEPTH, 1, DEPTH, DEEPEST, PRECISION)


@triton.jit
def store_gradient(Operand, Sums, channel, gradient, SUM: tl.constexpr, PRECISION: tl.constexpr):
    """Keep the gradient of a linear map's result, and its sum for the bias."""
    store_operand(Operand, channel, gradient, PRECISION)
    if SUM:
        tl.store(Sums + channel, tl.sum(gradient, 0))


@triton.jit
def standardized(Pairs, step, inside, mean, rstd, channel, WIDTH: tl.constexpr):
    return centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH) * rstd[:, None]


@triton.jit
def start_norm_backward(
    gradient, x_hat, Norm, Sums, Held, step, inside, channel, totals,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """Take some channels of a norm's upstream gradient through its weight, into `Held` and each pair's two totals."""
    if SUM:
        tl.store(Sums + channel, tl.sum(gradient * x_hat, 0))
        tl.store(Sums + PADDED + channel, tl.sum(gradient, 0))
    # The totals must be those of the rounded values, for the differences to cancel.
    held = (gradient * tl.load(Norm + channel)[None, :]).to(Held.dtype.element_ty)
    store_channels(Held, step, inside, channel, held, WIDTH)
    return totals[0] + tl.sum(held.to(tl.float32), 1), totals[1] + tl.sum(held.to(tl.float32) * x_hat, 1)


@triton.jit
def end_norm_backward(Held, step, inside, channel, x_hat, rstd, totals, WIDTH: tl.constexpr):
    held = load_channels(Held, step, inside, channel, WIDTH)
    return (held - (totals[0] / WIDTH)[:, None] - x_hat * (totals[1] / WIDTH)[:, None]) * rstd[:, None]


@triton.jit(do_not_specialize=["first_tile", "rows", "columns"])
def finish_backward_kernel(
    X, T, DY, Inputs, Output, Vectors, DT, DZ, Z, U, DOut, DGate, Sums,
    first_tile, rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, dy_batch, dy_row, dy_column, eps, scale,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    GATE_BEFORE: tl.constexpr, HAS_BIAS: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr,
    SPAN_C: tl.constexpr, SPAN_H: tl.constexpr, DEEPEST: tl.constexpr,
):  # fmt: skip
    PADDED_G: tl.constexpr = PADDED_H if GATE_BEFORE else PADDED_C
    NormIn, NormOut, OutBias, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    GateWeights, GateBias = Inputs + 4 * PADDED_H * PADDED_C, Biases + 4 * PADDED_H
    batch, row, column, slot = locate_from(first_tile, rows, padded_columns, BLOCK_PAIRS)
    inside, stored = column < columns, column < padded_columns
    position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    DY += (batch * dy_batch + row * dy_row + column * dy_column)[:, None]
    DZ += ((batch * rows + row) * columns + column)[:, None] * C
    T, DT = T + position, DT + position
    Z, U, DOut, DGate = Z + slot * PADDED_C, U + slot * PADDED_H, DOut + slot * PADDED_C, DGate + slot * PADDED_G
    Sums += tl.program_id(0) * (2 * PADDED_H + HAS_BIAS * (PADDED_C + PADDED_G))
    OutSums, GateSums = Sums + 2 * PADDED_H, Sums + 2 * PADDED_H + PADDED_C

    # With eps = 0, the padding's empty pairs would become NaN.
    mean, rstd = statistics(X, 1, inside, tl.where(inside, eps, 1.0), C, SPAN_C)
    store_normalized(Z, X, 1, inside, NormIn, mean, rstd, C, PADDED_C, SPAN_C, PRECISION)
    mean, rstd = statistics(T, plane_size, stored, tl.where(inside, eps * scale * scale, 1.0), H, SPAN_H)
    if GATE_BEFORE:
        for start in range(0, PADDED_C, SPAN_C):
            chunk = start + tl.arange(0, SPAN_C)
            store_gradient(DOut, OutSums, chunk, load_channels(DY, 1, inside, chunk, C), SUM and HAS_BIAS, PRECISION)
    else:
        store_normalized(U, T, plane_size, stored, NormOut, mean, rstd, H, PADDED_H, SPAN_H, PRECISION)
        tl.debug_barrier()
        for start in range(0, PADDED_C, BLOCK_OUT):
            channel = start + tl.arange(0, BLOCK_OUT)
            gate = linear(Z, GateWeights, GateBias, channel, PADDED_C, DEEPEST, HAS_BIAS, PRECISION)
            gate = sigmoid(gate, FAST_SIGMOID)
            out = linear(U, Output, OutBias, channel, PADDED_H, DEEPEST, HAS_BIAS, PRECISION)
            d_out = load_channels(DY, 1, inside, channel, C) * gate
            store_gradient(DOut, OutSums, channel, d_out, SUM and HAS_BIAS, PRECISION)
            store_gradient(DGate, GateSums, channel, d_out * out * (1 - gate), SUM and HAS_BIAS, PRECISION)
    tl.debug_barrier()

    zeros = tl.zeros([BLOCK_PAIRS, BLOCK_OUT], tl.float32)
    totals = tl.zeros([BLOCK_PAIRS], tl.float32), tl.zeros([BLOCK_PAIRS], tl.float32)
    for start in range(0, PADDED_H, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        du = add_product(zeros, DOut, Output + channel, PADDED_H, PADDED_C, DEEPEST, PRECISION)
        if GATE_BEFORE:
            gate = linear(Z, GateWeights, GateBias, channel, PADDED_C, DEEPEST, HAS_BIAS, PRECISION)
            gate = sigmoid(gate, FAST_SIGMOID)
            u = normalize_chunk(T, plane_size, stored, NormOut, mean, rstd, channel, H, PADDED_H)
            du *= gate
            store_operand(U, channel, u * gate, PRECISION)
            store_gradient(DGate, GateSums, channel, du * u * (1 - gate), SUM and HAS_BIAS, PRECISION)
        t_hat = standardized(T, plane_size, stored, mean, rstd, channel, H)
        totals = start_norm_backward(
            du, t_hat, NormOut, Sums, DT, plane_size, stored, channel, totals, H, PADDED_H, SUM
        )
    tl.debug_barrier()

    for start in range(0, H, SPAN_H // 2):
        channel = start + tl.arange(0, SPAN_H // 2)
        t_hat = standardized(T, plane_size, stored, mean, rstd, channel, H)
        dt = end_norm_backward(DT, plane_size, stored, channel, t_hat, rstd * scale, totals, H)
        # Threads that hold the same element must all have read it.
        tl.debug_barrier()
        store_channels(DT, plane_size, stored, channel, to_operand(dt, DT.dtype.element_ty, PRECISION), H)
    for start in range(0, C, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        dz = add_product(zeros, DGate, GateWeights + channel, PADDED_C, PADDED_G, DEEPEST, PRECISION)
        store_channels(DZ, 1, inside, channel, dz, C)


@triton.jit(do_not_specialize=["first_tile", "rows", "columns", "mask_batch", "mask_row", "mask_column", "side"])
def project_backward_kernel(
    X, Mask, DPlanes, Inputs, Vectors, DZ, Residual, DX, Z, DMaps, Sums,
    first_tile, rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, mask_batch, mask_row, mask_column, residual_batch, residual_row, residual_column,
    side, eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    HAS_BIAS: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr,
    SPAN_C: tl.constexpr, SPAN_H: tl.constexpr, DEEPEST: tl.constexpr,
):  # fmt: skip
    """`DMaps` gets the gradients of one side's values, then of its gates."""
    NormIn, _, _, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    Inputs, Biases = Inputs + side * 2 * PADDED_H * PADDED_C, Biases + side * 2 * PADDED_H
    batch, row, column, slot = locate_from(first_tile, rows, columns, BLOCK_PAIRS)
    inside, stored = column < columns, column < padded_columns
    dense = ((batch * rows + row) * columns + column)[:, None] * C
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    DPlanes += ((batch * padded_rows + row) * padded_columns + column)[:, None]
    DZ, Z, DMaps = DZ + dense, Z + slot * PADDED_C, DMaps + slot * 2 * PADDED_H
    Sums += tl.program_id(0) * (2 * PADDED_C + HAS_BIAS * 2 * PADDED_H)
    mask = inside.to(tl.float32)
    if Mask is not None:
        mask = tl.load(Mask + batch * mask_batch + row * mask_row + column * mask_column, inside, 0).to(tl.float32)

    mean, rstd = statistics(X, 1, inside, tl.where(inside, eps, 1.0), C, SPAN_C)
    store_normalized(Z, X, 1, inside, NormIn, mean, rstd, C, PADDED_C, SPAN_C, PRECISION)
    tl.debug_barrier()

    for start in range(0, PADDED_H, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        map_row = value_row(0, start, PADDED_H) + tl.arange(0, BLOCK_OUT)
        gate = linear(Z, Inputs, Biases, map_row + 64, PADDED_C, DEEPEST, HAS_BIAS, PRECISION)
        gate = sigmoid(gate, FAST_SIGMOID)
        value = linear(Z, Inputs, Biases, map_row, PADDED_C, DEEPEST, HAS_BIAS, PRECISION)
        # A masked pair's gradient can overflow fp16, and then a product with zero would not be zero.
        upstream = load_channels(DPlanes, plane_size, stored, channel, H)
        d_value = tl.where(mask[:, None] == 0, 0.0, upstream * mask[:, None]) * gate
        store_gradient(DMaps, Sums + 2 * PADDED_C, channel, d_value, SUM and HAS_BIAS, PRECISION)
        d_gate = d_value * value * (1 - gate)
        store_gradient(DMaps, Sums + 2 * PADDED_C, PADDED_H + channel, d_gate, SUM and HAS_BIAS, PRECISION)
    tl.debug_barrier()

    totals = tl.zeros([BLOCK_PAIRS], tl.float32), tl.zeros([BLOCK_PAIRS], tl.float32)
    for start in range(0, PADDED_C, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        dz = load_channels(DZ, 1, inside, channel, C)
        dz = add_product(dz, DMaps, Inputs + channel, PADDED_C, PADDED_H, DEEPEST, PRECISION, 64)
        GateWeights = Inputs + 64 * PADDED_C + channel
        dz = add_product(dz, DMaps + PADDED_H, GateWeights, PADDED_C, PADDED_H, DEEPEST, PRECISION, 64)
        if DX is None:
            store_channels(DZ, 1, inside, channel, dz, C)
        else:
            x_hat = standardized(X, 1, inside, mean, rstd, channel, C)
            totals = start_norm_backward(dz, x_hat, NormIn, Sums, DZ, 1, inside, channel, totals, C, PADDED_C, SUM)

    if DX is not None:
        tl.debug_barrier()
        for start in range(0, C, SPAN_C // 2):
            channel = start + tl.arange(0, SPAN_C // 2)
            x_hat = standardized(X, 1, inside, mean, rstd, channel, C)
            dx = end_norm_backward(DZ, 1, inside, channel, x_hat, rstd, totals, C)
            if Residual is not None:
                offset = batch * residual_batch + row * residual_row + column * residual_column
                dx += load_channels(Residual + offset[:, None], 1, inside, channel, C)
            # DX may be DZ.
            tl.debug_barrier()
            store_channels(DX + dense, 1, inside, channel, dx, C)


@triton.jit(do_not_specialize=["steps", "accumulate"])
def outer_products_kernel(
    Left, Right, Sums, steps, accumulate,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """`Sums[share] = Left[pairs].T @ Right[pairs]`, for each program's share of the pairs."""
    share, shares = tl.program_id(1), tl.num_programs(1)
    row = tl.program_id(0) // (COLUMNS // BLOCK_COLUMNS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(0) % (COLUMNS // BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for step in range(share, steps, shares):
        pair = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        left, right = tl.load(Left + pair[None, :] * ROWS + row), tl.load(Right + pair[:, None] * COLUMNS + column)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    Sums += (share * ROWS + row) * COLUMNS + column
    if accumulate:
        total += tl.load(Sums)
    tl.store(Sums, total)
