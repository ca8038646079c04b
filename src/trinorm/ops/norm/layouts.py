"""Tensors of any shape and strides, seen as rows of columns."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Past this, an offset needs 64 bits. The margin below 2³¹ is for the masked lanes of a last tile.
LARGEST_SMALL_OFFSET = 2**31 - 2**22


class Layout(NamedTuple):
    """Where each element of a `[rows, width]` matrix lies. Rows run through `levels`: (size, stride), inner first."""

    width: int
    col_stride: int
    levels: tuple[tuple[int, int], ...]

    @property
    def row_count(self) -> int:
        return math.prod(size for size, _ in self.levels)

    @property
    def is_transposed(self) -> bool:
        return self.col_stride > 1

    @property
    def last_offset(self) -> int:
        return (self.width - 1) * self.col_stride + sum((size - 1) * stride for size, stride in self.levels)

    @property
    def alignment(self) -> int:
        """How many elements, up to 8, every row's start and length are a multiple of."""
        return 1 if self.is_transposed else math.gcd(8, self.width, *(stride for _, stride in self.levels))

    @property
    def argument(self) -> tuple[int, ...]:
        """The form that the kernels take, which has no use for the outermost size."""
        return (self.col_stride, *(value for size, stride in self.levels for value in (stride, size)))[:-1]


def layout_of(tensor: Tensor, axis: int, dims: int) -> Layout | None:
    """The layout whose columns are `dims` dimensions from `axis` on, or None if the kernels cannot address it."""
    levels = list(zip(tensor.shape, tensor.stride(), strict=True))
    cols = _merged(levels[axis : axis + dims]) or [(1, 1)]
    # A lone row gets the stride that a dense batch would have, and so that batch's kernel.
    rows = _merged(levels[:axis] + levels[axis + dims :]) or [(1, cols[0][0] if cols[0][1] == 1 else 1)]
    return Layout(*cols[0], tuple(rows)) if len(cols) == 1 and len(rows) <= 3 else None


def kernel_layout(tensor: Tensor, axis: int, dims: int) -> Layout:
    """Its own layout, or else that of the contiguous copy which the kernels get."""
    layout = layout_of(tensor, axis, dims) or layout_of(torch.empty(tensor.shape, device="meta"), axis, dims)
    assert layout is not None
    return layout


def _merged(levels: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The fewest (size, stride) pairs that reach the same elements in the same order, innermost first."""
    merged: list[tuple[int, int]] = []
    for size, stride in reversed(levels):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        elif size != 1:
            merged.append((size, stride))
    return merged
