"""A batched matrix product for fp32, whose arithmetic is the caller's choice and not the process's."""

import triton
import triton.language as tl


@triton.jit
def multiply_kernel(
    Left, Right, Out, rows, columns, depth,
    left_batch, left_row, left_column, right_batch, right_row, right_column, out_batch, out_row, out_column, scale,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    row_blocks, column_blocks = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(columns, BLOCK_COLUMNS)
    line = tl.program_id(0) // column_blocks
    batch = (line // row_blocks).to(tl.int64)
    row = (line % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)).to(tl.int64)[None, :]
    Left += batch * left_batch + row * left_row
    Right += batch * right_batch + column * right_column
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for start in range(0, depth, BLOCK_DEPTH):
        k = (start + tl.arange(0, BLOCK_DEPTH)).to(tl.int64)
        left = tl.load(Left + k[None, :] * left_column, mask=(row < rows) & (k[None, :] < depth), other=0.0)
        right = tl.load(Right + k[:, None] * right_row, mask=(column < columns) & (k[:, None] < depth), other=0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    Out += batch * out_batch + row * out_row + column * out_column
    tl.store(Out, scale * total, mask=(row < rows) & (column < columns))
