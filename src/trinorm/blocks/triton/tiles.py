"""A tile is a run of pairs along one row, or of any rows, with its channels.

`Pairs` is a column of pointers to each pair's first channel, and `step` the distance between channels.
"""

import triton
import triton.language as tl
from torch import Tensor


def named_strides(name: str, tensor: Tensor | None) -> dict[str, int]:
    """The settings NAME_batch, NAME_row and NAME_column."""
    strides = (0, 0, 0) if tensor is None else tensor.stride()
    return {f"{name}_{axis}": stride for axis, stride in zip(("batch", "row", "column"), strides, strict=False)}


def scale_settings(scale: Tensor | None) -> dict[str, int]:
    """Those of `named_strides`, and SCALE_STEP, the distance between its channels."""
    return {**named_strides("scale", scale), "SCALE_STEP": 0 if scale is None else scale.stride(3)}


@triton.jit
def locate(tile, rows, columns, BLOCK_PAIRS: tl.constexpr):
    """The tile's batch, row and columns."""
    tiles_per_row = tl.cdiv(columns, BLOCK_PAIRS)
    line = tile // tiles_per_row
    column = (tile % tiles_per_row) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    return (line // rows).to(tl.int64), (line % rows).to(tl.int64), column.to(tl.int64)


@triton.jit
def load_channels(Pairs, step, inside, channel, WIDTH: tl.constexpr):
    mask = inside[:, None] & (channel < WIDTH)[None, :]
    return tl.load(Pairs + channel.to(tl.int64)[None, :] * step, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_channels(Pairs, step, inside, channel, values, WIDTH: tl.constexpr):
    mask = inside[:, None] & (channel < WIDTH)[None, :]
    tl.store(Pairs + channel.to(tl.int64)[None, :] * step, values, mask=mask)


@triton.jit
def scaled(values, Scale, offset, inside, channel, STEP: tl.constexpr, WIDTH: tl.constexpr):
    """Times an `update_scale`, if there is one. `offset` is that of each pair in it."""
    if Scale is not None:
        if STEP == 0:
            values *= tl.load(Scale + offset, inside, 0).to(tl.float32)[:, None]
        else:
            values *= load_channels(Scale + offset[:, None], STEP, inside, channel, WIDTH)
    return values
