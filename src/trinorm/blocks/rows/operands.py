"""An *operand* is a buffer of whole tiles, `[row, channel]`, which one step writes and a product reads with no mask.

It holds a block's rows, rounded to the arithmetic, with zeros up to a multiple of 64 channels.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.rows import MATRIX_MULTIPLE, Rows
from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.tiles import load_channels
from trinorm.runtime.sizes import next_power_of_two, round_up

CHANNELS_MULTIPLE = 64
_WIDEST = 16384


class Split(NamedTuple):
    """An operand for exact fp32 arithmetic. Each row is scaled by a power of two, and split into two fp16 parts.

    Three products of such parts are as exact as one in fp32, at twice the rate of TF32's. A row keeps 22 bits of each
    entry down to 2⁻¹⁷ of its largest, and an absolute 2⁻³⁹ of that below.
    """

    parts: Tensor  # [row, 2 * channel]: the high parts, then the low ones
    units: Tensor  # [row]: what their sum is to be multiplied by


Operand = Tensor | Split


def new_operand(rows: Rows, width: int, matrices: int = 1) -> Operand:
    """Several matrices lie one below the other."""
    length, depth = matrices * rows.length, round_up(width, CHANNELS_MULTIPLE)
    if rows.splits:
        return Split(rows.plan.new((length, 2 * depth), torch.float16), rows.plan.new((length,), torch.float32))
    return rows.plan.new((length, depth), rows.dtype)


def matrix_of(rows: Rows, operand: Operand, index: int) -> Operand:
    own = slice(index * rows.length, (index + 1) * rows.length)
    return Split(operand.parts[own], operand.units[own]) if isinstance(operand, Split) else operand[own]


def pointers(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.parts, operand.units) if isinstance(operand, Split) else (operand, None)


def depth_of(operand: Operand) -> int:
    return operand.parts.shape[1] // 2 if isinstance(operand, Split) else operand.shape[1]


def span_of(rows: Rows, width: int) -> int:
    """The channels of a tile that holds whole rows."""
    rows.plan.require(width <= _WIDEST, f"its kernels take rows of up to {_WIDEST}")
    return max(next_power_of_two(width), CHANNELS_MULTIPLE)


def by_whole_rows(rows: Rows, width: int) -> tuple[int, dict[str, Any]]:
    """The number of programs that hold whole rows, and their settings."""
    span = span_of(rows, width)
    # The interpreter pays for each program.
    block = max(1, 1024 // span) if rows.plan.facts.is_gpu else math.gcd(MATRIX_MULTIPLE, rows.length)
    return rows.length // block, {"SPAN": span, "BLOCK": block, "num_warps": min(max(4, span // 512), 16)}


@triton.jit
def own_rows(count, BLOCK: tl.constexpr):
    """This program's rows of a matrix, and which of them exist."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return row, row < count


@triton.jit
def load_rows(Matrix, row, inside, channel, STEP: tl.constexpr, WIDTH: tl.constexpr):
    return load_channels(Matrix + row[:, None] * STEP, 1, inside, channel, WIDTH)


@triton.jit
def load_vector(Vector, channel, WIDTH: tl.constexpr):
    """As a row. Zeros, if there is none."""
    if Vector is None:
        vector = tl.zeros(channel.shape, tl.float32)
    else:
        vector = tl.load(Vector + channel, channel < WIDTH, 0.0).to(tl.float32)
    return vector[None, :]


@triton.jit
def store_operand(Parts, Units, row, channel, values, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """Whole rows, which are zero past their width."""
    mask = (channel < DEPTH)[None, :]
    if Units is None:
        rounded = to_operand(values, Parts.dtype.element_ty, PRECISION)
        tl.store(Parts + row[:, None] * DEPTH + channel[None, :], rounded, mask)
    else:
        # The largest entry goes to between 2¹⁴ and 2¹⁵.
        exponent = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000, 1) >> 23, 15) - 14
        tl.store(Units + row, (exponent << 23).to(tl.float32, bitcast=True))
        values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        high = values.to(tl.float16)
        Parts += row[:, None] * (2 * DEPTH) + channel[None, :]
        tl.store(Parts, high, mask)
        tl.store(Parts + DEPTH, (values - high.to(tl.float32)).to(tl.float16), mask)
