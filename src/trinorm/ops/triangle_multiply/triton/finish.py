"""The last stage, portable, for widths up to 128: norm of the product, output gate and output projection."""

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import add_linear, sigmoid, start_sum, to_operand
from trinorm.blocks.triton.norm import affine, normalize_whole, standardize
from trinorm.blocks.triton.tiles import load_channels, locate, named_strides, scale_settings, scaled, store_channels
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.ops.triangle_multiply.triton.tiles import forward_candidates, stage_settings
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.finish", Key, forward_candidates)


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, factor, _ = stage
    config, options = configure(plan, TUNABLE, packed.key(x, y)), packed.options
    batch, rows, columns, _ = x.shape
    plan.launch(
        finish_kernel,
        (batch * rows * ceil_div(columns, config.pairs),),
        *(x, t, packed.inputs, packed.output, *packed.split_vectors(), scale, y),
        **stage_settings(packed, plan.facts, config, x, t),
        **named_strides("y", y),
        **scale_settings(scale),
        t_eps=options.eps * factor**2,
        GATE_BEFORE=options.gate_before,
        ADD_INPUT=options.add_input,
    )


@triton.jit
def output_gate(
    z, Inputs, Biases, row, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr, FAST_SIGMOID: tl.constexpr
):  # fmt: skip
    gate = start_sum(Biases, row, z.shape[0], HAS_BIAS)
    return sigmoid(add_linear(gate, z, Inputs, row, tl.arange(0, z.shape[1]), z.shape[1], PRECISION), FAST_SIGMOID)


@triton.jit(do_not_specialize=["rows", "columns", "scale_batch", "scale_row"])
def finish_kernel(
    X, T, Inputs, Output, NormIn, NormOut, OutBias, Biases, Scale, Y,
    rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, y_batch, y_row, y_column, scale_batch, scale_row, scale_column, eps, t_eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    GATE_BEFORE: tl.constexpr, ADD_INPUT: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr, SCALE_STEP: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = T.dtype.element_ty
    batch, row, column = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS)
    # Planes are read up to their padded length, which keeps the loads 16 bytes wide.
    inside, stored = column < columns, column < padded_columns
    position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    Y += (batch * y_batch + row * y_row + column * y_column)[:, None]
    T += position
    in_scale = batch * scale_batch + row * scale_row + column * scale_column

    unit = tl.arange(0, PADDED_H)
    # Loaded first, so that it arrives together with x.
    t = load_channels(T, plane_size, stored, unit, H)
    z = to_operand(normalize_whole(X, 1, inside, NormIn, eps, C, PADDED_C), dtype, PRECISION)
    u = affine(standardize(t, t_eps, H)[0], NormOut, unit, PADDED_H)
    if GATE_BEFORE:
        u *= output_gate(z, Inputs, Biases, 4 * PADDED_H + unit, HAS_BIAS, PRECISION, FAST_SIGMOID)
    u = to_operand(u, dtype, PRECISION)

    for start in range(0, C, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        y = start_sum(OutBias, channel, BLOCK_PAIRS, HAS_BIAS)
        y = add_linear(y, u, Output, channel, unit, PADDED_H, PRECISION)
        if not GATE_BEFORE:
            y *= output_gate(z, Inputs, Biases, 4 * PADDED_H + channel, HAS_BIAS, PRECISION, FAST_SIGMOID)
        y = scaled(y, Scale, in_scale, inside, channel, SCALE_STEP, C)
        if ADD_INPUT:
            y += load_channels(X, 1, inside, channel, C)
        store_channels(Y, 1, inside, channel, y, C)
