"""Rows as the factors of products, and the kernel that makes them from plain rows, such as a weight's.

For exact fp32 arithmetic, a row is scaled by a power of two and split into two fp16 parts. Three products of such parts
are as exact as one in fp32, at twice the rate of TF32's. A row keeps 22 bits of each entry down to 2⁻¹⁷ of its largest,
and an absolute 2⁻³⁹ of that below.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.blocks.triton.tiles import load_channels
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up

# A program holds whole rows.
WIDEST = 8192
DEPTH_STEP = 64


class Operand(NamedTuple):
    parts: Tensor  # [matrix, row, part, channel], with zeros up to a multiple of DEPTH_STEP channels
    units: Tensor | None  # [matrix, row]: what the sum of two parts is to be multiplied by


def new_operand(plan: Plan, matrices: int, rows: int, width: int, arithmetic: str) -> Operand:
    depth = round_up(width, DEPTH_STEP)
    if arithmetic != "ieee":
        return Operand(plan.new((matrices, rows, 1, depth), operand_dtype(arithmetic)), None)
    return Operand(plan.new((matrices, rows, 2, depth), torch.float16), plan.new((matrices, rows), torch.float32))


def by_rows(plan: Plan, rows: int, width: int, arithmetic: str) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the settings of a kernel whose programs hold whole rows."""
    plan.require(width <= WIDEST, f"the kernels take rows of up to {WIDEST}")
    depth = round_up(width, DEPTH_STEP)
    block = next_power_of_two(depth)
    # The interpreter pays for each program.
    height = max(1, 1024 // block) if plan.facts.is_gpu else 64
    sizes = {"rows": rows, "WIDTH": width, "DEPTH": depth, "BLOCK": block, "HEIGHT": height}
    precision = dot_precision(arithmetic, plan.facts)
    return (ceil_div(rows, height),), {**sizes, "PRECISION": precision, "num_warps": min(max(4, block // 512), 16)}


def as_operand(plan: Plan, matrices: Sequence[Tensor], arithmetic: str) -> Operand:
    """They have one shape. Weights are converted in each call, because optimizers change them in place."""
    dtype = matrices[0].dtype if len({each.dtype for each in matrices}) == 1 else torch.float32
    sources = tuple(plan.dense(each) if each.dtype == dtype else plan.copy(each, dtype) for each in matrices)
    rows, width = sources[0].shape[:-1].numel(), sources[0].shape[-1]
    operand = new_operand(plan, len(sources), rows, width, arithmetic)
    grid, settings = by_rows(plan, rows, width, arithmetic)
    plan.launch(operand_kernel, (*grid, len(sources)), sources, *operand, **settings)
    return operand


@triton.jit
def own_rows(rows, HEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    """This program's rows, which of them exist, and their channels."""
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    return row, row < rows, tl.arange(0, BLOCK)


@triton.jit
def load_rows(Source, row, inside, channel, STEP: tl.constexpr, WIDTH: tl.constexpr):
    return load_channels(Source + row[:, None] * STEP, 1, inside, channel, WIDTH)


@triton.jit
def store_operand(Parts, Units, row, inside, channel, values, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """The values are zero past their width."""
    mask = inside[:, None] & (channel < DEPTH)[None, :]
    if Units is None:
        tl.store(
            Parts + row[:, None] * DEPTH + channel[None, :], to_operand(values, Parts.dtype.element_ty, PRECISION), mask
        )
    else:
        # The largest entry goes to between 2¹⁴ and 2¹⁵.
        exponent = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000, 1) >> 23, 15) - 14
        tl.store(Units + row, (exponent << 23).to(tl.float32, bitcast=True), inside)
        values *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]
        high = values.to(tl.float16)
        Parts += row[:, None] * (2 * DEPTH) + channel[None, :]
        tl.store(Parts, high, mask)
        tl.store(Parts + DEPTH, (values - high.to(tl.float32)).to(tl.float16), mask)


@triton.jit(do_not_specialize=["rows"])
def operand_kernel(
    Sources, Parts, Units, rows,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, inside, channel = own_rows(rows, HEIGHT, BLOCK)
    matrix, Source = tl.program_id(1), Sources[0]
    for index in tl.static_range(1, len(Sources)):
        if matrix == index:
            Source = Sources[index]
    values = load_rows(Source, row, inside, channel, WIDTH, WIDTH)
    store_operand(Parts, Units, matrix * rows + row, inside, channel, values, DEPTH, PRECISION)
