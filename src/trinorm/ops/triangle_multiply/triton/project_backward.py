"""The first stage's backward for one side, portable."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import sigmoid
from trinorm.blocks.triton.norm import end_norm_backward, standardized, start_norm_backward, statistics
from trinorm.blocks.triton.tiles import load_channels, named_strides, store_channels
from trinorm.ops.triangle_multiply.packing import SIDES, Key, Packed
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.operands import (
    add_product,
    backward_candidates,
    backward_settings,
    linear,
    locate_from,
    store_gradient,
    store_normalized,
)
from trinorm.ops.triangle_multiply.triton.rounds import launch_in_rounds
from trinorm.ops.triangle_multiply.triton.tiles import find_vectors, value_row
from trinorm.runtime.plans import Plan, Tensors
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.project_backward", Key, backward_candidates)


def launch(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    side: str,
    dz: Tensor,
    residual: Tensor | None,
    dx: Tensor | None,
    totals: Tensors,
) -> None:
    config, (width, hidden, _) = configure(plan, TUNABLE, packed.key(x, planes)), packed.padded
    batch, rows, columns, _ = x.shape
    settings = backward_settings(packed, plan.facts, config, x, planes) | {"side": SIDES[side][0]}
    launch_in_rounds(
        plan,
        packed,
        project_backward_kernel,
        (x, mask, planes, packed.inputs, packed.vectors, dz, residual, dx),
        settings | named_strides("mask", mask) | named_strides("residual", residual),
        tiles=batch * rows * ceil_div(columns, config.pairs),
        widths=(width, 2 * hidden),
        products=((1, 0),),
        parts=parts_of(packed, side, "norm_in"),
        totals=totals,
    )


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
