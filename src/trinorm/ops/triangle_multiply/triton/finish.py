"""The last stage, portable: norm of the channel-first product, output gate and output projection."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import add_linear, sigmoid, start_sum, to_operand
from trinorm.blocks.triton.norm import CHUNK, WHOLE, affine, normalize_chunk, normalize_whole, standardize, statistics
from trinorm.blocks.triton.tiles import load_channels, locate, named_strides, scale_settings, scaled, store_channels
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.triton.tiles import find_vectors, forward_candidates, stage_settings
from trinorm.runtime.plans import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.finish", Key, forward_candidates)


def launch(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    gates: Tensor | None,
    scale: Tensor | None,
    y: Tensor,
    factor: float,
    spends_t: bool,
) -> None:
    config, options = configure(plan, TUNABLE, packed.key(x, y)), packed.options
    batch, rows, columns, _ = x.shape
    plan.launch(
        finish_kernel,
        (batch * rows * ceil_div(columns, config.pairs),),
        *(x, t, gates, packed.inputs, packed.output, packed.vectors, scale, y),
        **stage_settings(packed, plan.facts, config, x, t),
        **named_strides("y", y),
        **scale_settings(scale),
        t_eps=options.eps * factor**2,
        GATE_BEFORE=options.gate_before,
        ADD_INPUT=options.add_input,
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


@triton.jit(do_not_specialize=["rows", "columns", "scale_batch", "scale_row"])
def finish_kernel(
    X, T, Gates, Inputs, Output, Vectors, Scale, Y,
    rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, y_batch, y_row, y_column, scale_batch, scale_row, scale_column, eps, t_eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    GATE_BEFORE: tl.constexpr, ADD_INPUT: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, SCALE_STEP: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = T.dtype.element_ty
    NormIn, NormOut, OutBias, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    batch, row, column = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS)
    # Planes are read up to their padded length, which keeps the loads 16 bytes wide.
    inside, stored = column < columns, column < padded_columns
    position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    Y += (batch * y_batch + row * y_row + column * y_column)[:, None]
    T += position
    in_scale = batch * scale_batch + row * scale_row + column * scale_column

    if PADDED_H <= WHOLE:
        # Loaded first, so that it arrives together with x.
        t = load_channels(T, plane_size, stored, tl.arange(0, PADDED_H), H)
    if PADDED_C <= WHOLE:
        z = to_operand(normalize_whole(X, 1, inside, NormIn, eps, C, PADDED_C), dtype, PRECISION)
        TileGates = T  # unused
    else:
        z = 0.0  # unused
        TileGates = Gates + position

    if PADDED_H <= WHOLE:
        u = affine(standardize(t, t_eps, H)[0], NormOut, tl.arange(0, PADDED_H), PADDED_H)
        if GATE_BEFORE:
            u *= output_gate(
                z, TileGates, plane_size, stored, Inputs, Biases, tl.arange(0, PADDED_H),
                H, PADDED_C, PADDED_H, HAS_BIAS, PRECISION, FAST_SIGMOID,
            )  # fmt: skip
        u = to_operand(u, dtype, PRECISION)
    else:
        mean, rstd = statistics(T, plane_size, stored, t_eps, H, CHUNK)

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
        y = scaled(y, Scale, in_scale, inside, channel, SCALE_STEP, C)
        if ADD_INPUT:
            y += load_channels(X, 1, inside, channel, C)
        store_channels(Y, 1, inside, channel, y, C)
