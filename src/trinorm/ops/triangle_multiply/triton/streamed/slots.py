"""A *slot* is a position in the planes: a pair, or padding. The operands have a row for each slot of a block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.blocks.triton.tiles import load_channels, store_channels
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up

# The backward pass's operands take as many bytes as x, within these limits. Small blocks leave the card idle.
OPERAND_BYTES = (256 << 20, 1 << 30)
FORWARD_BYTES = 128 << 20
# Every tile divides it. So it does the number of slots, except in a shard, whose rows are not padded.
SLOTS_MULTIPLE = LENGTH_MULTIPLE**2
SIZES = ["rows", "columns", "factor_batch", "factor_row", "factor_column"]


class View(NamedTuple):
    """Pairs, which have three strides, or planes, which have one."""

    tensor: Tensor
    strides: tuple[int, ...]
    width: int


def pairs(tensor: Tensor) -> View:
    return View(tensor, tensor.stride()[:3], tensor.shape[3])


def planes(tensor: Tensor) -> View:
    return View(tensor, tensor.stride()[:1], len(tensor))


@dataclass(frozen=True)
class Block:
    plan: Plan
    arithmetic: str
    x: Tensor
    padded: Tensor  # any planes
    first: int
    length: int

    @classmethod
    def of_all(cls, plan: Plan, arithmetic: str, x: Tensor, padded: Tensor) -> "Block":
        return cls(plan, arithmetic, x, padded, 0, round_up(padded[0].numel(), SLOTS_MULTIPLE))

    def settings(self) -> dict[str, Any]:
        sizes = (self.first, *self.x.shape[1:3], *self.padded.shape[2:])
        named = dict(zip(("first", "rows", "columns", "padded_rows", "padded_columns"), sizes, strict=True))
        end = self.padded[0].numel() if self.padded[0].numel() % SLOTS_MULTIPLE else None
        return named | {"end": end, "PRECISION": dot_precision(self.arithmetic, self.plan.facts)}

    def split(self, bytes_per_slot: int, budget: int | None = None) -> list["Block"]:
        """The first is the longest."""
        budget = budget or min(max(self.x.nbytes, OPERAND_BYTES[0]), OPERAND_BYTES[1])
        most, wave = ceil_div(budget, bytes_per_slot), self.plan.facts.sm_count * SLOTS_MULTIPLE
        # Whole waves of tiles leave no multiprocessor idle at a block's end.
        most = round_up(most, SLOTS_MULTIPLE) if most < wave or most >= self.length else most // wave * wave
        return [
            Block(self.plan, self.arithmetic, self.x, self.padded, first, min(most, self.length - first))
            for first in range(0, self.length, most)
        ]

    def with_operands(self, widths: Sequence[int]) -> Iterator[tuple["Block", list[Tensor]]]:
        """For the forward pass, whose stages share one buffer, since an in-place call holds all of them at once."""
        dtype, common = self.padded.dtype, self.plan.common
        blocks = self.split(sum(widths) * dtype.itemsize, FORWARD_BYTES)
        if len(common.get("operands", ())) < (size := blocks[0].length * sum(widths)):
            common["operands"] = self.plan.new((size,), dtype)
        spaces = common["operands"][:size].view(-1, blocks[0].length).split(list(widths))
        operands = [space.view(blocks[0].length, -1) for space in spaces]
        return ((block, [operand[: block.length] for operand in operands]) for block in blocks)


@dataclass(frozen=True)
class NormKey:
    span: int  # the width, rounded up to a power of two
    is_planes: bool


def norm_key(view: View) -> NormKey:
    return NormKey(max(next_power_of_two(view.width), 64), len(view.strides) == 1)


@triton.jit
def find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK: tl.constexpr):
    """A *tile*: the slots from `start` on, their batch, row and column, which are pairs, and which exist at all."""
    # Runs of 16 slots lie in one row. Counted in runs, the divisions fit 32 bits, and a thread's slots share them.
    own = tl.arange(0, BLOCK) + (0 if BLOCK >= 16 else (start & 15).to(tl.int32))
    run, runs = ((start >> 4).to(tl.int32) + (own >> 4)).to(tl.uint32), (padded_columns >> 4).to(tl.uint32)
    line, lines = run // runs, tl.cast(padded_rows, tl.uint32)
    batch, row, column = line // lines, (line % lines).to(tl.int32), (run % runs).to(tl.int32) * 16 + (own & 15)
    slot = start + tl.arange(0, BLOCK)
    stored = tl.full([BLOCK], 1, tl.int1) if end is None else slot < end
    inside = (row < rows) & (column < columns) & stored
    return slot, batch.to(tl.int64), row.to(tl.int64), column.to(tl.int64), inside, stored


@triton.jit
def offsets(strides, tile):
    return tile[1] * strides[0] + tile[2] * strides[1] + tile[3] * strides[2]


@triton.jit
def read(Tensor, strides, tile, channel, WIDTH: tl.constexpr):
    if len(strides) == 1:
        values = load_channels(Tensor + tile[0][:, None], strides[0], tile[5], channel, WIDTH)
    else:
        values = load_channels(Tensor + offsets(strides, tile)[:, None], 1, tile[4], channel, WIDTH)
    return values


@triton.jit
def write(Tensor, strides, tile, channel, values, WIDTH: tl.constexpr):
    if len(strides) == 1:
        store_channels(Tensor + tile[0][:, None], strides[0], tile[5], channel, values, WIDTH)
    else:
        store_channels(Tensor + offsets(strides, tile)[:, None], 1, tile[4], channel, values, WIDTH)
