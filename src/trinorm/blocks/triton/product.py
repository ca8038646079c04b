"""A batched matrix product whose arithmetic is the caller's choice, and not the process's as cuBLAS's is."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.blocks.triton.tiles import named_strides
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Key:
    arithmetic: str
    transposed: int  # 1 if the left matrix is column-major, plus 2 if the right one is


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    small = [Config(64, 64, 32, 4, 2)]
    if facts.shared_memory < 160_000:
        return small
    large = [Config(128, 128, 32, 8, 3), Config(128, 64, 32, 4, 3)]
    # Three products of a right matrix that must first be transposed run half as fast again in the smaller tile.
    return [*(large[::-1] if key.arithmetic == "ieee" and key.transposed < 2 else large), *small]


TUNABLE = Tunable("triangle.multiply", Key, candidates)


def transposition(left: Tensor, right: Tensor) -> int:
    return (left.stride(2) != 1) + 2 * (right.stride(2) != 1)


def multiply(plan: Plan, left: Tensor, right: Tensor, out: Tensor, arithmetic: str, scale: float) -> None:
    config = configure(plan, TUNABLE, Key(arithmetic, transposition(left, right)))
    batch, rows, columns = out.shape
    plan.launch(
        multiply_kernel,
        (batch * ceil_div(rows, config.rows) * ceil_div(columns, config.columns),),
        left,
        right,
        out,
        rows=rows,
        columns=columns,
        depth=left.shape[2],
        **named_strides("left", left),
        **named_strides("right", right),
        **named_strides("out", out),
        scale=scale,
        PRECISION=dot_precision(arithmetic, plan.facts),
        BLOCK_ROWS=config.rows,
        BLOCK_COLUMNS=config.columns,
        BLOCK_DEPTH=config.depth,
        num_warps=config.warps,
        num_stages=config.stages,
    )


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
