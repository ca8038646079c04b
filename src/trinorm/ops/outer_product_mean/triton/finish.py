"""From the summed outer products, as the large product left them, to the result."""

import triton
import triton.language as tl

from trinorm.blocks.rows.maps import locate_tile
from trinorm.blocks.rows.packing import Linear
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.tilings import Key, Tiling, candidates, tiled
from trinorm.blocks.rows.views import (
    UNSPECIALIZED,
    View,
    channels_first,
    factor_settings,
    plus_addend,
    times_factor,
    write,
)
from trinorm.blocks.triton.linear import add_linear, to_operand
from trinorm.ops.outer_product_mean.triton.count import Factors
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning.tunable import Tunable


def _candidates(key: Key, facts: DeviceFacts) -> list[Tiling]:
    """The sums are read once, so it pays to keep two programs' loads in flight on a multiprocessor."""
    is_measured = facts.capability == 90 and key.arithmetic in ("bfloat16", "float16") and not key.few_rows
    return [Tiling(64, 128, 64, 4, 4)] * is_measured + candidates(key, facts)


TUNABLE = Tunable("outer_product_mean.finish", Key, _candidates)


def finish(rows: Rows, outer: View, out: Linear, factors: Factors, addend: View | None, result: View) -> None:
    grid, tiling = tiled(rows, TUNABLE, 1, len(out.weights))
    rows.plan.launch(
        outer_finish_kernel,
        grid,
        *(outer.tensor, *out, *factors, addend and addend.tensor, result.tensor),
        **rows.settings(),
        **factor_settings(factors.of_sum),
        outer_strides=outer.strides,
        addend_strides=addend and addend.strides,
        strides=result.strides,
        products=outer.width,
        DEPTH=out.weights.shape[1],
        WIDTH=result.width,
        **tiling,
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def outer_finish_kernel(
    Outer, Weights, Bias, OfSum, OfBias, Addend, Result, extent, rows, columns, products,
    outer_strides, addend_strides, strides, factor_batch, factor_row, factor_column,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, FACTOR_STEP: tl.constexpr, COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    start, _, column = locate_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    tile, in_factor = find_rows(start, extent, rows, columns, BLOCK_ROWS), (factor_batch, factor_row, factor_column)
    First, step = channels_first(Outer, outer_strides, tile)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    # With a constant length the loop is unrolled, and takes too many registers for two programs on a multiprocessor.
    for turn in range(tl.maximum(tl.cdiv(products, BLOCK_DEPTH), 1)):
        k = turn * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        outer = tl.load(First + k.to(tl.int64)[None, :] * step, tile[1][:, None] & (k < products)[None, :], 0.0)
        total = add_linear(total, to_operand(outer, outer.dtype, PRECISION), Weights, column, k, DEPTH, PRECISION)
    total = times_factor(total, OfSum, in_factor, tile, column, FACTOR_STEP, WIDTH)
    if Bias is not None:
        total += times_factor(tl.load(Bias + column)[None, :], OfBias, in_factor, tile, column, FACTOR_STEP, WIDTH)
    total = plus_addend(total, Addend, addend_strides, tile, column, WIDTH)
    write(Result, strides, tile, column, total, WIDTH, False, PRECISION)
