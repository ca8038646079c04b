"""One product, in any arithmetic, and what follows it on the way to a caller's tensor."""

import math

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.maps import Map, locate_tile
from trinorm.blocks.rows.operands import Operand, depth_of, load_vector, pointers
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.tilings import Tiling, Tuning, tiling_for
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, plus_addend, times_factor, write
from trinorm.runtime.sizes import ceil_div

# L2 cannot keep more weights than these from one tile of rows to the next, so neighbours then share their columns.
_MOST_CACHED_COLUMNS = tl.constexpr(16384)


def linear(
    rows: Rows, mapped: Map, result: View, *, factor: Tensor | None = None, addend: View | None = None, tuning: Tuning
) -> None:
    """`result = addend + factor * mapped`."""
    launch_linear(rows, *mapped[:3], result, tiling_for(rows, tuning, 1), factor=factor, addend=addend)


def launch_linear(
    rows: Rows,
    x: Operand,
    weights: Operand,
    bias: Tensor | None,
    result: View,
    tiling: Tiling,
    *,
    factor: Tensor | None = None,
    addend: View | None = None,
    shares: int = 1,
) -> None:
    """The matrices of `x` serve equal groups of columns in turn. The bias may end before the columns do.

    Each of several `shares` sums a part of the channels, into a matrix that follows the one before in memory.
    """
    columns = len(pointers(weights)[0])
    group = columns // (len(pointers(x)[0]) // rows.length)
    across = columns // math.gcd(tiling.columns, group)
    rows.plan.launch(
        linear_kernel,
        (ceil_div(min(rows.length, rows.count - rows.first), tiling.rows) * across, shares),
        *(*pointers(x), *pointers(weights), bias, factor, addend and addend.tensor, result.tensor),
        **rows.settings(),
        **factor_settings(factor),
        length=rows.length,
        strides=result.strides,
        addend_strides=addend and addend.strides,
        WIDTH=result.width,
        ROUNDS=result.rounds,
        COLUMNS=columns,
        GROUP=group,
        BIASES=0 if bias is None else len(bias),
        DEPTH=depth_of(x),
        **tiling.settings(group),
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def linear_kernel(
    X, XUnits, Weights, WeightUnits, Bias, Factor, Addend, Result, extent, rows, columns, length,
    strides, addend_strides, factor_batch, factor_row, factor_column,
    WIDTH: tl.constexpr, ROUNDS: tl.constexpr, FACTOR_STEP: tl.constexpr, COLUMNS: tl.constexpr, GROUP: tl.constexpr,
    BIASES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    PITCH: tl.constexpr = DEPTH if XUnits is None else 2 * DEPTH
    STEPS: tl.constexpr = DEPTH // BLOCK_DEPTH
    ACROSS: tl.constexpr = COLUMNS // BLOCK_COLUMNS
    if COLUMNS > _MOST_CACHED_COLUMNS:
        down = tl.num_programs(0) // ACROSS
        start, across = (tl.program_id(0) % down).to(tl.int64) * BLOCK_ROWS, tl.program_id(0) // down
        row, column = start + tl.arange(0, BLOCK_ROWS), across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    else:
        start, row, column = locate_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
        across = tl.program_id(0) % ACROSS
    if GROUP < COLUMNS:
        row += across // (GROUP // BLOCK_COLUMNS) * length
    share, shares = tl.program_id(1), tl.num_programs(1)
    first = share * STEPS // shares
    k = first * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
    X += row[:, None] * PITCH + k[None, :]
    Weights += column[None, :] * PITCH + k[:, None]

    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    # Were the loop unrolled, the assembler would move the store's addresses into it, and run short of registers.
    for step in range(tl.maximum((share + 1) * STEPS // shares - first, 1)):
        at = step * BLOCK_DEPTH
        x, weights = tl.load(X + at), tl.load(Weights + at)
        if XUnits is None:
            total = tl.dot(x, weights, total, input_precision=PRECISION)
        else:
            # Tensor cores truncate their sums, so a long one in them would shrink by more than fp32's rounding.
            small = tl.dot(tl.load(X + DEPTH + at), weights, tl.dot(x, tl.load(Weights + DEPTH + at)))
            total += tl.dot(x, weights, small)
    if XUnits is not None:
        total *= tl.load(XUnits + row)[:, None] * tl.load(WeightUnits + column)[None, :]
    # Even zeros: were the sum rounded to TF32 straight away, Hopper's assembler would wait for each product singly.
    total += load_vector(Bias, column, BIASES)

    tile = find_rows(start, extent, rows, columns, BLOCK_ROWS)
    total = times_factor(total, Factor, (factor_batch, factor_row, factor_column), tile, column, FACTOR_STEP, WIDTH)
    total = plus_addend(total, Addend, addend_strides, tile, column, WIDTH)
    if len(strides) == 3:
        Result += share.to(tl.int64) * columns * strides[2]
    write(Result, strides, tile, column, total, WIDTH, ROUNDS, PRECISION)
