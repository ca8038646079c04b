"""The rows that a step works on: those of a matrix, or the positions in padded planes. Blocks of them take turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import round_up

# Every tile's rows divide these.
MATRIX_MULTIPLE, PAIRS_MULTIPLE = 128, 256


class PairSizes(NamedTuple):
    rows: int
    columns: int
    padded_rows: int
    padded_columns: int  # a multiple of 16


@dataclass(frozen=True)
class Rows:
    """`length` rows from `first` on, in whole tiles. Those past the `count` of all rows are padding."""

    plan: Plan
    arithmetic: str
    count: int
    first: int
    length: int
    pair_sizes: PairSizes | None = None
    splits: bool = False  # whether new operands are `Split`
    turn: int = 0  # of a block
    turns: int = 1

    @classmethod
    def of_matrix(cls, plan: Plan, arithmetic: str, count: int, *, may_split: bool = False) -> "Rows":
        splits = may_split and operand_dtype(arithmetic) == torch.float32
        return cls(plan, arithmetic, count, 0, round_up(count, MATRIX_MULTIPLE), splits=splits)

    @classmethod
    def of_pairs(cls, plan: Plan, arithmetic: str, pairs: Tensor, planes: Tensor) -> "Rows":
        """One for each position in the planes, `[C, B, I, J]`: one of the pairs, `[B, I, J, C]`, or padding."""
        count, sizes = planes[0].numel(), PairSizes(*pairs.shape[1:3], *planes.shape[2:])
        return cls(plan, arithmetic, count, 0, round_up(count, PAIRS_MULTIPLE), sizes)

    @property
    def dtype(self) -> torch.dtype:
        return operand_dtype(self.arithmetic)

    @property
    def precision(self) -> str:
        return dot_precision(self.arithmetic, self.plan.facts)

    def settings(self) -> dict[str, Any]:
        """What `find_rows` takes, and PRECISION. Kernels are specialized on the `extent` alone."""
        if self.pair_sizes is None:
            return {"extent": (self.first,), "rows": 1, "columns": self.count, "PRECISION": self.precision}
        rows, columns, *padded = self.pair_sizes
        # Only a shard, whose rows are not padded, can end within a tile.
        extent = (self.first, *padded, *([self.count] if self.count % PAIRS_MULTIPLE else []))
        return {"extent": extent, "rows": rows, "columns": columns, "PRECISION": self.precision}

    def blocks(
        self, length: int, widths: Sequence[int], *, reuses: bool = False
    ) -> Iterator[tuple["Rows", list[Tensor]]]:
        """Blocks of up to `length` rows, each with operands of these widths. The first is the longest.

        An in-place call holds all its buffers at once, so each of its stages `reuses` the operands of the one before.
        """
        length = min(length, self.length)
        sizes, common = [length * width for width in widths], self.plan.common
        if reuses and len(common.get("operands", ())) < sum(sizes):
            common["operands"] = self.plan.new((sum(sizes),), self.dtype)
        spaces = (
            common["operands"][: sum(sizes)].split(sizes)
            if reuses
            else [self.plan.new((size,), self.dtype) for size in sizes]
        )
        starts = range(0, self.length, length)
        for turn, first in enumerate(starts):
            block = replace(self, first=first, length=min(length, self.length - first), turn=turn, turns=len(starts))
            yield block, [space.view(length, -1)[: block.length] for space in spaces]


@triton.jit
def find_rows(start, extent, rows, columns, BLOCK: tl.constexpr):
    """A *tile* of the block's rows from `start` on. A matrix counts as one row of pairs.

    It holds which of them are inside the pairs, and which are stored in planes; their numbers in the block, and among
    all rows; and their batch, row and column.
    """
    own, start = start + tl.arange(0, BLOCK), extent[0] + start
    number = start + tl.arange(0, BLOCK)
    if len(extent) == 1:
        batch, row, column = tl.zeros_like(number), tl.zeros_like(number), number
        inside, stored = number < columns, number < columns
    else:
        # Runs of 16 lie in one row. Counted in runs, the divisions fit 32 bits, and a thread's positions share them.
        near = tl.arange(0, BLOCK) + (0 if BLOCK >= 16 else (start & 15).to(tl.int32))
        run, runs = ((start >> 4).to(tl.int32) + (near >> 4)).to(tl.uint32), (extent[2] >> 4).to(tl.uint32)
        line, lines = run // runs, tl.cast(extent[1], tl.uint32)
        batch, row, column = line // lines, (line % lines).to(tl.int32), (run % runs).to(tl.int32) * 16 + (near & 15)
        stored = tl.full([BLOCK], 1, tl.int1) if len(extent) == 3 else number < extent[3]
        inside = (row < rows) & (column < columns) & stored
    return inside, stored, own, number, batch.to(tl.int64), row.to(tl.int64), column.to(tl.int64)
