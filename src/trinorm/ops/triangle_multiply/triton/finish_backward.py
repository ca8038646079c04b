"""The last stage's backward, portable."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import sigmoid, to_operand
from trinorm.blocks.triton.norm import end_norm_backward, normalize_chunk, standardized, start_norm_backward, statistics
from trinorm.blocks.triton.tiles import load_channels, named_strides, scale_settings, scaled, store_channels
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.operands import (
    add_product,
    backward_candidates,
    backward_settings,
    linear,
    locate_from,
    store_gradient,
    store_normalized,
    store_operand,
)
from trinorm.ops.triangle_multiply.triton.rounds import launch_in_rounds
from trinorm.ops.triangle_multiply.triton.tiles import find_vectors
from trinorm.runtime.plans import Plan, Tensors
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.finish_backward", Key, backward_candidates)


def launch(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    dt: Tensor,
    dz: Tensor,
    factor: float,
    totals: Tensors,
) -> None:
    config, (width, hidden, gate) = configure(plan, TUNABLE, packed.key(x, t)), packed.padded
    batch, rows = x.shape[:2]
    if rows < dt.shape[2]:
        plan.call(Tensor.zero_, dt[:, :, rows:])
    settings = backward_settings(packed, plan.facts, config, x, t) | named_strides("dy", dy) | scale_settings(scale)
    launch_in_rounds(
        plan,
        packed,
        finish_backward_kernel,
        (x, t, dy, scale, packed.inputs, packed.output, packed.vectors, dt, dz),
        settings | {"factor": factor, "GATE_BEFORE": packed.options.gate_before},
        tiles=batch * rows * ceil_div(t.shape[3], config.pairs),
        widths=(width, hidden, width, gate),
        products=((2, 1), (3, 0)),
        parts=parts_of(packed, "out", "norm_out"),
        totals=totals,
    )


@triton.jit(do_not_specialize=["first_tile", "rows", "columns", "scale_batch", "scale_row"])
def finish_backward_kernel(
    X, T, DY, Scale, Inputs, Output, Vectors, DT, DZ, Z, U, DOut, DGate, Sums,
    first_tile, rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, dy_batch, dy_row, dy_column, scale_batch, scale_row, scale_column, eps, factor,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    GATE_BEFORE: tl.constexpr, HAS_BIAS: tl.constexpr, SUM: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr,
    SPAN_C: tl.constexpr, SPAN_H: tl.constexpr, DEEPEST: tl.constexpr, SCALE_STEP: tl.constexpr,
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
    in_scale = batch * scale_batch + row * scale_row + column * scale_column
    T, DT = T + position, DT + position
    Z, U, DOut, DGate = Z + slot * PADDED_C, U + slot * PADDED_H, DOut + slot * PADDED_C, DGate + slot * PADDED_G
    Sums += tl.program_id(0) * (2 * PADDED_H + HAS_BIAS * (PADDED_C + PADDED_G))
    OutSums, GateSums = Sums + 2 * PADDED_H, Sums + 2 * PADDED_H + PADDED_C

    # With eps = 0, the padding's empty pairs would become NaN.
    mean, rstd = statistics(X, 1, inside, tl.where(inside, eps, 1.0), C, SPAN_C)
    store_normalized(Z, X, 1, inside, NormIn, mean, rstd, C, PADDED_C, SPAN_C, PRECISION)
    mean, rstd = statistics(T, plane_size, stored, tl.where(inside, eps * factor * factor, 1.0), H, SPAN_H)
    if GATE_BEFORE:
        for start in range(0, PADDED_C, SPAN_C):
            chunk = start + tl.arange(0, SPAN_C)
            dy = scaled(load_channels(DY, 1, inside, chunk, C), Scale, in_scale, inside, chunk, SCALE_STEP, C)
            store_gradient(DOut, OutSums, chunk, dy, SUM and HAS_BIAS, PRECISION)
    else:
        store_normalized(U, T, plane_size, stored, NormOut, mean, rstd, H, PADDED_H, SPAN_H, PRECISION)
        tl.debug_barrier()
        for start in range(0, PADDED_C, BLOCK_OUT):
            channel = start + tl.arange(0, BLOCK_OUT)
            gate = linear(Z, GateWeights, GateBias, channel, PADDED_C, DEEPEST, HAS_BIAS, PRECISION)
            gate = sigmoid(gate, FAST_SIGMOID)
            out = linear(U, Output, OutBias, channel, PADDED_H, DEEPEST, HAS_BIAS, PRECISION)
            d_out = load_channels(DY, 1, inside, channel, C) * gate
            d_out = scaled(d_out, Scale, in_scale, inside, channel, SCALE_STEP, C)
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
        dt = end_norm_backward(DT, plane_size, stored, channel, t_hat, rstd * factor, totals, H)
        # Threads that hold the same element must all have read it.
        tl.debug_barrier()
        store_channels(DT, plane_size, stored, channel, to_operand(dt, DT.dtype.element_ty, PRECISION), H)
    for start in range(0, C, BLOCK_OUT):
        channel = start + tl.arange(0, BLOCK_OUT)
        dz = add_product(zeros, DGate, GateWeights + channel, PADDED_C, PADDED_G, DEEPEST, PRECISION)
        store_channels(DZ, 1, inside, channel, dz, C)
