"""One product, and what follows it on the way to a caller's tensor."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.maps import Map, locate_tile
from trinorm.blocks.rows.operands import load_vector
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.tilings import Tuning, tiling_for
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, plus_addend, times_factor, write
from trinorm.runtime.sizes import ceil_div


def linear(
    rows: Rows, mapped: Map, result: View, *, factor: Tensor | None = None, addend: View | None = None, tuning: Tuning
) -> None:
    """`result = addend + factor * mapped`."""
    (x, weights, bias, _), tiling = mapped, tiling_for(rows, tuning, 1)
    settings = tiling.settings(len(weights))
    across = len(weights) // settings["BLOCK_COLUMNS"]
    rows.plan.launch(
        linear_kernel,
        (ceil_div(min(rows.length, rows.count - rows.first), tiling.rows) * across,),
        *(x, weights, bias, factor, addend and addend.tensor, result.tensor),
        **rows.settings(),
        **factor_settings(factor),
        strides=result.strides,
        addend_strides=addend and addend.strides,
        WIDTH=result.width,
        ROUNDS=result.rounds,
        COLUMNS=len(weights),
        BIASES=0 if bias is None else len(bias),
        DEPTH=x.shape[1],
        **settings,
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def linear_kernel(
    X, Weights, Bias, Factor, Addend, Result, extent, rows, columns,
    strides, addend_strides, factor_batch, factor_row, factor_column,
    WIDTH: tl.constexpr, ROUNDS: tl.constexpr, FACTOR_STEP: tl.constexpr, COLUMNS: tl.constexpr,
    BIASES: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    start, row, column = locate_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    k = tl.arange(0, BLOCK_DEPTH)
    X += row[:, None] * DEPTH + k[None, :]
    Weights += column[None, :] * DEPTH + k[:, None]

    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    # Were the loop unrolled, the assembler would move the store's addresses into it, and run short of registers. It
    # cannot know that the grid has one column.
    for step in range(tl.maximum(DEPTH // BLOCK_DEPTH // tl.num_programs(1), 1)):
        at = step * BLOCK_DEPTH
        total = tl.dot(tl.load(X + at), tl.load(Weights + at), total, input_precision=PRECISION)
    # Even zeros: were the sum rounded to TF32 straight away, Hopper's assembler would wait for each product singly.
    total += load_vector(Bias, column, BIASES)

    tile = find_rows(start, extent, rows, columns, BLOCK_ROWS)
    total = times_factor(total, Factor, (factor_batch, factor_row, factor_column), tile, column, FACTOR_STEP, WIDTH)
    total = plus_addend(total, Addend, addend_strides, tile, column, WIDTH)
    write(Result, strides, tile, column, total, WIDTH, ROUNDS, PRECISION)
