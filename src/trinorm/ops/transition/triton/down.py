"""The last step for wide rows: the projection of the hidden layer, the mask and the residual sum."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.tilings import Key, candidates, tiled
from trinorm.blocks.triton.linear import dot_precision, start_sum
from trinorm.blocks.triton.operands import add_product, locate_tile
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.ops.transition.rows import Rows
from trinorm.ops.transition.triton.steps import store_result
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("transition.down", Key, candidates)


def project_down(plan: Plan, hidden: Tensor, rows: Rows, packed: Packed, options: Options) -> None:
    x, mask, y, _ = rows
    grid, tiling = tiled(plan, TUNABLE, options.arithmetic, 1, len(x), len(packed.down))
    plan.launch(
        down_kernel,
        grid,
        *(hidden, x if options.add_input else None, mask, packed.down, packed.down_bias, y),
        **rows.sizes(),
        OUT=y.shape[1],
        PADDED_H=hidden.shape[1],
        PADDED_O=len(packed.down),
        PRECISION=dot_precision(options.arithmetic, plan.facts),
        **tiling,
    )


@triton.jit(do_not_specialize=["rows"])
def down_kernel(
    Hidden, Residual, Mask, Down, DownBias, Y, rows, x_step, mask_step, y_step,
    OUT: tl.constexpr, PADDED_H: tl.constexpr, PADDED_O: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    row, channel = locate_tile(PADDED_O, BLOCK_ROWS, BLOCK_COLUMNS)
    total = start_sum(DownBias, channel, BLOCK_ROWS, DownBias is not None)
    total = add_product(total, Hidden, Down, row, channel, PADDED_H, BLOCK_DEPTH, PRECISION)
    store_result(total, Residual, Mask, Y, x_step, mask_step, y_step, row, row < rows, channel, OUT)
