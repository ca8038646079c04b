"""The last stage, portable: norm of the channel-first product, output gate and output projection."""

import triton
import triton.language as tl

from trinorm.ops.triangle_multiply.triton.tiles import (
    CHUNK,
    WHOLE,
    add_linear,
    find_vectors,
    load_channels,
    locate,
    normalize_chunk,
    normalize_whole,
    sigmoid,
    start_sum,
    statistics,
    store_channels,
    to_operand,
)


@triton.jit
def output_gate(
    z, Gates, plane_size, stored, Inputs, Biases, channel,
    G: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr, FAST_SIGMOID: tl.constexpr,
):  # fmt: skip
    """These channels of the gate: computed from `z` where the input is narrow, else as the first stage stored them."""
    if PADDED_C <= WHOLE:
        row = 4 * PADDED_H + channel
        gate = start_sum(Biases, row, stored.shape[0], HAS_BIAS)
        gate = sigmoid(add_linear(gate, z, Inputs, row, tl.arange(0, PADDED_C), PADDED_C, PRECISION), FAST_SIGMOID)
    else:
        gate = load_channels(Gates, plane_size, stored, channel, G)
    return gate


@triton.jit(do_not_specialize=["rows", "columns"])
def finish_kernel(
    X, T, Gates, Inputs, Output, Vectors, Y,
    rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, y_batch, y_row, y_column, eps, t_eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    GATE_BEFORE: tl.constexpr, ADD_INPUT: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = T.dtype.element_ty
    NormIn, NormOut, OutBias, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    batch, row, column = locate(rows, columns, BLOCK_PAIRS)
    # Planes are read up to their padded length, which keeps the loads 16 bytes wide.
    inside, stored = column < columns, column < padded_columns
    position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    Y += (batch * y_batch + row * y_row + column * y_column)[:, None]
    T += position

    if PADDED_C <= WHOLE:
        z = to_operand(normalize_whole(X, 1, inside, NormIn, eps, C, PADDED_C), dtype, PRECISION)
        TileGates = T  # unused
    else:
        z = 0.0  # unused
        TileGates = Gates + position

    if PADDED_H <= WHOLE:
        u = normalize_whole(T, plane_size, stored, NormOut, t_eps, H, PADDED_H)
        if GATE_BEFORE:
            u *= output_gate(
                z, TileGates, plane_size, stored, Inputs, Biases, tl.arange(0, PADDED_H),
                H, PADDED_C, PADDED_H, HAS_BIAS, PRECISION, FAST_SIGMOID,
            )  # fmt: skip
        u = to_operand(u, dtype, PRECISION)
    else:
        mean, rstd = statistics(T, plane_size, stored, t_eps, H)

    for start in range(0, C, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        y = start_sum(OutBias, channel, BLOCK_PAIRS, HAS_BIAS)
        if PADDED_H <= WHOLE:
            y = add_linear(y, u, Output, channel, tl.arange(0, PADDED_H), PADDED_H, PRECISION)
        else:
            for first in range(0, H, CHUNK):
                chunk = first + tl.arange(0, CHUNK)
                part = normalize_chunk(T, plane_size, stored, NormOut, mean, rstd, chunk, H, PADDED_H)
                if GATE_BEFORE:
                    part *= output_gate(
                        z, TileGates, plane_size, stored, Inputs, Biases, chunk,
                        H, PADDED_C, PADDED_H, HAS_BIAS, PRECISION, FAST_SIGMOID,
                    )  # fmt: skip
                y = add_linear(y, to_operand(part, dtype, PRECISION), Output, channel, chunk, PADDED_H, PRECISION)
        if not GATE_BEFORE:
            y *= output_gate(
                z, TileGates, plane_size, stored, Inputs, Biases, channel,
                C, PADDED_C, PADDED_H, HAS_BIAS, PRECISION, FAST_SIGMOID,
            )  # fmt: skip
        if ADD_INPUT:
            y += load_channels(X, 1, inside, channel, C)
        store_channels(Y, 1, inside, channel, y, C)
