"""The portable kernel of `project`."""
# ruff: noqa: RUF005

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import Operand, Split, depth_of, pointers, store_operand
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.tilings import Tiling
from trinorm.blocks.triton.halves import product_of_parts
from trinorm.blocks.triton.linear import has_fast_sigmoid, sigmoid
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

SIZES = ["count", "down", "across", "row_turn", "column_turn", "steps"]


class Product(NamedTuple):
    """`addend + x @ weights.T + bias`, or the SwiGLU of several `factors`. The bias may end before the columns do."""

    rows: Rows
    x: Operand
    weights: Operand
    factors: int = 1
    bias: Tensor | None = None
    addend: Tensor | None = None

    @property
    def columns(self) -> int:
        return len(pointers(self.weights)[0]) // self.factors

    @property
    def parts(self) -> int:
        return self.x.parts.shape[1] if isinstance(self.x, Split) else 1

    @property
    def is_in_blocks(self) -> bool:
        return isinstance(self.x, Split) and self.x.units.dim() == 2

    def tiles(self, width: int) -> int:
        """Those of 128 rows."""
        return self.rows.length // 128 * (self.columns // width)

    def grid(self, height: int, width: int, step: int, shares: int) -> dict[str, Any]:
        """The settings for `locate`, and the sizes. Neighbouring tiles share the larger operand, through L2."""
        count, depth = self.rows.count, depth_of(self.x)
        down, across = ceil_div(count, height), ceil_div(self.columns, width)
        turns = (1, down) if self.columns * self.factors > count else (across, 1)
        sizes = dict(zip(SIZES, (count, down, across, *turns, depth // step // shares), strict=True))
        biases = 0 if self.bias is None else len(self.bias)
        return sizes | {"length": self.rows.length, "columns": self.columns, "depth": depth, "biases": biases}


@dataclass(frozen=True)
class Key:
    parts: int
    factors: int
    fills_card: bool  # with tiles of 128 × 128


def candidates(key: Key, facts: DeviceFacts) -> list[Tiling]:
    if key.factors > 1:
        step = 64 // key.parts
        # Four warps would run short of registers for split operands, unless the products read shared memory.
        warps = 8 if key.parts == 2 and facts.capability != 90 and not facts.has_tensor_memory else 4
        large, small = [Tiling(128, 64, step, 8, 3)], [Tiling(64, 64, step, warps, 3), Tiling(64, 64, 32, warps, 2)]
    else:
        large = [Tiling(128, 128, 64, 8, 3), Tiling(64, 128, 32, 4, 3)]
        small = [Tiling(64, 64, 64, 4, 3), Tiling(64, 64, 32, 4, 3)]
    # With tensor memory, Triton 3.6 gives the three products of fp32 up to a stage more than it is asked for, and each
    # of them its own part of the 512 columns.
    is_greedy = key.parts == 2 and facts.has_tensor_memory

    def fits(each: Tiling) -> bool:
        stage = (each.rows + key.factors * each.columns) * each.depth * 2 * key.parts
        has_columns = not is_greedy or 3 * key.factors * each.rows * each.columns <= 512 * 128
        return has_columns and (each.stages + is_greedy) * stage <= facts.shared_memory

    return list(filter(fits, large + small if key.fills_card else small + large))


# The name is the one that users' tables hold.
TUNABLE = Tunable("single_layer.project", Key, candidates)


def multiply(product: Product, result: Operand) -> None:
    """Into an operand if it has factors, else into `[share, row, channel]`."""
    rows, plan, target = product.rows, product.rows.plan, pointers(result)[0]
    fills_card = rows.count * product.columns * product.factors >= 128 * 128 * plan.facts.sm_count
    tiling = configure(plan, TUNABLE, Key(product.parts, product.factors, fills_card))
    shares = len(target) if product.factors == 1 else 1
    grid = product.grid(tiling.rows, math.gcd(tiling.columns, product.columns), tiling.depth, shares)
    weights, units = pointers(product.weights)
    # Any units stand in for an absent bias, of which nothing is read. So each tiling is one kernel with and without.
    bias = units if product.bias is None else product.bias
    plan.launch(
        projection_kernel,
        (grid["down"] * grid["across"] * shares,),
        *(*pointers(product.x), weights, units, bias, product.addend, *pointers(result)),
        **grid,
        width=target.shape[-1],
        FACTORS=product.factors,
        PARTS=product.parts,
        IN_BLOCKS=product.is_in_blocks,
        FAST=has_fast_sigmoid(rows.arithmetic, plan.facts),
        PRECISION=rows.precision,
        **tiling.settings(product.columns),
        **overlapping(plan.facts),
    )


@triton.jit
def locate(tile, down, across, row_turn, column_turn):
    """A tile's place down and across, and its share."""
    return tile // row_turn % down, tile // column_turn % across, tile // (down * across)


@triton.jit
def load_parts(Parts, depth, PARTS: tl.constexpr):
    parts = (tl.load(Parts),)
    if PARTS == 2:
        parts = parts + (tl.load(Parts + depth),)
    return parts


@triton.jit(do_not_specialize=SIZES)
def projection_kernel(
    X, XUnits, Weights, WeightUnits, Bias, Addend, Result, ResultUnits,
    count, down, across, row_turn, column_turn, steps, length, columns, depth, biases, width,
    FACTORS: tl.constexpr, PARTS: tl.constexpr, IN_BLOCKS: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    top, left, share = locate(tl.program_id(0), down, across, row_turn, column_turn)
    row = top.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column, k = left * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS), tl.arange(0, BLOCK_DEPTH)
    X += row[:, None] * (PARTS * depth) + k[None, :]
    Weights += column.to(tl.int64)[None, :] * (PARTS * depth) + k[:, None]
    totals = ()
    for _ in tl.static_range(FACTORS):
        totals = totals + (tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32),)
    follow(OVERLAPS)

    # If the loop might not run, Hopper's assembler would wait for each product in it singly.
    for step in range(tl.maximum(steps, 1)):
        at, sums = (share * steps + step) * BLOCK_DEPTH, ()
        x = load_parts(X + at, depth, PARTS)
        for factor in tl.static_range(FACTORS):
            weights = load_parts(Weights + (factor * PARTS * columns.to(tl.int64) * depth + at), depth, PARTS)
            if IN_BLOCKS:
                units = tl.load(XUnits + at // 64 * length + row)
                sums = sums + (totals[factor] + product_of_parts(x, weights) * units[:, None],)
            elif PARTS == 2:
                sums = sums + (totals[factor] + product_of_parts(x, weights),)
            else:
                sums = sums + (tl.dot(x[0], weights[0], totals[factor]),)
        totals = sums

    for factor in tl.static_range(FACTORS):
        total = totals[factor]
        if XUnits is not None:
            total *= tl.load(WeightUnits + factor * columns + column)[None, :]
            if not IN_BLOCKS:
                total *= tl.load(XUnits + row)[:, None]
        if factor == 0:
            result = total * sigmoid(total, FAST) if FACTORS > 1 else total
        else:
            result *= total
    if FACTORS > 1:
        if ResultUnits is not None:
            ResultUnits += left * length
        store_operand(Result, ResultUnits, row, column, result, width, PRECISION)
    else:
        if Bias is not None:
            result += tl.load(Bias + column, column < biases, 0.0).to(tl.float32)[None, :]
        place = (share * count + row)[:, None] * width + column[None, :]
        inside = (row < count)[:, None] & (column < width)[None, :]
        if Addend is not None:
            result += tl.load(Addend + place, inside)
            tl.debug_barrier()  # it may be the result, and no thread may overwrite what another has yet to read
        tl.store(Result + place, result, inside)
