"""The parts of the formula that several portable kernels have."""

from typing import Any

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import dot_precision, has_fast_sigmoid, sigmoid
from trinorm.blocks.triton.tiles import load_channels, store_channels
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.runtime.plan.record import Plan


def hidden_settings(plan: Plan, packed: Packed, options: Options) -> dict[str, Any]:
    return {
        "PADDED_C": packed.maps.shape[2],
        "PADDED_H": packed.maps.shape[1],
        "PADDED_O": len(packed.down),
        "GATED": len(packed.maps) == 2,
        "RELU": options.activation == "relu",
        "FAST": has_fast_sigmoid(options.arithmetic, plan.facts),
        "PRECISION": dot_precision(options.arithmetic, plan.facts),
    }


@triton.jit
def tile_rows(rows, BLOCK_ROWS: tl.constexpr):
    """This program's rows, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return row, row < rows


@triton.jit
def activation(x, RELU: tl.constexpr, FAST: tl.constexpr):
    """Its value and its slope."""
    if RELU:
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    else:
        opening = sigmoid(x, FAST)
        value = x * opening
        slope = opening + value * (1 - opening)
    return value, slope


@triton.jit
def masked(values, Mask, mask_step, row, inside):
    if Mask is not None:
        values *= tl.load(Mask + row * mask_step, inside, 0).to(tl.float32)[:, None]
    return values


@triton.jit
def store_result(update, Residual, Mask, Y, x_step, mask_step, y_step, row, inside, channel, OUT: tl.constexpr):
    y = masked(update, Mask, mask_step, row, inside)
    if Residual is not None:
        y += load_channels(Residual + row[:, None] * x_step, 1, inside, channel, OUT)
    store_channels(Y + row[:, None] * y_step, 1, inside, channel, y, OUT)
