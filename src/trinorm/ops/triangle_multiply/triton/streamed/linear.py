"""The gradient of a linear map's input, from an operand to pairs or planes."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.tilings import Key, backward_candidates, tiled
from trinorm.blocks.triton.operands import add_product, first_row, locate_tile
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block, View, find_slots, read, write
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.linear_backward", Key, backward_candidates)


def linear_backward(block: Block, gradient: Tensor, transposed_weights: Tensor, total: View, *, adds: bool) -> None:
    grid, tiling = tiled(block.plan, TUNABLE, block.arithmetic, 1, block.length, len(transposed_weights))
    block.plan.launch(
        linear_backward_kernel,
        grid,
        *(gradient, transposed_weights, total.tensor),
        **block.settings(),
        strides=total.strides,
        WIDTH=total.width,
        PADDED=len(transposed_weights),
        DEPTH=gradient.shape[1],
        ADDS=adds,
        **tiling,
    )


@triton.jit(do_not_specialize=["rows", "columns"])
def linear_backward_kernel(
    Gradient, TransposedWeights, Total, first, end, rows, columns, padded_rows, padded_columns, strides,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, DEPTH: tl.constexpr, ADDS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    slot, channel = locate_tile(PADDED, BLOCK_ROWS, BLOCK_COLUMNS)
    start = first + first_row(PADDED, BLOCK_ROWS, BLOCK_COLUMNS)
    tile = find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK_ROWS)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    total = add_product(total, Gradient, TransposedWeights, slot, channel, DEPTH, BLOCK_DEPTH, PRECISION)
    if ADDS:
        total += read(Total, strides, tile, channel, WIDTH)
        tl.debug_barrier()  # no thread may overwrite a value that another has yet to read
    write(Total, strides, tile, channel, total, WIDTH)
