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
from trinorm.blocks.triton.halves import count_parts, parts_of, scale_of
from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.tiles import load_channels
from trinorm.runtime.sizes import next_power_of_two, round_up

CHANNELS_MULTIPLE = 64
_WIDEST = 16384


class Split(NamedTuple):
    """An operand for fp32. Each row is scaled by a power of two, and split into two fp16 parts, or one for TF32.

    Products of such parts run at twice the rate of TF32's. With two, a row keeps 22 bits of each entry down to 2⁻¹⁷
    of its largest, and an absolute 2⁻³⁹ of that below.
    """

    parts: Tensor  # [row, part, channel]
    units: Tensor  # what their sum is to be multiplied by: [row], or [block of 64 channels, row]


Operand = Tensor | Split


def new_operand(rows: Rows, width: int, matrices: int = 1, *, in_blocks: bool = False) -> Operand:
    """Several matrices lie one below the other. A step that holds no whole rows scales them `in_blocks`."""
    length, depth = matrices * rows.length, round_up(width, CHANNELS_MULTIPLE)
    if not rows.splits:
        return rows.plan.new((length, depth), rows.dtype)
    units = rows.plan.new((depth // CHANNELS_MULTIPLE, length) if in_blocks else (length,), torch.float32)
    return Split(rows.plan.new((length, count_parts(rows.arithmetic, rows.plan.facts), depth), torch.float16), units)


def rows_of(operand: Operand, own: slice) -> Operand:
    return Split(operand.parts[own], operand.units[own]) if isinstance(operand, Split) else operand[own]


def pointers(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.parts, operand.units) if isinstance(operand, Split) else (operand, None)


def depth_of(operand: Operand) -> int:
    return pointers(operand)[0].shape[-1]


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
def store_operand(Parts, Units, row, channel, values, depth, PRECISION: tl.constexpr, inside=None):
    """Channels that share a unit, and are zero past the rows' width."""
    mask = (channel < depth)[None, :]
    if inside is not None:
        mask &= inside[:, None]
    if Units is None:
        rounded = to_operand(values, Parts.dtype.element_ty, PRECISION)
        tl.store(Parts + row[:, None] * depth + channel[None, :], rounded, mask)
    else:
        factor, unit = scale_of(values, 1)
        tl.store(Units + row, unit, inside)
        parts = parts_of(values * factor[:, None], 1 if PRECISION == "tf32" else 2)
        for part in tl.static_range(len(parts)):
            tl.store(Parts + (row[:, None] * len(parts) + part) * depth + channel[None, :], parts[part], mask)
