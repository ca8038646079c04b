"""How a step reads and writes a tensor, and multiplies by a *factor*: a mask, or a scale that also has channels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.tiles import load_channels, scaled, store_channels

# They change with the length, and no load is the faster for knowing their divisors.
UNSPECIALIZED = ["rows", "columns", "length", "factor_batch", "factor_row", "factor_column"]


class View(NamedTuple):
    """The number of its strides tells apart planes (1), an operand (2), pairs or a matrix (3), and lines (4)."""

    tensor: Tensor
    strides: tuple[int, ...]
    width: int
    rounds: bool = False

    def for_products(self) -> "View":
        """What is written to it is rounded to the arithmetic, and is zero in the padding of planes and lines."""
        return self._replace(rounds=True)


def matrix(tensor: Tensor) -> View:
    """`[row, channel]`, with dense channels."""
    return View(tensor, (0, 0, tensor.stride(0)), tensor.shape[1])


def pairs(tensor: Tensor) -> View:
    """`[B, I, J, channel]`, with dense channels."""
    return View(tensor, tensor.stride()[:3], tensor.shape[3])


def planes(tensor: Tensor) -> View:
    """`[channel, B, I, J]`, each dense and padded."""
    return View(tensor, tensor.stride()[:1], len(tensor))


def lines(tensor: Tensor) -> View:
    """`[channel, B, I, J]`, padded as planes are, but only J is dense. The other strides are multiples of 16."""
    return View(tensor, (*tensor.stride()[1:], tensor.stride(0)), len(tensor))


def viewed(each: View | Tensor) -> View:
    """A bare tensor is an operand."""
    return each if isinstance(each, View) else View(each, each.stride(), each.shape[1], rounds=True)


def factor_settings(factor: Tensor | None) -> dict[str, Any]:
    """For `[row]`, `[B, I, J]` or `[B, I, J, channel]`."""
    strides = (0, 0, 0) if factor is None else (0, 0, *factor.stride()) if factor.dim() == 1 else factor.stride()
    return dict(zip(("factor_batch", "factor_row", "factor_column", "FACTOR_STEP"), (*strides, 0), strict=False))


@triton.jit
def offsets(strides, tile):
    return tile[4] * strides[0] + tile[5] * strides[1] + tile[6] * strides[2]


@triton.jit
def channels_first(Tensor, strides, tile):
    """In planes or lines: a column of pointers to the rows' first channel, and the distance between channels."""
    if len(strides) == 1:
        at, step = tile[3], strides[0]
    else:
        RUN: tl.constexpr = 16 if tile[0].shape[0] >= 16 else tile[0].shape[0]
        # Written out, since a hint on the result of a call is lost.
        at, step = tile[4] * strides[0] + tile[5] * strides[1] + tile[6], strides[3]
        at = tl.max_contiguous(tl.multiple_of(at, RUN), RUN)
    return Tensor + at[:, None], step


@triton.jit
def read(Tensor, strides, tile, channel, WIDTH: tl.constexpr):
    """In fp32, and zero where it holds nothing."""
    if len(strides) == 1 or len(strides) == 4:
        First, step = channels_first(Tensor, strides, tile)
        values = load_channels(First, step, tile[1], channel, WIDTH)
    elif len(strides) == 2:
        everywhere = tl.full(tile[0].shape, 1, tl.int1)
        values = load_channels(Tensor + tile[2][:, None] * strides[0], 1, everywhere, channel, WIDTH)
    else:
        values = load_channels(Tensor + offsets(strides, tile)[:, None], 1, tile[0], channel, WIDTH)
    return values


@triton.jit
def write(Tensor, strides, tile, channel, values, WIDTH: tl.constexpr, ROUNDS: tl.constexpr, PRECISION: tl.constexpr):
    if ROUNDS:
        if len(strides) == 1 or len(strides) == 4:
            values = tl.where(tile[0][:, None], values, 0.0)
        values = to_operand(values, Tensor.dtype.element_ty, PRECISION)
    if len(strides) == 1 or len(strides) == 4:
        First, step = channels_first(Tensor, strides, tile)
        store_channels(First, step, tile[1], channel, values, WIDTH)
    elif len(strides) == 2:
        tl.store(Tensor + tile[2][:, None] * strides[0] + channel[None, :], values)
    else:
        store_channels(Tensor + offsets(strides, tile)[:, None], 1, tile[0], channel, values, WIDTH)


@triton.jit
def times_factor(values, Factor, strides, tile, channel, STEP: tl.constexpr, WIDTH: tl.constexpr):
    return scaled(values, Factor, offsets(strides, tile), tile[0], channel, STEP, WIDTH)


@triton.jit
def plus_addend(values, Addend, strides, tile, channel, WIDTH: tl.constexpr):
    if Addend is not None:
        values += read(Addend, strides, tile, channel, WIDTH)
        tl.debug_barrier()  # it may be the result, and no thread may overwrite what another has yet to read
    return values
