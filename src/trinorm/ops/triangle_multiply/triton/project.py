"""The first stage, portable, for widths up to 128: norm, projections, gates and mask, written channel-first."""

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import add_linear, sigmoid, start_sum, to_operand
from trinorm.blocks.triton.norm import normalize_whole
from trinorm.blocks.triton.tiles import locate, named_strides, store_channels
from trinorm.ops.triangle_multiply.packing import SIDES, Key
from trinorm.ops.triangle_multiply.stages import Project
from trinorm.ops.triangle_multiply.triton.tiles import (
    Config,
    forward_candidates,
    stage_settings,
    value_row,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """In 16 bits, this stage writes faster in runs of 128 pairs, except with Ampere's products."""
    configs = forward_candidates(key, facts)
    return configs if facts.has_ampere_products else sorted(configs, key=lambda each: each != Config(128, 64, 8, 2))


TUNABLE = Tunable("triangle.project", Key, candidates)


def launch(plan: Plan, stage: Project) -> None:
    packed, x, mask, planes, _, side = stage
    config = configure(plan, TUNABLE, packed.key(x, planes))
    (_, batch, rows, columns), (norm_in, _, _, biases) = planes.shape, packed.split_vectors()
    plan.launch(
        project_kernel,
        (batch * rows * ceil_div(columns, config.pairs),),
        *(x, mask, packed.inputs, norm_in, biases, planes),
        **stage_settings(packed, plan.facts, config, x, planes),
        **named_strides("mask", mask),
        FIRST_SIDE=SIDES[side][0],
        SIDES=SIDES[side][1],
    )


@triton.jit(do_not_specialize=["rows", "columns", "mask_batch", "mask_row", "mask_column"])
def project_kernel(
    X, Mask, Inputs, NormIn, Biases, Planes,
    rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, mask_batch, mask_row, mask_column, eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr,
    FIRST_SIDE: tl.constexpr, SIDES: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
    FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_OUT: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Planes.dtype.element_ty
    batch, row, column = locate(tl.program_id(0), padded_rows, padded_columns, BLOCK_PAIRS)
    inside, stored = column < columns, column < padded_columns
    position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
    if row >= rows:
        zeros = tl.zeros([BLOCK_PAIRS, BLOCK_OUT], dtype)
        for plane in range(0, SIDES * H, BLOCK_OUT):
            store_channels(Planes + position, plane_size, stored, plane + tl.arange(0, BLOCK_OUT), zeros, SIDES * H)
        return
    X += (batch * x_batch + row * x_row + column * x_column)[:, None]
    mask = inside.to(tl.float32)
    if Mask is not None:
        mask = tl.load(Mask + batch * mask_batch + row * mask_row + column * mask_column, inside, 0).to(tl.float32)
    # Padding must become zero, and with eps = 0 its empty rows would become NaN.
    row_eps = tl.where(inside, eps, 1.0)
    z = to_operand(normalize_whole(X, 1, inside, NormIn, row_eps, C, PADDED_C), dtype, PRECISION)

    BLOCKS: tl.constexpr = (H + BLOCK_OUT - 1) // BLOCK_OUT
    for block in range(SIDES * BLOCKS):
        side, start = block // BLOCKS, block % BLOCKS * BLOCK_OUT
        channel = start + tl.arange(0, BLOCK_OUT)
        weight_row = value_row(FIRST_SIDE + side, start, PADDED_H) + tl.arange(0, BLOCK_OUT)
        value = start_sum(Biases, weight_row, BLOCK_PAIRS, HAS_BIAS)
        gate = start_sum(Biases, weight_row + 64, BLOCK_PAIRS, HAS_BIAS)
        value = add_linear(value, z, Inputs, weight_row, tl.arange(0, PADDED_C), PADDED_C, PRECISION)
        gate = add_linear(gate, z, Inputs, weight_row + 64, tl.arange(0, PADDED_C), PADDED_C, PRECISION)
        gated = to_operand(value * sigmoid(gate, FAST_SIGMOID) * mask[:, None], dtype, PRECISION)
        store_channels(
            Planes + tl.cast(side * H, tl.int64) * plane_size + position, plane_size, stored, channel, gated, H
        )
