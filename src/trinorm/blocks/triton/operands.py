"""An *operand* is a contiguous buffer of whole tiles, which one kernel writes and a product then reads with no mask."""

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import add_linear, to_operand


@triton.jit
def first_row(COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    return (tl.program_id(0) // (COLUMNS // BLOCK_COLUMNS)).to(tl.int64) * BLOCK_ROWS


@triton.jit
def locate_tile(COLUMNS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """This program's rows and columns. Neighbours share their rows, through L2."""
    row = first_row(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS) + tl.arange(0, BLOCK_ROWS)
    return row, tl.program_id(0) % (COLUMNS // BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)


@triton.jit
def add_product(total, Inputs, Weights, row, column, DEPTH: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr):
    """`total + Inputs[row] @ Weights[column].T`, for contiguous operands of whole tiles."""
    for start in range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)
        inputs = tl.load(Inputs + row[:, None] * DEPTH + k[None, :])
        total = add_linear(total, inputs, Weights, column, k, DEPTH, PRECISION)
    return total


@triton.jit
def store_operand(Target, row, column, values, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    tl.store(Target + row[:, None] * WIDTH + column[None, :], to_operand(values, Target.dtype.element_ty, PRECISION))
